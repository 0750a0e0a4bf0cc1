"""Finds the regions of a program, and orders them among the steps that are not fused."""

import collections
import dataclasses
from collections.abc import Callable

from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives

from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.fusion.operator import MATMUL
from jax_ascend_ops.fusion.partitioner import Template
from jax_ascend_ops.fusion.tracing import calls, gating, named_kernel, rewrites, rules, traffic
from jax_ascend_ops.fusion.tracing.operands import cut_that_makes
from jax_ascend_ops.fusion.tracing.program import (
    AnyJaxpr,
    Program,
    Step,
    Value,
    flatten,
    remove_dead_code,
)
from jax_ascend_ops.fusion.tracing.region import EpilogueStep, Region

_AUTOMATIC = Request(None)


@dataclasses.dataclass
class Schedule:
    """A program in the order in which it runs.

    Attributes:
        items: The regions, and the steps outside them.
        nested: For each call with a matmul inside, the schedules of its bodies.
        reasons: For each other step in `items`, why it is not fused. Only plans read them.
        has_unreachable_matmul: Whether a matmul lies inside a step that is not scheduled, such as a
            `shard_map`.
    """

    program: Program
    items: list[Step | Region] = dataclasses.field(default_factory=list)
    nested: dict[Step, list["Schedule"]] = dataclasses.field(default_factory=dict)
    reasons: dict[Step, str] = dataclasses.field(default_factory=dict)
    has_unreachable_matmul: bool = False


def make_schedule(
    jaxpr: AnyJaxpr,
    template: Template | None,
    request: Request = _AUTOMATIC,
    *,
    is_optional: bool = False,
) -> Schedule:
    """Groups the steps of a jaxpr into regions.

    Args:
        is_optional: Whether any matmul that a named kernel cannot run is left to XLA, as in the
            body of a loop. Otherwise only an 8-bit one is.
    """
    if template is not Template.Fixpip:
        rewritten = rewrites.bring_epilogues_to_matmuls(flatten(jaxpr))
        schedule = _schedule(rewritten, template, request, is_optional)
        # A rewrite may make a region, or bring an op into one, that the named kernel cannot run.
        regions = (item for item in schedule.items if isinstance(item, Region))
        refusals = (named_kernel.unsupported_reason(request, region) for region in regions)
        if not any(refusals):
            return schedule
    return _schedule(flatten(jaxpr), template, request, is_optional)


def _schedule(
    program: Program, template: Template | None, request: Request, is_optional: bool
) -> Schedule:
    refused: dict[Step, str] = {}
    while True:
        scheduler = _Scheduler(program, template, request, is_optional, refused)
        for step in program.steps:
            scheduler.place(step)
        if not (newly_refused := scheduler.build_regions()):
            return scheduler.finish()
        # The steps of their epilogues may now join other regions.
        refused |= newly_refused


@dataclasses.dataclass(eq=False)
class _Draft:
    """A region that is still being assembled.

    Attributes:
        stage: Its position among the regions, counted from 1.
        size: How many primitives its epilogue has, with wrappers inlined.
    """

    stage: int
    dots: list[Step]
    epilogue: list[EpilogueStep] = dataclasses.field(default_factory=list)
    size: int = 0

    @property
    def steps(self) -> list[Step]:
        return [*self.dots, *(each.step for each in self.epilogue)]


