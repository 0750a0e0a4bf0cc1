"""A CPU matmul that runs its epilogue on each tile, while that is in the first-level cache.

A block packs a part of each x2 into panels, which stay in the second-level cache. It then takes a
few rows of x1 at a time, and multiplies them by each panel in registers. The last part along any
axis ends at the edge and overlaps its neighbour, so that no load or store needs a mask.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, product, scratch
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.broadcasting import matrix_of, split
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.matmul.arithmetic import Epilogue
from jax_ascend_ops.pallas.matmul.cpu_packing import offset_sums, pack_panels, pack_rows
from jax_ascend_ops.pallas.matmul.cpu_tiling import CpuMatmulTiling
from jax_ascend_ops.pallas.matmul.tiling import MatmulProblem, is_matrix
from jax_ascend_ops.pallas.tiling import ceil_div, round_up

# The epilogue takes so many rows at once, so that its chains of dependent operations overlap.
_EPILOGUE_ROWS = 2


class _Arrays(NamedTuple):
    """The arrays, each [matrices, rows, columns]. In a block, Refs to one matrix of each."""

    x1: Any
    x2s: Sequence[Any]
    operands: Sequence[Any]
    results: Sequence[Any]


def matmul(
    epilogue: Epilogue,
    problem: MatmulProblem,
    tiling: CpuMatmulTiling,
    x1: jax.Array,
    x2s: Sequence[jax.Array],
    epilogue_operands: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    """Computes `epilogue([x1 @ x2, ...], *epilogue_operands)`. Each result is [matrices, m, n]."""
    m, n, matrices = problem.m, problem.n, math.prod(problem.batch)
    row_blocks, spans = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)

    def body(block: jax.Array, inputs: Sequence[Any], results: Sequence[jax.Ref]) -> None:
        rest, span = split(block, spans)
        matrix, row_block = split(rest, row_blocks)
        x1_ref, x2_refs, operand_refs = jax.tree.map(
            lambda ref, x: ref.at[matrix_of(x.shape, problem.batch, matrix)], inputs, given
        )
        refs = _Arrays(x1_ref, x2_refs, operand_refs, [ref.at[matrix] for ref in results])
        _Block(epilogue, problem, tiling, refs, row_block, span).compute()

    def with_whole_words(x: jax.Array, axis: int) -> jax.Array:
        missing = -problem.k % tiling.terms
        return jnp.pad(x, [(0, missing if i == axis else 0) for i in range(-x.ndim, 0)])

    given = (
        with_whole_words(x1, -2 if problem.transpose_x1 else -1),
        [with_whole_words(x2, -1 if problem.transpose_x2 else -2) for x2 in x2s],
        list(epilogue_operands),
    )
    (results,) = launch(
        [Stage(body, range(matrices * row_blocks * spans))],
        name="matmul",
        threads=tiling.threads,
        inputs=[jax.tree.map(_as_matrices, given)],
        outputs=[[jax.ShapeDtypeStruct((matrices, m, n), each) for each in problem.result_dtypes]],
        contracts=True,
    )
    return results


class _Step(NamedTuple):
    """One part of K, of the tiling's `depth`.

    Attributes:
        first_word: How many of its words the step before has summed already. Only the last has any.
    """

    number: jax.Array
    first_term: jax.Array
    first_word: loops.Index


class _Block:
    """The work of one block, some rows by a span of columns, and the scratch for it."""

    def __init__(
        self,
        epilogue: Epilogue,
        problem: MatmulProblem,
        tiling: CpuMatmulTiling,
        refs: _Arrays,
        row_block: jax.Array,
        span: jax.Array,
    ) -> None:
        self.epilogue, self.problem, self.tiling, self.refs = epilogue, problem, tiling, refs
        tile, dtype, products = tiling.tile, problem.accumulator_dtype, len(refs.x2s)
        words, panels = tiling.depth // tiling.terms, tiling.columns // tile.columns
        self.k = round_up(problem.k, tiling.terms)
        self.steps = ceil_div(self.k, tiling.depth)
        self.first_row, self.stop_row = loops.span(row_block, tiling.rows, problem.m)
        self.first_panel, stop_panel = loops.span(span, panels, ceil_div(problem.n, tile.columns))
        self.panel_count = stop_panel - self.first_panel

        self.rows = scratch.padded_rows(tile.rows, words, dtype).at[:, :words]
        self.panels = scratch.empty((products, panels, words, tile.columns), dtype)
        row_tiles = tiling.rows // tile.rows if self.steps > 1 else 1
        self.sums = scratch.empty((row_tiles, panels, products, tile.rows, tile.columns), dtype)
        self.offsets = None
        if tiling.terms == 4:
            self.offsets = scratch.empty((products, panels, tile.columns), dtype)

    def compute(self) -> None:
        loops.each(0, self.steps)(self._take_step)

    def _first_column(self, panel: jax.Array, x2_offset: int = 0) -> jax.Array:
        columns = self.tiling.tile.columns
        return x2_offset + loops.tile_start(self.first_panel + panel, columns, self.problem.n)

    def _take_step(self, number: jax.Array) -> None:
        depth, terms = self.tiling.depth, np.int32(self.tiling.terms)
        first_term = loops.tile_start(number, depth, self.k)
        first_word = lax.div(number * depth - first_term, terms) if self.k % depth else 0
        step = _Step(number, first_term, first_word)
        for which in range(len(self.refs.x2s)):
            self._pack_panels(step, which)
        row_tiles = loops.count_of(self.stop_row - self.first_row, self.tiling.tile.rows)
        loops.each(0, row_tiles)(functools.partial(self._multiply_rows, step))

    def _pack_panels(self, step: _Step, which: int) -> None:
        pack_panels(
            self.refs.x2s[which],
            functools.partial(self._first_column, x2_offset=self.problem.x2_columns[which]),
            self.panel_count,
            step.first_term,
            self.panels.at[which],
            transposed=self.problem.transpose_x2,
            terms=self.tiling.terms,
        )
        if (offsets := self.offsets) is not None:

            @loops.each(0, self.panel_count)
            def _(panel: jax.Array) -> None:
                offsets[which, panel] = offset_sums(self.panels.at[which, panel], step.first_word)

    def _multiply_rows(self, step: _Step, row_tile: jax.Array) -> None:
        row = self.first_row + row_tile * self.tiling.tile.rows
        transposed, terms = self.problem.transpose_x1, self.tiling.terms
        pack_rows(self.refs.x1, row, step.first_term, self.rows, transposed=transposed, terms=terms)
        sums = self.sums.at[row_tile if self.steps > 1 else 0]
        loops.each(0, self.panel_count)(functools.partial(self._multiply_tile, step, row, sums))

    def _multiply_tile(self, step: _Step, row: jax.Array, row_sums: Any, panel: jax.Array) -> None:
        sums, is_last = row_sums.at[panel], step.number == self.steps - 1
        columns = pl.ds(self._first_column(panel), self.tiling.tile.columns)
        # What is read or written next arrives while this panel is multiplied.
        if not self.problem.transpose_x1:
            self._prefetch_x1(step, row, panel)
        pl.when(is_last)(lambda: self._prefetch_for_epilogue(row, columns))

        @loops.each(0, len(self.refs.x2s))
        def _(which: jax.Array) -> None:
            added = self._product(step, which, panel)
            _store_sums(sums.at[which], added, is_first=self.steps == 1 or step.number == 0)

        pl.when(is_last)(
            lambda: _finish(self.epilogue, self.refs, sums, row, self.stop_row, columns)
        )

    def _product(self, step: _Step, which: jax.Array, panel: jax.Array) -> list[jax.Array]:
        operands = self.rows, self.panels.at[which, panel]
        if self.offsets is None:
            return product.multiply(*operands, start=step.first_word)
        rows = product.multiply(*operands, start=step.first_word, of_bytes=True)
        offsets = self.offsets[which, panel]
        return [row - offsets for row in rows]

    def _prefetch_x1(self, step: _Step, row: jax.Array, panel: jax.Array) -> None:
        """Each panel asks for a part of the next tile of rows."""
        tile_rows, terms = self.tiling.tile.rows, pl.ds(step.first_term, self.tiling.depth)
        count = ceil_div(tile_rows, self.panels.shape[1])
        first = row + tile_rows + panel * count
        pl.when(panel * count < tile_rows)(
            lambda: _prefetch_rows(self.refs.x1, first, count, terms)
        )

    def _prefetch_for_epilogue(self, row: jax.Array, columns: Any) -> None:
        for ref in (*filter(is_matrix, self.refs.operands), *self.refs.results):
            _prefetch_rows(ref, row, self.tiling.tile.rows, columns)


def _as_matrices(x: jax.Array) -> View:
    return View(x.ravel(), (math.prod(x.shape[:-2]), *x.shape[-2:]), x.dtype)


def _store_sums(sums: Any, added: Sequence[jax.Array], *, is_first: bool | jax.Array) -> None:
    def store(adds: bool) -> None:
        for row, values in enumerate(added):
            sums[row] = sums[row] + values if adds else values

    if is_first is True:
        store(False)
    else:
        lax.cond(is_first, lambda: store(False), lambda: store(True))


def _prefetch_rows(ref: Any, first_row: jax.Array, count: int, columns: Any) -> None:
    for k in range(count):
        primitives.prefetch(ref.at[loops.clamp(first_row + k, ref.shape[0]), columns])


def _finish(
    epilogue: Epilogue,
    refs: _Arrays,
    sums: Any,
    first_row: jax.Array,
    stop_row: jax.Array,
    columns: Any,
) -> None:
    """Runs the epilogue on `sums` [products, rows, columns], and stores its results."""
    count = lax.min(stop_row - first_row, np.int32(sums.shape[1]))

    @loops.each(0, loops.count_of(count, _EPILOGUE_ROWS))
    def _(number: jax.Array) -> None:
        rows = [lax.min(number * _EPILOGUE_ROWS + k, count - 1) for k in range(_EPILOGUE_ROWS)]

        def read(ref: Any, row: jax.Array) -> jax.Array:
            has_rows, has_columns = (extent > 1 for extent in ref.shape)
            values = ref[first_row + row if has_rows else 0, columns if has_columns else 0]
            return jnp.broadcast_to(values, columns.size)

        accumulators = [
            lax.concatenate([sums[which, row] for row in rows], 0) for which in range(sums.shape[0])
        ]
        operands = [lax.concatenate([read(ref, row) for row in rows], 0) for ref in refs.operands]
        for ref, values in zip(refs.results, epilogue(accumulators, *operands), strict=True):
            for k, row in enumerate(rows):
                part = lax.slice(values, (k * columns.size,), ((k + 1) * columns.size,))
                ref[first_row + row, columns] = part
