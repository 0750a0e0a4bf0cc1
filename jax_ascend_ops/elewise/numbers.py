"""How a Python number, which may be traced, becomes an operand without losing its value.

A number takes the dtype of the array beside it. Outside that dtype's range it would become infinity
or zero, although the result may well be in range.
"""

import functools
import math
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.inputs import as_array, concrete_values
from jax_ascend_ops.core.types import Array

# What a number is used as. A comparison's bound is "lower" in `number < x` and "upper" in
# `x < number`.
Role = Literal["term", "factor", "lower", "upper"]
_Flag: TypeAlias = bool | jax.Array


def is_python_number(value: object) -> bool:
    """Whether `value` is a bool, int or float, or the weak scalar that `jit` makes of one."""
    return type(value) in (bool, int, float) or (
        getattr(value, "weak_type", False) and not getattr(value, "shape", ())
    )


def convert(name: str, number: Array, dtype: np.dtype, role: Role) -> Array:
    """The 0-d operand that stands for `number` beside an array of `dtype`.

    It has that dtype, but a term or factor outside a 16-bit float's normal range is float32.
    """
    if not is_float(dtype):
        return _to_integer(name, number, dtype)
    if role not in ("term", "factor"):
        return _to_bound(number, dtype, role)
    if dtype.itemsize > 2:
        return to_float(name, number, dtype, role)
    number = to_float(name, number, np.dtype(np.float32), role)
    if not isinstance(number, np.ndarray):
        return _round_if_normal(number, dtype)
    value = number.item()
    return number.astype(dtype) if value == 0 or _is_normal(value, dtype) else number


def as_dtype(name: str, value: object, dtype: np.dtype) -> Array:
    """A Python number as exactly `dtype`, where no array decides. Raises if it is out of range."""
    number = as_array(name, value)
    if not is_float(dtype):
        return _to_integer(name, number, dtype)
    return to_float(name, number, dtype, "factor")


def to_float(name: str, number: Array, dtype: np.dtype, role: Role) -> Array:
    """Converts `number` to a float. Raises if it is known, and a result could be lost."""
    if not isinstance(number, np.ndarray) or not any(_leaves_range(number.item(), dtype)):
        return number.astype(dtype)
    # A tiny term changes no sum, and one of twice the largest float makes every sum overflow.
    if role == "factor" or 1 < abs(number.item()) < 2 * _rounding_limits(dtype)[0]:
        raise ValueError(f"{name} is outside the range of {dtype}; got {number}")
    with np.errstate(over="ignore"):
        return number.astype(dtype)


def split_factor(value: object) -> tuple[float, list[float]] | None:
    """A known float outside float32's normal range, as a product of factors that are inside it.

    Returns:
        The factor that holds its digits, and powers of two; or None for any other value. All are on
        the same side of 1, so no step overflows or underflows unless the whole product does.
    """
    if not isinstance(value, float) or 2.0**-126 <= abs(value) < 2.0**127:
        return None
    if value == 0 or not math.isfinite(value):
        return None
    mantissa, exponent = math.frexp(value)
    # Past 2^±300, every product with a float32 overflows or underflows.
    sign, rest = (1 if exponent > 0 else -1), min(abs(exponent), 300) - 100
    powers = [2.0 ** (sign * each) for each in (min(rest, 100), rest - 100) if each > 0]
    return math.ldexp(mantissa, sign * 100), powers


