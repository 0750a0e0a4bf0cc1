"""The table's gradient on a CPU, dense and sparse. `cpu_terms` has the stages that sort."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage
from jax_ascend_ops.pallas.bag_gradient.cpu_terms import (
    PREFETCH_POSITIONS,
    Inputs,
    Scratch,
    SortedTerms,
)
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div

_SparseOutputs = tuple[jax.Ref, jax.Ref]  # rows [N] and sums [N, D]


def dense_gradient(terms: SortedTerms) -> jax.Array:
    """The gradient [V, D], in the cotangent's dtype."""
    rows_per_block, size = terms.tiling.rows_per_block, terms.size

    def write_rows(block: jax.Array, refs: Inputs, out: jax.Ref, scratch: Scratch) -> None:
        sorted_rows, _, _ = terms.sorted(scratch)
        first_row, stop_row = loops.span(block, rows_per_block, terms.table_rows)

        def write_row(row: jax.Array, start: jax.Array) -> jax.Array:
            stop = loops.advance_while(start, size, lambda k: sorted_rows[k] == row)
            _write_sum(terms, refs, scratch, start, stop, out, row, in_row_order=True)
            return stop

        start = loops.lower_bound(size, lambda k: sorted_rows[k] >= first_row)
        loops.fold(first_row, stop_row, write_row, start)

    stage = Stage(write_rows, range(ceil_div(terms.table_rows, rows_per_block)))
    result = _rows_type(terms, terms.table_rows)
    return terms.launch("bag_dense_gradient", [stage], outputs=[result])[0]


def sparse_gradient(terms: SortedTerms) -> tuple[jax.Array, jax.Array]:
    """Each row and its sum at the row's first position, and V and zeros at the others."""
    terms = dataclasses.replace(terms, needs_positions=True)
    tiling, size = terms.tiling, terms.size

    def find_first_positions(block: jax.Array, refs: Inputs, out: object, scratch: Scratch) -> None:
        """Records where each row's terms start in the sort, at its first position; N elsewhere."""
        sorted_rows, positions, starts = terms.sorted(scratch)

        @loops.each(*loops.span(block, tiling.positions_per_block, size))
        def _(k: jax.Array) -> None:
            is_first = (k == 0) | (sorted_rows[k] != sorted_rows[jnp.maximum(k - 1, 0)])
            is_first &= sorted_rows[k] < terms.table_rows
            starts[positions[k]] = lax.select(is_first, k, np.int32(size))

    def write_rows(block: jax.Array, refs: Inputs, out: _SparseOutputs, scratch: Scratch) -> None:
        (sorted_rows, positions, starts), (out_rows, out_sums) = terms.sorted(scratch), out

        @loops.each(*loops.span(block, tiling.rows_per_block, size))
        def _(position: jax.Array) -> None:
            upcoming = starts[loops.clamp(position + PREFETCH_POSITIONS, size)]
            for ref in (sorted_rows, positions):
                primitives.prefetch(ref.at[loops.clamp(upcoming, size)])
            start = starts[position]
            row = sorted_rows[loops.clamp(start, size)]
            stop = loops.advance_while(start, size, lambda k: sorted_rows[k] == row)
            out_rows[position] = lax.select(start < stop, row, np.int32(terms.table_rows))
            _write_sum(terms, refs, scratch, start, stop, out_sums, position, in_row_order=False)

    stages = [
        Stage(find_first_positions, range(terms.sort.blocks)),
        Stage(write_rows, range(ceil_div(size, tiling.rows_per_block))),
    ]
    results = jax.ShapeDtypeStruct((size,), jnp.int32), _rows_type(terms, size)
    return terms.launch("bag_sparse_gradient", stages, outputs=[results])[0]


def _rows_type(terms: SortedTerms, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, terms.tiling.tiles.width), terms.operands.cotangent.dtype)


def _write_sum(
    terms: SortedTerms,
    refs: Inputs,
    scratch: Scratch,
    start: jax.Array,
    stop: jax.Array,
    out: jax.Ref,
    out_row: jax.Array,
    *,
    in_row_order: bool,
) -> None:
    """Stores in `out[out_row]` the sum of the sorted terms `start` to `stop`, or zeros.

    Args:
        in_row_order: Whether the following terms will be summed next, and so are prefetched.
    """
    tiles = terms.tiling.tiles

    @loops.each(0, tiles.count)
    def _(tile: jax.Array) -> None:
        @pl.when(start == stop)
        def _() -> None:
            rows.store(tiles, out, out_row, tile, jnp.zeros(tiles.lanes, out.dtype))

        @pl.when(start != stop)
        def _() -> None:
            prefetch = functools.partial(terms.prefetch, refs, scratch, tile=tile)
            total = terms.sum_terms(
                refs, scratch, start, stop, tile, prefetch if in_row_order else None
            )
            rows.store(tiles, out, out_row, tile, total)
