"""float32 operations for the reference, with IEEE 754's results on every device.

The cache's bytes are defined with subnormals kept and with exact division. XLA flushes subnormals
to zero on CPUs and TPUs, and approximates division on accelerators. So these functions split a
number into a significand and an exponent, and compute with those.
"""

import jax
import jax.numpy as jnp

from jax_ascend_ops.core import floats

_MANTISSA_MASK = 2**23 - 1


def exponent_field(x: jax.Array) -> jax.Array:
    """The biased exponent: 0 for zeros and subnormals, and 255 for infinities and NaN."""
    return (floats.to_bits(x) >> 23) & 255


def ceil_exponent(x: jax.Array) -> jax.Array:
    """`exponent_field`, plus 1 if the mantissa is not zero."""
    return exponent_field(x) + (floats.to_bits(x) & _MANTISSA_MASK != 0).astype(jnp.int32)


def max_abs(x: jax.Array) -> jax.Array:
    """The largest |x| along the last axis, which is kept. It is NaN if any element is."""
    sizes = floats.magnitude(floats.to_bits(x), jnp.float32)
    return floats.from_bits(sizes.max(-1, keepdims=True), jnp.float32)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """2^exponent. `jnp.exp2` is inexact for most integers."""
    return _join(jnp.ones_like(exponent, jnp.float32), exponent)


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """a · b. A subnormal product is rounded twice, first to 24 bits, as in XLA and the kernels."""
    (a_significand, a_exponent), (b_significand, b_exponent) = _split(a), _split(b)
    return _join(a_significand * b_significand, a_exponent + b_exponent)


def reciprocal(x: jax.Array) -> jax.Array:
    """1 / x for 0 <= x < 2^126, by long division."""
    significand, exponent = _split(x)
    significand, shift = _split(significand)  # It now has 24 bits, even if x is subnormal.
    divisor = jnp.maximum(significand.astype(jnp.int32), 1)
    quotient, remainder = jnp.zeros_like(divisor), jnp.full_like(divisor, 2**23)
    for _ in range(4):  # 2^47 / divisor, in digits of six bits
        digit, remainder = jnp.divmod(remainder * 64, divisor)
        quotient = quotient * 64 + digit
    rounded = jnp.where(2 * remainder > divisor, quotient + 1, quotient).astype(jnp.float32)
    # 1 / 0 overflows to inf. The constant itself would trouble `debug_infs`, even where unused.
    is_zero = significand == 0
    return _join(jnp.where(is_zero, 1, rounded), jnp.where(is_zero, 128, -47 - exponent - shift))


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns (s, e) with x = s · 2^e, where s is a whole float32, or x if that is not finite."""
    field = exponent_field(x)
    mantissa = floats.to_bits(x) & _MANTISSA_MASK
    whole = jnp.where(field == 0, mantissa, mantissa + 2**23).astype(jnp.float32)
    return jnp.where(field == 255, x, jnp.copysign(whole, x)), jnp.maximum(field, 1) - 150


def _join(significand: jax.Array, exponent: jax.Array) -> jax.Array:
    """significand · 2^exponent, for a significand that is not subnormal."""
    bits, field = floats.to_bits(significand), exponent_field(significand) + exponent

    def with_field(field: jax.Array) -> jax.Array:
        return jnp.clip(field, 1, 254) << 23 | bits & _MANTISSA_MASK

    # The bits of a subnormal count multiples of 2^-149.
    subnormal = jnp.round(floats.from_bits(with_field(field + 149), jnp.float32)).astype(jnp.int32)
    size = jnp.where(field < 1, subnormal, jnp.where(field > 254, 255 << 23, with_field(field)))
    joined = floats.from_bits(size | bits >> 31 << 31, jnp.float32)
    return jnp.where(jnp.isfinite(significand) & (significand != 0), joined, significand)
