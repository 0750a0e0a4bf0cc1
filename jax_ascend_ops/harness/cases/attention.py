"""Check cases of sparse attention."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.harness.cases._attention_workloads import WORKLOADS
from jax_ascend_ops.harness.suite import Case, Suite, eager_call
from jax_ascend_ops.testing.comparison import Tolerance

_BATCH, _QUERIES, _BLOCKS, _BLOCK_SIZE, _TABLE_WIDTH = 2, 3, 6, 8, 4
_CAPACITY = _TABLE_WIDTH * _BLOCK_SIZE
_LATENT, _ROPE = 128, 64

_CLOSE = Tolerance(ulps=8, absolute=2e-5)
# An accelerator rounds the softmax's weights to bfloat16, and every gradient reads a rounded `out`.
_IN_BFLOAT16 = Tolerance(ulps=2, of_largest=2**-7)


def _draw_lists(
    rng: np.random.Generator, heads: int, entries: int, *, paged: bool
) -> list[np.ndarray]:
    """Sinks, indices, lengths, query lengths and perhaps a block table.

    The lists have negative, repeated and too large entries, and the last query is padding.
    """
    sinks = rng.standard_normal(heads, np.float32)
    sinks[0] = -np.inf
    indices = rng.integers(-3, _CAPACITY + 2, (_BATCH, _QUERIES, entries), np.int32)
    lengths = rng.integers(_CAPACITY // 2, _CAPACITY + 1, _BATCH, np.int32)
    tables = [rng.integers(0, _BLOCKS, (_BATCH, _TABLE_WIDTH), np.int32)] * paged
    return [sinks, indices, lengths, np.array([_QUERIES, _QUERIES - 1], np.int32), *tables]


def _attend(
    q: jax.Array,
    k: jax.Array | jao.LatentCache,
    v: jax.Array | None,
    sinks: jax.Array,
    indices: jax.Array,
    lengths: jax.Array,
    query_lengths: jax.Array,
    block_table: jax.Array | None = None,
    *,
    value_dim: int | None = None,
    implementation: ImplementationName | None,
) -> object:
    return jao.sparse_attention(
        q,
        k,
        v,
        indices,
        scale=q.shape[3] ** -0.5,
        value_dim=value_dim,
        block_table=block_table,
        lengths=lengths,
        query_lengths=query_lengths,
        causal=True,
        sinks=sinks,
        return_lse=True,
        implementation=implementation,
    )


def _mla_case(
    dtype: DTypeLike, heads: int, width: int, value_dim: int, entries: int, *, paged: bool
) -> Case:
    def make(rng: np.random.Generator) -> list[np.ndarray]:
        rows = (_BLOCKS, _BLOCK_SIZE) if paged else (_BATCH, _CAPACITY)
        q = rng.standard_normal((_BATCH, _QUERIES, heads, width)).astype(dtype)
        k = rng.standard_normal((*rows, 1, width)).astype(dtype)
        return [q, k, *_draw_lists(rng, heads, entries, paged=paged)]

    def function(
        q: jax.Array, k: jax.Array, *lists: jax.Array, implementation: ImplementationName | None
    ) -> object:
        return _attend(q, k, None, *lists, value_dim=value_dim, implementation=implementation)

    name = f"MLA, {'paged ' * paged}{np.dtype(dtype)}, {heads} heads of {width}"
    close = _CLOSE if dtype == np.float32 else _IN_BFLOAT16
    return Case(name, function, make, close, (0, 1, 2), close, transformed=dtype == np.float32)


def _gqa_case() -> Case:
    def make(rng: np.random.Generator) -> list[np.ndarray]:
        q = rng.standard_normal((_BATCH, _QUERIES, 6, 12), np.float32)
        k, v = (rng.standard_normal((_BLOCKS, _BLOCK_SIZE, 2, n), np.float32) for n in (12, 35))
        return [q, k, v, *_draw_lists(rng, 6, 9, paged=True)]

    name = "GQA, paged float32, 6 heads in 2 groups"
    return Case(name, _attend, make, _CLOSE, (0, 1, 2, 3), _CLOSE)


def _latent_case(heads: int) -> Case:
    def make(rng: np.random.Generator) -> list[np.ndarray]:
        q = rng.standard_normal((_BATCH, _QUERIES, heads, _LATENT + _ROPE)).astype(jnp.bfloat16)
        slots = _BLOCKS, _BLOCK_SIZE
        codes = rng.standard_normal((*slots, _LATENT)).astype(jnp.float8_e4m3fn)
        scales = np.exp2(rng.integers(-2, 2, (*slots, 1))).astype(np.float32)
        rope = rng.standard_normal((*slots, _ROPE)).astype(jnp.bfloat16)
        data = np.concatenate([x.view(np.uint8) for x in (codes, scales, rope)], 2)
        return [q, data, *_draw_lists(rng, heads, 20, paged=True)]

    def function(
        q: jax.Array, data: jax.Array, *lists: jax.Array, implementation: ImplementationName | None
    ) -> object:
        cache = jao.LatentCache.from_bytes(data, latent_dim=_LATENT, rope_dim=_ROPE)
        return _attend(q, cache, None, *lists, implementation=implementation)

    name = f"LatentCache, bfloat16, {heads} heads"
    return Case(name, function, make, _IN_BFLOAT16, (0, 2), _IN_BFLOAT16)


_CASES = [
    _mla_case(np.float32, 3, 10, 6, 7, paged=False),
    _gqa_case(),
    _mla_case(jnp.bfloat16, 8, 192, 128, 70, paged=True),
    _latent_case(40),  # Enough heads for the Hopper kernel's "heads_as_rows".
]

_EAGER = eager_call(
    jao.sparse_attention,
    np.ones((1, 1, 4, 32), np.float32),
    np.ones((1, 11, 1, 32), np.float32),
    None,
    np.arange(4).reshape(1, 1, 4),
    scale=0.2,
    value_dim=16,
)

SUITES = [Suite("sparse_attention", _CASES, WORKLOADS, {"eager sparse_attention, 4 keys": _EAGER})]
