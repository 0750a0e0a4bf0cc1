"""The reference evaluates the graph as it was before partitioning, one node at a time."""

import string

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import meshes
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.fusion.partitioned import GraphInputs, PartitionedGraph


def evaluate(inputs: GraphInputs, *, graph: PartitionedGraph) -> list[jax.Array]:
    values: dict[Node, jax.Array] = {}
    for node in graph.whole.nodes:
        values[node] = _evaluate_node(node, [values[source] for source in node.inputs], inputs)
    return [values[node] for node in graph.outputs]


def _evaluate_node(node: Node, operands: list[jax.Array], inputs: GraphInputs) -> jax.Array:
    if node.op == "Data":
        return inputs[node.attributes["index"]]
    if node.op == "Scalar":
        return jnp.asarray(node.attributes["value"], node.dtype)
    if node.op == "Load" and "offset" in node.attributes:
        whole = node.inputs[0].layout.repeats
        corner = map(int, np.unravel_index(node.attributes["offset"], whole))
        box = (slice(i, i + extent) for i, extent in zip(corner, node.layout.repeats, strict=True))
        return operands[0].reshape(whole)[tuple(box)]
    if node.op == "Load":
        return operands[0].reshape(node.layout.repeats)
    if node.kind == "cube":
        return _matmul(node, *operands)
    operands = [jnp.broadcast_to(x, node.layout.repeats) for x in operands]
    if node.op in ("Broadcast", "Store", "Output"):
        return operands[0]
    if node.op == "Cast":
        return operands[0].astype(node.dtype)
    # Inside shard_map, a primitive refuses a constant next to an operand that varies by device.
    return ops.primitive_of(node.op).bind(*meshes.vary_together(operands), **node.attributes)


def _matmul(node: Node, x1: jax.Array, x2: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """y = x1 @ x2 + bias, where the names of the axes say which ones are summed over."""
    layouts = node.inputs[0].layout, node.inputs[1].layout, node.layout
    axes = sorted({axis for layout in layouts for axis in layout.axis})
    subscripts = [
        "".join(string.ascii_letters[axes.index(axis)] for axis in layout.axis)
        for layout in layouts
    ]
    sum_dtype = jnp.int32 if x1.dtype == jnp.int8 else jnp.float32
    y = jnp.einsum(
        "{},{}->{}".format(*subscripts),
        x1,
        x2,
        precision=node.attributes.get("precision"),
        preferred_element_type=node.dtype if bias is None else sum_dtype,
    )
    if bias is not None:
        y = y + bias if bias.dtype == jnp.int32 else jnp.float32(y) + jnp.float32(bias)
    if node.attributes.get("has_relu"):
        y = jnp.maximum(y, 0)
    return y.astype(node.dtype)
