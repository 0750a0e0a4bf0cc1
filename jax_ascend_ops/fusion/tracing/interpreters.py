"""Keeps an interpreted kernel out of the calls in which JAX could not transform it.

Pallas's interpreters use ordered callbacks. JAX can neither batch those in a `cond` or a `while`,
nor differentiate them in a `checkpoint`.
"""

from jax.extend.core import primitives

from jax_ascend_ops.fusion.tracing.schedule import Schedule


def unschedule_calls(schedule: Schedule, *, in_scan: bool = False) -> None:
    """Leaves such calls to XLA. A plain checkpoint outside any loop keeps its regions."""
    for step, bodies in list(schedule.nested.items()):
        is_checkpoint = step.primitive is primitives.remat_p
        if step.primitive in (primitives.cond_p, primitives.while_p) or (
            is_checkpoint and (in_scan or step.params["policy"] is not None)
        ):
            del schedule.nested[step]
            schedule.has_unreachable_matmul = True
            schedule.reasons[step] = (
                "an interpreter's callbacks would keep JAX from batching or differentiating it; "
                "apply fuse to its body to interpret that"
            )
            continue
        for body in bodies:
            unschedule_calls(body, in_scan=in_scan or step.primitive is primitives.scan_p)
            schedule.has_unreachable_matmul |= body.has_unreachable_matmul
