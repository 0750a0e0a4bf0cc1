"""Transcendental functions of float32, in arithmetic that the CPU compiler has.

The compiler inlines those of `BY_PRIMITIVE`, each of which is within 4 ULP. All flush subnormals to
zero, as XLA does.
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
_LARGEST_EXPONENT = 90  # Beyond this, either way, e^x is infinite or is flushed to zero.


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
    return _scaled(*_reduced(within(x, _LARGEST_EXPONENT)))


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


def _excess_and_exponent(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns (m - 1, n) as floats, where x = m · 2^n and m lies between √½ and √2."""
    exponent = (_bits(x) - _ROOT_HALF_BITS) >> 23
    return _float(_bits(x) - (exponent << 23)) - 1, exponent.astype(jnp.float32)


def log(x: jax.Array) -> jax.Array:
    """With x = m · 2^n and m near 1, log m = 2 · atanh((m - 1) / (m + 1))."""
    excess, whole = _excess_and_exponent(x)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    # This is 2 · ratio plus the series, arranged so that the largest term is exact.
    near_one = excess - ratio * (excess - 2 * square * polynomial(square, _ATANH_TERMS))
    result = whole * _LN2_HIGH + (near_one + whole * _LN2_LOW)
    result = jnp.where(x < np.inf, result, x)
    return jnp.where(x == 0, -np.inf, jnp.where(x < 0, np.nan, result))


def _leading_bits(x: jax.Array) -> jax.Array:
    """The first 12 significant bits. A product of two such numbers is exact, fused or not."""
    return _float(_bits(x) & np.int32(-(2**12)))


def _precise_log(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logarithm of a positive normal x, to about 30 bits, as `_leading_bits` and a rest."""
    excess, whole = _excess_and_exponent(x)
    reciprocal = 1 / (excess + 2)
    high, excess_high = _leading_bits(excess * reciprocal), _leading_bits(excess)
    low = (excess - 2 * high - high * excess_high - high * (excess - excess_high)) * reciprocal
    ratio = high + low
    square = ratio * ratio
    series = ratio * square * polynomial(square, [*_ATANH_TERMS, 1 / 11, 1 / 13])
    small = 2 * (low + series) + whole * _LN2_LOW
    leading = _leading_bits(whole * _LN2_HIGH + 2 * high + small)
    return leading, whole * _LN2_HIGH - leading + 2 * high + small


def _power_of_magnitude(x: jax.Array, y: jax.Array) -> jax.Array:
    """e^(y · log x) for x ≥ 0. One float would hold that exponent too coarsely, so two do."""
    (leading, rest), y_high = _precise_log(x), _leading_bits(y)
    high, low = y_high * leading, (y - y_high) * leading + y * rest
    is_ordinary = (x > 0) & (x < np.inf)
    rough = y * jnp.where(is_ordinary, leading, jnp.where(x == 0, -np.inf, x))
    is_in_range = jnp.abs(rough) < _LARGEST_EXPONENT
    high = jnp.where(is_in_range, high, within(rough, _LARGEST_EXPONENT))
    low = jnp.where(is_in_range, low, np.float32(0))
    whole, exponent = _nearest((high + low) * np.float32(1 / math.log(2)))
    return _scaled(_small_expm1(high - whole * _LN2_HIGH + (low - whole * _LN2_LOW)), exponent)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """x ** y within 6 ULP, with the special cases of C's `pow`."""
    size = jnp.abs(x)
    result = jnp.where((size == 1) | (y == 0), np.float32(1), _power_of_magnitude(size, y))
    is_whole = jnp.floor(y) == y
    is_odd = is_whole & (jnp.floor(y * 0.5) != y * 0.5)
    result = jnp.where(is_odd & (_bits(x) < 0), -result, result)
    return jnp.where((x < 0) & (x > -np.inf) & ~is_whole, np.nan, result)


BY_PRIMITIVE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "exp": exp,
    "exp2": exp2,
    "log": log,
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "tanh": tanh,
}
