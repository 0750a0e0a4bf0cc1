"""The cache's number formats, in int32 and float32 arithmetic that every backend has.

Each format has two methods. `encode(size, negative)` takes float32 magnitudes and int32 sign bits,
and returns int32 codes. `decode(codes)` returns float32. A float32 has 23 mantissa bits and an
exponent bias of 127, which is where those two numbers come from below.
"""

import dataclasses
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats

ElementFormat = Literal["e4m3", "e5m2", "hifloat8", "e2m1", "e1m2"]

FP8_DTYPES = {"e4m3": np.dtype(jnp.float8_e4m3fn), "e5m2": np.dtype(jnp.float8_e5m2)}
INF_BITS = floats.bits_of(np.inf, np.float32)


def as_float(bits: jax.Array) -> jax.Array:
    """The float32 that has these bits."""
    return floats.from_bits(bits, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Minifloat:
    """A float with sign, exponent and mantissa fields, and subnormals. Ties round to even.

    Attributes:
        bits: The width of a code.
        mantissa: The width of its mantissa field.
        bias: The bias of its exponent field.
        largest: The largest finite value.
        overflow: The code for a value that rounds past `largest`: infinity, NaN or `largest`.
        nan: The code for NaN, if the format has one.
    """

    bits: int
    mantissa: int
    bias: int
    largest: float
    overflow: int
    nan: int | None = None

    @property
    def _has_infinity(self) -> bool:
        return self.nan not in (None, self.overflow)

    def encode(self, size: jax.Array, negative: jax.Array) -> jax.Array:
        bits, dropped = floats.to_bits(size), 23 - self.mantissa
        rebias = (127 - self.bias) << 23
        # Adding just under half a unit, and the lowest bit that is kept, rounds ties to even.
        normal = (bits - rebias + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
        # The last place of `shifter` is worth one subnormal step, so the sum is rounded to those.
        shifter = 2.0 ** (1 - self.bias + dropped)
        subnormal = floats.to_bits(size + shifter) - floats.bits_of(shifter, np.float32)
        codes = jnp.minimum(jnp.where(bits < rebias + 2**23, subnormal, normal), self.overflow)
        if self._has_infinity:
            codes = jnp.where(bits > INF_BITS, cast(int, self.nan), codes)
        return codes | (negative << (self.bits - 1))

    def decode(self, codes: jax.Array) -> jax.Array:
        unsigned = codes & (2 ** (self.bits - 1) - 1)
        normal = as_float((unsigned << (23 - self.mantissa)) + ((127 - self.bias) << 23))
        subnormal = unsigned.astype(jnp.float32) * 2.0 ** (1 - self.bias - self.mantissa)
        size = jnp.where(unsigned < 2**self.mantissa, subnormal, normal)
        if self.nan is not None:
            size = jnp.where(unsigned >= self.overflow, np.nan, size)
        if self._has_infinity:
            size = jnp.where(unsigned == self.overflow, np.inf, size)
        return as_float(floats.to_bits(size) | ((codes >> (self.bits - 1)) << 31))


@dataclasses.dataclass(frozen=True)
class HiFloat8:
    """Huawei's tapered 8-bit float: the further the exponent is from 0, the shorter the mantissa.

    docs/indexer.md has the bit layout. `encode` follows CANN's operator: ties round away from
    zero, infinity saturates, and NaN becomes zero.
    """

    bits: int = 8
    largest: float = 32768.0

    def encode(self, size: jax.Array, negative: jax.Array) -> jax.Array:
        unclamped = floats.to_bits(size)
        bits = jnp.minimum(unclamped, floats.bits_of(self.largest, np.float32))
        # Round first, because that can raise the exponent and so change the layout.
        unit = (1 << 23) >> self._mantissa_bits(jnp.abs((bits >> 23) - 127))
        bits = (bits + (unit >> 1)) & -unit

        exponent = (bits >> 23) - 127
        abs_exponent = jnp.abs(exponent)
        width = self._mantissa_bits(abs_exponent)
        exponent_sign = (exponent >> 31) & 16
        # Exponents of 0 and ±1 have a long prefix. The others have two bits, and exponent bits.
        short_prefix = ((4 - width) << 5) | exponent_sign | ((abs_exponent << width) & 15)
        long_prefix = (8 << abs_exponent) | (exponent_sign >> 1)
        codes = jnp.where(abs_exponent < 2, long_prefix, short_prefix)
        codes |= (bits & (2**23 - 1)) >> (23 - width)
        # The codes 1 to 7 are the powers of two from 2^-22 to 2^-16.
        codes = jnp.where(abs_exponent > 15, jnp.maximum(exponent + 23, 1), codes)
        is_zero = (unclamped < floats.bits_of(2.0**-23, np.float32)) | (unclamped > INF_BITS)
        return jnp.where(is_zero, 0, codes | (negative << 7))

    def decode(self, codes: jax.Array) -> jax.Array:
        unsigned = codes & 127
        width = jnp.minimum(4 - (unsigned >> 5), 3)
        has_short_prefix = unsigned >= 32
        abs_exponent = jnp.where(has_short_prefix, (16 | (unsigned & 15)) >> width, unsigned >> 4)
        is_below_one = unsigned & jnp.where(has_short_prefix, 16, 8) != 0
        exponent = jnp.where(is_below_one, -abs_exponent, abs_exponent)
        mantissa = (unsigned << (23 - width)) & (2**23 - 1)
        bits = jnp.where(unsigned < 8, (unsigned + 104) << 23, ((exponent + 127) << 23) | mantissa)
        bits = jnp.where(unsigned == 0x6F, INF_BITS, jnp.where(unsigned == 0, 0, bits))
        return jnp.where(codes == 0x80, np.nan, as_float(bits | ((codes >> 7) << 31)))

    @staticmethod
    def _mantissa_bits(abs_exponent: jax.Array) -> jax.Array:
        lost = sum((abs_exponent > limit).astype(jnp.int32) for limit in (3, 7, 15))
        return 3 - cast(jax.Array, lost)


FORMATS: dict[ElementFormat, Minifloat | HiFloat8] = {
    "e4m3": Minifloat(bits=8, mantissa=3, bias=7, largest=448, overflow=0x7F, nan=0x7F),
    "e5m2": Minifloat(bits=8, mantissa=2, bias=15, largest=57344, overflow=0x7C, nan=0x7E),
    "hifloat8": HiFloat8(),
    "e2m1": Minifloat(bits=4, mantissa=1, bias=1, largest=6, overflow=7),
    "e1m2": Minifloat(bits=4, mantissa=2, bias=1, largest=1.75, overflow=7),
}


def decode_on_cpu(element_format: ElementFormat, codes: jax.Array) -> jax.Array:
    """`decode` of int16 codes for a CPU kernel, in a third of the instructions.

    A minifloat's fields are moved into a float16, which the processor widens, subnormals included.
    """
    fields = FORMATS[element_format]
    if not isinstance(fields, Minifloat):
        return fields.decode(codes.astype(jnp.int32))
    unsigned = codes & (2 ** (fields.bits - 1) - 1)
    bits = (unsigned << (10 - fields.mantissa)) | (codes << (16 - fields.bits)) & -(2**15)
    if element_format == "e4m3":  # Only E5M2 has its NaN where a float16 does.
        bits |= jnp.where(unsigned == fields.nan, np.int16(-1), np.int16(0))
    return floats.from_bits(bits, jnp.float16).astype(jnp.float32) * 2.0 ** (15 - fields.bias)


def decode_e8m0(codes: jax.Array) -> jax.Array:
    """Decodes MX scales: a code means 2^(code - 127), except that 255 is NaN."""
    return jnp.where(codes == 255, np.nan, as_float(jnp.where(codes == 0, 2**22, codes << 23)))
