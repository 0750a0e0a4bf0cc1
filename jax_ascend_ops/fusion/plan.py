"""What `fused.plan` returns."""

import collections
import dataclasses
import html
import math
from collections.abc import Iterable

import jax

from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.implementations import COMPILED_KERNELS, XLA
from jax_ascend_ops.core.operator import Call, Request
from jax_ascend_ops.fusion import drawing
from jax_ascend_ops.fusion.execution import MATMUL, Launch
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.partitioner import Task, Template
from jax_ascend_ops.fusion.region import Region
from jax_ascend_ops.fusion.schedule import Schedule


@dataclasses.dataclass(frozen=True, repr=False)
class PlannedRegion:
    """One matmul with its epilogue.

    Attributes:
        graph: Before partition.
        tasks: The alternatives that the partitioner offers.
        template: Of the task that runs.
        implementation: What runs it.
        bytes_saved: Traffic to and from global memory that is spared, beside the Common template.
        declined: For each other implementation or template, why it does not run.
    """

    signature: str
    graph: Graph
    tasks: list[Task]
    template: Template
    implementation: str
    tiling: object
    bytes_saved: int
    declined: dict[str, str]

    def __repr__(self) -> str:
        offered = [f"{t.template} ({_count(len(t.graphs), 'graph')})" for t in self.tasks]
        lines = [
            self.signature,
            f"tasks: {', '.join(offered)}",
            f"runs: {self.template} on {self.implementation}",
            *([f"tiling: {self.tiling}"] if self.tiling else []),
            f"saves: {self.bytes_saved:,} bytes of memory traffic",
            *(f"not {name}: {reason}" for name, reason in self.declined.items()),
        ]
        return "\n  ".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a fused function runs on one device. It prints as a report, and draws itself.

    Attributes:
        left_to_xla: Each step outside the regions, and the reason.
    """

    device: str
    regions: list[PlannedRegion]
    left_to_xla: list[tuple[str, str]]

    @property
    def bytes_saved(self) -> int:
        return sum(region.bytes_saved for region in self.regions)

    def __repr__(self) -> str:
        regions = (f"region {i}: {region}" for i, region in enumerate(self.regions))
        return "\n".join([self._headline(), *regions, *self._leftovers()])

    def _repr_html_(self) -> str:
        parts = [_preformatted([self._headline()])]
        for i, region in enumerate(self.regions):
            (task,) = (task for task in region.tasks if task.template is region.template)
            parts.append(_preformatted([f"region {i}: {region}"]))
            parts.append('<div style="display: flex; flex-wrap: wrap; gap: 24px">')
            parts.append(_figure("Before partition", [region.graph]))
            parts.append(_figure(f"After partition: {task.template}", task.graphs[::-1]))
            parts.append("</div>")
        return "".join([*parts, _preformatted(self._leftovers())])

    def _headline(self) -> str:
        regions = _count(len(self.regions), "region")
        return f"{regions} on {self.device}, saving {self.bytes_saved:,} bytes of memory traffic"

    def _leftovers(self) -> list[str]:
        by_reason: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        for step, reason in self.left_to_xla:
            by_reason[reason][step] += 1
        lines = ["left to XLA:" if by_reason else "left to XLA: nothing"]
        for reason, steps in by_reason.items():
            names = [name if n == 1 else f"{name} ({n} times)" for name, n in steps.items()]
            lines.append(f"  {', '.join(names)}: {reason}")
        return lines


def plan(schedule: Schedule, request: Request, device: Device, *, partitioned: bool) -> Plan:
    """Makes for each region the choice that lowering for `device` will make."""
    report = Plan(device.kind, [], [])
    for item in schedule.walk():
        if isinstance(item, Region):
            report.regions.append(_planned(item, request, device, partitioned))
        else:
            report.left_to_xla.append((str(item[0]), item[1]))
    return report


def _planned(region: Region, request: Request, device: Device, partitioned: bool) -> PlannedRegion:
    work = region.work
    operands = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in region.inputs)
    call = Call(MATMUL, request, (("work", work),), operands)
    choice = choose(call, device, partitioned=partitioned)
    launch = choice.tiling or Launch(work.candidates[-1])
    # Kernels that do not exist, or are for another platform, are not worth a line each.
    foreign = {
        kernel.name
        for kernel in COMPILED_KERNELS.values()
        if kernel.platform != device.platform or not MATMUL.has(kernel)
    }
    declined = {name: why for name, why in choice.declined.items() if name not in foreign}
    if choice.declined and not declined and choice.implementation is XLA:
        declined["UBFuse" if len(work.tasks) > 1 else "a kernel"] = f"{device.kind} has no kernels"
    if launch.tiles is None and launch.task.template is Template.UBFuse:
        declined["on chip"] = "XLA stores the product, whatever the template"
    if launch.passed_over:
        declined["UBFuse"] = launch.passed_over
    saved = 0
    if launch.tiles is not None and launch.task.template is Template.UBFuse:
        product = region.product.aval
        # Common writes the product and reads it back. A result must be written in any case.
        trips = 1 if region.product in region.outputs else 2
        saved = trips * math.prod(product.shape) * product.dtype.itemsize
    return PlannedRegion(
        str(call),
        work.graph,
        work.tasks,
        launch.task.template,
        choice.implementation.name,
        launch.tiles,
        saved,
        declined,
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _preformatted(lines: Iterable[str]) -> str:
    return '<pre style="white-space: pre-wrap">{}</pre>'.format(html.escape("\n".join(lines)))


def _figure(caption: str, graphs: Iterable[Graph]) -> str:
    pictures = " ".join(drawing.svg(graph.name, graph.nodes) for graph in graphs)
    row = f'<div style="display: flex; align-items: flex-start; gap: 8px">{pictures}</div>'
    return f"<div><p><b>{caption}</b></p>{row}</div>"
