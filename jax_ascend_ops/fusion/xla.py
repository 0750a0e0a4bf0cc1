"""The portable path: `dot_general`, then the epilogue on the whole product."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.fusion import ops, tasks
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.fusion.partitioned import FusionTiling, GraphInputs, PartitionedGraph
from jax_ascend_ops.fusion.partitioner import Task, Template


def make_tiling(
    device: Device, inputs: Sequence[ArrayType], *, graph: PartitionedGraph, **knobs: object
) -> FusionTiling:
    """Picks Common over UBFuse, because XLA writes the product to memory under either."""
    return FusionTiling.of(graph.allowed_tasks[-1])


def run(tiling: FusionTiling, inputs: GraphInputs, *, graph: PartitionedGraph) -> list[jax.Array]:
    task = graph.task(tiling.template)
    cubes = tasks.cubes_of(task)
    if (packed := tasks.packed_cube(cubes)) is not None:
        # XLA would copy each half of the weight to multiply by it.
        return run_epilogue(task, tasks.unpack_products(cubes, matmul(packed, inputs)), inputs)
    return run_epilogue(task, [matmul(cube, inputs) for cube in cubes], inputs)


def run_epilogue(task: Task, products: Sequence[jax.Array], inputs: GraphInputs) -> list[jax.Array]:
    """The task's results, given the whole product of each of its cubes."""
    if task.template is Template.Fixpip:
        return list(products)
    cubes, shape = tasks.cubes_of(task), products[0].shape

    def read(load: Node) -> jax.Array:
        if tasks.loads_product(load):
            return products[tasks.product_read_by(load, cubes)]
        return jnp.broadcast_to(tasks.read_input(load, inputs), shape)

    return tasks.evaluate_epilogue(task, shape, read, _apply)


def _apply(node: Node, *operands: jax.Array) -> jax.Array:
    if node.op == "Cast":
        return lax.convert_element_type(operands[0], node.dtype)
    return ops.primitive_of(node.op).bind(*operands, **node.attributes)


def matmul(cube: tasks.Cube, inputs: GraphInputs) -> jax.Array:
    """The whole result of a cube node."""
    result = tasks.stored_extents(cube.node.layout)
    x1, x2 = tasks.read_input(cube.x1, inputs), tasks.read_input(cube.x2, inputs)
    bias = None if cube.bias is None else tasks.read_input(cube.bias, inputs)

    def without_broadcast_axes(x: jax.Array, load: Node) -> tuple[jax.Array, list[str]]:
        """`dot_general` does not broadcast, so such an axis is left to the other operand."""
        extents = tasks.stored_extents(load.layout)
        kept = {axis: n for axis, n in extents.items() if n == result.get(axis, n)}
        return x.reshape(tuple(kept.values())), list(kept)

    x1, x1_axes = without_broadcast_axes(x1, cube.x1)
    x2, x2_axes = without_broadcast_axes(x2, cube.x2)

    def positions(axes: list[str]) -> tuple[list[int], list[int]]:
        return list(map(x1_axes.index, axes)), list(map(x2_axes.index, axes))

    shared = [axis for axis in x1_axes if axis in x2_axes]
    contracted = [axis for axis in shared if axis not in result]
    batch = [axis for axis in shared if axis in result]
    product = lax.dot_general(
        x1,
        x2,
        (positions(contracted), positions(batch)),
        precision=cube.node.attributes.get("precision"),
        preferred_element_type=cube.node.dtype if bias is None else ops.accumulator_dtype(x1.dtype),
    )
    product_axes = batch + [axis for axis in (*x1_axes, *x2_axes) if axis not in shared]
    return cube.finish(product.transpose(list(map(product_axes.index, result))), bias)
