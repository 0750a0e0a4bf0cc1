"""The table's gradient, dense and sparse. Each is an operator, and so has a form by platform."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag import cpu_kernels, gradient_kernel
from jax_ascend_ops.bag.repeats import add_repeats
from jax_ascend_ops.bag.runs import merge_runs
from jax_ascend_ops.bag.shares import Shares, first_by_row
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend, Operator, TuningKey

_CHUNK = 1024  # positions in one step of a CPU loop
# Finding repeats costs a CPU about 2 ns a table row by lookup, and 300 ns a position by sorting.
_SORT_FROM_ROWS_PER_POSITION = 128


def _first_by_sorting(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The positions in order of their rows, and for each place in that order its run's limits."""
    size = rows.shape[0]
    ordered, order = lax.sort((rows, iota(size)), num_keys=1, is_stable=True)
    changes = ordered[1:] != ordered[:-1]
    starts = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), iota(size), 0))
    stops = jnp.where(jnp.pad(changes, (0, 1)), iota(size) + 1, int32(size))
    return order, starts, lax.cummin(stops, reverse=True)


def _unsort(order: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


@dataclasses.dataclass(frozen=True)
class GradientTiling:
    """How the shares of a repeated row are found and summed.

    Attributes:
        strategy: "lookup" and "sort" find them through a table of V positions or by sorting,
            and add them `chunk` at a time with a scatter, which is ordered only on a CPU.
            "tree" sorts,
            and merges them in a fixed order. "split" is one scatter, which XLA can do where
            each 2-D bag lies. "empty" has no work.
    """

    strategy: Literal["lookup", "sort", "tree", "split", "empty"]
    chunk: int


def _plan(
    device: Device,
    cotangent: Any,
    indices: Any,
    *operands: Any,
    table_rows: Any,
    strategy: str | None = None,
    chunk: int = _CHUNK,
    **attributes: Any,
) -> GradientTiling:
    if is_empty(table_rows, *cotangent.shape, *indices.shape):
        strategy = "empty"
    elif strategy is None and device.platform != "cpu":
        strategy = "tree"
    elif strategy is None:
        few = is_static(table_rows, indices.size) and (
            table_rows > _SORT_FROM_ROWS_PER_POSITION * indices.size
        )
        strategy = "sort" if few else "lookup"
    return GradientTiling(strategy, chunk)


def _plan_dense(device: Device, cotangent: Any, indices: Any, *others: Any, **named: Any) -> Any:
    # A GPU's scatter adds in any order, so there the indices and the cotangent are gathered.
    if device.partitioned and device.platform != "cuda" and len(indices.shape) == 2:
        named.setdefault("strategy", "split")
    return _plan(device, cotangent, indices, *others, **named)


def _sparse_totals(
    tiling: GradientTiling, shares: Shares, table_rows: Any
) -> tuple[jax.Array, jax.Array]:
    """Each touched row and its float32 gradient, at the first position that names it."""
    positions, sends = iota(shares.rows.shape[0]), shares.rows < int32(table_rows)
    if tiling.strategy == "lookup":
        firsts = take(first_by_row(shares.rows, table_rows), shares.rows)
    else:
        order, starts, stops = _first_by_sorting(shares.rows)
        firsts = _unsort(order, take(order, starts))
    is_first = sends & (firsts == positions)
    if tiling.strategy == "tree":
        sorted_sends = take(sends, order)
        stops = jnp.where(sorted_sends, stops, 0)  # so that padding makes no long run
        parts = shares.at(order, sorted_sends)
        runs = _unsort(order, positions), _unsort(order, stops)
        totals = jnp.where(is_first[:, None], merge_runs(jnp.add, parts, *runs, stops), 0)
    else:
        totals = shares.at(positions, is_first)
        totals = add_repeats(totals, shares.at, sends & ~is_first, firsts, tiling.chunk)
    return jnp.where(is_first, shares.rows, int32(table_rows)), totals


def _sparse_xla(tiling: GradientTiling, *operands: Any, **attributes: Any) -> Any:
    if tiling.strategy == "empty":
        return _sparse_reference(*operands, **attributes)
    shares = Shares.of(*operands, **attributes)
    rows, totals = _sparse_totals(tiling, shares, attributes["table_rows"])
    return rows, totals.astype(operands[0].dtype)


def _dense_xla(tiling: GradientTiling, *operands: Any, **attributes: Any) -> jax.Array:
    if tiling.strategy == "empty":
        return _dense_reference(*operands, **attributes)
    if tiling.strategy == "split":
        return _dense_of_split_bags(*operands, **attributes)
    shares = Shares.of(*operands, **attributes)
    dtype, table_rows, size = operands[0].dtype, attributes["table_rows"], shares.rows.shape[0]
    firsts = first_by_row(shares.rows, table_rows)
    touched = firsts < int32(size)
    small_table = is_static(table_rows, size) and table_rows <= size
    if tiling.strategy != "tree" and (dtype == shares.cotangent.dtype or small_table):
        is_repeat = (shares.rows < int32(table_rows)) & (take(firsts, shares.rows) != iota(size))
        totals = shares.at(firsts, touched)
        return add_repeats(totals, shares.at, is_repeat, shares.rows, tiling.chunk).astype(dtype)
    # Summed by position, so that a 16-bit table needs no float32 twin.
    _, totals = _sparse_totals(tiling, shares, table_rows)
    return jnp.where(touched[:, None], take(totals, firsts), 0).astype(dtype)


def _dense_of_split_bags(*operands: Any, **attributes: Any) -> jax.Array:
    shares, shape = Shares.of(*operands, **attributes), operands[1].shape
    everything = jnp.broadcast_to(shares.cotangent[:, None], (*shape, operands[0].shape[1]))
    if shares.factors is not None:
        everything *= shares.factors.reshape(*shape, 1)
    if shares.winners is not None:
        positions = iota(shares.rows.shape[0]).reshape(*shape, 1)
        everything = jnp.where(shares.winners[:, None] == positions, everything, 0)
    total = jnp.zeros((attributes["table_rows"], everything.shape[2]), everything.dtype)
    return (
        total.at[shares.rows.reshape(shape)].add(everything, mode="drop").astype(operands[0].dtype)
    )


def _dense_reference(*operands: Any, **attributes: Any) -> jax.Array:
    shares, table_rows = Shares.of(*operands, **attributes), attributes["table_rows"]
    everything = shares.at(iota(shares.rows.shape[0]), shares.rows < int32(table_rows))
    return jax.ops.segment_sum(everything, shares.rows, table_rows).astype(operands[0].dtype)


def _sparse_reference(*operands: Any, **attributes: Any) -> Any:
    rows, table_rows = Shares.of(*operands, **attributes).rows, attributes["table_rows"]
    is_first = take(first_by_row(rows, table_rows), rows) == iota(rows.shape[0])
    rows = jnp.where(is_first, rows, int32(table_rows))
    values = take(_dense_reference(*operands, **attributes), rows)
    return rows, jnp.where((rows < int32(table_rows))[:, None], values, 0)


def _dense_type(cotangent: Any, *operands: Any, table_rows: Any, **attributes: Any) -> Any:
    return jax.ShapeDtypeStruct((table_rows, cotangent.shape[1]), cotangent.dtype)


def _sparse_types(cotangent: Any, indices: Any, *operands: Any, **attributes: Any) -> Any:
    return (
        jax.ShapeDtypeStruct((indices.size,), jnp.int32),
        jax.ShapeDtypeStruct((indices.size, cotangent.shape[1]), cotangent.dtype),
    )


# Operands of both: the cotangent, the fields of `Bags`, and the winning positions or None.
DENSE_GRADIENT = Operator(
    "embedding_bag_grad",
    _dense_type,
    _dense_reference,
    Backend(_plan_dense, _dense_xla),
    {"cpu": cpu_kernels.DENSE_GRADIENT, "cuda": gradient_kernel.DENSE},
    tuning_key=TuningKey(sizes=("table_rows",)),
)
SPARSE_GRADIENT = Operator(
    "embedding_bag_sparse_grad",
    _sparse_types,
    _sparse_reference,
    Backend(_plan, _sparse_xla),
    {"cpu": cpu_kernels.SPARSE_GRADIENT, "cuda": gradient_kernel.SPARSE},
    tuning_key=TuningKey(sizes=("table_rows",)),
)
