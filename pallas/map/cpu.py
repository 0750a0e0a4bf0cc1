"""An elementwise function of one array on a CPU."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.arithmetic import Pointwise
from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.map.tiling import CpuMapTiling

_RARE_LANES = 8  # the general form is long and seldom runs, so it is compiled for one register


def map_tiles(function: Pointwise, dtype: Any, tiling: CpuMapTiling, x: jax.Array) -> jax.Array:
    """`function` of each element of `x`, as a flat array of `dtype`.

    Its products and sums may be fused, as they are by XLA.
    """
    blocks, tile, shortcut = x.size // tiling.block, tiling.tile, function.shortcut

    def body(block: jax.Array, x_ref: Any, y_ref: Any) -> None:
        start = block * np.int32(tiling.block)
        size = lax.select(block == blocks - 1, x.size - start, np.int32(tiling.block))

        @loops.each(0, loops.count_of(size, tile))
        def _(number: jax.Array) -> None:
            first = start + loops.tile_start(number, tile, size)
            values = x_ref[pl.ds(first, tile)]
            if shortcut is None:
                y_ref[pl.ds(first, tile)] = function.general(values)
                return
            y_ref[pl.ds(first, tile)] = shortcut.usual(values)

            @pl.when(shortcut.is_unusual(values).any())
            def _() -> None:
                lanes = min(tile, _RARE_LANES)

                @loops.each(0, tile // lanes)
                def _(part: jax.Array) -> None:
                    at = pl.ds(first + part * lanes, lanes)
                    y_ref[at] = function.general(x_ref[at])

    return launch(
        [Stage(body, range(blocks))],
        name="map",
        threads=tiling.threads,
        inputs=[View.flat(x)],
        outputs=[jax.ShapeDtypeStruct((x.size,), dtype)],
        contracts=True,
    )[0]
