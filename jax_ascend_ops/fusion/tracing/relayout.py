"""Rebuilds matmuls and elementwise steps so that they compute a view of their old results."""

import collections
import dataclasses
import functools
import heapq
import weakref
from collections.abc import Callable, Container, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jax_ascend_ops.fusion.tracing import rules
from jax_ascend_ops.fusion.tracing.editor import Editor
from jax_ascend_ops.fusion.tracing.program import (
    AnyJaxpr,
    Environment,
    Step,
    Value,
    flatten,
    trace,
)
from jax_ascend_ops.fusion.tracing.views import (
    Transpose,
    View,
    before_broadcast,
    is_plain,
    view_of,
)

# Each rewrite asks again, and the answer for a wrapper needs a walk through its body.
_IS_ELEMENTWISE: weakref.WeakKeyDictionary[Step, bool] = weakref.WeakKeyDictionary()


def is_matmul(step: Step | None) -> bool:
    """Whether the step is a `dot_general` that starts a region, and whose layout may change."""
    return (
        step is not None
        and step.primitive is primitives.dot_general_p
        and all(map(is_plain, (*step.inputs, *step.outputs)))
        and rules.matmul_unsupported_reason(step) is None
    )


def is_elementwise(step: Step) -> bool:
    """Whether the step could be part of an epilogue in any layout."""
    if step not in _IS_ELEMENTWISE:
        _IS_ELEMENTWISE[step] = _is_elementwise(step)
    return _IS_ELEMENTWISE[step]


def _is_elementwise(step: Step) -> bool:
    if len(step.outputs) != 1 or step.has_effects:
        return False
    if not all(map(is_plain, (*step.inputs, *step.outputs))):
        return False
    if not step.is_wrapper:
        return rules.elementwise_unsupported_reason(step) is None
    if any(value.aval.ndim not in (0, step.outputs[0].aval.ndim) for value in step.inputs):
        return False
    body = flatten(step.body, step.inputs, inline_wrappers=True)
    arrays = {value for value in step.inputs if value.aval.ndim}
    for each in body.steps:
        if any(value.constant is not None and value.aval.ndim for value in each.inputs):
            return False
        reads_array = not arrays.isdisjoint(each.inputs)
        if rules.elementwise_unsupported_reason(each) and (reads_array or not rules.is_view(each)):
            return False
        arrays.update(each.outputs if reads_array else ())
    return body.outputs[0] in arrays


def elementwise_consumers(editor: Editor, value: Value) -> list[Step]:
    """The elementwise steps that read a value and do not broadcast it."""
    return [
        step
        for step in editor.consumers(value)
        if is_elementwise(step) and step.outputs[0].aval.shape == value.aval.shape
    ]


def elementwise_closure(editor: Editor, value: Value, known: Container[Step] = ()) -> list[Value]:
    """The value, and all that elementwise steps compute from it, short of the `known` steps."""
    found, pending = {value: None}, [value]
    while pending:
        for step in elementwise_consumers(editor, pending.pop()):
            if (result := step.outputs[0]) not in found and step not in known:
                found[result] = None
                pending.append(result)
    return list(found)


def followers(
    editor: Editor, values: Sequence[Value], accepts: Callable[[Value], bool]
) -> list[Step]:
    """The elementwise steps that follow the values, in order, if their other operands will do.

    It looks no further than a step that it refuses, so a residual stream is not walked to its end.
    """
    steps, known = [], set(values)
    seen: set[Step] = set()
    pending: list[tuple[tuple[int, ...], Step]] = []

    def look_after(value: Value) -> None:
        for step in set(elementwise_consumers(editor, value)) - seen:
            seen.add(step)
            heapq.heappush(pending, (editor.position(step), step))

    for value in values:
        look_after(value)
    while pending:
        _, step = heapq.heappop(pending)
        if all(value in known or accepts(value) for value in step.inputs):
            steps.append(step)
            known.update(step.outputs)
            look_after(step.outputs[0])
    return steps


def epilogue_of(editor: Editor, dot: Step) -> list[Value]:
    """The product, and what elementwise steps compute from it without a later matmul."""
    steps = followers(editor, dot.outputs, lambda value: not waits_for(editor, value, dot))
    return [*dot.outputs, *(step.outputs[0] for step in steps)]


