"""An elementwise function of one array on a CPU, for a function that has a shortcut."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.map.arithmetic import Pointwise
from jax_ascend_ops.pallas.map.tiling import CpuMapTiling

_RARE_LANES = 8  # the general form is long and seldom runs, so it is compiled for one register
_TILES_PER_RUN = 32
_VALUES = 2**16
_VALUES_PER_BLOCK = 2**12
_LOOKUPS_PER_STEP = 8


def map_tiles(function: Pointwise, dtype: Any, tiling: CpuMapTiling, x: jax.Array) -> jax.Array:
    """`function` of each element of `x`, as a flat array of `dtype`.

    Its products and sums may be fused, as they are by XLA.
    """
    blocks = x.size // tiling.block

    def span_of(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = block * np.int32(tiling.block)
        return start, lax.select(block == blocks - 1, x.size - start, np.int32(tiling.block))

    def compute(block: jax.Array, x_ref: Any, y_ref: Any, table_ref: None) -> None:
        def load(first: jax.Array, lanes: int) -> jax.Array:
            return x_ref[pl.ds(first, lanes)]

        _apply(function, tiling.tile, load, y_ref, *span_of(block))

    def fill_table(block: jax.Array, x_ref: Any, y_ref: Any, table_ref: Any) -> None:
        def values_from(first: jax.Array, lanes: int) -> jax.Array:
            bits = (first + lax.iota(jnp.int32, lanes)).astype(jnp.uint16)
            return lax.bitcast_convert_type(bits, x.dtype)

        start, size = block * _VALUES_PER_BLOCK, np.int32(_VALUES_PER_BLOCK)
        _apply(function, tiling.tile, values_from, table_ref, start, size)

    def look_up(block: jax.Array, x_ref: Any, y_ref: Any, table_ref: Any) -> None:
        count, (start, size) = min(_LOOKUPS_PER_STEP, tiling.tile), span_of(block)

        @loops.each(0, loops.count_of(size, count))
        def _(step: jax.Array) -> None:
            at = pl.ds(start + loops.tile_start(step, count, size), count)
            source, target = x_ref.at[at], y_ref.at[at]
            for k in range(count):
                bits = lax.bitcast_convert_type(source[k], jnp.uint16)
                target[k] = table_ref[bits.astype(jnp.int32)]

    stages, table = [Stage(compute, range(blocks))], None
    if tiling.by_lookup:
        table = jax.ShapeDtypeStruct((_VALUES,), dtype)
        filling = Stage(fill_table, range(_VALUES // _VALUES_PER_BLOCK))
        stages = [filling, Stage(look_up, range(blocks))]
    return launch(
        stages,
        name="map",
        threads=tiling.threads,
        inputs=[View.flat(x)],
        outputs=[jax.ShapeDtypeStruct((x.size,), dtype)],
        scratch=[table],
        contracts=True,
    )[0]


def _apply(
    function: Pointwise,
    tile: int,
    load: Callable[[jax.Array, int], jax.Array],
    out_ref: Any,
    start: jax.Array,
    size: Any,
) -> None:
    """Stores the function of `size` elements from `start`, which are at least one tile.

    A run of tiles gets the shortcut first, in a loop that has the registers to itself. If it held
    an unusual element, the parts of it that did are done again.
    """
    shortcut, lanes = function.shortcut, min(tile, _RARE_LANES)
    assert shortcut is not None

    def by_shortcut(number: jax.Array, unusual: jax.Array) -> jax.Array:
        first = start + loops.tile_start(number, tile, size)
        values = load(first, tile)
        out_ref[pl.ds(first, tile)] = shortcut.function(values)
        return unusual | shortcut.needs_general(values)

    def redo(number: jax.Array) -> None:
        @loops.each(0, tile // lanes)
        def _(part: jax.Array) -> None:
            first = start + loops.tile_start(number, tile, size) + part * lanes
            values = load(first, lanes)

            @pl.when(shortcut.needs_general(values).any())
            def _() -> None:
                out_ref[pl.ds(first, lanes)] = function.general(values)

    tiles = loops.count_of(size, tile)

    @loops.each(0, loops.count_of(tiles, _TILES_PER_RUN))
    def _(run: jax.Array) -> None:
        span = loops.span(run, _TILES_PER_RUN, tiles)
        unusual = loops.fold(*span, by_shortcut, jnp.zeros(tile, jnp.bool_))
        pl.when(unusual.any())(lambda: loops.each(*span)(redo))
