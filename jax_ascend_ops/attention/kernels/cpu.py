"""Connects both passes of sparse attention to their CPU kernels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ascend_ops.attention.operands import (
    LATENT_GROUP,
    AttentionGradients,
    AttentionInputs,
    AttentionResults,
    LatentKeys,
)
from jax_ascend_ops.attention.softmax import SoftmaxTerms
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import iota
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.indexer.formats import decode_on_cpu
from jax_ascend_ops.pallas.attention import cpu as forward
from jax_ascend_ops.pallas.attention import tiling as forward_tiling
from jax_ascend_ops.pallas.attention.cpu_keys import AttentionOperands, QuantisedRows
from jax_ascend_ops.pallas.attention.tiling import AttentionExtents, CpuAttentionTiling
from jax_ascend_ops.pallas.attention_gradient import cpu as backward
from jax_ascend_ops.pallas.attention_gradient import tiling as backward_tiling
from jax_ascend_ops.pallas.backends.cpu.launch import View
from jax_ascend_ops.pallas.tiling import require_32_bit

_DECODE = functools.partial(decode_on_cpu, "e4m3")


def _extents(
    inputs: AttentionInputs[jax.Array] | AttentionInputs[ArrayType], value_dim: int
) -> AttentionExtents:
    batch, queries, heads, width = inputs.q.shape
    groups, entries = inputs.groups, inputs.slots.shape[2]
    return AttentionExtents(batch * queries, groups, heads // groups, entries, width, value_dim)


def _tiling(
    make_tiling: Callable[..., CpuAttentionTiling],
    device: Device,
    inputs: AttentionInputs[ArrayType],
    *results_and_cotangents: AttentionResults[ArrayType],
    scale: float,
    value_dim: int,
    for_keys: bool = False,
    **knobs: int,
) -> CpuAttentionTiling:
    for array in jax.tree.leaves(inputs):
        require_32_bit(array.dtype)
    return make_tiling(_extents(inputs, value_dim), **knobs)


def _by_group(x: jax.Array, extents: AttentionExtents) -> jax.Array:
    """[B, Sq, H, ...] as [B * Sq, G, H / G, ...]."""
    return x.reshape(extents.queries, extents.groups, extents.heads, *x.shape[3:])


def _view(x: jax.Array, *shape: int) -> View:
    """Before jax 0.12, XLA copies a reshaped operand that has an axis of extent 1."""
    return View(x.ravel(), shape, x.dtype)


def _operands(inputs: AttentionInputs[jax.Array], extents: AttentionExtents) -> AttentionOperands:
    """Numbers the rows of all pools in one sequence."""
    q, keys, rows = _view(inputs.q, *extents[:3], extents.key_width), inputs.keys, inputs.slots
    if isinstance(keys, LatentKeys):
        quantised = QuantisedRows(
            View(keys.codes, (keys.slots, keys.groups * LATENT_GROUP), jnp.uint8),
            View(keys.scales, (keys.slots, keys.groups), jnp.float32),
            View(keys.rope, keys.rope.shape, jnp.bfloat16),
        )
        return AttentionOperands(q, quantised, None, rows.reshape(extents.queries, -1))
    pools, pool_size = keys.shape[:2]
    if pools > 1:
        rows = jnp.where(rows < 0, -1, rows + iota(pools)[:, None, None] * pool_size)
    key_rows, value_rows = jax.tree.map(
        lambda x: _view(x, pools * pool_size, *x.shape[2:]), (keys, inputs.values)
    )
    return AttentionOperands(q, key_rows, value_rows, rows.reshape(extents.queries, -1))


def _attend(
    tiling: CpuAttentionTiling, inputs: AttentionInputs[jax.Array], *, scale: float, value_dim: int
) -> AttentionResults[jax.Array]:
    extents, shape = _extents(inputs, value_dim), inputs.q.shape[:3]
    sinks = inputs.sinks.reshape(extents.groups, extents.heads)
    out, lse = forward.attend(_DECODE, extents, tiling, _operands(inputs, extents), sinks, scale)
    return AttentionResults(out.reshape(*shape, value_dim), lse.reshape(shape))


def _gradients(
    tiling: backward_tiling.CpuAttentionGradientTiling,
    inputs: AttentionInputs[jax.Array],
    results: AttentionResults[jax.Array],
    cotangents: AttentionResults[jax.Array],
    *,
    scale: float,
    value_dim: int,
    for_keys: bool,
) -> AttentionGradients[jax.Array]:
    extents, terms = _extents(inputs, value_dim), SoftmaxTerms.of(inputs.sinks, results, cotangents)
    d_out = _view(cotangents.out, *extents[:3], value_dim)
    given = backward.Cotangents(
        d_out, *(_by_group(x, extents) for x in (terms.lse, terms.share, terms.offset))
    )
    d_q, totals = backward.gradients(
        _DECODE, extents, tiling, _operands(inputs, extents), given, scale, for_keys=for_keys
    )
    stored = jax.tree.leaves((inputs.keys, inputs.values))
    pools = [
        total.reshape(x.shape).astype(x.dtype) for total, x in zip(totals, stored, strict=False)
    ]
    d_keys, d_values = [*pools, None, None][:2]
    return AttentionGradients(
        d_q.reshape(inputs.q.shape), d_keys, d_values, terms.d_sinks.sum((0, 1))
    )


FORWARD = Backend(
    functools.partial(_tiling, forward_tiling.cpu_tiling), _attend, forward_tiling.CPU_SWEEP
)
GRADIENT = Backend(
    functools.partial(_tiling, backward_tiling.cpu_tiling), _gradients, backward_tiling.CPU_SWEEP
)
