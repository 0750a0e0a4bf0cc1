"""What the Elewise functions accept."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.inputs import as_array, concrete_values, device_dtype
from jax_ascend_ops.core.types import Array


def is_weak(value: Any) -> bool:
    """A Python number, or what `jit` makes of one."""
    return type(value) in (bool, int, float) or (
        getattr(value, "weak_type", False) and not value.shape
    )


def _listed(dtypes: Collection[np.dtype]) -> str:
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last


def operand(
    name: str, value: Any, dtypes: Collection[np.dtype], like: np.dtype | None = None
) -> Array:
    """`value` as an array of one of `dtypes`.

    A Python number becomes the dtype `like`, or else the first of `dtypes` if its own is not one.
    """
    array = as_array(name, value)
    if array.dtype == np.bool_ and np.dtype(np.int8) in dtypes:
        return array.astype(np.int8)
    if is_weak(value) and (like is not None or array.dtype not in dtypes):
        return _converted(name, array, next(iter(dtypes)) if like is None else like)
    if array.dtype not in dtypes:
        raise TypeError(f"{name} must be {_listed(dtypes)}; got {array.dtype}")
    if array.dtype == np.int64:
        require_narrowable(name, lambda: array, array)
    return array


def _converted(name: str, number: Array, dtype: np.dtype) -> Array:
    if not is_float(dtype):
        if is_float(number.dtype):
            raise TypeError(f"{name} must be an integer, to go with {dtype}; got a float")
        values, limits = concrete_values(number), np.iinfo(dtype)
        if values is None and dtype.itemsize < number.dtype.itemsize:  # 256 must stay true
            number = number.clip(limits.min, limits.max)
        elif values is not None and not limits.min <= values <= limits.max:
            raise ValueError(f"{name} must fit in {dtype}; got {values}")
    with np.errstate(over="ignore"):
        return number.astype(dtype)


def pair(x: Any, y: Any, dtypes: Collection[np.dtype]) -> tuple[Array, Array]:
    """Two arrays of one dtype. A Python number takes that of the other."""
    y_leads = is_weak(x) and (not is_weak(y) or is_float(as_array("y", y).dtype))
    named = [("x", x), ("y", y)][:: -1 if y_leads else 1]
    first = operand(*named[0], dtypes)
    second = operand(*named[1], dtypes, device_dtype(first) if is_weak(named[1][1]) else None)
    x, y = (second, first) if y_leads else (first, second)
    if device_dtype(x) != device_dtype(y):
        raise TypeError(
            f"x and y must have one dtype, as neither is promoted; got {x.dtype} and {y.dtype}"
        )
    return x, y


def require_narrowable(name: str, values: Callable[[], Any], *sources: Array) -> None:
    """With 64-bit mode off, JAX would wrap int64 `values`, which are computed from `sources`."""
    if jax.config.jax_enable_x64 or not all(isinstance(x, np.ndarray) for x in sources):  # type: ignore[attr-defined]
        return
    exact = np.asarray(values())
    if (exact != exact.astype(np.int32)).any():
        raise ValueError(f"{name} does not fit in int32; for int64, turn on jax_enable_x64")


def scalar(name: str, value: Any, dtype: Any) -> Array:
    """A real number, which may be traced, as `dtype`."""
    if type(value) is float and abs(value) < 1e38 and dtype in (np.float32, np.float64):
        return np.asarray(value, dtype)
    array = as_array(name, value)
    if array.shape or array.dtype.kind in "bc":
        raise TypeError(f"{name} must be one real number; got {array.dtype}{list(array.shape)}")
    return _converted(name, array, np.dtype(dtype))


def output_dtype(value: Any, dtypes: Collection[np.dtype]) -> np.dtype:
    """One of `dtypes`, which JAX can hold."""
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise TypeError(f"out_tensor_type must be a dtype; got {value!r}") from None
    if dtype not in dtypes:
        raise TypeError(f"out_tensor_type must be {_listed(dtypes)}; got {dtype}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"out_tensor_type {dtype} needs jax_enable_x64")
    return dtype
