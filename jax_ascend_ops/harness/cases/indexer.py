"""Check cases of the cache write and the lightning indexer."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.harness.cases._indexer_workloads import SCORES, SELECTIONS, WRITES, draw_cache
from jax_ascend_ops.harness.suite import Case, Suite, eager_call
from jax_ascend_ops.indexer.formats import ElementFormat
from jax_ascend_ops.indexer.quantiser import Mode
from jax_ascend_ops.testing.comparison import Tolerance


def _write_case(
    mode: Mode,
    element_format: ElementFormat,
    dtype: DTypeLike,
    tokens: int,
    width: int,
    *,
    spare: int = 0,
    transformed: bool = False,
    round_scale: bool = True,
    x_scale: float = 1.0,
    ceil_scale: bool = False,
) -> Case:
    """Keys of many magnitudes, with zeros, inf, NaN and skipped tokens, into a cache in use."""

    def make(rng: np.random.Generator) -> list[np.ndarray]:
        x = rng.standard_normal((tokens, width)) * 10 ** rng.uniform(-5, 3, (tokens, 1))
        x[1:2], x[2:3, 5], x[3:4, 40:41] = 0, np.inf, np.nan
        slots = rng.permutation(np.arange(150, dtype=np.int32))[:tokens]
        slots[4::5] = -1
        return [*draw_cache(rng, 30, 5, width, mode, spare), x.astype(dtype), slots]

    function = functools.partial(
        jao.indexer_quant_cache,
        quant_mode=mode,
        element_format=element_format,
        round_scale=round_scale,
        x_scale=x_scale,
        ceil_scale=ceil_scale,
    )
    name = f"mode {mode} {element_format}, {np.dtype(dtype)}[{tokens}, {width}]"
    name += ", ceil_scale" if ceil_scale else ""
    return Case(name, function, make, transformed=transformed)


def _typed_write_case() -> Case:
    """The cache and its scales have FP8 dtypes, where the other cases have bytes."""
    case = _write_case(0, "e4m3", jnp.bfloat16, 5, 64)

    def make(rng: np.random.Generator) -> list[np.ndarray]:
        codes, scales, *tokens = case.make(rng)
        return [codes.view(jnp.float8_e4m3fn), scales.view(jnp.float8_e8m0fnu), *tokens]

    return Case(f"{case.name}, FP8", case.function, make)


def _latent_write_case(dtype: DTypeLike, latent_dim: int, rope_dim: int) -> Case:
    """The write of a `LatentCache` that is in use, from its bytes and back to them."""
    slot_bytes = latent_dim + latent_dim // 32 + 2 * rope_dim

    def make(rng: np.random.Generator) -> list[np.ndarray]:
        x = rng.standard_normal((7, latent_dim + rope_dim)) * 10 ** rng.uniform(-5, 3, (7, 1))
        x[1], x[2, 5], x[3, 40], x[5, -1] = 0, np.inf, np.nan, np.nan
        slots = rng.permutation(np.arange(20, dtype=np.int32))[:7]
        slots[4] = -1
        return [rng.integers(0, 0x60, (4, 5, slot_bytes), np.uint8), x.astype(dtype), slots]

    def function(
        data: jax.Array,
        x: jax.Array,
        slots: jax.Array,
        *,
        implementation: ImplementationName | None,
    ) -> jax.Array:
        cache = jao.LatentCache.from_bytes(data, latent_dim=latent_dim, rope_dim=rope_dim)
        return cache.write(x, slots, implementation=implementation).to_bytes()

    return Case(f"LatentCache, {np.dtype(dtype)}[7, {latent_dim} + {rope_dim}]", function, make)


_WRITE_CASES = [
    _write_case(1, "e4m3", jnp.bfloat16, 7, 128, transformed=True),
    _write_case(0, "e5m2", np.float16, 1, 32, spare=3, transformed=True),
    _write_case(0, "e4m3", np.float32, 0, 64, transformed=True),
    _write_case(1, "hifloat8", np.float32, 9, 96, spare=2, round_scale=False),
    _write_case(2, "hifloat8", np.float16, 6, 64, x_scale=-0.3),
    _write_case(3, "e2m1", np.float16, 6, 128),
    _write_case(3, "e1m2", jnp.bfloat16, 6, 64, spare=1),
    _typed_write_case(),
    _write_case(1, "e4m3", jnp.bfloat16, 70, 128),
    _write_case(1, "e5m2", jnp.bfloat16, 5, 288),  # Wide enough for XLA's "long_rows".
    _write_case(3, "e2m1", jnp.bfloat16, 6, 128, ceil_scale=True),
    _latent_write_case(jnp.bfloat16, 512, 64),
    _latent_write_case(np.float32, 256, 24),
]


def _score_case(
    mode: Mode,
    queries: int,
    blocks: int,
    *,
    size: int = 3,
    width: int = 32,
    top_k: int | None = None,
    transformed: bool = False,
    causal: bool = True,
    compress_ratio: int = 1,
    residual: int | None = None,
    ragged: bool = False,
) -> Case:
    """Two sequences of up to `blocks` blocks. With `top_k` it is a case of `lightning_indexer`.

    If `ragged`, the first sequence ends in padded queries that hold NaN.
    """

    def make(rng: np.random.Generator) -> list[np.ndarray]:
        q = rng.standard_normal((2, queries, 3, width), np.float32)
        weights = rng.standard_normal((2, queries, 3), np.float32)
        block_table = rng.integers(0, 6, (2, blocks), np.int32)
        lengths = rng.integers(0, size * blocks + 1, 2, np.int32)
        arrays = [q, weights, *draw_cache(rng, 6, size, width, mode), block_table, lengths]
        if not ragged:
            return arrays
        real = rng.integers(1, queries)
        q[0, real:], weights[0, real:] = np.nan, np.nan
        return [*arrays, np.array([real, queries], np.int32)]

    indexer: Callable[..., jax.Array] = jao.indexer_scores
    if top_k:
        indexer = functools.partial(jao.lightning_indexer, top_k=top_k)
    masked = functools.partial(
        indexer, causal=causal, compress_ratio=compress_ratio, residual=residual
    )

    def function(
        q: jax.Array,
        weights: jax.Array,
        codes: jax.Array,
        scales: jax.Array,
        block_table: jax.Array,
        lengths: jax.Array,
        query_lengths: jax.Array | None = None,
        *,
        implementation: ImplementationName | None,
    ) -> jax.Array:
        cache = jao.IndexerCache.from_arrays(
            codes, scales, quant_mode=mode, element_format="e4m3" if mode == 1 else None
        )
        arrays = q, weights, cache, block_table, lengths
        return masked(*arrays, query_lengths=query_lengths, implementation=implementation)

    close = Tolerance(ulps=8, absolute=2e-5 * (width / 32) ** 2)
    name = f"mode {mode}, {queries} queries, {size * blocks} keys"
    name += ", query_lengths" if ragged else ""
    differentiable = () if top_k else (0, 1)
    return Case(name, function, make, close, differentiable, close, transformed)


def _fp8_query_case() -> Case:
    """Queries and keys are small integers, whose sums even FP8 tensor cores keep exactly."""
    case = _score_case(1, 1, 2, size=64, width=128)

    def make(rng: np.random.Generator) -> list[np.ndarray]:
        q, weights, codes, *others = case.make(rng)
        q, codes = (rng.integers(-2, 3, x.shape).astype(jnp.float8_e4m3fn) for x in (q, codes))
        return [q, weights, codes.view(np.uint8), *others]

    return dataclasses.replace(case, name=f"{case.name}, FP8 queries", make=make, differentiable=())


_SCORE_CASES = [
    _score_case(1, 2, 5, transformed=True),
    _score_case(0, 5, 3, compress_ratio=4, residual=1),
    _score_case(3, 1, 1, causal=False),
    _score_case(1, 0, 2, transformed=True),
    _score_case(1, 2, 5, size=64, width=128),
    _score_case(0, 1, 3, size=32, width=128),
    _score_case(1, 4, 2, size=32, width=128, ragged=True),
    _fp8_query_case(),
]
_TOP_K_CASES = [
    _score_case(1, 3, 5, top_k=4, transformed=True),
    _score_case(2, 1, 1, top_k=9),
    _score_case(1, 1, 0, top_k=1),
    _score_case(1, 1, 2, size=32, width=128, top_k=4),  # A size that the kernels support.
    _score_case(1, 4, 2, size=32, width=128, top_k=4, causal=False, ragged=True),
]


def _eager_indexer(
    function: Callable[..., jax.Array], **options: int
) -> Callable[[], Callable[[], object]]:
    """`eager_call` for a function of a cache, which is not allocated until it is needed."""

    def prepare() -> Callable[[], object]:
        q, weights = np.ones((1, 1, 4, 32), np.float32), np.ones((1, 1, 4), np.float32)
        block_table, lengths = np.array([[2, 0]]), np.array([11])
        cache = jao.IndexerCache.empty(4, 8, 32)
        return eager_call(function, q, weights, cache, block_table, lengths, **options)()

    return prepare


_EAGER_WRITE = eager_call(
    jao.indexer_quant_cache,
    *draw_cache(np.random.default_rng(0), 4, 8, 128, mode=1),
    np.ones((4, 128), np.float32),
    np.arange(4),
    element_format="e4m3",
)

SUITES = [
    Suite("indexer_quant_cache", _WRITE_CASES, WRITES, {"eager write, 4 tokens": _EAGER_WRITE}),
    Suite(
        "indexer_scores",
        _SCORE_CASES,
        SCORES,
        {"eager indexer_scores, 11 keys": _eager_indexer(jao.indexer_scores)},
    ),
    Suite(
        "lightning_indexer",
        _TOP_K_CASES,
        SELECTIONS,
        {"eager lightning_indexer, 11 keys": _eager_indexer(jao.lightning_indexer, top_k=4)},
    ),
]
