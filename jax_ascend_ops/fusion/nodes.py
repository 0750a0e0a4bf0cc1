"""The parts of a `Graph`: nodes, and the layouts of their tensors. This module needs no JAX."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

# The unit that executes a node. In CANN's terms "cube" is the matrix unit, and "elementwise" and
# "broadcast" nodes run on the vector unit.
NodeKind: TypeAlias = Literal["load", "store", "cube", "elementwise", "broadcast"]


def as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    try:
        items = iter(value)
    except TypeError:
        raise TypeError(f"{name} must be a sequence; got {value!r}") from None
    return tuple(items)


def widened(size: Any) -> Any:
    """A NumPy integer as a Python one, which cannot overflow. A symbolic size is left as it is."""
    return int(size) if isinstance(size, numbers.Integral) else size


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape and strides of a tensor, over named axes. An empty layout means "not known yet".

    Attributes:
        axis: The names of the tensor's axes, outermost first.
        repeats: The extent along each axis; 1 where the tensor is broadcast.
        strides: The stride along each axis, in elements; 0 where the tensor is broadcast.

    Raises:
        ValueError: If the three differ in length.
    """

    axis: tuple[str, ...] = ()
    repeats: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", as_tuple("axis", self.axis))
        for name in ("repeats", "strides"):
            object.__setattr__(self, name, tuple(map(widened, as_tuple(name, getattr(self, name)))))
        if not len(self.axis) == len(self.repeats) == len(self.strides):
            raise ValueError(f"axis, repeats and strides must have the same length; got {self}")

    @classmethod
    def dense(cls, axis: Iterable[str], repeats: Iterable[int]) -> "Layout":
        """The layout of a contiguous row-major tensor.

        Args:
            axis: The names of its axes, outermost first.
            repeats: Its extent along each. An axis of extent 1 gets stride 0.
        """
        axis, extents = as_tuple("axis", axis), tuple(map(widened, as_tuple("repeats", repeats)))
        if any(extent is None or isinstance(extent, str) for extent in extents):
            raise TypeError(f"the extents of axes {axis} must be integers; got repeats {extents}")
        strides, stride = [], 1
        for extent in reversed(extents):
            strides.append(0 if extent == 1 else stride)
            # An empty axis is skipped, because a stride of 0 would mean "broadcast".
            stride = stride if extent == 0 else stride * extent
        return cls(axis, extents, tuple(reversed(strides)))

    def along(self, axis: Iterable[str]) -> "Layout":
        """The layout of the same tensor over other axes.

        Args:
            axis: The new axes. The tensor is broadcast along any that it does not have.
        """
        axis = as_tuple("axis", axis)
        repeats = dict(zip(self.axis, self.repeats, strict=True))
        strides = dict(zip(self.axis, self.strides, strict=True))
        return Layout(
            axis, tuple(repeats.get(a, 1) for a in axis), tuple(strides.get(a, 0) for a in axis)
        )

    @property
    def stored(self) -> tuple[int, ...]:
        """The tensor's shape in memory: `repeats`, with 1 wherever the stride is 0."""
        pairs = zip(self.repeats, self.strides, strict=True)
        return tuple(1 if stride == 0 else extent for extent, stride in pairs)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An operation and its result tensor. Nodes are compared by identity, not by name.

    Create nodes with the methods of `Graph`.

    Attributes:
        name: The name in listings and drawings.
        op: The operation: "Data", "Load", "MatMul", "Add", ...
        kind: CANN's compute class: "load", "store", "cube" (a matmul), "elementwise" or
            "broadcast". It is None for Data, Scalar, Output and Workspace, which compute nothing.
        inputs: The nodes whose results it reads.
        dtype: The result's dtype. The partitioner only copies it, so any value will do.
        layout: The result's layout.
        loops: The axes that it loops over.
        attributes: The operation's parameters, such as `index`, `offset` or `transpose_x1`.
    """

    name: str
    op: str
    kind: NodeKind | None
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


def consumers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Maps each node to the nodes that read it, with one entry for each edge."""
    consumers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in node.inputs:
            consumers[source].append(node)
    return consumers
