"""Sparse attention's backward pass on a CPU, in two stages for each wave of queries.

The first walks each list as the forward pass does. It gives the queries' gradients, and keeps each
key's weights for each head. In the second a block owns a few columns of the gradients of all keys,
and adds to them in the order of the queries. So no sum depends on the threads, and none is locked.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.attention.cpu_keys import (
    AttentionOperands,
    Block,
    Chunk,
    with_padded_heads,
)
from jax_ascend_ops.pallas.attention.tiling import AttentionExtents
from jax_ascend_ops.pallas.attention_gradient.tiling import STRIP, CpuAttentionGradientTiling
from jax_ascend_ops.pallas.backends.cpu import loops, primitives, product
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div, round_up

_OF_KEY, _OF_VALUE = 0, 1  # The halves of a row of `_Wave.weights`, and their `sources`.
_ROWS_AHEAD = 24  # How far ahead of the key in use the gradients' rows are prefetched.


class Cotangents(NamedTuple):
    """What the forward pass's results contribute. With P = exp(score - lse):

        d_score = P · (share · d_out · value - offset)        d_value = P · share · d_out

    Attributes:
        d_out: Floats [queries, G, heads, Dv].
        lse, share, offset: float32 [queries, G, heads].
    """

    d_out: Any
    lse: Any
    share: Any
    offset: Any


class _Wave(NamedTuple):
    """What the first stage leaves for the second, for each query of a wave.

    Attributes:
        weights: float32 [queries, G, K and a tile more, 2 * padded heads]. A key's gradient is the
            first half of its row times the queries, and its value's the second half times `d_out`.
        kept: int32 [queries, G, K], the rows of the kept keys.
        counts: int32 [queries, G], how many those are.
    """

    weights: Any
    kept: Any
    counts: Any


class _Refs(NamedTuple):
    """The kernel's Refs. `sources` are q and `d_out`, padded to whole strips."""

    first_query: Any
    operands: AttentionOperands
    cotangents: Cotangents
    sources: Sequence[Any]
    d_q: Any
    totals: Sequence[Any]
    wave: _Wave


