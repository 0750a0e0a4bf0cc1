"""The operator that runs a matmul and its epilogue, and `matmul` as the simplest such graph.

Each region of `fuse` calls the same operator; its derivatives are in `tracing/derivatives.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.operator import Backend, Operator, Request, TuningKey
from jax_ascend_ops.core.tangents import tangent_of
from jax_ascend_ops.core.types import Array, ArrayType, PyTree, Shape
from jax_ascend_ops.fusion import checks, ops, policies, reference, tasks, xla
from jax_ascend_ops.fusion.checks import MatmulOptions
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.kernels import backend
from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioned import GraphInputs, PartitionedGraph


def _result_types(inputs: Sequence[ArrayType], *, graph: PartitionedGraph) -> list[ArrayType]:
    return [jax.ShapeDtypeStruct(node.layout.repeats, node.dtype) for node in graph.outputs]


def _fold_batch(
    compute_folded: Callable[..., list[jax.Array]],
    operands: tuple[GraphInputs],
    batched: tuple[Sequence[bool]],
    *,
    graph: PartitionedGraph,
) -> list[jax.Array]:
    """Expresses `vmap` as one more batch axis of the graph, which is then partitioned again."""
    (inputs,), (is_batched,) = operands, batched
    size = inputs[is_batched.index(True)].shape[0]

    def loads_batch(load: Node) -> bool:
        return is_batched[tasks.input_index(load)]

    cubes = tasks.cubes_of(graph.tasks[0])
    if size == 0 or not all(loads_batch(cube.x1) or loads_batch(cube.x2) for cube in cubes):
        return NotImplemented
    folded = graph.whole.copy()
    axis = f"v{len(folded.axes)}"
    folded.axes = {axis: size, **folded.axes}
    for node in folded.nodes:
        # A Data node has no layout to extend, unless it is a packed weight that is read in halves.
        if node.op == "Scalar" or (node.op == "Data" and not node.layout.axis):
            continue
        source = node.inputs[0] if node.op == "Load" else node
        extent = 1 if source.op == "Data" and not is_batched[source.attributes["index"]] else size
        node.loops = (axis, *node.layout.axis)
        node.layout = Layout.dense(node.loops, (extent, *node.layout.repeats))
        if "offset" in node.attributes:
            node.layout = dataclasses.replace(node.layout, strides=source.layout.strides)
    # In `w @ v` the batch of vectors becomes x1. Its axis then gives the rows of one product, where
    # it would otherwise count products of one column each.
    for cube in (node for node in folded.nodes if node.kind == "cube" and len(node.inputs) == 2):
        matrix, vector = cube.inputs
        has_columns = not set(vector.layout.axis) <= set(matrix.layout.axis)
        rows = [name for name in cube.layout.axis if name not in vector.layout.axis]
        if len(cubes) == len(rows) == 1 and not has_columns and not loads_batch(matrix):
            cube.inputs = vector, matrix
            is_rows_last = cube.attributes.pop("transpose_x1", False)
            cube.attributes.pop("transpose_x2", None)
            cube.attributes.update({} if is_rows_last else {"transpose_x2": True})
            if isinstance(precision := cube.attributes.get("precision"), tuple):
                cube.attributes["precision"] = precision[::-1]
    return compute_folded(inputs, graph=PartitionedGraph.of(folded, graph.forced_template))


MATMUL = Operator(
    name="matmul",
    result_types=_result_types,
    reference=reference.evaluate,
    xla=Backend(xla.make_tiling, xla.run),
    kernels=backend.KERNELS,
    fold_batch=_fold_batch,
    tuning_key=TuningKey(stored_names={"graph": "work"}),
)


def compute_graph(request: Request, graph: PartitionedGraph, *inputs: jax.Array) -> list[jax.Array]:
    """The graph's Outputs, given an array for each of its Data nodes."""
    return compute(MATMUL, request, inputs, graph=graph)


