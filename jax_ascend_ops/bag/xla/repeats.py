"""Adds the gradients of repeated indices on a CPU.

A CPU scatter runs on one thread, and a gather on all of them. So the caller gathers the gradient
of each row's first occurrence, and only the repeats are scattered here.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.index_gradients import IndexGradients
from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.runs import add_runs

# Roughly the most gradients that are added one after another. Rounding error grows with it.
_LONGEST_SUM = 256
_FIBONACCI_HASH = 0x9E3779B9 - 2**32  # 2^32 divided by the golden ratio, as an int32


def add_repeats(
    total: jax.Array,
    gradients: IndexGradients,
    is_repeat: jax.Array,
    targets: jax.Array,
    chunk: int,
) -> jax.Array:
    """Adds the gradient of each position j that `is_repeat` to `total[targets[j]]`.

    Gradients of frequent indices go to temporary accumulators first, to limit rounding error.
    """
    size, skipped = is_repeat.shape[0], int32(total.shape[0])
    if is_static(size) and size <= _LONGEST_SUM:
        return _scatter(total, gradients, is_repeat, targets, chunk)
    targets = jnp.where(is_repeat, targets, skipped)
    repeats = jnp.zeros(total.shape[0], jnp.int32).at[targets].add(1, mode="drop")
    is_frequent = is_repeat & (take(repeats, targets) >= _LONGEST_SUM)
    total = _scatter(total, gradients, is_repeat & ~is_frequent, targets, chunk)

    capacity, width = size // _LONGEST_SUM + 1, total.shape[1]

    def empty_accumulators() -> tuple[jax.Array, jax.Array]:
        """The target of each accumulator, and its sum."""
        return jnp.full(capacity, skipped), jnp.zeros((capacity, width), total.dtype)

    def filled_accumulators() -> tuple[jax.Array, jax.Array]:
        counts = lax.div(repeats, int32(_LONGEST_SUM))  # of accumulators, for each target
        firsts = jnp.cumsum(counts, dtype=jnp.int32) - counts
        # A hash of the position picks among them, so that periodic indices are spread evenly too.
        hashes = lax.shift_right_logical(iota(size) * int32(_FIBONACCI_HASH), int32(8))
        chosen = take(firsts, targets) + lax.rem(hashes, jnp.maximum(take(counts, targets), 1))
        sum_targets, sums = empty_accumulators()
        used = jnp.where(is_frequent, chosen, int32(capacity))
        sum_targets = sum_targets.at[used].set(targets, mode="drop")
        return sum_targets, _scatter(sums, gradients, is_frequent, chosen, chunk)

    sum_targets, sums = lax.cond(is_frequent.any(), filled_accumulators, empty_accumulators)
    return add_runs(total, sum_targets, sums, levels=1)


def _scatter(
    total: jax.Array, gradients: IndexGradients, mask: jax.Array, targets: jax.Array, chunk: int
) -> jax.Array:
    """Lists the positions where `mask` is set, and adds their gradients `chunk` at a time."""
    size = mask.shape[0]
    running_count = jnp.cumsum(mask, dtype=jnp.int32)
    places = jnp.where(mask, running_count - 1, int32(size + chunk))
    selected = jnp.full(size + chunk, -1, jnp.int32).at[places].set(iota(size), mode="drop")

    def add_chunk(step: jax.Array, total: jax.Array) -> jax.Array:
        positions = lax.dynamic_slice_in_dim(selected, step * chunk, chunk)
        rows = jnp.where(positions >= 0, take(targets, positions), int32(total.shape[0]))
        return total.at[rows].add(gradients.at(positions, positions >= 0), mode="drop")

    return threaded_loop(lax.div(running_count[-1] + (chunk - 1), int32(chunk)), add_chunk, total)