def waits_for(editor: Editor, value: Value, dot: Step | None = None) -> bool:
    """Whether a value depends on this matmul or a later one, and so cannot be in its epilogue.

    With no `dot`, any matmul counts. The nearest steps are searched first.
    """
    pending, seen = collections.deque([value]), set()
    earliest = editor.position(dot) if dot else ()
    while pending:
        step = pending.popleft().producer
        if step is None or step in seen or editor.position(step) < earliest:
            continue
        if step.primitive is primitives.dot_general_p:
            return True
        seen.add(step)
        pending += step.inputs
    return False


def swap_of(dot: Step) -> Transpose:
    """How the product changes when the operands trade places."""
    (contracted, _), (batch, _) = dot.params["dimension_numbers"]
    first_column = dot.inputs[0].aval.ndim - len(contracted)
    axes = tuple(range(dot.outputs[0].aval.ndim))
    return Transpose(axes[: len(batch)] + axes[first_column:] + axes[len(batch) : first_column])


def dimensions_after(dot: Step, operand: int, view: Transpose) -> tuple | None:
    """The `dimension_numbers` that give the same product from a transpose of one operand.

    Returns None if there are none, or if a kernel could not read the operand in that order.
    """
    contracted, batch = map(list, dot.params["dimension_numbers"])
    free = [
        axis for axis in view.permutation if axis not in (*contracted[operand], *batch[operand])
    ]
    for axes in (contracted, batch):
        axes[operand] = tuple(map(view.permutation.index, axes[operand]))
    roles = rules.OperandAxes.of(len(view.permutation), contracted[operand], batch[operand])
    return (tuple(contracted), tuple(batch)) if roles and free == sorted(free) else None


def emit_like(editor: Editor, origin: Step, inputs: Sequence[Value], **params: object) -> Value:
    """Inserts a step with one result again, with other operands or parameters."""
    return editor.emit(origin, lambda *arrays: origin.bind(arrays, **params)[0], *inputs)


