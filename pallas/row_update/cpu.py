"""The fused gradient and update on a CPU.

After the gradient's sort, a block takes the rows whose terms start in its span of the sorted
positions. A row's sum goes from registers straight into the rule, so no gradient is stored, and the
table is visited once, in ascending order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.bag_gradient.cpu_terms import Inputs, Scratch, SortedTerms
from jax_ascend_ops.pallas.row_update.arithmetic import Rounding, RowRule, Slots
from jax_ascend_ops.pallas.row_update.tiling import CpuUpdateTiling
from jax_ascend_ops.pallas.tiling import ceil_div


def update_rows(
    rule: RowRule,
    rounding: Rounding,
    tiling: CpuUpdateTiling,
    terms: SortedTerms,
    table: jax.Array,
    slots: Slots,
    scalars: Any,
) -> tuple[jax.Array, Slots]:
    """Applies `rule` once to each row that has a term, in place.

    Args:
        table: [V, D].
        slots: The rule's state, in the dtype of the sums.
        scalars: A pytree of scalars, for `rule` and `rounding`.

    Returns:
        The table and its state.
    """
    tiles, size, dtype = tiling.tiles, terms.size, terms.sum_dtype

    def update_block(
        block: jax.Array,
        refs: Inputs,
        scalar_refs: Any,
        table_ref: jax.Ref,
        slot_refs: dict[str, jax.Ref],
        scratch: Scratch,
    ) -> None:
        scalars = jax.tree.map(lambda ref: ref[...], scalar_refs)
        sorted_rows = terms.sorted(scratch)[0]
        by_element = {name: ref for name, ref in slot_refs.items() if len(ref.shape) == 2}
        by_row = {name: ref for name, ref in slot_refs.items() if len(ref.shape) == 1}

        def prefetch(tile: Index, k: jax.Array) -> None:
            terms.prefetch(refs, scratch, k, tile)
            upcoming = sorted_rows[loops.clamp(k + tiling.prefetch_rows, size)]
            upcoming = loops.clamp(upcoming, len(table))
            for ref in (table_ref, *by_element.values()):
                rows.prefetch(tiles, ref, upcoming, tile)
            for ref in by_row.values():
                primitives.prefetch(ref.at[upcoming])

        def sum_terms(start: jax.Array, stop: jax.Array, tile: Index) -> jax.Array:
            def only_term() -> jax.Array:
                prefetch(tile, start)
                return terms.load_term(refs, scratch, start, tile, stop - start)

            def several_terms() -> jax.Array:
                ahead = functools.partial(prefetch, tile)
                return terms.sum_terms(refs, scratch, start, stop, tile, ahead)

            # Most rows of a large table have one term, and need no loop.
            return lax.cond(stop - start == 1, only_term, several_terms)

        def share_of_mean(weights: jax.Array, gradient: jax.Array, tile: Index) -> jax.Array:
            values = rows.without_repeats(tiles, tile, rule.averaged(weights, gradient))
            return values.sum() / dtype.type(tiles.width)

        def update_row(start: jax.Array) -> jax.Array:
            row = sorted_rows[start]
            stop = loops.advance_while(start + 1, size, lambda k: sorted_rows[k] == row)
            old_scalars = {name: ref[row] for name, ref in by_row.items()}

            def load(tile: Index) -> tuple[jax.Array, jax.Array]:
                gradient = sum_terms(start, stop, tile)
                return rows.load(tiles, table_ref, row, tile).astype(dtype), gradient

            def add_to_mean(tile: jax.Array, mean: jax.Array) -> jax.Array:
                return mean + share_of_mean(*load(tile), tile)

            row_mean = None
            if tiling.strategy == "two passes":
                row_mean = loops.fold(0, tiles.count, add_to_mean, jnp.zeros((), dtype))

            @loops.each(0, tiles.count)
            def _(tile: jax.Array) -> None:
                (weights, gradient), mean = load(tile), row_mean
                if rule.needs_mean and mean is None:
                    mean = share_of_mean(weights, gradient, tile)
                old = {name: rows.load(tiles, ref, row, tile) for name, ref in by_element.items()}
                weights, new = rule.update(weights, gradient, old | old_scalars, mean, scalars)
                rounded = rounding(weights, row, rows.column_numbers(tiles, tile), scalars)
                rows.store_once(tiles, table_ref, row, tile, rounded)
                for name, ref in by_element.items():
                    rows.store_once(tiles, ref, row, tile, new[name])
                for name, ref in by_row.items():
                    ref[row] = new[name]

            return stop

        # A row whose terms began in an earlier block belongs to that block.
        first, end = loops.span(block, tiling.rows_per_block, size)
        previous = lax.select(first > 0, sorted_rows[loops.clamp(first - 1, size)], np.int32(-1))
        first = loops.lower_bound(size, lambda k: sorted_rows[k] > previous)
        end = lax.min(end, loops.lower_bound(size, lambda k: sorted_rows[k] >= len(table)))
        lax.while_loop(lambda start: start < end, update_row, first)

    stage = Stage(update_block, range(ceil_div(size, tiling.rows_per_block)))
    table, slots = terms.launch(
        "row_update", [stage], inputs=[scalars], in_place=[table, dict(slots)]
    )
    return table, slots
