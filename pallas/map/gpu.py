"""The elementwise kernel for GPUs. Its operands broadcast without being expanded in memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import for_row_tiles, load_tile, spread, tile_layout
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GpuTileTiling
from jax_ascend_ops.pallas.broadcasting import matrix_of, merge_axes, split
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.map.arithmetic import Pointwise
from jax_ascend_ops.pallas.tiling import round_up


def map_tiles(
    function: Pointwise,
    dtype: np.dtype,
    tiling: GpuTileTiling,
    *operands: jax.Array,
    interpret: bool,
) -> jax.Array:
    """`function` of the broadcast operands, as [matrices, rows, columns] of `dtype`.

    Each block computes one tile. The elements are in row-major order, so the caller can reshape.
    """
    view, operand_views = merge_axes([operand.shape for operand in operands])
    matrices, row_tiles, column_tiles = tiling.grid
    (tile_rows, tile_columns), threads = tiling.tile, tiling.threads

    def body(block: jax.Array, *refs: jax.Ref) -> None:
        *operand_refs, y_ref = refs
        rest, column_tile = split(block, column_tiles)
        matrix, row_tile = split(rest, row_tiles)

        def map_tile(row: jax.Array, column: jax.Array | int, columns: int, vector: int) -> None:
            if function.shortcut is not None and threads == (1, GPU_THREADS):
                x_row, y_row = (ref.at[0, 0] for ref in refs)
                _map_with_shortcut(function, x_row, y_row, column, columns, vector)
                return
            layout, shape = tile_layout(threads, vector), (tile_rows, columns)
            spans, tiles = (pl.ds(row, tile_rows), pl.ds(column, columns)), []
            for ref, operand_view in zip(operand_refs, operand_views, strict=True):
                # The axes of the tile along which this operand is not broadcast.
                axes = tuple(
                    a for a in (0, 1) if operand_view[a - 2] > 1 or operand_view[-2:] == view[-2:]
                )
                window = [spans[a] if a in axes else 0 for a in (0, 1)]
                source = ref.at[(matrix_of(operand_view, view[:-2], matrix), *window)]
                tiles.append(_load(source, axes, shape, layout))
            store_row(y_ref.at[(matrix, *spans)], function.general(*tiles))

        def map_rows(row: jax.Array) -> None:
            map_tile(row, column_tile * tile_columns, tile_columns, tiling.vector)
            if leftover := view[-1] % tile_columns:
                # The last block also takes the leftover columns, in a tile that ends at the edge.
                vector = math.gcd(tiling.vector, leftover)
                columns = round_up(leftover, threads[1] * vector)
                pl.when(column_tile == column_tiles - 1)(
                    lambda: map_tile(row, view[-1] - columns, columns, vector)
                )

        for_row_tiles(tiling, row_tile, map_rows)

    out_type = jax.ShapeDtypeStruct((matrices, *view[-2:]), dtype)
    kernel = launch(
        body,
        out_type,
        blocks=math.prod(tiling.grid),
        name="map",
        interpret=interpret,
    )
    return kernel(
        *(
            x.reshape(-1, *operand_view[-2:])
            for x, operand_view in zip(operands, operand_views, strict=True)
        )
    )


def _load(source: jax.Ref, axes: tuple[int, ...], shape: tuple[int, int], layout: Any) -> jax.Array:
    """Loads a tile from a `source` that has only these `axes` of it, and broadcasts the rest."""
    if len(axes) == 2:
        return plgpu.load(source, layout=layout, optimized=False)
    if not axes:
        return spread(source[...], axes, shape, layout)
    row_or_column = plgpu.load(source, layout=layout.reduce(1 - axes[0]), optimized=False)
    return spread(row_or_column, axes, shape, layout)


def _map_with_shortcut(
    function: Pointwise,
    x_ref: jax.Ref,
    y_ref: jax.Ref,
    start: jax.Array | int,
    size: int,
    vector: int,
) -> None:
    """Applies the shortcut to one tile, and the general function too if an element needs it.

    The refs are flat, because Mosaic cannot reduce a 2-D tile of one row to a scalar.
    """
    assert function.shortcut is not None
    values = load_tile(x_ref, start, size, vector)
    y_ref[pl.ds(start, size)] = function.shortcut.function(values)

    @pl.when(function.shortcut.needs_general(values).astype(jnp.int32).max() > 0)
    def _() -> None:
        # Each thread takes one element at a time, so that this rare path needs few registers.
        @pl.loop(np.int32(0), np.int32(size // GPU_THREADS))
        def _(step: jax.Array) -> None:
            first = start + step * GPU_THREADS
            y_ref[pl.ds(first, GPU_THREADS)] = function.general(
                load_tile(x_ref, first, GPU_THREADS, 1)
            )
