"""The forward pass in XLA: the choice of strategy, and each mode written as folds."""

from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag.bags import NO_POSITION, Bags, by_sample, in_table, pooled_dtype
from jax_ascend_ops.bag.options import ForwardAttributes, Mode
from jax_ascend_ops.bag.packing import Packing, row_width
from jax_ascend_ops.bag.xla.folds import Fold, Gathered, Reducer, Strategy, XlaBagTiling
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.division import divide
from jax_ascend_ops.core.indexing import take, take_rows
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.pallas.tiling import ceil_div

# The size of one step's partial results. The allocator serves this much without page faults.
_CHUNK_ELEMENTS = 2**19
# A batch of longer 2-D bags has few of them, so cutting them into groups gives more parallelism.
_MAX_LENGTH_BY_COLUMNS = 1024


def _bounds(offsets: jax.Array, end: jax.Array, *, append_end: bool) -> jax.Array:
    return lax.cummax(jnp.clip(jnp.append(offsets, end) if append_end else offsets, 0, end))


def _make_tiling(
    device: Device,
    table: ArrayType,
    bags: Bags,
    *,
    mode: Mode,
    packing: Packing | None = None,
    strategy: Strategy | None = None,
    group: int | None = None,
    chunk: int | None = None,
    **_: object,
) -> XlaBagTiling:
    if is_empty(*table.shape, *bags.indices.shape, bags.num_bags):
        return XlaBagTiling("empty")
    length, width, positions = bags.indices.shape[-1], row_width(table, packing), bags.indices.size
    group = group or _group_size(device, table, bags, mode)
    # "columns" is the only strategy that needs no communication when the bags are sharded.
    by_columns = is_static(length) and (length <= _MAX_LENGTH_BY_COLUMNS or device.partitioned)
    if strategy in (None, "columns") and bags.bounds is None and by_columns:
        return XlaBagTiling("columns", group)
    if device.platform != "cpu" or strategy == "tree":
        return XlaBagTiling("tree", group)
    if chunk is None:
        chunk = min(max(_CHUNK_ELEMENTS // width, 16), 4096) if is_static(width) else 1024
        if is_static(positions):  # Make the steps equal, so that the last is not mostly padding.
            chunk = ceil_div(positions, group * ceil_div(positions, group * chunk))
    return XlaBagTiling("scatter", group, chunk)


def _group_size(device: Device, table: ArrayType, bags: Bags, mode: Mode) -> int:
    """Small for short bags, whose remainders each cost a whole group; large for narrow rows."""
    if device.platform != "cpu" or not is_static(bags.indices.size, bags.num_bags, table.shape[1]):
        return 8
    mean_length = bags.indices.size / bags.num_bags
    if mean_length < 8 and bags.bounds is not None:
        return 4
    is_narrow = table.shape[1] * table.dtype.itemsize <= 128
    return 16 if is_narrow and mean_length >= 32 and mode != "max" else 8


def _pool(
    tiling: XlaBagTiling, table: jax.Array, bags: Bags, **attributes: Unpack[ForwardAttributes]
) -> tuple[jax.Array, jax.Array | None]:
    mode, padding_idx = attributes["mode"], attributes["padding_idx"]
    find_argmax, partial = attributes["find_argmax"], attributes.get("partial", False)
    packing, features = attributes.get("packing"), attributes.get("features", 1)
    if tiling.strategy == "empty":
        y = by_sample(_pool_nothing(table, bags, attributes), features)
        return y, jnp.full(y.shape, -1, jnp.int32) if find_argmax else None
    if tiling.strategy != "columns":
        bags = Bags(*bags.flat())
    reduce = Reducer(tiling, table, bags, padding_idx, partial)
    if mode == "max":
        return _maximum(reduce, table, bags, padding_idx, find_argmax)

    sum_dtype = floats.accumulator_dtype(table.dtype)

    def weighted_rows(gathered: Gathered) -> jax.Array:
        rows = gathered.rows.astype(sum_dtype) if packing is None else packing.unpack(gathered.rows)
        return rows if gathered.weights is None else rows * gathered.weights.astype(sum_dtype)

    total = reduce(Fold(weighted_rows, jnp.add, sum_dtype.type(0), np.nan))
    if mode == "mean" and not partial:
        total = divide(total, jnp.maximum(bags.sizes(padding_idx), 1)[:, None])
    return by_sample(total.astype(pooled_dtype(table.dtype, attributes)), features), None


def _pool_nothing(table: jax.Array, bags: Bags, attributes: ForwardAttributes) -> jax.Array:
    """y when an operand has no elements. If the table has no rows, no index is valid."""
    shape = bags.num_bags, row_width(table, attributes.get("packing"))
    y = jnp.zeros(shape, pooled_dtype(table.dtype, attributes))
    if is_empty(table.shape[0]) and not attributes.get("partial"):
        y = jnp.where(bags.sizes(attributes["padding_idx"])[:, None] > 0, jnp.nan, y)
    return y


def _maximum(
    reduce: Reducer, table: jax.Array, bags: Bags, padding_idx: int | None, find_argmax: bool
) -> tuple[jax.Array, jax.Array | None]:
    """One pass finds the greatest sort key. A second, if needed, finds its first position."""
    dtype, bits_dtype = table.dtype, floats.bits_dtype(table.dtype)
    limits = np.iinfo(bits_dtype)

    def sort_key(gathered: Gathered) -> jax.Array:
        return floats.argmax_key(floats.to_bits(gathered.rows), dtype)

    max_key = reduce(Fold(sort_key, jnp.maximum, bits_dtype.type(limits.min), limits.max))

    def position_and_sign(gathered: Gathered) -> jax.Array:
        """2 · position + the sign bit, where an element equals its bag's maximum."""
        packed = gathered.positions * 2 + (floats.to_bits(gathered.rows) < 0).astype(jnp.int32)
        ids = gathered.segment_ids
        wanted = max_key if ids is None else take(max_key, ids)
        return jnp.where(sort_key(gathered) == wanted, packed, NO_POSITION)

    def find_first() -> jax.Array:
        return reduce(Fold(position_and_sign, jnp.minimum, np.int32(NO_POSITION), NO_POSITION))

    # The sort key encodes the value, except for the sign of zero. So the second pass is needed
    # only for the argmax, or if some maximum is zero.
    if find_argmax:
        packed = find_first()
    else:
        any_zero = (max_key == 0).any()
        packed = lax.cond(any_zero, find_first, lambda: jnp.zeros(max_key.shape, jnp.int32))
    is_negative = (max_key < 0) | (packed & 1 == 1) & (max_key == 0)
    bits = jnp.where(is_negative, jnp.abs(max_key) | limits.min, max_key)

    # NaN has the lowest key, but a NaN in a bag's first kept row is the result.
    first = bags.first_kept(padding_idx)
    first_index = bags.index_at(first[:, None])
    first_row = floats.to_bits(take_rows(table, first_index[:, 0]))
    has_first = (first[:, None] >= 0) & in_table(first_index, table.shape[0])
    first_is_nan = has_first & floats.is_nan(first_row, dtype)
    bag_is_empty = (max_key == limits.min) & ~first_is_nan
    is_invalid = max_key == limits.max  # Read as the bits of a float, that key is already a NaN.
    bits = jnp.where(bag_is_empty, 0, jnp.where(first_is_nan, first_row, bits))
    argmax = jnp.where(first_is_nan, first[:, None], packed >> 1)
    argmax = jnp.where(bag_is_empty | is_invalid, -1, argmax)
    return floats.from_bits(bits, dtype), argmax if find_argmax else None


BOUNDS = Backend.untiled(_bounds)
POOL = Backend(_make_tiling, _pool, sweep=({"group": 4}, {"group": 8}, {"group": 16}))
