"""Keeps what a result depends on when JAX narrows float64 NumPy arrays to float32."""

import numpy as np

from jax_ascend_ops.core.inputs import as_array, device_dtype
from jax_ascend_ops.core.types import Array, ArrayLike
from jax_ascend_ops.elewise.checks import broadcast_shape
from jax_ascend_ops.elewise.numbers import is_python_number


def will_be_narrowed(x: Array) -> bool:
    return x.dtype == np.float64 and device_dtype(x) != x.dtype


def truncate(x: Array, dtype: np.dtype) -> np.ndarray:
    """Converts to an integer `dtype` as `cast` does. In float32, 0.99999999 would be 1 already."""
    limits = np.iinfo(dtype)
    return np.asarray(np.nan_to_num(x).clip(limits.min, limits.max), dtype)


def without_false_ties(x: ArrayLike, y: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    """Operands that compare as `x` and `y` do, if both are on the host and would be narrowed.

    Each pair that only narrowing makes equal is replaced with 0 and 1, in the same order.
    """
    first, second = as_array("x", x), as_array("y", y)
    if not (will_be_narrowed(first) or will_be_narrowed(second)):
        return x, y
    for given, array in ((x, first), (y, second)):
        is_exact = will_be_narrowed(array) or is_python_number(given)
        if not is_exact or not isinstance(array, np.ndarray):
            return x, y
    broadcast_shape(first.shape, second.shape)
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    with np.errstate(over="ignore"):
        narrow = first.astype(np.float32), second.astype(np.float32)
    ties = (narrow[0] == narrow[1]) & (first != second)
    if not ties.any():
        return narrow
    return np.where(ties, first > second, narrow[0]), np.where(ties, second > first, narrow[1])
