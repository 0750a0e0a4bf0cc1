"""A query's keys inside a CPU kernel: finding them, fetching them, and multiplying by them.

A chunk is the next few kept keys of a list, widened to float32, a row for each. Heads lie along the
vector lanes, so keys are never transposed and the softmax needs no reduction across lanes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.attention.tiling import AttentionExtents, CpuAttentionTiling
from jax_ascend_ops.pallas.backends.cpu import loops, primitives, product, scratch
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl

_MOST_PREFETCHED_BYTES = 4096


class QuantisedRows(NamedTuple):
    """Keys of one group of heads. Each is its codes times their scales, and then its `tail`.

    Attributes:
        codes: uint8 [rows, n], where n is a multiple of 32 times the number of scales.
        scales: float32 [rows, scales], each for an equal run of codes.
        tail: Floats [rows, m].
    """

    codes: Any
    scales: Any
    tail: Any


class AttentionOperands(NamedTuple):
    """The arrays that both passes read. Inside a kernel they are Refs.

    Attributes:
        q: Floats [queries, G, heads, Dk].
        keys: Floats [rows, G, Dk], or `QuantisedRows`.
        values: Floats [rows, G, Dv], or None if a value is the start of its key.
        rows: int32 [queries, K], the row of each kept key, and -1 for a skipped entry.
    """

    q: Any
    keys: Any
    values: Any
    rows: Any


def with_padded_heads(x: jax.Array, tiling: CpuAttentionTiling) -> jax.Array:
    """[..., heads] as [..., head tiles, tiling.heads], with zeros for the heads that fill up."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % tiling.heads)])
    return x.reshape(*x.shape[:-1], -1, tiling.heads)


