"""Loads and stores of one `ColumnTiles` tile of a row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.backends.cpu.tiling import ColumnTiles
from jax_ascend_ops.pallas.compat import pl


def _first_column(tiles: ColumnTiles, tile: Index) -> Any:
    return 0 if tiles.count == 1 else loops.tile_start(tile, tiles.columns, tiles.width)


def _pieces(tiles: ColumnTiles, tile: Index) -> list[Any]:
    first, half = _first_column(tiles, tile), tiles.lanes // 2
    if tiles.columns == tiles.lanes:
        return [pl.ds(first, tiles.lanes)]
    return [pl.ds(first, half), pl.ds(first + (tiles.columns - half), half)]


def load(tiles: ColumnTiles, ref: jax.Ref, row: Index, tile: Index) -> jax.Array:
    """One tile of `ref[row]`, as a vector of `tiles.lanes` elements."""
    return lax.concatenate([ref[row, piece] for piece in _pieces(tiles, tile)], 0)


def store(tiles: ColumnTiles, ref: jax.Ref, row: Index, tile: Index, lanes: jax.Array) -> None:
    for number, piece in enumerate(_pieces(tiles, tile)):
        part = lax.slice(lanes, (number * piece.size,), ((number + 1) * piece.size,))
        ref[row, piece] = part.astype(ref.dtype)


def column_numbers(tiles: ColumnTiles, tile: Index) -> jax.Array:
    """int32 [lanes]: the column that each lane of a tile holds."""
    columns = np.arange(tiles.lanes, dtype=np.int32)
    if tiles.columns != tiles.lanes:
        columns[tiles.lanes // 2 :] -= tiles.lanes - tiles.columns
    return jnp.asarray(columns) + _first_column(tiles, tile)


def store_once(tiles: ColumnTiles, ref: jax.Ref, row: Index, tile: Index, lanes: jax.Array) -> None:
    """`store` for an update in place. It keeps the columns that the tile before has updated."""
    if tiles.width % tiles.columns:
        is_new = column_numbers(tiles, tile) >= tile * np.int32(tiles.columns)
        lanes = lax.select(is_new, lanes, load(tiles, ref, row, tile))
    store(tiles, ref, row, tile, lanes)


def prefetch(tiles: ColumnTiles, ref: jax.Ref, row: Index, tile: Index) -> None:
    primitives.prefetch(ref.at[row, pl.ds(_first_column(tiles, tile), tiles.columns)])


def without_repeats(tiles: ColumnTiles, tile: Index, lanes: jax.Array) -> jax.Array:
    """Zeroes the columns that an earlier lane or tile also holds, so a sum counts each once."""
    half = tiles.lanes // 2
    columns = np.arange(tiles.lanes, dtype=np.int32)
    if tiles.columns != tiles.lanes:
        columns[half:] -= tiles.lanes - tiles.columns
        columns[half:][columns[half:] < half] = -1
    elif tiles.width % tiles.columns == 0:
        return lanes
    overlap = tile * np.int32(tiles.columns) - _first_column(tiles, tile)
    return jnp.where(columns >= overlap, lanes, 0)
