"""The four quantising modes, as arithmetic on tiles that XLA and the kernels share.

XLA flushes float32 subnormals, turns divisions into products and approximates them on accelerators.
So signs, maxima, powers of two and the one reciprocal are all worked out on integers.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.indexer.formats import FORMATS, INF_BITS, as_float, decode_e8m0

MX_FP8, ROW_SCALED, STATIC, MX_FP4 = range(4)
MX_GROUP = 32

_ONE_BITS = 127 << 23
_MANTISSA = 2**23 - 1


@dataclasses.dataclass(frozen=True)
class Quantiser:
    """A mode with its attributes. It is a `Quantising` for keys of `source`."""

    mode: int
    element_format: str
    round_scale: bool
    x_scale: float
    source: np.dtype | None = None

    def __repr__(self) -> str:
        return f"mode {self.mode} {self.element_format}"

    @property
    def group(self) -> int | None:
        """Elements that share a scale; None for the whole row."""
        return MX_GROUP if self.mode in (MX_FP8, MX_FP4) else None

    @property
    def per_byte(self) -> int:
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
        """For float32 elements, the integers whose maximum over a group is its peak."""
        size = floats.magnitude(floats.to_bits(x), jnp.float32)
        return jnp.where(size < INF_BITS, size, 0) if self.mode == ROW_SCALED else size

    def scale_and_factor(self, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From a group's peak: the bits of the scale to store, and those of the factor to apply."""
        if self.mode == STATIC:
            return peak, jnp.full_like(peak, floats.bits_of(abs(self.x_scale), np.float32))
        largest = FORMATS[self.element_format].largest
        if self.mode == ROW_SCALED:
            return self._row_scale(peak, np.float32(1 / largest))
        if self.mode == MX_FP8:
            at_least = as_float(jnp.maximum(peak, floats.bits_of(1e-4, np.float32)))
            exponent = _ceil_exponent(at_least * np.float32(1 / largest))
            factor = (254 - exponent) << 23
        else:
            exponent = jnp.maximum((peak >> 23) - int(math.log2(largest)), 0)
            factor = jnp.where(peak < 2**23, -(2**31), (254 - exponent) << 23)
        # A negative factor marks a group whose elements are not looked at.
        is_finite = peak < INF_BITS
        return jnp.where(is_finite, exponent, 255), jnp.where(is_finite, factor, -1)

    def codes(self, x: jax.Array, factor: jax.Array) -> jax.Array:
        """int32 codes of float32 elements, given their group's factor."""
        bits, element_format = floats.to_bits(x), FORMATS[self.element_format]
        size, negative = floats.magnitude(bits, jnp.float32), (bits >> 31) & 1
        if self.mode == STATIC and self.x_scale < 0:
            negative ^= 1
        if self.mode == MX_FP4 and self.source == np.float16:
            size = self._as_upstream_reads_float16(size)
        product = as_float(size) * as_float(factor)
        if self.source != np.float16 and self.mode != MX_FP8:
            # A subnormal is its bits times 2^-149, and that power goes into the factor.
            lowered = as_float(jnp.maximum(jnp.maximum(factor, 0) - (149 << 23), 0))
            product = jnp.where(size < 2**23, size.astype(jnp.float32) * lowered, product)
            if self.element_format == "e1m2":  # whose factor 2^-127 has the bits of zero
                halved = as_float(jnp.maximum(size - (127 << 23), 0))
                product = jnp.where(jnp.broadcast_to(factor, x.shape) == 0, halved, product)
        product = as_float(floats.magnitude(floats.to_bits(product), jnp.float32))
        codes = element_format.encode(product, negative)
        if self.group is None:
            return codes
        spoiled = getattr(element_format, "nan", None) or 0
        return jnp.where(jnp.broadcast_to(factor, x.shape) == -1, spoiled, codes)

    def values(self, stored: jax.Array) -> jax.Array:
        """Cache bytes [..., bytes] as float32 [..., d], not yet scaled."""
        codes = stored.astype(jnp.int32)
        if self.per_byte == 2:
            codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(
                *codes.shape[:-1], 2 * codes.shape[-1]
            )
        return FORMATS[self.element_format].decode(codes)

    def factors(self, scales: jax.Array) -> jax.Array:
        """What multiplies the `values` of each group, in float32, from its stored scale."""
        if self.mode == STATIC:
            return jnp.full_like(scales, 1 / self.x_scale)
        return scales if self.mode == ROW_SCALED else decode_e8m0(scales.astype(jnp.int32))

    def dequantise(self, stored: jax.Array, scales: jax.Array) -> jax.Array:
        """float32 [..., d] from cache bytes and their scales [..., columns]."""
        values = self.values(stored)
        if self.mode == STATIC:
            return floats.divide(values, jnp.float32(self.x_scale))
        if self.mode == ROW_SCALED:
            return values * scales
        return values * jnp.repeat(self.factors(scales), MX_GROUP, axis=-1)

    def _row_scale(self, peak: jax.Array, inverse_largest: Any) -> tuple[jax.Array, jax.Array]:
        # A small peak is raised by 2^64 first, so that its scale is a normal number.
        is_small = peak < (64 << 23)
        as_normal = floats.to_bits(peak.astype(jnp.float32)) - (149 << 23)
        raised = jnp.where(peak < 2**23, as_normal, peak) + (64 << 23)
        scale = as_float(jnp.where(is_small, raised, peak)) * inverse_largest
        bits = floats.to_bits(scale) - jnp.where(is_small, 64 << 23, 0)
        # `bits` has an exponent field of 0 or less if the scale is subnormal: shift it into place.
        shift = jnp.clip(1 - (bits >> 23), 1, 26)
        mantissa = (bits & _MANTISSA) | 2**23
        subnormal = (mantissa + (1 << (shift - 1)) - 1 + ((mantissa >> shift) & 1)) >> shift
        stored = jnp.where(bits < 2**23, subnormal, bits)
        if self.round_scale:
            exponent = (stored + _MANTISSA) >> 23
            stored, factor = jnp.maximum(exponent << 23, 2**22), (254 - exponent) << 23
        else:
            factor = _reciprocal(stored)
        return jnp.where(peak == 0, 0, stored), jnp.where(peak == 0, _ONE_BITS, factor)

    def _as_upstream_reads_float16(self, size: jax.Array) -> jax.Array:
        """Upstream passes float16 through bfloat16 with a sticky bit; that alters subnormals."""
        is_subnormal = size < floats.bits_of(2.0**-14, np.float32)
        steps = _as_integer(as_float(size) * 2.0**24 + 2.0**23) - 2**23
        low = steps & (0xFF if self.element_format == "e2m1" else 0x7F)
        steps = jnp.where((low > 0) & (low < 8), steps | 8, steps)
        cut = floats.to_bits(steps.astype(jnp.float32) * 2.0**-24) & -(2**16)
        return jnp.where(is_subnormal, cut, size)


def _as_integer(x: jax.Array) -> jax.Array:
    """For x in [2^23, 2^24]. Mosaic GPU's own conversion does not compile for a T4."""
    return floats.to_bits(x) - (149 << 23)


def _ceil_exponent(x: jax.Array) -> jax.Array:
    return (floats.to_bits(x) + _MANTISSA) >> 23


def _reciprocal(bits: jax.Array) -> jax.Array:
    """The bits of 1 / x, correctly rounded, for 0 <= x < 2^126; those of 1 where it overflows."""
    normal = jnp.where(bits < 2**23, floats.to_bits(bits.astype(jnp.float32)) - (149 << 23), bits)
    mantissa = (normal & _MANTISSA) | 2**23
    quotient = _as_integer(np.float32(2.0**47) / mantissa.astype(jnp.float32))
    for _ in range(4):  # the hardware's division may be a few units off
        excess = 2 * quotient * mantissa  # wraps to twice the distance from 2^47, which is small
        quotient += (excess < -mantissa).astype(jnp.int32) - (excess > mantissa).astype(jnp.int32)
    return jnp.where(bits <= 2**21, _ONE_BITS, ((252 - (normal >> 23)) << 23) + quotient)