@dataclasses.dataclass(frozen=True)
class Block:
    """The work of one block: a tile of the heads of one query and group.

    Attributes:
        decode: Converts the int16 codes of `QuantisedRows` to float32.
    """

    extents: AttentionExtents
    tiling: CpuAttentionTiling
    decode: Callable[[jax.Array], jax.Array]
    query: jax.Array
    group: jax.Array
    head_tile: jax.Array

    @classmethod
    def number(
        cls,
        block: jax.Array,
        extents: AttentionExtents,
        tiling: CpuAttentionTiling,
        decode: Callable[[jax.Array], jax.Array],
    ) -> "Block":
        """Neighbouring blocks share a list, and so find its keys in the last-level cache."""
        rest, head_tile = split(block, tiling.head_tiles(extents))
        return cls(extents, tiling, decode, *split(rest, extents.groups), head_tile)

    def for_real_heads(self, visit: Callable[[jax.Array, jax.Array], None]) -> None:
        """Calls `visit(its number in the block, its number in the group)` for each head."""
        first, stop = loops.span(self.head_tile, self.tiling.heads, self.extents.heads)
        loops.each(first, stop)(lambda head: visit(head - first, head))

    def for_panels(self, visit: Callable[[jax.Array, Any], None]) -> None:
        """Calls `visit(panel, a pl.ds of its heads)`. A panel is one register tile wide."""
        lanes = self.tiling.score_tile.columns
        panels = self.tiling.heads // lanes
        loops.each(0, panels)(lambda panel: visit(panel, pl.ds(panel * lanes, lanes)))

    def transposed(self, source: jax.Ref) -> jax.Ref:
        """This block's part of [queries, G, heads, width], as float32 [panels, width, lanes]."""
        width, lanes = source.shape[3], self.tiling.score_tile.columns
        shape = self.tiling.heads // lanes, width, lanes
        panels = scratch.empty(shape, jnp.float32)
        if self.extents.heads % self.tiling.heads:

            @loops.each(0, shape[0] * width)
            def _(row: jax.Array) -> None:
                panels[split(row, width)] = jnp.zeros(lanes, jnp.float32)

        def copy_head(number: jax.Array, head: jax.Array) -> None:
            panel, lane = split(number, lanes)

            def copy(strip: Any) -> None:
                elements = source[self.query, self.group, head, strip]
                panels[panel, strip, lane] = elements.astype(jnp.float32)

            loops.for_strips(width, copy)

        self.for_real_heads(copy_head)
        return panels

    def head_sums(self, width: int) -> jax.Ref:
        """Zeros, as float32 `padded_rows` [heads, width], for `add_weighted_rows`."""
        sums = scratch.padded_rows(self.tiling.heads, width, jnp.float32)

        def clear(head: jax.Array, strip: Any) -> None:
            sums[head, strip] = jnp.zeros(strip.size, jnp.float32)

        loops.each(0, self.tiling.heads)(
            lambda head: loops.for_strips(sums.shape[1], lambda strip: clear(head, strip))
        )
        return sums

    def add_weighted_rows(
        self,
        sums: jax.Ref,
        weights: jax.Ref,
        chunk: jax.Ref,
        count: jax.Array,
        width: int,
        decay: jax.Ref | None = None,
    ) -> None:
        """`sums[h] = decay[h] * sums[h] + Σ weights[j, h] * chunk[j]`, for j below `count`."""
        tile, heads = self.tiling.value_tile, min(self.tiling.heads, self.extents.heads)

        @loops.each(0, loops.count_of(width, tile.columns))
        def _(number: jax.Array) -> None:
            strip = pl.ds(number * tile.columns, tile.columns)

            def add(first: jax.Array, size: int, _: None) -> None:
                left, right = weights.at[:, pl.ds(first, size)], chunk.at[:, strip]
                for k, row in enumerate(product.multiply(left, right, count, transpose_a=True)):
                    old = sums[first + k, strip]
                    sums[first + k, strip] = row + (
                        old if decay is None else old * decay[first + k]
                    )

            product.fold_row_tiles(tile, heads, add, None)

    def for_chunks(
        self,
        refs: AttentionOperands,
        kept: Any,
        panels: Sequence[jax.Ref],
        scale: float,
        visit: Callable[["Chunk"], None],
    ) -> jax.Array:
        """Calls `visit` for each chunk of the list, and returns the number of kept keys.

        Args:
            kept: int32 [K], which receives the rows of the kept keys.
            panels: From `transposed`: the queries, to be multiplied by the keys, and optionally
                what is to be multiplied by the values.
            scale: The factor of the first product. A score is rounded here, alike in both passes.
                Fused into a later subtraction, its rounding error would reach the exponent.
        """
        extents, size, tile = self.extents, self.tiling.keys, self.tiling.score_tile
        widths = extents.key_width, extents.value_width
        keys = scratch.padded_rows(size, widths[0], jnp.float32)
        values = keys if refs.values is None else scratch.padded_rows(size, widths[1], jnp.float32)
        sources = [(refs.keys, keys)] + ([] if refs.values is None else [(refs.values, values)])
        products = [scratch.padded_rows(size, self.tiling.heads, jnp.float32) for _ in panels]
        count = self._list_kept(refs, kept)

        def row_at(index: jax.Array) -> jax.Array:
            """Past the end of the list, its last key stands in."""
            return kept[lax.min(index, count - 1)]

        def multiply_tile(rows: Any, panel: jax.Array, heads: Any) -> None:
            for chunk, width, factor, right, result in zip(
                (keys, values), widths, (scale, 1), panels, products, strict=False
            ):
                for k, row in enumerate(product.multiply(chunk.at[rows, :width], right.at[panel])):
                    scaled = lax.optimization_barrier(row * np.float32(factor))
                    result[rows.start + k, heads] = scaled

        @loops.each(0, loops.count_of(count, size))
        def _(number: jax.Array) -> None:
            first, stop = loops.span(number, size, count)

            @loops.each(0, loops.count_of(stop - first, tile.rows))
            def _(step: jax.Array) -> None:
                rows = pl.ds(step * tile.rows, tile.rows)

                @loops.each(rows.start, rows.start + tile.rows)
                def _(j: jax.Array) -> None:
                    for source, chunk in sources:
                        self._prefetch(source, row_at(first + j + 2 * tile.rows))
                        self._widen(source, row_at(first + j), chunk.at[j])

                self.for_panels(lambda panel, heads: multiply_tile(rows, panel, heads))

            visit(Chunk(first, stop - first, keys, values, products))

        return count

    def _list_kept(self, refs: AttentionOperands, kept: Any) -> jax.Array:
        stored_rows = jax.tree.leaves(refs.keys)[0].shape[0]

        def append(entry: jax.Array, count: jax.Array) -> jax.Array:
            row = refs.rows[self.query, entry]
            kept[count] = loops.clamp(row, stored_rows)
            return count + (row >= 0).astype(jnp.int32)

        return loops.fold(0, self.extents.entries, append, jnp.int32(0))

    def _prefetch(self, source: Any, row: jax.Array) -> None:
        for ref in jax.tree.leaves(source):
            start = slice(min(ref.shape[-1], _MOST_PREFETCHED_BYTES // ref.dtype.itemsize))
            primitives.prefetch(
                ref.at[row, start] if ref.ndim == 2 else ref.at[row, self.group, start]
            )

    def _widen(self, source: Any, row: jax.Array, target: Any) -> None:
        def copy(floats: Any, offset: int) -> None:
            def copy_strip(strip: Any) -> None:
                target[pl.ds(offset + strip.start, strip.size)] = floats[strip].astype(jnp.float32)

            loops.for_strips(floats.shape[0], copy_strip)

        if not isinstance(source, QuantisedRows):
            return copy(source.at[row, self.group], 0)
        width, scales = source.codes.shape[1], source.scales.shape[1]

        def decode_strip(strip: Any) -> None:
            scale = source.scales[row, lax.div(strip.start, np.int32(width // scales))]
            target[strip] = self.decode(source.codes[row, strip].astype(jnp.int16)) * scale

        loops.for_strips(width, decode_strip)
        return copy(source.tail.at[row], width)


class Chunk(NamedTuple):
    """The kept keys of a list from number `first` on.

    Attributes:
        keys, values: float32 rows, of which the first `size` are meant.
        products: For each of the panels, float32 [keys, heads].
    """

    first: jax.Array
    size: jax.Array
    keys: jax.Ref
    values: jax.Ref
    products: Sequence[jax.Ref]
