"""Transcendental functions for kernel bodies, in arithmetic that the CPU compiler has."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LN2_HIGH = np.float32(355 / 512)  # It has so few bits that its product with an exponent is exact.
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in a float's low bits.


def exp(x: jax.Array) -> jax.Array:
    """e^x of float32, within 2 ULP. A subnormal result is flushed to zero, as in XLA."""
    x = jnp.where(x < -90, -90, jnp.where(x > 90, 90, x))  # NaN passes both tests.
    shifted = x * np.float32(1 / math.log(2)) + _ROUNDER
    whole = shifted - _ROUNDER
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = jnp.full_like(x, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = series * rest + np.float32(1 / math.factorial(power))
    # 2^exponent is applied in two halves, since near the limits it is not a float itself.
    exponent = lax.bitcast_convert_type(shifted, jnp.int32) - _ROUNDER.view(np.int32)
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        series *= lax.bitcast_convert_type((half + 127) << 23, jnp.float32)
    return series
