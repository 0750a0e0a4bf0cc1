"""A region of a traced program, and its translation into a `Graph`."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from jax.extend.core import primitives

from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioned import FusionTiling, PartitionedGraph
from jax_ascend_ops.fusion.partitioner import Template
from jax_ascend_ops.fusion.tracing import rules
from jax_ascend_ops.fusion.tracing.operands import MatmulOperands, Operand, matmul_operands
from jax_ascend_ops.fusion.tracing.program import Step, Value, flatten

_Axes: TypeAlias = tuple[str, ...]
_Label = TypeVar("_Label")


@dataclasses.dataclass(eq=False)
class EpilogueStep:
    """A step of an epilogue, in the two forms that are needed of a wrapper.

    Attributes:
        step: As the user wrote it, with its derivative rule.
        inlined: The primitives that it consists of, from which the graph is built.
        results: The values of `inlined` that correspond to `step.outputs`.
    """

    step: Step
    inlined: list[Step]
    results: list[Value]

    @classmethod
    def of(cls, step: Step) -> "EpilogueStep":
        if not step.is_wrapper:
            return cls(step, [step], step.outputs)
        body = flatten(step.body, step.inputs, inline_wrappers=True)
        return cls(step, body.steps, body.outputs)


class Region:
    """One matmul, or the two of a gated layer, and the epilogue.

    Args:
        fused: The steps of all regions. This one reads the results of the others from memory.
        fold_outer_ops: Whether the epilogue computes those of its operands that are made of a row
            and a column, instead of reading them.

    Attributes:
        inputs: The values that it reads, in the order of the graph's Data nodes.
        outputs: The values that it writes, in the order of the graph's Output nodes.
        products: The result of each matmul.
        weights: The array from which each matmul loads its x2.
        product_steps: Plain steps that compute `products` from `inputs`.
        epilogue_steps: The user's own steps that compute `outputs` from `products` and `inputs`.
        graph: What the operator runs.
        has_outer_ops: Whether `fold_outer_ops` made a difference.
        declined: Why the region is not in a better form, by the name of that form.
    """

    has_effects = False

    def __init__(
        self,
        dots: Sequence[Step],
        epilogue: Sequence[EpilogueStep],
        outputs: list[Value],
        fused: set[Step],
        template: Template | None,
        *,
        fold_outer_ops: bool = True,
    ) -> None:
        operands = matmul_operands(dots)
        self._builder = _GraphBuilder(dots, operands, epilogue, fused, fold_outer_ops)
        self._template = template
        self.products, self.outputs = [dot.outputs[0] for dot in dots], outputs
        self.inputs = list(self._builder.data_nodes)
        self.weights = [x2.array for x2 in operands.x2s]
        self.product_steps = operands.product_steps
        self.epilogue_steps = [*self._builder.folded_steps, *(each.step for each in epilogue)]
        self.graph = PartitionedGraph.of(self._builder.build(outputs), template)
        self.has_outer_ops = self._builder.has_outer_ops
        self.declined: dict[str, str] = {}

    @property
    def product_traffic(self) -> int:
        """The bytes that Common moves and UBFuse does not.

        Common writes each product and reads it back. If it is a result, UBFuse writes it too.
        """
        return sum(map(self._traffic_of, self.products))

    def traffic_saved(self, tiling: FusionTiling) -> int:
        """The part of `product_traffic` that is avoided when the region runs with this tiling."""
        if tiling.kernel_tiling is None or tiling.template is not Template.UBFuse:
            return 0
        by_xla = self._traffic_of(self.products[0]) if tiling.one_product_reason else 0
        return self.product_traffic - by_xla

    def _traffic_of(self, product: Value) -> int:
        transfers = 1 if product in self.outputs else 2
        return transfers * math.prod(product.aval.shape) * product.aval.dtype.itemsize

    @functools.cached_property
    def with_product_output(self) -> "Region":
        """The same region with the products among its outputs, as a derivative needs them."""
        missing = [product for product in self.products if product not in self.outputs]
        if not missing:
            return self
        region = copy.copy(self)
        region.outputs = [*self.outputs, *missing]
        region.graph = PartitionedGraph.of(self._builder.build(region.outputs), self._template)
        return region


class _GraphBuilder:
    """Translates the steps of a region into nodes, with one Load for each use of an input.

    Every elementwise node has the shape of the product. A smaller operand is described by its
    *varying axes*: for each of its own axes whose extent is not 1, the name of the product's axis
    that it lies along. Those of a bias are ("n",).

    Attributes:
        data_nodes: The Data node of each input, in order.
        folded_steps: Views, casts and outer ops that compute epilogue operands, and have become
            part of the graph. It is a dict for its order, and has no values.
    """

    def __init__(
        self,
        dots: Sequence[Step],
        operands: MatmulOperands,
        epilogue: Sequence[EpilogueStep],
        fused: set[Step],
        fold_outer_ops: bool,
    ) -> None:
        self.data_nodes: dict[Value, Node] = {}
        self.folded_steps: dict[Step, None] = {}
        self.has_outer_ops = False
        self._fold_outer_ops = fold_outer_ops
        self._fused = fused
        self._inside_wrappers = {
            step for each in epilogue if each.step.is_wrapper for step in each.inlined
        }
        self._on_chip: dict[Value, Node] = {}  # The products, and what is computed from them.
        self._computed_operands: dict[tuple[Value, _Axes], Node] = {}

        self._add_matmuls(dots, operands)
        for each in epilogue:
            self._add_epilogue_step(each)

    def build(self, outputs: Sequence[Value]) -> Graph:
        """The graph that stores these values, without the nodes that they do not need."""
        graph = Graph("region", self._graph.axes, self._graph.nodes)
        for index, value in enumerate(outputs):
            store = graph.store(f"store{index}", self._on_chip[value])
            graph.output(f"output{index}", store, index=index)
        needed = {node for node in graph.nodes if node.op == "Output"}
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(node.inputs)
        return Graph(graph.name, graph.axes, (node for node in graph.nodes if node in needed))

    def _add_matmuls(self, dots: Sequence[Step], operands: MatmulOperands) -> None:
        """Creates the graph, over the axes of the matmuls, and adds a cube node for each."""
        self._graph = Graph("region", operands.extents)
        self._product_layout = self._graph.layout(*operands.result_axes)
        x1 = self._add_matmul_load(operands.x1)
        x2s = list(map(self._add_matmul_load, operands.x2s))
        for i, (dot, x2) in enumerate(zip(dots, x2s, strict=True)):
            self._on_chip[dot.outputs[0]] = self._graph.matmul(
                f"matmul{i or ''}",
                x1,
                x2,
                self._product_layout,
                dtype=dot.outputs[0].aval.dtype,
                transpose_x1=x1.layout.axis[-1] in operands.result_axes,
                transpose_x2=bool(operands.columns) and x2.layout.axis[-1] not in operands.columns,
                precision=dot.params["precision"],
            )
        for value in operands.copies_of_x1:
            self._data_node(value)

    def _add_matmul_load(self, operand: Operand) -> Node:
        layout = self._graph.layout(*operand.axes)
        if operand.corner is None:
            return self._add_load(operand.array, layout)
        data = self._data_node(operand.array)
        data.layout = whole = Layout.dense(operand.axes, operand.array.aval.shape)
        offset = sum(i * stride for i, stride in zip(operand.corner, whole.strides, strict=True))
        window = dataclasses.replace(layout, strides=whole.strides)
        return self._graph.load(self._new_name("load"), data, window, offset=offset)

    def _add_epilogue_step(self, each: EpilogueStep) -> None:
        all_axes = _where_not_1(self._product_layout.axis, self._product_layout.repeats)
        for step in each.inlined:
            # Any other step is added when one of these needs its result.
            if any(value in self._on_chip for value in step.inputs):
                self._on_chip[step.outputs[0]] = self._add_elementwise(step, all_axes)
        nodes = [self._on_chip[value] for value in each.results]
        self._on_chip.update(zip(each.step.outputs, nodes, strict=True))
        if each.step.is_wrapper:
            # Its derivative rule may read an operand that its body ignores, so all are inputs.
            for value in each.step.inputs:
                is_folded = value.producer in self.folded_steps
                if not (value in self._on_chip or value.is_literal or is_folded):
                    self._data_node(value)

    def _add_elementwise(self, step: Step, varying: _Axes) -> Node:
        """Adds a step whose result has these varying axes. Operands have its rank, or rank 0."""
        result = step.outputs[0].aval
        operands = [
            self._operand(x, _source_axes(varying, result.shape, x.aval.shape, range(x.aval.ndim)))
            for x in step.inputs
        ]
        op, first = ops.op_of(step.primitive), operands[0]
        if op == "Cast" and first.op == "Scalar" and result.dtype in ops.FLOATS:
            return self._add_scalar(first.attributes["value"], result.dtype)
        is_trivial_cast = op == "Cast" and first.dtype == result.dtype
        if is_trivial_cast or step.primitive in ops.IDENTITY_PRIMITIVES:
            return first
        node = self._graph.vector(
            self._new_name(op.lower()),
            op,
            *operands,
            dtype=result.dtype,
            layout=self._product_layout,
        )
        # Set here because `Graph.vector` drops parameters that are None, and `bind` needs them all.
        node.attributes = {} if op == "Cast" else dict(step.params)
        return node

    def _operand(self, value: Value, varying: _Axes) -> Node:
        """The node for one use of a value: a constant, or a tensor of the product's shape."""
        if value in self._on_chip:
            return self._on_chip[value]
        if value.is_literal:
            return self._add_scalar(value.constant, value.aval.dtype)
        step = value.producer
        if step is not None and (step in self._inside_wrappers or self._can_fold(step)):
            node = self._computed_operand(step, varying)
            if step not in self._inside_wrappers:
                self.folded_steps.setdefault(step)
            return node
        full = self._product_layout
        extents = [self._graph.axes[axis] if axis in varying else 1 for axis in full.axis]
        load = self._add_load(value, Layout.dense(full.axis, extents))
        if load.layout == full:
            return load
        return self._graph.broadcast(self._new_name("broadcast"), load, full)

    def _computed_operand(self, step: Step, varying: _Axes) -> Node:
        """The node for the result of a step that does not depend on the matmul."""
        source, result = step.inputs[0], step.outputs[0]
        if step.primitive is primitives.broadcast_in_dim_p:
            positions = step.params["broadcast_dimensions"]
            varying = _source_axes(varying, result.aval.shape, source.aval.shape, positions)
        if rules.is_view(step):
            return self._operand(source, varying)
        if (result, varying) not in self._computed_operands:
            self._computed_operands[result, varying] = self._add_elementwise(step, varying)
        return self._computed_operands[result, varying]

    def _can_fold(self, step: Step) -> bool:
        """Whether the step is a view, or a cast or outer op whose result is not stored anyway."""
        if rules.is_view(step):
            return True
        if step in self._fused or not self.data_nodes.keys().isdisjoint(step.outputs):
            return False
        if step.primitive is primitives.convert_element_type_p:
            return rules.elementwise_unsupported_reason(step) is None
        is_outer_op = self._fold_outer_ops and rules.is_outer_op(step)
        self.has_outer_ops |= is_outer_op
        return is_outer_op

    def _data_node(self, value: Value) -> Node:
        if value not in self.data_nodes:
            index = len(self.data_nodes)
            self.data_nodes[value] = self._graph.data(f"data{index}", value.aval.dtype, index=index)
        return self.data_nodes[value]

    def _add_load(self, value: Value, layout: Layout) -> Node:
        data = self._data_node(value)
        return self._graph.load(self._new_name("load"), data, layout)

    def _add_scalar(self, value: object, dtype: np.dtype) -> Node:
        with np.errstate(over="ignore"):  # As in JAX, a constant that is too large becomes inf.
            constant = np.asarray(value).astype(dtype)[()]
        return self._graph.scalar(self._new_name("scalar"), constant, dtype)

    def _new_name(self, stem: str) -> str:
        return f"{stem}_{len(self._graph.nodes)}"


def _where_not_1(labels: Iterable[_Label], shape: Shape) -> tuple[_Label, ...]:
    """The labels of those axes whose extent is not 1."""
    return tuple(label for label, extent in zip(labels, shape, strict=True) if extent != 1)


def _source_axes(
    varying: _Axes, shape: Shape, source_shape: Shape, positions: Iterable[int]
) -> _Axes:
    """The varying axes of an array before it is broadcast.

    Args:
        varying: Those of the broadcast array, which has `shape`.
        positions: For each axis of the source, its position in `shape`.
    """
    names = dict(zip(_where_not_1(range(len(shape)), shape), varying, strict=True))
    return tuple(names[position] for position in _where_not_1(positions, source_shape))
