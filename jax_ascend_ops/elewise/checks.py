"""Argument checks of the Elewise functions, and their rules for `infer_shapes`.

The checks on shapes also serve `atb`, which infers a kernel's outputs with them.
"""

import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.inputs import (
    FLOAT_DTYPES,
    as_array,
    as_flag,
    as_integer,
    device_dtype,
    is_empty,
)
from jax_ascend_ops.core.shapes import ANY_RANK
from jax_ascend_ops.core.types import Array, ArrayLike, Shape
from jax_ascend_ops.elewise import numbers
from jax_ascend_ops.elewise.numbers import Role, is_python_number

INT8, INT64 = np.dtype(np.int8), np.dtype(np.int64)
NUMBER_DTYPES: tuple[np.dtype, ...] = (*FLOAT_DTYPES, np.dtype(np.int32), INT64)
CAST_DTYPES: tuple[np.dtype, ...] = (*NUMBER_DTYPES, INT8)


def as_operand(name: str, value: object, dtypes: Collection[np.dtype]) -> Array:
    """`value` as an array of one of `dtypes`. Where int8 is allowed, bool is converted to it.

    A Python number keeps its own dtype if that is one of `dtypes`, and otherwise gets the first.
    """
    array = as_array(name, value)
    if array.dtype == np.bool_:
        if INT8 in dtypes:
            return array.astype(np.int8)
    elif array.dtype not in dtypes and is_python_number(value):
        return numbers.convert(name, array, next(iter(dtypes)), "term")
    if array.dtype not in dtypes:
        raise TypeError(f"{name} must be {_alternatives(dtypes)}; got {array.dtype}")
    if array.dtype == np.int64:
        check_survives_narrowing(name, np.asarray, array)
    return array


def as_operand_pair(
    x: object, y: object, dtypes: Collection[np.dtype], roles: tuple[Role, Role]
) -> tuple[Array, Array, np.dtype]:
    """Two arrays whose shapes broadcast, and the dtype that they share on the device.

    Args:
        roles: What `x` and `y` are used as. A Python number is converted for its role, to go with
            the other operand.
    """
    if is_python_number(x) and (not is_python_number(y) or _rank_of_kind(y) > _rank_of_kind(x)):
        second = as_operand("y", y, dtypes)
        dtype = device_dtype(second)
        return numbers.convert("x", as_array("x", x), dtype, roles[0]), second, dtype
    first = as_operand("x", x, dtypes)
    dtype = device_dtype(first)
    if is_python_number(y):
        return first, numbers.convert("y", as_array("y", y), dtype, roles[1]), dtype
    second = as_operand("y", y, dtypes)
    if device_dtype(second) != dtype:
        raise TypeError(
            "x and y must have the same dtype, because neither is promoted; "
            f"got {first.dtype} and {second.dtype}"
        )
    broadcast_shape(first.shape, second.shape)
    return first, second, dtype


def _rank_of_kind(number: object) -> int:
    """Of two Python numbers, a float decides the dtype before an int, and an int before a bool."""
    return 2 if is_float(jnp.result_type(number)) else int(type(number) is not bool)


def as_scale(value: object, number_dtype: np.dtype) -> tuple[Array, np.dtype]:
    """A scale, and its dtype on the device. A Python number counts as `number_dtype`."""
    if is_python_number(value):
        scale = numbers.convert("scale", as_array("scale", value), number_dtype, "factor")
        return scale, number_dtype
    scale = as_operand("scale", value, FLOAT_DTYPES)
    return scale, device_dtype(scale)


def as_channel_operands(x: Array, scale: Array, offset: ArrayLike | None) -> tuple[Array, ...]:
    """(scale, offset), or (scale,) if the offset is absent. Arrays of one element become 0-d."""
    if offset is None or is_empty(*as_array("offset", offset).shape):
        operands: tuple[Array, ...] = (scale,)
    else:
        operands = (scale, as_operand("offset", offset, (INT8,)))
    _check_channel_arguments(x.shape, *(each.shape for each in operands))
    return tuple(each.reshape(()) for each in operands) if scale.size == 1 else operands


