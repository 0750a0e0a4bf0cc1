"""The four quantisation modes, as elementwise arithmetic that XLA and the kernels share.

The cache's bytes must be exact. But XLA flushes float32 subnormals to zero, turns divisions into
multiplications, and approximates them on accelerators. So signs, maxima, powers of two and the one
reciprocal are all computed on the floats' bits, as int32. Three facts are used throughout:

- Adding `n << 23` to the bits of a normal float multiplies it by 2^n.
- `(254 - e) << 23` is the reciprocal of the power of two whose exponent field is e.
- Bits below 2^23 are a subnormal, whose value is those bits times 2^-149.
"""

import dataclasses
import math
from typing import Final, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import division, floats
from jax_ascend_ops.indexer.formats import (
    FORMATS,
    INF_BITS,
    ElementFormat,
    Minifloat,
    as_float,
    decode_e8m0,
)

Mode = Literal[0, 1, 2, 3]
QuantMode = Literal[Mode, "mxfp8", "fp8", "hifloat8", "mxfp4"]

MX_FP8: Final = 0
ROW_SCALED: Final = 1
STATIC: Final = 2
MX_FP4: Final = 3
MX_GROUP = 32  # Elements that share a scale in the two MX (microscaling) modes.

_ONE_BITS = 127 << 23
_MANTISSA_MASK = 2**23 - 1
# Two special factors. A factor of 0 is taken: it stands for 2^-127, by the second fact above.
_ZERO_FACTOR = -(2**31)  # -0.0, for an MX-FP4 group that has only zeros and subnormals
_NON_FINITE_GROUP = -1


