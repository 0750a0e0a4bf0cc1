"""The table's gradient on a CPU.

Positions are sorted by the row that they name. One thread then sums all of a row's terms in
position order, so the result does not depend on the number of threads. Scratch memory grows with
the number of indices, and not with the table.
"""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.backends.cpu.sort import RadixSort, SortScratch
from jax_ascend_ops.pallas.bag.arithmetic import GradientTerm, Pooling
from jax_ascend_ops.pallas.bag_gradient.tiling import CpuGradientTiling
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div

_PREFETCH_POSITIONS = 8

_ArrayOrRef = TypeVar("_ArrayOrRef")


class Operands(NamedTuple, Generic[_ArrayOrRef]):
    """The kernel's arrays, or their Refs.

    Attributes:
        cotangent: [B, D].
        indices, bounds, weights: As for the forward pass.
        argmax: int32 [B, D], the position of each maximum, or None.
    """

    cotangent: _ArrayOrRef
    indices: _ArrayOrRef
    bounds: _ArrayOrRef | None
    weights: _ArrayOrRef | None
    argmax: _ArrayOrRef | None


_Inputs = Operands[jax.Ref]
_SparseOutputs = tuple[jax.Ref, jax.Ref]  # rows [N] and sums [N, D]


class _Scratch(NamedTuple):
    sort: SortScratch
    bag_of_position: jax.Ref
    mean_cotangent: jax.Ref  # [B, D], divided by the bags' sizes; None unless `is_mean`


