"""The static part of a matmul call: its partitioned graph, and the choice among its templates."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TypeAlias, cast

import jax

from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.fusion.partitioner import Task, Template, TemplateName, partition
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling
from jax_ascend_ops.pallas.tiling import Tiling

# The arguments of a graph, in the order of its Data nodes' `index`. They have no fixed roles: in
# `(a @ a + b) * a` the first is both operands of the matmul, and one of the epilogue too.
GraphInputs: TypeAlias = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True, repr=False)
class PartitionedGraph:
    """A graph with one or two cube nodes, and its tasks. Equal graphs compile only once.

    Attributes:
        whole: The graph before partitioning.
        tasks: The partitioner's alternatives, best first.
        forced_template: The template that the user asked for, if there is a task with it.
        key: The contents of `whole` as a hashable value.
    """

    whole: Graph = dataclasses.field(compare=False)
    tasks: list[Task] = dataclasses.field(compare=False)
    forced_template: Template | None
    key: Hashable

    @classmethod
    def of(cls, graph: Graph, template: Template | None) -> "PartitionedGraph":
        tasks = partition(graph)
        forced = template if template in [task.template for task in tasks] else None
        return cls(graph, tasks, forced, (*graph.axes.items(), *map(_node_key, graph.nodes)))

    @property
    def allowed_tasks(self) -> list[Task]:
        """The tasks that the user's choice of template leaves, best first."""
        return [task for task in self.tasks if self.forced_template in (None, task.template)]

    def task(self, template: Template) -> Task:
        return next(task for task in self.tasks if task.template is template)

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.whole.nodes if node.op == "Output"]

    def __repr__(self) -> str:
        """The ops in order, such as "MatMul add mul". Tuning files hold this text."""
        computing = [node for node in self.whole.nodes if node.kind in ("cube", "elementwise")]
        return " ".join(node.op + " relu" * ("has_relu" in node.attributes) for node in computing)


def _node_key(node: Node) -> Hashable:
    # Constants are compared by their bytes, because 0.0 equals -0.0 and NaN does not equal itself.
    is_constant = node.op == "Scalar"
    parameters = node.attributes["value"].tobytes() if is_constant else (*node.attributes.items(),)
    inputs = tuple(source.name for source in node.inputs)
    return node.name, node.op, inputs, node.dtype, node.layout, parameters


@dataclasses.dataclass(frozen=True, repr=False)
class FusionTiling:
    """The tiling of the matmul operator: which template runs, and how a kernel tiles it.

    Attributes:
        strategy: The name of the template.
        kernel_tiling: None for XLA.
        ubfuse_unsupported_reason: Why the kernel cannot run the graph's UBFuse task, if it tried.
        one_product_reason: Why the kernel computes only the second product of a gated layer, if
            so. XLA then computes the first.
    """

    strategy: TemplateName
    kernel_tiling: Tiling | None = None
    ubfuse_unsupported_reason: str | None = None
    one_product_reason: str | None = None

    @classmethod
    def of(
        cls, task: Task, kernel_tiling: Tiling | None = None, one_product_reason: str | None = None
    ) -> "FusionTiling":
        strategy = cast(TemplateName, task.template.value)
        return cls(strategy, kernel_tiling, one_product_reason=one_product_reason)

    @property
    def template(self) -> Template:
        return Template(self.strategy)

    @property
    def reason_to_avoid(self) -> str | None:
        if self.ubfuse_unsupported_reason:
            return f"it could run only the matmul: {self.ubfuse_unsupported_reason}"
        # On a CPU the kernel's tiling goes by measurements, which cover a bare matmul too.
        if self.template is not Template.UBFuse and not isinstance(self.kernel_tiling, CpuTiling):
            return "XLA's own matmul is preferred when no elementwise op runs inside the kernel"
        return None if self.kernel_tiling is None else self.kernel_tiling.reason_to_avoid

    def __repr__(self) -> str:
        tiles = "" if self.kernel_tiling is None else f", {self.kernel_tiling}"
        first = ", first product by XLA" if self.one_product_reason else ""
        return f"template={self.strategy}{tiles}{first}"