def unless_lost(flags: jax.Array, number: Array, dtype: np.dtype) -> jax.Array:
    """`flags`, or zeros if rounding to the float `dtype` makes `number` infinite or 0."""
    if isinstance(number, np.ndarray):
        return jnp.zeros_like(flags) if any(_leaves_range(number.item(), dtype)) else flags
    return _unless_traced_number_is_lost(flags, number, dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _unless_traced_number_is_lost(
    flags: jax.Array, number: jax.Array, dtype: np.dtype
) -> jax.Array:
    overflows, underflows = _traced_leaves_range(number, dtype)
    return jnp.where(overflows | underflows, 0, flags)


def _to_integer(name: str, number: Array, dtype: np.dtype) -> Array:
    if is_float(number.dtype):
        raise TypeError(f"{name} must be an integer, to go with {dtype}; got a float")
    value, limits = concrete_values(number), np.iinfo(dtype)
    if value is None and dtype.itemsize < number.dtype.itemsize:
        # A traced value cannot raise. It is clipped, so that 256 does not wrap to int8 0.
        number = number.clip(limits.min, limits.max)
    elif value is not None and not limits.min <= value <= limits.max:
        raise ValueError(f"{name} must fit in {dtype}; got {value}")
    return number.astype(dtype)


def _to_bound(number: Array, dtype: np.dtype, role: Role) -> Array:
    """A value of `dtype` that compares with every other as `number` does.

    Within the dtype's range that is the nearest one, so that float16(0.1) equals 0.1, as in NumPy.
    """
    if not isinstance(number, np.ndarray):
        return _to_traced_bound(number, dtype, role)
    overflows, underflows = _leaves_range(number.item(), dtype)
    if not overflows and not underflows:
        return number.astype(dtype)
    return _neighbour(dtype, role, bool(overflows), bool(number > 0))


@functools.partial(jax.jit, static_argnames=("dtype", "role"))
def _to_traced_bound(number: jax.Array, dtype: np.dtype, role: Role) -> jax.Array:
    bound = number.astype(dtype)
    for is_huge, is_lost in zip((True, False), _traced_leaves_range(number, dtype), strict=True):
        positive, negative = (_neighbour(dtype, role, is_huge, each) for each in (True, False))
        bound = jnp.where(is_lost, jnp.where(number > 0, positive, negative), bound)
    return bound


def _neighbour(dtype: np.dtype, role: Role, is_huge: bool, is_positive: bool) -> np.ndarray:
    """The bound for a number that is too large for `dtype`, or else too close to 0."""
    limits = jnp.finfo(dtype)
    nearer_zero, farther = (limits.max, np.inf) if is_huge else (0, limits.smallest_subnormal)
    # An upper bound is rounded up, and a lower one down.
    size = float(farther if (role == "upper") == is_positive else nearer_zero)
    return np.asarray(size if is_positive else -size, dtype)


def _leaves_range(number: float | jax.Array, dtype: np.dtype) -> tuple[_Flag, _Flag]:
    """Whether rounding to `dtype` turns the finite `number` into infinity, and whether into 0."""
    size = _magnitude(number)
    least_infinite, greatest_zero = _rounding_limits(dtype)
    return (size >= least_infinite) & (size < np.inf), (size <= greatest_zero) & (size > 0)


def _traced_leaves_range(number: jax.Array, dtype: np.dtype) -> tuple[_Flag, _Flag]:
    """`_leaves_range` of a traced number, whose own dtype may be too narrow to hold the limits."""
    if not is_float(number.dtype):
        number = number.astype(jnp.float32)
    if jnp.finfo(number.dtype).maxexp <= jnp.finfo(dtype).maxexp:
        return False, False
    return _leaves_range(number, dtype)


@functools.cache
def _rounding_limits(dtype: np.dtype) -> tuple[float, float]:
    limits = jnp.finfo(dtype)
    half_step = 2.0 ** (limits.maxexp - limits.nmant - 2)
    return float(limits.max) + half_step, float(limits.smallest_subnormal) / 2


def _is_normal(number: float | jax.Array, dtype: np.dtype) -> _Flag:
    limits, size = jnp.finfo(dtype), _magnitude(number)
    return (size >= float(limits.tiny)) & (size <= float(limits.max))


def _magnitude(number: float | jax.Array) -> float | jax.Array:
    """A known number stays a Python one, whose range is float64's."""
    return jnp.abs(number) if isinstance(number, jax.Array) else abs(number)


@functools.partial(jax.jit, static_argnames="dtype")
def _round_if_normal(number: jax.Array, dtype: np.dtype) -> jax.Array:
    """Gives a traced number the value that a known one gets, although it stays float32."""
    rounded = lax.reduce_precision(number, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return jnp.where(_is_normal(number, dtype), rounded, number)
