"""The kernels of `indexer_scores`, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle
from tests.indexer.support import cache_of
from tests.support import (
    ACCELERATOR_KERNELS,
    assert_matches,
    needs_gpu_kernels,
    spec,
    thorough,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")

each_device = pytest.mark.parametrize(
    ("device", "kernel", "platform"),
    [
        pytest.param("h100", "pallas_gpu", "cuda", marks=needs_gpu_kernels),
        ("v5e", "pallas_tpu", "tpu"),
    ],
)


@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@pytest.mark.parametrize(
    ("mode", "element_format", "size", "queries", "dtype"),
    [
        (1, "e4m3", 64, 2, np.float32),
        thorough(0, "e5m2", 32, 1, jnp.float8_e4m3fn),
        thorough(2, "hifloat8", 96, 9, np.float16),
    ],
)
def test_scores(implementation, mode, element_format, size, queries, dtype):
    """A stale NaN lies past a length, one block is outside the cache, and one sequence is empty."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6 * size, 128), np.float32)
    x[[size - 1, 2 * size + 1]] = np.nan
    cache, keys = cache_of(x, size, mode, element_format)
    q = rng.standard_normal((3, queries, 3, 128)).astype(dtype)
    weights = rng.standard_normal(q.shape[:3], np.float32)
    table = np.int32([[3, 1, 0], [6, 2, 2**31 - 1], [-1] * 3])
    lengths = np.int32([3 * size - 5, size + 1, 0])

    score = functools.partial(jao.indexer_scores, implementation=tiled(implementation, keys=128))
    scores = jax.jit(score)(q, weights, cache, table, lengths)

    expected = oracle.scores(q, weights, keys, size, table, lengths)
    assert_matches(scores, np.float32(expected), Tolerance(ulps=8, absolute=5e-5))


@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_lengths_around_the_start_of_a_span(implementation):
    """A span is skipped only if none of its keys is visible."""
    rng = np.random.default_rng(0)
    cache, keys = cache_of(rng.standard_normal((256, 128), np.float32), 128)
    lengths = np.int32([1, 128, 129])
    q = rng.standard_normal((3, 1, 2, 128), np.float32)
    weights = rng.standard_normal(q.shape[:3], np.float32)
    table = np.int32([[1, 0]] * 3)

    score = functools.partial(jao.indexer_scores, implementation=tiled(implementation, keys=128))
    scores = jax.jit(score)(q, weights, cache, table, lengths)

    expected = oracle.scores(q, weights, keys, 128, table, lengths)
    assert_matches(scores, np.float32(expected), Tolerance(ulps=8, absolute=5e-5))


@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@pytest.mark.thorough
def test_a_kernel_is_differentiable(implementation):
    rng = np.random.default_rng(0)
    cache, keys = cache_of(rng.standard_normal((32, 128), np.float32), 32)
    q, weights = rng.standard_normal((1, 1, 2, 128), np.float32), np.float32([[[2, -1]]])

    def total(weights):
        return jao.indexer_scores(
            q, weights, cache, [[0]], [32], implementation=implementation
        ).sum()

    by_head = np.maximum(q @ keys.T, 0).sum(3)
    expected = np.float32((weights * by_head).sum()), np.float32(by_head)
    assert_matches(jax.jit(jax.value_and_grad(total))(weights), expected, Tolerance(absolute=1e-3))


def operand_types(size=64, width=128, heads=64, **options):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(99, size, width, **options))
    table, lengths = spec((4, 33), jnp.int32), spec((4,), jnp.int32)
    return spec((4, 11, heads, width)), spec((4, 11, heads)), cache, table, lengths


@each_device
@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.thorough
def test_a_kernel_lowers_for_its_platform(device, kernel, platform, mode):
    best = jax.jit(functools.partial(jao.lightning_indexer, top_k=5, implementation=kernel))
    lowered = best.trace(*operand_types(quant_mode=mode)).lower(lowering_platforms=(platform,))
    custom_call = {"cuda": "@mosaic_gpu", "tpu": "@tpu_custom_call"}[platform]
    assert custom_call in lowered.as_text()


@each_device
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"size": 4}, "block size must be a multiple of .*; got 4"),
        ({"width": 96}, "256 elements; got 96"),
        ({"heads": 200}, "heads, to fit on chip; got 200"),
        ({"quant_mode": 3}, "must hold 8-bit codes; got e2m1"),
    ],
)
def test_what_a_kernel_declines(device, kernel, platform, change, reason):
    score = functools.partial(jao.indexer_scores, implementation=kernel)
    with pytest.raises(jao.UnsupportedError, match=reason):
        jao.explain(score, *operand_types(**change), device=device)


@each_device
def test_no_kernel_is_the_automatic_choice(device, kernel, platform):
    (call,) = jao.explain(jao.indexer_scores, *operand_types(), device=device)
    assert call.implementation == "xla"
    reason = {"cuda": "not been measured", "tpu": "never compiled"}[platform]
    assert reason in call.declined[kernel]
