"""Turns a packed projection, whose product is split in two, into a matmul for each half.

The scheduler then joins the two into one region, which reads the halves of the weight in place.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import lax

from jax_ascend_ops.fusion.tracing import halves, relayout, rules, traffic
from jax_ascend_ops.fusion.tracing.editor import Editor
from jax_ascend_ops.fusion.tracing.program import Step, Value
from jax_ascend_ops.fusion.tracing.region import EpilogueStep
from jax_ascend_ops.fusion.tracing.views import Transpose, before_broadcast, view_of

_UNSTACKS = "added by fuse, to copy each half of a weight [2, K, N]; [K, 2, N] is read in place"
_SPLITS_OPERAND = "added by fuse, to split a bias or scale as its packed weight is split"


@dataclasses.dataclass
class PackedProjection:
    """A matmul whose two halves meet again in an elementwise step.

    Attributes:
        steps: The elementwise steps between the matmul and the split, in order.
    """

    dot: Step
    steps: list[Step]
    split: halves.Split

    @property
    def splits_columns(self) -> bool:
        """Whether x2 is the weight, and the views before the split would copy neither half."""
        return self._splits_first_free_axis(1) and self.split.keeps_order()

    @property
    def splits_columns_once_swapped(self) -> bool:
        """Whether x1 is the weight, and the views before the split amount to a swap."""
        swap = relayout.swap_of(self.dot)
        is_viewed = bool(self.split.views)
        return is_viewed and self._splits_first_free_axis(0) and self.split.keeps_order(swap)

    def _splits_first_free_axis(self, operand: int) -> bool:
        (_, (batch, _)), axis = self.dot.params["dimension_numbers"], self.split.axis
        rows = len(_free_axes(self.dot, 0))
        is_first = axis == len(batch) + operand * rows and bool(_free_axes(self.dot, operand))
        return is_first and (relayout.is_matmul(self.dot) or _is_stacked(self.dot, operand))


def _free_axes(dot: Step, operand: int) -> list[int]:
    contracted, batch = (axes[operand] for axes in dot.params["dimension_numbers"])
    return sorted(set(range(dot.inputs[operand].aval.ndim)).difference(contracted, batch))


def has_stacked_weight(step: Step) -> bool:
    """Whether a step multiplies by a weight [2, K, N], which no kernel reads as a whole."""
    return step.primitive is lax.dot_general_p and (_is_stacked(step, 0) or _is_stacked(step, 1))


def _is_stacked(dot: Step, operand: int) -> bool:
    free, contracted = _free_axes(dot, operand), dot.params["dimension_numbers"][0][operand]
    if len(free) < 2 or not contracted or not free[0] < max(contracted) < free[1]:
        return False
    dimensions = relayout.dimensions_after(dot, operand, _with_free_axes_last(dot, operand))
    equation = dot.equation.replace(params={**dot.params, "dimension_numbers": dimensions})
    return (
        dimensions is not None
        and relayout.is_matmul(dataclasses.replace(dot, equation=equation))
        and dot.inputs[operand].aval.shape[free[0]] == 2
    )


def _with_free_axes_last(dot: Step, operand: int) -> Transpose:
    free = _free_axes(dot, operand)
    others = [axis for axis in range(dot.inputs[operand].aval.ndim) if axis not in free]
    return Transpose((*others, *free))


def find(editor: Editor, dot: Step, epilogue: Sequence[Value]) -> PackedProjection | None:
    """The packed projection that starts with this matmul, if nothing else uses its product.

    Args:
        epilogue: The product, and then what elementwise steps compute from it.
    """
    inside = {value.producer for value in epilogue[1:] if value.producer}
    steps, escaping = editor.in_order(inside), [x for x in epilogue if editor.escapes(x, inside)]
    # A custom derivative may mix the two halves, so it cannot be applied to each.
    if len(escaping) != 1 or any(step.is_wrapper for step in steps):
        return None
    operands = {x for step in steps for x in step.inputs}.difference(epilogue)
    if any(x.aval.ndim > 1 and before_broadcast(x)[1] == escaping[0].aval.shape for x in operands):
        return None  # Its halves would be copies, as large as those of the product.
    if (split := halves.split_of(editor, escaping[0])) is None:
        return None
    found = PackedProjection(dot, steps, split)
    return found if _halves_meet(editor, found) else None


def _halves_meet(editor: Editor, packed: PackedProjection) -> bool:
    """Whether one epilogue can combine the halves. If not, the weight's halves would be copied."""
    first, second = map(set, packed.split.halves)
    products, back = [*first, *second], packed.split.reshape.inverse
    if packed.splits_columns_once_swapped:
        swapped = relayout.swap_of(packed.dot).shape_of(back.after)
        back = dataclasses.replace(back, after=swapped)

    def can_join(operand: Value) -> bool:
        is_late = relayout.waits_for(editor, operand, packed.dot)
        return not is_late and relayout.is_free_operand(operand, back)

    # The scheduler makes the same two decisions, once the weight has been split for good.
    uses = traffic.Uses(editor.consumers, editor.is_result, relayout.is_matmul)
    after = relayout.followers(editor, products, can_join)
    wasteful = uses.wasteful_steps(products, after)
    size = 2 * len(packed.steps) + sum(len(EpilogueStep.of(step).inlined) for step in after)
    after = [step for step in after if step not in wasteful]
    for step in after:
        for derived in (first, second):
            derived.update(() if derived.isdisjoint(step.inputs) else step.outputs)
    stored = [value for value in first | second if editor.escapes(value, after)]
    stores_less = traffic.bytes_per_element(stored) <= traffic.bytes_per_element(packed.dot.outputs)
    is_worthwhile = stores_less or uses.need_buffers(first & second, after)
    return bool(first & second) and size <= rules.MAX_EPILOGUE_STEPS and is_worthwhile


