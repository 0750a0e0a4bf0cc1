"""The interface through which the cache write's kernels receive their arithmetic."""

from typing import Protocol

import jax


class Quantising(Protocol):
    """Quantises groups of float32 elements to codes and one scale for each group.

    A kernel calls the three methods in order. All are elementwise, and all return int32: the
    kernel does the one reduction, a maximum over each group, in the way that suits its device.
    """

    @property
    def group(self) -> int | None:
        """How many consecutive elements share a scale, or None if the whole key does."""

    def magnitude_bits(self, x: jax.Array) -> jax.Array:
        """The bits of |x|, or 0 for an element that must not affect the scale.

        Their maximum over a group is its `amax`. Zeros give 0, so they can serve as padding.
        """

    def scale_and_factor(self, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The bits of the scale to store, and the factor to pass to `codes`."""

    def codes(self, x: jax.Array, factor: jax.Array) -> jax.Array:
        """The code of each element, given its group's factor."""


class Shortcut(Quantising, Protocol):
    """A cheaper `Quantising` that gives the same bytes for most groups. The GPU kernel takes one.

    Only the low byte of each of its codes counts, and they may be int8.
    """

    def table(self) -> jax.Array | None:
        """If there is one, `codes` returns indices into this uint8 vector, which has the codes."""

    def needs_general(self, amax: jax.Array) -> jax.Array:
        """Whether the scale or the codes may be wrong for a group with this `amax`."""
