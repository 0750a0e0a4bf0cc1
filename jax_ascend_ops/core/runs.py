"""Reduces runs of consecutive rows as a tree, so that long sums are as accurate as short ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.indexing import int32, iota, take

BLOCK = 64  # The fan-in of the tree in `add_runs`.
_FAN_IN = 8  # The same for `merge_runs`.


def add_runs(total: jax.Array, targets: jax.Array, values: jax.Array, levels: int) -> jax.Array:
    """`total.at[targets].add(values)` for a CPU, given that equal targets are adjacent.

    A scatter adds one value after another, so its rounding error grows with their number. Here each
    block of values that all have the same target is summed first, and this is repeated on those
    sums, `levels` times in all. Targets outside `total` are skipped.
    """
    size = targets.shape[0]
    if levels:
        num_blocks, skipped = (size + BLOCK - 1) // BLOCK, int32(total.shape[0])
        padded = jnp.pad(targets, (0, num_blocks * BLOCK - size), mode="edge")
        blocks = padded.reshape(num_blocks, BLOCK)
        is_uniform = (blocks == blocks[:, :1]).all(1)
        block_ids = lax.div(iota(size), int32(BLOCK))
        in_uniform_block = take(is_uniform, block_ids)
        sums = jnp.zeros_like(values, shape=(num_blocks, values.shape[1]))
        sums = add_runs(sums, jnp.where(in_uniform_block, block_ids, int32(num_blocks)), values, 0)
        total = add_runs(total, jnp.where(is_uniform, blocks[:, 0], skipped), sums, levels - 1)
        targets = jnp.where(in_uniform_block, skipped, targets)
    return total.at[targets].add(values, mode="drop", wrap_negative_indices=False)


def sort_into_runs(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The positions sorted by row, and the start and stop of each one's run of equal rows."""
    size = rows.shape[0]
    sorted_rows, order = lax.sort((rows, iota(size)), num_keys=1, is_stable=True)
    changes = sorted_rows[1:] != sorted_rows[:-1]
    starts = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), iota(size), 0))
    stops = jnp.where(jnp.pad(changes, (0, 1)), iota(size) + 1, int32(size))
    return order, starts, lax.cummin(stops, reverse=True)


def unsort(order: jax.Array, values: jax.Array) -> jax.Array:
    """Puts sorted values back at their positions."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def merge_runs(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    values: jax.Array,
    starts: jax.Array,
    stops: jax.Array,
    stop_of_row: jax.Array,
) -> jax.Array:
    """Reduces `values[starts[i] : stops[i]]` for each i, in a fixed order.

    A scatter on a GPU would add in a different order on each run. Here each pass combines rows that
    are one stride apart and then multiplies the stride, so the number of passes is logarithmic in
    the length of the longest run.

    Args:
        values: [M, D].
        starts, stops: The runs. The result for an empty run is unspecified.
        stop_of_row: [M], the stop of the run that each row of `values` is in.
    """

    def one_pass(
        source: jax.Array, firsts: jax.Array, limits: jax.Array, stride: jax.Array
    ) -> jax.Array:
        merged = take(source, firsts)
        for k in range(1, _FAN_IN):
            rows = firsts + k * stride
            in_run = (rows < limits)[:, None]
            merged = jnp.where(in_run, combine(merged, take(source, rows)), merged)
        return merged

    def needs_another_pass(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        _, stride = state
        return stride <= lax.div(longest - 1, int32(_FAN_IN))

    def pass_over_all_rows(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        values, stride = state
        return one_pass(values, iota(stop_of_row.shape[0]), stop_of_row, stride), stride * _FAN_IN

    longest = jnp.max(stops - starts, initial=0)
    values, stride = lax.while_loop(needs_another_pass, pass_over_all_rows, (values, int32(1)))
    return one_pass(values, starts, stops, stride)  # The last pass needs only each run's first row.
