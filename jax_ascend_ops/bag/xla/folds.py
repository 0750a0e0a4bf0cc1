"""Reductions over the rows of each bag, written so that XLA fuses them with the gather.

For `table[indices].sum(1)`, XLA writes every gathered row to memory before it adds them. Separate
gathers that are combined elementwise fuse into one pass instead. So every strategy here reduces a
group of a few rows at a time in that way; they differ in how they combine the groups' results.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag.bags import Bags, is_pooled
from jax_ascend_ops.bag.xla.groups import GroupedBags, Groups
from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.indexing import int32, iota, take, take_rows
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.runs import BLOCK, add_runs, merge_runs

Strategy = Literal["columns", "scatter", "tree", "empty"]


@dataclasses.dataclass(frozen=True)
class XlaBagTiling:
    """How the XLA path pools.

    Attributes:
        strategy: "columns" loops over the columns of 2-D indices. "scatter" adds each group's
            result to its bag, which is deterministic only on a CPU. "tree" merges the groups of
            each bag in a fixed order. "empty" is for operands without elements.
        group: How many rows one fused pass reduces.
        chunk: How many groups one step of "scatter" handles.
    """

    strategy: Strategy
    group: int = 0
    chunk: int = 0

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value)


class Gathered(NamedTuple):
    """The k-th position of each of G groups, with its row of the table."""

    rows: jax.Array  # [G, D]
    segment_ids: jax.Array | None  # [G], or None if group b belongs to bag b
    positions: jax.Array  # [G, 1]
    weights: jax.Array | None  # [G, 1]


class Fold(NamedTuple):
    """A commutative reduction over the pooled positions of each bag.

    Attributes:
        term: What one position of each group contributes, [G, D].
        combine: `jnp.add`, `jnp.maximum` or `jnp.minimum`.
        identity: The result for an empty bag, in the dtype of the terms.
        if_invalid: The result for a bag with an invalid index. `combine` must preserve it.
    """

    term: Callable[[Gathered], jax.Array]
    combine: Callable[..., jax.Array]
    identity: np.number
    if_invalid: float


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Applies folds to one set of bags. Unless the strategy is "columns", indices must be 1-D."""

    tiling: XlaBagTiling
    table: jax.Array
    bags: Bags
    padding_idx: int | None
    partial: bool

    def __call__(self, fold: Fold) -> jax.Array:
        """The result for each bag, [B, D]."""
        pooled = is_pooled(self.bags.indices, self.table.shape[0], self.padding_idx)
        bags = self.bags._replace(indices=jnp.where(pooled, self.bags.indices, -1))
        if_invalid = np.array(fold.if_invalid, fold.identity.dtype)
        initial = jnp.where(self._has_invalid_index()[:, None], if_invalid, fold.identity)
        if self.tiling.strategy == "columns":
            return self._by_columns(fold, bags, initial)
        grouped = GroupedBags.of(bags, self.tiling.group)
        initial = self._fold(fold, grouped.remainders(), initial)
        if self.tiling.strategy == "scatter":
            return self._by_scatter(fold, grouped, initial)
        return self._by_tree(fold, grouped, initial)

    def _has_invalid_index(self) -> jax.Array:
        rows, none = self.table.shape[0], jnp.zeros(self.bags.num_bags, bool)
        find = functools.partial(self.bags.has_invalid_index, rows, self.padding_idx)
        if self.partial:
            return none
        if self.tiling.strategy != "scatter":
            return find()
        # On a CPU, finding those bags takes a tenth of the total time, and usually there are none.
        # As unsigned integers, negative indices are out of range too.
        any_invalid = self.bags.indices.astype(jnp.uint32).max() >= int32(rows).astype(jnp.uint32)
        return lax.cond(any_invalid, find, lambda: none)

    def _by_columns(self, fold: Fold, bags: Bags, initial: jax.Array) -> jax.Array:
        (num_bags, length), group = bags.indices.shape, self.tiling.group

        def fold_columns(
            first: jax.Array | int, count: int, initial: jax.Array | np.number
        ) -> jax.Array:
            indices, _, weights = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, first, count, 1), bags
            )
            groups = Groups(indices, weights, iota(num_bags) * length + first, None)
            return self._fold(fold, groups, initial, full=True)

        leading = (length - 1) % group + 1  # The columns after these form whole groups.
        return threaded_loop(
            (length - leading) // group,
            lambda step, total: fold.combine(
                total, fold_columns(leading + step * group, group, fold.identity)
            ),
            fold_columns(0, leading, initial),
        )

    def _by_scatter(self, fold: Fold, grouped: GroupedBags, initial: jax.Array) -> jax.Array:
        chunk = self.tiling.chunk
        capacity = ((self.bags.indices.size - 1) // (grouped.size * chunk) + 1) * chunk
        all_groups = grouped.full_groups(capacity)

        def add_chunk(step: jax.Array, total: jax.Array) -> jax.Array:
            groups = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, step * chunk, chunk), all_groups
            )
            results = self._fold(fold, groups, fold.identity, full=True)
            if fold.combine is jnp.add:
                levels = 2 if chunk > BLOCK else 0
                return add_runs(total, groups.segment_ids, results, levels=levels)
            targets = total.at[groups.segment_ids]
            scatter = targets.max if fold.combine is jnp.maximum else targets.min
            return scatter(results, mode="drop", wrap_negative_indices=False)

        steps = lax.div(grouped.group_bounds[-1] + (chunk - 1), int32(chunk))
        is_one_step = is_static(capacity) and capacity == chunk
        return threaded_loop(1 if is_one_step else steps, add_chunk, initial)

    def _by_tree(self, fold: Fold, grouped: GroupedBags, initial: jax.Array) -> jax.Array:
        starts, stops = grouped.group_bounds[:-1], grouped.group_bounds[1:]
        groups = grouped.full_groups(self.bags.indices.size // grouped.size + 1)
        assert groups.segment_ids is not None
        results = self._fold(fold, groups, fold.identity, full=True)
        merged = merge_runs(fold.combine, results, starts, stops, take(stops, groups.segment_ids))
        return jnp.where((starts < stops)[:, None], fold.combine(initial, merged), initial)

    def _fold(
        self, fold: Fold, groups: Groups, initial: jax.Array | np.number, *, full: bool = False
    ) -> jax.Array:
        """[G, D]: `initial` combined with each group's terms. `full` groups have no gaps."""
        # Masking takes a sixth of the time, so it is skipped where only invalid indices would be
        # masked: their bags' results do not depend on the terms.
        needs_mask = not full or self.padding_idx is not None or self.partial
        # The barrier makes XLA compute each index once, and not again for every column.
        indices, total = lax.optimization_barrier(groups.indices), initial
        for k in range(indices.shape[1]):
            weights = None if groups.weights is None else groups.weights[:, k, None]
            positions = groups.starts[:, None] + k
            rows = take_rows(self.table, indices[:, k])
            term = fold.term(Gathered(rows, groups.segment_ids, positions, weights))
            if needs_mask:
                term = jnp.where(indices[:, k, None] >= 0, term, fold.identity)
            total = fold.combine(total, term)
        return cast(jax.Array, total)
