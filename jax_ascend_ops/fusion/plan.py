"""The report that `Fused.plan` returns."""

import collections
import dataclasses
import html
from collections.abc import Iterable

import jax

from jax_ascend_ops.core.choice import Choice, choose
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.implementations import COMPILED_KERNELS, XLA, ImplementationName
from jax_ascend_ops.core.operator import Call, Request
from jax_ascend_ops.fusion import drawing, xla
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.operator import MATMUL
from jax_ascend_ops.fusion.partitioned import FusionTiling, PartitionedGraph
from jax_ascend_ops.fusion.partitioner import Task, Template
from jax_ascend_ops.fusion.tracing.region import Region
from jax_ascend_ops.fusion.tracing.schedule import Schedule

_TEMPLATE_DESCRIPTIONS = {
    Template.UBFuse: "the epilogue runs inside the matmul kernel",
    Template.Common: "the product is written to memory, and the epilogue reads it back",
    Template.Fixpip: "the matmul has no epilogue",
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
        bytes_saved: The memory traffic that is avoided, compared with the Common template.
        declined: For each other candidate, such as a kernel or a template, why it does not run.
    """

    signature: str
    graph: Graph
    tasks: list[Task]
    template: Template
    implementation: ImplementationName
    tiling: object
    bytes_saved: int
    declined: dict[str, str]

    def __repr__(self) -> str:
        available = [f"{t.template} ({_count(len(t.graphs), 'subgraph')})" for t in self.tasks]
        lines = [
            self.signature,
            f"implementation: {self.implementation}",
            f"template: {self.template} ({_TEMPLATE_DESCRIPTIONS[self.template]})",
            f"available templates: {', '.join(available)}",
            *([f"tiling: {self.tiling}"] if self.tiling else []),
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
    """

    device: str
    regions: list[PlannedRegion]
    left_to_xla: list[tuple[str, str]]

    @property
    def bytes_saved(self) -> int:
        """The memory traffic that all regions together avoid."""
        return sum(region.bytes_saved for region in self.regions)

    def __repr__(self) -> str:
        regions = (f"region {i}: {region}" for i, region in enumerate(self.regions))
        return "\n".join([*self._heading(), *regions, *self._unfused_ops()])

    def _repr_html_(self) -> str:
        parts = [_preformatted(self._heading())]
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
        return [
            f"{regions} on {self.device}, saving {self.bytes_saved:,} bytes of memory traffic",
            "(A region is a matmul and its epilogue: the elementwise ops on its result.)",
        ]

    def _unfused_ops(self) -> list[str]:
        """A heading, and a line for each reason with the ops that it applies to."""
        ops_by_reason = collections.defaultdict(list)
        for op, reason in self.left_to_xla:
            ops_by_reason[reason].append(op)
        lines = ["not fused, and left to XLA:" if ops_by_reason else "no op is outside the regions"]
        for reason, ops in ops_by_reason.items():
            counts = collections.Counter(ops).items()
            names = [op if count == 1 else f"{op} ({count} times)" for op, count in counts]
            lines.append(f"  {', '.join(names)}: {reason}")
        return lines


def make_plan(schedule: Schedule, request: Request, device: Device, *, partitioned: bool) -> Plan:
    """Makes the same choice for each region as lowering for `device` will."""
    plan = Plan(device.kind, [], [])
    for item in schedule.walk():
        if isinstance(item, Region):
            plan.regions.append(_plan_region(item, request, device, partitioned))
        else:
            step, reason = item
            plan.left_to_xla.append((str(step), reason))
    return plan


def _plan_region(
    region: Region, request: Request, device: Device, partitioned: bool
) -> PlannedRegion:
    graph = region.graph
    inputs = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in region.inputs)
    call = Call(MATMUL, request, (("graph", graph),), (inputs,))
    choice = choose(call, device, partitioned=partitioned)
    # The reference has no tiling. Like XLA, it computes the whole product first.
    tiling = choice.tiling or xla.make_tiling(device, inputs, graph=graph)
    is_on_chip = tiling.kernel_tiling is not None and tiling.template is Template.UBFuse
    return PlannedRegion(
        signature=str(call),
        graph=graph.whole,
        tasks=graph.tasks,
        template=tiling.template,
        implementation=choice.implementation.name,
        tiling=tiling.kernel_tiling,
        bytes_saved=region.product_traffic if is_on_chip else 0,
        declined=_declined(choice, tiling, graph, device),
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
        has_epilogue = len(graph.tasks) > 1
        declined["UBFuse" if has_epilogue else "a kernel"] = (
            f"there are matmul kernels only for GPUs and TPUs, and the device is {device.kind}"
        )
    if tiling.kernel_tiling is None and tiling.template is Template.UBFuse:
        declined["on chip"] = "without a kernel, the product is written to memory even under UBFuse"
    if tiling.ubfuse_unsupported_reason:
        declined["UBFuse"] = tiling.ubfuse_unsupported_reason
    return declined


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _preformatted(lines: Iterable[str]) -> str:
    return '<pre style="white-space: pre-wrap">{}</pre>'.format(html.escape("\n".join(lines)))


def _figure(caption: str, graphs: Iterable[Graph]) -> str:
    pictures = " ".join(drawing.svg(graph.name, graph.nodes) for graph in graphs)
    row = f'<div style="display: flex; align-items: flex-start; gap: 8px">{pictures}</div>'
    return f"<div><p><b>{caption}</b></p>{row}</div>"
