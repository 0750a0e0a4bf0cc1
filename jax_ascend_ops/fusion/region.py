"""A region of a traced program, and the graph that it becomes."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ascend_ops.fusion import primitives, rules
from jax_ascend_ops.fusion.execution import Work
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioner import Template
from jax_ascend_ops.fusion.program import Step, Value, flatten


@dataclasses.dataclass(eq=False)
class Member:
    """A step of an epilogue. A call keeps its derivative in `step`, and is inlined in `body`."""

    step: Step
    body: list[Step]
    results: list[Value]

    @classmethod
    def of(cls, step: Step) -> "Member":
        if step.body is None:
            return cls(step, [step], step.outputs)
        inlined = flatten(step.body, step.inputs, every_call=True)
        return cls(step, inlined.steps, inlined.outputs)


class Region:
    """One matmul and its epilogue.

    Attributes:
        inputs: The arrays that it reads, by the index of their Data.
        outputs: The arrays that it writes, by the index of their Output.
        product_steps: The user's own steps from `inputs` to the matmul's result.
        epilogue_steps: And from `inputs` and that result to `outputs`.
        work: The graph, partitioned.
    """

    def __init__(
        self,
        dot: Step,
        members: Sequence[Member],
        outputs: list[Value],
        fused: set[Step],
        template: Template | None,
    ) -> None:
        """`fused` holds the steps of all regions, which this one must not repeat."""
        self._builder = _GraphBuilder(dot, members, fused)
        self._template = template
        self.product, self.outputs = dot.outputs[0], outputs
        self.inputs = list(self._builder.data)
        self.product_steps = [*self._builder.transposes, dot]
        self.epilogue_steps = [*self._builder.absorbed, *(member.step for member in members)]
        self.work = Work.of(self._builder.graph_of(outputs), template)

    @functools.cached_property
    def keeping_product(self) -> "Region":
        """The same region with the matmul's result among its outputs, for a derivative."""
        if self.product in self.outputs:
            return self
        region = copy.copy(self)
        region.outputs = [*self.outputs, self.product]
        region.work = Work.of(self._builder.graph_of(region.outputs), self._template)
        return region


# For each axis of a value whose extent is not 1, the result's axis that it lies along.
_Placement = tuple[str, ...]


