"""An elementwise function of one array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.arithmetic import Pointwise
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.gpu.common import flat_for_threads, launch, load_tile
from jax_ascend_ops.pallas.tiling import GPU_THREADS, GpuStreamTiling


def map_tiles(
    function: Pointwise,
    tiling: GpuStreamTiling,
    x: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """`function` of each element of `x`."""
    flat = flat_for_threads(x)
    tile = tiling.tile

    def body(block: jax.Array, x_ref: Any, y_ref: Any) -> None:
        def map_tile(start: Any, vector: int) -> None:
            values = load_tile(x_ref, start, tile, vector)
            y_ref[pl.ds(start, tile)] = function.usual(values)

            @pl.when(function.is_unusual(values).astype(jnp.int32).max() > 0)
            def _() -> None:
                # One element a thread, so that this rare path does not set the register count.
                @pl.loop(np.int32(0), np.int32(tile // GPU_THREADS))
                def _(step: jax.Array) -> None:
                    at = start + step * GPU_THREADS
                    piece = load_tile(x_ref, at, GPU_THREADS, 1)
                    y_ref[pl.ds(at, GPU_THREADS)] = function.general(piece)

        map_tile(block * tile, tiling.vector)
        if tiling.tail:
            # The overlap lies in the last block's own tile, so no two blocks write one element.
            pl.when(block == tiling.blocks - 1)(lambda: map_tile(flat.size - tile, 1))

    out_type = jax.ShapeDtypeStruct(flat.shape, flat.dtype)
    y = launch(body, out_type, blocks=tiling.blocks, name="map", interpret=interpret)(flat)
    return y[: x.size].reshape(x.shape)
