"""The public Elewise functions.

Each also takes `implementation=`: None for the best one here, or a name. "Floats" are float32,
float16, bfloat16 and float64; "numbers" are those, int32 and int64.
"""

import math
from typing import Any

import jax
import numpy as np

from jax_ascend_ops.core.floats import accumulator_dtype
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.inputs import (
    FLOAT_DTYPES,
    as_array,
    as_flag,
    as_integer,
    device_dtype,
    is_empty,
)
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.elewise import checks, shape_rule
from jax_ascend_ops.elewise.launch import launch, static_factor
from jax_ascend_ops.elewise.table import INT8, ROWS


def _first(name: str, x: Any) -> Array:
    return checks.operand("x", x, ROWS[name].dtypes)


def _unary(name: str, x: Any, implementation: ImplementationName | None) -> jax.Array:
    x = _first(name, x)
    if name == "neg" and x.dtype == np.int64:
        checks.require_narrowable("the result", lambda: -x, x)
    return launch(name, implementation, x)


def _binary(name: str, x: Any, y: Any, implementation: ImplementationName | None) -> jax.Array:
    row = ROWS[name]
    x, y = checks.pair(x, y, row.dtypes)
    row.shape(x.shape, y.shape)
    if row.output is None and np.dtype(np.int64) in (x.dtype, y.dtype):
        checks.require_narrowable("the result", lambda: row.plain(x, y), x, y)
    return launch(name, implementation, x, y)


