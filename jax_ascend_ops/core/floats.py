"""Floats as bit patterns.

XLA's CPU and TPU arithmetic treats subnormals as zero, so whatever must be exact for them is done
on integers.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def bits_dtype(dtype: Any) -> np.dtype:
    """The signed integer as wide as `dtype`."""
    return np.dtype(f"int{8 * np.dtype(dtype).itemsize}")


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, bits_dtype(x.dtype))


def from_bits(bits: jax.Array, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(bits, dtype)


def bits_of(value: float, dtype: Any) -> int:
    """The bit pattern of the constant `value` in `dtype`."""
    return int(np.array(value, dtype).view(bits_dtype(dtype)))


def magnitude(bits: jax.Array, dtype: Any) -> jax.Array:
    """`bits` of a `dtype` without the sign. They may have been widened."""
    return bits & np.iinfo(bits_dtype(dtype)).max


def is_nan(bits: jax.Array, dtype: Any) -> jax.Array:
    return magnitude(bits, dtype) > bits_of(np.inf, dtype)


def rank(bits: jax.Array, dtype: Any, nan_wins: Any = None) -> jax.Array:
    """An integer that orders floats by value. The two zeros tie.

    NaN is below everything, or above everything where `nan_wins`.
    """
    size, lowest = magnitude(bits, dtype), bits.dtype.type(lowest_rank(dtype))
    nan_rank = lowest if nan_wins is None else jnp.where(nan_wins, ~lowest, lowest)
    return jnp.where(is_nan(bits, dtype), nan_rank, jnp.where(bits < 0, -size, size))


def lowest_rank(dtype: Any) -> int:
    return int(np.iinfo(bits_dtype(dtype)).min)


def accumulator_dtype(dtype: Any) -> np.dtype:
    """float32, or float64 for float64."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """x / divisor, rounded once.

    XLA would multiply by the reciprocal of a broadcast divisor, so this one depends on x.
    """
    return x / jnp.where(jnp.isnan(x), 1, divisor.astype(x.dtype))
