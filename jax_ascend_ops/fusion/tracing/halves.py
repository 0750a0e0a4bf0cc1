"""Recognises an array that is split into two halves, whichever way the user wrote that."""

import dataclasses
import math

from jax import lax

from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.fusion.tracing import relayout
from jax_ascend_ops.fusion.tracing.editor import Editor
from jax_ascend_ops.fusion.tracing.program import Step, Value
from jax_ascend_ops.fusion.tracing.views import Reshape, Transpose, View, is_plain, view_of

_Bounds = tuple[Shape, Shape]


@dataclasses.dataclass
class Split:
    """Views of an array, then slices or their like, and then perhaps a reshape of each half.

    Attributes:
        axis: The axis of the array that is split.
        half_shape: The array's shape, with that axis halved.
        views: What each view before the split does to one half.
        first_step: The earliest of all these steps.
        halves: The values that hold the first half, and those that hold the second.
    """

    axis: int
    half_shape: Shape
    views: list[View]
    first_step: Step
    halves: tuple[list[Value], list[Value]]

    @property
    def reshape(self) -> Reshape:
        """From half of the array to the shape of `halves`, if the split `keeps_order`."""
        return Reshape(self.half_shape, self.halves[0][0].aval.shape)

    @property
    def is_direct(self) -> bool:
        """Whether `halves` are slices of the array itself."""
        steps = (value.producer for half in self.halves for value in half)
        return not self.views and all(step and relayout.slice_bounds(step) for step in steps)

    def keeps_order(self, transpose: Transpose | None = None) -> bool:
        """Whether `halves` have the order in memory of half the array, or of its transpose."""
        shape, views = self.half_shape, list(self.views)
        if transpose is not None:
            shape, undo = transpose.shape_of(shape), transpose.inverse
            if views and isinstance(views[0], Transpose):
                undo = undo.then(views[0])
                del views[0]
            views.insert(0, undo)
        for view in views:
            if not view.is_free(shape):
                return False
            shape = view.shape_of(shape)
        return True


def split_of(editor: Editor, array: Value) -> Split | None:
    """How an array is split in two, if it has no other use."""
    views, value = [], array
    while len(steps := _only_uses(editor, value)) == 1 and (view := _plain_view_of(steps[0])):
        views.append(view)
        (value,) = steps[0].outputs
    pieces: dict[_Bounds, list[Value]] = {}
    for step in steps:
        if not (bounds := _bounds_of_results(step)):
            return None
        for piece, (start, limit) in zip(step.outputs, bounds, strict=True):
            pieces.setdefault((tuple(start), tuple(limit)), []).append(piece)
    shape = value.aval.shape
    for axis, extent in enumerate(shape):
        bounds = [_part(shape, axis, start, extent // 2) for start in (0, extent // 2)]
        if extent % 2 == 0 and pieces.keys() == set(bounds):
            first, second = (pieces[each] for each in bounds)
            if shape[axis] == 2:
                first, second = (_after_reshapes(editor, half) for half in (first, second))
            if len({x.aval.shape for x in (*first, *second)}) > 1:
                return None
            first_step = editor.in_order(editor.consumers(array))[0]
            return _before_views(Split(axis, bounds[0][1], [], first_step, (first, second)), views)
    return None


def _before_views(split: Split, views: list[View]) -> Split | None:
    """The same split, in terms of the array that these views were taken of."""
    for view in reversed(views):
        if isinstance(view, Transpose):
            axis, shape = view.permutation[split.axis], view.inverse.shape_of(split.half_shape)
        else:
            # The halves are the same elements only along an axis that spans the same strides.
            span = math.prod(view.after[split.axis :])
            axes = [i for i in range(len(view.before)) if math.prod(view.before[i:]) == span]
            if not axes or view.before[axis := axes[-1]] % 2:
                return None
            _, shape = _part(view.before, axis, 0, view.before[axis] // 2)
            view = Reshape(shape, split.half_shape)
        split = dataclasses.replace(split, axis=axis, half_shape=shape, views=[view, *split.views])
    return split


def _only_uses(editor: Editor, value: Value) -> list[Step]:
    """The steps that use a value, or none if the program returns it."""
    return [] if editor.is_result(value) else editor.consumers(value)


def _plain_view_of(step: Step) -> View | None:
    return view_of(step) if all(map(is_plain, step.outputs)) else None


def _after_reshapes(editor: Editor, values: list[Value]) -> list[Value]:
    """Indexing is a slice and then a `squeeze`, so it is the result of that which holds a half."""
    found = []
    for value in values:
        steps = _only_uses(editor, value)
        is_reshaped = steps and all(isinstance(_plain_view_of(step), Reshape) for step in steps)
        found += [step.outputs[0] for step in steps] if is_reshaped else [value]
    return found


def _bounds_of_results(step: Step) -> list[_Bounds]:
    if step.primitive is not lax.unstack_p or not is_plain(step.inputs[0]):
        return relayout.slice_bounds(step)
    shape, axis = step.inputs[0].aval.shape, step.params["axis"]
    return [_part(shape, axis, index, 1) for index in range(shape[axis])]


def _part(shape: Shape, axis: int, start: int, size: int) -> _Bounds:
    """The start and limit of a range of one axis."""
    starts = tuple(start if i == axis else 0 for i in range(len(shape)))
    return starts, (*shape[:axis], start + size, *shape[axis + 1 :])
