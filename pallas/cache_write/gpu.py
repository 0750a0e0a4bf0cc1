"""The cache write on a GPU.

A block quantises its tokens in registers and stages the codes and scales in shared memory. It then
copies each token's row to its slot, in place.
"""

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
from jax_ascend_ops.pallas.cache_write.tiling import GpuWriteTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.tiling import round_up


def _strip_layout(columns: int) -> Any:
    """A layout of [32, columns] with four threads on a row, so a row maximum takes two shuffles."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((32, columns), (8, columns), (columns // 4,))),
        warp_dims=(-5,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )


def write_rows(
    quantising: Quantising,
    tiling: GpuWriteTiling,
    cache: jax.Array,
    scales: jax.Array | None,
    planes: Sequence[jax.Array],
    slots: jax.Array,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Stores the codes and scales of token t in row `slots[t]`, if the cache has such a row.

    Args:
        cache: uint8 [slots, columns], with at least `bytes` columns.
        scales: uint8 or float32 [slots, columns], with a column for each group at least; or None
            if the mode stores none.
        planes: For 8-bit codes, the keys [T, bytes]. For 4-bit codes two such arrays, of the
            elements for the low and the high half of each byte.
        slots: int32 [T].
    """
    per_block, row_bytes = tiling.tokens_per_block, planes[0].shape[1]
    tokens_to_store = min(per_block, round_up(slots.size, tiling.rows_in_flight))
    if (missing := per_block - slots.size) > 0:
        planes = [jnp.pad(plane, ((0, missing), (0, 0))) for plane in planes]
        slots = jnp.pad(slots, (0, missing), constant_values=-1)
    strip = 32 // len(planes)  # The bytes of 32 elements, which is one MX group.
    strips = [pl.ds(start, strip) for start in range(0, row_bytes, strip)]
    groups = [[each] for each in strips] if quantising.group else [strips]
    layout = _strip_layout(strip)
    staged_scale_dtype = (
        jnp.float32 if scales is not None and scales.dtype == jnp.float32 else jnp.int32
    )
    cache_ref = jax.new_ref(cache)
    scales_ref = None if scales is None else jax.new_ref(scales)

    def quantise(
        first: jax.Array,
        plane_refs: Sequence[jax.Ref],
        codes_ref: jax.Ref,
        staged_scales_ref: jax.Ref,
    ) -> None:
        tokens = pl.ds(first, per_block)
        load = functools.partial(plgpu.load, layout=layout, optimized=False)

        # All loads come before the first store, so that they are in flight together.
        loaded = [
            [[load(ref.at[tokens, columns]) for ref in plane_refs] for columns in group]
            for group in groups
        ]
        for number, (group, tiles) in enumerate(zip(groups, loaded, strict=True)):
            tiles = jax.tree.map(lambda x: x.astype(jnp.float32), tiles)
            sizes = map(quantising.magnitude_bits, jax.tree.leaves(tiles))
            scale, factor = quantising.scale_and_factor(functools.reduce(jnp.maximum, sizes).max(1))
            if scales is not None:
                staged_scales_ref[number] = lax.bitcast_convert_type(scale, staged_scale_dtype)
            factor = lax.broadcast_in_dim(factor, (per_block, strip), (0,))
            factor = plgpu.layout_cast(factor, layout)
            for columns, by_plane in zip(group, tiles, strict=True):
                codes = [quantising.codes(x, factor) << 4 * k for k, x in enumerate(by_plane)]
                codes_ref[:, columns] = functools.reduce(jnp.bitwise_or, codes).astype(jnp.uint8)

    def body(
        block: jax.Array,
        plane_refs: Sequence[jax.Ref],
        slots_ref: jax.Ref,
        codes_ref: jax.Ref,
        staged_scales_ref: jax.Ref,
    ) -> None:
        # Mosaic GPU has no masked loads. So the last block overlaps the one before it, and does
        # not store the tokens that they share.
        first = jnp.minimum(block * per_block, slots.size - per_block)
        quantise(first, plane_refs, codes_ref, staged_scales_ref)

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
                if scales_ref is not None:
                    for number, scale in enumerate(row_scales):
                        scales_ref[slot, number] = scale.astype(scales_ref.dtype)

        in_flight = np.int32(tiling.rows_in_flight)

        @pl.loop(
            lax.div(block * per_block - first, in_flight), np.int32(tokens_to_store // in_flight)
        )
        def _(step: jax.Array) -> None:
            for fetched in [fetch(step * in_flight + k) for k in range(in_flight)]:
                store(*fetched)

    staging = [
        # With an odd number of strips in a row, the rows that a warp stores use different banks.
        plgpu.SMEM((per_block, (len(strips) | 1) * strip), jnp.uint8),
        plgpu.SMEM((len(groups), per_block), staged_scale_dtype),
    ]
    kernel = launch(
        body, (), blocks=tiling.blocks, name="cache", interpret=interpret, scratch=staging
    )
    kernel(list(planes), slots)
    return jax.freeze(cache_ref), None if scales_ref is None else jax.freeze(scales_ref)
