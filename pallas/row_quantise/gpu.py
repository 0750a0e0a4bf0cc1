"""The row quantiser for GPUs. A block holds whole rows in its registers."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import for_row_tiles, spread, tile_layout
from jax_ascend_ops.pallas.backends.gpu.tiling import GpuTileTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.row_quantise.arithmetic import RowQuantising


def quantise_rows(
    quantising: RowQuantising, tiling: GpuTileTiling, x: jax.Array, *, interpret: bool
) -> Sequence[jax.Array]:
    """Returns the int8 codes [rows, columns], and each float32 parameter [rows]."""
    (rows, columns), (tile_rows, tile_columns) = tiling.view, tiling.tile
    layout, step = tile_layout(tiling.threads, tiling.vector), tiling.threads[1] * tiling.vector
    # Columns that do not fill a step are covered by a second piece, which ends at the row's end.
    pieces = [pl.ds(0, tile_columns)] + [pl.ds(columns - step, step)] * (tile_columns < columns)

    def row_maxima(tile: jax.Array) -> jax.Array:
        return plgpu.layout_cast(tile.max(1), layout.reduce(1))

    def body(
        block: jax.Array, x_ref: jax.Ref, codes_ref: jax.Ref, *parameter_refs: jax.Ref
    ) -> None:
        def quantise(first_row: jax.Array) -> None:
            span = pl.ds(first_row, tile_rows)
            tiles = [
                plgpu.load(x_ref.at[span, piece], layout=layout, optimized=False)
                for piece in pieces
            ]
            maxima = [
                functools.reduce(jnp.maximum, map(row_maxima, keys))
                for keys in zip(*map(quantising.sort_keys, tiles), strict=True)
            ]
            parameters, coefficients = quantising.parameters(x.dtype, *maxima)
            for ref, parameter in zip(parameter_refs, parameters, strict=True):
                store_row(ref.at[span], parameter)
            for piece, tile in zip(pieces, tiles, strict=True):
                per_element = [
                    spread(each, (0,), (tile_rows, piece.size), layout) for each in coefficients
                ]
                store_row(codes_ref.at[span, piece], quantising.codes(tile, *per_element))

        for_row_tiles(tiling, block, quantise)

    out_types = [jax.ShapeDtypeStruct(tiling.view, jnp.int8)]
    out_types += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * quantising.parameter_count
    kernel = launch(body, out_types, blocks=rows // tile_rows, name="rows", interpret=interpret)
    return kernel(x.reshape(tiling.view))