def unpack(editor: Editor, packed: PackedProjection) -> list[Step]:
    """Replaces a projection that `splits_columns`, and returns the two matmuls."""
    dot, split = packed.dot, packed.split
    dots: list[Step] = []
    for index, half in enumerate(split.halves):
        result = _emit_half_product(editor, dot, index)
        dots += filter(None, [result.producer])
        new, take_half = {dot.outputs[0]: result}, functools.partial(_half, index, split.axis)
        for step in packed.steps:
            operands = [
                new.get(x) or relayout.emit_operand(editor, step, x, take_half, _SPLITS_OPERAND)
                for x in step.inputs
            ]
            result = new[step.outputs[0]] = relayout.emit_like(editor, step, operands)
        result = editor.emit(split.first_step, split.reshape, result)
        for value in half:
            editor.replace(value, result)
    editor.remove_unused([x.producer for half in split.halves for x in half if x.producer])
    return dots


def _emit_half_product(editor: Editor, dot: Step, index: int) -> Value:
    (x1, weight), dimensions = dot.inputs, dot.params["dimension_numbers"]
    axis, view = _free_axes(dot, 1)[0], view_of(weight.producer)
    if _is_stacked(dot, 1):
        # A half [1, K, N] is [K, 1, N] as well, which a kernel can read.
        order = _with_free_axes_last(dot, 1)
        x2 = editor.emit(dot, lambda x: order(_half(index, axis, x)), weight, purpose=_UNSTACKS)
        dimensions = relayout.dimensions_after(dot, 1, order)
        return relayout.emit_like(editor, dot, [x1, x2], dimension_numbers=dimensions)
    if isinstance(view, Transpose) and (folded := relayout.dimensions_after(dot, 1, view.inverse)):
        assert weight.producer is not None
        weight, dimensions, axis = weight.producer.inputs[0], folded, view.permutation[axis]
    x2 = editor.emit(dot, functools.partial(_half, index, axis), weight)
    return relayout.emit_like(editor, dot, [x1, x2], dimension_numbers=dimensions)


def _half(index: int, axis: int, x: jax.Array) -> jax.Array:
    """One half along an axis, or the whole of an array that is broadcast along it."""
    size = x.shape[axis] // 2
    return lax.slice_in_dim(x, index * size, (index + 1) * size, axis=axis) if size else x
