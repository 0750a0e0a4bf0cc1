"""Register tiles of any shape, and the walk over a `GpuTileTiling`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.compat import pl, plgpu, tiled_layout
from jax_ascend_ops.pallas.map_tiling import GpuTileTiling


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


def spread(values: jax.Array, axes: tuple[int, ...], shape: tuple[int, int], layout: Any) -> Any:
    """A scalar, or a vector along one of the axes, as a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, axes), layout)


def for_row_tiles(tiling: GpuTileTiling, number: jax.Array, body: Callable[[Any], None]) -> None:
    """Calls `body(first_row)` for tile `number`, and after the last whole one for the tail too."""
    rows, step = tiling.view[-2], tiling.tile[0]
    if rows % step == 0:
        body(number * step)
    else:
        count = 1 + (number == rows // step - 1).astype(jnp.int32)
        pl.loop(np.int32(0), count)(lambda i: body(jnp.minimum((number + i) * step, rows - step)))
