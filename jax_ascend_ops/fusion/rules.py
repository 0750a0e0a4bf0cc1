"""What may be fused. A function named `..._obstacle` gives the reason against, or None."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.fusion import primitives
from jax_ascend_ops.fusion.program import Step, Value

MAX_EPILOGUE_STEPS = 64


@dataclasses.dataclass(frozen=True)
class MatmulForm:
    """An operand of a matmul as [*batch, *free, *depth], or with `depth_first` the reverse."""

    batch: int
    depth: int
    depth_first: bool

    @classmethod
    def of(cls, rank: int, depth: Sequence[int], batch: Sequence[int]) -> "MatmulForm | None":
        """The form of an operand with these contracting and batch axes, if it has one."""
        start, count = len(batch), len(depth)
        if count and list(batch) == list(range(start)):
            for first in (rank - count, start):
                if list(depth) == list(range(first, first + count)):
                    return cls(start, count, depth_first=first != rank - count)
        return None


def matmul_forms(dot: Step) -> list[MatmulForm | None]:
    depths, batches = dot.equation.params["dimension_numbers"]
    ranks = [value.aval.ndim for value in dot.inputs]
    return list(map(MatmulForm.of, ranks, depths, batches))


def matmul_obstacle(dot: Step) -> str | None:
    """Why a `dot_general` cannot be a cube node."""
    x1, x2, y = (value.aval for value in (*dot.inputs, *dot.outputs))
    params = dot.equation.params
    if x1.dtype != x2.dtype:
        return f"its operands differ in dtype: {x1.dtype} and {x2.dtype}"
    for dtype in (x1.dtype, y.dtype):
        if dtype not in primitives.FLOATS:
            return f"a cube takes float32, bfloat16 or float16, not {dtype}"
    if is_empty(*x1.shape, *x2.shape):
        return "an operand is empty"
    if None in matmul_forms(dot):
        return "a cube needs the batch axes first, and the contracted ones together, next or last"
    if not isinstance(params["precision"], tuple | None):
        return "it names an algorithm for its precision"
    if params.get("out_sharding") is not None:
        return "it names the sharding of its result"
    return None


def is_view(step: Step) -> bool:
    """Whether the step only adds, drops or stretches axes of extent 1."""
    if step.name == "broadcast_in_dim":
        axes = list(step.equation.params["broadcast_dimensions"])
        return len(step.inputs) == 1 and axes == sorted(axes)
    if step.name == "reshape":
        before, after = (long_axes(value.aval.shape) for value in (step.inputs[0], *step.outputs))
        return step.equation.params["dimensions"] is None and before == after
    return step.name in ("squeeze", "pvary")


def long_axes(shape: Sequence[Any]) -> list[Any]:
    """The extents other than 1."""
    return [extent for extent in shape if extent != 1]


def elementwise_obstacle(step: Step) -> str | None:
    """Why a step cannot be a vector node."""
    op, params = primitives.op_of(step.name), step.equation.params
    if step.name in primitives.IDENTITIES:
        op = "Cast"
    if op not in primitives.OPERAND_DTYPES:
        return f"{step.name} is not on the list of elementwise primitives"
    operands = [value for value in step.inputs if not (op == "Cast" and value.is_literal)]
    for value in operands:
        if value.aval.dtype not in primitives.OPERAND_DTYPES[op]:
            return f"no kernel has {step.name} for {value.aval.dtype}"
    if (dtype := step.outputs[0].aval.dtype) not in primitives.DTYPES:
        return f"no kernel has {dtype}"
    if op == "select_n" and (len(operands) != 3 or operands[0].aval.dtype != bool):
        return "it selects by an integer"
    if params.get("accuracy") is not None or params.get("out_dtype") is not None:
        return "it names an accuracy or a result dtype"
    return None


def epilogue_obstacle(
    steps: Sequence[Step], results: Sequence[Value], tiles: set[Value], shape: Any
) -> str | None:
    """Why `steps` cannot give `results` from `tiles`, which have the matmul's `shape`."""
    tiles = set(tiles)
    for step in steps:
        reads_tile = not tiles.isdisjoint(step.inputs)
        if is_view(step):
            if reads_tile:
                return "the matmul's result must be read as it is, with no view or broadcast"
        elif obstacle := elementwise_obstacle(step):
            return obstacle
        elif reads_tile:
            if step.outputs[0].aval.shape != shape:
                return "it broadcasts the matmul's result"
            tiles.add(step.outputs[0])
    return None if tiles.issuperset(results) else "a result does not depend on the matmul"
