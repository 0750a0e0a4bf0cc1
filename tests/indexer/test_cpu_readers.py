"""The CPU kernel of the scores, against NumPy."""

import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.indexer.formats import FORMATS, decode_on_cpu
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle
from tests.indexer.support import CACHE_FORMATS, cache_of
from tests.pallas.cpu_support import differences, run_on_rows
from tests.support import assert_matches, cpu_kernels, spec, thorough, tiled

pytestmark = cpu_kernels

CLOSE = Tolerance(ulps=8, absolute=1e-4)


@pytest.mark.parametrize("element_format", FORMATS)
def test_every_code_decodes_to_its_value(element_format):
    expected = np.float32(oracle.values(element_format)).reshape(-1, 16)
    codes = np.arange(expected.size, dtype=np.int16).reshape(expected.shape)
    decoded = run_on_rows(functools.partial(decode_on_cpu, element_format), codes)
    assert not differences(decoded, expected).any()


def score_inputs(mode, element_format, size, width=96, heads=17):
    """A stale NaN lies past a length, one block is outside the cache, and one sequence is empty."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6 * size, width), np.float32)
    x[[size - 1, 2 * size + 1]] = np.nan
    cache, keys = cache_of(x, size, mode, element_format)
    q = rng.standard_normal((3, 5, heads, width), np.float32)
    weights = rng.standard_normal(q.shape[:3], np.float32)
    table = np.int32([[3, 1, 0], [6, 2, 2**31 - 1], [-1] * 3])
    lengths = np.int32([3 * size - 1, size + 1, 0])
    expected = oracle.scores(q, weights, keys, size, table, lengths)
    return (q, weights, cache, table, lengths), np.float32(expected)


def scores(operands, **knobs):
    score = functools.partial(jao.indexer_scores, implementation=tiled("pallas_cpu", **knobs))
    return jax.jit(score)(*operands)


@pytest.mark.parametrize(
    ("mode", "element_format"),
    [each if each in ((1, "e4m3"), (3, "e2m1")) else thorough(*each) for each in CACHE_FORMATS],
)
def test_scores_in_every_format(mode, element_format):
    """Neither the blocks of 23 nor the 69 keys are a whole number of panels."""
    operands, expected = score_inputs(mode, element_format, size=23)
    assert_matches(scores(operands, keys=32, queries=2), expected, CLOSE)


def test_scores_depend_on_neither_the_registers_nor_the_threads():
    operands, _ = score_inputs(1, "e4m3", size=23)
    avx_512 = scores(operands, tile=(12, 32), threads=1)
    assert_matches(scores(operands, tile=(6, 16), keys=16, queries=1, threads=8), avx_512)


@pytest.mark.thorough
def test_fewer_keys_than_a_panel_and_a_panel_beyond_the_stack():
    operands, expected = score_inputs(3, "e1m2", size=3, width=8192, heads=1)
    assert_matches(scores(operands), expected, Tolerance(ulps=8, absolute=2e-3))


def test_the_automatic_choice_runs_both_kernels_and_no_sort():
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2048, 64, 128))
    lists = spec((4, 512), np.int32), spec((4,), np.int32)
    best = jax.jit(functools.partial(jao.lightning_indexer, top_k=2048))
    text = best.lower(spec((4, 1, 64, 128)), spec((4, 1, 64)), cache, *lists).as_text()
    assert "jax_ascend_ops_scores" in text
    assert "jax_ascend_ops_top_k" in text
    assert "sort" not in text
