"""The row quantiser for CPUs. It passes over each row twice, the second time in the cache."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.cpu import loops, primitives
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.row_quantise.arithmetic import RowQuantising
from jax_ascend_ops.pallas.row_quantise.tiling import CpuRowTiling
from jax_ascend_ops.pallas.tiling import ceil_div


def quantise_rows(quantising: RowQuantising, tiling: CpuRowTiling, x: jax.Array) -> list[jax.Array]:
    """Returns the int8 codes [rows, columns], and each float32 parameter [rows]."""
    columns = x.shape[-1]
    rows, tiles = x.size // columns, ceil_div(columns, tiling.tile)

    def columns_of(tile: jax.Array | np.int32) -> object:
        return pl.ds(loops.tile_start(tile, tiling.tile, columns), tiling.tile)

    def body(
        block: jax.Array, x_ref: jax.Ref, codes_ref: jax.Ref, *parameter_refs: jax.Ref
    ) -> None:
        @loops.each(*loops.span(block, tiling.rows_per_block, rows))
        def _(row: jax.Array) -> None:
            def keys_of(tile: jax.Array | np.int32) -> tuple[jax.Array, ...]:
                return quantising.sort_keys(x_ref[row, columns_of(tile)])

            def update_maxima(
                tile: jax.Array, maxima: tuple[jax.Array, ...]
            ) -> tuple[jax.Array, ...]:
                return jax.tree.map(jnp.maximum, maxima, keys_of(tile))

            maxima = loops.fold(1, tiles, update_maxima, keys_of(np.int32(0)))
            parameters, coefficients = quantising.parameters(
                x.dtype, *(each.max() for each in maxima)
            )
            for ref, parameter in zip(parameter_refs, parameters, strict=True):
                ref[row] = parameter

            @loops.each(0, tiles)
            def _(tile: jax.Array) -> None:
                # Arithmetic limits this pass, so there is time to fetch the next row.
                primitives.prefetch(x_ref.at[loops.clamp(row + 1, rows), columns_of(tile)])
                window = (row, columns_of(tile))
                codes_ref[window] = quantising.codes(x_ref[window], *coefficients)

    parameters = [jax.ShapeDtypeStruct((rows,), jnp.float32)] * quantising.parameter_count
    return launch(
        [Stage(body, range(ceil_div(rows, tiling.rows_per_block)))],
        name="row_quantise",
        threads=tiling.threads,
        inputs=[View(x, (rows, columns), x.dtype)],
        outputs=[jax.ShapeDtypeStruct((rows, columns), jnp.int8), *parameters],
    )
