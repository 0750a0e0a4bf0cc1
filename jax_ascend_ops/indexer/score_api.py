"""`indexer_scores` and `lightning_indexer`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.indexer import shape_rule
from jax_ascend_ops.indexer.cache import IndexerCache
from jax_ascend_ops.indexer.checks import check_top_k
from jax_ascend_ops.indexer.reader import SCORES
from jax_ascend_ops.indexer.selection import BEST_POSITIONS


@with_shape_rule(shape_rule.scores)
def indexer_scores(
    q: Any,
    weights: Any,
    cache: IndexerCache,
    block_table: Any,
    lengths: Any,
    *,
    causal: bool = True,
    compress_ratio: int = 1,
    residual: Any = None,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """The lightning indexer's score of each cached key for each query, in float32.

    score[b, i, j] = Σ_h weights[b, i, h] · max(0, q[b, i, h] · key[b, j]), where key j of sequence
    b is row `j % block_size` of block `block_table[b, j // block_size]`.

    Args:
        q: [B, Sq, H, head_dim] of any float dtype. For FP8 codes, fold their scales into `weights`.
        weights: [B, Sq, H] of any float dtype.
        cache: The keys.
        block_table: Integers [B, blocks]. Entries that a sequence's length does not reach are free.
        lengths: Integers [B], the number of keys L of each sequence.
        causal: The queries are a sequence's last Sq tokens, and query i sees only the keys
            j < (L·compress_ratio + residual - Sq + i + 1) // compress_ratio.
        compress_ratio: Tokens for each cached key.
        residual: An integer or integers [B], below `compress_ratio`: tokens not yet compressed.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        float32 [B, Sq, blocks · block_size], -inf where a query does not see a key. Under a trace,
        where values cannot raise, the keys of a block outside the cache score NaN.
    """
    operands, rule = _check(
        q, weights, cache, block_table, lengths, causal, compress_ratio, residual
    )
    return _run(operands, rule=rule, top_k=None, request=Request.of(implementation))


@with_shape_rule(shape_rule.best_keys)
def lightning_indexer(
    q: Any,
    weights: Any,
    cache: IndexerCache,
    block_table: Any,
    lengths: Any,
    *,
    top_k: int,
    causal: bool = True,
    compress_ratio: int = 1,
    residual: Any = None,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """The positions of each query's `top_k` best keys by `indexer_scores`, with its arguments.

    Returns:
        int32 [B, Sq, top_k]: positions in the sequence, not slots. Best first, the lower position
        first on a tie, and -1 once a query sees no more keys.
    """
    top_k = check_top_k(top_k)
    operands, rule = _check(
        q, weights, cache, block_table, lengths, causal, compress_ratio, residual
    )
    return _run(operands, rule=rule, top_k=top_k, request=Request.of(implementation))


class _Rule(NamedTuple):
    causal: bool
    compress_ratio: int


def _check(
    q: Any,
    weights: Any,
    cache: Any,
    block_table: Any,
    lengths: Any,
    causal: Any,
    ratio: Any,
    residual: Any,
) -> tuple[Any, _Rule]:
    if not isinstance(cache, IndexerCache):
        raise TypeError(
            f"cache must be an IndexerCache (see its from_arrays); got {type(cache).__name__}"
        )
    q, weights = inputs.as_array("q", q), inputs.as_array("weights", weights)
    for name, array in (("q", q), ("weights", weights)):
        if array.dtype.kind != "f" and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must have a float dtype; got {array.dtype}")
    if q.ndim != 4 or q.shape[3] != cache.head_dim:
        raise ValueError(f"q must have shape [B, Sq, H, {cache.head_dim}]; got {q.shape}")
    if (ratio := inputs.as_integer("compress_ratio", ratio)) < 1:
        raise ValueError(f"compress_ratio must be at least 1; got {ratio}")
    block_table = inputs.as_integer_array("block_table", block_table)
    lengths = inputs.as_integer_array("lengths", lengths)
    if block_table.ndim != 2 or block_table.shape[0] != q.shape[0]:
        raise ValueError(
            f"block_table must have shape [{q.shape[0]}, blocks]; got {block_table.shape}"
        )
    shapes = {"weights": (weights, q.shape[:3]), "lengths": (lengths, q.shape[:1])}
    if residual is not None:
        residual = inputs.as_integer_array("residual", residual)
        shapes["residual"] = (residual, q.shape[:1] if residual.ndim else ())
    for name, (array, shape) in shapes.items():
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}; got {array.shape}")

    if residual is not None:
        _check_range("residual", inputs.concrete_values(residual), ratio)
    known_lengths, table = inputs.concrete_values(lengths), inputs.concrete_values(block_table)
    _check_range("lengths", known_lengths, block_table.shape[1] * cache.block_size + 1)
    if known_lengths is not None and table is not None and _strays(table, cache.num_blocks):
        reached = np.arange(table.shape[1]) * cache.block_size < known_lengths[:, None]
        _check_range("block_table's entries in use", table[reached], cache.num_blocks)
    operands = q, weights, cache, inputs.clip_before_narrowing(block_table), lengths, residual
    return operands, _Rule(inputs.as_flag("causal", causal), ratio)


def _strays(values: np.ndarray, stop: Any) -> bool:
    return inputs.is_static(stop) and not inputs.all_in_range(values, stop)


def _check_range(name: str, values: np.ndarray | None, stop: Any) -> None:
    if values is not None and _strays(values, stop):
        outside = values[(values < 0) | (values >= stop)]
        raise ValueError(f"{name} must be in [0, {stop}); got {outside[0]}")


def _limits(lengths: jax.Array, residual: Any, queries: Any, keys: Any, rule: _Rule) -> Any:
    """int32 [B, Sq]: how many keys each query sees."""
    lengths = jnp.clip(saturate_to_int32(lengths), 0, int32(keys))[:, None]
    residual = int32(0) if residual is None else saturate_to_int32(residual)
    residual = jnp.clip(residual, 0, rule.compress_ratio - 1).reshape(-1, 1)
    later = int32(queries) - 1 - iota(queries) if rule.causal else jnp.zeros(queries, jnp.int32)
    return jnp.maximum(lengths + (residual - later[None]) // rule.compress_ratio, 0)


@functools.partial(jax.jit, static_argnames=("rule", "top_k", "request"))
def _run(operands: Any, *, rule: _Rule, top_k: int | None, request: Request) -> jax.Array:
    def run(q: Any, weights: Any, cache: IndexerCache, table: Any, lengths: Any, rest: Any) -> Any:
        limits = _limits(lengths, rest, q.shape[1], table.shape[1] * cache.block_size, rule)
        scores = compute(
            SCORES,
            request,
            q.astype(jnp.float32) if q.dtype.itemsize > 4 else q,
            weights.astype(jnp.float32),
            *jax.tree.leaves(cache),
            saturate_to_int32(table),
            limits,
            quantiser=cache._quantiser,
            block_size=cache.block_size,
        )
        if top_k is None:
            return scores
        return compute(
            BEST_POSITIONS, Request(None), lax.stop_gradient(scores), limits, top_k=top_k
        )

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(operands[0])[:2]), *operands)
