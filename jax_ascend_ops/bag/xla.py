"""EmbeddingBag tuned for XLA: which form a case gets, and each mode as folds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag import reference
from jax_ascend_ops.bag.bags import NO_POSITION, Bags, classify, take_rows
from jax_ascend_ops.bag.folds import Fold, Reducer, Slot, XlaBagTiling
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import take
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.pallas.tiling import ceil_div

_CHUNK_ELEMENTS = 2**19  # of partial results, which the allocator then serves without page faults
_MAX_COLUMNS = 1024  # longer 2-D bags are few, and spread better as groups

SWEEP = ({"group": 4}, {"group": 8}, {"group": 16})


def plan(
    device: Device,
    table: Any,
    *operands: Any,
    strategy: str | None = None,
    group: int | None = None,
    chunk: int | None = None,
    **attributes: Any,
) -> XlaBagTiling:
    bags = Bags(*operands)
    if is_empty(*table.shape, *bags.indices.shape, bags.count):
        return XlaBagTiling("empty")
    length, width, positions = bags.indices.shape[-1], table.shape[1], bags.indices.size
    group = group or _group_size(device, table, bags, attributes["mode"])
    # Only this form leaves bags that are split over devices where they are.
    by_columns = is_static(length) and (length <= _MAX_COLUMNS or device.partitioned)
    if strategy in (None, "columns") and bags.bounds is None and by_columns:
        return XlaBagTiling("columns", group)
    if device.platform != "cpu" or strategy == "tree":
        return XlaBagTiling("tree", group)
    if chunk is None:
        chunk = min(max(_CHUNK_ELEMENTS // width, 16), 4096) if is_static(width) else 1024
        if is_static(positions):  # equal steps, so that the last wastes nothing
            chunk = ceil_div(positions, group * ceil_div(positions, group * chunk))
    return XlaBagTiling("scatter", group, chunk)


def _group_size(device: Device, table: Any, bags: Bags, mode: str) -> int:
    """A bag's head costs a whole group; narrow rows need more of them in one pass."""
    if device.platform != "cpu" or not is_static(bags.indices.size, bags.count, table.shape[1]):
        return 8
    length = bags.indices.size / bags.count
    if length < 8 and bags.bounds is not None:
        return 4
    is_narrow = table.shape[1] * table.dtype.itemsize <= 128
    return 16 if is_narrow and length >= 32 and mode != "max" else 8


def pool(tiling: XlaBagTiling, table: jax.Array, *operands: Any, **attributes: Any) -> Any:
    if tiling.strategy == "empty":
        return reference.pool(table, *operands, **attributes)
    bags, padding_idx = Bags(*operands), attributes["padding_idx"]
    bags, partial = bags if tiling.strategy == "columns" else bags.flat(), "partial" in attributes
    reduce = Reducer(tiling, table, bags, padding_idx, partial)
    if attributes["mode"] == "max":
        return _maximum(reduce, table, bags, padding_idx, attributes["find_winners"])

    wide = floats.accumulator_dtype(table.dtype)

    def scaled_row(slot: Slot) -> jax.Array:
        rows = slot.rows.astype(wide)
        return rows if slot.scales is None else rows * slot.scales.astype(wide)

    total = reduce(Fold(scaled_row, jnp.add, wide.type(0), np.nan))
    if partial:
        return total, None
    if attributes["mode"] == "mean":
        total = floats.divide(total, jnp.maximum(bags.sizes(padding_idx), 1)[:, None])
    return total.astype(table.dtype), None


def _maximum(
    reduce: Reducer,
    table: jax.Array,
    bags: Bags,
    padding_idx: int | None,
    find_winners: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """One pass finds the greatest rank. A second, where needed, finds who had it first."""
    dtype, bits_dtype = table.dtype, floats.bits_dtype(table.dtype)
    limits = np.iinfo(bits_dtype)

    def rank(slot: Slot) -> jax.Array:
        return floats.argmax_key(floats.to_bits(slot.rows), dtype)

    best = reduce(Fold(rank, jnp.maximum, bits_dtype.type(limits.min), limits.max))

    def position_and_sign(slot: Slot) -> jax.Array:
        code = slot.positions * 2 + (floats.to_bits(slot.rows) < 0).astype(jnp.int32)
        wanted = best if slot.owners is None else take(best, slot.owners)
        return jnp.where(rank(slot) == wanted, code, NO_POSITION)

    def earliest() -> jax.Array:
        return reduce(Fold(position_and_sign, jnp.minimum, np.int32(NO_POSITION), NO_POSITION))

    # A rank gives back its value, but for the sign of a zero.
    if find_winners:
        codes = earliest()
    else:
        codes = lax.cond((best == 0).any(), earliest, lambda: jnp.zeros(best.shape, jnp.int32))
    negative = (best < 0) | (codes & 1 == 1) & (best == 0)
    bits = jnp.where(negative, jnp.abs(best) | limits.min, best)

    # A NaN ranks lowest, but it wins in a bag's first row.
    first = bags.first_kept(padding_idx)
    first_index = bags.index_at(first[:, None])
    first_row = floats.to_bits(take_rows(table, first_index[:, 0]))
    has_first = (first[:, None] >= 0) & classify(first_index, table.shape[0], None)[0]
    sticks = has_first & floats.is_nan(first_row, dtype)
    empty, spoiled = (best == limits.min) & ~sticks, best == limits.max  # as bits, that is a NaN
    bits = jnp.where(empty, 0, jnp.where(sticks, first_row, bits))
    winners = jnp.where(empty | spoiled, -1, jnp.where(sticks, first[:, None], codes >> 1))
    return floats.from_bits(bits, dtype), winners if find_winners else None