@dataclasses.dataclass(frozen=True)
class Quantiser:
    """A mode with its attributes. It implements the kernels' `Quantising` protocol.

    Pickles name this class and its fields, and tuning files hold its `repr`, so none can change. A
    new field needs a default, which an older pickle then takes from the class.

    Attributes:
        source: The dtype that the keys had before they were widened to float32; see `for_keys_of`.
        ceil_scale: Whether mode 3 follows vLLM's rule, which rounds scales up, instead of CANN's.
        flashmla_scale: Whether mode 1 follows FlashMLA's rule, as a `LatentCache` does: the scale
            is the least power of two that is at least both amax / largest and 1e-4.
    """

    mode: Mode
    element_format: ElementFormat
    round_scale: bool
    x_scale: float
    source: np.dtype | None = None
    ceil_scale: bool = False
    flashmla_scale: bool = False

    def __repr__(self) -> str:
        rule = " with FlashMLA's scale" if self.flashmla_scale else ""
        return f"mode {self.mode} {self.element_format}{rule}"

    def for_keys_of(self, dtype: np.dtype) -> "Quantiser":
        """The quantiser for keys of `dtype`. `codes` treats float16 keys differently."""
        return dataclasses.replace(self, source=dtype)

    @property
    def group(self) -> int | None:
        """How many consecutive elements share a scale, or None if the whole key does."""
        return MX_GROUP if self.mode in (MX_FP8, MX_FP4) else None

    @property
    def codes_per_byte(self) -> int:
        return 8 // FORMATS[self.element_format].bits

    @property
    def writes_scales(self) -> bool:
        return self.mode != STATIC

    @property
    def scale_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.group else np.float32)

    def scale_columns(self, head_dim: int) -> int:
        return head_dim // self.group if self.group else 1

    def magnitude_bits(self, x: jax.Array) -> jax.Array:
        """The bits of |x|. Mode 1 leaves infinities and NaN out of amax, so there they give 0."""
        size = floats.magnitude(floats.to_bits(x), jnp.float32)
        return jnp.where(size < INF_BITS, size, 0) if self.mode == ROW_SCALED else size

    def scale_and_factor(self, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From the bits of a group's amax: those of its scale, and those of its multiplier."""
        if self.mode == STATIC:
            return amax, jnp.full_like(amax, floats.bits_of(abs(self.x_scale), np.float32))
        largest = FORMATS[self.element_format].largest
        if self.flashmla_scale:
            exponent = jnp.maximum(_ceil_log2_of_ratio(amax, largest), math.ceil(math.log2(1e-4)))
            return (127 + exponent) << 23, (127 - exponent) << 23
        if self.mode == ROW_SCALED:
            return self._row_scale_and_factor(amax, np.float32(1 / largest))
        if self.mode == MX_FP8:
            clamped = as_float(jnp.maximum(amax, floats.bits_of(1e-4, np.float32)))
            exponent = _ceil_exponent(floats.to_bits(clamped * np.float32(1 / largest)))
            factor = (254 - exponent) << 23
        elif self.ceil_scale:
            exponent = _ceil_log2_of_ratio(jnp.minimum(amax, INF_BITS), largest) + 127
            exponent = jnp.minimum(jnp.maximum(exponent, 1), 254)
            factor = (254 - exponent) << 23
        else:
            exponent = jnp.maximum((amax >> 23) - int(math.log2(largest)), 0)
            factor = jnp.where(amax < 2**23, _ZERO_FACTOR, (254 - exponent) << 23)
        is_finite = amax < INF_BITS
        return jnp.where(is_finite, exponent, 255), jnp.where(is_finite, factor, _NON_FINITE_GROUP)

    def codes(self, x: jax.Array, factor: jax.Array) -> jax.Array:
        """The int32 codes of float32 elements, given the bits of their group's multiplier."""
        bits, element_format = floats.to_bits(x), FORMATS[self.element_format]
        size, negative = floats.magnitude(bits, jnp.float32), (bits >> 31) & 1
        if self.mode == STATIC and self.x_scale < 0:
            negative ^= 1
        if self.mode == MX_FP4 and self.source == np.float16 and not self.ceil_scale:
            size = self._truncate_float16_subnormals(size)
        product = as_float(size) * as_float(factor)
        # A float16 never widens to a subnormal, and MX-FP8 scales a subnormal to a zero code.
        if self.source != np.float16 and self.mode != MX_FP8:
            # Multiply a subnormal's bits, as a number, by factor · 2^-149.
            lowered = as_float(jnp.maximum(jnp.maximum(factor, 0) - (149 << 23), 0))
            product = jnp.where(size < 2**23, size.astype(jnp.float32) * lowered, product)
            if self.element_format == "e1m2":  # Only this format can have the factor 2^-127.
                shifted = as_float(jnp.maximum(size - (127 << 23), 0))
                product = jnp.where(jnp.broadcast_to(factor, x.shape) == 0, shifted, product)
        product = as_float(floats.magnitude(floats.to_bits(product), jnp.float32))
        codes = element_format.encode(product, negative)
        if self.group is None:
            return codes
        # A group with an infinity or NaN is filled with NaN, or with zeros if there is no NaN code.
        filler = (element_format.nan or 0) if isinstance(element_format, Minifloat) else 0
        return jnp.where(jnp.broadcast_to(factor, x.shape) == _NON_FINITE_GROUP, filler, codes)

    def decode_codes(self, stored: jax.Array) -> jax.Array:
        """Converts cache bytes [..., bytes] to float32 [..., d], without applying their scales."""
        codes = stored.astype(jnp.int32)
        if self.codes_per_byte == 2:
            codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(
                *codes.shape[:-1], 2 * codes.shape[-1]
            )
        return FORMATS[self.element_format].decode(codes)

    def decode_scales(self, scales: jax.Array) -> jax.Array:
        """Converts stored scales to the float32 multiplier of each group's decoded codes."""
        if self.mode == STATIC:
            return jnp.full_like(scales, 1 / self.x_scale)
        return scales if self.mode == ROW_SCALED else decode_e8m0(scales.astype(jnp.int32))

    def dequantise(self, stored: jax.Array, scales: jax.Array) -> jax.Array:
        """Converts cache bytes [..., bytes] and their scales [..., columns] to float32 [..., d]."""
        values = self.decode_codes(stored)
        if self.mode == STATIC:
            return division.divide(values, jnp.float32(self.x_scale))
        if self.mode == ROW_SCALED:
            return values * scales
        return values * jnp.repeat(self.decode_scales(scales), MX_GROUP, axis=-1)

    def _row_scale_and_factor(
        self, amax: jax.Array, inverse_largest: np.float32
    ) -> tuple[jax.Array, jax.Array]:
        """Mode 1: scale = amax · inverse_largest, and factor = 1 / scale."""
        # A small amax is multiplied by 2^64 first, so that the product is not flushed to zero.
        is_small = amax < (64 << 23)
        as_normal = floats.to_bits(amax.astype(jnp.float32)) - (149 << 23)
        raised = jnp.where(amax < 2**23, as_normal, amax) + (64 << 23)
        scale = as_float(jnp.where(is_small, raised, amax)) * inverse_largest
        bits = floats.to_bits(scale) - jnp.where(is_small, 64 << 23, 0)
        # If the exponent field is now 0 or less, the scale is subnormal. Shift its mantissa into
        # place, with ties to even. This is its second rounding, where IEEE 754 has only one.
        shift = jnp.clip(1 - (bits >> 23), 1, 26)
        mantissa = (bits & _MANTISSA_MASK) | 2**23
        subnormal = (mantissa + (1 << (shift - 1)) - 1 + ((mantissa >> shift) & 1)) >> shift
        stored = jnp.where(bits < 2**23, subnormal, bits)
        if self.round_scale:
            exponent = _ceil_exponent(stored)
            stored = jnp.maximum(exponent << 23, 2**22)  # An exponent field of 0 means 2^-127.
            factor = (254 - exponent) << 23
        else:
            factor = _reciprocal(stored)
        return jnp.where(amax == 0, 0, stored), jnp.where(amax == 0, _ONE_BITS, factor)

    def _truncate_float16_subnormals(self, size: jax.Array) -> jax.Array:
        """In mode 3, CANN sets a sticky bit in a float16 and then truncates it to bfloat16.

        That can change the code only of a float16 subnormal, so other values are left as they are.
        """
        is_subnormal = size < floats.bits_of(2.0**-14, np.float32)
        half_bits = _to_int32(as_float(size) * 2.0**24 + 2.0**23) - 2**23
        low = half_bits & (0xFF if self.element_format == "e2m1" else 0x7F)
        half_bits = jnp.where((low > 0) & (low < 8), half_bits | 8, half_bits)
        truncated = floats.to_bits(half_bits.astype(jnp.float32) * 2.0**-24) & -(2**16)
        return jnp.where(is_subnormal, truncated, size)


def _to_int32(x: jax.Array) -> jax.Array:
    """Converts x in [2^23, 2^24]. Mosaic GPU's own conversion does not compile for a T4."""
    return floats.to_bits(x) - (149 << 23)


def _ceil_exponent(bits: jax.Array) -> jax.Array:
    """The exponent field of a non-negative float, plus 1 if its mantissa is not zero."""
    return (bits + _MANTISSA_MASK) >> 23


def _ceil_log2_of_ratio(bits: jax.Array, divisor: float) -> jax.Array:
    """⌈log₂(x / divisor)⌉, exactly, from the bits of a normal x.

    The difference of two floats' bits has the exponent of their ratio, and a mantissa of zero only
    if that ratio is a power of two.
    """
    return _ceil_exponent(bits - floats.bits_of(divisor, np.float32))


def _reciprocal(bits: jax.Array) -> jax.Array:
    """The bits of 1 / x, correctly rounded, for 0 <= x < 2^126; those of 1 if it overflows."""
    normal = jnp.where(bits < 2**23, floats.to_bits(bits.astype(jnp.float32)) - (149 << 23), bits)
    mantissa = (normal & _MANTISSA_MASK) | 2**23
    quotient = _to_int32(np.float32(2.0**47) / mantissa.astype(jnp.float32))
    for _ in range(4):  # The hardware's division may be a few units off, so correct it.
        # This wraps around to 2 · (quotient · mantissa - 2^47), which is small enough for int32.
        excess = 2 * quotient * mantissa
        quotient += (excess < -mantissa).astype(jnp.int32) - (excess > mantissa).astype(jnp.int32)
    return jnp.where(bits <= 2**21, _ONE_BITS, ((252 - (normal >> 23)) << 23) + quotient)
