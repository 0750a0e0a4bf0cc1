"""The sampler decides what CI runs, so it is tested too."""

import itertools
import math

import pytest

from tests.sampling import draw, sample_cases, sample_product
from tests.support import CPU_KERNEL, tiled

CASES = list(itertools.product("abc", range(3), (True, False)))


@pytest.mark.parametrize("seed", range(5))
def test_a_small_draw_uses_every_value_and_a_larger_one_extends_it(seed):
    few = draw(CASES, 3, seed)
    assert [len(set(axis)) for axis in zip(*(CASES[i] for i in few), strict=True)] == [3, 3, 2]
    assert set(few) < set(draw(CASES, 7, seed))
    assert draw(CASES, math.inf, seed) == list(range(len(CASES)))


def test_seeds_repeat_and_together_reach_every_case():
    assert draw(CASES, 2, "x") == draw(CASES, 2, "x")
    assert {i for seed in range(100) for i in draw(CASES, 2, seed)} == set(range(len(CASES)))


@pytest.mark.parametrize(
    "axes", [{"implementation": [None]}, {"name": ["xla"]}, {"how": [tiled("xla", group=2)]}]
)
def test_an_implementation_cannot_be_sampled(axes):
    with pytest.raises(ValueError, match="never sampled"):
        sample_product(1, **axes)


def test_a_malformed_declaration_is_refused():
    with pytest.raises(ValueError, match="cannot have marks"):
        sample_product(1, how=[CPU_KERNEL])
    with pytest.raises(ValueError, match="must have 2 values"):
        sample_cases(1, ("a", "b"), [(1, 2), (3,)])
