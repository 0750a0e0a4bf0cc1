"""Ragged batches over a paged cache: which queries are real, and which keys each one sees."""

import jax
import jax.numpy as jnp

from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32
from jax_ascend_ops.core.types import Array, Extent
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
