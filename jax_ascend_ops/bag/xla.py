"""EmbeddingBag tuned for XLA.

`table[indices].sum(1)` writes every gathered row out before it adds them. Separate gathers that are
combined elementwise fuse into one pass instead, so every form here folds a fixed number of rows at
a time that way. They differ in how those partial results come together.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag import reference
from jax_ascend_ops.bag.bags import NO_POSITION, Bags, classify, take_rows
from jax_ascend_ops.bag.groups import Groups, merge_runs
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_empty, is_static

_GROUP = 8  # more gathers in one pass are no faster
_CHUNK_ELEMENTS = 2**17  # partial results that stay in the L2 until they are scattered
_MAX_COLUMNS = 1024  # longer 2-D bags are few, and spread better as groups


@dataclasses.dataclass(frozen=True)
class XlaBagTiling:
    """How the XLA path pools.

    Attributes:
        form: "columns" walks 2-D indices. "scatter" adds each chunk of groups to its bags, which is
            ordered only on a CPU. "tree" merges all groups in a fixed order. "empty" has no work.
        group: Rows folded in one fused pass.
        chunk: Groups in one step of "scatter".
    """

    form: str
    group: int = 0
    chunk: int = 0

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value)


def plan(
    device: Device,
    table: Any,
    *operands: Any,
    form: str | None = None,
    group: int = _GROUP,
    chunk: int | None = None,
    **attributes: Any,
) -> XlaBagTiling:
    bags = Bags(*operands)
    if is_empty(*table.shape, *bags.indices.shape, bags.count):
        return XlaBagTiling("empty")
    length = bags.indices.shape[-1]
    # Only this form leaves bags that are split over devices where they are.
    by_columns = is_static(length) and (length <= _MAX_COLUMNS or device.partitioned)
    if form is None and bags.bounds is None and by_columns:
        return XlaBagTiling("columns", group)
    if device.platform != "cpu" or form == "tree":
        return XlaBagTiling("tree", group)
    if chunk is None:
        chunk = max(_CHUNK_ELEMENTS // table.shape[1], 16) if is_static(table.shape[1]) else 1024
        if is_static(bags.indices.size):
            chunk = min(chunk, 4096, bags.indices.size // group + 1)
    return XlaBagTiling("scatter", group, chunk)


class _Slot(NamedTuple):
    """One position of each of several groups."""

    rows: jax.Array  # [groups, D]
    owners: jax.Array | None  # [groups]; None if each bag has one group
    positions: jax.Array  # [groups, 1]
    scales: jax.Array | None  # [groups, 1]


class _Fold(NamedTuple):
    """A commutative reduction over the usable positions of each bag.

    Attributes:
        term: What one position contributes, [groups, D].
        neutral: The result for a bag without any, as a NumPy scalar of the terms' dtype.
        spoiled: What a bad index contributes.
    """

    term: Callable[[_Slot], jax.Array]
    combine: Any  # jnp.add, jnp.maximum or jnp.minimum
    neutral: Any
    spoiled: Any


def pool(tiling: XlaBagTiling, table: jax.Array, *operands: Any, **attributes: Any) -> Any:
    if tiling.form == "empty":
        return reference.pool(table, *operands, **attributes)
    bags, padding_idx = Bags(*operands), attributes["padding_idx"]
    bags, partial = bags if tiling.form == "columns" else bags.flat(), "partial" in attributes
    reduce = _Reducer(tiling, table, bags, padding_idx, partial)
    if attributes["mode"] == "max":
        return _maximum(reduce, table, bags, padding_idx, attributes["find_winners"])

    wide = floats.accumulator_dtype(table.dtype)

    def scaled_row(slot: _Slot) -> jax.Array:
        rows = slot.rows.astype(wide)
        return rows if slot.scales is None else rows * slot.scales.astype(wide)

    total = reduce(_Fold(scaled_row, jnp.add, wide.type(0), np.nan))
    if partial:
        return total, None
    if attributes["mode"] == "mean":
        total = floats.divide(total, jnp.maximum(bags.sizes(padding_idx), 1)[:, None])
    return total.astype(table.dtype), None


def _maximum(
    reduce: Callable[[_Fold], jax.Array],
    table: jax.Array,
    bags: Bags,
    padding_idx: int | None,
    find_winners: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """One pass finds the greatest rank. A second, where needed, finds who had it first."""
    dtype, bits_dtype = table.dtype, floats.bits_dtype(table.dtype)
    limits = np.iinfo(bits_dtype)

    def rank(slot: _Slot) -> jax.Array:
        return floats.rank(floats.to_bits(slot.rows), dtype)

    best = reduce(_Fold(rank, jnp.maximum, bits_dtype.type(limits.min), limits.max))

    def position_and_sign(slot: _Slot) -> jax.Array:
        code = slot.positions * 2 + (floats.to_bits(slot.rows) < 0).astype(jnp.int32)
        wanted = best if slot.owners is None else take(best, slot.owners)
        return jnp.where(rank(slot) == wanted, code, NO_POSITION)

    def earliest() -> jax.Array:
        return reduce(_Fold(position_and_sign, jnp.minimum, np.int32(NO_POSITION), NO_POSITION))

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


@dataclasses.dataclass(frozen=True)
class _Reducer:
    """Applies folds to one set of bags, in the form that the tiling names."""

    tiling: XlaBagTiling
    table: jax.Array
    bags: Bags
    padding_idx: int | None
    partial: bool

    def __call__(self, fold: _Fold) -> jax.Array:
        """[B, D]."""
        if self.tiling.form == "columns":
            return self._by_columns(fold)
        size, chunk = self.tiling.group, self.tiling.chunk
        groups = Groups.cut(self.bags, size, spare=chunk or 1)
        used = iota(size - 1)[None] < groups.heads[:, None]
        heads = self._from(fold, None, self.bags.bounds[:-1], size - 1, used)
        if is_static(self.bags.indices.size) and self.bags.indices.size < size:
            return heads
        return (self._by_scatter if chunk else self._by_tree)(fold, groups, heads)

    def _by_columns(self, fold: _Fold) -> jax.Array:
        count, length = self.bags.indices.shape

        def columns(start: Any, size: int) -> jax.Array:
            picked = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, 1), self.bags)
            return self._fold(fold, None, iota(count) * length + start, picked, None)

        size = self.tiling.group
        head = (length - 1) % size + 1
        if head == length:
            return columns(0, head)
        return lax.fori_loop(
            int32(0),
            int32((length - head) // size),
            lambda step, partial: fold.combine(partial, columns(head + step * size, size)),
            columns(0, head),
        )

    def _by_scatter(self, fold: _Fold, groups: Groups, heads: jax.Array) -> jax.Array:
        chunk = self.tiling.chunk
        method = {jnp.add: "add", jnp.maximum: "max", jnp.minimum: "min"}[fold.combine]

        def add_chunk(step: jax.Array, total: jax.Array) -> jax.Array:
            owners, starts = groups.locate(step * chunk, chunk)
            parts = self._from(fold, owners, starts, groups.size)
            scatter = getattr(total.at[owners], method)
            return scatter(parts, mode="drop", indices_are_sorted=True, wrap_negative_indices=False)

        steps = lax.div(groups.firsts[-1] + (chunk - 1), int32(chunk))
        return lax.fori_loop(int32(0), steps, add_chunk, heads)

    def _by_tree(self, fold: _Fold, groups: Groups, heads: jax.Array) -> jax.Array:
        owners, starts = groups.locate(int32(0), groups.owners.shape[0])
        parts = self._from(fold, owners, starts, groups.size)
        firsts, stops = groups.firsts[:-1], groups.firsts[1:]
        merged = merge_runs(fold.combine, parts, firsts, stops, take(stops, owners))
        return jnp.where((firsts < stops)[:, None], fold.combine(heads, merged), heads)

    def _from(
        self, fold: _Fold, owners: Any, starts: jax.Array, size: int, used: Any = None
    ) -> jax.Array:
        """Folds the `size` positions from each of `starts`, or those of them that are `used`."""
        positions = starts[:, None] + iota(size)[None]
        picked = jax.tree.map(lambda x: take(x, positions), self.bags._replace(bounds=None))
        return self._fold(fold, owners, starts, picked, used)

    def _fold(
        self, fold: _Fold, owners: Any, starts: jax.Array, picked: Bags, used: Any
    ) -> jax.Array:
        """[groups, D], from the indices and scales [groups, size] that are `picked`."""
        usable, bad = classify(picked.indices, self.table.shape[0], self.padding_idx)
        if used is not None:
            usable, bad = usable & used, bad & used
        # Masks cost a sixth of the time. A bad index needs none, as it spoils the result anyway.
        masked = used is not None or self.padding_idx is not None or self.partial
        # Behind the barrier row numbers are computed once, not in the fused loop over columns.
        rows = lax.optimization_barrier(jnp.where(usable, picked.indices, -1))
        spoiled = fold.neutral.dtype.type(fold.spoiled)
        partial = jnp.where(bad.any(1, keepdims=True) & (not self.partial), spoiled, fold.neutral)
        for k in range(rows.shape[1]):
            scales = None if picked.scales is None else picked.scales[:, k, None]
            slot = _Slot(take_rows(self.table, rows[:, k]), owners, starts[:, None] + k, scales)
            term = fold.term(slot)
            if masked:
                term = jnp.where(rows[:, k, None] >= 0, term, fold.neutral)
            partial = fold.combine(partial, term)
        return partial
