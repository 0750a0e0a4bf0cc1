"""The arithmetic that a caller passes to the bag kernels."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import jax
import numpy as np

# A pytree of arrays that holds a bag's running result. Kernels carry it without looking inside.
State = TypeVar("State")
# A pytree of int32 arrays that holds what a GPU has learnt from a bag's indices alone.
Tally = TypeVar("Tally")
# `(rows, scalars) -> ` the float32 row that one position adds to the table's gradient. The kernel
# loads one row and one scalar from each of the arrays that it was given for them; None stays None.
# A GPU kernel passes each scalar as a tile of the rows' shape.
GradientTerm: TypeAlias = Callable[
    [Sequence[jax.Array | None], Sequence[jax.Array | None]], jax.Array
]


class Packing(Protocol):
    """A quantised table, whose rows are bytes: the codes, then a scale and then a bias."""

    @property
    def codes_per_byte(self) -> int: ...

    @property
    def scale_dtype(self) -> np.dtype:
        """The dtype of the scale and of the bias."""

    def decode(self, code_bytes: jax.Array, scale: jax.Array, bias: jax.Array) -> list[jax.Array]:
        """Takes bytes as int32, and float32 factors. Result k is the k-th element of each byte."""

    def dequantise(self, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        """The elements of codes that are already float32."""


class Pooling(Protocol[State]):
    """Reduces the rows of one bag, in position order, to one or more output rows."""

    def start(self, zeros: jax.Array) -> State:
        """The state of an empty bag, given a float32 row of zeros."""

    def add(
        self,
        state: State,
        row: jax.Array,
        *,
        index: jax.Array,
        position: jax.Array,
        weight: jax.Array | None,
        in_bag: jax.Array | bool,
    ) -> State:
        """Adds one float32 row to the bag. The keyword arguments are scalars.

        Args:
            index: The index at `position`, not clamped. If it is outside the table, `row` is an
                arbitrary row.
            weight: The per-sample weight, if there is one.
            in_bag: False if the kernel has run past the end of the bag.
        """

    def compensate(self, state: State) -> State:
        """A Kahan step. Kernels call it every few rows, so that long sums stay accurate."""

    def finish(self, state: State) -> tuple[jax.Array, ...]:
        """The bag's output rows, each of a 32-bit dtype."""


class MergeablePooling(Pooling[State], Protocol[State]):
    """A `Pooling` that can pool the segments of a bag separately. It also accepts float64 rows."""

    def resume(self, zeros: jax.Array) -> State:
        """Like `start`, for a segment that follows at least one row that is not padding."""

    def is_empty(self, state: State) -> jax.Array:
        """Whether every row since `start` was padding."""

    def merge(self, state: State, following: State) -> State:
        """Combines `state` with that of the next segment, which began with `resume`."""


class LanePooling(Protocol[State, Tally]):
    """`Pooling` for a GPU, where the lanes that share a row also share the work on its index.

    One lane screens each index, and the lanes' tallies are combined at the end of the bag. The
    arrays of one call all have the same shape.
    """

    @property
    def is_sum(self) -> bool:
        """If not, `finish` needs the bag's first row."""

    def screen(
        self, index: jax.Array, position: jax.Array, in_bag: jax.Array
    ) -> tuple[jax.Array, Tally]:
        """The row to load for an index, or -1 to skip it, and the tally of that index."""

    def combine(self, a: Tally, b: Tally) -> Tally:
        """The tally of the indices of both, which may come in either order."""

    def first_position(self, tally: Tally) -> jax.Array:
        """Of the first index that is not padding. It is outside the indices if there is none."""

    def start(self, zeros: jax.Array) -> State:
        """The state of an empty bag, given float32 zeros."""

    def add(self, state: State, row: jax.Array, position: jax.Array, is_kept: jax.Array) -> State:
        """Adds a float32 row, which follows all that the state holds. One not kept is arbitrary."""

    def compensate(self, state: State) -> State:
        """A Kahan step."""

    def as_row(self, state: State) -> tuple[jax.Array, ...]:
        """A row and, if an argmax is wanted, its positions. Adding it adds all that it pooled."""

    def finish(
        self, state: State, tally: Tally, first: tuple[jax.Array, jax.Array] | None
    ) -> tuple[jax.Array, ...]:
        """The bag's 32-bit output rows. `first` is its first row, and whether that was loaded."""
