"""The graph and the partitioner behind `fuse`, for use by hand. Only `__all__` is public."""

from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioner import Task, Template, partition

__all__ = ["Graph", "Layout", "Node", "Task", "Template", "partition"]
