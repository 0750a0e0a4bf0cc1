"""Quantises each row by its own range, reading it once."""

import functools
from collections.abc import Sequence
from typing import Any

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
    """The int8 codes [rows, columns], and each float32 parameter [rows]."""
    (rows, columns), (tile_rows, whole) = tiling.view, tiling.tile
    layout, step = tile_layout(tiling.threads, tiling.vector), tiling.threads[1] * tiling.vector
    pieces = [pl.ds(0, whole)] + [pl.ds(columns - step, step)] * (whole < columns)

    def row_maxima(tile: jax.Array) -> jax.Array:
        return plgpu.layout_cast(tile.max(1), layout.reduce(1))

    def body(block: jax.Array, x_ref: Any, codes_ref: Any, *parameter_refs: Any) -> None:
        def quantise(first: Any) -> None:
            span = pl.ds(first, tile_rows)
            tiles = [
                plgpu.load(x_ref.at[span, at], layout=layout, optimized=False) for at in pieces
            ]
            peaks = [
                functools.reduce(jnp.maximum, map(row_maxima, measured))
                for measured in zip(*map(quantising.sort_keys, tiles), strict=True)
            ]
            parameters, factors = quantising.parameters(x.dtype, *peaks)
            for ref, parameter in zip(parameter_refs, parameters, strict=True):
                store_row(ref.at[span], parameter)
            for at, tile in zip(pieces, tiles, strict=True):
                wide = [spread(factor, (0,), (tile_rows, at.size), layout) for factor in factors]
                store_row(codes_ref.at[span, at], quantising.codes(tile, *wide))

        for_row_tiles(tiling, block, quantise)

    out_types = [jax.ShapeDtypeStruct(tiling.view, jnp.int8)]
    out_types += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * quantising.parameter_count
    kernel = launch(body, out_types, blocks=rows // tile_rows, name="rows", interpret=interpret)
    return kernel(x.reshape(tiling.view))
