"""Sparse attention in plain jnp: the formula for one query of each sequence, in a loop.

What is skipped is selected away before any arithmetic, so that a stale NaN reaches neither a result
nor a gradient, and `debug_nans` finds none.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.attention.operands import (
    AttentionGradients,
    AttentionInputs,
    AttentionResults,
    LatentKeys,
)
from jax_ascend_ops.core.indexing import iota
from jax_ascend_ops.core.types import Extent


def _rows(pools: jax.Array, slots: jax.Array) -> jax.Array:
    """[B, K, ...]: the rows of pools [B or 1, slots, ...], and zeros where a slot is -1."""
    pool = iota(slots.shape[0])[:, None] if pools.shape[0] != 1 else 0
    rows = pools[pool, jnp.maximum(slots, 0)]
    return jnp.where(jnp.expand_dims(slots >= 0, range(2, rows.ndim)), rows, 0)


def _latent_rows(keys: LatentKeys[jax.Array], slots: jax.Array) -> jax.Array:
    codes, scales = (
        _rows(x.reshape(1, keys.slots, keys.groups, x.shape[1]), slots) for x in keys[:2]
    )
    latent = codes.view(jnp.float8_e4m3fn).astype(jnp.float32) * scales
    rope = _rows(keys.rope[None], slots).view(jnp.bfloat16).astype(jnp.float32)
    return jnp.concatenate([latent.reshape(*slots.shape, -1), rope], -1)[:, :, None]


def attend(
    inputs: AttentionInputs[jax.Array], *, scale: float, value_dim: Extent
) -> AttentionResults[jax.Array]:
    """`out` and `lse`, with 0 and -inf for a query that keeps nothing."""
    batch, _, heads, width = inputs.q.shape
    dtype, by_group = inputs.sinks.dtype, (batch, inputs.groups, heads // inputs.groups)
    einsum = functools.partial(jnp.einsum, precision="highest")
    if not isinstance(inputs.keys, LatentKeys):
        # Widening them ahead of the loop makes their gradients sum over the queries in `dtype`.
        keys, values = jax.tree.map(lambda x: x.astype(dtype), (inputs.keys, inputs.values))
        inputs = inputs._replace(keys=keys, values=values)

    def one_query(query: tuple[jax.Array, jax.Array]) -> AttentionResults[jax.Array]:
        q, slots = query
        if isinstance(inputs.keys, LatentKeys):
            keys = _latent_rows(inputs.keys, slots).astype(dtype)
        else:
            keys = _rows(inputs.keys, slots)
        values = keys[..., :value_dim] if inputs.values is None else _rows(inputs.values, slots)
        kept = (slots >= 0)[:, None, None]
        q = jnp.where(kept.any(-1, keepdims=True), q.reshape(*by_group, width), 0).astype(dtype)

        scores = jnp.where(kept, scale * einsum("bghd,bkgd->bghk", q, keys), -jnp.inf)
        largest = lax.stop_gradient(scores.max(-1, keepdims=True))
        # On a CPU, jax 0.10 can drop a NaN from a maximum, so that does not decide this.
        is_empty = (scores == -jnp.inf).all(-1, keepdims=True)
        shift = jnp.where(is_empty, 0, largest)
        weights = jnp.exp(scores - shift)
        total = jnp.where(is_empty, 1, weights.sum(-1, keepdims=True))
        lse = shift + jnp.log(total)
        # This is exp(lse) / (exp(lse) + exp(sink)), the share that the sink leaves to the keys.
        share = jax.nn.sigmoid(lse - inputs.sinks.reshape(1, *by_group[1:], 1))
        out = einsum("bghk,bkgd->bghd", weights / total, values) * share
        return AttentionResults(
            jnp.where(is_empty, 0, out).reshape(batch, heads, value_dim).astype(inputs.q.dtype),
            jnp.where(is_empty, -jnp.inf, lse).reshape(batch, heads),
        )

    queries = inputs.q.swapaxes(0, 1), inputs.slots.swapaxes(0, 1)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), lax.map(jax.checkpoint(one_query), queries))


def gradients(
    inputs: AttentionInputs[jax.Array],
    results: AttentionResults[jax.Array],
    cotangents: AttentionResults[jax.Array],
    *,
    scale: float,
    value_dim: Extent,
    for_keys: bool,
) -> AttentionGradients[jax.Array]:
    """JAX's own derivative of `attend`, which has no need of `results`."""
    function = functools.partial(attend, scale=scale, value_dim=value_dim)
    (pulled,) = jax.vjp(function, inputs)[1](cotangents)
    keys, values = (pulled.keys, pulled.values) if for_keys else (None, None)
    return AttentionGradients(pulled.q, keys, values, pulled.sinks)
