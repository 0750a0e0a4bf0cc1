"""Finds the arrays that a region's matmuls load, looking through transposes and slices."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import lax
from jax.extend.core import primitives

from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.types import Extent
from jax_ascend_ops.fusion.tracing import rules
from jax_ascend_ops.fusion.tracing.program import Step, Value

_Axes: TypeAlias = tuple[str, ...]
_CUTS = (primitives.slice_p, lax.split_p, lax.unstack_p)
_REARRANGEMENTS = (
    primitives.convert_element_type_p,
    primitives.reshape_p,
    primitives.squeeze_p,
    primitives.transpose_p,
)


class Operand(NamedTuple):
    """How a matmul reads one operand.

    Attributes:
        array: The array in memory.
        axes: The names of its axes.
        steps: The user's steps that make the operand of `array`, and that the load replaces.
        corner: The index at which the operand starts, if it is only a part of `array`.
    """

    array: Value
    axes: _Axes
    steps: tuple[Step, ...] = ()
    corner: tuple[int, ...] | None = None


class MatmulOperands(NamedTuple):
    """The operands of one matmul, or of two that share their x1.

    Attributes:
        extents: The extent of each axis: those of the result, and then the contracted ones.
        columns: Those of the result's axes that only x2 has.
        copies_of_x1: Values that equal x1. They are not loaded, but `product_steps` reads them.
        product_steps: Plain steps that compute the products from the arrays.
    """

    extents: dict[str, Extent]
    result_axes: _Axes
    columns: _Axes
    x1: Operand
    x2s: list[Operand]
    copies_of_x1: list[Value]
    product_steps: list[Step]


def matmul_operands(dots: Sequence[Step]) -> MatmulOperands:
    x1_roles, x2_roles = _roles(dots[0])
    batch, contracted = _axis_names("b", x1_roles.batch), _axis_names("k", x1_roles.contracted)
    rows, columns = _axis_names("m", x1_roles.free), _axis_names("n", x2_roles.free)
    x1_orders = batch + rows + contracted, batch + contracted + rows
    x2_orders = batch + columns + contracted, batch + contracted + columns

    x1 = Operand(dots[0].inputs[0], x1_orders[x1_roles.contracted_first])
    x2s = [Operand(dot.inputs[1], x2_orders[_roles(dot)[1].contracted_first]) for dot in dots]
    extents: dict[str, Extent] = {}
    for operand in (x1, x2s[0]):
        extents.update(zip(operand.axes, operand.array.aval.shape, strict=True))
    copies_of_x1 = [dot.inputs[0] for dot in dots if dot.inputs[0] is not x1.array]

    x1 = _before_transpose(x1, x1_orders)
    x2s = [_before_transpose(x2, x2_orders) for x2 in x2s]
    if len(dots) == 2 and columns:
        windows = [_before_transpose(_before_slice(x2, columns[0]), x2_orders) for x2 in x2s]
        if _are_adjacent(*windows, extent=extents[columns[0]]):
            x2s = windows
    steps = [*x1.steps, *(step for x2 in x2s for step in x2.steps), *dots]
    if x2s[0].corner is not None and not copies_of_x1:
        steps = _as_one_matmul(dots, x1, x2s, columns[0], len(batch + rows)) or steps
    result_axes = batch + rows + columns
    extents = {axis: extents[axis] for axis in result_axes + contracted}
    return MatmulOperands(extents, result_axes, columns, x1, x2s, copies_of_x1, steps)


def _roles(dot: Step) -> list[rules.OperandAxes]:
    return [roles for roles in rules.operand_axes(dot) if roles is not None]


def _axis_names(letter: str, count: int) -> _Axes:
    return (letter,) if count == 1 else tuple(f"{letter}{i}" for i in range(count))


def _before_transpose(operand: Operand, supported_orders: Sequence[_Axes]) -> Operand:
    """Looks through a transpose, if the matmul can read its source as it is."""
    step = operand.array.producer
    if step is None or step.primitive is not primitives.transpose_p:
        return operand
    order = np.argsort(step.params["permutation"])
    axes = tuple(operand.axes[i] for i in order)
    if axes not in supported_orders:
        return operand
    corner = None if operand.corner is None else tuple(operand.corner[i] for i in order)
    return Operand(step.inputs[0], axes, (step, *operand.steps), corner)


def _before_slice(operand: Operand, axis: str) -> Operand:
    """Looks through a slice or split that takes a range of this axis, and all of the others."""
    step = operand.array.producer
    if step is None or (corner := _corner_of(step, operand.array)) is None:
        return operand
    (source,) = step.inputs
    part, whole = operand.array.aval.shape, source.aval.shape
    if not is_static(*whole, *part, *corner):
        return operand
    if [name for name, a, b in zip(operand.axes, part, whole, strict=True) if a != b] != [axis]:
        return operand
    return Operand(source, operand.axes, (step, *operand.steps), corner)


def _corner_of(step: Step, part: Value) -> tuple[int, ...] | None:
    """Where a result of a `split`, or of a `slice` with no strides, starts in the operand."""
    if step.primitive is primitives.slice_p and set(step.params["strides"] or ()) <= {1}:
        return tuple(step.params["start_indices"])
    if step.primitive is not lax.split_p:
        return None
    axis = step.params["axis"]
    start = sum(earlier.aval.shape[axis] for earlier in step.outputs[: step.outputs.index(part)])
    return tuple(start if i == axis else 0 for i in range(part.aval.ndim))


def cut_that_makes(array: Value) -> Step | None:
    """The step that cuts an array out of a larger one, if only views and casts lie between."""
    while (step := array.producer) and step.primitive in _REARRANGEMENTS:
        array = step.inputs[0]
    return step if step and step.primitive in _CUTS else None


def _are_adjacent(first: Operand, second: Operand, *, extent: int) -> bool:
    """Whether the two are neighbouring parts of one array, each of this extent."""
    if first.corner is None or second.corner is None:
        return False
    is_same_array = first.array is second.array and first.axes == second.axes
    return is_same_array and abs(sum(first.corner) - sum(second.corner)) == extent


def _as_one_matmul(
    dots: Sequence[Step], x1: Operand, x2s: Sequence[Operand], axis: str, result_axis: int
) -> list[Step] | None:
    """Steps that multiply by the whole of a packed weight and slice the product.

    Their derivative copies no half of the weight, and pads no half of its gradient. Returns None if
    the weight has more than the two parts.
    """
    weight, product = x2s[0].array, dots[0].outputs[0].aval
    extent = product.shape[result_axis]
    if weight.aval.shape[x2s[0].axes.index(axis)] != 2 * extent:
        return None
    steps = list(x1.steps)
    for step in (*x2s[0].steps, dots[0]):
        if step.primitive in _CUTS:
            cut = step
        else:
            # These steps are only ever evaluated, so their results need no types.
            inputs, weight = [*step.inputs[:-1], weight], Value(None)
            steps.append(dataclasses.replace(step, inputs=inputs, outputs=[weight]))
    starts = [sum(x2.corner or ()) for x2 in x2s]
    if cut.primitive is lax.split_p:
        params: dict[str, object] = {"sizes": (extent, extent), "axis": result_axis}
        halves = [dot.outputs[0] for dot in (dots[::-1] if starts[0] else dots)]
        return [*steps, Step(cut.equation.replace(params=params), [weight], halves)]
    for dot, start in zip(dots, starts, strict=True):
        corner, limits = [0] * product.ndim, list(product.shape)
        corner[result_axis], limits[result_axis] = start, start + extent
        params = {"start_indices": tuple(corner), "limit_indices": tuple(limits), "strides": None}
        steps.append(Step(cut.equation.replace(params=params), [weight], dot.outputs))
    return steps
