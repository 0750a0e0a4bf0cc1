"""The graph that the partitioner works on. Plain Python: sizes and dtypes are only carried."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jax_ascend_ops.fusion import drawing


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a tensor lies along named axes. With no axes it is not known yet.

    Attributes:
        axis: The names of its axes, outermost first.
        repeats: Its extent along each; 1 where it is broadcast.
        strides: Elements between neighbours along each; 0 where it is broadcast.
    """

    axis: tuple[str, ...] = ()
    repeats: tuple[Any, ...] = ()
    strides: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        for name in ("axis", "repeats", "strides"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not len(self.axis) == len(self.repeats) == len(self.strides):
            raise ValueError(f"axis, repeats and strides must be of one length; got {self}")

    @classmethod
    def dense(cls, axis: Iterable[str], repeats: Iterable[Any]) -> "Layout":
        """Row-major, with no gaps."""
        extents, strides, stride = tuple(repeats), [], 1
        for extent in reversed(extents):
            strides.append(0 if extent == 1 else stride)
            stride = stride if extent == 0 else stride * extent  # 0 would read as a broadcast
        return cls(tuple(axis), extents, tuple(reversed(strides)))

    def along(self, axis: Iterable[str]) -> "Layout":
        """The same tensor over `axis`, broadcast along those that it lacks."""
        axis = tuple(axis)
        repeats = dict(zip(self.axis, self.repeats, strict=True))
        strides = dict(zip(self.axis, self.strides, strict=True))
        return Layout(
            axis, tuple(repeats.get(a, 1) for a in axis), tuple(strides.get(a, 0) for a in axis)
        )

    @property
    def stored(self) -> tuple[Any, ...]:
        """The extents in memory: 1 wherever the stride is 0."""
        pairs = zip(self.repeats, self.strides, strict=True)
        return tuple(1 if stride == 0 else extent for extent, stride in pairs)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An operation and the tensor that it gives. Nodes are told apart by identity, not by name.

    Attributes:
        op: "Data", "Load", "MatMul", "Add", ...
        kind: The compute class: "load", "store", "cube", "elementwise" or "broadcast"; None for
            Data, Scalar, Output and Workspace.
        loops: The axes that it loops over.
        attributes: Whatever else it needs, such as `index`, `offset` or `transpose_x1`.
    """

    name: str
    op: str
    kind: str | None
    inputs: tuple["Node", ...]
    dtype: Any
    layout: Layout
    loops: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def index(self) -> int | None:
        """The position of a Data among the arguments, or of an Output among the results."""
        return self.attributes.get("index")

    def __repr__(self) -> str:
        arguments = [node.name for node in self.inputs]
        arguments += [
            f"{key}={value}" for key, value in self.attributes.items() if value is not None
        ]
        extents = ", ".join(map("{}={}".format, self.layout.axis, self.layout.repeats))
        return f"{self.name}: {self.dtype or ''}[{extents}] = {self.op}({', '.join(arguments)})"


class Graph:
    """A DAG of named nodes over named axes: Data → Load → compute → Store → Output.

    Each builder method appends one node and returns it. A `dtype` or `layout` that is left out is
    that of the node's first input. A graph prints as a listing, and draws itself in a notebook.

    Attributes:
        axes: The size of each axis, by name.
        nodes: In an order in which each node follows its inputs.
    """

    def __init__(self, name: str, axes: Mapping[str, Any], nodes: Iterable[Node] = ()) -> None:
        self.name, self.axes, self.nodes = name, dict(axes), list(nodes)
        self._members = set(self.nodes)
        self._ops_by_name = {node.name: node.op for node in self.nodes}

    def layout(self, *axis: str, broadcast: Collection[str] = ()) -> Layout:
        """A row-major tensor over these axes, of extent 1 along those in `broadcast`."""
        broadcast = (broadcast,) if isinstance(broadcast, str) else broadcast
        self._check_axes((*axis, *broadcast))
        return Layout.dense(axis, (1 if name in broadcast else self.axes[name] for name in axis))

    def data(
        self,
        name: str,
        dtype: Any = None,
        layout: Layout | None = None,
        *,
        index: int | None = None,
    ) -> Node:
        """An argument in global memory. With no layout, it gets that of its first Load."""
        return self._add(name, "Data", None, (), dtype, layout, index=index)

    def scalar(self, name: str, value: Any, dtype: Any = None) -> Node:
        """A constant."""
        return self._add(name, "Scalar", None, (), dtype, None, value=value)

    def load(
        self,
        name: str,
        source: Node,
        layout: Layout | None = None,
        *,
        dtype: Any = None,
        offset: int | None = None,
    ) -> Node:
        """Reads a Data or a Workspace, from element `offset` on."""
        return self._add(name, "Load", "load", (source,), dtype, layout, offset=offset)

    def matmul(
        self,
        name: str,
        x1: Node,
        x2: Node,
        layout: Layout,
        *,
        bias: Node | None = None,
        dtype: Any = None,
        transpose_x1: bool = False,
        transpose_x2: bool = False,
        has_relu: bool = False,
        precision: Any = None,
    ) -> Node:
        """op(x1) @ op(x2) + bias, then max(y, 0) with `has_relu`. Shapes are not checked.

        The dtype defaults to the bias's. Result axes that both operands list are batch axes.
        """
        inputs = (x1, x2) if bias is None else (x1, x2, bias)
        self._check_inputs(name, inputs)
        is_batched = len(layout.axis) > 2 and {*layout.axis} & {*x1.layout.axis} & {*x2.layout.axis}
        op = f"{'Batch' if is_batched else ''}MatMul{'' if bias is None else 'Bias'}"
        flags = {"transpose_x1": transpose_x1, "transpose_x2": transpose_x2, "has_relu": has_relu}
        attributes = {key: True for key, is_set in flags.items() if is_set}
        dtype = inputs[-1].dtype if dtype is None else dtype
        return self._add(name, op, "cube", inputs, dtype, layout, precision=precision, **attributes)

    def vector(
        self,
        name: str,
        op: str,
        *inputs: Node,
        dtype: Any = None,
        layout: Layout | None = None,
        **attributes: Any,
    ) -> Node:
        """An elementwise `op`, such as "Add" or "Cast"."""
        if op in ("Data", "Scalar", "Load", "Broadcast", "Store", "Output", "Workspace"):
            raise ValueError(f"{op} is not elementwise; add {name!r} with Graph.{op.lower()}")
        if not inputs:
            raise ValueError(f"{name!r} needs at least one input")
        return self._add(name, op, "elementwise", inputs, dtype, layout, **attributes)

    def broadcast(self, name: str, x: Node, layout: Layout) -> Node:
        """Repeats `x` until it fills `layout`."""
        return self._add(name, "Broadcast", "broadcast", (x,), None, layout)

    def store(self, name: str, x: Node, *, offset: int | None = None) -> Node:
        """Writes `x` to the Output or Workspace that follows, from element `offset` on."""
        return self._add(name, "Store", "store", (x,), None, None, offset=offset)

    def output(self, name: str, store: Node, *, index: int | None = None) -> Node:
        """A result in global memory."""
        return self._add(name, "Output", None, (store,), None, None, index=index)

    def workspace(self, name: str, store: Node | None = None, *, dtype: Any = None) -> Node:
        """A temporary in global memory. Those of one name are one buffer, with no edge between."""
        return self._add(name, "Workspace", None, () if store is None else (store,), dtype, None)

    def consumers(self) -> dict[Node, list[Node]]:
        """For each node those that read it, once for each edge."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                readers[source].append(node)
        return readers

    def find_data(self, index: int) -> Node | None:
        """The Data with that `index`, if there is one."""
        having = (node for node in self.nodes if node.op == "Data" and node.index is not None)
        return next((node for node in having if node.index == index), None)

    @property
    def has_cube(self) -> bool:
        return any(node.kind == "cube" for node in self.nodes)

    def copy(self, name: str | None = None) -> "Graph":
        """A graph that shares no node with this one."""
        twins: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(twins[source] for source in node.inputs)
            twins[node] = dataclasses.replace(node, inputs=inputs, attributes=dict(node.attributes))
        return Graph(name or self.name, self.axes, twins.values())

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self.axes.items())
        return "\n  ".join([f"{self.name}({axes})", *map(repr, self.nodes)])

    def _repr_svg_(self) -> str:
        return drawing.svg(self)

    def _add(
        self,
        name: str,
        op: str,
        kind: str | None,
        inputs: tuple[Node, ...],
        dtype: Any,
        layout: Layout | None,
        /,
        **attributes: Any,
    ) -> Node:
        if name in self._ops_by_name and not op == self._ops_by_name[name] == "Workspace":
            raise ValueError(f"graph {self.name!r} already has a node named {name!r}")
        self._check_inputs(name, inputs)
        tensors = [node for node in inputs if node.op != "Scalar"] or inputs
        if layout is None:
            layout = tensors[0].layout if tensors else Layout()
        if dtype is None and tensors:
            dtype = tensors[0].dtype
        self._check_axes(layout.axis)
        given = {key: value for key, value in attributes.items() if value is not None}
        node = Node(name, op, kind, inputs, dtype, layout, layout.axis, given)
        self.nodes.append(node)
        self._members.add(node)
        self._ops_by_name[name] = op
        return node

    def _check_inputs(self, name: str, inputs: Iterable[Any]) -> None:
        for source in inputs:
            if not isinstance(source, Node):
                raise TypeError(f"the inputs of {name!r} must be nodes; got {source!r}")
            if source not in self._members:
                raise ValueError(f"{name!r} reads {source.name!r}, which is not in {self.name!r}")

    def _check_axes(self, axis: Iterable[str]) -> None:
        for name in axis:
            if name not in self.axes:
                raise ValueError(f"graph {self.name!r} has axes {list(self.axes)}, not {name!r}")
