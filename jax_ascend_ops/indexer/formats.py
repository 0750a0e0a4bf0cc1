"""The cache's number formats, in int32 and float32 arithmetic that every backend has.

`encode(size, negative)` takes a float32 magnitude and an int32 sign bit, and gives int32 codes.
`decode(codes)` gives float32.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats

INF_BITS = floats.bits_of(np.inf, np.float32)


def as_float(bits: jax.Array) -> jax.Array:
    return floats.from_bits(bits, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Minifloat:
    """Sign, exponent and mantissa fields, with subnormals; rounds to nearest, ties to even.

    Attributes:
        overflow: The code for what rounds past the largest finite value.
        nan: The code for NaN, if there is one.
    """

    bits: int
    mantissa: int
    bias: int
    largest: float
    overflow: int
    nan: int | None = None

    def encode(self, size: jax.Array, negative: jax.Array) -> jax.Array:
        bits, dropped = floats.to_bits(size), 23 - self.mantissa
        rebias = (127 - self.bias) << 23
        normal = (bits - rebias + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
        # Adding a float whose last place is the subnormal step rounds to that step.
        shifter = 2.0 ** (1 - self.bias + dropped)
        subnormal = floats.to_bits(size + shifter) - floats.bits_of(shifter, np.float32)
        codes = jnp.minimum(jnp.where(bits < rebias + 2**23, subnormal, normal), self.overflow)
        if self.nan not in (None, self.overflow):
            codes = jnp.where(bits > INF_BITS, self.nan, codes)
        return codes | (negative << (self.bits - 1))

    def decode(self, codes: jax.Array) -> jax.Array:
        field = codes & (2 ** (self.bits - 1) - 1)
        normal = as_float((field << (23 - self.mantissa)) + ((127 - self.bias) << 23))
        subnormal = field.astype(jnp.float32) * 2.0 ** (1 - self.bias - self.mantissa)
        size = jnp.where(field < 2**self.mantissa, subnormal, normal)
        if self.nan is not None:
            size = jnp.where(field >= self.overflow, np.nan, size)
        if self.nan not in (None, self.overflow):
            size = jnp.where(field == self.overflow, np.inf, size)
        return as_float(floats.to_bits(size) | ((codes >> (self.bits - 1)) << 31))


@dataclasses.dataclass(frozen=True)
class HiFloat8:
    """Huawei's tapered 8-bit float: the further the exponent is from 0, the shorter the mantissa.

    As the operator encodes it: ties round away from zero, infinity saturates and NaN gives zero.
    """

    bits: int = 8
    largest: float = 32768.0

    def encode(self, size: jax.Array, negative: jax.Array) -> jax.Array:
        given = floats.to_bits(size)
        bits = jnp.minimum(given, floats.bits_of(self.largest, np.float32))
        unit = (1 << 23) >> self._mantissa_bits(jnp.abs((bits >> 23) - 127))
        bits = (bits + (unit >> 1)) & -unit

        exponent = (bits >> 23) - 127
        distance = jnp.abs(exponent)
        width = self._mantissa_bits(distance)
        below_one = (exponent >> 31) & 16
        far = ((4 - width) << 5) | below_one | ((distance << width) & 15)
        near = (8 << distance) | (below_one >> 1)
        codes = jnp.where(distance < 2, near, far) | ((bits & (2**23 - 1)) >> (23 - width))
        codes = jnp.where(distance > 15, jnp.maximum(exponent + 23, 1), codes)
        is_zero = (given < floats.bits_of(2.0**-23, np.float32)) | (given > INF_BITS)
        return jnp.where(is_zero, 0, codes | (negative << 7))

    def decode(self, codes: jax.Array) -> jax.Array:
        field = codes & 127
        width = jnp.minimum(4 - (field >> 5), 3)
        is_far = field >= 32
        distance = jnp.where(is_far, (16 | (field & 15)) >> width, field >> 4)
        below_one = field & jnp.where(is_far, 16, 8) != 0
        exponent = jnp.where(below_one, -distance, distance)
        fraction = (field << (23 - width)) & (2**23 - 1)
        bits = jnp.where(field < 8, (field + 104) << 23, ((exponent + 127) << 23) | fraction)
        bits = jnp.where(field == 0x6F, INF_BITS, jnp.where(field == 0, 0, bits))
        return jnp.where(codes == 0x80, np.nan, as_float(bits | ((codes >> 7) << 31)))

    @staticmethod
    def _mantissa_bits(distance: jax.Array) -> jax.Array:
        return 3 - sum((distance > limit).astype(jnp.int32) for limit in (3, 7, 15))  # type: ignore[return-value]


FORMATS: dict[str, Minifloat | HiFloat8] = {
    "e4m3": Minifloat(bits=8, mantissa=3, bias=7, largest=448, overflow=0x7F, nan=0x7F),
    "e5m2": Minifloat(bits=8, mantissa=2, bias=15, largest=57344, overflow=0x7C, nan=0x7E),
    "hifloat8": HiFloat8(),
    "e2m1": Minifloat(bits=4, mantissa=1, bias=1, largest=6, overflow=7),
    "e1m2": Minifloat(bits=4, mantissa=2, bias=1, largest=1.75, overflow=7),
}


def decode_e8m0(codes: jax.Array) -> jax.Array:
    """2^(code - 127); 255 is NaN."""
    return jnp.where(codes == 255, np.nan, as_float(jnp.where(codes == 0, 2**22, codes << 23)))
