"""Sampling of a test's shapes and dtypes, declared at the test.

    @pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
    @sample_product(2, shape=[(1,), (5, 33)], dtype=[np.float32, np.float16])
    def test_something(implementation, shape, dtype): ...

This runs 2 of the 4 combinations, each on every implementation. `--sample-factor` multiplies every
such count, and `--sample-seed` picks other combinations. The seed never changes a test's data, so
after one run with `--sample-factor=inf` no seed can bring a surprise.
"""

import itertools
import random

import pytest

from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.core.operator import Request


def sample_product(count, /, **axes):
    """Parametrises a test with `count` combinations of one value from each axis."""
    return sample_cases(count, tuple(axes), list(itertools.product(*axes.values())))


def sample_cases(count, names, cases):
    """Parametrises a test with `count` of the `cases`, which are tuples of values for `names`."""
    values = [value for case in cases for value in case]
    if "implementation" in names or any(map(_is_implementation, values)):
        raise ValueError("implementations are never sampled; use pytest.mark.parametrize for them")
    if count < 1 or any(len(case) != len(names) for case in cases):
        raise ValueError(f"count must be at least 1, and each case must have {len(names)} values")
    return pytest.mark.sample(count, tuple(names), list(cases))


def _is_implementation(value):
    is_pytest_param = isinstance(value, type(pytest.param()))
    if is_pytest_param:
        raise ValueError("a sampled case cannot have marks; use pytest.mark.parametrize for it")
    return isinstance(value, Request) or (isinstance(value, str) and value in IMPLEMENTATIONS)


def draw(cases, count, seed):
    """The indices of `count` cases, chosen so that each value is used as evenly as possible.

    A larger count extends the draw of a smaller one.
    """
    labels = [list(enumerate(map(label, case))) for case in cases]
    uses = dict.fromkeys(itertools.chain(*labels), 0)
    remaining, drawn = list(range(len(cases))), []
    random.Random(seed).shuffle(remaining)
    while remaining and len(drawn) < count:
        best = min(remaining, key=lambda index: sum(uses[each] for each in labels[index]))
        remaining.remove(best)
        drawn.append(best)
        for each in labels[best]:
            uses[each] += 1
    return sorted(drawn)


def label(value):
    """A value's part of a test's id. It must be the same in every process."""
    if isinstance(value, tuple | list):
        return f"({','.join(map(label, value))})"
    return getattr(value, "__name__", None) or str(value)


def parametrise(metafunc, seed, factor):
    """Applies the test's `sample` marks."""
    for mark in metafunc.definition.iter_markers("sample"):
        count, names, cases = mark.args
        indices = draw(cases, count * factor, f"{seed} {metafunc.definition.name} {names}")
        drawn = [pytest.param(*cases[i], id="-".join(map(label, cases[i]))) for i in indices]
        metafunc.parametrize(names, drawn)
