"""What the CPU kernels that need a table's gradient share: its terms, sorted by row.

Positions are sorted by the row that they name. One thread then sums all of a row's terms in
position order, so the result does not depend on the number of threads. Scratch memory grows with
the number of indices, and not with the table.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.backends.cpu.sort import RadixSort, SortScratch
from jax_ascend_ops.pallas.bag.arithmetic import GradientTerm, Pooling
from jax_ascend_ops.pallas.bag_gradient.tiling import CpuGradientTiling
from jax_ascend_ops.pallas.tiling import ceil_div

PREFETCH_POSITIONS = 8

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


Inputs = Operands[jax.Ref]


class Scratch(NamedTuple):
    sort: SortScratch
    cotangent_row: jax.Ref  # [N], for each position; None unless positions are sorted
    mean_cotangent: jax.Ref  # [B, D], divided by the bags' sizes; None unless `is_mean`


@dataclasses.dataclass(frozen=True)
class SortedTerms:
    """The first stages of such a kernel, and the sum of a row's terms for its last stages.

    Attributes:
        term: `((cotangent row, argmax row), (factor, position))` gives what a position adds to its
            row. The factor may be None, and so may the argmax together with the position.
        summing: The arithmetic that sums a row's terms.
        by_frequency: Whether each factor is divided by the number of its row's terms.
        features: As for the forward pass, whose results the cotangent's rows match.
        needs_positions: Whether the last stages read the sorted positions themselves.
    """

    tiling: CpuGradientTiling
    term: GradientTerm
    summing: Pooling[Any]
    operands: Operands[jax.Array]
    table_rows: int
    padding_idx: int | None
    is_mean: bool
    by_frequency: bool = False
    features: int = 1
    needs_positions: bool = False

    @property
    def size(self) -> int:
        """N, the number of positions."""
        return self.operands.indices.size

    @property
    def sum_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.operands.cotangent.dtype == np.float64 else np.float32)

    @property
    def sort(self) -> RadixSort:
        tiling = self.tiling
        return RadixSort(self.size, tiling.passes, tiling.digit_bits, tiling.positions_per_block)

    @property
    def _sorts_positions(self) -> bool:
        """If not, each key's value is its row of the cotangent, which saves a random load."""
        operands = self.operands
        return self.needs_positions or operands.weights is not None or operands.argmax is not None

    @property
    def _num_bags(self) -> int:
        return len(self.operands.cotangent)

    @property
    def _bags_per_block(self) -> int:
        return ceil_div(self._num_bags, self.tiling.threads)

    def launch(
        self,
        name: str,
        last_stages: Sequence[Stage],
        *,
        inputs: Sequence[object] = (),
        in_place: Sequence[object] = (),
        outputs: Sequence[object] = (),
    ) -> list[Any]:
        """Sorts, and then runs bodies that take `(block, Inputs, *the given Refs, Scratch)`."""

        def stage(body: Callable[[jax.Array, Inputs, Scratch], None], blocks: int) -> Stage:
            return Stage(lambda block, *refs: body(block, refs[0], refs[-1]), range(blocks))

        operands, stages, mean_cotangent = self.operands, [], None
        if self.is_mean:
            blocks = ceil_div(self._num_bags, self._bags_per_block)
            stages = [stage(self._divide_by_bag_sizes, blocks)]
            mean_cotangent = jax.ShapeDtypeStruct(operands.cotangent.shape, self.sum_dtype)
        stages.append(stage(self._write_sort_keys, self.sort.blocks))
        stages += self.sort.stages(lambda *refs: refs[-1].sort)
        by_position = jax.ShapeDtypeStruct((self.size,), jnp.int32)
        cotangent_row = by_position if self._sorts_positions else None
        flat = {"indices": View.flat(operands.indices), "weights": View.flat(operands.weights)}
        return launch(
            [*stages, *last_stages],
            name=name,
            threads=self.tiling.threads,
            inputs=[Operands(**operands._asdict() | flat), *inputs],
            in_place=in_place,
            outputs=outputs,
            scratch=[Scratch._make((self.sort.scratch(), cotangent_row, mean_cotangent))],
        )

    def _divide_by_bag_sizes(self, block: jax.Array, refs: Inputs, scratch: Scratch) -> None:
        bounds, tiles = Bounds(refs.bounds, self._num_bags, self.size), self.tiling.tiles

        def count_kept(position: jax.Array, kept: jax.Array) -> jax.Array:
            return kept + (refs.indices[position] != self.padding_idx).astype(jnp.int32)

        @loops.each(*loops.span(block, self._bags_per_block, self._num_bags))
        def _(bag: jax.Array) -> None:
            start, stop = bounds.start(bag), bounds.start(bag + 1)
            kept, at = stop - start, bounds.result_row(bag, self.features)
            if self.padding_idx is not None:
                kept = loops.fold(start, stop, count_kept, jnp.int32(0))

            @loops.each(0, tiles.count)
            def _(tile: jax.Array) -> None:
                row = rows.load(tiles, refs.cotangent, at, tile).astype(self.sum_dtype)
                divisor = jnp.maximum(kept, 1).astype(self.sum_dtype)
                rows.store(tiles, scratch.mean_cotangent, at, tile, row / divisor)

    def _write_sort_keys(self, block: jax.Array, refs: Inputs, scratch: Scratch) -> None:
        """A position's key is the row that it contributes to, or V if there is none."""
        bounds = Bounds(refs.bounds, self._num_bags, self.size)

        def write_key(position: jax.Array, bag: jax.Array) -> None:
            index = refs.indices[position]
            contributes = bounds.is_bag(bag) & (index >= 0) & (index < self.table_rows)
            if self.padding_idx is not None:
                contributes &= index != self.padding_idx
            key = lax.select(contributes, index, np.int32(self.table_rows))
            scratch.sort.keys(0)[position] = key
            cotangent_row = bounds.result_row(loops.clamp(bag, self._num_bags), self.features)
            if self._sorts_positions:
                scratch.sort.values(0)[position] = position
                scratch.cotangent_row[position] = cotangent_row
            else:
                scratch.sort.values(0)[position] = cotangent_row

        start, stop = loops.span(block, self.tiling.positions_per_block, self.size)
        bounds.for_each_position(start, stop, write_key)

    def sorted(self, scratch: Scratch) -> tuple[jax.Ref, jax.Ref, jax.Ref]:
        """The sorted rows, their values, and an int32 [N] that the sort has finished with."""
        half = self.sort.result_half
        return scratch.sort.keys(half), scratch.sort.values(half), scratch.sort.values(1 - half)

    def _cotangent_row(self, scratch: Scratch, k: jax.Array) -> jax.Array:
        value = self.sorted(scratch)[1][k]
        return scratch.cotangent_row[value] if self._sorts_positions else value

    def prefetch(self, refs: Inputs, scratch: Scratch, k: jax.Array, tile: Index) -> None:
        """Starts loading what is needed a few terms after sorted term `k`."""
        far, near = (loops.clamp(k + steps * PREFETCH_POSITIONS, self.size) for steps in (2, 1))
        if self._sorts_positions:
            primitives.prefetch(scratch.cotangent_row.at[self.sorted(scratch)[1][far]])
        cotangent = scratch.mean_cotangent if self.is_mean else refs.cotangent
        rows.prefetch(self.tiling.tiles, cotangent, self._cotangent_row(scratch, near), tile)

    def load_term(
        self, refs: Inputs, scratch: Scratch, k: jax.Array, tile: Index, num_terms: jax.Array
    ) -> jax.Array:
        """One tile of sorted term `k`, whose row has `num_terms` in all."""
        position = self.sorted(scratch)[1][k] if self._sorts_positions else None
        cotangent = scratch.mean_cotangent if self.is_mean else refs.cotangent
        at = self._cotangent_row(scratch, k)
        loaded = [
            None if ref is None else rows.load(self.tiling.tiles, ref, at, tile)
            for ref in (cotangent, refs.argmax)
        ]
        factor = None if refs.weights is None else refs.weights[position].astype(self.sum_dtype)
        if self.by_frequency:
            factor = (1 if factor is None else factor) / num_terms.astype(self.sum_dtype)
        return self.term(loaded, (factor, position))

    def sum_terms(
        self,
        refs: Inputs,
        scratch: Scratch,
        start: jax.Array,
        stop: jax.Array,
        tile: Index,
        prefetch: Callable[[jax.Array], None] | None,
    ) -> jax.Array:
        """One tile of the sum of the sorted terms `start` to `stop`.

        Args:
            prefetch: Called with the number of each term, before it is added.
        """

        def add_term(k: jax.Array, state: object) -> object:
            if prefetch is not None:
                prefetch(k)
            term = self.load_term(refs, scratch, k, tile, stop - start)
            return self.summing.add(
                state, term, index=jnp.int32(0), position=k, weight=None, in_bag=True
            )

        state = self.summing.start(jnp.zeros(self.tiling.tiles.lanes, self.sum_dtype))
        compensate, run = self.summing.compensate, self.tiling.compensate_every
        state = loops.fold_in_runs(start, stop, add_term, compensate, run, state)
        return self.summing.finish(state)[0]