@functools.partial(jax.jit, static_argnums=(0, 1))
def matmul(
    options: MatmulOptions, request: Request, x1: jax.Array, x2: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """The public `matmul`, as one call of the operator."""
    shape = checks.check_matmul(options, x1, x2, bias)
    graph = PartitionedGraph.of(_matmul_graph(options, shape, x1, x2, bias), None)
    x1_spec, x2_spec = meshes.spec_of(x1), meshes.spec_of(x2)
    result_spec = meshes.broadcast_spec(
        (*x1_spec[:-2], x1_spec[-1 if options.transpose_x1 else -2], None),
        (*x2_spec[:-2], None, x2_spec[-2 if options.transpose_x2 else -1]),
    )
    inputs = (x1, x2) if bias is None else (x1, x2, bias)
    function = functools.partial(_differentiable_matmul, options, request, graph)
    y = meshes.with_auto_axes(function, result_spec, *inputs)
    return policies.saved_like(_plain_ops(options, inputs), y, until_differentiated=True)


def inline_matmul(options: MatmulOptions, x1: Array, x2: Array, bias: Array | None) -> jax.Array:
    """The public `matmul`, as plain JAX ops that an enclosing `fuse` can fuse with others."""
    operands = jax.tree.map(jnp.asarray, (x1, x2, bias))
    checks.check_matmul(options, *operands)
    return _plain_matmul(options, *operands)


def _matmul_graph(
    options: MatmulOptions, shape: Shape, x1: jax.Array, x2: jax.Array, bias: jax.Array | None
) -> Graph:
    """The graph of a `matmul` whose result has this shape."""
    x1_axes = ("k", "m") if options.transpose_x1 else ("m", "k")
    x2_axes = ("n", "k") if options.transpose_x2 else ("k", "n")
    batch = {f"b{i}": extent for i, extent in enumerate(shape[:-2])}
    extents = zip((*x1_axes, *x2_axes), (*x1.shape[-2:], *x2.shape[-2:]), strict=True)
    graph = Graph("matmul", batch | dict(extents))

    def load(index: int, x: jax.Array, axes: tuple[str, str]) -> Node:
        layout = Layout.dense((*batch, *axes), (1,) * (len(shape) - x.ndim) + x.shape)
        return graph.load(f"load{index}", graph.data(f"data{index}", x.dtype, index=index), layout)

    cube = graph.matmul(
        "matmul",
        load(0, x1, x1_axes),
        load(1, x2, x2_axes),
        graph.layout(*batch, "m", "n"),
        bias=None if bias is None else load(2, bias, ("m", "n")),
        dtype=checks.matmul_result_dtype(x1, bias),
        transpose_x1=options.transpose_x1,
        transpose_x2=options.transpose_x2,
        has_relu=options.relu,
        precision=_default_precision(),
    )
    graph.output("y", graph.store("store", cube), index=0)
    return graph


def _default_precision() -> object:
    """The `precision` that a `dot_general` traced now gets from `jax.default_matmul_precision`."""
    row = jax.ShapeDtypeStruct((1,), jnp.float32)
    return jax.make_jaxpr(lax.dot)(row, row).eqns[0].params["precision"]


def _plain_matmul(
    options: MatmulOptions, x1: jax.Array, x2: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    dtype = checks.matmul_result_dtype(x1, bias)
    y = jnp.matmul(
        x1.mT if options.transpose_x1 else x1,
        x2.mT if options.transpose_x2 else x2,
        preferred_element_type=dtype if bias is None else ops.accumulator_dtype(x1.dtype),
    )
    if bias is not None:
        y = y if dtype == ops.INT32 else y.astype(jnp.float32)
        y = (y + lax.broadcast_to_rank(bias, y.ndim).astype(y.dtype)).astype(dtype)
    return jax.nn.relu(y) if options.relu else y


def _plain_ops(options: MatmulOptions, inputs: GraphInputs) -> policies.PlainOps:
    """The `dot_general` that a checkpoint's policy is asked about."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]

    def equations() -> list[JaxprEqn]:
        jaxpr = jax.make_jaxpr(functools.partial(_plain_matmul, options))(*types).jaxpr
        return [each for each in equations_of(jaxpr) if each.primitive is lax.dot_general_p]

    return policies.PlainOps(equations)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable_matmul(
    options: MatmulOptions, request: Request, graph: PartitionedGraph, *inputs: jax.Array
) -> jax.Array:
    (y,) = compute_graph(request, graph, *inputs)
    return y


@functools.partial(_differentiable_matmul.defjvp, symbolic_zeros=True)
def _matmul_jvp(
    options: MatmulOptions,
    request: Request,
    graph: PartitionedGraph,
    inputs: GraphInputs,
    tangents: Sequence[jax.Array | SymbolicZero],
) -> tuple[jax.Array, PyTree]:
    y = _differentiable_matmul(options, request, graph, *inputs)
    y = policies.saved_like(_plain_ops(options, inputs), y)
    if y.dtype == ops.INT32:
        return y, SymbolicZero(jax.typeof(y).to_tangent_aval())
    # The ReLU's mask is taken from y, so that the product is not computed a second time.
    without_relu = functools.partial(_plain_matmul, options._replace(relu=False))
    tangent = tangent_of(without_relu, inputs, tangents)
    return y, jnp.where(y > 0, tangent, 0) if options.relu else tangent
