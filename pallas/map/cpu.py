"""An elementwise function of one array on a CPU, for a function that has a shortcut."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.arithmetic import Pointwise
from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.map.tiling import CpuMapTiling

_RARE_LANES = 8  # the general form is long and seldom runs, so it is compiled for one register
_VALUES = 2**16
_VALUES_PER_BLOCK = 2**12
_LOOKUPS_PER_STEP = 8


def map_tiles(function: Pointwise, dtype: Any, tiling: CpuMapTiling, x: jax.Array) -> jax.Array:
    """`function` of each element of `x`, as a flat array of `dtype`.

    Its products and sums may be fused, as they are by XLA.
    """
    blocks = x.size // tiling.block

    def for_each_tile(block: jax.Array, tile: int, visit: Callable[[jax.Array], None]) -> None:
        start = block * np.int32(tiling.block)
        size = lax.select(block == blocks - 1, x.size - start, np.int32(tiling.block))
        tiles = loops.count_of(size, tile)
        loops.each(0, tiles)(lambda number: visit(start + loops.tile_start(number, tile, size)))

    def compute(block: jax.Array, x_ref: Any, y_ref: Any, table_ref: None) -> None:
        def load(first: jax.Array, lanes: int) -> jax.Array:
            return x_ref[pl.ds(first, lanes)]

        for_each_tile(
            block, tiling.tile, functools.partial(_apply, function, tiling.tile, load, y_ref)
        )

    def fill_table(block: jax.Array, x_ref: Any, y_ref: Any, table_ref: Any) -> None:
        def values_from(first: jax.Array, lanes: int) -> jax.Array:
            bits = (first + lax.iota(jnp.int32, lanes)).astype(jnp.uint16)
            return lax.bitcast_convert_type(bits, x.dtype)

        @loops.each(0, _VALUES_PER_BLOCK // tiling.tile)
        def _(number: jax.Array) -> None:
            first = block * _VALUES_PER_BLOCK + number * tiling.tile
            _apply(function, tiling.tile, values_from, table_ref, first)

    def look_up(block: jax.Array, x_ref: Any, y_ref: Any, table_ref: Any) -> None:
        count = min(_LOOKUPS_PER_STEP, tiling.tile)

        def look_up_some(first: jax.Array) -> None:
            source, target = (ref.at[pl.ds(first, count)] for ref in (x_ref, y_ref))
            for k in range(count):
                bits = lax.bitcast_convert_type(source[k], jnp.uint16)
                target[k] = table_ref[bits.astype(jnp.int32)]

        for_each_tile(block, count, look_up_some)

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
    first: jax.Array,
) -> None:
    """Stores the function of `load(first, tile)`, by its shortcut if that serves the whole tile."""
    values, shortcut, lanes = load(first, tile), function.shortcut, min(tile, _RARE_LANES)
    assert shortcut is not None
    out_ref[pl.ds(first, tile)] = shortcut.usual(values)

    @pl.when(shortcut.is_unusual(values).any())
    def _() -> None:
        @loops.each(0, tile // lanes)
        def _(part: jax.Array) -> None:
            at = first + part * lanes
            out_ref[pl.ds(at, lanes)] = function.general(load(at, lanes))
