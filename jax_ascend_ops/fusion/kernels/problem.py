"""Describes a cube node, which may have any number of axes, as the matrices that kernels take."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import lax

from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.fusion.tasks import Cube, Window, stored_extents
from jax_ascend_ops.pallas.matmul.tiling import MatmulProblem
from jax_ascend_ops.pallas.tiling import Declined

# The extent in memory of each axis of one tensor, by name.
_Extents = Mapping[str, int]


def storage_dtype(dtype: np.dtype) -> np.dtype:
    """Kernels read and write bools as int8."""
    return np.dtype(np.int8) if dtype == np.bool_ else dtype


def matmul_problem(
    cubes: Sequence[Cube], loads: Sequence[Node], results: Sequence[Node]
) -> MatmulProblem:
    """Merges the nodes' axes into batch, M, N and K, in such a way that no operand is copied.

    Args:
        cubes: The matmuls that the kernel computes, which share their x1.
        loads: A load for each operand of the epilogue.
        results: The nodes whose values the kernel writes.

    Raises:
        Declined: If the axes cannot be merged, the precision is a `lax.DotAlgorithm`, or the x2
            operands differ in layout.
    """
    cube = cubes[0]
    if any(other.x2.layout != cube.x2.layout for other in cubes):
        raise Declined("the weights of both products must have the same layout")
    attributes = cube.node.attributes
    precision = attributes.get("precision", ())
    if not isinstance(precision, tuple):
        raise Declined(f"the precision must be a lax.Precision; got the algorithm {precision}")
    x1, x2, result = (stored_extents(node.layout) for node in (cube.x1, cube.x2, cube.node))
    operands = [stored_extents(load.layout) for load in loads]
    transpose_x1 = attributes.get("transpose_x1", False)
    batch, rows, columns = _group_axes(x1, x2, result, operands, transpose_x1)

    x2_columns, x2_width = _x2_columns(cubes, _size(result, columns))

    def batch_shape(extents: _Extents) -> Shape:
        return tuple(extents.get(axis, 1) for axis in batch)

    return MatmulProblem(
        batch=batch_shape(result),
        x1_batch=batch_shape(x1),
        x2_batch=batch_shape(x2),
        m=_size(result, rows),
        n=_size(result, columns),
        k=_size(x1, [axis for axis in x1 if axis not in result]),
        dtype=cube.x1.dtype,
        transpose_x1=transpose_x1,
        transpose_x2=attributes.get("transpose_x2", False),
        full_precision=any(each != lax.Precision.DEFAULT for each in precision),
        epilogue_operands=tuple(
            jax.ShapeDtypeStruct(
                (*batch_shape(extents), _size(extents, rows), _size(extents, columns)),
                storage_dtype(load.dtype),
            )
            for extents, load in zip(operands, loads, strict=True)
        ),
        result_dtypes=tuple(storage_dtype(node.dtype) for node in results),
        x2_columns=x2_columns,
        x2_width=x2_width,
    )


def _x2_columns(cubes: Sequence[Cube], n: int) -> tuple[tuple[int, ...], int]:
    """The first column of each product in its x2, and how many columns an x2 has."""
    windows = [window for cube in cubes if (window := Window.of(cube.x2))]
    if len(windows) < 2:
        return (0,) * len(cubes), n
    # A window lies along the outermost of the axes that are merged into columns.
    inner = n // windows[0].extent
    return tuple(window.start * inner for window in windows), windows[0].width * inner


def _group_axes(
    x1: _Extents, x2: _Extents, result: _Extents, operands: Sequence[_Extents], transpose_x1: bool
) -> tuple[list[str], list[str], list[str]]:
    """Splits the result's axes into batch axes, rows and columns.

    As many leading axes as possible become rows. So [B, S, K] @ [K, N] is one matrix of B·S rows,
    unless an epilogue operand is broadcast along only one of B and S.
    """
    leading = [axis for axis in result if axis in x1]
    columns = [axis for axis in result if axis not in x1]

    def can_merge(axes: Sequence[str]) -> bool:
        return all(_size(operand, axes) in (1, _size(result, axes)) for operand in operands)

    # In a transposed x1, K lies between the batch axes and the rows, so neither can join the other.
    first_rows = [sum(axis in x2 for axis in leading)] if transpose_x1 else range(len(leading) + 1)
    for first_row in first_rows:
        batch, rows = leading[:first_row], leading[first_row:]
        if _size(x2, rows) == 1 and can_merge(rows) and can_merge(columns):
            return batch, rows, columns
    raise Declined(
        "the kernel merges several axes into rows or columns, so an epilogue operand must be "
        "broadcast along all of those axes or none; got one that is broadcast along only some"
    )


def _size(extents: _Extents, axes: Sequence[str]) -> int:
    return math.prod(extents.get(axis, 1) for axis in axes)
