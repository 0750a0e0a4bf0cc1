"""The lightning indexer's scores on a CPU.

A panel is a few consecutive keys of a sequence, decoded straight from their pages and transposed,
so that each key has a vector lane. It stays in the first-level cache while the heads of several
queries are multiplied by it, and the sum over heads then needs no reduction across lanes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, product, transposes
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.scores.operands import PagedScoreOperands
from jax_ascend_ops.pallas.scores.tiling import CpuScoreTiling
from jax_ascend_ops.pallas.tiling import ceil_div

_PANELS_AHEAD = 2  # How far ahead of the panel in use keys are prefetched.


class Decoding(NamedTuple):
    """A cache's format. An element of a key is `codes(its code) * scales(its group's scale)`.

    Attributes:
        bits: The width of a code, 8 or 4. The first code of a byte is in its low bits.
        codes: Converts int16 codes to float32.
        scales: Converts stored scales to float32.
    """

    bits: int
    codes: Callable[[jax.Array], jax.Array]
    scales: Callable[[jax.Array], jax.Array]


def score_keys(
    decoding: Decoding, tiling: CpuScoreTiling, operands: PagedScoreOperands, block_size: int
) -> jax.Array:
    """float32 [B, Sq, keys]: -inf past a query's limit, and NaN in a block outside the cache."""
    batch, queries, heads, width = operands.q.shape
    (slots, groups), keys = operands.scales.shape, operands.block_table.shape[1] * block_size
    lanes, per_word = tiling.tile.columns, 32 // decoding.bits
    words, num_blocks = width // per_word, slots // block_size
    spans, query_tiles = ceil_div(keys, tiling.keys), ceil_div(queries, tiling.queries)

    def locate(refs: PagedScoreOperands, sequence: jax.Array, position: jax.Array) -> Any:
        """A slot that is safe to read, and whether it really holds the key at `position`."""
        entry, row = split(loops.clamp(position, keys), block_size)
        block = refs.block_table[sequence, entry]
        safe_block = loops.clamp(block, num_blocks)
        return safe_block * block_size + row, safe_block == block

    def load_panel(
        refs: PagedScoreOperands, sequence: jax.Array, first: jax.Array, panel_ref: jax.Ref
    ) -> jax.Array:
        """Decodes the keys from `first` on. Returns for each whether its block exists."""
        words_ref = jax.empty_ref(jax.ShapeDtypeStruct((words, lanes), jnp.int32))
        scales_ref = jax.empty_ref(jax.ShapeDtypeStruct((groups, lanes), refs.scales.dtype))
        by_key = jax.ShapeDtypeStruct((lanes,), jnp.int32)
        slots_ref, exists_ref = jax.empty_ref(by_key), jax.empty_ref(by_key)

        @loops.each(0, lanes)
        def _(lane: jax.Array) -> None:
            later = locate(refs, sequence, first + lane + _PANELS_AHEAD * lanes)[0]
            primitives.prefetch(refs.codes.at[later, : min(words, 64)])
            primitives.prefetch(refs.scales.at[later, :1])
            slot, exists = locate(refs, sequence, first + lane)
            slots_ref[lane], exists_ref[lane] = slot, exists.astype(jnp.int32)

            @loops.each(0, groups)
            def _(group: jax.Array) -> None:
                scales_ref[group, lane] = refs.scales[slot, group]

        # Transposing whole words takes a fraction of the moves that single codes would.
        transposes.store_columns(words_ref, lambda lane, strip: refs.codes[slots_ref[lane], strip])

        @loops.each(0, groups)
        def _(group: jax.Array) -> None:
            factors = decoding.scales(scales_ref[group])

            @loops.each(0, words // groups)
            def _(number: jax.Array) -> None:
                word = group * (words // groups) + number
                halves = [(words_ref[word] >> shift).astype(jnp.int16) for shift in (0, 16)]
                for k in range(per_word):
                    half, shift = divmod(k * decoding.bits, 16)
                    codes = (halves[half] >> shift) & (2**decoding.bits - 1)
                    panel_ref[word * per_word + k] = decoding.codes(codes) * factors

        return exists_ref[...] != 0

    def score_panel(
        refs: PagedScoreOperands, sequence: jax.Array, query: jax.Array, panel_ref: jax.Ref
    ) -> jax.Array:
        def add_heads(first: jax.Array, count: int, total: jax.Array) -> jax.Array:
            q = refs.q.at[sequence, query, pl.ds(first, count)]
            for k, logits in enumerate(product.multiply(q, panel_ref.at[:])):
                total += refs.weights[sequence, query, first + k] * jnp.where(logits < 0, 0, logits)
            return total

        return product.fold_row_tiles(tiling.tile, heads, add_heads, jnp.zeros(lanes, jnp.float32))

    def body(block: jax.Array, refs: PagedScoreOperands, scores_ref: jax.Ref) -> None:
        panel_ref = jax.empty_ref(jax.ShapeDtypeStruct((width, lanes), jnp.float32))
        rest, span = split(block, spans)
        sequence, query_tile = split(rest, query_tiles)
        own_queries = loops.span(query_tile, tiling.queries, queries)
        longest = loops.fold(
            *own_queries, lambda i, most: lax.max(most, refs.limits[sequence, i]), jnp.int32(0)
        )

        @loops.each(*loops.span(span, tiling.keys // lanes, ceil_div(keys, lanes)))
        def _(panel: jax.Array) -> None:
            first = loops.tile_start(panel, lanes, keys)
            exists = lax.cond(
                first < longest,
                lambda: load_panel(refs, sequence, first, panel_ref),
                lambda: jnp.zeros(lanes, bool),
            )

            @loops.each(*own_queries)
            def _(query: jax.Array) -> None:
                limit = refs.limits[sequence, query]
                totals = lax.cond(
                    first < limit,
                    lambda: jnp.where(
                        exists, score_panel(refs, sequence, query, panel_ref), np.nan
                    ),
                    lambda: jnp.zeros(lanes, jnp.float32),
                )
                is_visible = first + lax.iota(jnp.int32, lanes) < limit
                scores = jnp.where(is_visible, totals, -np.inf)
                scores_ref[sequence, query, pl.ds(first, lanes)] = scores

    (scores,) = launch(
        [Stage(body, range(batch * query_tiles * spans))],
        name="scores",
        threads=tiling.threads,
        inputs=[operands._replace(codes=View(operands.codes, (slots, words), jnp.int32))],
        outputs=[jax.ShapeDtypeStruct((batch, queries, keys), jnp.float32)],
    )
    return scores
