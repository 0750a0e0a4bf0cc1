"""The arithmetic that a caller passes to the kernel that updates rows."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import jax

# An optimiser's state by name. For a table, each array is [V, D] or [V]; for one row, a row or a
# scalar.
Slots: TypeAlias = Mapping[str, jax.Array]


class RowRule(Protocol):
    """Updates one row, or one tile of its columns.

    `weights` and `gradient` are float32 or float64. `scalars` is a pytree of the step's numbers,
    which the kernel passes on without looking inside.
    """

    @property
    def needs_mean(self) -> bool:
        """Whether `update` needs the mean of `averaged` over the whole row."""

    def averaged(self, weights: jax.Array, gradient: jax.Array) -> jax.Array: ...

    def update(
        self,
        weights: jax.Array,
        gradient: jax.Array,
        slots: Slots,
        mean: jax.Array | None,
        scalars: Any,
    ) -> tuple[jax.Array, Slots]:
        """The new weights and state. A scalar of the state must not depend on the tile."""


class Rounding(Protocol):
    def __call__(
        self, weights: jax.Array, row: jax.Array, columns: jax.Array, scalars: Any
    ) -> jax.Array:
        """Converts new weights to the table's dtype, given their int32 row and columns."""
