"""The portable path of the cache write, the cache read, the scores and the top-k selection."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.indexer import reference
from jax_ascend_ops.indexer.operands import ScoreInputs, WriteInputs, write_as_bytes
from jax_ascend_ops.indexer.quantiser import MX_GROUP, Quantiser
from jax_ascend_ops.indexer.sequences import slots_of

WriteStrategy = Literal["short_rows", "long_rows", "groups", "groups_then_pack"]

_SHORT_ROW = 8 * MX_GROUP
_KEY_MULTIPLE = 64  # A chunk of scores is a whole number of vectors wide.


@dataclasses.dataclass(frozen=True)
class WriteTiling:
    """How the write finds each scale's amax, and how it packs 4-bit codes.

    Attributes:
        strategy: One of these.
            "short_rows": One scale for each key. An elementwise maximum of its strips of 32 comes
                first, because a reduction across vector lanes costs a CPU three times as much.
            "long_rows": One scale for each key. Each strip is reduced and then their maxima are,
                because XLA on a CPU fuses a reduction only over up to 32 elements.
            "groups": One scale for every 32 elements.
            "groups_then_pack": The same, with 4-bit codes packed in a separate pass. On a CPU, jax
                0.10 does not vectorise the encoder if it is fused with the packing.
    """

    strategy: WriteStrategy


def _write_tiling(
    device: Device,
    operands: WriteInputs[ArrayType],
    *,
    quantiser: Quantiser,
    strategy: WriteStrategy | None = None,
) -> WriteTiling:
    if strategy is not None:
        return WriteTiling(strategy)
    if quantiser.group is None:
        return WriteTiling("short_rows" if operands.x.shape[1] <= _SHORT_ROW else "long_rows")
    if device.platform == "cpu" and quantiser.codes_per_byte == 2:
        return WriteTiling("groups_then_pack")
    return WriteTiling("groups")


def _quantise(
    tiling: WriteTiling, x: jax.Array, quantiser: Quantiser
) -> tuple[jax.Array, jax.Array]:
    """The bytes and the scales of keys [T, d]."""
    quantiser = quantiser.for_keys_of(x.dtype)
    tokens, width = x.shape
    groups = x.astype(jnp.float32).reshape(tokens, width // MX_GROUP, MX_GROUP)
    if tiling.strategy == "short_rows":
        strips = (x[:, k : k + MX_GROUP].astype(jnp.float32) for k in range(0, width, MX_GROUP))
        by_lane = functools.reduce(jnp.maximum, map(quantiser.magnitude_bits, strips))
        amax = by_lane.max(1, keepdims=True)
    else:
        amax = quantiser.magnitude_bits(groups).max(2)
    if tiling.strategy == "long_rows":
        amax = lax.optimization_barrier(amax).max(1, keepdims=True)
    scales, factors = quantiser.scale_and_factor(amax)
    codes = quantiser.codes(groups, factors[:, :, None]).astype(jnp.uint8).reshape(x.shape)
    if tiling.strategy == "groups_then_pack":
        # jax 0.10 fuses across an optimization_barrier on a CPU, but not across a branch. This
        # one is always taken.
        codes = lax.cond(amax[0, 0] >= 0, _pack_nibbles, lambda codes: codes[:, ::2], codes)
    elif quantiser.codes_per_byte == 2:
        codes = _pack_nibbles(codes)
    stored = scales.astype(jnp.uint8) if quantiser.group else floats.from_bits(scales, jnp.float32)
    return codes, stored


def _pack_nibbles(codes: jax.Array) -> jax.Array:
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def store_rows(stored: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    """Stores `rows` in their slots. It keeps the array's shape, since a reshape would copy it."""
    index: tuple[jax.Array | int, ...] = (slots,)
    if stored.ndim == 4:
        index = (slots // stored.shape[1], slots % stored.shape[1], 0)
    destination = stored.at[(*index, slice(rows.shape[1]))]
    return destination.set(rows, mode="drop", wrap_negative_indices=False)


def _write(
    tiling: WriteTiling, operands: WriteInputs[jax.Array], *, quantiser: Quantiser
) -> tuple[jax.Array, jax.Array]:
    def write(cache: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        new_codes, new_scales = _quantise(tiling, operands.x, quantiser)
        if quantiser.writes_scales:
            scales = store_rows(scales, operands.slots, new_scales)
        return store_rows(cache, operands.slots, new_codes), scales

    return write_as_bytes(write, operands)


def _read(
    codes: jax.Array, scales: jax.Array, slots: jax.Array, *, quantiser: Quantiser
) -> jax.Array:
    keys = quantiser.dequantise(take(codes, slots), take(scales, slots))
    return jnp.where(((slots >= 0) & (slots < int32(codes.shape[0])))[..., None], keys, 0)


@dataclasses.dataclass(frozen=True)
class ScoreChunks:
    """A loop scores `keys` keys of each sequence a step, up to the longest sequence."""

    keys: int

    def __repr__(self) -> str:
        return f"keys_per_step={self.keys}"


def _score_tiling(
    device: Device,
    operands: ScoreInputs[ArrayType],
    *,
    quantiser: Quantiser,
    block_size: int,
    keys: int | None = None,
) -> ScoreChunks:
    batch, queries, heads, width = operands.q.shape
    if keys is None and is_static(*operands.q.shape):
        # On a CPU, a step's keys and products should stay in the processor's caches. Elsewhere
        # each step launches kernels, so fewer and larger steps are better.
        elements = 2**20 if device.platform == "cpu" else 2**24
        per_key = max(batch * (queries * heads + width), 1)
        keys = max(elements // per_key // _KEY_MULTIPLE, 1) * _KEY_MULTIPLE
    keys, span = keys or 1024, operands.block_table.shape[1] * block_size
    return ScoreChunks(min(keys, span) if is_static(span) else keys)


def _scores(
    chunks: ScoreChunks, operands: ScoreInputs[jax.Array], *, quantiser: Quantiser, block_size: int
) -> jax.Array:
    q, weights, codes, scales, block_table, limits = operands
    batch, queries, heads, width = q.shape
    span = block_table.shape[1] * block_size
    if is_empty(*q.shape, span):
        return reference.scores(operands, quantiser=quantiser, block_size=block_size)
    count = jax.core.min_dim(chunks.keys, span)
    flat_q = q.astype(jnp.float32).reshape(batch, queries * heads, width)

    def score_chunk(step: jax.Array, scores: jax.Array) -> jax.Array:
        # The last chunk overlaps the one before it, so that all have the same size.
        first = jnp.minimum(step * chunks.keys, int32(span - count))
        positions = first + iota(count)
        slots = slots_of(block_table, positions, block_size, codes.shape[0] // block_size)
        slots = lax.optimization_barrier(slots)
        keys = quantiser.dequantise(take(codes, slots), take(scales, slots))
        logits = jnp.einsum("bmd,bkd->bmk", flat_q, keys, precision="highest")
        logits = jnp.maximum(logits.reshape(batch, queries, heads, count), 0)
        chunk = jnp.einsum("bqh,bqhk->bqk", weights, logits, precision="highest")
        visible = positions[None, None] < limits[:, :, None]
        chunk = jnp.where(visible, jnp.where(slots[:, None] >= 0, chunk, jnp.nan), -jnp.inf)
        return lax.dynamic_update_slice_in_dim(scores, chunk, first, axis=2)

    steps = -(-limits.max() // chunks.keys)
    return threaded_loop(
        steps, score_chunk, jnp.full((batch, queries, span), -jnp.inf, jnp.float32)
    )


@dataclasses.dataclass(frozen=True)
class SelectionTiling:
    """How the best scores are found.

    Attributes:
        strategy: "top_k" is `lax.top_k`. "sort" is a full sort, for a program that is split over
            devices: XLA would gather the whole batch of a `top_k` on each of them.
    """

    strategy: Literal["top_k", "sort"]


def _selection_tiling(
    device: Device, scores: ArrayType, limits: ArrayType, *, top_k: int
) -> SelectionTiling:
    return SelectionTiling("sort" if device.partitioned else "top_k")


def _best_positions(
    tiling: SelectionTiling, scores: jax.Array, limits: jax.Array, *, top_k: int
) -> jax.Array:
    """Both strategies keep ties in order, so masked keys come after all visible ones."""
    if not is_static(keys := scores.shape[2]):
        # An export cannot be called if it has a top_k of a symbolic size in a `threaded_loop`.
        padding = (0, 0), (0, 0), (0, jax.core.max_dim(keys, top_k) - keys)
        scores = jnp.pad(scores, padding, constant_values=-jnp.inf)
    count = jax.core.min_dim(top_k, scores.shape[2])
    # Both order floats by their bits, which would put a negative NaN behind the masked keys.
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    if tiling.strategy == "sort":
        sort_keys = floats.sort_key(floats.to_bits(scores), scores.dtype)
        positions = jnp.argsort(~sort_keys, stable=True, dtype=jnp.int32)[..., :count]
    else:
        # top_k orders +0 above -0, but they must tie.
        _, positions = lax.top_k(jnp.where(scores == 0, 0, scores), count)
    positions = jnp.where(positions < limits[:, :, None], positions, -1)
    return jnp.pad(positions, ((0, 0), (0, 0), (0, top_k - count)), constant_values=-1)


WRITE = Backend(_write_tiling, _write)
READ = Backend.untiled(_read)
SCORES = Backend(_score_tiling, _scores)
BEST_POSITIONS = Backend(_selection_tiling, _best_positions)
