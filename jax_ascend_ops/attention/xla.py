"""The portable path of sparse attention. It gathers the keys of a few queries at a time."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.attention.operands import (
    AttentionGradients,
    AttentionInputs,
    AttentionResults,
    LatentKeys,
)
from jax_ascend_ops.attention.softmax import SoftmaxTerms
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take, take_rows
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.pieces import Piece, Pieces, scan_pieces, widens_bfloat16_slices
from jax_ascend_ops.core.runs import merge_runs, sort_into_runs
from jax_ascend_ops.core.types import ArrayType, Extent
from jax_ascend_ops.indexer.formats import FORMATS

# The elements of all arrays of one piece. On a CPU they should stay in the processor's caches.
# Elsewhere each piece launches kernels, so fewer and larger pieces are better.
_CPU_PIECE_ELEMENTS, _PIECE_ELEMENTS = 2**21, 2**25

_Totals = tuple[jax.Array | None, jax.Array | None]  # the gradients of keys, and of values


@dataclasses.dataclass(frozen=True)
class XlaAttentionTiling:
    """How the XLA path attends.

    Attributes:
        products: The dtype of the matrix products' operands. If it is bfloat16, as suits an
            accelerator's matrix units, the softmax's weights are rounded to it too.
        bfloat16_as_bits: See `scan_pieces`.
    """

    pieces: Pieces
    products: np.dtype
    bfloat16_as_bits: bool

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items())


@dataclasses.dataclass(frozen=True, repr=False)
class XlaAttentionGradientTiling(XlaAttentionTiling):
    """The backward pass's `XlaAttentionTiling`.

    Attributes:
        strategy: How the gradients of one key are summed. "scatter" is not deterministic on a GPU.
            "tree" sorts them by slot, and adds them in a fixed order.
    """

    strategy: Literal["scatter", "tree"]


def _tiling(
    device: Device,
    inputs: AttentionInputs[ArrayType],
    *,
    value_dim: Extent,
    elements: int | None = None,
    products: DTypeLike | None = None,
    **_: object,
) -> XlaAttentionTiling:
    batch, queries, heads, width = inputs.q.shape
    gathered = inputs.groups * (width + (0 if inputs.values is None else value_dim))
    budget = elements or (_CPU_PIECE_ELEMENTS if device.platform == "cpu" else _PIECE_ELEMENTS)
    per_query = inputs.slots.shape[2] * (gathered + heads) + heads * (width + value_dim)
    dtypes = {x.dtype for x in jax.tree.leaves((inputs.q, inputs.keys, inputs.values))}
    in_bfloat16 = device.platform != "cpu" and dtypes == {np.dtype(jnp.bfloat16)}
    return XlaAttentionTiling(
        Pieces.within(budget, batch, queries, per_query=per_query, devices=device.partitions),
        np.dtype(products or (jnp.bfloat16 if in_bfloat16 else inputs.sinks.dtype)),
        widens_bfloat16_slices(device.platform),
    )


def _gradient_tiling(
    device: Device,
    inputs: AttentionInputs[ArrayType],
    *results_and_cotangents: AttentionResults[ArrayType],
    strategy: Literal["scatter", "tree"] | None = None,
    **others: Any,
) -> XlaAttentionGradientTiling:
    strategy = strategy or ("tree" if device.platform == "cuda" else "scatter")
    return XlaAttentionGradientTiling(**vars(_tiling(device, inputs, **others)), strategy=strategy)


class _Pools(NamedTuple):
    """Keys and values, with a pool for each sequence of a piece or one for all.

    Floats are [pools, slots, G * width], or [slots, G * width] if shared. With an axis of extent 1,
    XLA on a CPU would copy them, and their gradients in every step, to change that axis's layout.
    """

    keys: jax.Array | LatentKeys[jax.Array]
    values: jax.Array | None
    groups: Extent


def _merge_pools(inputs: AttentionInputs[jax.Array], stride: int) -> tuple[_Pools, jax.Array]:
    """Joins the pools of each `stride` sequences, so that no piece has to copy its own.

    Returns:
        The new pools, and the slots in them.
    """
    keys, slots = inputs.keys, inputs.slots
    if isinstance(keys, LatentKeys):
        return _Pools(keys, None, 1), slots
    count, pool_size = keys.shape[:2]
    if count != 1 and stride != 1:
        starts = (iota(count) % stride * int32(pool_size))[:, None, None]
        slots = jnp.where(slots < 0, -1, slots + starts)
        count, pool_size = count // stride, stride * pool_size
    rows = (pool_size,) if count == 1 else (count, pool_size)
    keys, values = jax.tree.map(lambda x: x.reshape(*rows, -1), (keys, inputs.values))
    return _Pools(keys, values, inputs.groups), slots


def _gather(pools: jax.Array | LatentKeys[jax.Array], slots: jax.Array) -> jax.Array:
    """[B, Sq, K, G * width]. The row of a skipped entry may hold anything."""
    if not isinstance(pools, LatentKeys):
        return (take_rows if pools.ndim == 2 else jax.vmap(take_rows))(pools, slots)
    rows = slots[..., None] * pools.groups + iota(pools.groups)[None, None, None]
    latent = FORMATS["e4m3"].decode(take(pools.codes, rows).astype(jnp.int32))
    latent = (latent * take(pools.scales, rows)).reshape(*slots.shape, -1)
    rope = floats.from_bits(take(pools.rope, slots), jnp.bfloat16).astype(jnp.float32)
    return jnp.concatenate([latent, rope], -1)


class _Scored(NamedTuple):
    """A piece with its heads in groups, and with zeros in place of all that is skipped."""

    q: jax.Array  # [B, Sq, G, H / G, Dk]
    keys: jax.Array  # [B, Sq, K, G, Dk]
    values: jax.Array  # [B, Sq, K, G, Dv]
    kept: jax.Array  # [B, Sq, 1, 1, K]
    scores: jax.Array  # [B, Sq, G, H / G, K], with -inf for a skipped entry


def _product(tiling: XlaAttentionTiling, formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = a.astype(tiling.products), b.astype(tiling.products)
    sums = floats.accumulator_dtype(tiling.products)
    return jnp.einsum(formula, a, b, precision="highest", preferred_element_type=sums)


def _in_groups(x: jax.Array, groups: Extent) -> jax.Array:
    """[B, Sq, H, ...] as [B, Sq, G, H / G, ...]."""
    return x.reshape(*x.shape[:2], groups, x.shape[2] // groups, *x.shape[3:])


def _score(
    tiling: XlaAttentionTiling,
    pools: _Pools,
    q: jax.Array,
    slots: jax.Array,
    scale: float,
    value_dim: Extent,
) -> _Scored:
    def gather(source: jax.Array | LatentKeys[jax.Array]) -> jax.Array:
        rows = jnp.where((slots >= 0)[..., None], _gather(source, slots).astype(tiling.products), 0)
        return rows.reshape(*slots.shape, pools.groups, -1)

    keys, kept = gather(pools.keys), (slots >= 0)[:, :, None, None]
    values = keys[..., :value_dim] if pools.values is None else gather(pools.values)
    q = jnp.where(kept.any(-1, keepdims=True), _in_groups(q, pools.groups), 0)
    scores = scale * _product(tiling, "bqghd,bqkgd->bqghk", q, keys)
    return _Scored(q, keys, values, kept, jnp.where(kept, scores, -jnp.inf))


def _attend(
    tiling: XlaAttentionTiling,
    inputs: AttentionInputs[jax.Array],
    *,
    scale: float,
    value_dim: Extent,
) -> AttentionResults[jax.Array]:
    pools, all_slots = _merge_pools(inputs, tiling.pieces.stride)
    sinks = _in_groups(inputs.sinks[None, None, :, None], inputs.groups)

    def attend_piece(carry: None, piece: Piece) -> tuple[None, AttentionResults[jax.Array]]:
        q, slots = piece.by_query
        scored = _score(tiling, pools, q, slots, scale, value_dim)
        largest = scored.scores.max(-1, keepdims=True)
        shift = jnp.where(largest == -jnp.inf, 0, largest)
        weights = jnp.exp(scored.scores - shift)
        total = weights.sum(-1, keepdims=True)
        sums = _product(tiling, "bqghk,bqkgd->bqghd", weights, scored.values)
        out = sums / jnp.where(total == 0, 1, total + jnp.exp(sinks - shift))
        return None, AttentionResults(
            out.reshape(*q.shape[:3], value_dim).astype(q.dtype),
            (shift + jnp.log(total)).reshape(q.shape[:3]),
        )

    shape = inputs.q.shape[:3]
    results = AttentionResults(
        jnp.zeros((*shape, value_dim), inputs.q.dtype), jnp.zeros(shape, sinks.dtype)
    )
    scan = functools.partial(scan_pieces, bfloat16_as_bits=tiling.bfloat16_as_bits)
    return scan(tiling.pieces, attend_piece, None, results, (inputs.q, all_slots))[1]


def _add_to_pool(strategy: str, total: jax.Array, slots: jax.Array, terms: jax.Array) -> jax.Array:
    """Adds terms [..., G * width] to the rows `slots` of a pool, but not where a slot is -1."""
    if strategy == "tree":
        order, starts, stops = sort_into_runs(slots.ravel())
        slots = take(slots.ravel(), order)
        stops = jnp.where(slots >= 0, stops, 0)  # Skipped entries must not count as a long run.
        terms = take(terms.reshape(slots.shape[0], -1), order)
        terms = merge_runs(jnp.add, terms, starts, stops, stops)
        slots = jnp.where(starts == iota(slots.shape[0]), slots, -1)
    return total.at[slots].add(terms, mode="drop", wrap_negative_indices=False)


def _gradients(
    tiling: XlaAttentionGradientTiling,
    inputs: AttentionInputs[jax.Array],
    results: AttentionResults[jax.Array],
    cotangents: AttentionResults[jax.Array],
    *,
    scale: float,
    value_dim: Extent,
    for_keys: bool,
) -> AttentionGradients[jax.Array]:
    (pools, all_slots), sums = _merge_pools(inputs, tiling.pieces.stride), inputs.sinks.dtype
    product = functools.partial(_product, tiling)
    in_groups = functools.partial(_in_groups, groups=inputs.groups)

    def add(totals: jax.Array, slots: jax.Array, terms: jax.Array) -> jax.Array:
        add_to_pool = functools.partial(_add_to_pool, tiling.strategy)
        terms = terms.reshape(*slots.shape, totals.shape[-1])
        return (add_to_pool if totals.ndim == 2 else jax.vmap(add_to_pool))(totals, slots, terms)

    def pull_back(totals: _Totals, piece: Piece) -> tuple[_Totals, tuple[jax.Array, jax.Array]]:
        q, slots, results, cotangents = piece.by_query
        scored = _score(tiling, pools, q, slots, scale, value_dim)
        terms = SoftmaxTerms.of_piece(inputs.sinks, results, cotangents)
        lse, share, offset = (in_groups(x[..., None]) for x in terms[:3])
        d_out = jnp.where(share == 0, 0, share * in_groups(cotangents.out).astype(sums))
        weights = jnp.exp(scored.scores - lse)
        d_weights = product("bqghd,bqkgd->bqghk", d_out, scored.values)
        d_scores = jnp.where(scored.kept, scale * weights * (d_weights - offset), 0)
        d_q = product("bqghk,bqkgd->bqghd", d_scores, scored.keys)

        key_totals, value_totals = totals
        if key_totals is not None:
            slots = jnp.where(piece.is_new[None, :, None], slots, -1)
            d_keys = product("bqghk,bqghd->bqkgd", d_scores, scored.q)
            d_values = product("bqghk,bqghd->bqkgd", weights, d_out)
            if value_totals is None:
                d_keys += jnp.pad(d_values, [(0, 0)] * 4 + [(0, q.shape[3] - value_dim)])
            else:
                value_totals = add(value_totals, slots, d_values)
            key_totals = add(key_totals, slots, d_keys)
        return (key_totals, value_totals), (d_q.reshape(q.shape).astype(q.dtype), terms.d_sinks)

    totals, (d_q, d_sinks) = scan_pieces(
        tiling.pieces,
        pull_back,
        jax.tree.map(lambda x: jnp.zeros(x.shape, sums), pools[:2] if for_keys else (None, None)),
        (jnp.zeros_like(inputs.q), jnp.zeros_like(results.lse)),
        (inputs.q, all_slots, results, cotangents),
        bfloat16_as_bits=tiling.bfloat16_as_bits,
    )
    if for_keys:
        totals = jax.tree.map(
            lambda total, x: total.astype(x.dtype).reshape(x.shape),
            totals,
            (inputs.keys, inputs.values),
        )
    d_keys, d_values = totals
    return AttentionGradients(d_q, d_keys, d_values, d_sinks.sum((0, 1)))


FORWARD = Backend(_tiling, _attend)
GRADIENT = Backend(_gradient_tiling, _gradients)
