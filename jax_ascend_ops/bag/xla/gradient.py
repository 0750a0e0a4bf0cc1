"""The table's gradient in XLA, dense and sparse."""

import dataclasses
import functools
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.index_gradients import IndexGradients, first_position_of_rows
from jax_ascend_ops.bag.options import GradientAttributes
from jax_ascend_ops.bag.xla.repeats import add_repeats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.runs import merge_runs, sort_into_runs, unsort
from jax_ascend_ops.core.types import ArrayType, Extent, Shape

# On a CPU, finding repeats costs about 2 ns per table row by lookup, and 300 ns per index by
# sorting. So sorting is faster once the table has this many rows per index.
_ROWS_PER_INDEX_TO_SORT = 128

Strategy = Literal["lookup", "sort", "tree", "sharded", "empty"]


@dataclasses.dataclass(frozen=True)
class XlaGradientTiling:
    """How repeated indices are found, and how their gradients are summed.

    Attributes:
        strategy: "lookup" finds repeats with an array of V entries, and "sort" by sorting the
            indices. Both add them with a scatter, which is deterministic only on a CPU. "tree"
            sorts, and adds in a fixed order. "sharded" is one plain scatter, which XLA can run on
            each device's own 2-D bags. "empty" is for operands without elements.
        chunk: How many positions one step of "lookup" or "sort" scatters.
    """

    strategy: Strategy
    chunk: int

    @property
    def sorts(self) -> bool:
        return self.strategy in ("sort", "tree")

    def __repr__(self) -> str:
        return f"strategy={self.strategy}, chunk={self.chunk}"


def _make_tiling(
    device: Device,
    cotangent: ArrayType,
    bags: Bags,
    argmax: ArrayType | None,
    *,
    is_dense: bool,
    table_rows: Extent,
    strategy: Strategy | None = None,
    chunk: int = 1024,
    **_: object,
) -> XlaGradientTiling:
    if is_empty(table_rows, *cotangent.shape, *bags.indices.shape):
        return XlaGradientTiling("empty", chunk)
    return XlaGradientTiling(strategy or _best_strategy(device, bags, table_rows, is_dense), chunk)


def _best_strategy(device: Device, bags: Bags, table_rows: Extent, is_dense: bool) -> Strategy:
    # A GPU's scatter is not deterministic, so there XLA gathers the indices and the cotangent.
    if is_dense and device.partitioned and device.platform != "cuda" and bags.bounds is None:
        return "sharded"
    if device.platform != "cpu":
        return "tree"
    size = bags.indices.size
    is_large_table = is_static(table_rows, size) and table_rows > _ROWS_PER_INDEX_TO_SORT * size
    return "sort" if is_large_table else "lookup"


def _sparse(
    tiling: XlaGradientTiling,
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    **attributes: Unpack[GradientAttributes],
) -> tuple[jax.Array, jax.Array]:
    gradients = IndexGradients.of(cotangent, bags, argmax, sorts=tiling.sorts, **attributes)
    rows, totals = _sum_at_first_positions(tiling, gradients, attributes["table_rows"])
    return rows, totals.astype(cotangent.dtype)


def _dense(
    tiling: XlaGradientTiling,
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    **attributes: Unpack[GradientAttributes],
) -> jax.Array:
    dtype, table_rows, size = cotangent.dtype, attributes["table_rows"], bags.indices.size
    if tiling.strategy == "empty":
        return jnp.zeros((table_rows, cotangent.shape[1]), dtype)
    gradients = IndexGradients.of(cotangent, bags, argmax, sorts=tiling.sorts, **attributes)
    if tiling.strategy == "sharded":
        return _scatter_2d_bags(gradients, bags.indices.shape, table_rows).astype(dtype)
    rows = gradients.rows
    firsts = first_position_of_rows(rows, table_rows)
    is_touched = firsts < int32(size)
    is_small_table = is_static(table_rows, size) and table_rows <= size
    if tiling.strategy != "tree" and (dtype == gradients.cotangent.dtype or is_small_table):
        is_repeat = (rows < int32(table_rows)) & (take(firsts, rows) != iota(size))
        totals = gradients.at(firsts, is_touched)
        return add_repeats(totals, gradients, is_repeat, rows, tiling.chunk).astype(dtype)
    # Sum in an [N, D] array, so that a large 16-bit table needs no float32 array of its own size.
    _, totals = _sum_at_first_positions(tiling, gradients, table_rows)
    return jnp.where(is_touched[:, None], take(totals, firsts), 0).astype(dtype)


def _sum_at_first_positions(
    tiling: XlaGradientTiling, gradients: IndexGradients, table_rows: Extent
) -> tuple[jax.Array, jax.Array]:
    """Each touched row and its float32 gradient, at the first position that names the row."""
    rows = gradients.rows
    positions, contributes = iota(rows.shape[0]), rows < int32(table_rows)
    if not tiling.sorts:
        firsts = take(first_position_of_rows(rows, table_rows), rows)
    else:
        order, starts, stops = sort_into_runs(rows)
        firsts = unsort(order, take(order, starts))
    is_first = contributes & (firsts == positions)
    if tiling.strategy == "empty":  # With no columns, there are still rows to report.
        totals = jnp.zeros((rows.shape[0], gradients.cotangent.shape[1]), jnp.float32)
    elif tiling.strategy == "tree":
        sorted_contributes = take(contributes, order)
        stops = jnp.where(sorted_contributes, stops, 0)  # Padding must not count as a long run.
        terms = gradients.at(order, sorted_contributes)
        merged = merge_runs(jnp.add, terms, unsort(order, positions), unsort(order, stops), stops)
        totals = jnp.where(is_first[:, None], merged, 0)
    else:
        totals = gradients.at(positions, is_first)
        totals = add_repeats(totals, gradients, contributes & ~is_first, firsts, tiling.chunk)
    return jnp.where(is_first, rows, int32(table_rows)), totals


def _scatter_2d_bags(gradients: IndexGradients, shape: Shape, table_rows: Extent) -> jax.Array:
    """The "sharded" strategy. It keeps the [B, L] `shape` throughout, so XLA can shard by bag."""
    width = gradients.cotangent.shape[1]
    terms = jnp.broadcast_to(gradients.cotangent[:, None], (*shape, width))
    if gradients.factors is not None:
        terms *= gradients.factors.reshape(*shape, 1)
    if gradients.argmax is not None:
        positions = iota(gradients.rows.shape[0]).reshape(*shape, 1)
        terms = jnp.where(gradients.argmax[:, None] == positions, terms, 0)
    total = jnp.zeros((table_rows, width), terms.dtype)
    return total.at[gradients.rows.reshape(shape)].add(terms, mode="drop")


DENSE = Backend(functools.partial(_make_tiling, is_dense=True), _dense)
SPARSE = Backend(functools.partial(_make_tiling, is_dense=False), _sparse)
