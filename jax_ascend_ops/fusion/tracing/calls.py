"""Steps that call other programs, whose bodies get schedules of their own."""

from jax_ascend_ops.fusion.tracing.program import AnyJaxpr, Step


def unschedulable_reason(step: Step) -> str | None:
    """Why the matmuls inside a step cannot be fused, or None."""
    if not step.is_wrapper:
        return f"fuse does not look for matmuls inside {step}; apply fuse to its body"
    if step.params.get("policy") is not None:
        return "the checkpoint's policy must see plain matmuls to decide what to save"
    return None


def bodies_of(step: Step) -> list[AnyJaxpr]:
    return [step.body]
