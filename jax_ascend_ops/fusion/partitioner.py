"""CANN's partitioner, which splits a graph into cube (matmul) and vector (elementwise) subgraphs.

This module needs no JAX, and each pass takes time linear in the size of the graph.
"""

import collections
import dataclasses
import enum
from collections.abc import Iterable
from typing import Literal, TypeAlias

from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Node

TemplateName: TypeAlias = Literal["Fixpip", "Common", "UBFuse"]


class Template(enum.StrEnum):
    """How a matmul's result reaches the elementwise ops after it. The names are CANN's.

    Attributes:
        Fixpip: There are no such ops, and the matmul writes the result itself.
        Common: The matmul writes its whole result to memory, and the ops read it back.
        UBFuse: The ops run on each tile of the result while it is still on chip.
    """

    Fixpip = "Fixpip"
    Common = "Common"
    UBFuse = "UBFuse"


@dataclasses.dataclass(frozen=True)
class Task:
    """One way to run a graph.

    Attributes:
        template: How the subgraphs are connected.
        graphs: The subgraphs. As in CANN, those with a matmul are listed last, but they run first.
    """

    template: Template
    graphs: list[Graph]


def partition(graph: Graph) -> list[Task]:
    """Splits a graph after each matmul, and lists the ways in which the parts can run.

    An input that both a matmul and the elementwise ops read appears in both parts.

    Args:
        graph: The graph, which is not modified.

    Returns:
        Alternative tasks, of which only one needs to run. There are none if the graph has no
        matmul, and there is one Fixpip task if it stays in one piece. Otherwise there is a UBFuse
        task and then a Common task. UBFuse is left out if a Broadcast of anything but a scalar
        cannot be merged into a Load.

    Raises:
        TypeError: If `graph` is not a `Graph`.
        ValueError: If anything but a Load reads a Data, if a node is connected to no Output, or if
            a matmul cannot be separated from its consumers because a computed value feeds both.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"partition takes a Graph; got {type(graph).__name__}")
    if not graph.has_cube:
        return []
    _check_data_is_only_loaded(graph)
    copy = graph.copy()
    sinks = [node for node in copy.nodes if node.op in ("Output", "Workspace") and node.inputs]
    copy, cube_loads = _cut(copy)
    copy, original_names = _split_shared_inputs(copy)
    _fill_layouts(copy)
    if cube_loads:
        starts = {*cube_loads, *sinks}
        parts = _components(copy, [node for node in copy.nodes if node in starts])
    else:
        parts = _components(copy, sorted(sinks, key=lambda node: node.name))
    for part in parts:
        _restore_names(part, original_names)
        _check_separated(part, cube_loads)
    if len(parts) == 1:
        return [Task(Template.Fixpip, [Graph(f"{graph.name}_0", graph.axes, parts[0])])]

    common = _as_subgraphs(graph, parts)
    on_chip = [_broadcast_while_loading(subgraph) for subgraph in common]
    tasks = [Task(Template.UBFuse, on_chip), Task(Template.Common, common)]
    return tasks[1:] if any(map(_broadcasts_a_tensor, on_chip)) else tasks


def _check_data_is_only_loaded(graph: Graph) -> None:
    for node in graph.nodes:
        for source in node.inputs:
            if source.op == "Data" and node.op != "Load":
                raise ValueError(
                    f"Data {source.name!r} is read by the {node.op} {node.name!r}; "
                    "only a Load may read a Data"
                )


def _cut(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """Routes each cube's result through a Workspace, unless its only consumer is one Store.

    No edge joins the Workspace node that is written to the one that is read, so this splits the
    graph. Also returns, for each cube that was cut, the Load that reads its result back.
    """
    consumers, nodes = graph.consumers(), []
    loads: dict[Node, Node] = {}
    for node in graph.nodes:
        node.inputs = tuple(loads.get(source, source) for source in node.inputs)
        nodes.append(node)
        if node.kind != "cube" or [consumer.op for consumer in consumers[node]] in ([], ["Store"]):
            continue
        name, dtype, loops = node.name, node.dtype, consumers[node][0].loops or node.loops
        store = Node(f"{name}_Store", "Store", "store", (node,), dtype, node.layout, node.loops, {})
        written = Node(f"{name}_Workspace", "Workspace", None, (store,), dtype, node.layout, (), {})
        read = dataclasses.replace(written, inputs=(), attributes={})
        layout = node.layout.along(loops)
        loads[node] = Node(
            f"Cube_Load_{name}_Load", "Load", "load", (read,), dtype, layout, loops, {}
        )
        nodes += [store, written, read, loads[node]]
    return Graph(graph.name, graph.axes, nodes), loads


def _split_shared_inputs(graph: Graph) -> tuple[Graph, dict[Node, str]]:
    """Gives the vector side its own copy of each Load, Scalar and Data that a cube uses too.

    A shared input would otherwise keep both sides in one component. The copies have temporary
    names, so this also returns the original name of each.
    """
    cube_side: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.kind == "cube" or node in cube_side:
            cube_side.update((node, *node.inputs))
    taken = {node.name for node in graph.nodes}
    copies: dict[Node, Node] = {}
    original_names: dict[Node, str] = {}

    def for_vector_side(source: Node) -> Node:
        if source not in cube_side or source.op not in ("Load", "Scalar", "Data", "Workspace"):
            return source
        if source not in copies:
            name = stem = f"{source.name}_shared_split_{source.op.lower()}"
            attempt = 0
            while name in taken:
                attempt += 1
                name = f"{stem}_{attempt}"
            taken.add(name)
            inputs, attributes = tuple(map(for_vector_side, source.inputs)), dict(source.attributes)
            copy = dataclasses.replace(source, name=name, inputs=inputs, attributes=attributes)
            copies[source], original_names[copy] = copy, source.name
        return copies[source]

    for node in graph.nodes:
        if node not in cube_side:
            node.inputs = tuple(map(for_vector_side, node.inputs))
    nodes = [each for node in graph.nodes for each in (node, copies.get(node)) if each is not None]
    return Graph(graph.name, graph.axes, nodes), original_names


def _fill_layouts(graph: Graph) -> None:
    """Gives each Data that has no layout the layout, dtype and loops of its first Load."""
    for load in graph.nodes:
        for data in load.inputs:
            if data.op == "Data" and not data.layout.axis:
                data.dtype, data.layout, data.loops = load.dtype, load.layout, load.loops


def _components(graph: Graph, starts: Iterable[Node]) -> list[list[Node]]:
    """The connected components, in the order of `starts`. Edge direction is ignored."""
    consumers = graph.consumers()
    part_of: dict[Node, list[Node]] = {}
    parts: list[list[Node]] = []
    for start in starts:
        if start in part_of:
            continue
        parts.append([])
        pending = [start]
        while pending:
            node = pending.pop()
            if node not in part_of:
                part_of[node] = parts[-1]
                pending += (*node.inputs, *consumers[node])
    for node in graph.nodes:
        if node not in part_of:
            raise ValueError(f"the {node.op} {node.name!r} is not connected to any Output")
        part_of[node].append(node)
    return parts


def _restore_names(part: list[Node], original_names: dict[Node, str]) -> None:
    present = {node.name for node in part if node not in original_names}
    for node in part:
        if node in original_names:
            node.name = original_names[node]
            if node.name in present:
                raise ValueError(
                    f"the input {node.name!r} cannot be split between the matmul and the "
                    "elementwise ops, because something else, such as a computed value, feeds both"
                )


def _check_separated(part: list[Node], cube_loads: dict[Node, Node]) -> None:
    members = set(part)
    for node in part:
        if cube_loads.get(node) in members:
            raise ValueError(
                f"{node.name!r} cannot be separated from its consumers, because a computed value "
                "feeds both it and them"
            )


def _as_subgraphs(graph: Graph, parts: list[list[Node]]) -> list[Graph]:
    """Makes each component a graph, and puts those with a cube last.

    A vector subgraph keeps the axes that it uses, and a cube subgraph those of its result.
    """
    position = {name: i for i, name in enumerate(graph.axes)}
    subgraphs = []
    for number, part in enumerate(parts):
        cubes = [node for node in part if node.kind == "cube"]
        used = {name for node in cubes or part for name in (*node.loops, *node.layout.axis)}
        axes = {name: graph.axes[name] for name in sorted(used, key=position.__getitem__)}
        subgraph = Graph(f"{graph.name}_{number}", axes, part)
        if not cubes:
            subgraph.nodes = _cube_consumers_first(subgraph)
        subgraphs.append(subgraph)
    return sorted(subgraphs, key=lambda subgraph: subgraph.has_cube)


def _cube_consumers_first(graph: Graph) -> list[Node]:
    """A topological order in which the descendants of a Workspace come as early as possible."""
    consumers = graph.consumers()
    urgent: set[Node] = set()
    for node in graph.nodes:
        if node.op == "Workspace" or not urgent.isdisjoint(node.inputs):
            urgent.add(node)
    inputs_pending = {node: len(node.inputs) for node in graph.nodes}
    sources = [node for node in graph.nodes if not node.inputs]
    first = collections.deque(node for node in sources if node in urgent)
    # This one is a stack, so that a chain of nodes stays together.
    later = [node for node in reversed(sources) if node not in urgent]
    order = []
    while first or later:
        order.append(first.popleft() if first else later.pop())
        for consumer in consumers[order[-1]]:
            inputs_pending[consumer] -= 1
            if not inputs_pending[consumer]:
                (first if consumer in urgent else later).append(consumer)
    return order


def _broadcast_while_loading(subgraph: Graph) -> Graph:
    """The UBFuse form of a subgraph, in which broadcasts on the vector side are merged into loads.

    Nddma is CANN's name for a load that broadcasts. Load → Broadcast becomes Nddma, and
    Load → Cast → Broadcast becomes Nddma → Cast.
    """
    graph = subgraph.copy(f"{subgraph.name}_ub")
    if graph.has_cube:
        return graph
    consumers = graph.consumers()
    replaced: dict[Node, Node] = {}
    for load in [node for node in graph.nodes if node.op == "Load"]:
        chain = [load]
        for op in ("Cast", "Broadcast"):
            if [consumer.op for consumer in consumers[chain[-1]]] == [op]:
                chain += consumers[chain[-1]]
        if chain[-1].op != "Broadcast":
            continue
        broadcast = chain.pop()
        strides = load.layout.along(broadcast.layout.axis).strides
        for node in chain:
            node.layout, node.loops = broadcast.layout, broadcast.loops
        load.op, load.layout = "Nddma", dataclasses.replace(broadcast.layout, strides=strides)
        replaced[broadcast] = chain[-1]
    for node in graph.nodes:
        node.inputs = tuple(replaced.get(source, source) for source in node.inputs)
    return Graph(graph.name, graph.axes, (node for node in graph.nodes if node not in replaced))


def _broadcasts_a_tensor(graph: Graph) -> bool:
    """Whether a vector subgraph still broadcasts a non-scalar, which UBFuse cannot do."""
    sources = [node.inputs[0] for node in graph.nodes if node.op == "Broadcast"]
    return not graph.has_cube and any(n != 1 for node in sources for n in node.layout.repeats)
