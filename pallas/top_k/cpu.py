"""An exact top-k on a CPU, which sorts only the scores that it has chosen.

It finds the k-th highest sort key of a row one bit at a time, each by a vectorised count. One more
pass collects the chosen positions in ascending order, and a stable sort then ranks them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, launch
from jax_ascend_ops.pallas.backends.cpu.sort import RadixSort, SortScratch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div, power_of_two_within
from jax_ascend_ops.pallas.top_k.threshold import find_least_key
from jax_ascend_ops.pallas.top_k.tiling import TopKTiling

_LANES = 32
_Counts = tuple[jax.Array, jax.Array]
_LOWEST, _HIGHEST = np.int32(-(2**31)), np.int32(2**31 - 1)


def best_positions(
    sort_key: Callable[[jax.Array], jax.Array],
    tiling: TopKTiling,
    scores: jax.Array,
    limits: jax.Array,
    top_k: int,
) -> jax.Array:
    """int32 [rows, top_k]: positions by descending key, the lower first on a tie, and then -1.

    Args:
        sort_key: Converts scores to int32 that order them. It never gives the lowest int32.
        scores: [rows, n].
        limits: int32 [rows]. Only the first so many scores of a row take part.
    """
    rows, width = scores.shape
    size, lanes = min(top_k, width), min(_LANES, power_of_two_within(width))
    sort = RadixSort(size, passes=4, digit_bits=8, keys_per_block=size)
    blocks = ceil_div(rows, tiling.rows_per_block)

    def count_from(row: jax.Ref, limit: jax.Array, least: jax.Array) -> jax.Array:
        """How many of the row's keys are `least` or higher."""

        def add_vector(number: jax.Array, counts: jax.Array) -> jax.Array:
            return counts + (sort_key(row[pl.ds(number * lanes, lanes)]) >= least).astype(jnp.int32)

        def add_one(position: jax.Array, count: jax.Array) -> jax.Array:
            return count + (sort_key(row[position]) >= least).astype(jnp.int32)

        vectors = lax.div(limit, np.int32(lanes))
        counts = loops.fold(0, vectors, add_vector, jnp.zeros(lanes, jnp.int32))
        return loops.fold(vectors * lanes, limit, add_one, counts.sum(dtype=jnp.int32))

    def find_threshold(row: jax.Ref, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns (t, n): the chosen keys are those above t, and at most the first n equal to t."""
        count = functools.partial(count_from, row, limit)
        threshold, reaching, above = find_least_key(count, limit, size)
        return threshold, lax.select(reaching > size, size - above, limit)

    def select(row: jax.Ref, limit: jax.Array, result: jax.Ref, refs: SortScratch) -> None:
        threshold, allowed_ties = find_threshold(row, limit)

        def collect(position: jax.Array, state: _Counts) -> _Counts:
            # Every score is stored, and the next overwrites one that is not chosen. A branch in
            # its place would often be mispredicted.
            (count, ties), key = state, sort_key(row[position])
            refs.keys(0)[count], refs.values(0)[count] = key ^ _HIGHEST, position
            ties += (key == threshold).astype(jnp.int32)
            is_chosen = (key > threshold) | ((key == threshold) & (ties <= allowed_ties))
            return count + is_chosen.astype(jnp.int32), ties

        count = loops.fold(0, limit, collect, (jnp.int32(0), jnp.int32(0)))[0]

        @loops.each(count, size)
        def _(index: jax.Array) -> None:
            refs.keys(0)[index], refs.values(0)[index] = _LOWEST ^ _HIGHEST, np.int32(-1)

        sort.run_in_block(refs)

        @loops.each(0, size)
        def _(index: jax.Array) -> None:
            result[index] = refs.values(sort.result_half)[index]

        @loops.each(size, top_k)
        def _(index: jax.Array) -> None:
            result[index] = np.int32(-1)

    def body(
        block: jax.Array, scores: jax.Ref, limits: jax.Ref, result: jax.Ref, pairs: jax.Ref
    ) -> None:
        refs = SortScratch(pairs.at[block], jax.empty_ref(sort.scratch().counts))

        @loops.each(*loops.span(block, tiling.rows_per_block, rows))
        def _(row: jax.Array) -> None:
            limit = lax.clamp(np.int32(0), limits[row], np.int32(width))
            select(scores.at[row], limit, result.at[row], refs)

    (positions,) = launch(
        [Stage(body, range(blocks))],
        name="top_k",
        threads=tiling.threads,
        inputs=[scores, limits],
        outputs=[jax.ShapeDtypeStruct((rows, top_k), jnp.int32)],
        # The spare pair takes the scores that come after the last chosen one.
        scratch=[jax.ShapeDtypeStruct((blocks, 2, size + 1, 2), jnp.int32)],
    )
    return positions
