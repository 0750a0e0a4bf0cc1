"""An elementwise function of one array."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.arithmetic import Pointwise
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import TpuStreamTiling
from jax_ascend_ops.pallas.tpu.common import block_spec, launch, load_block


def map_tiles(
    function: Pointwise,
    tiling: TpuStreamTiling,
    x: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """`function` of each element of `x`.

    float16 reaches `function` as float32.
    """
    view = x.reshape(tiling.view).astype(jnp.float32 if x.dtype == jnp.float16 else x.dtype)

    def body(x_ref: Any, y_ref: Any) -> None:
        values = load_block(x_ref)
        y_ref[...] = function.usual(values).reshape(y_ref.shape)

        @pl.when(function.is_unusual(values).astype(jnp.int32).max() > 0)
        def _() -> None:
            y_ref[...] = function.general(load_block(x_ref)).reshape(y_ref.shape)

    y = launch(
        body,
        jax.ShapeDtypeStruct(view.shape, view.dtype),
        grid=tiling.grid,
        in_specs=[block_spec(tiling)],
        out_specs=block_spec(tiling),
        parallel=True,
        name="map",
        interpret=interpret,
    )(view)
    return y.astype(x.dtype).reshape(x.shape)
