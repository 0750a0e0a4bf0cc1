"""The public Elewise functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_ascend_ops.core.casts import is_float, widen
from jax_ascend_ops.core.division import divide
from jax_ascend_ops.core.floats import accumulator_dtype, round_to_float16
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.inputs import FLOAT_DTYPES, as_array, as_flag, device_dtype
from jax_ascend_ops.core.operator import Operator
from jax_ascend_ops.core.types import Array, ArrayLike
from jax_ascend_ops.elewise import checks, narrowing, numbers
from jax_ascend_ops.elewise import operator as operators
from jax_ascend_ops.elewise.checks import CAST_DTYPES, INT8, INT64, NUMBER_DTYPES
from jax_ascend_ops.elewise.numbers import Role
from jax_ascend_ops.elewise.operator import apply


@with_shape_rule(checks.infer_unary)
def cast(
    x: ArrayLike,
    out_tensor_type: DTypeLike | None = None,
    *,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Converts `x` to another dtype.

    Conversion to a float rounds to nearest, with ties to even. From a float to an integer it
    truncates and saturates, and NaN gives 0. From an integer to a narrower one it wraps.

    Args:
        x: float32, float16, bfloat16, float64, int8, int32, int64 or bool, of any shape.
        out_tensor_type: Any of those dtypes but bool. By default float32 becomes float16, and
            every other dtype becomes float32.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape of `x`.

    Raises:
        ValueError: If `out_tensor_type` has 64 bits and JAX's 64-bit mode is off.
    """
    x = checks.as_operand("x", x, CAST_DTYPES)
    if out_tensor_type is None:
        out_tensor_type = np.float16 if device_dtype(x) == np.float32 else np.float32
    dtype = checks.as_cast_dtype(out_tensor_type)
    if narrowing.will_be_narrowed(x) and not is_float(dtype):
        x = narrowing.truncate(x, dtype)
    return apply(operators.CAST, implementation, x, dtype=dtype)


