"""Turns a packed projection, whose product is split in two, into a matmul for each half.

The scheduler then joins the two into one region, which reads the halves of the weight in place.
"""

import dataclasses
import functools

import jax
from jax import lax

from jax_ascend_ops.fusion.tracing import relayout, rules
from jax_ascend_ops.fusion.tracing.editor import Editor
from jax_ascend_ops.fusion.tracing.program import Step, Value
from jax_ascend_ops.fusion.tracing.region import EpilogueStep
from jax_ascend_ops.fusion.tracing.views import Reshape, Transpose, before_broadcast, view_of


@dataclasses.dataclass
class PackedProjection:
    """A matmul whose two halves meet again in an elementwise step.

    Attributes:
        steps: The elementwise steps between the matmul and the split, in order.
        splits: The `split`, or the `slice`s.
        halves: The values that hold the first half, and those that hold the second.
        axis: The product's axis that is split.
        reshape: A reshape of the rows just before the split, or None.
    """

    dot: Step
    steps: list[Step]
    splits: list[Step]
    halves: tuple[list[Value], list[Value]]
    axis: int
    reshape: Reshape | None

    @property
    def splits_columns(self) -> bool:
        """Whether the split axis is the only one that the product takes from x2."""
        (_, contracted), (_, batch) = self.dot.params["dimension_numbers"]
        columns = self.dot.inputs[1].aval.ndim - len(contracted) - len(batch)
        return columns == 1 and self.axis == self.dot.outputs[0].aval.ndim - 1


def find(editor: Editor, dot: Step) -> PackedProjection | None:
    """The packed projection that starts with this matmul, if nothing else uses its product."""
    values = relayout.elementwise_closure(editor, dot.outputs[0])
    inside = {value.producer for value in values[1:] if value.producer}
    steps, escaping = editor.in_order(inside), [x for x in values if editor.escapes(x, inside)]
    # A custom derivative may mix the two halves, so it cannot be applied to each.
    if len(escaping) != 1 or editor.is_result(escaping[0]) or any(x.is_wrapper for x in steps):
        return None
    operands = {x for step in steps for x in step.inputs}.difference(values)
    splits, shape = editor.consumers(escaping[0]), escaping[0].aval.shape
    if any(x.aval.ndim > 1 and before_broadcast(x)[1] == shape for x in operands):
        return None  # Its halves would be copies, as large as those of the product.
    view, reshape = view_of(splits[0]), None
    if len(splits) == 1 and isinstance(view, Reshape) and view.after[-1] == shape[-1]:
        if editor.is_result(splits[0].outputs[0]):
            return None
        reshape, shape, splits = view, view.after, editor.consumers(splits[0].outputs[0])
    pieces: dict[object, list[Value]] = {}
    for step in splits:
        if not (bounds := relayout.slice_bounds(step)):
            return None
        for value, (start, limit) in zip(step.outputs, bounds, strict=True):
            pieces.setdefault((tuple(start), tuple(limit)), []).append(value)
    for axis, extent in enumerate(shape):
        origin = (0,) * len(shape)
        first = origin, (*shape[:axis], extent // 2, *shape[axis + 1 :])
        second = (*origin[:axis], extent // 2, *origin[axis + 1 :]), shape
        if extent % 2 == 0 and pieces.keys() == {first, second}:
            halves = pieces[first], pieces[second]
            if reshape and axis != len(shape) - 1:
                return None
            product_axis = len(reshape.before) - 1 if reshape else axis
            found = PackedProjection(dot, steps, splits, halves, product_axis, reshape)
            return found if _halves_meet(editor, found) else None
    return None


def _halves_meet(editor: Editor, packed: PackedProjection) -> bool:
    """Whether one epilogue can combine the halves. If not, the weight's halves would be copied."""
    first, second = map(set, packed.halves)
    back = _reshape_of_half(packed).inverse

    def can_join(operand: Value) -> bool:
        is_late = relayout.waits_for(editor, operand, packed.dot)
        return not is_late and relayout.is_free_operand(operand, back)

    after = relayout.followers(editor, [*first, *second], can_join)
    for step in after:
        for derived in (first, second):
            derived.update(() if derived.isdisjoint(step.inputs) else step.outputs)
    size = 2 * len(packed.steps) + sum(len(EpilogueStep.of(step).inlined) for step in after)
    # The scheduler leaves an epilogue to XLA if it would store more than a product, to no purpose.
    stored = [value for value in first | second if editor.escapes(value, after)]
    stored_bytes = sum(value.aval.dtype.itemsize for value in stored)
    is_worthwhile = stored_bytes <= packed.dot.outputs[0].aval.dtype.itemsize or any(
        editor.is_result(value) or any(map(relayout.is_matmul, editor.consumers(value)))
        for value in first & second
    )
    return bool(first & second) and size <= rules.MAX_EPILOGUE_STEPS and is_worthwhile


def _reshape_of_half(packed: PackedProjection) -> Reshape:
    """From the shape of half the product to that of `halves`. They differ only after a reshape."""
    after = packed.halves[0][0].aval.shape
    return Reshape((*packed.reshape.before[:-1], after[-1]) if packed.reshape else after, after)


def unpack(editor: Editor, packed: PackedProjection) -> list[Step]:
    """Replaces a projection that `splits_columns`, and returns the two matmuls."""
    dot = packed.dot
    (x1, weight), dimensions = dot.inputs, dot.params["dimension_numbers"]
    view = view_of(weight.producer)
    if isinstance(view, Transpose) and (folded := relayout.dimensions_after(dot, 1, view.inverse)):
        assert weight.producer is not None
        weight, dimensions = weight.producer.inputs[0], folded
    (column_axis,) = set(range(weight.aval.ndim)).difference(dimensions[0][1], dimensions[1][1])
    dots: list[Step] = []
    for index, half in enumerate(packed.halves):
        x2 = editor.emit(dot, functools.partial(_half, index, column_axis), weight)
        result = relayout.emit_like(editor, dot, [x1, x2], dimension_numbers=dimensions)
        dots += filter(None, [result.producer])
        new, take_half = {dot.outputs[0]: result}, functools.partial(_half, index, packed.axis)
        for step in packed.steps:
            operands = [
                new.get(x) or relayout.emit_operand(editor, step, x, take_half) for x in step.inputs
            ]
            result = new[step.outputs[0]] = relayout.emit_like(editor, step, operands)
        if packed.reshape:
            origin = packed.splits[0].inputs[0].producer
            assert origin is not None
            result = editor.emit(origin, _reshape_of_half(packed), result)
        for value in half:
            editor.replace(value, result)
    editor.remove_unused(packed.splits)
    return dots


def _half(index: int, axis: int, x: jax.Array) -> jax.Array:
    """One half along an axis, or the whole of an array that is broadcast along it."""
    size = x.shape[axis] // 2
    return lax.slice_in_dim(x, index * size, (index + 1) * size, axis=axis) if size else x
