"""The table's gradient on a GPU: a sorted segment sum of gathered rows.

It uses no atomics, so the order of each sum is fixed. Every block gets the same number of entries,
however unevenly they are spread over the rows.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import row_layout
from jax_ascend_ops.pallas.bag.arithmetic import GradientTerm
from jax_ascend_ops.pallas.bag_gradient.tiling import GpuGradientTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.tiling import ceil_div


def sum_runs(
    term: GradientTerm,
    tiling: GpuGradientTiling,
    result_type: jax.ShapeDtypeStruct,
    sources: Sequence[jax.Array | None],
    source_rows: jax.Array,
    scalars: Sequence[jax.Array | None],
    targets: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """result[r] = Σ term(sources[source_rows[j]], scalars[j]) over the entries j whose target is r.

    Each block sums a span of entries. A run is a stretch of entries with the same target. The first
    and last runs of a span may continue in the neighbouring spans, so their sums become the entries
    of another, much shorter pass. Each row of the result is stored once.

    Args:
        result_type: [R, D].
        sources: Each [B, D], or None.
        source_rows: int32 [N], in [0, B).
        scalars: Each [N], or None.
        targets: int32 [N], in [0, R], with equal values adjacent. Target R is skipped.
    """
    result_ref = jax.new_ref(jnp.zeros(result_type.shape, result_type.dtype))
    while True:
        blocks = ceil_div(targets.size, tiling.span)
        padding = (0, blocks * tiling.span - targets.size)
        targets = jnp.pad(targets, padding, constant_values=result_type.shape[0])
        source_rows, scalars = jax.tree.map(
            lambda x, padding=padding: jnp.pad(x, padding), (source_rows, scalars)
        )
        kernel = _one_pass(term, tiling, result_ref, blocks, interpret)
        edge_sums = kernel(sources, source_rows, scalars, targets)
        if blocks == 1:
            return jax.freeze(result_ref)
        spans = targets.reshape(blocks, tiling.span)
        targets = jnp.stack([spans[:, 0], spans[:, -1]], 1).reshape(-1)
        term, sources, scalars = _row_itself, edge_sums, ()
        source_rows = lax.iota(jnp.int32, 2 * blocks)


def _row_itself(rows: Sequence[jax.Array | None], scalars: Sequence[jax.Array | None]) -> jax.Array:
    assert rows[0] is not None
    return rows[0]


def _one_pass(
    term: GradientTerm, tiling: GpuGradientTiling, result_ref: jax.Ref, blocks: int, interpret: bool
) -> Callable[..., Sequence[jax.Array]]:
    """A kernel that stores the sums of finished runs, and returns those at each span's edges."""
    result_rows, width = result_ref.shape
    column_tiles, in_flight = np.int32(width // tiling.columns), tiling.rows_in_flight
    layout = row_layout(tiling.columns, tiling.vector)

    def body(
        block: jax.Array,
        sources: Sequence[jax.Ref | None],
        source_rows: jax.Ref,
        scalars: Sequence[jax.Ref | None],
        targets: jax.Ref,
        *edge_sums: jax.Ref,
    ) -> None:
        span = lax.div(block, column_tiles)
        columns = pl.ds(lax.rem(block, column_tiles) * tiling.columns, tiling.columns)
        start, last_entry = span * tiling.span, span * tiling.span + (tiling.span - 1)
        first, last = targets[start], targets[last_entry]
        zeros = plgpu.layout_cast(jnp.zeros(tiling.columns, jnp.float32), layout)

        def store_if(condition: jax.Array, target: jax.Array, total: jax.Array) -> None:
            @pl.when(condition & (target < result_rows))
            def _() -> None:
                store_row(result_ref.at[target, columns], total.astype(result_ref.dtype))

        def load_term(entry: jax.Array) -> jax.Array:
            source_row = source_rows[entry]
            rows = jax.tree.map(
                lambda ref: plgpu.load(ref.at[source_row, columns], layout=layout, optimized=False),
                sources,
            )
            return term(rows, jax.tree.map(lambda ref: ref[entry], scalars))

        def add_rows(
            step: jax.Array, sums: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            first_sum, total = sums
            # All loads come before the first branch, so that they are in flight together.
            entries = [start + step * in_flight + k for k in range(in_flight)]
            step_targets = [
                targets[at] for at in (*entries, jnp.minimum(entries[-1] + 1, last_entry))
            ]
            terms = [load_term(entry) for entry in entries]
            for row, target, following in zip(terms, step_targets, step_targets[1:], strict=False):
                total, run_ends = total + row, target != following
                store_if(run_ends & (target != first), target, total)
                first_sum = jnp.where(
                    jnp.broadcast_to(run_ends & (target == first), row.shape), total, first_sum
                )
                total = jnp.where(jnp.broadcast_to(run_ends, row.shape), zeros, total)
            return first_sum, total

        steps = np.int32(tiling.span // in_flight)
        first_sum, last_sum = lax.fori_loop(np.int32(0), steps, add_rows, (zeros, zeros))
        if edge_sums:
            store_row(edge_sums[0].at[2 * span, columns], first_sum)
            store_row(edge_sums[0].at[2 * span + 1, columns], last_sum)
        else:  # This is the only span, so the runs at its edges are finished too.
            store_if(first != last, first, first_sum)
            store_if(last >= 0, last, last_sum)

    out_type = [jax.ShapeDtypeStruct((2 * blocks, width), jnp.float32)] * (blocks > 1)
    return launch(
        body, out_type, blocks=blocks * int(column_tiles), name="segments", interpret=interpret
    )
