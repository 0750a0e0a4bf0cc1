"""The elementwise kernel for CPUs. It takes one array, and a function that has a shortcut."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.map.arithmetic import Pointwise
from jax_ascend_ops.pallas.map.tiling import CpuMapTiling

# The general function is long and seldom runs, so it is compiled for a single vector register.
_GENERAL_LANES = 8
_TILES_PER_RUN = 32
_TABLE_SIZE = 2**16  # One entry for each 16-bit pattern.
_TABLE_ENTRIES_PER_BLOCK = 2**12
_LOOKUPS_PER_STEP = 8


def map_tiles(
    function: Pointwise, dtype: np.dtype, tiling: CpuMapTiling, x: jax.Array
) -> jax.Array:
    """`function` of each element of `x`, as a flat array of `dtype`.

    As in XLA, products and sums may be fused into multiply-adds.
    """
    blocks = x.size // tiling.block

    def span_of(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = block * np.int32(tiling.block)
        return start, lax.select(block == blocks - 1, x.size - start, np.int32(tiling.block))

    def compute(block: jax.Array, x_ref: jax.Ref, y_ref: jax.Ref, table_ref: None) -> None:
        def load(first: jax.Array, lanes: int) -> jax.Array:
            return x_ref[pl.ds(first, lanes)]

        _apply(function, tiling.tile, load, y_ref, *span_of(block))

    def fill_table(block: jax.Array, x_ref: jax.Ref, y_ref: jax.Ref, table_ref: jax.Ref) -> None:
        def values_from(first: jax.Array, lanes: int) -> jax.Array:
            bits = (first + lax.iota(jnp.int32, lanes)).astype(jnp.uint16)
            return lax.bitcast_convert_type(bits, x.dtype)

        start, size = block * _TABLE_ENTRIES_PER_BLOCK, np.int32(_TABLE_ENTRIES_PER_BLOCK)
        _apply(function, tiling.tile, values_from, table_ref, start, size)

    def look_up(block: jax.Array, x_ref: jax.Ref, y_ref: jax.Ref, table_ref: jax.Ref) -> None:
        count, (start, size) = min(_LOOKUPS_PER_STEP, tiling.tile), span_of(block)

        @loops.each(0, loops.count_of(size, count))
        def _(step: jax.Array) -> None:
            window = pl.ds(start + loops.tile_start(step, count, size), count)
            source, target = x_ref.at[window], y_ref.at[window]
            for k in range(count):
                bits = lax.bitcast_convert_type(source[k], jnp.uint16)
                target[k] = table_ref[bits.astype(jnp.int32)]

    stages, table = [Stage(compute, range(blocks))], None
    if tiling.strategy == "lookup":
        table = jax.ShapeDtypeStruct((_TABLE_SIZE,), dtype)
        filling = Stage(fill_table, range(_TABLE_SIZE // _TABLE_ENTRIES_PER_BLOCK))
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
    out_ref: jax.Ref,
    start: jax.Array,
    size: loops.Index,
) -> None:
    """Stores the function of the `size` elements from `start` on. They must fill at least one tile.

    Each run of tiles first gets the shortcut, in a tight loop that has all the registers. If an
    element of the run needs the general function, the vectors that hold one are computed again.

    Args:
        load: `load(first, count)` gives the inputs from position `first` on.
    """
    shortcut, lanes = function.shortcut, min(tile, _GENERAL_LANES)
    assert shortcut is not None

    def apply_shortcut(tile_index: jax.Array, needs_general: jax.Array) -> jax.Array:
        first = start + loops.tile_start(tile_index, tile, size)
        values = load(first, tile)
        out_ref[pl.ds(first, tile)] = shortcut.function(values)
        return needs_general | shortcut.needs_general(values)

    def repair_tile(tile_index: jax.Array) -> None:
        @loops.each(0, tile // lanes)
        def _(part: jax.Array) -> None:
            first = start + loops.tile_start(tile_index, tile, size) + part * lanes
            values = load(first, lanes)

            @pl.when(shortcut.needs_general(values).any())
            def _() -> None:
                out_ref[pl.ds(first, lanes)] = function.general(values)

    tiles = loops.count_of(size, tile)  # type: ignore[arg-type]

    @loops.each(0, loops.count_of(tiles, _TILES_PER_RUN))
    def _(run: jax.Array) -> None:
        span = loops.span(run, _TILES_PER_RUN, tiles)
        needs_general = loops.fold(*span, apply_shortcut, jnp.zeros(tile, jnp.bool_))
        pl.when(needs_general.any())(lambda: loops.each(*span)(repair_tile))
