"""An elementwise function of arrays that broadcast."""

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
    """`function` of the operands' elements, as `dtype`, in the order of `tiling.view`."""
    view, operand_views = merge_axes([operand.shape for operand in operands])
    matrices, row_tiles, column_tiles = tiling.grid
    (tile_rows, tile_columns), threads = tiling.tile, tiling.threads

    def body(block: jax.Array, *refs: Any) -> None:
        rest, column_tile = split(block, column_tiles)
        matrix, row_tile = split(rest, row_tiles)

        def map_tile(row: Any, column: Any, columns: int, vector: int) -> None:
            if function.shortcut is not None and threads == (1, GPU_THREADS):
                x_ref, y_ref = (ref.at[0, 0] for ref in refs)
                _map_with_shortcut(function, x_ref, y_ref, column, columns, vector)
                return
            layout, shape = tile_layout(threads, vector), (tile_rows, columns)
            spans, tiles = (pl.ds(row, tile_rows), pl.ds(column, columns)), []
            for ref, own in zip(refs, operand_views, strict=False):
                axes = tuple(a for a in (0, 1) if own[a - 2] > 1 or own[-2:] == view[-2:])
                window = [spans[a] if a in axes else 0 for a in (0, 1)]
                source = ref.at[(matrix_of(own, view[:-2], matrix), *window)]
                tiles.append(_load(source, axes, shape, layout))
            store_row(refs[-1].at[(matrix, *spans)], function.general(*tiles))

        def map_rows(row: Any) -> None:
            map_tile(row, column_tile * tile_columns, tile_columns, tiling.vector)
            if left := view[-1] % tile_columns:
                vector = math.gcd(tiling.vector, left)
                columns = round_up(left, threads[1] * vector)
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
        *(x.reshape(-1, *own[-2:]) for x, own in zip(operands, operand_views, strict=True))
    )


def _load(source: Any, axes: tuple[int, ...], shape: tuple[int, int], layout: Any) -> jax.Array:
    """A tile from a source that has only these of its axes."""
    if len(axes) == 2:
        return plgpu.load(source, layout=layout, optimized=False)
    if not axes:
        return spread(source[...], axes, shape, layout)
    line = plgpu.load(source, layout=layout.reduce(1 - axes[0]), optimized=False)
    return spread(line, axes, shape, layout)


def _map_with_shortcut(
    function: Pointwise, x_ref: Any, y_ref: Any, start: Any, size: int, vector: int
) -> None:
    """On flat arrays, as Mosaic cannot reduce a tile of one row to a scalar."""
    assert function.shortcut is not None
    values = load_tile(x_ref, start, size, vector)
    y_ref[pl.ds(start, size)] = function.shortcut.function(values)

    @pl.when(function.shortcut.needs_general(values).astype(jnp.int32).max() > 0)
    def _() -> None:
        # One element a thread, so that this rare path does not set the register count.
        @pl.loop(np.int32(0), np.int32(size // GPU_THREADS))
        def _(step: jax.Array) -> None:
            at = start + step * GPU_THREADS
            y_ref[pl.ds(at, GPU_THREADS)] = function.general(load_tile(x_ref, at, GPU_THREADS, 1))
