"""The kernels of `indexer_scores`, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle as cache_oracle
from tests.support import KERNELS, assert_matches, needs_gpu_kernels, spec, tiled

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("mode", "element_format", "size", "queries", "dtype"),
    [
        (1, "e4m3", 64, 2, np.float32),
        (0, "e5m2", 32, 1, jnp.float8_e4m3fn),
        (2, "hifloat8", 96, 9, np.float16),
    ],
)
def test_scores(implementation, mode, element_format, size, queries, dtype):
    """Stale NaN lies past a length, one block is missing, and one sequence is empty."""
    rng, options = np.random.default_rng(0), {"element_format": element_format, "x_scale": 3.0}
    x = rng.standard_normal((6 * size, 128), np.float32)
    x[[size - 1, 2 * size + 1]] = np.nan
    cache = jao.IndexerCache.empty(6, size, 128, quant_mode=mode, **options)
    cache = cache.write(x, np.arange(len(x)))
    keys = cache_oracle.dequantise(*cache_oracle.quantise(x, mode, **options), mode, **options)
    q = rng.standard_normal((3, queries, 3, 128)).astype(dtype)
    weights = rng.standard_normal(q.shape[:3], np.float32)
    table = np.int32([[3, 1, 0], [6, 2, 2**31 - 1], [-1] * 3])
    lengths = np.int32([3 * size - 5, size + 1, 0])

    score = functools.partial(jao.indexer_scores, implementation=tiled(implementation, keys=128))
    scores = jax.jit(score)(q, weights, cache, table, lengths)

    paged = np.vstack([keys, np.full((size, 128), np.nan)]).reshape(7, size, 128)
    logits = np.einsum("bqhd,bnsd->bqhns", np.float64(q), paged[table.clip(0, 6)])
    expected = np.einsum("bqh,bqhns->bqns", weights, np.maximum(logits, 0)).reshape(scores.shape)
    limits = lengths[:, None] - np.arange(queries)[::-1]
    expected[np.arange(3 * size) >= limits[..., None]] = -np.inf
    assert_matches(scores, np.float32(expected), Tolerance(ulps=8, absolute=5e-5))


@pytest.mark.parametrize(
    ("device", "kernel", "platform"),
    [
        pytest.param("h100", "pallas_gpu", "cuda", marks=needs_gpu_kernels),
        ("v5e", "pallas_tpu", "tpu"),
    ],
)
def test_what_is_lowered_and_what_is_declined(device, kernel, platform):
    def operands(size=64, width=128, heads=64, **options):
        cache = jax.eval_shape(lambda: jao.IndexerCache.empty(99, size, width, **options))
        lists = spec((4, 33), jnp.int32), spec((4,), jnp.int32)
        return spec((4, 11, heads, width)), spec((4, 11, heads)), cache, *lists

    named = functools.partial(jao.lightning_indexer, top_k=5, implementation=kernel)
    for mode in range(3):
        traced = jax.jit(named).trace(*operands(quant_mode=mode))
        assert "scores" in traced.lower(lowering_platforms=(platform,)).as_text()
    for change, reason in (
        ({"size": 4}, "block size must be a multiple"),
        ({"width": 96}, "these have 96"),
        ({"heads": 200}, "does not fit"),
        ({"quant_mode": 3}, "reads 8-bit keys"),
    ):
        with pytest.raises(jao.UnsupportedError, match=reason):
            jao.explain(named, *operands(**change), device=device)
