"""Reductions over the rows of each bag, in the forms that XLA compiles well.

`table[indices].sum(1)` writes every gathered row out before it adds them. Separate gathers that are
combined elementwise fuse into one pass instead, so every form here folds a fixed number of rows at
a time that way. They differ in how those partial results come together.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import Bags, classify, take_rows
from jax_ascend_ops.bag.groups import Groups, Picked
from jax_ascend_ops.bag.runs import BLOCK, add_runs, merge_runs
from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_static


@dataclasses.dataclass(frozen=True)
class XlaBagTiling:
    """How the XLA path pools.

    Attributes:
        strategy: "columns" walks 2-D indices. "scatter" adds chunks of groups to their bags, which
            is ordered only on a CPU. "tree" merges all groups in a fixed order. "empty" has no
            work.
        group: Rows folded in one fused pass.
        chunk: Groups in one step of "scatter".
    """

    strategy: Literal["columns", "scatter", "tree", "empty"]
    group: int = 0
    chunk: int = 0

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value)


class Slot(NamedTuple):
    """One position of each of several groups."""

    rows: jax.Array  # [groups, D]
    owners: jax.Array | None  # [groups]; None if each bag has one group
    positions: jax.Array  # [groups, 1]
    scales: jax.Array | None  # [groups, 1]


class Fold(NamedTuple):
    """A commutative reduction over the usable positions of each bag.

    Attributes:
        term: What one position contributes, [groups, D].
        neutral: The result for a bag without any, as a NumPy scalar of the terms' dtype.
        spoiled: What a bad index contributes.
    """

    term: Callable[[Slot], jax.Array]
    combine: Any  # jnp.add, jnp.maximum or jnp.minimum
    neutral: Any
    spoiled: Any


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Applies folds to one set of bags, in the form that the tiling names."""

    tiling: XlaBagTiling
    table: jax.Array
    bags: Bags
    padding_idx: int | None
    partial: bool

    def __call__(self, fold: Fold) -> jax.Array:
        """[B, D]."""
        usable = classify(self.bags.indices, self.table.shape[0], self.padding_idx)[0]
        bags = self.bags._replace(indices=jnp.where(usable, self.bags.indices, -1))
        start = self._start(fold, self._spoiled())
        if self.tiling.strategy == "columns":
            return self._by_columns(fold, bags, start)
        groups = Groups.cut(bags, self.tiling.group)
        heads = self._fold(fold, groups.heads(), start)
        return (self._by_scatter if self.tiling.chunk else self._by_tree)(fold, groups, heads)

    def _spoiled(self) -> jax.Array:
        rows, none = self.table.shape[0], jnp.zeros(self.bags.count, bool)
        if self.partial:
            return none
        if self.tiling.strategy != "scatter":
            return self.bags.spoiled(rows)
        # On a CPU, finding which bags costs a tenth of the whole, and mostly there are none.
        any_bad = self.bags.indices.astype(jnp.uint32).max() >= int32(rows).astype(jnp.uint32)
        return lax.cond(any_bad, lambda: self.bags.spoiled(rows), lambda: none)

    def _start(self, fold: Fold, spoiled: jax.Array) -> jax.Array:
        return jnp.where(spoiled[:, None], fold.neutral.dtype.type(fold.spoiled), fold.neutral)

    def _by_columns(self, fold: Fold, bags: Bags, start: jax.Array) -> jax.Array:
        (count, length), size = bags.indices.shape, self.tiling.group

        def columns(first: Any, size: int, start: Any) -> jax.Array:
            rows, _, scales = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, first, size, 1), bags
            )
            picked = Picked(rows, scales, iota(count) * length + first, None)
            return self._fold(fold, picked, start, full=True)

        head = (length - 1) % size + 1
        return threaded_loop(
            (length - head) // size,
            lambda step, total: fold.combine(
                total, columns(head + step * size, size, fold.neutral)
            ),
            columns(0, head, start),
        )

    def _by_scatter(self, fold: Fold, groups: Groups, heads: jax.Array) -> jax.Array:
        chunk = self.tiling.chunk
        count = ((self.bags.indices.size - 1) // (groups.size * chunk) + 1) * chunk
        bodies = groups.bodies(count)

        def add_chunk(step: jax.Array, total: jax.Array) -> jax.Array:
            picked = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, step * chunk, chunk), bodies
            )
            parts = self._fold(fold, picked, fold.neutral, full=True)
            if fold.combine is jnp.add:
                return add_runs(total, picked.owners, parts, levels=2 * (chunk > BLOCK))
            place = total.at[picked.owners]
            scatter = place.max if fold.combine is jnp.maximum else place.min
            return scatter(parts, mode="drop", wrap_negative_indices=False)

        steps = lax.div(groups.firsts[-1] + (chunk - 1), int32(chunk))
        return threaded_loop(1 if is_static(count) and count == chunk else steps, add_chunk, heads)

    def _by_tree(self, fold: Fold, groups: Groups, heads: jax.Array) -> jax.Array:
        firsts, stops = groups.firsts[:-1], groups.firsts[1:]
        bodies = groups.bodies(self.bags.indices.size // groups.size + 1)
        parts = self._fold(fold, bodies, fold.neutral, full=True)
        merged = merge_runs(fold.combine, parts, firsts, stops, take(stops, bodies.owners))
        return jnp.where((firsts < stops)[:, None], fold.combine(heads, merged), heads)

    def _fold(self, fold: Fold, picked: Picked, start: Any, *, full: bool = False) -> jax.Array:
        """[groups, D]: `start` combined with the terms of what is `picked`."""
        # Masks cost a sixth of the time. A bad index needs none, as it spoils the result anyway.
        masked = not full or self.padding_idx is not None or self.partial
        # Behind the barrier row numbers are computed once, not in the fused loop over columns.
        rows, total = lax.optimization_barrier(picked.rows), start
        for k in range(rows.shape[1]):
            scales = None if picked.scales is None else picked.scales[:, k, None]
            positions = picked.starts[:, None] + k
            term = fold.term(
                Slot(take_rows(self.table, rows[:, k]), picked.owners, positions, scales)
            )
            if masked:
                term = jnp.where(rows[:, k, None] >= 0, term, fold.neutral)
            total = fold.combine(total, term)
        return total
