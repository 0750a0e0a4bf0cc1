"""Upstream's cube/vector partitioner. Plain Python; every pass is linear in the graph."""

import collections
import dataclasses
import enum
from collections.abc import Iterable

from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Node


class Template(enum.StrEnum):
    """How the cube's result reaches the vector code."""

    Fixpip = "Fixpip"  # there is none: the cube writes the result itself
    Common = "Common"  # through a Workspace in global memory
    UBFuse = "UBFuse"  # tile by tile, while it is on chip


@dataclasses.dataclass(frozen=True)
class Task:
    """One way to run a graph. The vector subgraphs are listed first, but the cube runs first."""

    template: Template
    graphs: list[Graph]


def partition(graph: Graph) -> list[Task]:
    """The alternative schedules of `graph`, which is left as it is.

    Returns:
        Nothing if it has no cube node. [Fixpip] if it stays in one piece. Else [UBFuse, Common],
        or [Common] if a Broadcast cannot be done while loading.

    Raises:
        ValueError: If a Data is read by anything but a Load, a node leads to no Output, or the
            cube and its consumers share a computation, so that they cannot be separated.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"partition takes a Graph; got {type(graph).__name__}")
    if not graph.has_cube:
        return []
    _check_reads(graph)
    work = graph.copy()
    sinks = [node for node in work.nodes if node.op in ("Output", "Workspace") and node.inputs]
    work, cube_loads = _cut(work)
    work, original_names = _split_shared_inputs(work)
    _fill_layouts(work)
    if cube_loads:
        starts = {*cube_loads, *sinks}
        parts = _components(work, [node for node in work.nodes if node in starts])
    else:
        parts = _components(work, sorted(sinks, key=lambda node: node.name))
    for part in parts:
        _restore_names(part, original_names)
        _check_separated(part, cube_loads)
    if len(parts) == 1:
        return [Task(Template.Fixpip, [Graph(f"{graph.name}_0", graph.axes, parts[0])])]

    common = _ordered(graph, parts)
    on_chip = [_broadcast_while_loading(subgraph) for subgraph in common]
    tasks = [Task(Template.UBFuse, on_chip), Task(Template.Common, common)]
    return tasks[1:] if any(map(_broadcasts_a_tensor, on_chip)) else tasks


def _check_reads(graph: Graph) -> None:
    for node in graph.nodes:
        for source in node.inputs:
            if source.op == "Data" and node.op != "Load":
                raise ValueError(
                    f"Data {source.name!r} is read by the {node.op} {node.name!r}; "
                    "only a Load may read a Data"
                )


def _cut(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """Routes each cube's result through a Workspace, unless it is simply stored once.

    Also returns, for each cube that was cut, the Load that reads its result back.
    """
    consumers, nodes = graph.consumers(), []
    loads: dict[Node, Node] = {}
    for node in graph.nodes:
        node.inputs = tuple(loads.get(source, source) for source in node.inputs)
        nodes.append(node)
        readers = consumers[node]
        if node.kind != "cube" or [reader.op for reader in readers] in ([], ["Store"]):
            continue
        name, dtype, loops = node.name, node.dtype, readers[0].loops or node.loops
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

    Also returns the original name of each copy.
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
    for load in graph.nodes:
        for data in load.inputs:
            if data.op == "Data" and not data.layout.axis:
                data.dtype, data.layout, data.loops = load.dtype, load.layout, load.loops


def _components(graph: Graph, starts: Iterable[Node]) -> list[list[Node]]:
    """The nodes connected with each start, whatever the direction of the edges, in graph order."""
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
            raise ValueError(f"the {node.op} {node.name!r} is connected with no Output")
        part_of[node].append(node)
    return parts


def _restore_names(part: list[Node], original_names: dict[Node, str]) -> None:
    present = {node.name for node in part if node not in original_names}
    for node in part:
        if node in original_names:
            node.name = original_names[node]
            if node.name in present:
                raise ValueError(
                    f"the input {node.name!r} cannot be split: something else, such as a shared "
                    "computation, connects its cube side with its vector side"
                )


def _check_separated(part: list[Node], cube_loads: dict[Node, Node]) -> None:
    members = set(part)
    for node in part:
        if cube_loads.get(node) in members:
            raise ValueError(
                f"{node.name!r} cannot be separated from its consumers: they share a computation "
                "that also feeds it"
            )


def _ordered(graph: Graph, parts: list[list[Node]]) -> list[Graph]:
    """The components as graphs over the axes that they use, those with a cube last."""
    position = {name: i for i, name in enumerate(graph.axes)}
    subgraphs = []
    for number, part in enumerate(parts):
        cubes = [node for node in part if node.kind == "cube"]
        used = {name for node in cubes or part for name in (*node.loops, *node.layout.axis)}
        axes = {name: graph.axes[name] for name in sorted(used, key=position.__getitem__)}
        subgraph = Graph(f"{graph.name}_{number}", axes, part)
        if not cubes:
            subgraph.nodes = _cube_readers_first(subgraph)
        subgraphs.append(subgraph)
    return sorted(subgraphs, key=lambda subgraph: subgraph.has_cube)


def _cube_readers_first(graph: Graph) -> list[Node]:
    """A topological order in which what descends from a Workspace comes as soon as it can."""
    consumers = graph.consumers()
    urgent: set[Node] = set()
    for node in graph.nodes:
        if node.op == "Workspace" or not urgent.isdisjoint(node.inputs):
            urgent.add(node)
    missing = {node: len(node.inputs) for node in graph.nodes}
    sources = [node for node in graph.nodes if not node.inputs]
    first = collections.deque(node for node in sources if node in urgent)
    later = [node for node in reversed(sources) if node not in urgent]  # a stack: chains stay whole
    order = []
    while first or later:
        order.append(first.popleft() if first else later.pop())
        for reader in consumers[order[-1]]:
            missing[reader] -= 1
            if not missing[reader]:
                (first if reader in urgent else later).append(reader)
    return order


def _broadcast_while_loading(subgraph: Graph) -> Graph:
    """A copy in which Load → [Cast →] Broadcast is Nddma [→ Cast], on the vector side."""
    graph = subgraph.copy(f"{subgraph.name}_ub")
    if graph.has_cube:
        return graph
    consumers = graph.consumers()
    replaced: dict[Node, Node] = {}
    for load in [node for node in graph.nodes if node.op == "Load"]:
        chain = [load]
        for op in ("Cast", "Broadcast"):
            if [reader.op for reader in consumers[chain[-1]]] == [op]:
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
    sources = [node.inputs[0] for node in graph.nodes if node.op == "Broadcast"]
    return not graph.has_cube and any(n != 1 for node in sources for n in node.layout.repeats)
