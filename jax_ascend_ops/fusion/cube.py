"""A cube node as XLA's `dot_general`, and as the matrices that the kernels take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioner import Task
from jax_ascend_ops.pallas.matmul.tiling import Product
from jax_ascend_ops.pallas.tiling import Declined


@dataclasses.dataclass(frozen=True)
class Cube:
    """The role of each axis follows from the layouts.

    Axes that the result lacks are contracted; of the others, those that both operands list are
    batch axes, along which either may be broadcast.
    """

    node: Node

    @classmethod
    def of(cls, task: Task) -> "Cube":
        return cls(next(node for node in task.graphs[-1].nodes if node.kind == "cube"))

    def by_xla(self, x1: jax.Array, x2: jax.Array, *bias: jax.Array) -> jax.Array:
        """The node's result, from its inputs as they are loaded."""
        result = _extents(self.node.layout)
        operands, names = [], []
        for x, load in zip((x1, x2), self.node.inputs, strict=False):
            own = {a: n for a, n in _extents(load.layout).items() if n == result.get(a, n)}
            operands.append(x.reshape(tuple(own.values())))
            names.append(list(own))
        shared = [a for a in names[0] if a in names[1]]
        depth, batch = [a for a in shared if a not in result], [a for a in shared if a in result]
        sums = lax.dot_general(
            operands[0],
            operands[1],
            tuple(tuple([own.index(a) for a in axes] for own in names) for axes in (depth, batch)),  # type: ignore[arg-type]
            precision=self.node.attributes.get("precision"),
            preferred_element_type=jnp.float32 if bias else self.node.dtype,
        )
        order = batch + [a for own in names for a in own if a not in shared]
        return self.write_back(sums.transpose([order.index(a) for a in result]), *bias)

    def write_back(self, sums: jax.Array, *bias: jax.Array) -> jax.Array:
        """The bias is added before the one rounding."""
        if bias:
            sums += bias[0].astype(jnp.float32)
        if self.node.attributes.get("has_relu"):
            sums = jnp.maximum(sums, 0)
        return sums.astype(self.node.dtype)

    def as_product(
        self, sides: Sequence[tuple[Layout, np.dtype]], results: Sequence[np.dtype]
    ) -> Product:
        """Merges axes into batch, m, n and k, with no operand copied.

        Leading axes count as rows as far as they can: [B, S, K] @ [K, N] is one matrix, unless a
        side operand is broadcast along only one of B and S.
        """
        x1, x2 = (_extents(load.layout) for load in self.node.inputs[:2])
        result, side_extents = _extents(self.node.layout), [_extents(side) for side, _ in sides]
        transpose_x1 = self.node.attributes.get("transpose_x1", False)
        precision = self.node.attributes.get("precision", ())
        if not isinstance(precision, tuple):
            raise Declined(f"it has no algorithm {precision}")
        leading, columns = [a for a in result if a in x1], [a for a in result if a not in x1]

        def size(extents: dict[str, Any], axes: Sequence[str]) -> int:
            return math.prod(extents.get(a, 1) for a in axes)

        def merges(axes: Sequence[str]) -> bool:
            return all(size(side, axes) in (1, size(result, axes)) for side in side_extents)

        # A transposed x1 has its rows behind its depth, so they are exactly its own axes.
        own_rows = sum(a not in x2 for a in leading)
        counts = [own_rows] if transpose_x1 else range(len(leading), -1, -1)
        splits = [(leading[: len(leading) - n], leading[len(leading) - n :]) for n in counts]
        possible = [(batch, rows) for batch, rows in splits if size(x2, rows) == 1 and merges(rows)]
        if not possible or not merges(columns):
            raise Declined("an operand is broadcast along only some of the axes of a row or column")
        batch, rows = possible[0]

        def matrices(extents: dict[str, Any]) -> tuple[int, ...]:
            return (
                *(extents.get(a, 1) for a in batch),
                size(extents, rows),
                size(extents, columns),
            )

        return Product(
            batch=matrices(result)[:-2],
            x1_batch=matrices(x1)[:-2],
            x2_batch=matrices(x2)[:-2],
            m=size(result, rows),
            n=size(result, columns),
            k=size(x1, [a for a in x1 if a not in result]),
            dtype=self.node.inputs[0].dtype,
            transpose_x1=transpose_x1,
            transpose_x2=self.node.attributes.get("transpose_x2", False),
            precise=any(each != lax.Precision.DEFAULT for each in precision),
            sides=tuple(
                jax.ShapeDtypeStruct(matrices(extents), dtype)
                for extents, (_, dtype) in zip(side_extents, sides, strict=True)
            ),
            results=tuple(results),
        )


def _extents(layout: Layout) -> dict[str, Any]:
    return dict(zip(layout.axis, layout.stored, strict=True))
