"""Reductions written the way that XLA compiles well for a CPU."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

# XLA fuses an elementwise producer into a reduction only over rows up to this long. Longer ones
# become a tree of windows, whose input is written out in full first.
_FUSED_ROW = 32


def any_by_rows(flags: Callable[[int, int], jax.Array], size: int) -> jax.Array:
    """Whether any of `size` flags is set, where `flags(start, stop)` computes a range of them."""
    whole = size - size % _FUSED_ROW
    found = flags(whole, size).any()
    if whole:
        rows = lax.reduce_or(flags(0, whole).astype(jnp.int32).reshape(-1, _FUSED_ROW), (1,))
        found |= lax.optimization_barrier(rows).max() > 0
    return found


def max_of_rows(x: jax.Array) -> jax.Array:
    """The maximum along the last axis, which must be static, fused with the computation of x."""
    whole = x.shape[-1] - x.shape[-1] % _FUSED_ROW
    parts = [x[..., whole:]] * (whole < x.shape[-1])
    if whole:
        groups = x[..., :whole].reshape(*x.shape[:-1], whole // _FUSED_ROW, _FUSED_ROW)
        parts.append(lax.optimization_barrier(groups.max(-1)))
    return functools.reduce(jnp.maximum, (part.max(-1) for part in parts))