@with_shape_rule(checks.infer_unary)
def muls(
    x: ArrayLike, var_attr: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Multiplies by a scalar: x · var_attr, computed in float32, or in float64 for float64.

    Args:
        x: float32, float16, bfloat16 or float64, of any shape.
        var_attr: One real number, which may be traced.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape and dtype of `x`.
    """
    x = checks.as_operand("x", x, FLOAT_DTYPES)
    dtype = device_dtype(x)
    if parts := _parts_of_factor(var_attr, beside=x):
        return _times(muls(x, parts[0], implementation=implementation), parts[1], implementation)
    factor = checks.as_scalar("var_attr", var_attr, accumulator_dtype(dtype))
    return apply(operators.MULS, implementation, x, factor, dtype=dtype)


@with_shape_rule(checks.infer_unary)
def sin(x: ArrayLike, *, implementation: ImplementationName | None = None) -> jax.Array:
    """The sine of angles in radians, within 4 ULP for every finite float32.

    ±0 and tiny angles are returned unchanged; ±inf and NaN give NaN. 16-bit floats are computed
    in float32.

    Args:
        x: float32, float16, bfloat16 or float64, of any shape.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape and dtype of `x`.
    """
    return _float_unary(operators.SIN, x, implementation)


@with_shape_rule(checks.infer_unary)
def cos(x: ArrayLike, *, implementation: ImplementationName | None = None) -> jax.Array:
    """The cosine of angles in radians, within 4 ULP for every finite float32.

    ±0 and tiny angles give 1; ±inf and NaN give NaN. 16-bit floats are computed in float32.

    Args:
        x: float32, float16, bfloat16 or float64, of any shape.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape and dtype of `x`.
    """
    return _float_unary(operators.COS, x, implementation)


@with_shape_rule(checks.infer_unary)
def tanh(x: ArrayLike, *, implementation: ImplementationName | None = None) -> jax.Array:
    """The hyperbolic tangent. 16-bit floats are computed in float32.

    Args:
        x: float32, float16, bfloat16 or float64, of any shape.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape and dtype of `x`.
    """
    return _float_unary(operators.TANH, x, implementation)


@with_shape_rule(checks.infer_unary)
def neg(x: ArrayLike, *, implementation: ImplementationName | None = None) -> jax.Array:
    """Negates each element. For floats it keeps subnormals, and turns 0 into -0.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64, of any shape.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape and dtype of `x`.
    """
    x = checks.as_operand("x", x, NUMBER_DTYPES)
    if x.dtype == INT64:
        checks.check_survives_narrowing("the result", np.negative, x)
    return apply(operators.NEG, implementation, x, dtype=device_dtype(x))


@with_shape_rule(checks.infer_binary)
def add(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """The elementwise sum x + y.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the broadcast shape and the operands' dtype.
    """
    return _arithmetic(operators.ADD, np.add, "term", x, y, implementation)


@with_shape_rule(checks.infer_binary)
def sub(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """The elementwise difference x - y.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the broadcast shape and the operands' dtype.
    """
    return _arithmetic(operators.SUB, np.subtract, "term", x, y, implementation)


@with_shape_rule(checks.infer_binary)
def mul(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """The elementwise product x · y.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the broadcast shape and the operands' dtype.
    """
    for array, number in ((x, y), (y, x)):
        if parts := _parts_of_factor(number, beside=array):
            product = mul(array, parts[0], implementation=implementation)
            return _times(product, parts[1], implementation)
    return _arithmetic(operators.MUL, np.multiply, "factor", x, y, implementation)


@with_shape_rule(checks.infer_binary)
def realdiv(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """The elementwise quotient x / y.

    It is a true division even where `y` is broadcast or constant. There, `jnp.divide` multiplies
    by the reciprocal, and so rounds twice.

    Args:
        x: float32, float16, bfloat16 or float64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the broadcast shape and the operands' dtype.
    """
    if parts := _parts_of_factor(x, beside=y):
        return _times(realdiv(parts[0], y, implementation=implementation), parts[1], implementation)
    if parts := _parts_of_factor(y, beside=x):
        quotient = realdiv(x, parts[0], implementation=implementation)
        return _times(quotient, [1 / power for power in parts[1]], implementation)
    x, y, dtype = checks.as_operand_pair(x, y, FLOAT_DTYPES, ("factor", "factor"))
    return apply(operators.REALDIV, implementation, x, y, dtype=dtype)


@with_shape_rule(checks.infer_binary)
def less(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Whether x < y, elementwise. It is exact for subnormals, and false if either is NaN.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An int8 array of 0 and 1, of the broadcast shape.
    """
    return _comparison(operators.LESS, ("lower", "upper"), x, y, implementation)


@with_shape_rule(checks.infer_binary)
def greater(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Whether x > y, elementwise. It is exact for subnormals, and false if either is NaN.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An int8 array of 0 and 1, of the broadcast shape.
    """
    return _comparison(operators.GREATER, ("upper", "lower"), x, y, implementation)


@with_shape_rule(checks.infer_binary)
def equal(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Whether x == y, elementwise. It is exact for subnormals, and false if either is NaN.

    Args:
        x: float32, float16, bfloat16, float64, int32 or int64; or a Python number.
        y: Of the same dtype, and a shape that broadcasts with that of `x`; or a Python number.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An int8 array of 0 and 1, of the broadcast shape.
    """
    return _comparison(operators.EQUAL, ("lower", "upper"), x, y, implementation)


@with_shape_rule(checks.infer_unary)
def logical_not(x: ArrayLike, *, implementation: ImplementationName | None = None) -> jax.Array:
    """Whether each element is 0.

    Args:
        x: int8 or bool, of any shape.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An int8 array of 0 and 1, of the shape of `x`.
    """
    x = checks.as_operand("x", x, (INT8,))
    return apply(operators.LOGICAL_NOT, implementation, x, dtype=INT8)


@with_shape_rule(checks.infer_binary)
def logical_and(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Whether both x and y are nonzero, elementwise.

    Args:
        x: int8 or bool; or a Python int or bool.
        y: Likewise, of a shape that broadcasts with that of `x`.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An int8 array of 0 and 1, of the broadcast shape.
    """
    return _logical(operators.LOGICAL_AND, x, y, implementation)


@with_shape_rule(checks.infer_binary)
def logical_or(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Whether x or y is nonzero, elementwise.

    Args:
        x: int8 or bool; or a Python int or bool.
        y: Likewise, of a shape that broadcasts with that of `x`.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An int8 array of 0 and 1, of the broadcast shape.
    """
    return _logical(operators.LOGICAL_OR, x, y, implementation)


@with_shape_rule(checks.infer_unary)
def quant(
    x: ArrayLike,
    input_scale: ArrayLike = 1.0,
    input_offset: int = 0,
    *,
    min_neg_127: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Quantises to int8 with one scale: round(clip(x · input_scale + input_offset, -128, 127)).

    Ties round to even, and NaN gives 0. For float16 the scale, the offset, the product and the sum
    are each rounded to float16, as in ATB, except for a scale that would become 0 or infinite.
    Other floats are computed in float32 or wider.

    Args:
        x: float32, float16, bfloat16 or float64, of any shape.
        input_scale: One real number, which may be traced.
        input_offset: An integer in the range of int16, known at trace time.
        min_neg_127: Whether the lowest code is -127 instead of -128.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        The int8 codes, of the shape of `x`.
    """
    x = checks.as_operand("x", x, FLOAT_DTYPES)
    dtype = device_dtype(x)
    scale = checks.as_scalar("input_scale", input_scale, accumulator_dtype(dtype))
    offset = checks.as_input_offset(input_offset)
    in_float16 = dtype == np.float16
    if not isinstance(scale, np.ndarray):
        scale = _scalar_factor(scale, in_float16=in_float16, inverted=False)
    elif in_float16 and _survives_float16(scale):
        scale = scale.astype(np.float16).astype(scale.dtype)  # On the host, to save a dispatch.
    # An offset of 0 is left out, and so is its rounding step.
    offsets = [np.asarray(np.float16(offset) if in_float16 else offset, np.int32)] if offset else []
    return apply(
        operators.QUANT,
        implementation,
        x,
        scale,
        *offsets,
        divides=False,
        in_float16=in_float16,
        lowest=_lowest_code(min_neg_127),
        dtype=INT8,
    )


@with_shape_rule(checks.infer_unary)
def quant_per_channel(
    x: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    min_neg_127: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Quantises to int8 with a scale for each channel: round(clip(x / scale + offset, -128, 127)).

    Ties round to even, and NaN gives 0. For 16-bit floats the quotient and the sum are each rounded
    to float16, as in ATB. If the scale has one element, `x` is multiplied by its reciprocal, which
    for float16 is rounded to float16 first, unless that would make it 0 or infinite.

    Args:
        x: float32, float16, bfloat16 or float64, of any shape.
        scale: Of the dtype of `x`. It has one element, or exactly the trailing extents of `x`.
        offset: int8, of the shape of `scale`. None or an empty array means 0.
        min_neg_127: Whether the lowest code is -127 instead of -128.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        The int8 codes, of the shape of `x`.

    Raises:
        ValueError: If `scale` or `offset` has any other shape. Extents of 1 do not broadcast.
    """
    x = checks.as_operand("x", x, FLOAT_DTYPES)
    dtype = device_dtype(x)
    scale, scale_dtype = checks.as_scale(scale, number_dtype=dtype)
    if scale_dtype != dtype:
        raise TypeError(f"scale must have the dtype of x, {x.dtype}; got {scale.dtype}")
    factor, *offsets = checks.as_channel_operands(x, scale, offset)
    divides = factor.ndim > 0
    if not divides:
        factor = _scalar_factor(factor, in_float16=dtype == np.float16, inverted=True)
    return apply(
        operators.QUANT_PER_CHANNEL,
        implementation,
        x,
        factor,
        *offsets,
        divides=divides,
        in_float16=dtype.itemsize == 2,
        lowest=_lowest_code(min_neg_127),
        dtype=INT8,
    )


@with_shape_rule(checks.infer_unary)
def dequant_per_channel(
    x: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Turns int8 codes back into floats: (x - offset) · scale.

    The difference is exact, and the result is rounded once. float16 saturates at ±65504.

    Args:
        x: int8, of any shape.
        scale: float32, float16, bfloat16 or float64. It has one element, or exactly the
            trailing extents of `x`. A Python number counts as float16.
        offset: int8, of the shape of `scale`. None or an empty array means 0.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        An array of the shape of `x` and the dtype of `scale`.

    Raises:
        ValueError: If `scale` or `offset` has any other shape. Extents of 1 do not broadcast.
    """
    x = checks.as_operand("x", x, (INT8,))
    scale, dtype = checks.as_scale(scale, number_dtype=np.dtype(np.float16))
    return apply(
        operators.DEQUANT_PER_CHANNEL,
        implementation,
        x,
        *checks.as_channel_operands(x, scale, offset),
        dtype=dtype,
        in_float16=dtype == np.float16,
    )


@with_shape_rule(checks.infer_dynamic_quant)
def dynamic_quant(
    x: ArrayLike, *, asymmetric: bool = False, implementation: ImplementationName | None = None
) -> tuple[jax.Array, ...]:
    """Quantises each row to int8, with a scale computed from that row's own range.

    - Symmetric: scale = max |x| / 127, and x ≈ q · scale.
    - Asymmetric: scale = (max x - min x) / 255, and x ≈ (q - offset) · scale.

    It computes in float32, and ties round away from zero. An asymmetric row of one nonzero value v
    gets q = 0, scale = 1 and offset = -v. A row that holds inf or NaN gets q = 0, and its scale is
    not finite.

    Args:
        x: float32, float16, bfloat16 or float64, of shape [..., rows, width].
        asymmetric: Whether each row also gets an offset, so that its codes span [-128, 127].
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        (q, scale), or with `asymmetric` (q, scale, offset). q is int8, of the shape of `x`. The
        others are float32 [..., rows].

    Raises:
        ValueError: If `x` has fewer than 2 axes, or a width of 0.
    """
    x = checks.as_operand("x", x, FLOAT_DTYPES)
    checks.dynamic_quant_shape(x.shape)
    asymmetric = as_flag("asymmetric", asymmetric)
    return apply(operators.DYNAMIC_QUANT, implementation, x, asymmetric=asymmetric)


def _float_unary(
    operator: Operator, x: ArrayLike, implementation: ImplementationName | None
) -> jax.Array:
    x = checks.as_operand("x", x, FLOAT_DTYPES)
    return apply(operator, implementation, x, dtype=device_dtype(x))


def _arithmetic(
    operator: Operator,
    in_numpy: np.ufunc,
    role: Role,
    x: ArrayLike,
    y: ArrayLike,
    implementation: ImplementationName | None,
) -> jax.Array:
    x, y, dtype = checks.as_operand_pair(x, y, NUMBER_DTYPES, (role, role))
    if INT64 in (x.dtype, y.dtype):
        checks.check_survives_narrowing("the result", in_numpy, x, y)
    return apply(operator, implementation, x, y, dtype=dtype)


def _parts_of_factor(number: object, beside: ArrayLike) -> tuple[float, list[float]] | None:
    """`numbers.split_factor`, if the number multiplies or divides an array in float32."""
    parts = numbers.split_factor(number)
    if parts is None or numbers.is_python_number(beside):
        return None
    dtype = device_dtype(as_array("x", beside))
    return parts if is_float(dtype) and dtype.itemsize <= 4 else None


def _times(
    x: jax.Array, factors: list[float], implementation: ImplementationName | None
) -> jax.Array:
    for factor in factors:
        # XLA would multiply the constants together first.
        x = muls(lax.optimization_barrier(x), factor, implementation=implementation)
    return x


def _comparison(
    operator: Operator,
    roles: tuple[Role, Role],
    x: ArrayLike,
    y: ArrayLike,
    implementation: ImplementationName | None,
) -> jax.Array:
    if type(x) is bool and type(y) is bool:
        x = int(x)
    x, y = narrowing.without_false_ties(x, y)
    first, second, dtype = checks.as_operand_pair(x, y, NUMBER_DTYPES, roles)
    flags = apply(operator, implementation, first, second, dtype=INT8)
    if operator is operators.EQUAL and is_float(dtype):
        # A number outside the dtype's range was replaced with its neighbour, but equals nothing.
        for number in filter(numbers.is_python_number, (x, y)):
            flags = numbers.unless_lost(flags, as_array("a number", number), dtype)
    return flags


def _logical(
    operator: Operator, x: ArrayLike, y: ArrayLike, implementation: ImplementationName | None
) -> jax.Array:
    x, y, _ = checks.as_operand_pair(x, y, (INT8,), ("term", "term"))
    return apply(operator, implementation, x, y, dtype=INT8)


def _lowest_code(min_neg_127: object) -> int:
    return -127 if as_flag("min_neg_127", min_neg_127) else -128


@functools.partial(jax.jit, static_argnames=("in_float16", "inverted"))
def _scalar_factor(scale: jax.Array, *, in_float16: bool, inverted: bool) -> jax.Array:
    """What x is multiplied by, given a scale of one element: the scale or its reciprocal."""
    factor = widen(lax.stop_gradient(scale).reshape(()))
    factor = divide(jnp.ones_like(factor), factor) if inverted else factor
    if not in_float16:
        return factor
    return jnp.where(_survives_float16(factor), round_to_float16(factor), factor)


def _survives_float16(factor: Array) -> Array:
    """Whether float16 rounds the factor to neither 0 nor infinity."""
    size = np.abs(factor) if isinstance(factor, np.ndarray) else jnp.abs(factor)
    return (size > 2.0**-25) & (size < 65520)
