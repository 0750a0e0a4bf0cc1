"""The terms of the table's gradient.

With g the cotangent of y, position j sends a share of g[bag of j] to the row that it names.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag.bags import Bags, classify
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.indexing import int32, iota, take


@dataclasses.dataclass(frozen=True)
class Shares:
    """What each position sends to the table.

    Attributes:
        rows: [N], the row that each position sends to; V if it sends nothing.
        factors: [N], what multiplies its bag's cotangent, or None for 1.
    """

    cotangent: jax.Array
    owners: jax.Array
    rows: jax.Array
    factors: jax.Array | None
    winners: jax.Array | None

    @classmethod
    def of(
        cls,
        cotangent: jax.Array,
        indices: jax.Array,
        bounds: jax.Array | None,
        scales: jax.Array | None,
        winners: jax.Array | None,
        *,
        table_rows: Any,
        mode: str,
        padding_idx: int | None,
        scale_grad_by_freq: bool,
    ) -> "Shares":
        bags = Bags(indices, bounds, scales)
        dtype = floats.accumulator_dtype(cotangent.dtype)
        owners, indices, cotangent = bags.owners(), indices.reshape(-1), cotangent.astype(dtype)
        usable = classify(indices, table_rows, padding_idx)[0] & (owners >= 0)
        rows = jnp.where(usable, indices, int32(table_rows))
        if mode == "mean":
            cotangent /= jnp.maximum(bags.sizes(padding_idx), 1).astype(dtype)[:, None]
        factors = None if scales is None else scales.reshape(-1).astype(dtype)
        if scale_grad_by_freq:
            hits = jnp.zeros(table_rows, jnp.int32).at[rows].add(1, mode="drop")
            factors = (1 if factors is None else factors) / take(hits, rows).astype(dtype)
        return cls(cotangent, owners, rows, factors, winners)

    def at(self, positions: jax.Array, wanted: jax.Array) -> jax.Array:
        """[len(positions), D] in float32: their shares, or zeros where not `wanted`."""
        owners = take(self.owners, positions)
        shares, wanted = take(self.cotangent, owners), wanted[:, None]
        if self.factors is not None:
            shares *= take(self.factors, positions)[:, None]
        if self.winners is not None:
            wanted &= take(self.winners, owners) == positions[:, None]
        return jnp.where(wanted, shares, 0)


def first_by_row(rows: jax.Array, table_rows: Any) -> jax.Array:
    """[V]: the first position that names each row, or N."""
    size = rows.shape[0]
    return jnp.full(table_rows, int32(size)).at[rows].min(iota(size), mode="drop")
