"""Combining runs of partial results, so that a long run is as accurate as a short one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.indexing import int32, iota, take

BLOCK = 64


def add_runs(total: jax.Array, targets: jax.Array, parts: jax.Array, levels: int = 2) -> jax.Array:
    """`total.at[targets].add(parts)` for a CPU, where equal targets are neighbours.

    A scatter adds one part after the other, and its error grows with their number. So each block
    of parts that has one target is summed by itself first, and those sums likewise. Targets
    outside `total` are skipped.
    """
    size = targets.shape[0]
    if levels:
        count, outside = (size + BLOCK - 1) // BLOCK, int32(total.shape[0])
        blocks = jnp.pad(targets, (0, count * BLOCK - size), mode="edge").reshape(count, BLOCK)
        is_run = (blocks == blocks[:, :1]).all(1)
        block_of = lax.div(iota(size), int32(BLOCK))
        in_run = take(is_run, block_of)
        sums = jnp.zeros_like(parts, shape=(count, parts.shape[1]))
        sums = add_runs(sums, jnp.where(in_run, block_of, int32(count)), parts, 0)
        total = add_runs(total, jnp.where(is_run, blocks[:, 0], outside), sums, levels - 1)
        targets = jnp.where(in_run, outside, targets)
    return total.at[targets].add(parts, mode="drop", wrap_negative_indices=False)


def merge_runs(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    parts: jax.Array,
    starts: jax.Array,
    stops: jax.Array,
    ends: jax.Array,
) -> jax.Array:
    """Combines each run of consecutive rows of `parts` in a fixed order, without a scatter.

    A scatter would add in any order on a GPU. Here each pass folds rows that are a stride apart and
    then widens the stride, so the passes grow with the logarithm of the longest run.

    Args:
        parts: [rows, D].
        starts, stops: The runs. The result for an empty one is unspecified.
        ends: For each row of `parts`, the stop of its run.
    """
    radix = 8

    def fold(source: jax.Array, heads: jax.Array, limits: jax.Array, stride: Any) -> jax.Array:
        merged = take(source, heads)
        for k in range(1, radix):
            rows = heads + k * stride
            in_run = (rows < limits)[:, None]
            merged = jnp.where(in_run, combine(merged, take(source, rows)), merged)
        return merged

    longest = jnp.max(stops - starts, initial=0)
    parts, stride = lax.while_loop(
        lambda state: state[1] <= lax.div(longest - 1, int32(radix)),
        lambda state: (fold(state[0], iota(ends.shape[0]), ends, state[1]), state[1] * radix),
        (parts, int32(1)),
    )
    return fold(parts, starts, stops, stride)
