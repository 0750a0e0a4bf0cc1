"""The quantising types: each in plain jnp, and as arithmetic on tiles for XLA and the kernels.

h(v) rounds to float16. XLA may skip a conversion there and back, so neither form uses one. The tile
forms round by integer steps, as Mosaic cannot convert floats to integers for a T4.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import widen

_HALF_MAX = 65504.0
_FLAT_ROW = 1e-12  # a row whose range is no larger gets the factor 0


def _to_int8(v: jax.Array, lowest: int, *, ties_away: bool = False) -> jax.Array:
    """Clamps to [lowest, 127] and rounds, with ties to even by default. NaN gives 0."""
    v = jnp.where(
        v > lowest, jnp.where(v < 127, v, 127), jnp.where(v <= lowest, lowest, jnp.zeros_like(v))
    )
    if ties_away:  # a tie ends in a zero bit, and nothing else crosses one by gaining it
        v = floats.from_bits(floats.to_bits(v) | 1, v.dtype)
    return floats.to_bits(v + 1.5 * 2.0 ** jnp.finfo(v.dtype).nmant).astype(jnp.int8)


def _half_precision(v: jax.Array) -> jax.Array:
    """h(v) of a float32 in float16's normal range. Outside it, the codes come out the same."""
    bits = floats.to_bits(v)  # its only reader, or XLA's CPU would store a quotient in between
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & -0x2000
    return floats.from_bits(jnp.where(floats.is_nan(bits, v.dtype), bits, rounded), v.dtype)


def _half(v: jax.Array) -> jax.Array:
    """h(v) of any float32."""
    subnormal = lax.round(v * 2.0**24, lax.RoundingMethod.TO_NEAREST_EVEN) * 2.0**-24
    normal = lax.reduce_precision(v, exponent_bits=5, mantissa_bits=10)
    return jnp.where(jnp.abs(v) < 2.0**-14, subnormal, normal)


def _unfused(v: jax.Array) -> jax.Array:
    """Keeps a compiler from merging a product with the sum that follows, and rounding only once."""
    bits, infinity = floats.to_bits(v), floats.bits_of(np.inf, v.dtype)
    return floats.from_bits(jnp.where(bits == infinity, bits - 1, bits), v.dtype)


def static_factor(scale: jax.Array, x_dtype: np.dtype, *, divides: bool) -> jax.Array:
    """What x is multiplied by, for a scale of one element."""
    factor = widen(scale)
    factor = 1 / factor if divides else factor
    return _half(factor) if x_dtype == jnp.float16 else factor


def quantise_plainly(
    x: jax.Array, scale: jax.Array, *offset: jax.Array, divides: bool, in_half: bool, lowest: int
) -> jax.Array:
    """sat(h(h(x · scale) + offset)), or with x / scale; with no h unless `in_half`."""
    h = _half if in_half else _unfused
    v = h(floats.divide(widen(x), scale) if divides else widen(x) * widen(scale))
    if offset:
        v = h(v + offset[0].astype(v.dtype))
    return jnp.round(jnp.clip(v, lowest, 127)).astype(jnp.int8)


def quantise(
    x: jax.Array, scale: jax.Array, *offset: jax.Array, divides: bool, in_half: bool, lowest: int
) -> jax.Array:
    h = _half_precision if in_half else _unfused
    v = h(floats.divide(x, scale) if divides else x * scale)
    if offset:
        v = h(v + offset[0].astype(v.dtype))
    return _to_int8(v, lowest)


def dequantise(q: jax.Array, scale: jax.Array, *offset: jax.Array, in_half: bool) -> jax.Array:
    """(q - offset) · scale, widened. The difference and the product are exact for 16-bit scales."""
    steps, scale = widen(q) - widen(offset[0]) if offset else widen(q), widen(scale)
    x = steps.astype(scale.dtype) * scale
    return (
        jnp.where(x > _HALF_MAX, _HALF_MAX, jnp.where(x < -_HALF_MAX, -_HALF_MAX, x))
        if in_half
        else x
    )


def _factor(steps: int, span: jax.Array) -> jax.Array:
    """steps / span, or 0 for a flat row, whose gradient a division by 0 would make NaN."""
    has_range = span > _FLAT_ROW
    return jnp.where(has_range, steps / jnp.where(has_range, span, 1), 0)


@dataclasses.dataclass(frozen=True)
class DynamicQuantiser:
    """One scale for each row, and if `asymmetric` an offset. It is a `RowQuantising`."""

    asymmetric: bool

    @property
    def parameter_count(self) -> int:
        return 1 + self.asymmetric

    def plain_parameters(self, x: jax.Array) -> tuple[Any, Any]:
        x = x.astype(jnp.float32)
        ends = (x.max(-1), (-x).max(-1)) if self.asymmetric else (jnp.abs(x).max(-1),)
        has_nan = jnp.isnan((x * x).sum(-1))  # which a maximum on XLA's CPU may drop
        return self._of_ends(*(jnp.where(has_nan, np.nan, end) for end in ends))

    def plainly(self, x: jax.Array) -> tuple[jax.Array, ...]:
        parameters, (factor, *offset) = self.plain_parameters(x)
        v = x.astype(jnp.float32) * factor[..., None]
        v = _unfused(v) + offset[0][..., None] if offset else v
        return jnp.clip(lax.round(v), -128, 127).astype(jnp.int8), *parameters

    def sort_keys(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Integers in the order of x and of -x, or of |x|. Any NaN tops one of them."""
        bits = widen(floats.to_bits(x))
        if not self.asymmetric:
            return (floats.magnitude(bits, x.dtype),)
        rank = floats.sort_key(bits, x.dtype)
        return rank, -rank

    def parameters(self, dtype: np.dtype, *peaks: jax.Array) -> tuple[Any, Any]:
        def value(rank: jax.Array) -> jax.Array:
            size = floats.from_bits(jnp.abs(rank).astype(floats.bits_dtype(dtype)), dtype)
            return jnp.where(rank < 0, size.astype(jnp.float32) * -1, size.astype(jnp.float32))

        return self._of_ends(*map(value, peaks))

    def codes(self, x: jax.Array, factor: jax.Array, *offset: jax.Array) -> jax.Array:
        v = x.astype(jnp.float32) * factor
        return _to_int8(_unfused(v) + offset[0] if offset else v, -128, ties_away=True)

    def _of_ends(self, high: jax.Array, *minus_low: jax.Array) -> tuple[Any, Any]:
        """From max |x|, or from max x and max -x: each row's results, and `codes`' factors."""
        if not minus_low:
            return (high * (1 / 127),), (_factor(127, high),)
        span = high + minus_low[0]
        factor = _factor(255, span)
        offset = (minus_low[0] - high) * factor / 2
        return (floats.divide(span, jnp.full_like(span, 255)), offset), (factor, offset)