def as_scalar(name: str, value: object, dtype: np.dtype) -> Array:
    """One real factor, which may be traced, as a 0-d array of float32 or float64."""
    if type(value) is float and 1e-38 < abs(value) < 1e38:  # The usual case, which is in range.
        return np.asarray(value, dtype)
    array = as_array(name, value)
    if array.shape or array.dtype.kind in "bc":
        raise TypeError(f"{name} must be one real number; got {array.dtype}{list(array.shape)}")
    return numbers.to_float(name, array, dtype, "factor")


def as_input_offset(value: object) -> int:
    offset = as_integer("input_offset", value)
    if not -(2**15) <= offset < 2**15:
        raise ValueError(f"input_offset must fit in 16 bits; got {offset}")
    return offset


def as_cast_dtype(value: DTypeLike) -> np.dtype:
    """Checks `out_tensor_type`."""
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise TypeError(f"out_tensor_type must be a dtype; got {value!r}") from None
    if dtype not in CAST_DTYPES:
        raise TypeError(f"out_tensor_type must be {_alternatives(CAST_DTYPES)}; got {dtype}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"out_tensor_type {dtype} needs jax_enable_x64")
    return dtype


def check_survives_narrowing(name: str, function: Callable[..., np.ndarray], *args: Array) -> None:
    """Refuses an int64 `function(*args)` that JAX would wrap to int32, as 64-bit mode is off.

    Only NumPy arguments are checked, because reading a JAX array would wait for its device.
    """
    is_on_host = all(isinstance(x, np.ndarray) for x in args)
    if jax.config.jax_enable_x64 or not is_on_host:  # type: ignore[attr-defined]
        return
    exact = np.asarray(function(*args))
    if (exact != exact.astype(np.int32)).any():
        raise ValueError(f"{name} does not fit in int32; for int64, turn on jax_enable_x64")


def _alternatives(dtypes: Collection[np.dtype]) -> str:
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last


# Checks on shapes, which may be partly unknown. Each returns the shape of the first result.


def unary_shape(x: Shape) -> Shape:
    return x


def broadcast_shape(x: Shape, y: Shape) -> Shape:
    return x if x == y or not y else shapes.broadcast("x and y", x, y)


def per_channel_shape(x: Shape, scale: Shape, offset: Shape | None = None) -> Shape:
    """Unlike in broadcasting, an extent of 1 in `scale` does not stretch."""
    if scale != x[max(len(x) - len(scale), 0) :] and math.prod(scale) != 1:
        raise ValueError(
            f"scale must have one element, or exactly the trailing extents of x {x}; got {scale}"
        )
    if offset is not None and offset != scale and not is_empty(*offset):
        raise ValueError(f"offset must be empty or have the shape of scale {scale}; got {offset}")
    return x


def _check_has_rows(x: Shape) -> Shape:
    return shapes.check_rank("x", x, at_least=2)


def dynamic_quant_shape(x: Shape) -> Shape:
    if is_empty(_check_has_rows(x)[-1]):
        raise ValueError(f"x must have rows that are not empty; got shape {x}")
    return x


def _check_channel_arguments(x: Shape, scale: Shape, offset: Shape | None = None) -> Shape:
    """`per_channel_shape`, but unlike ATB it takes a 0-d offset with any scale of one element."""
    is_scalar_pair = offset == () and math.prod(scale) == 1
    return per_channel_shape(x, scale, None if is_scalar_pair else offset)


# The rules of `infer_shapes`.


def infer_unary(x: object, **_: object) -> dict[str, Shape]:
    return {"y": shapes.as_shape("x", x)}


def infer_binary(x: object, y: object, **_: object) -> dict[str, Shape]:
    return {"y": broadcast_shape(shapes.as_shape("x", x), shapes.as_shape("y", y))}


def infer_dynamic_quant(x: object, asymmetric: object, **_: object) -> dict[str, Shape]:
    shape = _check_has_rows(shapes.as_shape("x", x))
    parameters = ("scale", "offset") if as_flag("asymmetric", asymmetric) else ("scale",)
    return {"y": shape} | dict.fromkeys(parameters, shape if shape == ANY_RANK else shape[:-1])
