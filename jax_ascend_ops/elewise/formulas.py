"""Elementwise formulas that the XLA path and the kernels share.

A formula takes operands of one shape, and the caller converts its result to the output dtype.
Kernels widen every operand to 32 bits first. The longer formulas are in `quantisers` and `trig`.
"""

from collections.abc import Callable, Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import casts, floats

# `(*operands, **attributes) -> result`
Formula: TypeAlias = Callable[..., jax.Array]


def in_32_bits(formula: Formula) -> Formula:
    """`formula` with narrower operands widened to 32 bits, on the XLA path too."""

    def widened(*operands: jax.Array, **attributes: Hashable) -> jax.Array:
        return formula(*map(casts.widen, operands), **attributes)

    return widened


def exact_comparison(compare: Callable[[jax.Array, jax.Array], jax.Array]) -> Formula:
    """`compare` on the sort keys of floats, because XLA's own comparison treats subnormals as 0."""

    def formula(x: jax.Array, y: jax.Array) -> jax.Array:
        if not casts.is_float(x.dtype):
            return compare(x, y)
        magnitudes = [floats.magnitude(floats.to_bits(each), x.dtype) for each in (x, y)]
        keys = map(floats.sort_key_from_magnitude, map(floats.to_bits, (x, y)), magnitudes)
        # A NaN has a magnitude above infinity's, and makes every comparison false.
        return compare(*keys) & (jnp.maximum(*magnitudes) <= floats.bits_of(np.inf, x.dtype))

    return formula


def negate(x: jax.Array) -> jax.Array:
    """Flips a float's sign bit. Mosaic would compute 0 - x, which loses -0 and subnormals."""
    if not casts.is_float(x.dtype):
        return -x
    return floats.from_bits(floats.to_bits(x) ^ floats.bits_of(-0.0, x.dtype), x.dtype)
