"""The lightning indexer's scores on a Hopper GPU.

A block scores one query against a span of keys. It requests all the span's visible pages by TMA at
once. As each tile of 64 keys arrives, it is decoded to bfloat16 and multiplied by wgmma.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import spread, swizzled
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.scores.operands import ScoreOperands
from jax_ascend_ops.pallas.scores.tiling import GPU_TILE_KEYS, ScoreTiling


def score_keys(
    decode: Callable[[jax.Array], jax.Array],
    tiling: ScoreTiling,
    operands: ScoreOperands[jax.Array],
    *,
    interpret: bool,
) -> jax.Array:
    """Returns float32 [B, Sq, keys]. `decode` converts a tile of codes to bfloat16, unscaled."""
    batch, groups, pieces, queries, heads, group_width = operands.q.shape
    width, keys = groups * group_width, operands.factors.shape[-1]
    tiles, pages_per_tile = tiling.keys // GPU_TILE_KEYS, GPU_TILE_KEYS // tiling.page
    spans, layout = keys // tiling.keys, plgpu.Layout.WGMMA

    def body(
        block: jax.Array,
        refs: ScoreOperands[jax.Ref],
        scores_ref: jax.Ref,
        q_buffer: jax.Ref,
        key_buffer: jax.Ref,
        q_arrived: jax.Ref,
        keys_arrived: jax.Ref,
        staging: jax.Ref | None,
    ) -> None:
        # Neighbouring blocks have the same span and different queries, so they share it in L2.
        rest, query = split(block, queries)
        sequence, span = split(rest, spans)
        start, limit = span * tiling.keys, refs.limits[sequence, query]
        visible_keys = jnp.minimum(jnp.maximum(limit - start, 0), tiling.keys)
        visible_tiles = lax.div(visible_keys + (GPU_TILE_KEYS - 1), np.int32(GPU_TILE_KEYS))

        def keys_of(tile: jax.Array) -> Any:
            return pl.ds(start + tile * GPU_TILE_KEYS, GPU_TILE_KEYS)

        def start_copies(tile: jax.Array) -> None:
            first = (span * tiles + tile) * pages_per_tile
            for k in range(pages_per_tile):
                page = pl.multiple_of(refs.pages[sequence, first + k] * tiling.page, tiling.page)
                plgpu.copy_gmem_to_smem(
                    refs.codes.at[pl.ds(page, tiling.page)],
                    key_buffer.at[tile, pl.ds(k * tiling.page, tiling.page)],
                    keys_arrived.at[tile],
                )

        def products(tile: jax.Array, group: int, sum_ref: jax.Ref) -> jax.Array:
            columns = pl.ds(group * group_width, group_width)
            values = decode(plgpu.load(key_buffer.at[tile, :, columns], layout=layout))
            if staging is not None:
                staging[...] = values
                plgpu.commit_smem()
            left = values if staging is None else staging
            for piece in reversed(range(pieces)):  # Adding the smallest first loses least.
                rows = pl.ds((group * pieces + piece) * heads, heads)
                plgpu.wgmma(sum_ref, left, q_buffer.at[rows].T)
            return sum_ref[...]

        def score_tile(weights: jax.Array, tile: jax.Array) -> None:
            plgpu.barrier_wait(keys_arrived.at[tile])
            logits = []
            for group in range(groups):
                source = refs.factors.at[sequence, group, keys_of(tile)]
                factors = plgpu.load(source, layout=layout.reduce(1), optimized=False)
                sums = pl.run_scoped(
                    functools.partial(products, tile, group),
                    plgpu.ACC((GPU_TILE_KEYS, heads), jnp.float32),
                )
                logits.append(sums * spread(factors, (0,), sums.shape, layout))
            total = functools.reduce(jnp.add, logits)
            terms = jnp.where(total < 0, 0, total) * weights
            positions = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, terms.shape, 0), layout)
            terms = jnp.where(positions < visible_keys - tile * GPU_TILE_KEYS, terms, -np.inf)
            store_row(scores_ref.at[sequence, query, keys_of(tile)], terms.sum(1))

        @pl.when(visible_keys > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(refs.q.at[sequence * queries + query], q_buffer, q_arrived)
            pl.loop(np.int32(0), visible_tiles)(start_copies)
            source = refs.weights.at[sequence, query]
            weights = plgpu.load(source, layout=layout.reduce(0), optimized=False)
            weights = spread(weights, (1,), (GPU_TILE_KEYS, heads), layout)
            plgpu.barrier_wait(q_arrived)
            pl.loop(np.int32(0), visible_tiles)(functools.partial(score_tile, weights))

        @pl.loop(visible_tiles, np.int32(tiles))
        def _(tile: jax.Array) -> None:
            masked = plgpu.layout_cast(
                jnp.full(GPU_TILE_KEYS, -np.inf, jnp.float32), layout.reduce(1)
            )
            store_row(scores_ref.at[sequence, query, keys_of(tile)], masked)

    # Merge axes, because TMA supports only a few.
    q = jnp.moveaxis(operands.q, 3, 1).reshape(batch * queries, -1, group_width)
    shared = [
        swizzled(q.shape[1:], q.dtype, group_width),
        swizzled((tiles, GPU_TILE_KEYS, width), operands.codes.dtype, group_width),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=pages_per_tile, num_barriers=tiles),
        # `staging`, needed only because the interpreter's wgmma cannot read from registers.
        swizzled((GPU_TILE_KEYS, group_width), q.dtype, group_width) if interpret else None,
    ]
    return launch(
        body,
        jax.ShapeDtypeStruct((batch, queries, keys), jnp.float32),
        blocks=batch * spans * queries,
        scratch=shared,
        name="scores",
        interpret=interpret,
    )(operands._replace(q=q))
