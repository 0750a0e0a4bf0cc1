"""Conversions that mean the same in XLA and in every kernel compiler."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def widen(tile: jax.Array) -> jax.Array:
    """Numbers of under 32 bits as float32 or int32."""
    if tile.dtype == np.bool_ or tile.dtype.itemsize >= 4:
        return tile
    return tile.astype(jnp.float32 if is_float(tile.dtype) else jnp.int32)


def cast_tile(tile: jax.Array, dtype: Any) -> jax.Array:
    """`astype` as XLA defines it, between dtypes of up to 32 bits, by way of 32 bits."""
    if tile.dtype == dtype:
        return tile
    wide = widen(tile)
    if dtype == np.bool_:
        return wide != 0
    if tile.dtype == np.bool_:
        ones = jnp.ones(tile.shape, jnp.float32 if is_float(dtype) else jnp.int32)
        wide = jnp.where(tile, ones, jnp.zeros_like(ones))
    elif is_float(dtype) and not is_float(tile.dtype):
        # Without the sum, Mosaic GPU takes int8 to bfloat16 in a way that only Hopper has.
        wide = wide.astype(jnp.float32) + 0.0
    elif is_float(tile.dtype) and not is_float(dtype):
        wide = _truncate(wide, np.iinfo(dtype).bits)
    return wide.astype(dtype)


def _truncate(x: jax.Array, width: int) -> jax.Array:
    """Towards zero, saturating; NaN gives 0. Mosaic's own conversion does not compile for a T4."""
    bits = floats.to_bits(x)
    size, sign = floats.magnitude(bits, jnp.float32), bits >> 31
    shift = jnp.clip(157 - (size >> 23), 0, 31)
    whole = ((((bits & (2**23 - 1)) | 2**23) << 7) >> shift ^ sign) - sign
    saturated = jnp.where(
        size < floats.bits_of(2.0 ** (width - 1), np.float32), whole, sign ^ (2 ** (width - 1) - 1)
    )
    return jnp.where(floats.is_nan(bits, jnp.float32), 0, saturated)
