"""Index arithmetic in int32, for static and symbolic extents alike."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.core.types import Extent


def int32(extent: Extent | jax.Array) -> jax.Array:
    """An extent, symbolic or not, as an int32 scalar."""
    return jnp.asarray(extent, jnp.int32)


def iota(size: Extent) -> jax.Array:
    return lax.iota(jnp.int32, size)


def take(source: jax.Array, rows: jax.Array) -> jax.Array:
    """`source[rows]`, with out-of-range rows clamped. An empty `source` gives zeros."""
    if is_empty(*source.shape):
        return jnp.zeros_like(source, shape=(*rows.shape, *source.shape[1:]))
    return source.at[rows].get(mode="clip", wrap_negative_indices=False)


def take_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`take` for a large table, written so that XLA does not copy the table."""
    if table.dtype != jnp.bfloat16:
        return take(table, rows)
    # On a CPU, XLA converts the whole bfloat16 operand of a gather to float32, so we gather bits.
    # The barrier gives each gather its own bitcast, which fuses into it. A bitcast that is shared
    # or hoisted out of a loop becomes a copy.
    table, rows = lax.optimization_barrier((table, rows))
    return floats.from_bits(take(floats.to_bits(table), rows), table.dtype)


def clamp(positions: jax.Array, size: Extent) -> jax.Array:
    """Moves int32 positions into [0, size), for a gather whose other results are discarded.

    The gather would do so itself, but `checkify` reports that. It cannot see into a kernel or the
    XLA path, so only the references and the code around an operator need this.
    """
    return lax.clamp(int32(0), positions, jnp.maximum(int32(size) - 1, 0))


def saturate_to_int32(integers: jax.Array) -> jax.Array:
    """Converts indices to int32. One that does not fit stays out of range, and does not wrap."""
    limit = jnp.iinfo(jnp.int32).max
    if jnp.iinfo(integers.dtype).max > limit:
        integers = jnp.clip(integers, max(jnp.iinfo(integers.dtype).min, -1), limit)
    return integers.astype(jnp.int32)
