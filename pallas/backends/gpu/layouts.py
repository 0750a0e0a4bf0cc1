"""Layouts of registers and shared memory, and loads and loops that use them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.tiling import (
    GPU_SWIZZLE_ROWS,
    GPU_THREADS,
    GpuTileTiling,
    line_elements,
)
from jax_ascend_ops.pallas.compat import pl, plgpu, tiled_layout


def tile_layout(threads: tuple[int, int], vector: int) -> Any:
    """Consecutive threads take consecutive vectors of a row, then the next rows."""
    rows, columns = threads
    lane_columns = min(columns, 32)
    lane_rows = min(rows, 32 // lane_columns)
    warps = rows * columns // (lane_rows * lane_columns)
    tiles = ((rows, columns * vector), (lane_rows, lane_columns * vector), (vector,))
    warp_dims = (plgpu.Replicated(4 // warps), -5, -4) if warps < 4 else (-5, -4)
    # Even a Replicated(1) keeps Mosaic from reducing with `redux`, which a T4 lacks.
    lane_dims = (plgpu.Replicated(32 // (lane_rows * lane_columns)), -3, -2)
    return tiled_layout(tiles, warp_dims, lane_dims)


def spread(values: jax.Array, axes: tuple[int, ...], shape: tuple[int, ...], layout: Any) -> Any:
    """Broadcasts a scalar, or a vector along one of the axes, to a tile with `layout`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, axes), layout)


def for_row_tiles(tiling: GpuTileTiling, number: jax.Array, body: Callable[[Any], None]) -> None:
    """Calls `body(first_row)` for tile `number`, and after the last whole one for the tail too."""
    rows, step = tiling.view[-2], tiling.tile[0]
    if rows % step == 0:
        body(number * step)
    else:
        count = 1 + (number == rows // step - 1).astype(jnp.int32)
        pl.loop(np.int32(0), count)(lambda i: body(jnp.minimum((number + i) * step, rows - step)))


def swizzled(shape: tuple[int, ...], dtype: np.dtype, columns: int) -> Any:
    """Shared memory for TMA and wgmma, which is used `columns` at a time."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(dtype, columns))


def swizzle_transforms(dtype: np.dtype, columns: int) -> tuple[Any, Any]:
    line = line_elements(dtype, columns)
    tiles = plgpu.TilingTransform((GPU_SWIZZLE_ROWS, line))
    return tiles, plgpu.SwizzleTransform(line * dtype.itemsize)


def load_tile(ref: jax.Ref, start: jax.Array | int, size: int, vector: int) -> jax.Array:
    """`ref[start : start + size]`, with `vector` elements per load. `start` must align to that."""
    layout = plgpu.Layout.WG_STRIDED((size,), vec_size=vector)
    return plgpu.load(ref.at[pl.ds(start, size)], layout=layout, optimized=False)


def flat_for_threads(x: jax.Array) -> jax.Array:
    """`x` flattened, and padded with zeros if it has fewer elements than a block has threads."""
    flat = x.reshape(-1)
    return jnp.pad(flat, (0, GPU_THREADS - x.size)) if x.size < GPU_THREADS else flat
