"""Launches a Mosaic TPU kernel."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.compat import pl, pltpu


def launch(
    body: Callable[..., None],
    out_type: Any,
    *,
    parallel: bool,
    interpret: bool,
    **options: Any,
) -> Callable[..., Any]:
    """`pallas_call`. With `parallel`, blocks are independent and may run on several cores."""
    if parallel:
        grid = options["grid_spec"].grid if "grid_spec" in options else options["grid"]
        options["compiler_params"] = pltpu.CompilerParams(
            dimension_semantics=["parallel"] * len(grid)
        )

    def kernel(*operands: jax.Array) -> Any:
        varies = jax.typeof(jax.tree.leaves(operands)[0]).manual_axis_type  # under shard_map
        out_shape = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varies), out_type
        )
        return pl.pallas_call(
            body, out_shape, interpret=compat.tpu_interpreter(interpret), **options
        )(*operands)

    return kernel
