"""The report that `Fused.plan` returns."""

import collections
import dataclasses
import html
import os
from collections.abc import Iterable

import jax
from jax.extend.core import primitives

from jax_ascend_ops.core.choice import Choice, choose
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.implementations import COMPILED_KERNELS, XLA, ImplementationName
from jax_ascend_ops.core.operator import Call, Request
from jax_ascend_ops.fusion import drawing, xla
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.operator import MATMUL
from jax_ascend_ops.fusion.partitioned import FusionTiling, PartitionedGraph
from jax_ascend_ops.fusion.partitioner import Task, Template
from jax_ascend_ops.fusion.tracing.locations import location_of
from jax_ascend_ops.fusion.tracing.program import Step
from jax_ascend_ops.fusion.tracing.region import Region
from jax_ascend_ops.fusion.tracing.schedule import Schedule

_TEMPLATE_DESCRIPTIONS = {
    Template.UBFuse: "the epilogue runs inside the matmul kernel",
    Template.Common: "the product is written to memory, and the epilogue reads it back",
    Template.Fixpip: "the matmul has no epilogue",
}
# A report explains each of CANN's names that it uses.
_TEMPLATE_NAMES = {
    Template.UBFuse: "UBFuse keeps the product on chip, in what Ascend calls the unified buffer",
    Template.Common: "Common passes the product to the epilogue through memory",
    Template.Fixpip: "Fixpip is a matmul alone, named for Ascend's path from a product to memory",
}


