"""Which pairs of matmuls form a gated layer, and so can be computed by one kernel."""

from collections.abc import Sequence

from jax.extend.core import primitives

from jax_ascend_ops.fusion import tasks
from jax_ascend_ops.fusion.tracing import rules
from jax_ascend_ops.fusion.tracing.program import Step, Value
from jax_ascend_ops.fusion.tracing.region import EpilogueStep, Region

_REARRANGEMENTS = (primitives.convert_element_type_p, primitives.reshape_p, primitives.transpose_p)


def are_twins(first: Step, second: Step) -> bool:
    """Whether two matmuls differ only in their x2."""
    products = [(dot.outputs[0].aval.shape, dot.outputs[0].aval.dtype) for dot in (first, second)]
    return (
        _are_equal(first.inputs[0], second.inputs[0])
        and rules.operand_axes(first)[0] == rules.operand_axes(second)[0]
        and products[0] == products[1]
        and first.params["precision"] == second.params["precision"]
    )


def _are_equal(a: Value, b: Value) -> bool:
    """Whether two values are one, or the same cast of one, as each Flax layer makes its own."""
    if a is b:
        return True
    first, second = a.producer, b.producer
    return (
        first is not None
        and second is not None
        and first.primitive is second.primitive
        and (first.primitive in _REARRANGEMENTS or rules.is_view(first))
        and first.params == second.params
        and _are_equal(first.inputs[0], second.inputs[0])
    )


def can_share_epilogue(dots: Sequence[Step], epilogue: Sequence[EpilogueStep]) -> bool:
    """Whether the steps still form an epilogue when neither product is read from memory."""
    on_chip, shape = {dot.outputs[0] for dot in dots}, dots[0].outputs[0].aval.shape
    for each in epilogue:
        operands = on_chip.intersection(each.step.inputs)
        if rules.epilogue_unsupported_reason(each.inlined, each.results, operands, shape):
            return False
        on_chip.update(each.step.outputs)
    return sum(len(each.inlined) for each in epilogue) <= rules.MAX_EPILOGUE_STEPS


def products_meet(region: Region) -> bool:
    """Whether one connected epilogue reads both products. A wrapper may take both and mix none."""
    vector, *others = region.graph.tasks[0].graphs
    products = [node for node in vector.nodes if node.kind == "load" and tasks.loads_product(node)]
    return len(others) == 1 and len(products) == 2