@dataclasses.dataclass(frozen=True)
class TableGradient:
    """The kernel for one call. `dense` and `sparse` run it, and the other methods are its stages.

    Attributes:
        term: `((cotangent row, argmax row), (factor, position))` gives what a position adds to its
            row. The argmax and the factor may be None.
        summing: The arithmetic that sums a row's terms.
        by_frequency: Whether each factor is divided by the number of its row's terms.
    """

    tiling: CpuGradientTiling
    term: GradientTerm
    summing: Pooling[Any]
    operands: Operands[jax.Array]
    table_rows: int
    padding_idx: int | None
    is_mean: bool
    by_frequency: bool

    def dense(self) -> jax.Array:
        """The gradient [V, D], in the cotangent's dtype."""
        result = self._rows_type(self.table_rows)
        blocks = range(ceil_div(self.table_rows, self.tiling.rows_per_block))
        return self._launch("bag_dense_gradient", [Stage(self._write_dense, blocks)], result)

    def sparse(self) -> tuple[jax.Array, jax.Array]:
        """Each row and its sum at the row's first position, and V and zeros at the others."""
        results = jax.ShapeDtypeStruct((self._size,), jnp.int32), self._rows_type(self._size)
        stages = [
            Stage(self._find_first_positions, range(self._sort.blocks)),
            Stage(self._write_sparse, range(ceil_div(self._size, self.tiling.rows_per_block))),
        ]
        return self._launch("bag_sparse_gradient", stages, results)

    @property
    def _size(self) -> int:
        """N, the number of positions."""
        return self.operands.indices.size

    @property
    def _num_bags(self) -> int:
        return len(self.operands.cotangent)

    @property
    def _bags_per_block(self) -> int:
        return ceil_div(self._num_bags, self.tiling.threads)

    @property
    def _sum_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.operands.cotangent.dtype == np.float64 else np.float32)

    @property
    def _sort(self) -> RadixSort:
        tiling = self.tiling
        return RadixSort(self._size, tiling.passes, tiling.digit_bits, tiling.positions_per_block)

    def _rows_type(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, self.tiling.tiles.width), self.operands.cotangent.dtype)

    def _launch(self, name: str, last_stages: list[Stage], results: object) -> Any:
        operands, stages, mean_cotangent = self.operands, [], None
        if self.is_mean:
            blocks = range(ceil_div(self._num_bags, self._bags_per_block))
            stages = [Stage(self._divide_by_bag_sizes, blocks)]
            mean_cotangent = jax.ShapeDtypeStruct(operands.cotangent.shape, self._sum_dtype)
        stages.append(Stage(self._write_sort_keys, range(self._sort.blocks)))
        stages += self._sort.stages(lambda operands, results, scratch: scratch.sort)
        bag_of_position = jax.ShapeDtypeStruct((self._size,), jnp.int32)
        flat = {"indices": View.flat(operands.indices), "weights": View.flat(operands.weights)}
        return launch(
            stages + last_stages,
            name=name,
            threads=self.tiling.threads,
            inputs=[Operands(**operands._asdict() | flat)],
            outputs=[results],
            scratch=[_Scratch._make((self._sort.scratch(), bag_of_position, mean_cotangent))],
        )[0]

    def _divide_by_bag_sizes(
        self, block: jax.Array, refs: _Inputs, out: object, scratch: _Scratch
    ) -> None:
        bounds, tiles = Bounds(refs.bounds, self._num_bags, self._size), self.tiling.tiles

        def count_kept(position: jax.Array, kept: jax.Array) -> jax.Array:
            return kept + (refs.indices[position] != self.padding_idx).astype(jnp.int32)

        @loops.each(*loops.span(block, self._bags_per_block, self._num_bags))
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

    def _write_sort_keys(
        self, block: jax.Array, refs: _Inputs, out: object, scratch: _Scratch
    ) -> None:
        """A position's key is the row that it contributes to, or V if there is none."""
        bounds = Bounds(refs.bounds, self._num_bags, self._size)

        def write_key(position: jax.Array, bag: jax.Array) -> None:
            index = refs.indices[position]
            contributes = bounds.is_bag(bag) & (index >= 0) & (index < self.table_rows)
            if self.padding_idx is not None:
                contributes &= index != self.padding_idx
            key = lax.select(contributes, index, np.int32(self.table_rows))
            scratch.sort.keys[0, position] = key
            scratch.sort.positions[0, position] = position
            scratch.bag_of_position[position] = loops.clamp(bag, self._num_bags)

        start, stop = loops.span(block, self.tiling.positions_per_block, self._size)
        bounds.for_each_position(start, stop, write_key)

    def _sorted(self, scratch: _Scratch) -> tuple[jax.Ref, jax.Ref, jax.Ref]:
        """The sorted rows, their positions, and an int32 [N] that the sort has finished with."""
        keys, positions, row = scratch.sort.keys, scratch.sort.positions, self._sort.result_row
        return keys.at[row], positions.at[row], positions.at[1 - row]

    def _write_dense(
        self, block: jax.Array, refs: _Inputs, out: jax.Ref, scratch: _Scratch
    ) -> None:
        sorted_rows, _, _ = self._sorted(scratch)
        first_row, stop_row = loops.span(block, self.tiling.rows_per_block, self.table_rows)

        def write_row(row: jax.Array, start: jax.Array) -> jax.Array:
            stop = loops.advance_while(start, self._size, lambda k: sorted_rows[k] == row)
            self._write_sum(refs, scratch, start, stop, out, row)
            return stop

        start = loops.lower_bound(self._size, lambda k: sorted_rows[k] >= first_row)
        loops.fold(first_row, stop_row, write_row, start)

    def _find_first_positions(
        self, block: jax.Array, refs: _Inputs, out: object, scratch: _Scratch
    ) -> None:
        """Records where each row's terms start in the sort, at its first position; N elsewhere."""
        sorted_rows, positions, starts = self._sorted(scratch)

        @loops.each(*loops.span(block, self.tiling.positions_per_block, self._size))
        def _(k: jax.Array) -> None:
            is_first = (k == 0) | (sorted_rows[k] != sorted_rows[jnp.maximum(k - 1, 0)])
            is_first &= sorted_rows[k] < self.table_rows
            starts[positions[k]] = lax.select(is_first, k, np.int32(self._size))

    def _write_sparse(
        self, block: jax.Array, refs: _Inputs, out: _SparseOutputs, scratch: _Scratch
    ) -> None:
        (sorted_rows, positions, starts), (out_rows, out_sums) = self._sorted(scratch), out

        @loops.each(*loops.span(block, self.tiling.rows_per_block, self._size))
        def _(position: jax.Array) -> None:
            upcoming = starts[loops.clamp(position + _PREFETCH_POSITIONS, self._size)]
            for ref in (sorted_rows, positions):
                primitives.prefetch(ref.at[loops.clamp(upcoming, self._size)])
            start = starts[position]
            row = sorted_rows[loops.clamp(start, self._size)]
            stop = loops.advance_while(start, self._size, lambda k: sorted_rows[k] == row)
            out_rows[position] = lax.select(start < stop, row, np.int32(self.table_rows))
            self._write_sum(refs, scratch, start, stop, out_sums, position, in_row_order=False)

    def _write_sum(
        self,
        refs: _Inputs,
        scratch: _Scratch,
        start: jax.Array,
        stop: jax.Array,
        out: jax.Ref,
        out_row: jax.Array,
        *,
        in_row_order: bool = True,
    ) -> None:
        """Stores in `out[out_row]` the sum of the sorted terms `start` to `stop`, or zeros.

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

            def add_term(k: jax.Array, state: object) -> object:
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
                compensate, run = self.summing.compensate, self.tiling.compensate_every
                state = loops.fold_in_runs(start, stop, add_term, compensate, run, state)
                rows.store(tiles, out, out_row, tile, self.summing.finish(state)[0])

    def _factor(self, refs: _Inputs, position: jax.Array, num_terms: jax.Array) -> jax.Array | None:
        weight = None if refs.weights is None else refs.weights[position].astype(self._sum_dtype)
        if self.by_frequency:
            return (1 if weight is None else weight) / num_terms.astype(self._sum_dtype)
        return weight
