"""Loads and stores of one `ColumnTiles` tile of a row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives
from jax_ascend_ops.pallas.backends.cpu.tiling import ColumnTiles
from jax_ascend_ops.pallas.compat import pl


def _first_column(tiles: ColumnTiles, tile: Any) -> Any:
    return 0 if tiles.count == 1 else loops.tile_start(tile, tiles.columns, tiles.width)


def _pieces(tiles: ColumnTiles, tile: Any) -> list[Any]:
    first, half = _first_column(tiles, tile), tiles.lanes // 2
    if tiles.columns == tiles.lanes:
        return [pl.ds(first, tiles.lanes)]
    return [pl.ds(first, half), pl.ds(first + (tiles.columns - half), half)]


def load(tiles: ColumnTiles, ref: Any, row: Any, tile: Any) -> jax.Array:
    """[lanes]."""
    return lax.concatenate([ref[row, piece] for piece in _pieces(tiles, tile)], 0)


def store(tiles: ColumnTiles, ref: Any, row: Any, tile: Any, lanes: jax.Array) -> None:
    for number, piece in enumerate(_pieces(tiles, tile)):
        part = lax.slice(lanes, (number * piece.size,), ((number + 1) * piece.size,))
        ref[row, piece] = part.astype(ref.dtype)


def prefetch(tiles: ColumnTiles, ref: Any, row: Any, tile: Any) -> None:
    primitives.prefetch(ref.at[row, pl.ds(_first_column(tiles, tile), tiles.columns)])


def without_repeats(tiles: ColumnTiles, tile: Any, lanes: jax.Array) -> jax.Array:
    """`lanes` with zeros for each column that an earlier lane or tile holds, ready to be summed."""
    half = tiles.lanes // 2
    columns = np.arange(tiles.lanes, dtype=np.int32)
    if tiles.columns != tiles.lanes:
        columns[half:] -= tiles.lanes - tiles.columns
        columns[half:][columns[half:] < half] = -1
    elif tiles.width % tiles.columns == 0:
        return lanes
    overlap = tile * np.int32(tiles.columns) - _first_column(tiles, tile)
    return jnp.where(columns >= overlap, lanes, 0)
