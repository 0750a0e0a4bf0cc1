"""Index arithmetic in int32, for static and symbolic extents alike."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.inputs import is_empty


def int32(extent: Any) -> Any:
    """An extent, symbolic or not, as an int32 scalar."""
    return jnp.asarray(extent, jnp.int32)


def iota(size: Any) -> jax.Array:
    return lax.iota(jnp.int32, size)


def take(source: jax.Array, rows: jax.Array) -> jax.Array:
    """`source[rows]`, with rows outside it clamped; zeros if it has none."""
    if is_empty(*source.shape):
        return jnp.zeros_like(source, shape=(*rows.shape, *source.shape[1:]))
    return source.at[rows].get(mode="clip", wrap_negative_indices=False)


def narrow(integers: jax.Array) -> jax.Array:
    """As int32. What does not fit stays out of every range instead of wrapping into one."""
    limit = jnp.iinfo(jnp.int32).max
    if jnp.iinfo(integers.dtype).max > limit:
        integers = jnp.clip(integers, max(jnp.iinfo(integers.dtype).min, -1), limit)
    return integers.astype(jnp.int32)
