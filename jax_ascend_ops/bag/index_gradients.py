"""The table's gradient before it is summed by row: one gradient for each index.

Position j contributes a multiple of cotangent[bag of j] to the row indices[j]. The XLA path and the
GPU kernel differ in how they add up the contributions to one row.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag.bags import Bags, is_pooled
from jax_ascend_ops.bag.options import Mode
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.runs import sort_into_runs, unsort
from jax_ascend_ops.core.types import Extent


@dataclasses.dataclass(frozen=True)
class IndexGradients:
    """The per-index gradients, kept in factored form so that no [N, D] array is stored.

    Attributes:
        cotangent: float32 [B, D]. In mean mode it is already divided by the bags' sizes.
        segment_ids: [N], the bag of each position.
        rows: [N], the row that each position contributes to, or V if it contributes nothing.
        factors: [N], the multiple of its bag's cotangent that each contributes. None means 1.
        argmax: In max mode [B, D], the only position that contributes to each column.
    """

    cotangent: jax.Array
    segment_ids: jax.Array
    rows: jax.Array
    factors: jax.Array | None
    argmax: jax.Array | None

    @classmethod
    def of(
        cls,
        cotangent: jax.Array,
        bags: Bags,
        argmax: jax.Array | None,
        *,
        sorts: bool,
        table_rows: Extent,
        mode: Mode,
        padding_idx: int | None,
        scale_grad_by_freq: bool,
    ) -> "IndexGradients":
        """If `sorts`, any frequencies are counted by sorting, with no array of the table's size."""
        dtype = floats.accumulator_dtype(cotangent.dtype)
        segment_ids, indices = bags.segment_ids(), bags.indices.reshape(-1)
        cotangent = cotangent.astype(dtype)
        contributes = is_pooled(indices, table_rows, padding_idx) & (segment_ids >= 0)
        rows = jnp.where(contributes, indices, int32(table_rows))
        if mode == "mean":
            cotangent /= jnp.maximum(bags.sizes(padding_idx), 1).astype(dtype)[:, None]
        factors = None if bags.weights is None else bags.weights.reshape(-1).astype(dtype)
        if scale_grad_by_freq:
            frequencies = _frequencies(rows, table_rows, sorts).astype(dtype)
            factors = (1 if factors is None else factors) / frequencies
        return cls(cotangent, segment_ids, rows, factors, argmax)

    def at(self, positions: jax.Array, mask: jax.Array) -> jax.Array:
        """float32 [len(positions), D]: their gradients, or zeros where `mask` is false."""
        segment_ids = take(self.segment_ids, positions)
        gradients, mask = take(self.cotangent, segment_ids), mask[:, None]
        if self.factors is not None:
            gradients *= take(self.factors, positions)[:, None]
        if self.argmax is not None:
            mask &= take(self.argmax, segment_ids) == positions[:, None]
        return jnp.where(mask, gradients, 0)


def _frequencies(rows: jax.Array, table_rows: Extent, sorts: bool) -> jax.Array:
    """[N]: how many positions name each position's row. It is arbitrary where that is V."""
    if not sorts:
        return take(jnp.zeros(table_rows, jnp.int32).at[rows].add(1, mode="drop"), rows)
    order, starts, stops = sort_into_runs(rows)
    return unsort(order, stops - starts)


def first_position_of_rows(rows: jax.Array, table_rows: Extent) -> jax.Array:
    """[V]: the first position that names each row, or N if none does."""
    size = rows.shape[0]
    return jnp.full(table_rows, int32(size)).at[rows].min(iota(size), mode="drop")