class _GraphBuilder:
    """Makes one Load for each use of an input, and folds views and casts of inputs into it."""

    def __init__(self, dot: Step, members: Sequence[Member], fused: set[Step]) -> None:
        self.data: dict[Value, Node] = {}
        self.transposes: list[Step] = []
        self.absorbed: dict[Step, None] = {}  # an ordered set
        self._fused = fused
        self._inlined = {s for m in members if m.step.body is not None for s in m.body}
        self._tiles: dict[Value, Node] = {}
        self._shared_sides: dict[tuple[Value, _Placement], Node] = {}

        self._tiles[dot.outputs[0]] = self._cube(dot)
        everywhere = _long(self._full.axis, self._full.repeats)
        for member in members:
            for step in member.body:
                if any(value in self._tiles for value in step.inputs):
                    self._tiles[step.outputs[0]] = self._vector(step, everywhere)
            nodes = [self._tiles[value] for value in member.results]
            self._tiles.update(zip(member.step.outputs, nodes, strict=True))
            # An operand that only a call's derivative reads must reach the region too.
            for value in member.step.inputs if member.step.body is not None else ():
                if not (
                    value in self._tiles or value.is_literal or value.producer in self.absorbed
                ):
                    self._data(value)

    def graph_of(self, outputs: Sequence[Value]) -> Graph:
        graph = Graph("region", self._graph.axes, self._graph.nodes)
        for index, value in enumerate(outputs):
            graph.output(
                f"output{index}", graph.store(f"store{index}", self._tiles[value]), index=index
            )
        needed = {node for node in graph.nodes if node.op == "Output"}
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(node.inputs)
        return Graph(graph.name, graph.axes, (node for node in graph.nodes if node in needed))

    def _name(self, stem: str) -> str:
        return f"{stem}_{len(self._graph.nodes)}"

    def _cube(self, dot: Step) -> Node:
        operands = []
        axes: dict[str, Any] = {}
        for value, form, free in zip(dot.inputs, rules.matmul_forms(dot), "mn", strict=True):
            assert form is not None
            groups = [
                _axes(free, value.aval.ndim - form.batch - form.depth),
                _axes("k", form.depth),
            ]
            names = _axes("b", form.batch) + sum(groups[:: -1 if form.depth_first else 1], ())
            axes.update(zip(names, value.aval.shape, strict=True))
            operands.append(self._before_transpose(value, names, form.batch, groups))
        result_axes = [name for letter in "bmn" for name in axes if name[0] == letter]
        self._graph = Graph("region", {name: axes[name] for name in (*result_axes, *axes)})
        self._full = self._graph.layout(*result_axes)
        x1, x2 = (self._load(value, self._graph.layout(*names)) for value, names in operands)
        return self._graph.matmul(
            "matmul",
            x1,
            x2,
            self._full,
            dtype=dot.outputs[0].aval.dtype,
            transpose_x1=x1.layout.axis[-1][0] != "k",
            transpose_x2=x2.layout.axis[-1][0] != "n" and any(a[0] == "n" for a in axes),
            precision=dot.equation.params["precision"],
        )

    def _before_transpose(
        self, value: Value, names: tuple[str, ...], batch: int, groups: list[tuple[str, ...]]
    ) -> tuple[Value, tuple[str, ...]]:
        """The operand before a transpose that the cube can do itself, and that array's axes."""
        step = value.producer
        if step is None or step.name != "transpose":
            return value, names
        order = np.argsort(step.equation.params["permutation"])
        source_names = tuple(names[i] for i in order)
        if source_names not in [names[:batch] + a + b for a, b in (groups, groups[::-1])]:
            return value, names
        self.transposes.append(step)
        return step.inputs[0], source_names

    def _data(self, value: Value) -> Node:
        if value not in self.data:
            index = len(self.data)
            self.data[value] = self._graph.data(f"data{index}", value.aval.dtype, index=index)
        return self.data[value]

    def _load(self, value: Value, layout: Layout) -> Node:
        data = self._data(value)
        return self._graph.load(self._name("load"), data, layout)

    def _vector(self, step: Step, placement: _Placement) -> Node:
        """An elementwise step, on whole tiles. Operands have its rank, or are scalars."""
        result = step.outputs[0].aval
        operands = [
            self._operand(x, _narrowed(placement, result.shape, x.aval.shape, range(x.aval.ndim)))
            for x in step.inputs
        ]
        op, params = primitives.op_of(step.name), step.equation.params
        if op == "Cast" and operands[0].op == "Scalar" and result.dtype in primitives.FLOATS:
            return self._scalar(operands[0].attributes["value"], result.dtype)
        if op in primitives.IDENTITIES or (op == "Cast" and operands[0].dtype == result.dtype):
            return operands[0]
        node = self._graph.vector(
            self._name(op.lower()), op, *operands, dtype=result.dtype, layout=self._full
        )
        node.attributes = {} if op == "Cast" else dict(params)
        return node

    def _scalar(self, value: Any, dtype: np.dtype) -> Node:
        with np.errstate(over="ignore"):
            return self._graph.scalar(
                self._name("scalar"), np.asarray(value).astype(dtype)[()], dtype
            )

    def _operand(self, value: Value, placement: _Placement) -> Node:
        if value in self._tiles:
            return self._tiles[value]
        if value.is_literal:
            return self._scalar(value.constant, value.aval.dtype)
        step = value.producer
        if step is not None and (step in self._inlined or self._absorbs(step)):
            node = self._through(step, placement)
            if step not in self._inlined:
                self.absorbed.setdefault(step)
            return node
        repeats = [self._graph.axes[name] if name in placement else 1 for name in self._full.axis]
        load = self._load(value, Layout.dense(self._full.axis, repeats))
        if load.layout == self._full:
            return load
        return self._graph.broadcast(self._name("broadcast"), load, self._full)

    def _through(self, step: Step, placement: _Placement) -> Node:
        """A step that does not depend on the matmul."""
        source, result = step.inputs[0], step.outputs[0]
        if step.name == "broadcast_in_dim":
            axes = step.equation.params["broadcast_dimensions"]
            placement = _narrowed(placement, result.aval.shape, source.aval.shape, axes)
        if rules.is_view(step):
            return self._operand(source, placement)
        if (result, placement) not in self._shared_sides:
            self._shared_sides[result, placement] = self._vector(step, placement)
        return self._shared_sides[result, placement]

    def _absorbs(self, step: Step) -> bool:
        if step.name != "convert_element_type":
            return rules.is_view(step)
        exists = step in self._fused or step.outputs[0] in self.data
        return not exists and rules.elementwise_obstacle(step) is None


def _axes(letter: str, count: int) -> tuple[str, ...]:
    return (letter,) if count == 1 else tuple(f"{letter}{i}" for i in range(count))


def _long(names: Sequence[Any], shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(name for name, extent in zip(names, shape, strict=True) if extent != 1)


def _narrowed(placement: _Placement, shape: Any, source_shape: Any, axes: Any) -> _Placement:
    """The placement of a source that is broadcast to `shape`, its own axes becoming `axes`."""
    lies_along = dict(zip(_long(range(len(shape)), shape), placement, strict=True))
    return tuple(lies_along[axis] for axis in _long(axes, source_shape))
