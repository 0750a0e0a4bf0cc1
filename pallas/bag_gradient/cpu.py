"""The table's gradient on a CPU.

Positions are sorted by the row that they name. One thread then sums all of a row's terms in
position order, so the result does not depend on the number of threads. No scratch grows with the
table.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.backends.cpu.sort import RadixSort, SortScratch
from jax_ascend_ops.pallas.bag.arithmetic import Pooling
from jax_ascend_ops.pallas.bag_gradient.tiling import CpuGradientTiling
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div

_PREFETCH_POSITIONS = 8


class Operands(NamedTuple):
    """The kernel's arrays, or their Refs.

    Attributes:
        cotangent: [B, D].
        indices, bounds, scales: As for the forward pass.
        argmax: int32 [B, D], the position that won each maximum, or None.
    """

    cotangent: Any
    indices: Any
    bounds: Any
    scales: Any
    argmax: Any


class _Scratch(NamedTuple):
    sort: SortScratch
    bag_of_position: Any
    mean_cotangent: Any  # [B, D], each row divided by its bag's size; None unless `is_mean`


@dataclasses.dataclass(frozen=True)
class TableGradient:
    """The kernel for one kind of bag.

    Attributes:
        term: `((cotangent row, argmax row), (factor, position))` gives what a position adds to its
            row. The argmax and the factor may be None.
        summing: Adds the terms up.
        by_frequency: Whether each factor is divided by the number of its row's terms.
    """

    tiling: CpuGradientTiling
    term: Callable[[Sequence[Any], Sequence[Any]], jax.Array]
    summing: Pooling
    operands: Operands
    table_rows: int
    padding_idx: int | None
    is_mean: bool
    by_frequency: bool

    def dense(self) -> jax.Array:
        """[V, D], of the cotangent's dtype."""
        result = self._rows_type(self.table_rows)
        blocks = range(ceil_div(self.table_rows, self.tiling.rows_per_block))
        return self._launch("bag_dense_gradient", [Stage(self._write_dense, blocks)], result)

    def sparse(self) -> tuple[jax.Array, jax.Array]:
        """int32 [N] and [N, D]: each row and its sum at its first position, else V and zeros."""
        results = jax.ShapeDtypeStruct((self._size,), jnp.int32), self._rows_type(self._size)
        stages = [
            Stage(self._find_first_positions, range(self._sort.blocks)),
            Stage(self._write_sparse, range(ceil_div(self._size, self.tiling.rows_per_block))),
        ]
        return self._launch("bag_sparse_gradient", stages, results)

    @property
    def _size(self) -> int:
        return self.operands.indices.size

    @property
    def _bags(self) -> int:
        return len(self.operands.cotangent)

    @property
    def _bags_per_block(self) -> int:
        return ceil_div(self._bags, self.tiling.threads)

    @property
    def _sum_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.operands.cotangent.dtype == np.float64 else np.float32)

    @property
    def _sort(self) -> RadixSort:
        tiling = self.tiling
        return RadixSort(self._size, tiling.passes, tiling.digit_bits, tiling.positions_per_block)

    def _rows_type(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, self.tiling.tiles.width), self.operands.cotangent.dtype)

    def _launch(self, name: str, last_stages: list[Stage], results: Any) -> Any:
        operands, stages, mean_cotangent = self.operands, [], None
        if self.is_mean:
            stages = [Stage(self._divide, range(ceil_div(self._bags, self._bags_per_block)))]
            mean_cotangent = jax.ShapeDtypeStruct(operands.cotangent.shape, self._sum_dtype)
        stages.append(Stage(self._list_rows, range(self._sort.blocks)))
        stages += self._sort.stages(lambda operands, results, scratch: scratch.sort)
        bag_of_position = jax.ShapeDtypeStruct((self._size,), jnp.int32)
        flat = {"indices": View.flat(operands.indices), "scales": View.flat(operands.scales)}
        return launch(
            stages + last_stages,
            name=name,
            threads=self.tiling.threads,
            inputs=[operands._replace(**flat)],
            outputs=[results],
            scratch=[_Scratch(self._sort.scratch(), bag_of_position, mean_cotangent)],
        )[0]

    def _divide(self, block: jax.Array, refs: Operands, results: Any, scratch: _Scratch) -> None:
        bounds, tiles = Bounds(refs.bounds, self._bags, self._size), self.tiling.tiles

        def count_kept(position: jax.Array, kept: jax.Array) -> jax.Array:
            return kept + (refs.indices[position] != self.padding_idx).astype(jnp.int32)

        @loops.each(*loops.span(block, self._bags_per_block, self._bags))
        def _(bag: jax.Array) -> None:
            start, stop = bounds.start(bag), bounds.start(bag + 1)
            kept = stop - start
            if self.padding_idx is not None:
                kept = loops.fold(start, stop, count_kept, jnp.int32(0))

            @loops.each(0, tiles.count)
            def _(tile: jax.Array) -> None:
                row = rows.load(tiles, refs.cotangent, bag, tile).astype(self._sum_dtype)
                divisor = jnp.maximum(kept, 1).astype(self._sum_dtype)
                rows.store(tiles, scratch.mean_cotangent, bag, tile, row / divisor)

    def _list_rows(self, block: jax.Array, refs: Operands, results: Any, scratch: _Scratch) -> None:
        """The sort's keys: the row that each position adds to, or V if it adds nothing."""
        bounds = Bounds(refs.bounds, self._bags, self._size)

        def list_position(position: jax.Array, bag: jax.Array) -> None:
            index = refs.indices[position]
            adds = bounds.is_bag(bag) & (index >= 0) & (index < self.table_rows)
            if self.padding_idx is not None:
                adds &= index != self.padding_idx
            scratch.sort.keys[0, position] = lax.select(adds, index, np.int32(self.table_rows))
            scratch.sort.positions[0, position] = position
            scratch.bag_of_position[position] = loops.clamp(bag, self._bags)

        start, stop = loops.span(block, self.tiling.positions_per_block, self._size)
        bounds.for_each_position(start, stop, list_position)

    def _sorted(self, scratch: _Scratch) -> tuple[Any, Any, Any]:
        """The sorted rows, their positions, and N int32 that the sort no longer needs."""
        keys, positions, row = scratch.sort.keys, scratch.sort.positions, self._sort.result_row
        return keys.at[row], positions.at[row], positions.at[1 - row]

    def _write_dense(self, block: jax.Array, refs: Operands, out: Any, scratch: _Scratch) -> None:
        sorted_rows, _, _ = self._sorted(scratch)
        first_row, last_row = loops.span(block, self.tiling.rows_per_block, self.table_rows)

        def write_row(row: jax.Array, start: jax.Array) -> jax.Array:
            stop = loops.advance_while(start, self._size, lambda k: sorted_rows[k] == row)
            self._write_sum(refs, scratch, start, stop, out, row)
            return stop

        start = loops.lower_bound(self._size, lambda k: sorted_rows[k] >= first_row)
        loops.fold(first_row, last_row, write_row, start)

    def _find_first_positions(
        self, block: jax.Array, refs: Operands, out: Any, scratch: _Scratch
    ) -> None:
        """Gives each row's first position the sorted index of its terms, and other positions N."""
        sorted_rows, positions, starts = self._sorted(scratch)

        @loops.each(*loops.span(block, self.tiling.positions_per_block, self._size))
        def _(k: jax.Array) -> None:
            is_first = (k == 0) | (sorted_rows[k] != sorted_rows[jnp.maximum(k - 1, 0)])
            is_first &= sorted_rows[k] < self.table_rows
            starts[positions[k]] = lax.select(is_first, k, np.int32(self._size))

    def _write_sparse(self, block: jax.Array, refs: Operands, out: Any, scratch: _Scratch) -> None:
        (sorted_rows, positions, starts), (out_rows, out_sums) = self._sorted(scratch), out

        @loops.each(*loops.span(block, self.tiling.rows_per_block, self._size))
        def _(position: jax.Array) -> None:
            coming = starts[loops.clamp(position + _PREFETCH_POSITIONS, self._size)]
            for ref in (sorted_rows, positions):
                primitives.prefetch(ref.at[loops.clamp(coming, self._size)])
            start = starts[position]
            row = sorted_rows[loops.clamp(start, self._size)]
            stop = loops.advance_while(start, self._size, lambda k: sorted_rows[k] == row)
            out_rows[position] = lax.select(start < stop, row, np.int32(self.table_rows))
            self._write_sum(refs, scratch, start, stop, out_sums, position, in_row_order=False)

    def _write_sum(
        self,
        refs: Operands,
        scratch: _Scratch,
        start: jax.Array,
        stop: jax.Array,
        out: Any,
        out_row: jax.Array,
        *,
        in_row_order: bool = True,
    ) -> None:
        """Stores the sum of the terms from sorted index `start` to `stop`, or zeros.

        Args:
            in_row_order: Whether the following terms will be summed next, and so are prefetched.
        """
        tiles, positions = self.tiling.tiles, self._sorted(scratch)[1]
        cotangent = scratch.mean_cotangent if self.is_mean else refs.cotangent

        @loops.each(0, tiles.count)
        def _(tile: jax.Array) -> None:
            def prefetch(k: jax.Array) -> None:
                far, near = (
                    positions[loops.clamp(k + steps * _PREFETCH_POSITIONS, self._size)]
                    for steps in (2, 1)
                )
                primitives.prefetch(scratch.bag_of_position.at[far])
                rows.prefetch(tiles, cotangent, scratch.bag_of_position[near], tile)

            def add_term(k: jax.Array, state: Any) -> Any:
                if in_row_order:
                    prefetch(k)
                position = positions[k]
                bag = scratch.bag_of_position[position]
                loaded = [
                    None if ref is None else rows.load(tiles, ref, bag, tile)
                    for ref in (cotangent, refs.argmax)
                ]
                term = self.term(loaded, (self._factor(refs, position, stop - start), position))
                return self.summing.add(
                    state, term, index=jnp.int32(0), position=position, weight=None, in_bag=True
                )

            @pl.when(start == stop)
            def _() -> None:
                rows.store(tiles, out, out_row, tile, jnp.zeros(tiles.lanes, out.dtype))

            @pl.when(start != stop)
            def _() -> None:
                state = self.summing.start(jnp.zeros(tiles.lanes, self._sum_dtype))
                settle, run = self.summing.compensate, self.tiling.settle_rows
                state = loops.fold_in_runs(start, stop, add_term, settle, run, state)
                rows.store(tiles, out, out_row, tile, self.summing.finish(state)[0])

    def _factor(self, refs: Operands, position: jax.Array, terms: jax.Array) -> jax.Array | None:
        scale = None if refs.scales is None else refs.scales[position].astype(self._sum_dtype)
        if self.by_frequency:
            return (1 if scale is None else scale) / terms.astype(self._sum_dtype)
        return scale
