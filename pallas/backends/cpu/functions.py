"""Transcendental functions of float32, in arithmetic that the CPU compiler has.

The compiler inlines these for the primitives of the same names. Each is within 4 ULP, and flushes
subnormals to zero as XLA does.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.polynomials import polynomial

_LN2_HIGH = np.float32(355 / 512)  # It has so few bits that its product with an exponent is exact.
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in a float's low bits.
_ROOT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)
# Taylor series, lowest power first: of (e^x - 1 - x) / x² in x, and of (atanh(x) - x) / x³ in x².
_EXP_TERMS = [1 / math.factorial(n) for n in range(2, 8)]
_ATANH_TERMS = [1 / n for n in (3, 5, 7, 9)]


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def within(x: jax.Array, limit: float) -> jax.Array:
    """Clips x, in one instruction for each side. NaN passes both tests."""
    x = jnp.where(x > limit, np.float32(limit), x)
    return jnp.where(x < -limit, np.float32(-limit), x)


def _nearest(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest integer, as float32 and as int32."""
    shifted = x + _ROUNDER
    return shifted - _ROUNDER, _bits(shifted) - _ROUNDER.view(np.int32)


def _small_expm1(x: jax.Array) -> jax.Array:
    """e^x - 1 for |x| up to ln(2) / 2."""
    return x + x * x * polynomial(x, _EXP_TERMS)


def _reduced(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns (f, n) with e^x = (1 + f) · 2^n."""
    whole, exponent = _nearest(x * np.float32(1 / math.log(2)))
    return _small_expm1(x - whole * _LN2_HIGH - whole * _LN2_LOW), exponent


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return _float((exponent + 127) << 23)


def _scaled(fraction: jax.Array, exponent: jax.Array) -> jax.Array:
    """(1 + fraction) · 2^exponent, in two steps, since the power alone may not be a float."""
    half = exponent >> 1
    return (1 + fraction) * _power_of_two(half) * _power_of_two(exponent - half)


def exp(x: jax.Array) -> jax.Array:
    return _scaled(*_reduced(within(x, 90)))


def exp2(x: jax.Array) -> jax.Array:
    x = within(x, 130)
    whole, exponent = _nearest(x)
    return _scaled(_small_expm1((x - whole) * np.float32(math.log(2))), exponent)


def tanh(x: jax.Array) -> jax.Array:
    """g / (g + 2), where g = e^(2|x|) - 1 is formed without cancellation."""
    size = jnp.abs(x)
    fraction, exponent = _reduced(2 * jnp.where(size > 10, np.float32(10), size))
    power = _power_of_two(exponent)
    grown = power * fraction + (power - 1)
    return _float(_bits(grown / (grown + 2)) | _bits(x) & np.int32(-(2**31)))


def log(x: jax.Array) -> jax.Array:
    """With x = m · 2^n and m near 1, log m = 2 · atanh((m - 1) / (m + 1))."""
    exponent = (_bits(x) - _ROOT_HALF_BITS) >> 23
    excess, whole = _float(_bits(x) - (exponent << 23)) - 1, exponent.astype(jnp.float32)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    # This is 2 · ratio plus the series, arranged so that the largest term is exact.
    near_one = excess - ratio * (excess - 2 * square * polynomial(square, _ATANH_TERMS))
    result = whole * _LN2_HIGH + (near_one + whole * _LN2_LOW)
    result = jnp.where(x < np.inf, result, x)
    return jnp.where(x == 0, -np.inf, jnp.where(x < 0, np.nan, result))


BY_PRIMITIVE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "exp": exp,
    "exp2": exp2,
    "log": log,
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "tanh": tanh,
}
