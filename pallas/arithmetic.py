"""The forms in which kernels are given their arithmetic."""

from typing import Any, Protocol

import jax


class Pooling(Protocol):
    """Folds the rows of one bag, in position order, into one or more output rows."""

    def start(self, zeros: jax.Array) -> Any:
        """The state of an empty bag, given a float32 row of zeros."""

    def add(
        self,
        state: Any,
        row: jax.Array,
        *,
        index: jax.Array,
        position: jax.Array,
        scale: jax.Array | None,
        in_bag: jax.Array | bool,
    ) -> Any:
        """Takes in one float32 row.

        The keywords are scalars. `index` is as the caller gave it: if it lies outside the table,
        `row` is some other row. A kernel may run past the end of a bag, with `in_bag` false.
        """

    def settle(self, state: Any) -> Any:
        """Called after every few rows, so that the error of a sum does not grow with its length."""

    def finish(self, state: Any) -> tuple[jax.Array, ...]:
        """The bag's output rows, each of a 32-bit dtype."""


class MergeablePooling(Pooling, Protocol):
    """A `Pooling` whose bags can be pooled in segments. Its rows may be float64 too."""

    def resume(self, zeros: jax.Array) -> Any:
        """Like `start`, for a segment that comes after at least one kept row."""

    def is_empty(self, state: Any) -> jax.Array:
        """Whether no row has been kept since `start`."""

    def merge(self, state: Any, following: Any) -> Any:
        """Takes in the state of the next segment, which began with `resume`."""
