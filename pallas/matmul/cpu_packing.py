"""Copies parts of a matmul's operands into the form in which the register tile reads them.

Floats become float32. Two int8 that are neighbours along K become the halves of one int32. Either
is a *word*.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, transposes
from jax_ascend_ops.pallas.compat import pl

_ROWS_AHEAD = 16  # How far ahead of the row of x2 that is being packed its rows are prefetched.


def _words_along(line: Any, first_term: jax.Array, words: Any) -> jax.Array:
    """The `pl.ds` of `words` from a line along K, counted from `first_term`."""
    if line.dtype != np.int8:
        return line[pl.ds(first_term + words.start, words.size)].astype(jnp.float32)
    terms = line[pl.ds(first_term + 2 * words.start, 2 * words.size)].astype(jnp.int16)
    return lax.bitcast_convert_type(terms.reshape(-1, 2), jnp.int32)


def _words_across(matrix: Any, first_term: jax.Array, word: jax.Array, others: Any) -> jax.Array:
    """One word for each of the `others` of a matrix [K, others]."""
    if matrix.dtype != np.int8:
        return matrix[first_term + word, others].astype(jnp.float32)
    low, high = (matrix[first_term + 2 * word + k, others].astype(jnp.int32) for k in (0, 1))
    return (low & 0xFFFF) | (high << 16)


def pack_rows(
    x1: Any, first_row: jax.Array, first_term: jax.Array, packed: Any, *, transposed: bool
) -> None:
    """Fills `packed` [rows, words] from x1 [M, K], or [K, M]. Rows past the end repeat the last."""
    (rows, words), count = packed.shape, x1.shape[transposed]

    @loops.each(0, rows)
    def _(k: jax.Array) -> None:
        row = loops.clamp(first_row + k, count)

        def copy(strip: Any) -> None:
            line = x1.at[:, row] if transposed else x1.at[row]
            packed[k, strip] = _words_along(line, first_term, strip)

        loops.for_strips(words, copy)


def pack_panels(
    x2: Any,
    first_column: Callable[[jax.Array], jax.Array],
    count: jax.Array,
    first_term: jax.Array,
    panels: Any,
    *,
    transposed: bool,
) -> None:
    """Fills the first `count` of `panels` [panels, words, columns] from x2 [K, N], or [N, K].

    Args:
        first_column: Where in x2 a panel starts, given its number.
    """
    (_, words, columns), terms = panels.shape, 2 if x2.dtype == np.int8 else 1

    def copy_word(word: jax.Array) -> None:
        @loops.each(0, count)
        def _(panel: jax.Array) -> None:
            own = pl.ds(first_column(panel), columns)
            for k in range(terms):
                later = first_term + (word + _ROWS_AHEAD) * terms + k
                primitives.prefetch(x2.at[loops.clamp(later, x2.shape[0]), own])
            panels[panel, word] = _words_across(x2, first_term, word, own)

    def copy_columns(panel: jax.Array) -> None:
        first = first_column(panel)

        def read(column: jax.Array, strip: Any) -> jax.Array:
            later = loops.clamp(first + column + _ROWS_AHEAD, x2.shape[0])
            primitives.prefetch(x2.at[later, pl.ds(first_term + strip.start * terms, 1)])
            return _words_along(x2.at[first + column], first_term, strip)

        transposes.store_columns(panels.at[panel], read)

    if transposed:
        loops.each(0, count)(copy_columns)
    else:
        loops.each(0, words)(copy_word)
