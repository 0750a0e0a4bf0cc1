"""Moves columns between y, which is ordered by feature, and the results of single stacks.

Each move is one gather, however many features there are, so that it does not slow compilation.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.tables.layout import Layout, Stack


def join(parts: Sequence[jax.Array], layout: Layout) -> jax.Array:
    """y [B, Σ D], from the [B, features · D] of each stack that a feature reads."""
    y = jnp.concatenate(parts, axis=1)
    stored = np.concatenate([_units_of(stack, layout) for stack in layout.stacks])
    return _take_units(y, np.argsort(stored), layout)


def of_stack(cotangent: jax.Array, stack: Stack, layout: Layout) -> jax.Array:
    """A stack's part of [B, Σ D], as [B · features, D]."""
    part = _take_units(cotangent, _units_of(stack, layout), layout)
    return part.reshape(cotangent.shape[0] * len(stack.features), stack.format.width)


def _unit(layout: Layout) -> int:
    """The longest run of columns that can always be moved together."""
    return math.gcd(*(stack.format.width for stack in layout.stacks if stack.features))


def _units_of(stack: Stack, layout: Layout) -> np.ndarray:
    """The units of y's columns that belong to the stack's features, in order."""
    firsts = layout.column_bounds[list(stack.features)] // _unit(layout)
    units = firsts[:, None] + np.arange(stack.format.width // _unit(layout))
    return units.reshape(-1).astype(np.int32)


def _take_units(y: jax.Array, units: np.ndarray, layout: Layout) -> jax.Array:
    samples, unit = y.shape[0], _unit(layout)
    if (np.diff(units) == 1).all():
        return y[:, int(units[0]) * unit : (int(units[-1]) + 1) * unit]
    by_unit = y.reshape(samples, layout.width // unit, unit)
    taken = by_unit.at[:, units].get(mode="promise_in_bounds", unique_indices=True)
    return taken.reshape(samples, len(units) * unit)
