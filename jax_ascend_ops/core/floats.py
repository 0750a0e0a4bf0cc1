"""Floats as bit patterns.

XLA's CPU and TPU arithmetic treats subnormals as zero, so whatever must be exact for them is done
on integers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_ascend_ops.core.inputs import is_static


def bits_dtype(dtype: DTypeLike) -> np.dtype:
    """The signed integer as wide as `dtype`."""
    return np.dtype(f"int{8 * np.dtype(dtype).itemsize}")


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, bits_dtype(x.dtype))


def from_bits(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    return lax.bitcast_convert_type(bits, dtype)


def bitcast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`lax.bitcast_convert_type` between widths, which adds or removes a last axis.

    An export that holds that operation cannot be called if its shape is symbolic, since StableHLO
    does not infer the result's. Shifts then take its place, with the lowest bits first.
    """
    old, new = jax.dtypes.itemsize_bits(x.dtype), jax.dtypes.itemsize_bits(dtype)
    if old == new or is_static(*x.shape):
        return lax.bitcast_convert_type(x, dtype)
    wide = jnp.dtype(f"uint{max(old, new)}")
    shifts = np.arange(0, max(old, new), min(old, new), dtype=wide)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{old}")).astype(wide)
    if old < new:
        bits = (bits << lax.broadcast(shifts, x.shape[:-1])).sum(-1, wide)
    else:
        bits = bits[..., None] >> lax.broadcast(shifts, x.shape) & (2**new - 1)
    return lax.bitcast_convert_type(bits.astype(jnp.dtype(f"uint{new}")), dtype)


def bits_of(value: float, dtype: DTypeLike) -> int:
    """The bit pattern of the constant `value` in `dtype`."""
    return int(np.array(value, dtype).view(bits_dtype(dtype)))


def magnitude(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Clears the sign in the bit pattern of a `dtype`, which may have been sign-extended."""
    return bits & np.iinfo(bits_dtype(dtype)).max


def is_nan(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    return magnitude(bits, dtype) > bits_of(np.inf, dtype)


def sort_key(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """An integer that orders floats by value, given their bits. +0 and -0 get the same key.

    A NaN's key lies beyond that of the infinity of its sign.
    """
    return sort_key_from_magnitude(bits, magnitude(bits, dtype))


def sort_key_from_magnitude(bits: jax.Array, size: jax.Array) -> jax.Array:
    """`sort_key`, for a caller that has already computed the `magnitude` of `bits`."""
    return jnp.where(bits < 0, -size, size)


def argmax_key(
    bits: jax.Array, dtype: DTypeLike, nan_is_greatest: jax.Array | bool | None = None
) -> jax.Array:
    """`sort_key`, but every NaN gets the lowest key, or the highest where `nan_is_greatest`."""
    lowest = bits.dtype.type(lowest_sort_key(dtype))
    nan_key = lowest if nan_is_greatest is None else jnp.where(nan_is_greatest, ~lowest, lowest)
    return jnp.where(is_nan(bits, dtype), nan_key, sort_key(bits, dtype))


def lowest_sort_key(dtype: DTypeLike) -> int:
    return int(np.iinfo(bits_dtype(dtype)).min)


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are summed: float32, or float64 for float64."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """x / divisor, rounded once.

    XLA turns division by a broadcast value into multiplication by its reciprocal, which rounds
    twice. Making the divisor depend on x prevents that.
    """
    return x / jnp.where(jnp.isnan(x), 1, divisor.astype(x.dtype))


def nan_where(flags: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with NaN where `flags` is set. The derivative of x is kept.

    It makes no NaN if no flag is set, so that `debug_nans` and `checkify` find none.
    """
    nan_bits = bits_dtype(x.dtype).type(bits_of(np.nan, x.dtype))
    return jnp.where(flags, x + from_bits(jnp.where(flags, nan_bits, 0), x.dtype), x)


def round_to_float16(x: jax.Array) -> jax.Array:
    """The float16 nearest to each float32, as float32.

    Converting to float16 and back would not do, because XLA may remove such a pair.
    """
    subnormal = lax.round(x * 2.0**24, lax.RoundingMethod.TO_NEAREST_EVEN) * 2.0**-24
    normal = lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
    return jnp.where(jnp.abs(x) < 2.0**-14, subnormal, normal)