def emit_operand(
    editor: Editor,
    origin: Step,
    value: Value,
    function: Callable[[jax.Array], jax.Array],
    purpose: str | None = None,
) -> Value:
    """Inserts a view or slice of an elementwise step's operand, taken before any broadcast."""
    if not value.aval.ndim:
        return value
    source, stored_shape = before_broadcast(value)
    shape = jax.eval_shape(function, jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype)).shape

    def operand(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(function(lax.reshape(x, stored_shape)), shape)

    return editor.emit(origin, operand, source, purpose=purpose)


def undone_by(value: Value, view: View) -> Value | None:
    """The array that equals this view of the value, if the value was made from it."""
    step = value.producer
    return step.inputs[0] if step is not None and view_of(step) == view.inverse else None


def is_free_operand(value: Value, view: View) -> bool:
    """Whether the view of an elementwise step's operand needs no copy."""
    if not value.aval.ndim or undone_by(value, view):
        return True
    has_view = isinstance(view, Transpose) or view.is_free(value.aval.shape)
    return has_view and view.is_free(before_broadcast(value)[1])


def relayout(editor: Editor, steps: Iterable[Step], view: View) -> list[Value]:
    """Replaces steps by ones that compute this view of their results, and returns the new results.

    The steps are elementwise or, under a transpose, matmuls that it swaps, and slices. Other steps
    that use their results get the inverse view, merged into them where that is possible.
    """
    steps = editor.in_order(steps)
    new: dict[Value, Value] = {}
    for step in steps:
        if step.primitive is primitives.dot_general_p:
            assert isinstance(view, Transpose)
            new[step.outputs[0]] = _emit_swapped(editor, step, new, view)
        elif bounds := slice_bounds(step):
            assert isinstance(view, Transpose)
            for value, (start, limit) in zip(step.outputs, bounds, strict=True):
                start, limit = view.shape_of(start), view.shape_of(limit)
                function = functools.partial(lax.slice, start_indices=start, limit_indices=limit)
                new[value] = editor.emit(step, function, new[step.inputs[0]])
        else:
            operands = [
                new.get(x) or undone_by(x, view) or emit_operand(editor, step, x, view)
                for x in step.inputs
            ]
            if step.is_wrapper:
                new[step.outputs[0]] = _insert_wrapper(editor, step, operands, view)
            else:
                new[step.outputs[0]] = emit_like(editor, step, operands)
    inside, stale = set(steps), list(steps)
    for old, value in new.items():
        assert old.producer is not None
        if editor.escapes(old, inside):
            restored = editor.emit(old.producer, view.inverse, value)
            outside = [step for step in editor.consumers(old) if step not in inside]
            editor.replace(old, restored)
            for step in outside:
                _absorb(editor, step, restored, value, view)
            stale += [*outside, *filter(None, [restored.producer])]
    editor.remove_unused(stale + [value.producer for value in new.values() if value.producer])
    return list(new.values())


def slice_bounds(step: Step) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The start and limit of each result of a `split`, or of a `slice` with no strides."""
    if not all(map(is_plain, (*step.inputs, *step.outputs))):
        return []
    if step.primitive is primitives.slice_p and set(step.params["strides"] or ()) <= {1}:
        return [(step.params["start_indices"], step.params["limit_indices"])]
    if step.primitive is not lax.split_p:
        return []
    shape, axis, bounds, offset = step.inputs[0].aval.shape, step.params["axis"], [], 0
    for size in map(int, step.params["sizes"]):
        start = tuple(offset if i == axis else 0 for i in range(len(shape)))
        offset += size
        bounds.append((start, (*shape[:axis], offset, *shape[axis + 1 :])))
    return bounds


def _emit_swapped(editor: Editor, dot: Step, new: dict[Value, Value], view: Transpose) -> Value:
    operands, precision = list(dot.inputs), dot.params["precision"]
    contracted, batch = map(list, dot.params["dimension_numbers"])
    for i, value in enumerate(dot.inputs):
        if value in new:  # An earlier layer has changed its layout too.
            dimensions = dimensions_after(dot, i, view)
            assert dimensions is not None
            operands[i], contracted[i], batch[i] = new[value], dimensions[0][i], dimensions[1][i]
    return emit_like(
        editor,
        dot,
        operands[::-1],
        dimension_numbers=(tuple(contracted[::-1]), tuple(batch[::-1])),
        precision=precision and precision[::-1],
    )


def _absorb(editor: Editor, step: Step, restored: Value, viewed: Value, view: View) -> None:
    """Lets a step read `viewed` itself, and not its inverse view `restored`, if it can."""
    own, result = view_of(step), None
    if step not in editor or restored not in step.inputs or restored is viewed:
        return
    if own == view:
        result = viewed
    elif isinstance(view, Transpose) and isinstance(own, Transpose):
        result = editor.emit(step, view.inverse.then(own), viewed)
    elif isinstance(view, Transpose) and is_matmul(step) and step.inputs.count(restored) == 1:
        dimensions = dimensions_after(step, step.inputs.index(restored), view)
        if dimensions is not None:
            # The step is changed in place, because it may be waiting for a rewrite of its own.
            editor.rewire(step, restored, viewed, dimension_numbers=dimensions)
    if result is not None:
        editor.replace(step.outputs[0], result)


@dataclasses.dataclass(eq=False)
class _ViewedWrapper(Step):
    """A wrapper in another layout.

    Its derivative rule was traced for the old shapes, so it is applied between two views. Those
    never run in a kernel, whose graph is built from `body`.
    """

    original: Step
    view: View
    viewed_body: AnyJaxpr

    @property
    def body(self) -> AnyJaxpr:
        return self.viewed_body

    def bind(self, operands: Sequence[jax.Array], **new_params: object) -> Sequence[jax.Array]:
        restored = [self.view.inverse(x) if jnp.ndim(x) else x for x in operands]
        return [self.view(y) for y in self.original.bind(restored, **new_params)]

    def __str__(self) -> str:
        return str(self.original)


def _insert_wrapper(editor: Editor, step: Step, operands: list[Value], view: View) -> Value:
    inlined = flatten(step.body, inline_wrappers=True)

    def body(*arrays: jax.Array) -> list[jax.Array]:
        environment = Environment(zip(inlined.inputs, arrays, strict=True))
        for each in inlined.steps:
            inputs = environment.read(each.inputs)
            # The only views are of scalars, and those are broadcast where they are used.
            if not rules.is_view(each) or each.primitive.name == "pvary":
                shape = jnp.broadcast_shapes(*map(jnp.shape, inputs))
                inputs = [x if jnp.shape(x) == shape else _broadcast(x, shape) for x in inputs]
                inputs = list(each.bind(inputs))
            environment.write(each.outputs, inputs)
        return environment.read(inlined.outputs)

    jaxpr = trace(body, [value.aval for value in operands])
    viewed = _ViewedWrapper(step.equation, operands, [], step, view, jaxpr)
    aval = step.outputs[0].aval
    like = jaxpr.out_avals[0].update(weak_type=aval.weak_type)
    viewed.outputs = [Value(like, viewed)]
    editor.insert(step, viewed)
    return viewed.outputs[0]


def _broadcast(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, range(jnp.ndim(x)))
