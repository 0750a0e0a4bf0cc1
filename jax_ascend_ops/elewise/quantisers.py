"""The quantisers' formulas, for the XLA path and the kernels.

They round with integer operations, for two reasons. XLA may remove a conversion to float16 and
back, and Mosaic cannot compile a conversion from float to integer for a T4.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import widen
from jax_ascend_ops.core.division import Divide, divide_on_gpu
from jax_ascend_ops.pallas.row_quantise.arithmetic import RowParameters

_FLOAT16_MAX = 65504.0
# A row whose range is no larger counts as constant, because its scale would be subnormal.
_MIN_ROW_RANGE = 2.0**-118


def quantise(
    x: jax.Array,
    scale: jax.Array,
    offset: jax.Array | None = None,
    *,
    divide: Divide,
    divides: bool,
    in_float16: bool,
    lowest: int,
) -> jax.Array:
    """The int8 codes of x · scale + offset, for operands of at least 32 bits.

    Args:
        divide: The platform's division.
        divides: Whether to use x / scale instead.
        in_float16: Whether each step is rounded to float16.
        lowest: The lowest code, -128 or -127.
    """
    rounded = _round_to_float16_precision if in_float16 else _prevent_fma
    value = rounded(divide(x, scale) if divides else x * scale)
    if offset is not None:
        value = rounded(value + offset.astype(value.dtype))
    return _to_int8(value, lowest)


def dequantise(
    q: jax.Array, scale: jax.Array, offset: jax.Array | None = None, *, in_float16: bool
) -> jax.Array:
    """(q - offset) · scale, in at least 32 bits, which is exact for a 16-bit scale.

    With `in_float16`, the result saturates at the largest finite float16.
    """
    steps = widen(q) if offset is None else widen(q) - widen(offset)
    scale = widen(scale)
    x = steps.astype(scale.dtype) * scale
    if not in_float16:
        return x
    return jnp.where(x > _FLOAT16_MAX, _FLOAT16_MAX, jnp.where(x < -_FLOAT16_MAX, -_FLOAT16_MAX, x))


@dataclasses.dataclass(frozen=True)
class DynamicQuantiser:
    """The `RowQuantising` of `dynamic_quant`: a scale for each row, and an offset if `asymmetric`.

    A symmetric row depends on max |x|, and an asymmetric one on max x and max -x.

    Attributes:
        on_gpu: Whether quotients must be corrected, since the platform only approximates them.
    """

    asymmetric: bool
    on_gpu: bool = False

    @property
    def parameter_count(self) -> int:
        return 2 if self.asymmetric else 1

    def sort_keys(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """The sort keys of |x|, or of x and -x. A NaN of either sign is the maximum of one."""
        bits = widen(floats.to_bits(x))
        if not self.asymmetric:
            return (floats.magnitude(bits, x.dtype),)
        key = floats.sort_key(bits, x.dtype)
        return key, -key

    def parameters(self, dtype: np.dtype, *maxima: jax.Array) -> RowParameters:
        def decode(key: jax.Array) -> jax.Array:
            size = floats.from_bits(jnp.abs(key).astype(floats.bits_dtype(dtype)), dtype)
            return jnp.where(key < 0, size.astype(jnp.float32) * -1, size.astype(jnp.float32))

        return self.parameters_from_floats(*map(decode, maxima))

    def parameters_from_floats(
        self, high: jax.Array, minus_low: jax.Array | None = None
    ) -> RowParameters:
        """`parameters`, given max |x|, or max x and max -x, as float32."""
        if minus_low is None:
            return RowParameters([high * (1 / 127)], [self._steps_per_unit(127, high)])
        # Huge extremes are halved, so that their sum and difference do not overflow. They are
        # compared one by one, because a T4 lacks the instruction for `maximum`.
        is_huge, one = (high >= 2.0**126) | (minus_low >= 2.0**126), jnp.ones_like(high)
        unit = jnp.where(is_huge, 0.5, one)
        high, minus_low, steps = high * unit, minus_low * unit, 255 * unit
        span, minus_middle = high + minus_low, (minus_low - high) * jnp.where(is_huge, one, 0.5)
        factor = self._steps_per_unit(steps, span)
        offset = minus_middle * factor
        # A constant row has codes of 0, so only its offset can carry its value.
        is_constant = (span <= _MIN_ROW_RANGE) & (minus_middle != 0)
        divide = divide_on_gpu if self.on_gpu else floats.divide
        scale = jnp.where(is_constant, one, divide(span, steps))
        stored_offset = jnp.where(is_constant, minus_middle, offset)
        # A compiler may otherwise fuse the offset's own product into the sum in `codes`.
        return RowParameters([scale, stored_offset], [factor, _prevent_fma(offset)])

    def codes(self, x: jax.Array, factor: jax.Array, offset: jax.Array | None = None) -> jax.Array:
        value = x.astype(jnp.float32) * factor
        if offset is not None:
            value = _prevent_fma(value) + offset
        return _to_int8(value, -128, ties_away=True)

    def _steps_per_unit(self, steps: int | jax.Array, span: jax.Array) -> jax.Array:
        """steps / span, or 0 for a constant row. It never divides by 0."""
        has_range = span > _MIN_ROW_RANGE
        span = jnp.where(has_range, span, 1)
        quotient = divide_on_gpu(jnp.float32(steps), span) if self.on_gpu else steps / span
        return jnp.where(has_range, quotient, 0)


def _to_int8(x: jax.Array, lowest: int, *, ties_away: bool = False) -> jax.Array:
    """Clamps to [lowest, 127] and rounds, by default with ties to even. NaN gives 0."""
    x = jnp.where(
        x > lowest, jnp.where(x < 127, x, 127), jnp.where(x <= lowest, lowest, jnp.zeros_like(x))
    )
    if ties_away:
        # Set the lowest mantissa bit, so that exact ties round away from zero. That bit is 0 in
        # every tie, so no other value becomes a tie or crosses one.
        x = floats.from_bits(floats.to_bits(x) | 1, x.dtype)
    # The sum has a spacing of 1, so the addition rounds x and leaves the integer in the low bits.
    return floats.to_bits(x + 1.5 * 2.0 ** jnp.finfo(x.dtype).nmant).astype(jnp.int8)


def _round_to_float16_precision(x: jax.Array) -> jax.Array:
    """Rounds float32 to a 10-bit mantissa, with ties to even.

    That equals rounding to float16 within its normal range. Outside it, the codes are the same.
    """
    # x is read only once. On a CPU, XLA would store a quotient that had two readers in memory.
    bits = floats.to_bits(x)
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & -0x2000
    return floats.from_bits(jnp.where(floats.is_nan(bits, x.dtype), bits, rounded), x.dtype)


def _prevent_fma(product: jax.Array) -> jax.Array:
    """Stops a compiler from fusing `product` with the next sum, which would round only once.

    It replaces +inf with the largest finite value. That changes no code, and cannot be optimised
    away.
    """
    bits, infinity = floats.to_bits(product), floats.bits_of(np.inf, product.dtype)
    return floats.from_bits(jnp.where(bits == infinity, bits - 1, bits), product.dtype)
