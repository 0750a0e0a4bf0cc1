"""Rewrites a program so that views no longer stand between a matmul and its epilogue.

`vmap` turns `w @ v + b` into a product of shape [N, B], a transpose, and the sum. Swapping the
matmul's operands removes such a transpose. Any other view is moved past the elementwise steps that
follow it. No rewrite adds a copy, and none is made unless it lets more run in a kernel.
"""

from collections.abc import Iterable, Sequence

from jax.extend.core import primitives

from jax_ascend_ops.fusion.tracing import packed, relayout, rules
from jax_ascend_ops.fusion.tracing.editor import Editor
from jax_ascend_ops.fusion.tracing.program import Program, Step, Value
from jax_ascend_ops.fusion.tracing.views import (
    Transpose,
    View,
    before_broadcast,
    is_plain,
    view_of,
)

_REWRITES_PER_STEP = 4


def bring_epilogues_to_matmuls(program: Program) -> Program:
    """An equivalent program, with the same derivatives. The steps of `program` are reused."""
    editor = Editor(program)
    unswappable: set[Step] = set()
    pending = [
        step
        for step in reversed(program.steps)
        if relayout.is_matmul(step) or packed.has_stacked_weight(step)
    ]
    # Every rewrite leaves an equivalent program, so a limit on their number costs at most speed.
    for _ in range(_REWRITES_PER_STEP * len(program.steps)):
        if not pending:
            break
        if (dot := pending.pop()) in editor:
            pending += editor.in_order(_rewrite(editor, dot, unswappable))[::-1]
    return editor.finish()


def _rewrite(editor: Editor, dot: Step, unswappable: set[Step]) -> list[Step]:
    """Makes one rewrite if there is any, and returns the matmuls that may now allow another."""
    epilogue = relayout.epilogue_of(editor, dot)
    views = _views_of(editor, epilogue)
    if any(_merge_transposes(editor, step) for step in views):
        return [dot]
    projection = packed.find(editor, dot, epilogue)
    if projection and projection.splits_columns:
        return packed.unpack(editor, projection)
    if projection and projection.splits_columns_once_swapped:
        product, *_ = relayout.relayout(editor, [dot, *projection.steps], relayout.swap_of(dot))
        return list(filter(None, [product.producer]))
    if projection and not projection.split.is_direct:
        projection = None  # A swap cannot be carried across other views to the halves.
    may_swap = relayout.is_matmul(dot) and dot not in unswappable
    if may_swap and (swapped := _swap_operands(editor, dot, epilogue, projection, unswappable)):
        return swapped
    return [dot] if any(_delay_view(editor, dot, epilogue, x) for x in reversed(views)) else []


def _views_of(editor: Editor, values: Sequence[Value]) -> list[Step]:
    """The steps that take views of the values, or of such views, in order."""
    found, pending = [], list(values)
    while pending:
        for step in editor.consumers(pending.pop()):
            if all(map(is_plain, step.outputs)) and view_of(step):
                found.append(step)
                pending += step.outputs
    return editor.in_order(found)


def _merge_transposes(editor: Editor, step: Step) -> bool:
    """Merges a transpose with the one before it, as nested `vmap`s leave them."""
    previous = step.inputs[0].producer
    first, second = view_of(previous), view_of(step)
    if previous is None or not (isinstance(first, Transpose) and isinstance(second, Transpose)):
        return False
    editor.replace(step.outputs[0], editor.emit(step, first.then(second), previous.inputs[0]))
    editor.remove_unused([step])
    return True


def _swap_operands(
    editor: Editor,
    dot: Step,
    epilogue: list[Value],
    projection: packed.PackedProjection | None,
    unswappable: set[Step],
) -> list[Step]:
    """Transposes a product and its epilogue if that helps, and returns the new matmuls.

    It helps if it removes a transpose next to an elementwise step, or if it makes the input that
    the two halves of a gated layer share their x1.

    Args:
        unswappable: Receives the matmuls of a long residual stream that a swap would copy, so that
            the stream is not walked again for each of them.
    """
    swap, shape = relayout.swap_of(dot), dot.outputs[0].aval.shape
    if swap.is_free(shape) and swap.shape_of(shape) == shape:
        return []  # The product is 1 x 1, so a swap would leave everything as it is.
    # Finding the joined matmuls walks a whole residual stream, so it needs a cause close by.
    is_transposed = any(view_of(use) == swap for x in epilogue for use in editor.consumers(x))
    x1, x2 = dot.inputs
    may_be_gated = editor.is_shared(x2, relayout.is_matmul) and not relayout.waits_for(editor, x1)
    if not (is_transposed or may_be_gated or projection):
        return []
    values = relayout.elementwise_closure(editor, dot.outputs[0])
    if projection:
        for value in (*projection.split.halves[0], *projection.split.halves[1]):
            values += relayout.elementwise_closure(editor, value)
    steps = _with_other_matmuls(editor, values)
    dots = [step for step in steps if step.primitive is primitives.dot_general_p]
    if any(relayout.swap_of(other) != swap for other in dots) or _swap_copies(editor, steps, swap):
        if len(steps) > rules.MAX_EPILOGUE_STEPS:
            # The last one tries again, since the rewrites before it may remove the copy.
            unswappable.update(editor.in_order(dots)[:-1])
        return []
    uses = [use for step in steps for value in step.outputs for use in editor.consumers(value)]

    is_gated = any(
        other.inputs[1] is x2 and other.inputs[0] is not x1 for other in dots
    ) and not any(other is not dot and other.inputs[0] is x1 for other in dots)
    # The weight is x1 if its one free axis is split, and that axis is last after the swap.
    (contracted, _), (batch, _) = dot.params["dimension_numbers"]
    has_one_row_axis = x1.aval.ndim == len(batch) + len(contracted) + 1
    is_packed = projection is not None and has_one_row_axis and projection.split.axis == len(batch)
    removes_transpose = any(
        view_of(step) == swap and _is_in_the_way(editor, step, has_epilogue=len(steps) > len(dots))
        for step in uses
    )
    if not (is_gated or is_packed or removes_transpose):
        return []
    producers = [value.producer for value in relayout.relayout(editor, steps, swap)]
    return [step for step in producers if step and step in editor and relayout.is_matmul(step)]


