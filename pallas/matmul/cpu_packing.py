"""Copies parts of a matmul's operands into the form in which the register tile reads them.

Floats become float32. Two int8 that are neighbours along K become the halves of one int32, or four
become its bytes. Each of these is a *word*, of so many `terms`.

VNNI multiplies unsigned bytes by signed ones. So in words of four terms x1 is stored as x1 + 128,
and the product is too large by 128 times the sums of x2's columns, which `offset_sums` gives.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives, product, scratch, transposes
from jax_ascend_ops.pallas.compat import pl

_ROWS_AHEAD = 16  # How far ahead of the row of x2 that is being packed its rows are prefetched.
_SIGN_BITS = np.uint32(0x80808080).view(np.int32)  # Flipping its sign bit adds 128 to a byte.


def _words_along(line: Any, first_term: jax.Array, words: Any, terms: int) -> jax.Array:
    """The `pl.ds` of `words` from a line along K, counted from `first_term`."""
    if terms == 1:
        return line[pl.ds(first_term + words.start, words.size)].astype(jnp.float32)
    values = line[pl.ds(first_term + terms * words.start, terms * words.size)]
    return lax.bitcast_convert_type(
        values.astype(f"int{32 // terms}").reshape(-1, terms), jnp.int32
    )


def _words_across(matrix: Any, first_term: jax.Array, others: Any, terms: int) -> jax.Array:
    """The word that starts at `first_term`, for each of the `others` of a matrix [K, others]."""
    if terms == 1:
        return matrix[first_term, others].astype(jnp.float32)
    bits, values = 32 // terms, [matrix[first_term + k, others] for k in range(terms)]
    fields = [(x.astype(jnp.int32) & (2**bits - 1)) << (bits * k) for k, x in enumerate(values)]
    return functools.reduce(operator.or_, fields)


def pack_rows(
    x1: Any,
    first_row: jax.Array,
    first_term: jax.Array,
    packed: Any,
    *,
    transposed: bool,
    terms: int,
) -> None:
    """Fills `packed` [rows, words] from x1 [M, K], or [K, M]. Rows past the end repeat the last."""
    (rows, words), count = packed.shape, x1.shape[transposed]

    @loops.each(0, rows)
    def _(k: jax.Array) -> None:
        row = loops.clamp(first_row + k, count)

        def copy(strip: Any) -> None:
            line = x1.at[:, row] if transposed else x1.at[row]
            values = _words_along(line, first_term, strip, terms)
            packed[k, strip] = values ^ _SIGN_BITS if terms == 4 else values

        loops.for_strips(words, copy)


def pack_panels(
    x2: Any,
    first_column: Callable[[jax.Array], jax.Array],
    count: jax.Array,
    first_term: jax.Array,
    panels: Any,
    *,
    transposed: bool,
    terms: int,
) -> None:
    """Fills the first `count` of `panels` [panels, words, columns] from x2 [K, N], or [N, K].

    Args:
        first_column: Where in x2 a panel starts, given its number.
    """
    _, words, columns = panels.shape

    def copy_word(word: jax.Array) -> None:
        @loops.each(0, count)
        def _(panel: jax.Array) -> None:
            own = pl.ds(first_column(panel), columns)
            for k in range(terms):
                later = first_term + (word + _ROWS_AHEAD) * terms + k
                primitives.prefetch(x2.at[loops.clamp(later, x2.shape[0]), own])
            panels[panel, word] = _words_across(x2, first_term + terms * word, own, terms)

    def copy_columns(panel: jax.Array) -> None:
        first = first_column(panel)

        def read(column: jax.Array, strip: Any) -> jax.Array:
            later = loops.clamp(first + column + _ROWS_AHEAD, x2.shape[0])
            primitives.prefetch(x2.at[later, pl.ds(first_term + strip.start * terms, 1)])
            return _words_along(x2.at[first + column], first_term, strip, terms)

        transposes.store_columns(panels.at[panel], read)

    if transposed:
        loops.each(0, count)(copy_columns)
    else:
        loops.each(0, words)(copy_word)


def offset_sums(panel: Any, first_word: loops.Index) -> jax.Array:
    """What the offset of x1 adds to each row of its product with `panel[first_word:]`."""
    words = panel.shape[0]
    offsets: Any = scratch.empty((1, words), jnp.int32)
    loops.for_strips(words, lambda strip: offsets.set(jnp.full(strip.size, _SIGN_BITS), (0, strip)))
    return product.multiply(offsets.at[:], panel, start=first_word, of_bytes=True)[0]