def gradients(
    decode: Callable[[jax.Array], jax.Array],
    extents: AttentionExtents,
    tiling: CpuAttentionGradientTiling,
    operands: AttentionOperands,
    cotangents: Cotangents,
    scale: float,
    *,
    for_keys: bool,
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the gradient of q and, `for_keys`, the float32 ones of the keys and any values."""
    head_tiles = tiling.head_tiles(extents)
    padded_heads = head_tiles * tiling.heads
    stored = jax.tree.leaves((operands.keys, operands.values)) if for_keys else []
    # Which halves of the weights make each gradient. In the MLA form a key's includes its value's.
    halves = [(_OF_KEY, _OF_VALUE)] if operands.values is None else [(_OF_KEY,), (_OF_VALUE,)]

    def walk_list(number: jax.Array, *flat_refs: Any) -> None:
        refs, in_wave = _Refs(*flat_refs), Block.number(number, extents, tiling, decode)
        block = dataclasses.replace(in_wave, query=refs.first_query[...] + in_wave.query)
        own = _Wave._make(ref.at[in_wave.query, block.group] for ref in refs.wave)
        is_query = in_wave.query < extents.queries - refs.first_query[...]
        pl.when(is_query)(lambda: _walk_list(block, refs, own, scale, for_keys))

    def add_to(which: int) -> Stage:
        strips = ceil_div(stored[which].shape[2], STRIP)

        def body(number: jax.Array, *flat_refs: Any) -> None:
            refs, (group, strip) = _Refs(*flat_refs), split(number, strips)
            columns = refs.totals[which].at[:, group, pl.ds(strip * STRIP, STRIP)]
            _add_to_columns(extents, tiling, refs, columns, group, strip, halves[which])

        return Stage(body, range(extents.groups * strips))

    def whole_strips(x: View) -> View | jax.Array:
        padding = [(0, 0)] * 3 + [(0, -x.shape[3] % STRIP)]
        return jnp.pad(x.array.reshape(x.shape), padding) if x.shape[3] % STRIP else x

    stages = [Stage(walk_list, range(tiling.queries * extents.groups * head_tiles))]
    stages += map(add_to, range(len(stored)))
    sources = [whole_strips(x) for x in (operands.q, cotangents.d_out)] if for_keys else []
    by_head = (
        with_padded_heads(x, tiling) for x in (cotangents.lse, cotangents.share, cotangents.offset)
    )
    cotangents = Cotangents(cotangents.d_out, *by_head)
    lists, entries = (tiling.queries, extents.groups), extents.entries if for_keys else 0
    wave = _Wave(
        jax.ShapeDtypeStruct(
            (*lists, entries + tiling.key_tile.rows, 2 * padded_heads), np.float32
        ),
        jax.ShapeDtypeStruct((*lists, entries + 1), np.int32),
        jax.ShapeDtypeStruct(lists, np.int32),
    )

    def run_wave(number: jax.Array, state: list[Any]) -> list[Any]:
        return launch(
            stages,
            name="attention_gradient",
            threads=tiling.threads,
            inputs=[number * np.int32(tiling.queries), operands, cotangents, sources],
            in_place=state,
            scratch=[wave],
            contracts=True,
        )

    d_q = jnp.zeros(operands.q.shape, operands.q.dtype)
    totals = [jnp.zeros((*x.shape[:2], round_up(x.shape[2], STRIP)), jnp.float32) for x in stored]
    waves = ceil_div(extents.queries, tiling.queries)
    d_q, totals = lax.fori_loop(jnp.int32(0), jnp.int32(waves), run_wave, [d_q, totals])
    return d_q, [total[..., : x.shape[2]] for total, x in zip(totals, stored, strict=True)]


def _walk_list(block: Block, refs: _Refs, own: _Wave, scale: float, for_keys: bool) -> None:
    """The first stage. `own` is the part of the wave for this block's query and group."""
    extents, tile_heads = block.extents, block.tiling.heads
    sums = block.head_sums(extents.key_width)

    def include(chunk: Chunk) -> None:
        d_scores, d_weights = chunk.products  # Each score is replaced by its gradient.

        @block.for_panels
        def _(panel: jax.Array, heads: Any) -> None:
            at = block.query, block.group, block.head_tile, heads
            given = refs.cotangents
            lse, share, offset = given.lse[at], given.share[at], given.offset[at]

            @loops.each(0, chunk.size)
            def _(j: jax.Array) -> None:
                weights = jnp.exp(d_scores[j, heads] - lse)
                d_score = np.float32(scale) * weights * (share * d_weights[j, heads] - offset)
                d_scores[j, heads] = d_score
                for half, value in enumerate((d_score, share * weights) if for_keys else ()):
                    start = half * own.weights.shape[1] // 2 + block.head_tile * tile_heads
                    own.weights[chunk.first + j, pl.ds(start + heads.start, heads.size)] = value

        block.add_weighted_rows(sums, d_scores, chunk.keys, chunk.size, extents.key_width)

    kept = jax.empty_ref(jax.ShapeDtypeStruct((extents.entries,), jnp.int32))
    panels = [block.transposed(ref) for ref in (refs.operands.q, refs.cotangents.d_out)]
    count = block.for_chunks(refs.operands, kept, panels, scale, include)

    @block.for_real_heads
    def _(number: jax.Array, head: jax.Array) -> None:
        def store(strip: Any) -> None:
            d_q = sums[number, strip].astype(refs.d_q.dtype)
            refs.d_q[block.query, block.group, head, strip] = d_q

        loops.for_strips(extents.key_width, store)

    if for_keys:

        @pl.when(block.head_tile == 0)
        def _() -> None:
            own.counts[...] = count

            @loops.each(0, count)
            def _(index: jax.Array) -> None:
                own.kept[index] = kept[index]


def _add_to_columns(
    extents: AttentionExtents,
    tiling: CpuAttentionGradientTiling,
    refs: _Refs,
    columns: Any,
    group: jax.Array,
    strip: jax.Array,
    halves: Sequence[int],
) -> None:
    """The second stage, for `columns` [rows, STRIP], the part number `strip` of a gradient."""
    tile, half_width = tiling.key_tile, refs.wave.weights.shape[3] // 2
    inner = pl.ds(halves[0] * half_width, len(halves) * half_width)
    right = jax.empty_ref(jax.ShapeDtypeStruct((inner.size, STRIP), jnp.float32))
    first_query = refs.first_query[...]
    # In the MLA form, the last columns of a key are no part of its value.
    last_strips = refs.sources[halves[-1]].shape[3] // STRIP
    depth = lax.select(strip < last_strips, np.int32(inner.size), np.int32(half_width))

    @loops.each(0, inner.size)
    def _(row: jax.Array) -> None:
        right[row] = jnp.zeros(STRIP, jnp.float32)

    @loops.each(0, lax.min(np.int32(tiling.queries), extents.queries - first_query))
    def _(query: jax.Array) -> None:
        own = _Wave._make(ref.at[query, group] for ref in refs.wave)
        count = own.counts[...]

        @loops.each(0, extents.heads)
        def _(head: jax.Array) -> None:
            for number, source in enumerate(refs.sources[half] for half in halves):
                start = loops.clamp(strip, source.shape[3] // STRIP) * STRIP
                elements = source[first_query + query, group, head, pl.ds(start, STRIP)]
                right[number * half_width + head] = elements.astype(jnp.float32)

        @loops.each(0, loops.count_of(count, tile.rows))
        def _(step: jax.Array) -> None:
            first = step * tile.rows
            terms = jax.empty_ref(jax.ShapeDtypeStruct((tile.rows, STRIP), jnp.float32))

            @loops.each(0, STRIP // tile.columns)
            def _(number: jax.Array) -> None:
                part = pl.ds(number * tile.columns, tile.columns)
                left = own.weights.at[pl.ds(first, tile.rows), inner]
                for k, row in enumerate(product.multiply(left, right.at[:, part], depth)):
                    terms[k, part] = row

            @loops.each(*loops.span(step, tile.rows, count))
            def _(index: jax.Array) -> None:
                primitives.prefetch(columns.at[own.kept[lax.min(index + _ROWS_AHEAD, count - 1)]])
                columns[own.kept[index]] += terms[index - first]
