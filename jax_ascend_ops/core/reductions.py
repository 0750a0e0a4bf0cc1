"""Reductions written the way that XLA compiles well for a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

# XLA fuses an elementwise producer into a reduction only over rows up to this long. Longer ones
# become a tree of windows, whose input is written out in full first.
_ROW = 32


def any_by_rows(flags: Callable[[int, int], jax.Array], size: int) -> jax.Array:
    """Whether any of `size` flags is set, where `flags(start, stop)` computes a range of them."""
    whole = size - size % _ROW
    found = flags(whole, size).any()
    if whole:
        rows = lax.reduce_or(flags(0, whole).astype(jnp.int32).reshape(-1, _ROW), (1,))
        found |= lax.optimization_barrier(rows).max() > 0
    return found
