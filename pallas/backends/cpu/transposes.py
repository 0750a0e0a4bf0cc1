"""Transposes 32-bit elements on their way into scratch, eight by eight in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.compat import pl

_SIDE = 8


def _interleave(x: jax.Array, y: jax.Array, order: Sequence[int]) -> list[jax.Array]:
    """Two vectors from two, by permuting the axes [vector, half, pair, element]."""
    mixed = lax.transpose(lax.reshape(lax.concatenate([x, y], 0), (2, 2, 2, 2)), order)
    flat = lax.reshape(mixed, (2 * _SIDE,))
    return [lax.slice(flat, (start,), (start + _SIDE,)) for start in (0, _SIDE)]


def _transposed(rows: list[jax.Array]) -> list[jax.Array]:
    """Each of these 24 shuffles is one instruction of AVX2. LLVM does not find them by itself."""
    for distance, order in ((1, (2, 1, 3, 0)), (2, (2, 1, 0, 3)), (4, (1, 0, 2, 3))):
        for first in (k for k in range(_SIDE) if not k & distance):
            pair = rows[first], rows[first + distance]
            rows[first], rows[first + distance] = _interleave(*pair, order)
    return [rows[k] for k in (0, 2, 1, 3, 4, 6, 5, 7)]


def store_columns(target: Any, read: Callable[[jax.Array, Any], jax.Array]) -> None:
    """Sets `target[rows, column] = read(column, rows)` for all of it. `rows` is a `pl.ds`."""
    rows, columns = target.shape
    if min(rows, columns) < _SIDE:

        def store_column(column: jax.Array) -> None:
            loops.for_strips(rows, lambda strip: target.set(read(column, strip), (strip, column)))

        loops.each(0, columns)(store_column)
        return

    @loops.each(0, loops.count_of(columns, _SIDE))
    def _(column_tile: jax.Array) -> None:
        @loops.each(0, loops.count_of(rows, _SIDE))
        def _(row_tile: jax.Array) -> None:
            row = loops.tile_start(row_tile, _SIDE, rows)
            column = loops.tile_start(column_tile, _SIDE, columns)
            square = [read(column + k, pl.ds(row, _SIDE)) for k in range(_SIDE)]
            for k, values in enumerate(_transposed(square)):
                target[row + k, pl.ds(column, _SIDE)] = values
