"""Ragged batches over a paged cache: which queries are real, what they see, and where keys are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import inputs, meshes, shapes
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32
from jax_ascend_ops.core.types import Array, ArrayLike, Extent
from jax_ascend_ops.indexer import checks


def check_query_lengths(query_lengths: object, batch: Extent, queries: Extent) -> Array | None:
    """Checks for None or integers [batch], which must be from 0 to `queries` if concrete."""
    if query_lengths is None:
        return None
    array = inputs.as_integer_array("query_lengths", query_lengths)
    if array.shape != (batch,):
        raise ValueError(f"query_lengths must have shape ({batch},); got {array.shape}")
    checks.check_range("query_lengths", inputs.concrete_values(array), queries + 1)
    return inputs.clip_before_narrowing(array)


def later_queries(query_lengths: jax.Array | None, queries: Extent) -> jax.Array:
    """int32 [B or 1, Sq]: how many real queries follow each one. It is negative for padding."""
    counts = int32(queries)
    if query_lengths is not None:
        counts = jnp.clip(saturate_to_int32(query_lengths), 0, counts)
    return counts.reshape(-1, 1) - 1 - iota(queries)[None]


def visible_counts(
    lengths: jax.Array,
    query_lengths: jax.Array | None,
    *,
    queries: Extent,
    capacity: Extent,
    causal: bool,
    compress_ratio: int = 1,
    residual: jax.Array | None = None,
) -> jax.Array:
    """int32 [B, Sq]: how many keys each query sees. Traced values out of range are clipped.

    Args:
        lengths: Integers [B], the number of keys in each sequence.
        query_lengths: Integers [B], the number of real queries, or None if all are real. The others
            see no key.
        queries: Sq.
        capacity: The most keys that a sequence can have.
        residual: An integer or integers [B], the tokens that are not yet compressed into a key.
    """
    lengths = jnp.clip(saturate_to_int32(lengths), 0, int32(capacity))[:, None]
    residual = int32(0) if residual is None else saturate_to_int32(residual)
    residual = jnp.clip(residual, 0, compress_ratio - 1).reshape(-1, 1)
    later = later_queries(query_lengths, queries)
    hidden_tokens = jnp.maximum(later, 0) if causal else 0
    counts = jnp.maximum(lengths + (residual - hidden_tokens) // compress_ratio, 0)
    return jnp.where(later >= 0, counts, 0)


def slots_of(
    block_table: jax.Array, positions: jax.Array, block_size: int, num_blocks: Extent
) -> jax.Array:
    """int32 [B, n]: the slots of int32 positions [n] or [B, n], which the int32 table must span.

    A position whose block is not one of the cache's `num_blocks` gets -1.
    """
    columns, rows = (jnp.atleast_2d(x) for x in jnp.divmod(positions, block_size))
    blocks = jnp.take_along_axis(block_table, columns, axis=1, mode="clip")
    exists = (blocks >= 0) & (blocks < int32(num_blocks))
    return jnp.where(exists, blocks * block_size + rows, -1)


def slot_mapping(
    block_table: ArrayLike,
    positions: ArrayLike,
    block_size: int,
    *,
    query_lengths: ArrayLike | None = None,
) -> jax.Array:
    """Finds the slot of each token in a paged cache, for the cache's `write`.

    Position j of sequence b is row `j % block_size` of block `block_table[b, j // block_size]`.

    Args:
        block_table: Integers `[B, blocks]`. Entries that no real token reaches may hold anything.
        positions: Integers `[B, S]`, or `[B]` for one token each: where each token is in its
            sequence. A negative position is padding.
        block_size: The number of slots in each block of the cache.
        query_lengths: Integers `[B]` from 0 to S, the number of real tokens at the start of each
            row. The rest are padding, whatever their positions.

    Returns:
        int32 slots with the shape of `positions`. Padding gets -1, which `write` skips.

    Raises:
        TypeError, ValueError: For a wrong argument, or a concrete token that is past the table, or
            whose entry in it is negative or too large for any cache. Traced values cannot raise:
            such a token gets -1, and `query_lengths` is clipped.
    """
    table = inputs.as_integer_array("block_table", block_table)
    positions = inputs.as_integer_array("positions", positions)
    block_size = checks.check_positive("block_size", block_size, checks.MAX_SLOTS)
    shapes.check_rank("block_table", table.shape, 2)
    batch, tokens = (*shapes.check_rank("positions", positions.shape, 1, 2), 1)[:2]
    shapes.common_extent("the batch sizes of block_table and positions", table.shape[0], batch)
    query_lengths = check_query_lengths(query_lengths, batch, tokens)
    _check_positions(table, positions, query_lengths, block_size)
    table, positions = inputs.clip_before_narrowing(table), inputs.clip_before_narrowing(positions)
    return _slot_mapping(table, positions, query_lengths, block_size=block_size)


def _check_positions(
    block_table: Array, positions: Array, query_lengths: Array | None, block_size: int
) -> None:
    """Checks the real tokens, if it is known which they are."""
    span, values = checks.check_span(block_table, block_size), inputs.concrete_values(positions)
    if values is None or not inputs.is_static(span):
        return
    values = values[:, None] if values.ndim == 1 else values
    is_real = values >= 0
    if query_lengths is not None:
        if (counts := inputs.concrete_values(query_lengths)) is None:
            return
        is_real &= np.arange(values.shape[1]) < counts[:, None]
    real = values[is_real].astype(np.uint64)
    if (last := int(real.max(initial=0))) >= span and real.size:
        raise ValueError(
            f"positions holds {last}, past the end of a block_table that spans {span} tokens"
        )
    if (table := inputs.concrete_values(block_table)) is not None:
        in_use = table[is_real.nonzero()[0], real // block_size]
        checks.check_range("block_table's entries in use", in_use, checks.MAX_SLOTS // block_size)


@functools.partial(jax.jit, static_argnames="block_size")
def _slot_mapping(
    table: jax.Array, positions: jax.Array, query_lengths: jax.Array | None, *, block_size: int
) -> jax.Array:
    def run(table: jax.Array, positions: jax.Array, query_lengths: jax.Array | None) -> jax.Array:
        if inputs.is_empty(*table.shape, *positions.shape):
            return jnp.full_like(positions, -1, jnp.int32)
        rows = saturate_to_int32(positions[:, None] if positions.ndim == 1 else positions)
        is_real = (rows >= 0) & (rows < int32(table.shape[1] * block_size))
        is_real &= later_queries(query_lengths, rows.shape[1]) >= 0
        rows, most_blocks = jnp.where(is_real, rows, 0), checks.MAX_SLOTS // block_size
        slots = slots_of(saturate_to_int32(table), rows, block_size, most_blocks)
        return jnp.where(is_real, slots, -1).reshape(positions.shape)

    spec = PartitionSpec(*meshes.spec_of(positions))
    return meshes.with_auto_axes(run, spec, table, positions, query_lengths)
