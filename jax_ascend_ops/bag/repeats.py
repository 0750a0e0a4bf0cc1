"""Adds up the shares of rows that several positions name, on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.runs import add_runs
from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_static

# About the most shares that are added one after the other. The error grows with their number.
_LONGEST_SUM = 256
_GOLDEN_RATIO = 0x9E3779B9 - 2**32

SharesAt = Callable[[jax.Array, jax.Array], jax.Array]  # (positions, wanted) -> [positions, D]


def add_repeats(
    total: jax.Array, shares_at: SharesAt, is_repeat: jax.Array, targets: jax.Array, chunk: int
) -> jax.Array:
    """Adds the share of each position that `is_repeat` to its row `targets` of `total`.

    A CPU scatter runs on one thread, so it is kept for the repeats; the first share of each row
    comes from a gather, which runs on all. A hot row's shares are dealt to spare rows first.
    """
    size, outside = is_repeat.shape[0], int32(total.shape[0])
    if is_static(size) and size <= _LONGEST_SUM:
        return _scatter(total, shares_at, is_repeat, targets, chunk)
    targets = jnp.where(is_repeat, targets, outside)
    hits = jnp.zeros(total.shape[0], jnp.int32).at[targets].add(1, mode="drop")
    is_hot = is_repeat & (take(hits, targets) >= _LONGEST_SUM)
    total = _scatter(total, shares_at, is_repeat & ~is_hot, targets, chunk)

    count, width = size // _LONGEST_SUM + 1, total.shape[1]

    def no_spares() -> tuple[jax.Array, jax.Array]:
        return jnp.full(count, outside), jnp.zeros((count, width), total.dtype)

    def fill_spares() -> tuple[jax.Array, jax.Array]:
        spares = lax.div(hits, int32(_LONGEST_SUM))
        firsts = jnp.cumsum(spares, dtype=jnp.int32) - spares
        # By a hash of the position, so that no regular pattern of indices fills one spare alone.
        hashes = lax.shift_right_logical(iota(size) * int32(_GOLDEN_RATIO), int32(8))
        dealt = take(firsts, targets) + lax.rem(hashes, jnp.maximum(take(spares, targets), 1))
        owners, sums = no_spares()
        owners = owners.at[jnp.where(is_hot, dealt, int32(count))].set(targets, mode="drop")
        return owners, _scatter(sums, shares_at, is_hot, dealt, chunk)

    owners, sums = lax.cond(is_hot.any(), fill_spares, no_spares)
    return add_runs(total, owners, sums, levels=1)


def _scatter(
    total: jax.Array, shares_at: SharesAt, wanted: jax.Array, targets: jax.Array, chunk: int
) -> jax.Array:
    size = wanted.shape[0]
    seen = jnp.cumsum(wanted, dtype=jnp.int32)
    places = jnp.where(wanted, seen - 1, int32(size + chunk))
    listed = jnp.full(size + chunk, -1, jnp.int32).at[places].set(iota(size), mode="drop")

    def add_chunk(step: jax.Array, total: jax.Array) -> jax.Array:
        positions = lax.dynamic_slice_in_dim(listed, step * chunk, chunk)
        rows = jnp.where(positions >= 0, take(targets, positions), int32(total.shape[0]))
        return total.at[rows].add(shares_at(positions, positions >= 0), mode="drop")

    return threaded_loop(lax.div(seen[-1] + (chunk - 1), int32(chunk)), add_chunk, total)
