"""The row quantiser for TPUs. A block holds whole rows in VMEM."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.tpu.blocks import widened
from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.backends.tpu.tiling import TpuTileTiling
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.row_quantise.arithmetic import RowQuantising
from jax_ascend_ops.pallas.tiling import ceil_div


def quantise_rows(
    quantising: RowQuantising, tiling: TpuTileTiling, x: jax.Array, *, interpret: bool
) -> Sequence[jax.Array]:
    """Returns the int8 codes [rows, columns], and each float32 parameter [rows, 1]."""
    rows, count = tiling.view[0], quantising.parameter_count

    def body(x_ref: jax.Ref, codes_ref: jax.Ref, *parameter_refs: jax.Ref) -> None:
        tile = widened(x_ref[...])
        maxima = [keys.max(1, keepdims=True) for keys in quantising.sort_keys(tile)]
        parameters, coefficients = quantising.parameters(tile.dtype, *maxima)
        for ref, parameter in zip(parameter_refs, parameters, strict=True):
            ref[...] = parameter
        codes_ref[...] = quantising.codes(tile, *coefficients)

    row_spec, parameter_spec = (
        pl.BlockSpec((tiling.block[0], n), lambda i: (i, 0)) for n in (x.shape[-1], 1)
    )
    return launch(
        body,
        [jax.ShapeDtypeStruct(tiling.view, jnp.int8)]
        + [jax.ShapeDtypeStruct((rows, 1), jnp.float32)] * count,
        grid=(ceil_div(rows, tiling.block[0]),),
        in_specs=[row_spec],
        out_specs=[row_spec] + [parameter_spec] * count,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["parallel"], vmem_limit_bytes=96 * 2**20
        ),
        parallel=False,
        name="rows",
        interpret=interpret,
    )((widened(x) if x.dtype == jnp.float16 else x).reshape(tiling.view))
