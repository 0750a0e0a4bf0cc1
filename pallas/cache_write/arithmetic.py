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
