"""An exact top-k on a GPU, which sorts only the scores that it has chosen.

A block holds a segment of a row in registers. It finds the segment's k-th highest sort key one bit
at a time, each by a count, and then lists the k best. If a row has several segments, their lists
form a shorter row for another round. Equal keys stay in the order of their positions throughout,
so a tie goes to the lower one. Blocks never communicate, and nothing is atomic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.elements import take
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl, plgpu
from jax_ascend_ops.pallas.tiling import ceil_div
from jax_ascend_ops.pallas.top_k.gpu_keys import (
    count_buffer,
    count_by_thread,
    key_layout,
    list_indices,
    list_layout,
)
from jax_ascend_ops.pallas.top_k.threshold import find_least_key
from jax_ascend_ops.pallas.top_k.tiling import GPU_VECTOR, GpuTopKTiling

_LOWEST = np.int32(-(2**31))


def best_positions(
    sort_key: Callable[[jax.Array], jax.Array],
    tiling: GpuTopKTiling,
    scores: jax.Array,
    limits: jax.Array,
    top_k: int,
    *,
    interpret: bool,
) -> jax.Array:
    """int32 [rows, top_k]: positions by descending key, the lower first on a tie, and then -1.

    Args:
        sort_key: Converts scores to int32 that order them. It never gives the lowest int32.
        scores: [rows, n].
        limits: int32 [rows]. Only the first so many scores of a row take part.
    """

    def candidates_in(round_number: int, limit: jax.Array) -> jax.Array:
        """How many come first in a row. Only its last segment can have listed fewer than k."""
        count = jnp.minimum(jnp.maximum(limit, 0), scores.shape[1])
        for segment in tiling.segments[:round_number]:
            whole, rest = split(count, segment)
            count = whole * tiling.chosen + jnp.minimum(rest, tiling.chosen)
        return count

    candidates: Sequence[jax.Array] = [scores]
    for number, segment in enumerate(tiling.segments):
        # A round lists inverted keys, so that an ascending sort puts the best first.
        key_of = jnp.invert if number else sort_key
        count_of = functools.partial(candidates_in, number)
        candidates = _choose(
            key_of, count_of, candidates, limits, segment, tiling.chosen, interpret=interpret
        )
    positions = lax.sort(tuple(candidates), num_keys=2, is_stable=False)[1][:, :top_k]
    return jnp.pad(positions, ((0, 0), (0, top_k - positions.shape[1])), constant_values=-1)


def _choose(
    key_of: Callable[[jax.Array], jax.Array],
    count_of: Callable[[jax.Array], jax.Array],
    candidates: Sequence[jax.Array],
    limits: jax.Array,
    segment: int,
    chosen: int,
    *,
    interpret: bool,
) -> Sequence[jax.Array]:
    """One round, which lists the `chosen` best of each segment of each row.

    Args:
        key_of: Converts values to sort keys.
        count_of: Converts a row's limit to the number of its values that take part.
        candidates: The values [rows, n], and after the first round their positions too.

    Returns:
        The inverted keys, which sort in ascending order, and their positions. Both are int32
        [rows, segments * chosen]. A short list ends in the highest int32 and -1. An empty one is
        left unwritten, unless it is the first of its row.
    """
    rows, width = candidates[0].shape
    segments = ceil_div(width, segment)

    def body(block: jax.Array, sources: Sequence[jax.Ref], limits: jax.Ref, *refs: Any) -> None:
        keys_out, positions_out, listed, counts = refs
        row, number = split(block, segments)
        values, *positions = (source.at[row] for source in sources)
        start = number * segment
        visible = jnp.minimum(jnp.maximum(count_of(limits[row]) - start, 0), segment)

        @pl.when((visible > 0) | (number == 0))
        def _() -> None:
            keys = _load_keys(key_of, values, start, visible, segment, interpret)
            threshold, has_ties, above = _find_threshold(keys, visible, chosen, interpret)
            list_indices(keys, "gt", threshold, listed, 0, counts, interpret=interpret)

            @pl.when(has_ties)
            def _() -> None:
                list_indices(keys, "eq", threshold, listed, above, counts, interpret=interpret)

            fetch = functools.partial(take, layout=list_layout(), interpret=interpret)
            entries = plgpu.layout_cast(lax.iota(jnp.int32, chosen), list_layout())
            is_filled = entries < visible
            indices = start + jnp.where(is_filled, fetch(listed, entries), 0)
            best = key_of(fetch(values, indices))
            places = fetch(positions[0], indices) if positions else indices
            keys_out[block] = ~jnp.where(is_filled, best, _LOWEST)
            positions_out[block] = jnp.where(is_filled, places, -1)

    lists = launch(
        body,
        [jax.ShapeDtypeStruct((rows * segments, chosen), jnp.int32)] * 2,
        blocks=rows * segments,
        scratch=[plgpu.SMEM((chosen,), jnp.int32), count_buffer()],
        name="top_k",
        interpret=interpret,
    )(candidates, limits)
    return [each.reshape(rows, -1) for each in lists]


def _load_keys(
    key_of: Callable[[jax.Array], jax.Array],
    values: jax.Ref,
    start: jax.Array,
    visible: jax.Array,
    segment: int,
    interpret: bool,
) -> jax.Array:
    """A segment's keys, as a row for each thread. Those past `visible` are the lowest int32."""
    shape, layout = (GPU_THREADS, segment // GPU_THREADS), key_layout()
    thread, column = (
        plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout) for axis in (0, 1)
    )
    indices = thread * shape[1] + column
    # A load that would start past the visible values repeats the last one that has any.
    run = 1 if values.shape[0] % GPU_VECTOR else GPU_VECTOR
    last = (jnp.maximum(visible - 1, 0) & -run) + (column & (run - 1))
    loaded = take(values, start + jnp.minimum(indices, last), layout, run=run, interpret=interpret)
    return jnp.where(column < visible - thread * shape[1], key_of(loaded), _LOWEST)


def _find_threshold(
    keys: jax.Array, visible: jax.Array, chosen: int, interpret: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns (t, has_ties, n). The best keys are those above t.

    If `has_ties`, there are only n of those, and the first that equal t make up the rest.
    """

    def count_from(least: jax.Array) -> jax.Array:
        return count_by_thread(keys, "ge", least, interpret=interpret).sum(0, jnp.int32)

    least, reaching, above = find_least_key(count_from, visible, chosen)
    has_ties = reaching > chosen
    return lax.select(has_ties | (least == _LOWEST), least, least - 1), has_ties, above
