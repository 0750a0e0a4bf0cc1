"""The kernels of `indexer_scores`, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.scores.tiling import GPU_SWEEP
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle
from tests.indexer.support import cache_of
from tests.support import (
    ACCELERATOR_KERNELS,
    GPU_KERNELS,
    TPU_KERNELS,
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


def tolerance(implementation, dtype):
    """The FP8 tensor cores of a real GPU keep fewer bits of a sum than the interpreter does."""
    is_narrow = implementation == "pallas_gpu" and np.dtype(dtype).itemsize == 1
    return Tolerance(of_largest=2**-7) if is_narrow else Tolerance(ulps=8, absolute=5e-5)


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
    if implementation in GPU_KERNELS:  # Its tiles of several queries have their own test below.
        queries = 1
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
    assert_matches(scores, np.float32(expected), tolerance(implementation, dtype))


@pytest.mark.parametrize("implementation", TPU_KERNELS)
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


@pytest.mark.parametrize("implementation", GPU_KERNELS)
def test_the_gpu_kernel_refills_its_stages_and_skips_only_masked_steps(implementation):
    """A span has three steps of 128 keys, and the last tiles of queries and of keys are short."""
    rng = np.random.default_rng(0)
    cache, keys = cache_of(rng.standard_normal((288, 64), np.float32), 96)
    table, lengths = np.int32([[2, 0, 1, 1, 2]] * 2), np.int32([385, 130])
    q = rng.standard_normal((2, 3, 9, 64)).astype(jnp.float8_e5m2)
    weights = rng.standard_normal(q.shape[:3], np.float32)

    forced = tiled(implementation, keys=384, stages=2, queries=2)
    scores = jao.indexer_scores(q, weights, cache, table, lengths, implementation=forced)

    expected = oracle.scores(q, weights, keys, 96, table, lengths)
    assert_matches(scores, np.float32(expected), tolerance(implementation, q.dtype))


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.thorough
def test_each_gpu_tiling_on_the_smallest_call_and_its_derivative(implementation):
    """The only scale that is not 1 is negative, so it cannot be applied after the maximum."""
    codes = oracle.encode("e4m3", np.float32([1, -2, 3, -4, 0, 6, -7, 8]).repeat(64))
    scales = np.float32([1, -0.5, 1, 1, 1, 1, 1, 1]).reshape(1, 8, 1, 1)
    cache = jao.IndexerCache.from_arrays(codes.reshape(1, 8, 1, 64), scales, element_format="e4m3")
    q, weights = np.ones((1, 1, 1, 64), jnp.bfloat16), np.float32([[[1 / 64]]])

    def score(knobs):
        forced = tiled(implementation, **knobs)
        return lambda x: jao.indexer_scores(q, x, cache, [[0]], [7], implementation=forced)

    by_tiling = {jao.explain(score(knobs), weights)[0].tiling: knobs for knobs in GPU_SWEEP}
    for knobs in by_tiling.values():
        scores, slopes = jax.jvp(score(knobs), (weights,), (2 * weights,))
        assert scores.tolist() == [[[1, 1, 3, 0, 0, 6, 0, -np.inf]]]
        assert slopes.tolist() == [[[2, 2, 6, 0, 0, 12, 0, 0]]]


@pytest.mark.parametrize("implementation", TPU_KERNELS)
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


def operand_types(size=64, width=128, heads=64, queries=11, blocks=33, **options):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(99, size, width, **options))
    table, lengths = spec((4, blocks), jnp.int32), spec((4,), jnp.int32)
    return spec((4, queries, heads, width)), spec((4, queries, heads)), cache, table, lengths


@each_device
@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.thorough
def test_a_kernel_lowers_for_its_platform(device, kernel, platform, mode):
    """The top-k is the same in every mode. The compile checks have the GPU's larger shapes."""
    function = (
        functools.partial(jao.lightning_indexer, top_k=5) if mode == 1 else jao.indexer_scores
    )
    sizes = {"width": 64, "heads": 8, "queries": 1, "blocks": 3} if platform == "cuda" else {}
    traced = jax.jit(functools.partial(function, implementation=kernel)).trace(
        *operand_types(quant_mode=mode, **sizes)
    )
    custom_call = {"cuda": "@mosaic_gpu", "tpu": "@tpu_custom_call"}[platform]
    assert custom_call in traced.lower(lowering_platforms=(platform,)).as_text()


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


@needs_gpu_kernels
def test_the_kernel_is_the_automatic_choice_on_hopper():
    (call,) = jao.explain(jao.indexer_scores, *operand_types(), device="h100")
    assert call.implementation == "pallas_gpu"


@needs_gpu_kernels
def test_an_export_is_not_tied_to_hopper():
    exported = jax.export.export(jax.jit(jao.indexer_scores), platforms=["cuda"])(*operand_types())
    assert "mosaic_gpu" not in exported.mlir_module()


def test_xla_is_the_automatic_choice_on_a_tpu():
    (call,) = jao.explain(jao.indexer_scores, *operand_types(), device="v5e")
    assert call.implementation == "xla"
    assert "never compiled" in call.declined["pallas_tpu"]
