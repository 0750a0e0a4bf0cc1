"""Quantises blocks of tokens in registers, and copies each to its slot of a cache in place."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import row_layout
from jax_ascend_ops.pallas.cache_write.arithmetic import Quantising
from jax_ascend_ops.pallas.cache_write.tiling import GpuCacheTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.tiling import round_up


def _strip_layout(columns: int) -> Any:
    """[32, columns] with each row in four threads of a warp: its maximum takes two shuffles."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((32, columns), (8, columns), (columns // 4,))),
        warp_dims=(-5,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )


def write_rows(
    quantising: Quantising,
    tiling: GpuCacheTiling,
    cache: jax.Array,
    scales: jax.Array | None,
    planes: Sequence[jax.Array],
    slots: jax.Array,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Stores the codes and scales of token t in row `slots[t]`, if the cache has such a row.

    Args:
        cache: uint8 [slots, at least bytes].
        scales: uint8 or float32 [slots, at least groups], or None to store none.
        planes: The keys [T, bytes]; or two such arrays, for the low and the high nibbles.
        slots: int32 [T].
    """
    per_block, row_bytes = tiling.tokens_per_block, planes[0].shape[1]
    used = min(per_block, round_up(slots.size, tiling.rows_in_flight))
    if (missing := per_block - slots.size) > 0:
        planes = [jnp.pad(plane, ((0, missing), (0, 0))) for plane in planes]
        slots = jnp.pad(slots, (0, missing), constant_values=-1)
    strip = 32 // len(planes)
    strips = [pl.ds(start, strip) for start in range(0, row_bytes, strip)]
    groups = [[each] for each in strips] if quantising.group else [strips]
    layout = _strip_layout(strip)
    scale_word = jnp.float32 if scales is not None and scales.dtype == jnp.float32 else jnp.int32
    cache_ref = jax.new_ref(cache)
    scales_ref: Any = None if scales is None else jax.new_ref(scales)

    def quantise(tokens: Any, plane_refs: Any, codes_ref: Any, staged_scales_ref: Any) -> None:
        def load(ref: Any, columns: Any) -> jax.Array:
            return plgpu.load(ref.at[tokens, columns], layout=layout, optimized=False)

        # All loads come before the first store, so that they are in flight together.
        loaded = [[[load(ref, at) for ref in plane_refs] for at in group] for group in groups]
        for number, (group, tiles) in enumerate(zip(groups, loaded, strict=True)):
            tiles = jax.tree.map(lambda x: x.astype(jnp.float32), tiles)
            sizes = map(quantising.magnitude_bits, jax.tree.leaves(tiles))
            scale, factor = quantising.scale_and_factor(functools.reduce(jnp.maximum, sizes).max(1))
            if scales is not None:
                staged_scales_ref[number] = lax.bitcast_convert_type(scale, scale_word)
            factor = lax.broadcast_in_dim(factor, (per_block, strip), (0,))
            factor = plgpu.layout_cast(factor, layout)
            for columns, nibbles in zip(group, tiles, strict=True):
                codes = [quantising.codes(x, factor) << 4 * k for k, x in enumerate(nibbles)]
                codes_ref[:, columns] = functools.reduce(jnp.bitwise_or, codes).astype(jnp.uint8)

    def body(block: jax.Array, plane_refs: Any, slots_ref: Any, *staged: Any) -> None:
        # Mosaic GPU has no masked loads: the last block reaches back, and skips those tokens.
        first = jnp.minimum(block * per_block, slots.size - per_block)
        quantise(pl.ds(first, per_block), plane_refs, *staged)
        codes_ref, staged_scales_ref = staged

        def fetch(token: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
            source, slot = codes_ref.at[token, pl.ds(0, row_bytes)], slots_ref[first + token]
            row = plgpu.load(source, layout=row_layout(row_bytes, 1), optimized=False)
            numbers = range(0 if scales is None else len(groups))
            slot = jnp.where(first + token >= block * per_block, slot, -1)
            return slot, row, [staged_scales_ref[number, token] for number in numbers]

        def store(slot: jax.Array, row: jax.Array, row_scales: list[jax.Array]) -> None:
            @pl.when((slot >= 0) & (slot < cache.shape[0]))
            def _() -> None:
                store_row(cache_ref.at[slot, pl.ds(0, row_bytes)], row)
                for number, scale in enumerate(row_scales):
                    scales_ref[slot, number] = scale.astype(scales_ref.dtype)

        depth = np.int32(tiling.rows_in_flight)

        @pl.loop(lax.div(block * per_block - first, depth), np.int32(used // depth))
        def _(step: jax.Array) -> None:
            for fetched in [fetch(step * depth + k) for k in range(depth)]:
                store(*fetched)

    staging = [
        # An odd number of strips a row puts the rows that a warp stores into different banks.
        plgpu.SMEM((per_block, (len(strips) | 1) * strip), jnp.uint8),
        plgpu.SMEM((len(groups), per_block), scale_word),
    ]
    kernel = launch(
        body, (), blocks=tiling.blocks, name="cache", interpret=interpret, scratch=staging
    )
    kernel(list(planes), slots)
    return jax.freeze(cache_ref), None if scales_ref is None else jax.freeze(scales_ref)
