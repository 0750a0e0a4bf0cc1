"""Arithmetic that a GPU's compilers would only approximate."""

import jax
import jax.numpy as jnp
from jax import lax

_FRACTION_BITS, _EXPONENT_BIAS, _MAX_EXPONENT = 23, 127, 255
_IMPLICIT_BIT = 1 << _FRACTION_BITS
_ONE, _INFINITY, _NAN, _SIGN = 0x3F800000, 0x7F800000, 0x7FC00000, -(2**31)
# Floats near this one have a spacing of 1, so a sum with it holds an integer in its low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**23, 0x4B400000


def divide(a: jax.Array, b: jax.Array, *, interpret: bool = False) -> jax.Array:
    """a / b for float32 arrays of one shape, with the bits that XLA gives on a CPU.

    That is the nearest float32, with subnormal operands and results taken as zero. XLA and Mosaic
    both compile a GPU's division to `div.full`, which may be 2 ULP off. Here it gives only an
    estimate, which integers correct, so its error does not reach the result.

    It is elementwise jnp, so it serves XLA and any register layout, whatever `interpret` is.
    """
    del interpret
    a_bits, b_bits = _to_bits(a), _to_bits(b)
    a_fraction, b_fraction = a_bits & (_IMPLICIT_BIT - 1), b_bits & (_IMPLICIT_BIT - 1)
    a_exponent, b_exponent = (x >> _FRACTION_BITS & _MAX_EXPONENT for x in (a_bits, b_bits))
    fraction, borrow = divide_fractions(a_fraction, b_fraction, 1 / _to_float(b_fraction | _ONE))
    exponent = a_exponent - b_exponent - borrow + _EXPONENT_BIAS

    is_zero = (a_exponent == 0) | (b_exponent == _MAX_EXPONENT) | (exponent <= 0)
    is_infinite = (a_exponent == _MAX_EXPONENT) | (b_exponent == 0) | (exponent >= _MAX_EXPONENT)
    is_nan = (is_zero & is_infinite) | (jnp.maximum(a_bits & ~_SIGN, b_bits & ~_SIGN) > _INFINITY)
    size = jnp.where(is_zero, 0, (exponent << _FRACTION_BITS) + fraction)
    size = jnp.where(is_nan, _NAN, jnp.where(is_infinite, _INFINITY, size))
    return _to_float(size | (a_bits ^ b_bits) & _SIGN)


def divide_fractions(
    a: jax.Array, b: jax.Array, reciprocal: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Divides two floats in [1, 2), given as their 23 fraction bits.

    Args:
        reciprocal: An estimate of 1 / b, which may be up to 16 ULP off.

    Returns:
        The fraction bits of the rounded quotient, and 1 where that is below 1, else 0.
    """
    borrow = (a - b) >> 31 & 1
    dividend, divisor = (a | _IMPLICIT_BIT) << borrow, b | _IMPLICIT_BIT
    estimate = _to_bits(_to_float(a | _ONE) * reciprocal) + (borrow << _FRACTION_BITS)
    estimate -= _ONE - _IMPLICIT_BIT
    # Both products overflow, but their difference is small, so the low 32 bits hold it exactly.
    remainder = (dividend << _FRACTION_BITS) - estimate * divisor
    # After this correction the result is the estimate or the next integer. The half is taken off
    # in integers, because XLA would merge a float constant with `_ROUNDER`, and so lose it.
    shortfall = (remainder - (divisor >> 1)).astype(jnp.float32) * reciprocal
    correction = _to_bits(shortfall * 2.0**-_FRACTION_BITS + _ROUNDER) - _ROUNDER_BITS
    remainder -= correction * divisor
    # A quotient of two floats never lies halfway between two others, so there are no ties.
    rounds_up = (divisor - 2 * remainder) >> 31 & 1
    return estimate + correction + rounds_up - _IMPLICIT_BIT, borrow


def _to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _to_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
