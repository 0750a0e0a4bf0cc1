"""Argument checks of `matmul` and `fuse`, and the rule of `infer_shapes` for `matmul`."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.inputs import as_array, as_flag, device_dtype, is_static
from jax_ascend_ops.core.shapes import ANY_RANK, UNKNOWN
from jax_ascend_ops.core.types import Array, Shape
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.fusion.partitioner import Template

_MAX_RESULT_ELEMENTS = 2**48  # XLA aborts the process if a size in bytes overflows 64 bits.


class MatmulOptions(NamedTuple):
    transpose_x1: bool
    transpose_x2: bool
    relu: bool


def as_template(name: object) -> Template | None:
    """Checks `template=`. Upper and lower case are not told apart."""
    if name is None:
        return None
    for template in Template:
        if isinstance(name, str) and name.lower() == template.lower():
            return template
    raise ValueError(f"template must be None or one of {', '.join(Template)}; got {name!r}")


def as_matmul_options(transpose_x1: object, transpose_x2: object, relu: object) -> MatmulOptions:
    return MatmulOptions(
        as_flag("transpose_x1", transpose_x1),
        as_flag("transpose_x2", transpose_x2),
        as_flag("relu", relu),
    )


def as_matmul_operands(x1: object, x2: object, bias: object) -> tuple[Array, Array, Array | None]:
    """Checks each array on its own. `check_matmul` checks that they fit together."""
    return _as_operand("x1", x1), _as_operand("x2", x2), None if bias is None else _as_bias(bias)


def _as_operand(name: str, value: object) -> Array:
    array = as_array(name, value)
    if device_dtype(array) not in ops.PRODUCT_DTYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16, int8, float8_e4m3fn or float8_e5m2; "
            f"got {array.dtype}"
        )
    return array


def _as_bias(value: object) -> Array:
    bias = as_array("bias", value)
    # An int64 bias is refused, since narrowing it could change its values.
    if device_dtype(bias) not in ops.FLOATS and bias.dtype != ops.INT32:
        raise TypeError(
            "bias must be float32, bfloat16 or float16, or int32 if x1 and x2 are int8; "
            f"got {bias.dtype}"
        )
    return bias


def matmul_result_dtype(x1: jax.Array, bias: jax.Array | None) -> np.dtype:
    if bias is not None:
        return bias.dtype
    return x1.dtype if x1.dtype in ops.FLOATS else ops.accumulator_dtype(x1.dtype)


def check_matmul(
    options: MatmulOptions, x1: jax.Array, x2: jax.Array, bias: jax.Array | None
) -> Shape:
    """Returns the result's shape. It runs under `jit`, so repeated calls skip it."""
    if x1.dtype != x2.dtype:
        raise TypeError(f"x1 and x2 must have the same dtype; got {x1.dtype} and {x2.dtype}")
    if bias is not None and bias.dtype == ops.INT32 and x1.dtype != ops.INT8:
        raise TypeError(
            f"bias must be float32, bfloat16 or float16 if x1 and x2 are {x1.dtype}; got int32"
        )
    if bias is not None and (bias.ndim == 0 or bias.shape[:-1] not in ((), (1,))):
        raise ValueError(f"bias must have shape [N] or [1, N]; got {bias.shape}")
    shape = _result_shape(options, x1.shape, x2.shape, None if bias is None else bias.shape)
    if is_static(*shape) and math.prod(shape) > _MAX_RESULT_ELEMENTS:
        raise ValueError(
            f"the product of x1 and x2 must have at most 2**48 elements; got shape {shape}"
        )
    return shape


def matmul_shape_rule(
    x1: object, x2: object, bias: object, transpose_x1: object, transpose_x2: object, **_: object
) -> dict[str, Shape]:
    shape = _result_shape(
        as_matmul_options(transpose_x1, transpose_x2, relu=False),
        shapes.as_shape("x1", x1),
        shapes.as_shape("x2", x2),
        None if bias is None else shapes.as_shape("bias", bias),
    )
    return {"y": shape}


def _result_shape(options: MatmulOptions, x1: Shape, x2: Shape, bias: Shape | None) -> Shape:
    shapes.check_rank("x1", x1, at_least=2)
    shapes.check_rank("x2", x2, at_least=2)
    bias_n = UNKNOWN
    if bias is not None and bias != ANY_RANK:
        bias_n = shapes.check_rank("bias", bias, 1, 2)[-1]
    if ANY_RANK in (x1, x2):
        return ANY_RANK
    m, x1_k = (x1[-1], x1[-2]) if options.transpose_x1 else x1[-2:]
    x2_k, n = (x2[-1], x2[-2]) if options.transpose_x2 else x2[-2:]
    given = (
        f"with x1 of shape {x1}, x2 of shape {x2}, transpose_x1={options.transpose_x1} and "
        f"transpose_x2={options.transpose_x2}"
    )
    shapes.common_extent(f"{given}, K of x1 and x2", x1_k, x2_k)
    n = shapes.common_extent(f"{given}, N of x2 and bias", n, bias_n)
    batch = shapes.broadcast("the batch axes of x1 and x2", x1[:-2], x2[:-2])
    return (*batch, m, n)
