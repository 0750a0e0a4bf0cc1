"""Each Elewise function in plain jnp. These also supply the derivatives, except for sin and cos.

Operands arrive broadcast to one shape, and the caller converts the result to its dtype.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import is_float, widen
from jax_ascend_ops.core.division import divide
from jax_ascend_ops.core.floats import round_to_float16


def cast(x: jax.Array) -> jax.Array:
    return x


def muls(x: jax.Array, factor: jax.Array) -> jax.Array:
    return widen(x) * factor


def sin(x: jax.Array) -> jax.Array:
    # The sine of a subnormal is that subnormal, but some platforms' own function flushes it to 0.
    return jnp.where(_is_below_normal(x), x, jnp.sin(widen(x)).astype(x.dtype))


def cos(x: jax.Array) -> jax.Array:
    return jnp.cos(widen(x))


def tanh(x: jax.Array) -> jax.Array:
    return jnp.tanh(widen(x))


def neg(x: jax.Array) -> jax.Array:
    return -x


def add(x: jax.Array, y: jax.Array) -> jax.Array:
    return x + y


def sub(x: jax.Array, y: jax.Array) -> jax.Array:
    return x - y


def mul(x: jax.Array, y: jax.Array) -> jax.Array:
    return x * y


def realdiv(x: jax.Array, y: jax.Array) -> jax.Array:
    return divide(widen(x), widen(y))


def less(x: jax.Array, y: jax.Array) -> jax.Array:
    return _compare(jnp.less, x, y)


def greater(x: jax.Array, y: jax.Array) -> jax.Array:
    return _compare(jnp.greater, x, y)


def equal(x: jax.Array, y: jax.Array) -> jax.Array:
    return _compare(jnp.equal, x, y)


def logical_not(x: jax.Array) -> jax.Array:
    return jnp.logical_not(x)


def logical_and(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.logical_and(x, y)


def logical_or(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.logical_or(x, y)


def quantise(
    x: jax.Array,
    scale: jax.Array,
    offset: jax.Array | None = None,
    *,
    divides: bool,
    in_float16: bool,
    lowest: int,
) -> jax.Array:
    """round(clip(x · scale + offset)), or with x / scale. Each step is rounded separately."""
    rounded = round_to_float16 if in_float16 else _rounded_before_use
    x, scale = widen(x), widen(scale)
    value = rounded(divide(x, scale) if divides else x * scale)
    if offset is not None:
        value = rounded(value + offset.astype(value.dtype))
    return jnp.round(jnp.clip(value, lowest, 127))


def dequantise(
    q: jax.Array, scale: jax.Array, offset: jax.Array | None = None, *, in_float16: bool
) -> jax.Array:
    """(q - offset) · scale. With `in_float16` it saturates at the largest finite float16."""
    scale = widen(scale)
    steps = q.astype(scale.dtype)
    if offset is not None:
        steps -= offset.astype(scale.dtype)
    x = steps * scale
    return jnp.where(jnp.abs(x) > 65504, jnp.sign(x) * 65504, x) if in_float16 else x


def dynamic_quant(x: jax.Array, *, asymmetric: bool) -> tuple[jax.Array, ...]:
    """(q, scale) or (q, scale, offset), computed in float32."""
    x = x.astype(jnp.float32)

    def row_max(values: jax.Array) -> jax.Array:
        # On a CPU, XLA's maximum may drop a NaN.
        return floats.nan_where(jnp.isnan(x).any(-1), values.max(-1))

    def steps_per_unit(steps: float, span: jax.Array, least: float) -> jax.Array:
        # The inner `where` keeps a division by 0 out of the gradient.
        quotient = divide(jnp.asarray(steps, span.dtype), jnp.where(span > least, span, 1))
        return jnp.where(span > least, quotient, 0)

    def to_int8(values: jax.Array) -> jax.Array:
        rounded = lax.round(values, lax.RoundingMethod.AWAY_FROM_ZERO)
        return jnp.clip(rounded, -128, 127).astype(jnp.int8)

    if not asymmetric:
        largest = row_max(jnp.abs(x))
        factor = steps_per_unit(127, largest, 2.0**-118)
        return to_int8(x * factor[..., None]), largest * (1 / 127)
    # Halves cannot overflow when they are added.
    half_high, minus_half_low = row_max(x / 2), row_max(x / -2)
    radius, minus_middle = half_high + minus_half_low, minus_half_low - half_high
    factor = steps_per_unit(127.5, radius, 2.0**-119)
    offset = minus_middle * factor
    q = to_int8(_rounded_before_use(x * factor[..., None]) + offset[..., None])
    scale = divide(radius, jnp.full_like(radius, 127.5))
    is_constant = (radius <= 2.0**-119) & (minus_middle != 0)
    return q, jnp.where(is_constant, 1, scale), jnp.where(is_constant, minus_middle, offset)


def _rounded_before_use(product: jax.Array) -> jax.Array:
    """Changes no finite value, but stops a compiler from fusing the product into a multiply-add."""
    largest = jnp.finfo(product.dtype).max
    return jnp.clip(product, -largest, largest)


def _is_below_normal(x: jax.Array) -> jax.Array:
    return jnp.abs(x) < jnp.finfo(x.dtype).tiny


def _compare(
    compare: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, y: jax.Array
) -> jax.Array:
    if not is_float(x.dtype):
        return compare(x, y)
    # XLA treats subnormals as 0. That changes the answer only if neither operand is normal.
    x_key, y_key = (floats.sort_key(floats.to_bits(each), x.dtype) for each in (x, y))
    neither_is_normal = _is_below_normal(x) & _is_below_normal(y)
    return jnp.where(neither_is_normal, compare(x_key, y_key), compare(x, y))
