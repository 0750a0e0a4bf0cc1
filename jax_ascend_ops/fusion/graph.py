"""The graph that the partitioner works on, modelled on CANN's. This module needs no JAX."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from jax_ascend_ops.fusion import drawing
from jax_ascend_ops.fusion.nodes import Layout, Node, NodeKind, as_tuple, consumers_of, widened


class Graph:
    """A DAG of named nodes over named axes: Data → Load → compute → Store → Output.

    Each builder method appends one node and returns it. Its `name` must be new to the graph, and
    its inputs must be nodes of the graph. A `dtype` or `layout` that is left out is copied from the
    first input that is not a Scalar. A graph prints as a listing, and draws itself in a notebook.

    Args:
        name: The title of its listing and drawing.
        axes: The size of each axis, by name.
        nodes: The nodes to start with, in topological order.

    Attributes:
        name: As given.
        axes: As given.
        nodes: All nodes, in topological order.
    """

    def __init__(self, name: str, axes: Mapping[str, int], nodes: Iterable[Node] = ()) -> None:
        try:
            self.axes = {axis: widened(size) for axis, size in dict(axes).items()}
        except (TypeError, ValueError):
            raise TypeError(f"axes must map names to sizes; got {axes!r}") from None
        self.name, self.nodes = name, list(as_tuple("nodes", nodes))
        for node in self.nodes:
            if not isinstance(node, Node):
                raise TypeError(f"nodes must hold only nodes; got {node!r}")
        self._members = set(self.nodes)
        self._ops_by_name = {node.name: node.op for node in self.nodes}

    def layout(self, *axis: str, broadcast: Collection[str] = ()) -> Layout:
        """The layout of a contiguous row-major tensor over some of the graph's axes.

        Args:
            *axis: The names of the axes, outermost first.
            broadcast: The axis, or axes, along which the tensor has extent 1.

        Raises:
            ValueError: If the graph has no such axis.
        """
        broadcast = (broadcast,) if isinstance(broadcast, str) else as_tuple("broadcast", broadcast)
        self._check_axes((*axis, *broadcast))
        return Layout.dense(axis, (1 if name in broadcast else self.axes[name] for name in axis))

    def data(
        self,
        name: str,
        dtype: object = None,
        layout: Layout | None = None,
        *,
        index: int | None = None,
    ) -> Node:
        """Adds a Data node: an argument of the graph, in global memory.

        Args:
            name: The node's name.
            dtype: Its dtype.
            layout: Its layout. If None, `partition` copies the layout and dtype of its first Load.
            index: Its position among the arguments.
        """
        return self._add(name, "Data", None, (), dtype, layout, index=index)

    def scalar(self, name: str, value: object, dtype: object = None) -> Node:
        """Adds a Scalar node: the constant `value`, of type `dtype`."""
        return self._add(name, "Scalar", None, (), dtype, None, value=value)

    def load(
        self,
        name: str,
        source: Node,
        layout: Layout | None = None,
        *,
        dtype: object = None,
        offset: int | None = None,
    ) -> Node:
        """Adds a Load node, which copies a tensor from global memory to the chip.

        Args:
            name: The node's name.
            source: A Data or Workspace node.
            layout: The layout in which the tensor is read.
            dtype: Its dtype.
            offset: The element of `source` at which it starts.
        """
        return self._add(name, "Load", "load", (source,), dtype, layout, offset=offset)

    def matmul(
        self,
        name: str,
        x1: Node,
        x2: Node,
        layout: Layout,
        *,
        bias: Node | None = None,
        dtype: object = None,
        transpose_x1: bool = False,
        transpose_x2: bool = False,
        has_relu: bool = False,
        precision: object = None,
    ) -> Node:
        """Adds a cube node, y = x1 @ x2 + bias. Shapes are not checked.

        Its op is MatMul or MatMulBias, with the prefix Batch if it has batch axes.

        Args:
            name: The node's name.
            x1: The left operand.
            x2: The right operand.
            layout: The result's layout. Those of its axes that both operands have are batch axes.
            bias: A row to add to the product.
            dtype: The result's dtype. By default that of `bias`, or else that of `x2`.
            transpose_x1: Whether to swap the last two axes of `x1` first.
            transpose_x2: Whether to swap the last two axes of `x2` first.
            has_relu: Whether the result is max(y, 0).
            precision: As for `jax.lax.dot_general`.
        """
        inputs = (x1, x2) if bias is None else (x1, x2, bias)
        self._check_inputs(name, inputs)
        self._check_layout(name, layout)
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
        dtype: object = None,
        layout: Layout | None = None,
        **attributes: object,
    ) -> Node:
        """Adds an elementwise node.

        Args:
            name: The node's name.
            op: The operation, such as "Add" or "Cast".
            *inputs: Its operands; at least one.
            dtype: The result's dtype.
            layout: The result's layout.
            **attributes: The operation's parameters.

        Raises:
            ValueError: If there are no inputs, or `op` has a builder method of its own.
        """
        if op in ("Data", "Scalar", "Load", "Broadcast", "Store", "Output", "Workspace"):
            raise ValueError(f"{op} is not elementwise; add {name!r} with Graph.{op.lower()}")
        if not inputs:
            raise ValueError(f"{name!r} needs at least one input")
        return self._add(name, op, "elementwise", inputs, dtype, layout, **attributes)

    def broadcast(self, name: str, x: Node, layout: Layout) -> Node:
        """Adds a Broadcast node, which repeats `x` until it fills `layout`."""
        return self._add(name, "Broadcast", "broadcast", (x,), None, layout)

    def store(self, name: str, x: Node, *, offset: int | None = None) -> Node:
        """Adds a Store node, which copies a tensor from the chip to global memory.

        Args:
            name: The node's name.
            x: The tensor. Its destination is the Output or Workspace that is given this node.
            offset: The element of the destination at which it starts.
        """
        return self._add(name, "Store", "store", (x,), None, None, offset=offset)

    def output(self, name: str, store: Node, *, index: int | None = None) -> Node:
        """Adds an Output node: a result of the graph, in global memory.

        Args:
            name: The node's name.
            store: The Store that writes it.
            index: Its position among the results.
        """
        return self._add(name, "Output", None, (store,), None, None, index=index)

    def workspace(self, name: str, store: Node | None = None, *, dtype: object = None) -> Node:
        """Adds a Workspace node: a temporary buffer in global memory.

        Args:
            name: The buffer's name. Workspace nodes may share a name, and then stand for the same
                buffer, although no edge joins them.
            store: The Store that writes it, or None for a node from which it is read.
            dtype: Its dtype.
        """
        return self._add(name, "Workspace", None, () if store is None else (store,), dtype, None)

    def consumers(self) -> dict[Node, list[Node]]:
        """Maps each node to the nodes that read it. One that reads it twice is listed twice."""
        return consumers_of(self.nodes)

    def find_data(self, index: int) -> Node | None:
        """The first Data node with this `index`, or None if there is none."""
        indexed = (node for node in self.nodes if node.op == "Data" and node.index is not None)
        return next((node for node in indexed if node.index == index), None)

    @property
    def has_cube(self) -> bool:
        """Whether the graph contains a matmul."""
        return any(node.kind == "cube" for node in self.nodes)

    def copy(self, name: str | None = None) -> "Graph":
        """A copy that shares no node with this graph. It keeps the name unless given another."""
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            inputs, attributes = tuple(copies[x] for x in node.inputs), dict(node.attributes)
            copies[node] = dataclasses.replace(node, inputs=inputs, attributes=attributes)
        return Graph(name or self.name, self.axes, copies.values())

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self.axes.items())
        return "\n  ".join([f"{self.name}({axes})", *map(repr, self.nodes)])

    def _repr_svg_(self) -> str:
        return drawing.svg(self.name, self.nodes)

    def _add(
        self,
        name: str,
        op: str,
        kind: NodeKind | None,
        inputs: tuple[Node, ...],
        dtype: object,
        layout: Layout | None,
        /,
        **attributes: object,
    ) -> Node:
        if name in self._ops_by_name and not op == self._ops_by_name[name] == "Workspace":
            raise ValueError(f"graph {self.name!r} already has a node named {name!r}")
        self._check_inputs(name, inputs)
        tensors = [node for node in inputs if node.op != "Scalar"] or inputs
        if layout is None:
            layout = tensors[0].layout if tensors else Layout()
        if dtype is None and tensors:
            dtype = tensors[0].dtype
        self._check_layout(name, layout)
        given = {key: value for key, value in attributes.items() if value is not None}
        node = Node(name, op, kind, inputs, dtype, layout, layout.axis, given)
        self.nodes.append(node)
        self._members.add(node)
        self._ops_by_name[name] = op
        return node

    def _check_inputs(self, name: str, inputs: Iterable[object]) -> None:
        for source in inputs:
            if not isinstance(source, Node):
                raise TypeError(f"the inputs of {name!r} must be nodes; got {source!r}")
            if source not in self._members:
                raise ValueError(f"{name!r} reads {source.name!r}, which is not in {self.name!r}")

    def _check_layout(self, name: str, layout: object) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"the layout of {name!r} must be a Layout; got {layout!r}")
        self._check_axes(layout.axis)

    def _check_axes(self, axis: Iterable[str]) -> None:
        for name in axis:
            if name not in self.axes:
                raise ValueError(f"graph {self.name!r} has axes {list(self.axes)}, not {name!r}")