class _Scheduler:
    """Assigns each step to a region, or to a place between two regions.

    Regions run in the order of their matmuls. The *stage* of a step or value is the last region
    that it depends on, or 0 if there is none. A step that is not fused runs right after that
    region. A step can join only that region, and only if it reads one of its values directly.
    Once all steps are placed, the two regions of each gated layer are joined.

    Args:
        refused: The matmuls that the named kernel cannot run, with the reasons.
    """

    def __init__(
        self,
        program: Program,
        template: Template | None,
        request: Request,
        is_optional: bool,
        refused: dict[Step, str],
    ) -> None:
        self._program, self._template, self._request = program, template, request
        self._is_optional, self._refused = is_optional, refused
        self._schedule = Schedule(program, has_unreachable_matmul=is_optional and bool(refused))
        self._regions: dict[_Draft, Region] = {}
        self._drafts: list[_Draft] = []
        self._draft_of: dict[Value, _Draft] = {}
        self._fused: set[Step] = set()
        self._stage: dict[Value | Step, int] = collections.defaultdict(int)
        self._stage_of_last_effect = 0
        self._nested_results: set[Value] = set()
        self._consumers: dict[Value, list[Step]] = collections.defaultdict(list)
        for step in program.steps:
            for value in step.inputs:
                self._consumers[value].append(step)
        self._uses = traffic.Uses(
            self._consumers.__getitem__, set(program.outputs).__contains__, self._fused.__contains__
        )

    def place(self, step: Step) -> None:
        """Places a step. All steps that it depends on have been placed."""
        stage = max((self._stage[value] for value in step.inputs), default=0)
        if step.primitive is primitives.dot_general_p:
            reason = self._start_region(step)
        elif _contains(step, lambda equation: equation.primitive is primitives.dot_general_p):
            reason = self._schedule_body(step)
        elif _contains(step, _is_operator_call):
            reason = "contains a call of fuse or matmul, which has its own plan"
        elif drafts := [self._draft_of[value] for value in step.inputs if value in self._draft_of]:
            reason = self._extend_region(max(drafts, key=lambda draft: draft.stage), step)
        elif step.operator_name is not None:
            reason = "is an operator that chooses its own implementation; see explain"
        elif not self._nested_results.isdisjoint(step.inputs):
            reason = (
                "the matmul is inside a loop, a branch, a checkpoint or a custom derivative, "
                "and ops outside that cannot be fused with it"
            )
        elif stage > 0:
            reason = "depends on a matmul only through other ops that are not fused"
        else:
            reason = "does not use the result of any region"

        if reason is not None:
            self._schedule.reasons[step] = step.purpose or reason
        if step in self._fused:
            stage = self._stage[step]
        elif step.has_effects:  # Effects keep their order.
            stage = self._stage_of_last_effect = max(stage, self._stage_of_last_effect)
        self._stage.update(dict.fromkeys([step, *step.outputs], stage))

    def build_regions(self) -> dict[Step, str]:
        """Completes the regions. Returns the matmuls to leave to XLA after all, with reasons."""
        refused = {}
        for draft in self._drafts:
            self._unfuse_wasteful_steps(draft)
            region = self._regions[draft] = self._region_of(draft)
            (dot,) = draft.dots
            is_optional = self._is_optional or dot.inputs[0].aval.dtype not in ops.FLOATS
            if is_optional and (reason := named_kernel.unsupported_reason(self._request, region)):
                refused[dot] = reason
        return refused

    def finish(self) -> Schedule:
        for draft in self._drafts:
            self._join_with_twin(draft)
        stages: list[list[Step | Region]] = [[] for _ in range(len(self._drafts) + 1)]
        for draft, region in self._regions.items():
            stages[draft.stage].append(region)
        for step in self._program.steps:
            if step not in self._fused:
                stages[self._stage[step]].append(step)
        items = [item for stage in stages for item in stage]
        self._schedule.items = remove_dead_code(items, self._program.outputs)
        return self._schedule

    def _region_of(self, draft: _Draft) -> Region:
        outputs = self._uses.stored_values(draft.steps)
        parts = draft.dots, draft.epilogue, outputs, self._fused, self._template
        region = Region(*parts)
        if region.has_outer_ops and named_kernel.partial_support_reason(self._request, region):
            return Region(*parts, fold_outer_ops=False)
        return region

    def _twins_read_by(self, draft: _Draft) -> list[_Draft]:
        """The earlier regions that this one's epilogue reads, and whose matmul has the same x1."""
        operands = (value for each in draft.epilogue for value in each.step.inputs)
        sources = dict.fromkeys(self._draft_of[x] for x in operands if x.producer in self._fused)
        return [x for x in sources if x is not draft and gating.are_twins(*x.dots, *draft.dots)]

    def _join_with_twin(self, second: _Draft) -> None:
        """Makes one region of this one and a twin, if there is one that has not been joined."""
        for first in filter(self._regions.__contains__, self._twins_read_by(second)):
            dots, epilogue = first.dots + second.dots, first.epilogue + second.epilogue
            stage = self._common_stage(first, second)
            if stage is None or not gating.can_share_epilogue(dots, epilogue):
                continue
            joined = _Draft(stage, dots, epilogue)
            region = self._region_of(joined)
            if not gating.products_meet(region):
                continue
            if reason := named_kernel.partial_support_reason(self._request, region):
                self._regions[second].declined["one kernel for both products"] = reason
                continue
            del self._regions[first], self._regions[second]
            self._regions[joined] = region
            self._explain_copied_weights(region)
            for step in joined.steps:
                self._stage.update(dict.fromkeys([step, *step.outputs], stage))
            return

    def _common_stage(self, first: _Draft, second: _Draft) -> int | None:
        """The stage of either region at which both can run, or None if something lies between."""
        inside = {*first.steps, *second.steps}
        consumers = {c for step in first.steps for y in step.outputs for c in self._consumers[y]}
        if all(self._stage[step] >= second.stage for step in consumers - inside):
            return second.stage
        operands = [x for step in second.steps for x in step.inputs if x.producer not in inside]
        return first.stage if all(self._stage[x] < first.stage for x in operands) else None

    # The next three methods return the reason why they could not place the step, or None.

    def _start_region(self, dot: Step) -> str | None:
        if reason := rules.matmul_unsupported_reason(dot) or self._refused.get(dot):
            return reason
        self._drafts.append(_Draft(len(self._drafts) + 1, [dot]))
        self._mark_fused(dot, self._drafts[-1])
        return None

    def _schedule_body(self, step: Step) -> str | None:
        if reason := calls.unschedulable_reason(step):
            self._schedule.has_unreachable_matmul = True
            return reason
        is_plain_wrapper = step.is_wrapper and step.params.get("policy") is None
        is_optional = self._is_optional or not is_plain_wrapper
        nested = [
            make_schedule(body, self._template, self._request, is_optional=is_optional)
            for body in calls.bodies_of(step)
        ]
        self._schedule.nested[step] = nested
        self._schedule.has_unreachable_matmul |= any(x.has_unreachable_matmul for x in nested)
        self._nested_results.update(step.outputs)
        return None

    def _extend_region(self, draft: _Draft, step: Step) -> str | None:
        on_chip = {value for value in step.inputs if self._draft_of.get(value) is draft}
        new, shape = EpilogueStep.of(step), draft.dots[0].outputs[0].aval.shape
        if reason := rules.epilogue_unsupported_reason(new.inlined, new.results, on_chip, shape):
            return f"in its body, {reason}" if step.is_wrapper else reason
        if any(self._stage[value] >= draft.stage for value in step.inputs if value not in on_chip):
            return "another operand is not available until after the matmul has finished"
        if self._template is Template.Fixpip:
            return 'template="Fixpip" turns off the fusion of elementwise ops'
        if draft.size + len(new.inlined) > rules.MAX_EPILOGUE_STEPS:
            return f"an epilogue can have at most {rules.MAX_EPILOGUE_STEPS} ops"
        draft.epilogue.append(new)
        draft.size += len(new.inlined)
        self._mark_fused(step, draft)
        return None

    def _mark_fused(self, step: Step, draft: _Draft) -> None:
        self._fused.add(step)
        self._stage[step] = draft.stage
        self._draft_of.update(dict.fromkeys(step.outputs, draft))

    def _unfuse_wasteful_steps(self, draft: _Draft) -> None:
        """Leaves trailing steps unfused when fusing them would add memory traffic.

        That applies to the whole epilogue if it would store more bytes than the products have.
        """
        (dot,) = draft.dots
        self._unfuse(draft, self._uses.wasteful_steps(dot.outputs, draft.steps[1:]))
        stored = self._uses.stored_values(draft.steps)
        products = dot.outputs * (2 if self._twins_read_by(draft) else 1)
        stores_more = traffic.bytes_per_element(stored) > traffic.bytes_per_element(products)
        if stores_more and not self._uses.need_buffers(stored, draft.steps):
            self._unfuse(draft, set(draft.steps[1:]))

    def _unfuse(self, draft: _Draft, steps: set[Step]) -> None:
        draft.epilogue = [each for each in draft.epilogue if each.step not in steps]
        self._fused -= steps
        reason = "fusing would write more to memory; XLA can merge this into the ops that use it"
        self._schedule.reasons.update(dict.fromkeys(steps, reason))

    def _explain_copied_weights(self, region: Region) -> None:
        """Gives a plainer reason to the steps that cut a gated layer's weights out of an array."""
        for step in filter(None, map(cut_that_makes, region.weights)):
            if step in self._schedule.reasons and step.purpose is None:
                self._schedule.reasons[step] = (
                    "copies a part of a gated layer's weight; only two adjacent ranges of columns "
                    "are read in place"
                )


def _contains(step: Step, predicate: Callable[[JaxprEqn], bool]) -> bool:
    """Whether the predicate holds for any equation that is nested in the step."""
    bodies = jaxprs_in_params(step.params)
    return any(predicate(equation) for body in bodies for equation in equations_of(body))


def _is_operator_call(equation: JaxprEqn) -> bool:
    return getattr(equation.params.get("call"), "operator", None) is MATMUL
