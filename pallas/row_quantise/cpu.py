"""The row quantiser on a CPU. Its second pass over a row finds it in the cache."""

from typing import Any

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
    """The int8 codes [rows, columns], and each float32 parameter [rows]."""
    columns = x.shape[-1]
    rows, tiles = x.size // columns, ceil_div(columns, tiling.tile)

    def columns_of(tile: Any) -> Any:
        return pl.ds(loops.tile_start(tile, tiling.tile, columns), tiling.tile)

    def body(block: jax.Array, x_ref: Any, codes_ref: Any, *parameter_refs: Any) -> None:
        @loops.each(*loops.span(block, tiling.rows_per_block, rows))
        def _(row: jax.Array) -> None:
            def measure(tile: Any) -> tuple[jax.Array, ...]:
                return quantising.sort_keys(x_ref[row, columns_of(tile)])

            def raise_peaks(tile: jax.Array, peaks: Any) -> Any:
                return jax.tree.map(jnp.maximum, peaks, measure(tile))

            peaks = loops.fold(1, tiles, raise_peaks, measure(np.int32(0)))
            parameters, factors = quantising.parameters(x.dtype, *(each.max() for each in peaks))
            for ref, parameter in zip(parameter_refs, parameters, strict=True):
                ref[row] = parameter

            @loops.each(0, tiles)
            def _(tile: jax.Array) -> None:
                # This pass waits for arithmetic, so the next row is fetched meanwhile.
                primitives.prefetch(x_ref.at[loops.clamp(row + 1, rows), columns_of(tile)])
                at = (row, columns_of(tile))
                codes_ref[at] = quantising.codes(x_ref[at], *factors)

    parameters = [jax.ShapeDtypeStruct((rows,), jnp.float32)] * quantising.parameter_count
    return launch(
        [Stage(body, range(ceil_div(rows, tiling.rows_per_block)))],
        name="row_quantise",
        threads=tiling.threads,
        inputs=[View(x, (rows, columns), x.dtype)],
        outputs=[jax.ShapeDtypeStruct((rows, columns), jnp.int8), *parameters],
    )
