"""Sums runs of gathered rows, in a fixed order and with the same work for every block."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import row_layout
from jax_ascend_ops.pallas.bag_gradient.tiling import GpuSegmentTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.tiling import ceil_div

# From one row of each source and one scalar of each list, a float32 row.
Term = Callable[[Sequence[Any], Sequence[Any]], jax.Array]


def sum_runs(
    term: Term,
    tiling: GpuSegmentTiling,
    result_type: jax.ShapeDtypeStruct,
    sources: Sequence[jax.Array | None],
    picks: jax.Array,
    lists: Sequence[jax.Array | None],
    targets: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """result[r] = Σ term(sources[picks[j]], lists[j]) over the entries j whose target is r.

    A block sums a span of entries. Its first and last runs may go on in its neighbours, so their
    sums become the entries of another, much shorter pass. Each row of the result is stored once.

    Args:
        result_type: [R, D].
        sources: Each [B, D], or None.
        picks: int32 [N], in [0, B).
        lists: Each [N], or None.
        targets: int32 [N], in [0, R] and with equal values side by side. R is skipped.
    """
    result_ref = jax.new_ref(jnp.zeros(result_type.shape, result_type.dtype))
    while True:
        blocks = ceil_div(targets.size, tiling.span)
        missing = (0, blocks * tiling.span - targets.size)
        targets = jnp.pad(targets, missing, constant_values=result_type.shape[0])
        picks, lists = jax.tree.map(lambda x, missing=missing: jnp.pad(x, missing), (picks, lists))
        kernel = _one_pass(term, tiling, result_ref, blocks, interpret)
        open_sums = kernel(sources, picks, lists, targets)
        if blocks == 1:
            return jax.freeze(result_ref)
        spans = targets.reshape(blocks, tiling.span)
        targets = jnp.stack([spans[:, 0], spans[:, -1]], 1).reshape(-1)
        term, sources, picks, lists = _row_itself, open_sums, lax.iota(jnp.int32, 2 * blocks), ()


def _row_itself(rows: Sequence[Any], scalars: Sequence[Any]) -> jax.Array:
    return rows[0]


def _one_pass(
    term: Term, tiling: GpuSegmentTiling, result_ref: Any, blocks: int, interpret: bool
) -> Callable[..., Any]:
    result_rows, width = result_ref.shape
    column_tiles, depth = np.int32(width // tiling.columns), tiling.rows_in_flight
    layout = row_layout(tiling.columns, tiling.vector)

    def body(
        block: jax.Array, sources: Any, picks: Any, lists: Any, targets: Any, *open_sums: Any
    ) -> None:
        number = lax.div(block, column_tiles)
        columns = pl.ds(lax.rem(block, column_tiles) * tiling.columns, tiling.columns)
        start, end = number * tiling.span, number * tiling.span + (tiling.span - 1)
        first, last = targets[start], targets[end]
        zeros = plgpu.layout_cast(jnp.zeros(tiling.columns, jnp.float32), layout)

        def store_if(condition: jax.Array, target: jax.Array, total: jax.Array) -> None:
            @pl.when(condition & (target < result_rows))
            def _() -> None:
                store_row(result_ref.at[target, columns], total.astype(result_ref.dtype))

        def load_term(entry: jax.Array) -> jax.Array:
            pick = picks[entry]
            rows = jax.tree.map(
                lambda ref: plgpu.load(ref.at[pick, columns], layout=layout, optimized=False),
                sources,
            )
            return term(rows, jax.tree.map(lambda ref: ref[entry], lists))

        def add_rows(step: jax.Array, sums: Any) -> Any:
            head, total = sums
            # All loads come before the first branch, so that they are in flight together.
            entries = [start + step * depth + k for k in range(depth)]
            found = [targets[at] for at in (*entries, jnp.minimum(entries[-1] + 1, end))]
            terms = [load_term(entry) for entry in entries]
            for row, target, following in zip(terms, found, found[1:], strict=False):
                total, ends = total + row, target != following
                store_if(ends & (target != first), target, total)
                head = jnp.where(jnp.broadcast_to(ends & (target == first), row.shape), total, head)
                total = jnp.where(jnp.broadcast_to(ends, row.shape), zeros, total)
            return head, total

        steps = np.int32(tiling.span // depth)
        head, tail = lax.fori_loop(np.int32(0), steps, add_rows, (zeros, zeros))
        if open_sums:
            store_row(open_sums[0].at[2 * number, columns], head)
            store_row(open_sums[0].at[2 * number + 1, columns], tail)
        else:
            store_if(first != last, first, head)
            store_if(last >= 0, last, tail)

    out_type = [jax.ShapeDtypeStruct((2 * blocks, width), jnp.float32)] * (blocks > 1)
    return launch(
        body, out_type, blocks=blocks * int(column_tiles), name="segments", interpret=interpret
    )
