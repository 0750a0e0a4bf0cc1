"""A CPU matmul that runs its epilogue on each tile, while that is in the first-level cache.

A block packs a part of each x2 into panels, which stay in the second-level cache. It then takes a
few rows of x1 at a time, and multiplies them by each panel in registers. The last part along any
axis ends at the edge and overlaps its neighbour, so that no load or store needs a mask.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, product
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.broadcasting import matrix_of, split
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.matmul.arithmetic import Epilogue
from jax_ascend_ops.pallas.matmul.cpu_packing import pack_panels, pack_rows
from jax_ascend_ops.pallas.matmul.cpu_tiling import CpuMatmulTiling, terms_per_word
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
    (m, n), tile, terms = (problem.m, problem.n), tiling.tile, terms_per_word(problem)
    k, depth, matrices = round_up(problem.k, terms), tiling.depth, math.prod(problem.batch)
    row_blocks, spans, steps = (
        ceil_div(m, tiling.rows),
        ceil_div(n, tiling.columns),
        ceil_div(k, depth),
    )
    words, panels_per_span = depth // terms, tiling.columns // tile.columns

    def scratch(*shape: int) -> jax.Ref:
        return jax.empty_ref(jax.ShapeDtypeStruct(shape, problem.accumulator_dtype))

    def compute_block(refs: _Arrays, row_block: jax.Array, span: jax.Array) -> None:
        first_row, stop_row = loops.span(row_block, tiling.rows, m)
        first_panel, stop_panel = loops.span(span, panels_per_span, ceil_div(n, tile.columns))
        panel_count = stop_panel - first_panel
        # A spare cache line keeps the rows from falling into the same sets of the cache.
        rows = scratch(tile.rows, round_up(words, 32) + 16).at[:, :words]
        panels = scratch(len(x2s), panels_per_span, words, tile.columns)
        row_tiles = tiling.rows // tile.rows if steps > 1 else 1
        sums = scratch(row_tiles, panels_per_span, len(x2s), tile.rows, tile.columns)

        def first_column(panel: jax.Array) -> jax.Array:
            return loops.tile_start(first_panel + panel, tile.columns, n)

        def multiply_rows(step: jax.Array, first_term: jax.Array, row_tile: jax.Array) -> None:
            row, is_last = first_row + row_tile * tile.rows, step == steps - 1
            pack_rows(refs.x1, row, first_term, rows, transposed=problem.transpose_x1)
            summed_before = (
                0 if k % depth == 0 else lax.div(step * depth - first_term, np.int32(terms))
            )

            @loops.each(0, panel_count)
            def _(panel: jax.Array) -> None:
                own = sums.at[row_tile if steps > 1 else 0, panel]
                columns = pl.ds(first_column(panel), tile.columns)
                # What is read or written next arrives while this panel is multiplied.
                if not problem.transpose_x1:
                    share = ceil_div(tile.rows, panels_per_span)
                    later, own_terms = row + tile.rows + panel * share, pl.ds(first_term, depth)
                    pl.when(panel * share < tile.rows)(
                        lambda: _prefetch_rows(refs.x1, later, share, own_terms)
                    )

                @pl.when(is_last)
                def _() -> None:
                    for ref in (*filter(is_matrix, refs.operands), *refs.results):
                        _prefetch_rows(ref, row, tile.rows, columns)

                @loops.each(0, len(x2s))
                def _(which: jax.Array) -> None:
                    added = product.multiply(rows, panels.at[which, panel], start=summed_before)
                    _store_sums(own.at[which], added, is_first=True if steps == 1 else step == 0)

                pl.when(is_last)(lambda: _finish(epilogue, refs, own, row, stop_row, columns))

        @loops.each(0, steps)
        def _(step: jax.Array) -> None:
            first_term = loops.tile_start(step, depth, k)
            for which, (x2, offset) in enumerate(zip(refs.x2s, problem.x2_columns, strict=True)):
                pack_panels(
                    x2,
                    lambda panel, offset=offset: offset + first_column(panel),  # type: ignore[misc]
                    panel_count,
                    first_term,
                    panels.at[which],
                    transposed=problem.transpose_x2,
                )
            loops.each(0, loops.count_of(stop_row - first_row, tile.rows))(
                lambda row_tile: multiply_rows(step, first_term, row_tile)
            )

    def body(block: jax.Array, inputs: Sequence[Any], results: Sequence[jax.Ref]) -> None:
        rest, span = split(block, spans)
        matrix, row_block = split(rest, row_blocks)
        x1_ref, x2_refs, operand_refs = jax.tree.map(
            lambda ref, x: ref.at[matrix_of(x.shape, problem.batch, matrix)], inputs, given
        )
        own_results = [ref.at[matrix] for ref in results]
        compute_block(_Arrays(x1_ref, x2_refs, operand_refs, own_results), row_block, span)

    def with_whole_words(x: jax.Array, axis: int) -> jax.Array:
        return jnp.pad(x, [(0, k - problem.k if n == axis else 0) for n in range(-x.ndim, 0)])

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