@dataclasses.dataclass(frozen=True, repr=False)
class PlannedRegion:
    """How one region runs: a matmul and its epilogue, the elementwise ops on its result.

    Attributes:
        signature: The shapes and dtypes of the region's inputs, and its ops.
        graph: The region's graph before partitioning.
        tasks: The ways to run it that `partition` found.
        template: The template of the task that runs.
        implementation: What runs it, such as "xla" or "pallas_gpu".
        tiling: How a kernel divides the work, or None. It is for reading, and is not a stable
            interface.
        bytes_saved: The memory traffic that is avoided, compared with the Common template. It
            counts every iteration of a `scan`, and one of a `while`. It does not deduct `copies`.
        declined: For each other candidate, such as a kernel or a template, why it does not run.
        copies: Which arrays must be copied for the kernel that runs, and why; or None.
        inside: The loops and branches around it, outermost first, such as "a scan of 12 steps".
    """

    signature: str
    graph: Graph
    tasks: list[Task]
    template: Template
    implementation: ImplementationName
    tiling: object
    bytes_saved: int
    declined: dict[str, str]
    copies: str | None = None
    inside: tuple[str, ...] = ()

    def __repr__(self) -> str:
        available = [f"{t.template} ({_count(len(t.graphs), 'subgraph')})" for t in self.tasks]
        # The copies have a line of their own.
        tiling = self.tiling and str(self.tiling).replace(f"copies={self.copies}, ", "")
        lines = [
            self.signature,
            *([f"inside: {', in '.join(self.inside[::-1])}"] if self.inside else []),
            f"implementation: {self.implementation}",
            f"template: {self.template} ({_TEMPLATE_DESCRIPTIONS[self.template]})",
            f"available templates: {', '.join(available)}",
            *([f"tiling: {tiling}"] if tiling else []),
            *([f"extra copies: {self.copies}"] if self.copies else []),
            f"memory traffic saved: {self.bytes_saved:,} bytes",
            *(f"why not {name}: {reason}" for name, reason in self.declined.items()),
        ]
        return "\n  ".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a fused function runs on one device. It prints as a report, with drawings in notebooks.

    Attributes:
        device: The kind of device, as JAX names it.
        regions: Each matmul with the elementwise ops on its result, in the order in which they run.
        left_to_xla: The name of each op outside the regions, and the reason why it is not fused.
        locations: For each entry of `left_to_xla`, where it is in your code, in the form
            "file:line (function)".
    """

    device: str
    regions: list[PlannedRegion]
    left_to_xla: list[tuple[str, str]]
    locations: list[str] = dataclasses.field(default_factory=list)

    @property
    def bytes_saved(self) -> int:
        """The memory traffic that all regions together avoid."""
        return sum(region.bytes_saved for region in self.regions)

    def __repr__(self) -> str:
        regions = (f"region {i}: {region}" for i, region in enumerate(self.regions))
        return "\n".join([*self._heading(), *regions, *self._unfused_ops()])

    def _repr_html_(self) -> str:
        parts = [_preformatted(self._heading()), drawing.legend() if self.regions else ""]
        for i, region in enumerate(self.regions):
            (task,) = (task for task in region.tasks if task.template is region.template)
            parts.append(_preformatted([f"region {i}: {region}"]))
            parts.append('<div style="display: flex; flex-wrap: wrap; gap: 24px">')
            parts.append(_figure("Before partitioning", [region.graph]))
            parts.append(_figure(f"After partitioning, as {task.template}", task.graphs[::-1]))
            parts.append("</div>")
        return "".join([*parts, _preformatted(self._unfused_ops())])

    def _heading(self) -> list[str]:
        regions = _count(len(self.regions), "region")
        used = {task.template for region in self.regions for task in region.tasks}
        return [
            f"{regions} on {self.device}, saving {self.bytes_saved:,} bytes of memory traffic",
            "(A region is a matmul and its epilogue: the elementwise ops on its result.)",
            *(f"({text}.)" for template, text in _TEMPLATE_NAMES.items() if template in used),
        ]

    def _unfused_ops(self) -> list[str]:
        """A heading, and for each reason the ops that it applies to and where they are."""
        by_reason = collections.defaultdict(list)
        for (op, reason), location in zip(self.left_to_xla, self.locations, strict=False):
            by_reason[reason].append((op, os.path.basename(location)))
        lines = ["not fused, and left to XLA:" if by_reason else "no op is outside the regions"]
        for reason, ops in by_reason.items():
            lines.append(f"  {_tally(op for op, _ in ops)}: {reason}")
            places = dict.fromkeys(place for _, place in ops)
            for place in places:
                here = _tally(op for op, each in ops if each == place)
                lines.append(f"    at {place}: {here}" if len(places) > 1 else f"    at {place}")
        return lines


def make_plan(schedule: Schedule, request: Request, device: Device, *, partitioned: bool) -> Plan:
    """Makes the same choice for each region as lowering for `device` will."""
    plan = Plan(device.kind, [], [])

    def add(schedule: Schedule, calls: tuple[Step, ...]) -> None:
        for item in schedule.items:
            if isinstance(item, Region):
                region = _plan_region(item, request, device, partitioned)
                plan.regions.append(_inside(region, calls))
            elif item in schedule.nested:
                for body in schedule.nested[item]:
                    add(body, (*calls, item))
            else:
                plan.left_to_xla.append((str(item), schedule.reasons[item]))
                plan.locations.append(location_of(item))

    add(schedule, ())
    return plan


def _inside(region: PlannedRegion, calls: Iterable[Step]) -> PlannedRegion:
    """The region as it runs inside these calls."""
    inside, runs = [], 1
    for call in calls:
        if call.primitive is primitives.scan_p:
            length = call.params["length"]
            inside.append(f"a scan of {_count(length, 'step')}")
            runs *= 1 if jax.export.is_symbolic_dim(length) else length
        elif call.primitive is primitives.while_p:
            inside.append("a while loop, of which one step is counted")
        elif call.primitive is primitives.cond_p:
            inside.append("a branch, which is counted as if it were taken")
    return dataclasses.replace(region, bytes_saved=runs * region.bytes_saved, inside=tuple(inside))


def _plan_region(
    region: Region, request: Request, device: Device, partitioned: bool
) -> PlannedRegion:
    graph = region.graph
    inputs = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in region.inputs)
    call = Call(MATMUL, request, (("graph", graph),), (inputs,))
    choice = choose(call, device, partitioned=partitioned)
    # The reference has no tiling. Like XLA, it computes the whole product first.
    tiling = choice.tiling or xla.make_tiling(device, inputs, graph=graph)
    return PlannedRegion(
        signature=str(call),
        graph=graph.whole,
        tasks=graph.tasks,
        template=tiling.template,
        implementation=choice.implementation.name,
        tiling=tiling.kernel_tiling,
        bytes_saved=region.traffic_saved(tiling),
        declined=_declined(choice, tiling, graph, device) | region.declined,
        copies=tiling.kernel_tiling.copies if tiling.kernel_tiling else None,
    )


def _declined(
    choice: Choice, tiling: FusionTiling, graph: PartitionedGraph, device: Device
) -> dict[str, str]:
    """Why each alternative does not run, leaving out kernels that this device does not have."""
    irrelevant = {
        kernel.name
        for kernel in COMPILED_KERNELS.values()
        if kernel.platform != device.platform or not MATMUL.has(kernel)
    }
    declined = {name: why for name, why in choice.declined.items() if name not in irrelevant}
    if choice.declined and not declined and choice.implementation is XLA:
        missing = "UBFuse" if len(graph.tasks) > 1 else "a kernel"
        declined[missing] = f"there is no matmul kernel for {device.kind}"
    if tiling.kernel_tiling is None and tiling.template is Template.UBFuse:
        declined["on chip"] = "without a kernel, the product is written to memory even under UBFuse"
    if tiling.ubfuse_unsupported_reason:
        declined["UBFuse"] = tiling.ubfuse_unsupported_reason
    if tiling.one_product_reason:
        declined["one kernel for both products"] = tiling.one_product_reason
    return declined


def _tally(ops: Iterable[str]) -> str:
    counts = collections.Counter(ops).items()
    return ", ".join(op if count == 1 else f"{op} ({count} times)" for op, count in counts)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _preformatted(lines: Iterable[str]) -> str:
    return '<pre style="white-space: pre-wrap">{}</pre>'.format(html.escape("\n".join(lines)))


def _figure(caption: str, graphs: Iterable[Graph]) -> str:
    pictures = " ".join(drawing.svg(graph.name, graph.nodes) for graph in graphs)
    row = f'<div style="display: flex; align-items: flex-start; gap: 8px">{pictures}</div>'
    return f"<div><p><b>{caption}</b></p>{row}</div>"
