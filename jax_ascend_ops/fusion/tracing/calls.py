"""Steps that call other programs, whose bodies get schedules of their own."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.extend.core import primitives

from jax_ascend_ops.fusion.tracing.program import AnyJaxpr, Step, argument_types, trace

Body: TypeAlias = Callable[..., Sequence[jax.Array]]

# The parameters that hold the bodies of each loop. Those of a `cond` are in one tuple.
_LOOP_BODIES = {primitives.scan_p: ("jaxpr",), primitives.while_p: ("cond_jaxpr", "body_jaxpr")}


def unschedulable_reason(step: Step) -> str | None:
    """Why the matmuls inside a step cannot be fused, or None."""
    if step.is_wrapper:
        return None
    is_control_flow = step.primitive in (*_LOOP_BODIES, primitives.cond_p)
    # A value of any other type, such as a mutable box, could not be passed to a new body.
    known_types = jax.core.ShapedArray, jax.ref.AbstractRef
    if is_control_flow and all(isinstance(value.aval, known_types) for value in step.inputs):
        return None
    return f"fuse does not look for matmuls inside {step}; apply fuse to its body"


def bodies_of(step: Step) -> list[AnyJaxpr]:
    if step.is_wrapper:
        return [step.body]
    if step.primitive is primitives.cond_p:
        return list(step.params["branches"])
    return [step.params[name] for name in _LOOP_BODIES[step.primitive]]


def bind_with_bodies(
    step: Step, bodies: Sequence[Body], operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """Applies a step with functions in place of `bodies_of(step)`. A wrapper keeps its rule."""
    jaxprs: list[AnyJaxpr] = []
    for body, original in zip(bodies, bodies_of(step), strict=True):
        # The jit keeps the body's constants inside it, so that the step needs no more operands.
        closed = trace(jax.jit(body), argument_types(original))
        jaxprs.append(closed.jaxpr if step.primitive is primitives.remat_p else closed)
    if step.primitive is primitives.cond_p:
        return step.bind(operands, branches=tuple(jaxprs))
    names = [step.body_parameter] if step.is_wrapper else _LOOP_BODIES[step.primitive]
    return step.bind(operands, **dict(zip(names, jaxprs, strict=True)))
