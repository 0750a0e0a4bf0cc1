"""The implementations that read the cache: keys by slot, and the lightning indexer's scores."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend, Operator, TuningKey
from jax_ascend_ops.indexer import score_kernels
from jax_ascend_ops.indexer.quantiser import Quantiser


def _read(codes: jax.Array, scales: jax.Array, slots: jax.Array, *, quantiser: Quantiser) -> Any:
    keys = quantiser.dequantise(take(codes, slots), take(scales, slots))
    return jnp.where(((slots >= 0) & (slots < int32(codes.shape[0])))[..., None], keys, 0)


READ = Operator(
    name="indexer_cache_read",
    result_types=lambda codes, scales, slots, *, quantiser: jax.ShapeDtypeStruct(
        (*slots.shape, codes.shape[1] * quantiser.per_byte), jnp.float32
    ),
    reference=_read,
    xla=Backend.untiled(_read),
)


def _slots(blocks: jax.Array, block_size: int, slot_count: Any) -> tuple[jax.Array, jax.Array]:
    """For block numbers [B, n]: their slots [B, n·size], and which of those exist."""
    exists = (blocks >= 0) & (blocks < int32(slot_count // block_size))
    slots = jnp.where(exists, blocks, 0)[:, :, None] * block_size + iota(block_size)[None, None]
    shape = (blocks.shape[0], blocks.shape[1] * block_size)
    return slots.reshape(shape), jnp.repeat(exists, block_size, axis=1)


def _reference(
    q: jax.Array,
    weights: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    block_table: jax.Array,
    limits: jax.Array,
    *,
    quantiser: Quantiser,
    block_size: int,
) -> jax.Array:
    """float32 [B, Sq, keys]; query i of sequence b sees the keys below `limits[b, i]`."""
    slots, exists = _slots(block_table, block_size, codes.shape[0])
    visible = iota(slots.shape[1])[None, None] < limits[:, :, None]
    # Stale bytes are cleared before the product, or their NaN would reach the gradients.
    keys = _read(codes, scales, jnp.where(visible.any(1), slots, -1), quantiser=quantiser)
    logits = jnp.einsum("bqhd,bkd->bqhk", q.astype(jnp.float32), keys, precision="highest")
    scores = (weights[..., None] * jax.nn.relu(logits)).sum(2)
    return jnp.where(visible, jnp.where(exists[:, None], scores, jnp.nan), -jnp.inf)


@dataclasses.dataclass(frozen=True)
class Pieces:
    """The keys are worked through this many blocks at a time, up to the longest sequence."""

    blocks: int


def _plan(
    device: Device, q: Any, *operands: Any, block_size: int, blocks: int | None = None, **_: Any
) -> Pieces:
    if blocks is None and is_static(*q.shape):
        # On a CPU a piece's keys and products should stay in cache; elsewhere launches cost more.
        elements = 2**20 if device.platform == "cpu" else 2**24
        per_key = max(q.shape[0] * (q.shape[1] * q.shape[2] + q.shape[3]), 1)
        blocks = max(elements // per_key // block_size, 1)
    blocks, table = blocks or max(1024 // block_size, 1), operands[3].shape[1]
    return Pieces(min(blocks, table) if is_static(table) else blocks)


def _xla(pieces: Pieces, *operands: jax.Array, quantiser: Quantiser, block_size: int) -> jax.Array:
    q, weights, codes, scales, block_table, limits = operands
    batch, queries, heads, width = q.shape
    table = block_table.shape[1]
    if is_empty(*q.shape, table):
        return _reference(*operands, quantiser=quantiser, block_size=block_size)
    count = jax.core.min_dim(pieces.blocks, table)
    flat_q = q.astype(jnp.float32).reshape(batch, queries * heads, width)

    def score_piece(step: jax.Array, scores: jax.Array) -> jax.Array:
        first = jnp.minimum(step * pieces.blocks, int32(table - count))  # the last piece overlaps
        blocks = lax.dynamic_slice_in_dim(block_table, first, count, axis=1)
        slots, exists = lax.optimization_barrier(_slots(blocks, block_size, codes.shape[0]))
        keys = quantiser.dequantise(take(codes, slots), take(scales, slots))
        logits = jnp.einsum("bmd,bkd->bmk", flat_q, keys, precision="highest")
        piece = _sum_over_heads(logits.reshape(batch, queries, heads, -1), weights)
        visible = first * block_size + iota(slots.shape[1])[None, None] < limits[:, :, None]
        piece = jnp.where(visible, jnp.where(exists[:, None], piece, jnp.nan), -jnp.inf)
        return lax.dynamic_update_slice_in_dim(scores, piece, first * block_size, axis=2)

    steps = -(-limits.max() // (pieces.blocks * block_size))
    masked = jnp.full((batch, queries, table * block_size), -jnp.inf, jnp.float32)
    return threaded_loop(steps, score_piece, masked)


def _sum_over_heads(logits: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.einsum("bqh,bqhk->bqk", weights, jnp.maximum(logits, 0), precision="highest")


# Operands: q, float32 weights, the cache's two arrays, the block table, int32 limits [B, Sq].
SCORES = Operator(
    name="indexer_scores",
    result_types=lambda q, *operands, block_size, **_: jax.ShapeDtypeStruct(
        (*q.shape[:2], operands[3].shape[1] * block_size), jnp.float32
    ),
    reference=_reference,
    xla=Backend(_plan, _xla),
    kernels=score_kernels.KERNELS,
    tuning_key=TuningKey(sizes=("block_size",)),
)
