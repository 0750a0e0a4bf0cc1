"""The table's gradient on a GPU: a sorted segment sum of gathered rows.

It uses no atomics, so the order of each sum is fixed, and no barriers. Every thread gets the same
number of entries, however unevenly they are spread over the rows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.lanes import Groups, in_threads, thread_numbers, widen
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.bag.arithmetic import GradientTerm
from jax_ascend_ops.pallas.bag_gradient.tiling import GPU_GRADIENT_VECTOR, GpuGradientTiling
from jax_ascend_ops.pallas.tiling import ceil_div


class _Entries(NamedTuple):
    """The arrays of one pass or their refs, as in `sum_runs` but with [N, 1] for [N].

    Without `source_rows`, entry j reads row j.
    """

    sources: Sequence[Any]
    source_rows: Any
    scalars: Sequence[Any]
    targets: Any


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

    Each thread sums a span of entries. A run is a stretch of entries with the same target. The
    first and last runs of a span may continue in the neighbouring spans, so their sums become the
    entries of another, much shorter pass. Each row of the result is stored once.

    Args:
        result_type: [R, D].
        sources: Each of 32 bits and [B, D], or None.
        source_rows: int32 [N], in [0, B) unless the entry is skipped.
        scalars: Each of 32 bits and [N], or None.
        targets: int32 [N], in [0, R], with equal values adjacent. Target R is skipped.
    """
    result_ref = jax.new_ref(jnp.zeros(result_type.shape, result_type.dtype))
    lists = jax.tree.map(lambda x: x.reshape(-1, 1), (source_rows, scalars, targets))
    entries = _Entries(sources, *lists)
    while True:
        spans = ceil_div(entries.targets.size, tiling.span)
        edge_types = [
            jax.ShapeDtypeStruct((2 * spans, result_type.shape[1]), jnp.float32),
            jax.ShapeDtypeStruct((2 * spans, 1), jnp.int32),
        ]
        edges = launch(
            functools.partial(_sum_span, term, tiling, Groups(tiling.lanes, interpret), result_ref),
            edge_types if spans > 1 else [],
            blocks=ceil_div(spans * tiling.threads, GPU_THREADS),
            name="segments",
            interpret=interpret,
        )(entries)
        if spans == 1:
            return jax.freeze(result_ref)
        term, entries = _row_itself, _Entries(edges[:1], None, (), edges[1])


def _row_itself(rows: Sequence[jax.Array | None], scalars: Sequence[jax.Array | None]) -> jax.Array:
    assert rows[0] is not None
    return rows[0]


def _sum_span(
    term: GradientTerm,
    tiling: GpuGradientTiling,
    groups: Groups,
    result_ref: jax.Ref,
    block: jax.Array,
    entries: _Entries,
    *edge_refs: jax.Ref,
) -> None:
    """Stores the sums of finished runs. Any `edge_refs` get the sums and targets of the others."""
    in_flight, size, vector = tiling.rows_in_flight, entries.targets.shape[0], GPU_GRADIENT_VECTOR
    number, threads = block * GPU_THREADS + thread_numbers(), np.int32(tiling.threads)
    span, column = lax.div(number, threads), lax.rem(number, threads) * vector
    start = span * tiling.span
    stop = jnp.minimum(start + tiling.span, size)  # A span past the last is empty.
    first, last = (groups.load_scalar(entries.targets, at) for at in (start, stop - 1))
    zeros = in_threads(jnp.zeros((GPU_THREADS, vector), jnp.float32))

    def fetch(step: jax.Array | int) -> list[Any]:
        """For each entry that a lane is dealt: its source row, scalars, target and next target."""
        return [
            (
                at if entries.source_rows is None else groups.load_scalar(entries.source_rows, at),
                jax.tree.map(functools.partial(groups.load_scalar, rows=at), entries.scalars),
                *(groups.load_scalar(entries.targets, each) for each in (at, at + 1)),
            )
            for at in groups.deal(start + step * in_flight, in_flight)
        ]

    def screen(at: jax.Array, row: jax.Array, scalars: Any, *targets: jax.Array) -> Any:
        """An entry's row and scalars, and the target of the run that ends with it, or -1."""
        ends_run = (targets[0] != targets[1]) & (at + 1 < stop)
        scalars = jax.tree.map(lambda x: jnp.where(at < stop, x, 0), scalars)
        return jnp.where(at < stop, row, -1), scalars, jnp.where(ends_run, targets[0], -1)

    def add_step(step: jax.Array, carry: Any) -> Any:
        first_sum, total, fetched = carry
        dealt = groups.deal(start + step * in_flight, in_flight)
        shares = [screen(at, *each) for at, each in zip(dealt, fetched, strict=True)]
        # The next step's entries are on their way while this one waits for its rows.
        fetched, step_entries = fetch(step + 1), groups.collect(shares, in_flight)
        loads = [
            jax.tree.map(
                lambda ref, row=row: groups.load(ref, row, column, vector), entries.sources
            )
            for row, _, _ in step_entries
        ]
        for rows, (_, scalars, ended) in zip(loads, step_entries, strict=True):
            total += term(rows, jax.tree.map(lambda x: widen(x, vector), scalars))
            finished = jnp.where(ended == first, -1, ended)
            groups.store(result_ref, finished, column, total.astype(result_ref.dtype))
            first_sum = jnp.where(widen(ended, vector) == widen(first, vector), total, first_sum)
            total = jnp.where(widen(ended, vector) >= 0, zeros, total)
        return first_sum, total, fetched

    steps = np.int32(ceil_div(min(tiling.span, size), in_flight))
    first_sum, last_sum, _ = lax.fori_loop(np.int32(0), steps, add_step, (zeros, zeros, fetch(0)))
    if not edge_refs:  # This is the only span, so the runs at its edges are finished too.
        for target, total in (jnp.where(first != last, first, -1), first_sum), (last, last_sum):
            target = jnp.where(span == 0, target, -1)
            groups.store(result_ref, target, column, total.astype(result_ref.dtype))
        return
    sums_ref, targets_ref = edge_refs
    for row, target, total in (2 * span, first, first_sum), (2 * span + 1, last, last_sum):
        groups.store(sums_ref, row, column, total)
        groups.alone.store(targets_ref, jnp.where(column == 0, row, -1), 0, widen(target, 1))
