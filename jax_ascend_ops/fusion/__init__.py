"""The graph and the partitioner behind `fuse`, for use on their own. Only `__all__` is public.

They are ported from CANN and keep its terms. The *cube* is the matrix unit, so a cube node is a
matmul. The *vector* unit runs elementwise ops, on data in an on-chip buffer called the *UB*.
"""

from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioner import Task, Template, partition

__all__ = ["Graph", "Layout", "Node", "Task", "Template", "partition"]
