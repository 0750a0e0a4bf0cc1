"""Dtype conversions that give the same result in XLA and in every kernel compiler."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core import floats


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def widen(tile: jax.Array) -> jax.Array:
    """Converts floats narrower than 32 bits to float32, and such integers to int32."""
    if tile.dtype == np.bool_ or tile.dtype.itemsize >= 4:
        return tile
    return tile.astype(jnp.float32 if is_float(tile.dtype) else jnp.int32)


def cast_tile(tile: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`astype` as XLA defines it, between dtypes of up to 32 bits, through a 32-bit type."""
    if tile.dtype == dtype:
        return tile
    wide = widen(tile)
    if dtype == np.bool_:
        return wide != 0
    if tile.dtype == np.bool_:
        ones = jnp.ones(tile.shape, jnp.float32 if is_float(dtype) else jnp.int32)
        wide = jnp.where(tile, ones, jnp.zeros_like(ones))
    elif is_float(dtype) and not is_float(tile.dtype):
        # Adding 0 stops Mosaic GPU from using an int8-to-bfloat16 instruction that only Hopper has.
        wide = wide.astype(jnp.float32) + 0.0
    elif is_float(tile.dtype) and not is_float(dtype):
        wide = _truncate(wide, np.iinfo(dtype).bits)
    return wide.astype(dtype)


def _truncate(x: jax.Array, width: int) -> jax.Array:
    """Converts float32 to a `width`-bit integer held in int32: towards zero, saturating, NaN to 0.

    It works on the bits, because Mosaic's own conversion does not compile for a T4.
    """
    bits = floats.to_bits(x)
    size, sign = floats.magnitude(bits, jnp.float32), bits >> 31
    shift = jnp.clip(157 - (size >> 23), 0, 31)
    whole = ((((bits & (2**23 - 1)) | 2**23) << 7) >> shift ^ sign) - sign
    saturated = jnp.where(
        size < floats.bits_of(2.0 ** (width - 1), np.float32), whole, sign ^ (2 ** (width - 1) - 1)
    )
    return jnp.where(floats.is_nan(bits, jnp.float32), 0, saturated)
