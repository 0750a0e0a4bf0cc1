"""EmbeddingBag in plain jnp. JAX derives its gradients."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import Bags, classify, pooled_dtype
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_empty


def pool(
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array | None,
    scales: jax.Array | None,
    *,
    mode: str,
    padding_idx: int | None,
    find_winners: bool,
    scale_grad_by_freq: bool,
    partial: bool = False,
    table_is_computed: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """y [B, D], and with `find_winners` the position that won each maximum, or -1.

    `shards` says what `partial` means.
    """
    bags, dtype = Bags(indices, bounds, scales).flat(), pooled_dtype(table.dtype, mode, partial)
    if is_empty(bags.count, table.shape[1]):
        y = jnp.zeros_like(table, dtype, shape=(bags.count, table.shape[1]))
        return y, y.astype(jnp.int32) if find_winners else None
    owners = bags.owners()
    usable, bad = classify(bags.indices, table.shape[0], padding_idx)
    usable &= owners >= 0
    per_bag = functools.partial(jax.ops.segment_sum, segment_ids=owners, num_segments=bags.count)
    spoiled = per_bag((bad & (not partial)).astype(jnp.int32))[:, None] > 0

    # Widened before the gather, so that its transpose accumulates in float32 too.
    rows = take(table.astype(floats.accumulator_dtype(table.dtype)), bags.indices)
    rows = jnp.where(usable[:, None], rows, 0)
    if scale_grad_by_freq:
        hits = jax.ops.segment_sum(usable.astype(rows.dtype), bags.indices, table.shape[0])
        rows = _divide_tangent(rows, jnp.maximum(take(hits, bags.indices), 1)[:, None])

    winners = None
    if mode == "max":
        firsts = bags.first_kept(padding_idx)
        winners = _winners(lax.stop_gradient(rows), usable, owners, firsts)
        winners = jnp.where(spoiled, -1, winners)
        y = jnp.zeros_like(rows, shape=winners.shape)
        if not is_empty(*rows.shape):
            y = jnp.where(winners >= 0, jnp.take_along_axis(rows, winners, 0, mode="clip"), 0)
    else:
        if bags.scales is not None:
            rows *= jnp.where(usable, bags.scales.astype(rows.dtype), 0)[:, None]
        y = per_bag(rows)
        if mode == "mean" and not partial:
            y = floats.divide(y, jnp.maximum(bags.sizes(padding_idx), 1)[:, None])
    y = jnp.where(spoiled, y + jnp.nan, y)
    return y.astype(dtype), winners if find_winners else None


def _winners(rows: jax.Array, usable: jax.Array, owners: jax.Array, firsts: jax.Array) -> jax.Array:
    """The first position of each bag's maximum. A NaN wins only in a bag's first kept row."""
    positions, bags = iota(rows.shape[0]), firsts.shape[0]
    owners = jnp.where(usable, owners, -1)
    is_first = positions == take(firsts, owners)
    ranks = floats.argmax_key(floats.to_bits(rows), rows.dtype, nan_is_greatest=is_first[:, None])
    is_best = ranks == take(jax.ops.segment_max(ranks, owners, bags), owners)
    is_best &= ranks > floats.lowest_sort_key(rows.dtype)
    none = int32(rows.shape[0])
    winners = jax.ops.segment_min(jnp.where(is_best, positions[:, None], none), owners, bags)
    return jnp.where(winners < none, winners, -1)


@jax.custom_jvp
def _divide_tangent(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """x, with its derivative divided."""
    return x


_divide_tangent.defjvps(lambda tangent, _, x, divisor: tangent / divisor, None)
