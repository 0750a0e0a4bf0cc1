"""Finds the regions of a program: each a matmul, with the elementwise steps that consume it."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.fusion import rules
from jax_ascend_ops.fusion.execution import MATMUL
from jax_ascend_ops.fusion.partitioner import Template
from jax_ascend_ops.fusion.program import Program, Step, Value, flatten, live
from jax_ascend_ops.fusion.region import Member, Region


@dataclasses.dataclass
class Schedule:
    """A program in the order in which it runs.

    Attributes:
        items: Regions, and the steps that are left to XLA.
        inner: The schedule of each call that keeps its own derivative and holds a matmul.
        reasons: Why a step was left, where there is more to say than `walk`'s default.
        hides_matmuls: Whether a step that is left, such as a loop, holds a matmul.
    """

    program: Program
    items: list[Step | Region]
    inner: dict[Step, "Schedule"]
    reasons: dict[Step, str]
    hides_matmuls: bool = False

    def walk(self) -> Iterator[Region | tuple[Step, str]]:
        """Each region, and each other step with its reason, those of inner schedules included."""
        for item in self.items:
            if isinstance(item, Region):
                yield item
            elif item in self.inner:
                yield from self.inner[item].walk()
            else:
                yield item, self.reasons.get(item, "it reads no fused matmul's result")


@dataclasses.dataclass(eq=False)
class _Growing:
    number: int
    dot: Step
    members: list[Member] = dataclasses.field(default_factory=list)
    size: int = 0


def schedule(jaxpr: Any, template: Template | None) -> Schedule:
    """Plans `jaxpr` in one pass over its steps.

    Regions run in the order of their matmuls, and any other step right after the last region that
    it depends on. So a step may join only that region, and only if it reads it directly.
    """
    program = flatten(jaxpr)
    plan = Schedule(program, [], {}, {})
    growing: list[_Growing] = []
    home: dict[Value, _Growing] = {}
    stage: dict[Value | Step, int] = collections.defaultdict(int)  # regions that must run first
    effects_stage = 0
    sealed: set[Value] = set()  # results of the inner schedules

    for step in program.steps:
        stage[step] = max((stage[value] for value in step.inputs), default=0)
        region, reason = None, None
        if step.name == "dot_general":
            if (reason := rules.matmul_obstacle(step)) is None:
                growing.append(region := _Growing(len(growing) + 1, step))
        elif _holds(step, lambda equation: equation.primitive.name == "dot_general"):
            if step.body is None:
                reason = f"a matmul inside {step.name} is not planned; call fuse inside it"
            elif step.equation.params.get("policy") is not None:
                reason = "its policy must see the matmuls, to decide what is saved"
            else:
                plan.inner[step] = schedule(step.body, template)
                sealed.update(step.outputs)
            plan.hides_matmuls |= reason is not None or plan.inner[step].hides_matmuls
        elif _holds(step, _is_planned_matmul):
            reason = "it holds a call of fuse or matmul, which has its own plan"
        elif homes := [home[value] for value in step.inputs if value in home]:
            latest = max(homes, key=lambda each: each.number)
            if (reason := _join(latest, step, home, stage, template)) is None:
                region = latest
        elif not sealed.isdisjoint(step.inputs):
            reason = "fusion stops at the end of a checkpoint or custom derivative around a matmul"
        elif stage[step]:
            reason = "it follows a step that is not fused"

        if region is not None:
            stage[step] = region.number
            home.update(dict.fromkeys(step.outputs, region))
        elif step.equation.effects:
            effects_stage = stage[step] = max(stage[step], effects_stage)
        if reason is not None:
            plan.reasons[step] = reason
        for value in step.outputs:
            stage[value] = stage[step]

    readers = collections.defaultdict(list)
    for step in program.steps:
        for value in step.inputs:
            readers[value].append(step)
    fused = {each.dot for each in growing} | {m.step for each in growing for m in each.members}
    stages: list[list[Step | Region]] = [[]]
    results = set(program.outputs)
    for each in growing:
        for step in _shed(each, readers, results, fused):
            plan.reasons[step] = "XLA fuses it into its readers, which saves storing it"
        values = [value for step in _steps(each) for value in step.outputs]
        inside = set(_steps(each)) - {each.dot}
        stored = [v for v in values if v in results or not inside.issuperset(readers[v])]
        stages.append([Region(each.dot, each.members, stored, fused, template)])
    for step in program.steps:
        if step not in fused:
            stages[stage[step]].append(step)
    plan.items = live([item for items in stages for item in items], program.outputs)
    return plan


def _steps(region: _Growing) -> list[Step]:
    return [region.dot, *(member.step for member in region.members)]


def _join(
    region: _Growing,
    step: Step,
    home: dict[Value, _Growing],
    stage: dict[Value | Step, int],
    template: Template | None,
) -> str | None:
    """Adds `step` to `region`, or says why not."""
    tiles = {value for value in step.inputs if home.get(value) is region}
    member = Member.of(step)
    shape = region.dot.outputs[0].aval.shape
    if obstacle := rules.epilogue_obstacle(member.body, member.results, tiles, shape):
        return obstacle if step.body is None else f"inside it, {obstacle}"
    if any(stage[value] >= region.number for value in step.inputs if value not in tiles):
        return "another of its operands is not ready until after that matmul"
    if template is Template.Fixpip:
        return "the Fixpip template has no epilogue"
    if region.size + len(member.body) > rules.MAX_EPILOGUE_STEPS:
        return f"an epilogue has at most {rules.MAX_EPILOGUE_STEPS} steps"
    region.members.append(member)
    region.size += len(member.body)
    return None


def _shed(
    region: _Growing, readers: dict[Value, list[Step]], results: set[Value], fused: set[Step]
) -> Iterator[Step]:
    """Gives back the steps whose fusion would add traffic, as XLA fuses them into their readers.

    Those are last steps that only widen, or that need only what is stored in any case, as y * y in
    a norm does; or all, if they store more than the product and nothing needs that in memory.
    """

    def must_be_stored(value: Value) -> bool:
        return value in results or any(
            step in fused or (step.name == "reshape" and must_be_stored(step.outputs[0]))
            for step in readers[value]
            if step not in own
        )

    def is_stored(value: Value) -> bool:
        return value in results or not own.issuperset(readers[value])

    def give_back(member: Member) -> Step:
        region.members.remove(member)
        own.remove(member.step)
        fused.remove(member.step)
        return member.step

    own = set(_steps(region))
    values = {value for step in own for value in step.outputs}
    for member in region.members[::-1]:
        step, tiles = member.step, values.intersection(member.step.inputs)
        is_last = all(own.isdisjoint(readers[value]) for value in step.outputs)
        widens = step.name == "convert_element_type" and _width(step.outputs) > _width(tiles)
        is_wasteful = widens or all(map(is_stored, tiles))
        if is_last and is_wasteful and not any(map(must_be_stored, step.outputs)):
            yield give_back(member)
    stored = [value for step in own for value in step.outputs if is_stored(value)]
    if _width(stored) > _width(region.dot.outputs) and not any(map(must_be_stored, stored)):
        yield from map(give_back, region.members[::-1])


def _width(values: Iterable[Value]) -> int:
    return sum(value.aval.dtype.itemsize for value in values)


def _holds(step: Step, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether any equation inside the step is wanted."""
    bodies = jaxprs_in_params(step.equation.params)
    return any(is_wanted(equation) for body in bodies for equation in equations_of(body))


def _is_planned_matmul(equation: Any) -> bool:
    return getattr(equation.params.get("call"), "operator", None) is MATMUL
