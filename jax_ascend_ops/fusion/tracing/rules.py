"""Which steps can be fused. Users read the reasons in a plan, after the name of the op."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import primitives

from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.fusion.tracing.program import Step, Value

MAX_EPILOGUE_STEPS = 64
_MAX_OUTER_DEPTH = 4


class OperandAxes(NamedTuple):
    """How many axes of each role a matmul operand has.

    They lie in the order [*batch, *free, *contracted], or with `contracted_first` in the order
    [*batch, *contracted, *free].
    """

    batch: int
    free: int
    contracted: int
    contracted_first: bool

    @classmethod
    def of(cls, rank: int, contracted: Sequence[int], batch: Sequence[int]) -> "OperandAxes | None":
        """From `dot_general`'s lists of axes. Returns None if they lie in neither order."""
        if not contracted or list(batch) != list(range(len(batch))):
            return None
        free = rank - len(batch) - len(contracted)
        if list(contracted) == list(range(rank - len(contracted), rank)):
            return cls(len(batch), free, len(contracted), contracted_first=False)
        if list(contracted) == list(range(len(batch), rank - free)):
            return cls(len(batch), free, len(contracted), contracted_first=True)
        return None


def operand_axes(dot: Step) -> list[OperandAxes | None]:
    """The axes of both operands of a `dot_general`."""
    contracted, batch = dot.params["dimension_numbers"]
    return list(map(OperandAxes.of, [value.aval.ndim for value in dot.inputs], contracted, batch))


def matmul_unsupported_reason(dot: Step) -> str | None:
    """Why a `dot_general` cannot start a region, or None."""
    x1, x2, y = (value.aval for value in (*dot.inputs, *dot.outputs))
    if x1.dtype != x2.dtype:
        return f"both operands must have the same dtype; got {x1.dtype} and {x2.dtype}"
    if x1.dtype not in ops.PRODUCT_DTYPES:
        wanted = "int8, float8_e4m3fn, float8_e5m2, float32, bfloat16 or float16"
        return f"the operands must be {wanted}; got {x1.dtype}"
    if y.dtype not in ops.PRODUCT_DTYPES[x1.dtype]:
        wanted = ", ".join(map(str, ops.PRODUCT_DTYPES[x1.dtype]))
        return (
            f"the product of {x1.dtype} operands must be one of {wanted}; got {y.dtype} "
            "(preferred_element_type sets it)"
        )
    if is_empty(*x1.shape, *x2.shape):
        return f"the operands must not be empty; got shapes {x1.shape} and {x2.shape}"
    if None in operand_axes(dot):
        return (
            "each operand must have its batch axes first, and one or more contracted axes directly "
            f"after them or last; got dimension_numbers={dot.params['dimension_numbers']}"
        )
    if not isinstance(precision := dot.params["precision"], tuple | None):
        return f"the precision must be a lax.Precision; got the algorithm {precision}"
    if dot.params.get("out_sharding") is not None:
        return "a matmul that sets out_sharding cannot be fused"
    return None


def is_view(step: Step) -> bool:
    """Whether the step only broadcasts its operand, or adds or drops axes of extent 1."""
    if step.primitive is primitives.broadcast_in_dim_p:
        axes = list(step.params["broadcast_dimensions"])
        return len(step.inputs) == 1 and axes == sorted(axes)
    if step.primitive is primitives.reshape_p:
        before, after = (_squeezed(value.aval.shape) for value in (step.inputs[0], *step.outputs))
        return step.params["dimensions"] is None and before == after
    # JAX does not export pvary, which marks a value as varying over devices in shard_map.
    return step.primitive is primitives.squeeze_p or step.primitive.name == "pvary"


def _squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def is_outer_op(step: Step | None, depth: int = _MAX_OUTER_DEPTH) -> bool:
    """Whether the step makes a matrix of smaller arrays, as the product of a column and a row does.

    A few further ops on such a matrix count too. An epilogue computes these for itself, tile by
    tile, so that the matrix is never stored.
    """
    if step is None or depth == 0:
        return False
    if is_view(step):
        return is_outer_op(step.inputs[0].producer, depth)
    # Not every kernel has pow, and the epilogue could do without it.
    if step.primitive is primitives.pow_p or elementwise_unsupported_reason(step):
        return False
    if not is_static(*(shape := step.outputs[0].aval.shape)):
        return False
    sizes = [_size_before_views(value) for value in step.inputs]
    large = [x for x, size in zip(step.inputs, sizes, strict=True) if size == math.prod(shape)]
    if large:
        return all(is_outer_op(value.producer, depth - 1) for value in large)
    return sum(size > 1 for size in sizes) > 1


def _size_before_views(value: Value) -> int:
    while value.producer is not None and is_view(value.producer):
        value = value.producer.inputs[0]
    return math.prod(value.aval.shape)


def elementwise_unsupported_reason(step: Step) -> str | None:
    """Why a step cannot be an elementwise node of a graph, or None."""
    name = step.primitive.name
    # An identity is checked like a cast, which accepts every supported dtype.
    op = "Cast" if step.primitive in ops.IDENTITY_PRIMITIVES else ops.op_of(step.primitive)
    if op not in ops.OPERAND_DTYPES:
        return f"{name} is not one of the elementwise ops that can be fused"
    # A literal is cast at trace time, so its own dtype does not matter.
    operands = [value for value in step.inputs if not (op == "Cast" and value.is_literal)]
    for value in operands:
        if value.aval.dtype not in ops.OPERAND_DTYPES[op]:
            wanted = ", ".join(map(str, ops.OPERAND_DTYPES[op]))
            return f"the operands of {name} must be one of {wanted}; got {value.aval.dtype}"
    if (dtype := step.outputs[0].aval.dtype) not in ops.DTYPES:
        return f"the result must be one of {', '.join(map(str, ops.DTYPES))}; got {dtype}"
    if op == "select_n" and (len(operands) != 3 or operands[0].aval.dtype != bool):
        return "select_n can be fused only if it picks between two values by a bool condition"
    if step.params.get("accuracy") is not None or step.params.get("out_dtype") is not None:
        return "an op that sets accuracy or out_dtype cannot be fused"
    return None


def epilogue_unsupported_reason(
    steps: Sequence[Step], results: Sequence[Value], on_chip: set[Value], shape: Shape
) -> str | None:
    """Why `steps`, which compute `results`, cannot be appended to an epilogue, or None.

    Args:
        on_chip: Those of their operands that the region computes: the product, or values derived
            from it.
        shape: The shape of the product.
    """
    on_chip = set(on_chip)
    for step in steps:
        uses_product = not on_chip.isdisjoint(step.inputs)
        if is_view(step):
            if uses_product:
                return "an epilogue cannot reshape or broadcast the matmul's result"
        elif reason := elementwise_unsupported_reason(step):
            return reason
        elif uses_product:
            if (new_shape := step.outputs[0].aval.shape) != shape:
                return f"an epilogue must keep the matmul's shape {shape}; got {new_shape}"
            on_chip.add(step.outputs[0])
    if not on_chip.issuperset(results):
        return "every result must depend on the matmul, and one does not"
    return None
