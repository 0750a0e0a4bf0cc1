"""The forms in which kernels are given their arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax


class Pointwise(NamedTuple):
    """An elementwise function that keeps the dtype, with a shortcut that serves most tiles.

    Attributes:
        general: Right for every element.
        usual: Gives the same wherever `is_unusual` is false.
    """

    general: Callable[[jax.Array], jax.Array]
    usual: Callable[[jax.Array], jax.Array]
    is_unusual: Callable[[jax.Array], jax.Array]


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

    def finish(self, state: Any) -> tuple[jax.Array, ...]:
        """The bag's output rows, each of a 32-bit dtype."""


class Quantising(Protocol):
    """Turns groups of float32 elements into codes and a scale. Everything else is int32."""

    @property
    def group(self) -> int | None:
        """Consecutive elements that share a scale; None for the whole row."""

    def measure(self, x: jax.Array) -> jax.Array:
        """Elementwise, and 0 for 0. The maximum over a group is its peak."""

    def scale(self, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Elementwise: the bits of the scale to store, and the factor for `codes`."""

    def codes(self, x: jax.Array, factor: jax.Array) -> jax.Array:
        """Elementwise: the codes."""


class Epilogue(Protocol):
    """What becomes of a tile of a matrix product."""

    def __call__(self, product: jax.Array, *sides: jax.Array) -> Sequence[jax.Array]:
        """The results' tiles, from the float32 sums and the side operands, all of one shape."""
