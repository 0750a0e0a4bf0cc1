"""Scratch that belongs to one block."""

import jax
import numpy.typing as npt

from jax_ascend_ops.pallas.tiling import round_up


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> jax.Ref:
    return jax.empty_ref(jax.ShapeDtypeStruct(shape, dtype))


def padded_rows(rows: int, width: int, dtype: npt.DTypeLike) -> jax.Ref:
    """Rows of 32-bit elements, with room for whole register tiles beyond `width`.

    A row takes an odd number of cache lines, so that a column is spread over all the cache's sets.
    """
    return empty((rows, round_up(width, 32) + 16), dtype)
