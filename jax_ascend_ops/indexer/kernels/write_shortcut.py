"""A `Quantiser`'s arithmetic in a third of the instructions, for groups of ordinary magnitude.

In such a group every element is finite, the scale and its reciprocal are normal, and a subnormal
element has a code of zero whether or not the device flushes it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.indexer.formats import FORMATS, FP8_DTYPES, Minifloat, as_float
from jax_ascend_ops.indexer.quantiser import MX_FP4, ROW_SCALED, STATIC, Quantiser
from jax_ascend_ops.pallas.backends.gpu.arithmetic import divide_fractions

_MANTISSA_MASK = 2**23 - 1
_ONE_BITS = 127 << 23
_HUGE_BITS = floats.bits_of(2.0**126, np.float32)
# HiFloat8 keeps up to 3 mantissa bits, and its ties round away from zero. So a code depends only
# on a float's sign, its exponent and 4 mantissa bits.
_HIFLOAT8_IGNORED_BITS = 19
# For each exponent, the slope and the intercept of the line from a value to its code.
_FP4_LINES = {"e2m1": [(2.0, 0), (1.0, 2), (0.5, 4)], "e1m2": [(4.0, 0)]}


@dataclasses.dataclass(frozen=True)
class WriteShortcut:
    """Implements the GPU kernel's `Shortcut` protocol.

    Attributes:
        general: What it must agree with, after `for_keys_of`.
        converts_fp8: Whether to use the device's conversion. That saturates, which never shows
            here, because no ordinary group has a product that rounds past the largest code.
    """

    general: Quantiser
    converts_fp8: bool

    @property
    def group(self) -> int | None:
        return self.general.group

    def table(self) -> jax.Array | None:
        """HiFloat8's code for each value of a float's top bits. XLA folds it into a constant."""
        if self.general.element_format != "hifloat8":
            return None
        top = np.arange(2 ** (32 - _HIFLOAT8_IGNORED_BITS), dtype=np.uint32)
        bits = jnp.asarray((top << _HIFLOAT8_IGNORED_BITS).view(np.int32))
        size = as_float(floats.magnitude(bits, jnp.float32))
        return FORMATS["hifloat8"].encode(size, _top_bits(bits, 31)).astype(jnp.uint8)

    def magnitude_bits(self, x: jax.Array) -> jax.Array:
        return floats.magnitude(floats.to_bits(x), jnp.float32)

    def needs_general(self, amax: jax.Array) -> jax.Array:
        general, least = self.general, 2.0**-64
        if general.mode == STATIC and abs(general.x_scale) > 2.0**100:
            return amax != 0  # Such a scale gives subnormals codes of their own.
        if general.mode == MX_FP4 and general.source == np.float16 and not general.ceil_scale:
            least = 2.0**-8  # Below that, CANN's truncation of subnormals can change a code.
        return (amax != 0) & (amax < floats.bits_of(least, np.float32)) | (amax >= _HUGE_BITS)

    def scale_and_factor(self, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
        general = self.general
        if general.mode == STATIC:
            return amax, jnp.full_like(amax, floats.bits_of(general.x_scale, np.float32))
        if general.flashmla_scale:
            return general.scale_and_factor(amax)
        if general.mode != ROW_SCALED:
            # The bound lets the compiler drop what is there for infinities and NaN.
            exponent, _ = general.scale_and_factor(jnp.minimum(amax, _HUGE_BITS))
            # Only a group of zeros has a larger factor, which `_fp4_code` could make infinite.
            return exponent, jnp.minimum(254 - exponent, 127 + 100) << 23
        inverse_largest = np.float32(1 / FORMATS[general.element_format].largest)
        scale = floats.to_bits(as_float(amax) * inverse_largest)
        if general.round_scale:
            scale = (scale + _MANTISSA_MASK) & ~_MANTISSA_MASK
            factor = 2 * _ONE_BITS - scale
        else:
            mantissa = scale & _MANTISSA_MASK
            estimate = 1 / as_float(mantissa | _ONE_BITS)
            fraction, borrow = divide_fractions(jnp.zeros_like(scale), mantissa, estimate)
            factor = 2 * _ONE_BITS - (scale - mantissa) - (borrow << 23) + fraction
        return scale, jnp.where(amax == 0, _ONE_BITS, factor)

    def codes(self, x: jax.Array, factor: jax.Array) -> jax.Array:
        name = self.general.element_format
        element_format = FORMATS[name]
        if not isinstance(element_format, Minifloat):
            return _top_bits(floats.to_bits(x * as_float(factor)), _HIFLOAT8_IGNORED_BITS)
        if self.converts_fp8:
            return floats.to_bits((x * as_float(factor)).astype(FP8_DTYPES[name]))
        bits, size = floats.to_bits(x), as_float(self.magnitude_bits(x))
        if self.general.mode == MX_FP4:
            return _fp4_code(self.general, size, as_float(factor)) | bits >> 28 & 8
        product = floats.to_bits(size * as_float(factor))
        if self.general.mode == ROW_SCALED and not self.general.round_scale:
            # This changes no code, but keeps an inexact product out of a fused multiply-add.
            product = jnp.minimum(product, floats.bits_of(element_format.largest, np.float32))
        return _fp8_code(element_format, product) | bits >> 24 & 128


def _top_bits(bits: jax.Array, shift: int) -> jax.Array:
    return bits >> shift & (2 ** (32 - shift) - 1)


def _fp4_code(general: Quantiser, size: jax.Array, factor: jax.Array) -> jax.Array:
    """An int32 whose low byte is the code of size · factor, where the factor is a power of two.

    Before rounding, the code is a concave function of the value, so it is the least of a few lines:
    one for each exponent, and a flat one for the last code. Adding 2^23 rounds each, ties to even.
    """
    lines = _FP4_LINES[general.element_format]
    if general.element_format == "e2m1" and general.source != np.float32:
        # One line can replace the last two. It rounds to 6 up to the value 5, and to 7 from the
        # next 16-bit float up to 8. No slope tells 5 from the next float32 with and without an FMA.
        lines, flat = [*lines[:-1], (0.29995, 5)], []
    else:
        flat = [jnp.int32(floats.bits_of(2.0**23 + 7, np.float32))]
    codes = [floats.to_bits(size * (factor * slope) + (2.0**23 + start)) for slope, start in lines]
    return functools.reduce(jnp.minimum, flat + codes)


def _fp8_code(element_format: Minifloat, size: jax.Array) -> jax.Array:
    """An int32 whose low byte is the code of the bits `size`, which must not round past the last.

    It adds a float whose last place is worth one step of the code, so the sum rounds `size` and
    counts its steps. The low bits of that float already hold the code's exponent field, less one.
    """
    mantissa, least_exponent = element_format.mantissa, 128 - element_format.bias
    exponent = jnp.maximum(size >> 23, least_exponent)
    offset = ((23 - mantissa) << 23) - (least_exponent << mantissa)
    shifter = exponent * (2**23 + 2**mantissa) + offset
    return floats.to_bits(as_float(size) + as_float(shifter))
