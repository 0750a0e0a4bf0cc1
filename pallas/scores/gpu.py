"""Scores the keys of a paged cache on Hopper: pages arrive by TMA and go to wgmma as bfloat16."""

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
from jax_ascend_ops.pallas.scores.tiling import GPU_KEYS, ScoreTiling


def score_keys(
    decode: Callable[[jax.Array], jax.Array],
    tiling: ScoreTiling,
    operands: ScoreOperands,
    *,
    interpret: bool,
) -> jax.Array:
    """float32 [B, Sq, keys]. `decode` turns a tile of the cache into bfloat16."""
    batch, groups, pieces, queries, heads, strip = operands.q.shape
    width, keys = groups * strip, operands.factors.shape[-1]
    tiles, pages_per_tile = tiling.keys // GPU_KEYS, GPU_KEYS // tiling.page
    spans, layout = keys // tiling.keys, plgpu.Layout.WGMMA

    def body(block: jax.Array, refs: ScoreOperands, scores_ref: Any, *shared: Any) -> None:
        q_buffer, key_buffer, q_arrived, keys_arrived, staging = shared
        # Neighbouring blocks are the queries of one span, and so find its keys in the L2.
        rest, query = split(block, queries)
        sequence, span = split(rest, spans)
        start, limit = span * tiling.keys, refs.limits[sequence, query]
        seen = jnp.minimum(jnp.maximum(limit - start, 0), tiling.keys)
        seen_tiles = lax.div(seen + (GPU_KEYS - 1), np.int32(GPU_KEYS))

        def keys_of(tile: jax.Array) -> Any:
            return pl.ds(start + tile * GPU_KEYS, GPU_KEYS)

        def request(tile: jax.Array) -> None:
            first = (span * tiles + tile) * pages_per_tile
            for k in range(pages_per_tile):
                page = pl.multiple_of(refs.pages[sequence, first + k] * tiling.page, tiling.page)
                plgpu.copy_gmem_to_smem(
                    refs.codes.at[pl.ds(page, tiling.page)],
                    key_buffer.at[tile, pl.ds(k * tiling.page, tiling.page)],
                    keys_arrived.at[tile],
                )

        def products(tile: jax.Array, group: int, sum_ref: Any) -> jax.Array:
            columns = pl.ds(group * strip, strip)
            values = decode(plgpu.load(key_buffer.at[tile, :, columns], layout=layout))
            if staging is not None:
                staging[...] = values
                plgpu.commit_smem()
                values = staging
            for piece in reversed(range(pieces)):  # the smallest first
                rows = pl.ds((group * pieces + piece) * heads, heads)
                plgpu.wgmma(sum_ref, values, q_buffer.at[rows].T)
            return sum_ref[...]

        def score(weights: jax.Array, tile: jax.Array) -> None:
            plgpu.barrier_wait(keys_arrived.at[tile])
            logits = []
            for group in range(groups):
                source = refs.factors.at[sequence, group, keys_of(tile)]
                factors = plgpu.load(source, layout=layout.reduce(1), optimized=False)
                sums = pl.run_scoped(
                    functools.partial(products, tile, group),
                    plgpu.ACC((GPU_KEYS, heads), jnp.float32),
                )
                logits.append(sums * spread(factors, (0,), sums.shape, layout))
            total = functools.reduce(jnp.add, logits)
            terms = jnp.where(total < 0, 0, total) * weights
            positions = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, terms.shape, 0), layout)
            terms = jnp.where(positions < seen - tile * GPU_KEYS, terms, -np.inf)
            store_row(scores_ref.at[sequence, query, keys_of(tile)], terms.sum(1))

        @pl.when(seen > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(refs.q.at[sequence * queries + query], q_buffer, q_arrived)
            pl.loop(np.int32(0), seen_tiles)(request)
            source = refs.weights.at[sequence, query]
            weights = plgpu.load(source, layout=layout.reduce(0), optimized=False)
            weights = spread(weights, (1,), (GPU_KEYS, heads), layout)
            plgpu.barrier_wait(q_arrived)
            pl.loop(np.int32(0), seen_tiles)(functools.partial(score, weights))

        @pl.loop(seen_tiles, np.int32(tiles))
        def _(tile: jax.Array) -> None:
            hidden = plgpu.layout_cast(jnp.full(GPU_KEYS, -np.inf, jnp.float32), layout.reduce(1))
            store_row(scores_ref.at[sequence, query, keys_of(tile)], hidden)

    q = jnp.moveaxis(operands.q, 3, 1).reshape(batch * queries, -1, strip)  # few axes, for TMA
    shared = [
        swizzled(q.shape[1:], q.dtype, strip),
        swizzled((tiles, GPU_KEYS, width), operands.codes.dtype, strip),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=pages_per_tile, num_barriers=tiles),
        # The interpreter's wgmma takes no operand from registers.
        swizzled((GPU_KEYS, strip), q.dtype, strip) if interpret else None,
    ]
    return launch(
        body,
        jax.ShapeDtypeStruct((batch, queries, keys), jnp.float32),
        blocks=batch * spans * queries,
        scratch=shared,
        name="scores",
        interpret=interpret,
    )(operands._replace(q=q))