@with_shape_rule(shape_rule.like_x)
def cast(
    x: Any, out_tensor_type: Any = None, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """`x` converted to another of the numbers or int8. `x` may be bool too.

    Floats round to nearest even. To an integer they truncate and saturate, and NaN gives 0.
    Integers wrap to a narrower one.

    Args:
        out_tensor_type: A dtype. By default float32 becomes float16, and anything else float32.
    """
    x = _first("cast", x)
    if out_tensor_type is None:
        out_tensor_type = np.float16 if device_dtype(x) == np.float32 else np.float32
    dtype = checks.output_dtype(out_tensor_type, ROWS["cast"].dtypes)
    return launch("cast", implementation, x, dtype=dtype)


@with_shape_rule(shape_rule.like_x)
def muls(x: Any, var_attr: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x · var_attr for floats. The scalar, which may be traced, and the product are float32."""
    x = _first("muls", x)
    factor = checks.scalar("var_attr", var_attr, accumulator_dtype(device_dtype(x)))
    return launch("muls", implementation, x, factor)


@with_shape_rule(shape_rule.like_x)
def sin(x: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """The sine of floats in radians, within 4 ULP for every finite float32.

    ±0 and tiny values give themselves; ±inf and NaN give NaN. 16-bit floats go through float32.
    """
    return _unary("sin", x, implementation)


@with_shape_rule(shape_rule.like_x)
def cos(x: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """The cosine of floats in radians, within 4 ULP for every finite float32.

    ±0 and tiny values give 1; ±inf and NaN give NaN. 16-bit floats go through float32.
    """
    return _unary("cos", x, implementation)


@with_shape_rule(shape_rule.like_x)
def tanh(x: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """The hyperbolic tangent of floats. 16-bit ones are computed in float32."""
    return _unary("tanh", x, implementation)


@with_shape_rule(shape_rule.like_x)
def neg(x: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """-x, for numbers."""
    return _unary("neg", x, implementation)


@with_shape_rule(shape_rule.of_two)
def add(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x + y, for numbers of one dtype. Shapes broadcast, and either may be a Python number."""
    return _binary("add", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def sub(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x - y, for numbers of one dtype. Shapes broadcast, and either may be a Python number."""
    return _binary("sub", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def mul(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x · y, for numbers of one dtype. Shapes broadcast, and either may be a Python number."""
    return _binary("mul", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def realdiv(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x / y, for floats of one dtype: a true division even where y is broadcast or a constant."""
    return _binary("realdiv", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def less(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x < y as int8 0 or 1, for numbers of one dtype that broadcast. Exact for subnormals too."""
    return _binary("less", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def greater(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x > y as int8 0 or 1, for numbers of one dtype that broadcast. Exact for subnormals too."""
    return _binary("greater", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def equal(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x == y as int8 0 or 1, for numbers of one dtype that broadcast. Exact for subnormals too."""
    return _binary("equal", x, y, implementation)


@with_shape_rule(shape_rule.like_x)
def logical_not(x: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """x == 0 as int8 0 or 1, for int8 or bool."""
    return _unary("logical_not", x, implementation)


@with_shape_rule(shape_rule.of_two)
def logical_and(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """int8 1 where neither is 0, else 0, for int8 or bool arrays that broadcast."""
    return _binary("logical_and", x, y, implementation)


@with_shape_rule(shape_rule.of_two)
def logical_or(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """int8 1 where either is not 0, else 0, for int8 or bool arrays that broadcast."""
    return _binary("logical_or", x, y, implementation)


@with_shape_rule(shape_rule.like_x)
def quant(
    x: Any,
    input_scale: Any = 1.0,
    input_offset: int = 0,
    *,
    min_neg_127: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """int8 sat(x · input_scale + input_offset), of the shape of the floats `x`.

    sat clamps to [-128, 127] and rounds with ties to even; NaN gives 0. For float16, as upstream,
    the scale, the offset, the product and the sum are each rounded to float16.

    Args:
        input_scale: A number, which may be traced.
        input_offset: An integer of up to 16 bits.
        min_neg_127: Whether to clamp at -127 instead.
    """
    x = _first("quant", x)
    dtype = device_dtype(x)
    scale = checks.scalar("input_scale", input_scale, accumulator_dtype(dtype))
    offset = as_integer("input_offset", input_offset)
    if not -(2**15) <= offset < 2**15:
        raise ValueError(f"input_offset must fit in 16 bits; got {offset}")
    in_half = dtype == np.float16
    offsets = [np.int32(np.float16(offset) if in_half else offset)] if offset else []
    if isinstance(scale, np.ndarray):  # worked out here, which saves an eager call a launch
        with np.errstate(over="ignore"):
            factor: Any = scale.astype(np.float16).astype(scale.dtype) if in_half else scale
    else:
        factor = static_factor(scale, x_dtype=dtype, divides=False)
    options = {"divides": False, "in_half": in_half, "lowest": _lowest(min_neg_127)}
    return launch("quant", implementation, x, factor, *offsets, **options)


@with_shape_rule(shape_rule.like_x)
def quant_per_channel(
    x: Any,
    scale: Any,
    offset: Any = None,
    *,
    min_neg_127: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """int8 sat(x / scale + offset), of the shape of the floats `x`. sat is as for `quant`.

    For 16-bit floats, as upstream, the quotient and the sum are each rounded to float16. A scale
    of one element is applied as a product with its reciprocal, itself rounded for float16.

    Args:
        scale: Of the dtype of `x`; one element, or exactly the trailing extents of `x`.
        offset: int8, of the shape of `scale`. None or an empty array means 0.
        min_neg_127: Whether to clamp at -127 instead.
    """
    x = _first("quant_per_channel", x)
    dtype = device_dtype(x)
    scale = checks.operand("scale", scale, FLOAT_DTYPES, dtype)
    if device_dtype(scale) != dtype:
        raise TypeError(f"scale must have the dtype of x, {x.dtype}; got {scale.dtype}")
    scale, *offsets = _channels("quant_per_channel", x, scale, offset)
    divides = scale.ndim > 0
    scale = scale if divides else static_factor(scale, x_dtype=dtype, divides=True)
    options = {"divides": divides, "in_half": dtype.itemsize == 2, "lowest": _lowest(min_neg_127)}
    return launch("quant_per_channel", implementation, x, scale, *offsets, **options)


@with_shape_rule(shape_rule.like_x)
def dequant_per_channel(
    x: Any, scale: Any, offset: Any = None, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """(x - offset) · scale, of the shape of the int8 `x` and the dtype of `scale`.

    The difference is exact. A float16 result saturates at ±65504.

    Args:
        scale: Floats: one element, or exactly the trailing extents of `x`. A Python number is
            taken as float16.
        offset: int8, of the shape of `scale`. None or an empty array means 0.
    """
    x = _first("dequant_per_channel", x)
    scale = checks.operand("scale", scale, FLOAT_DTYPES, np.dtype(np.float16))
    operands, dtype = _channels("dequant_per_channel", x, scale, offset), device_dtype(scale)
    return launch(
        "dequant_per_channel",
        implementation,
        x,
        *operands,
        dtype=dtype,
        in_half=dtype == np.float16,
    )


@with_shape_rule(shape_rule.dynamic_quant)
def dynamic_quant(
    x: Any, *, asymmetric: bool = False, implementation: ImplementationName | None = None
) -> tuple[jax.Array, ...]:
    """Quantises each row of the floats `x` [..., rows, width] by its own range, in float32.

    Symmetric: scale = max |x| / 127, and x ≈ q · scale. Asymmetric: scale = (max - min) / 255, and
    x ≈ (q - offset) · scale. Ties round away from zero. A row whose range is 1e-12 or less gets
    q = 0; so does one that holds inf or NaN, and its scale is not finite.

    Returns:
        (q, scale), or with `asymmetric` (q, scale, offset). q is int8, of the shape of `x`; the
        others are float32 [..., rows].
    """
    x = _first("dynamic_quant", x)
    ROWS["dynamic_quant"].shape(x.shape)
    return launch("dynamic_quant", implementation, x, asymmetric=as_flag("asymmetric", asymmetric))


def _lowest(min_neg_127: Any) -> int:
    return -127 if as_flag("min_neg_127", min_neg_127) else -128


def _channels(name: str, x: Array, scale: Array, offset: Any) -> list[Array]:
    """The scale, and the offset if there is one; as scalars if they have one element."""
    arrays = [scale]
    if offset is not None and not is_empty(*as_array("offset", offset).shape):
        arrays.append(checks.operand("offset", offset, (INT8,)))
    shapes = [each.shape for each in arrays]
    is_single = math.prod(scale.shape) == 1
    ROWS[name].shape(x.shape, *(shapes[:1] if is_single and shapes[-1] == () else shapes))
    return [each.reshape(()) for each in arrays] if is_single else arrays