def _swap_copies(editor: Editor, steps: set[Step], swap: Transpose) -> bool:
    """Whether transposing these steps would copy an array that they read or write."""
    results = {value for step in steps for value in step.outputs}

    def can_read_swapped(step: Step, value: Value) -> bool:
        if not relayout.is_matmul(step):
            is_transpose = isinstance(view_of(step), Transpose)
            return step in steps or is_transpose or swap.is_free(value.aval.shape)
        dimensions = relayout.dimensions_after(step, step.inputs.index(value), swap)
        return step.inputs.count(value) == 1 and dimensions is not None

    operands = {x for step in steps if not relayout.is_matmul(step) for x in step.inputs} - results
    return not (
        all(swap.is_free(value.aval.shape) for value in results if editor.is_result(value))
        and all(can_read_swapped(step, x) for x in results for step in editor.consumers(x))
        and all(relayout.is_free_operand(value, swap) for value in operands)
    )


def _with_other_matmuls(editor: Editor, values: Iterable[Value]) -> set[Step]:
    """The producers of the values, with any other matmul and epilogue that they are joined to."""
    steps = {value.producer for value in values if value.producer}
    pending, seen = list(steps), set(steps)
    while pending:
        step = pending.pop()
        if step.primitive is primitives.dot_general_p:
            joined = relayout.elementwise_closure(editor, step.outputs[0], known=steps)
            new = {value.producer for value in joined if value.producer}
            pending += new - seen
            steps |= new
            seen |= new
            continue
        for value in step.inputs:
            source = value.producer
            if source is None or source in seen or value.aval.shape != step.outputs[0].aval.shape:
                continue
            if relayout.is_matmul(source) or relayout.is_elementwise(source):
                seen.add(source)
                pending.append(source)
    # A step that was first seen on the way up to a matmul is added by that matmul's closure.
    return steps


def _is_in_the_way(editor: Editor, transpose: Step, *, has_epilogue: bool) -> bool:
    """Whether a transpose cuts an epilogue short, or copies its result. A matmul needs no copy."""
    (value,) = transpose.outputs
    matmuls = set(filter(relayout.is_matmul, editor.consumers(value)))
    return bool(
        relayout.elementwise_consumers(editor, value)
        or (has_epilogue and editor.escapes(value, matmuls))
        or any(map(relayout.slice_bounds, editor.consumers(value)))
    )


def _delay_view(editor: Editor, dot: Step, epilogue: list[Value], step: Step) -> bool:
    """Moves a view past the elementwise steps that could then join the matmul's epilogue."""
    view = view_of(step)
    assert view is not None
    back, (start,) = view.inverse, step.outputs

    def can_move(value: Value) -> bool:
        if relayout.undone_by(value, back) in epilogue:
            return True
        return (
            relayout.is_free_operand(value, back)
            and not relayout.waits_for(editor, value, dot)
            and (step.inputs[0] not in epilogue or _suits_kernel(dot, value, back))
        )

    moved = relayout.followers(editor, [start], can_move)
    values = [start, *(each.outputs[0] for each in moved)]
    copies = sum(editor.escapes(value, moved) for value in values)
    if not moved or (copies > 1 and not view.is_free(step.inputs[0].aval.shape)):
        return False
    relayout.relayout(editor, moved, back)
    return True


def _suits_kernel(dot: Step, operand: Value, view: View) -> bool:
    """Whether this view of an operand varies along all of the product's column axes or none."""
    if not operand.aval.ndim:
        return True
    first_column = dot.inputs[0].aval.ndim - len(dot.params["dimension_numbers"][0][0])
    columns = view.shape_of(before_broadcast(operand)[1])[first_column:]
    return set(columns) <= {1} or columns == dot.outputs[0].aval.shape[first_column:]
