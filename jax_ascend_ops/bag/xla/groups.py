"""Cuts ragged bags into groups of a fixed size, since XLA needs static shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import Bags, count_at_most
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.types import Extent


class Groups(NamedTuple):
    """G groups of consecutive positions, each within one bag.

    Attributes:
        indices: int32 [G, size]. Negative where there is nothing to pool.
        weights: [G, size], or None.
        starts: [G], the first position of each group.
        segment_ids: [G], the bag of each group, or None if group b belongs to bag b.
    """

    indices: jax.Array
    weights: jax.Array | None
    starts: jax.Array
    segment_ids: jax.Array | None


class GroupedBags(NamedTuple):
    """Each bag as a remainder of (length mod `size`) positions, followed by full groups of `size`.

    Attributes:
        indices, weights: As in `Bags`, but padded with one more group, so that no read is clamped.
        bounds: As in `Bags`.
        group_bounds: [B + 1], the number of full groups before each bag, and then their total.
    """

    size: int
    indices: jax.Array
    weights: jax.Array | None
    bounds: jax.Array
    group_bounds: jax.Array

    @classmethod
    def of(cls, bags: Bags, size: int) -> "GroupedBags":
        indices, bounds, weights = bags.flat()
        indices, weights = jax.tree.map(lambda x: jnp.pad(x, (0, size)), (indices, weights))
        group_stops = jnp.cumsum(lax.div(jnp.diff(bounds), int32(size)), dtype=jnp.int32)
        return cls(size, indices, weights, bounds, jnp.pad(group_stops, (1, 0)))

    def remainders(self) -> Groups:
        """One group for each bag, with the positions before its first full group."""
        starts, lengths = self.bounds[:-1], lax.rem(jnp.diff(self.bounds), int32(self.size))
        indices, weights = self._windows(starts, self.size - 1)
        indices = jnp.where(iota(self.size - 1)[None] < lengths[:, None], indices, -1)
        return Groups(indices, weights, starts, None)

    def full_groups(self, count: Extent) -> Groups:
        """All full groups in order, padded to `count` with groups whose segment id is B."""
        segment_ids = count_at_most(self.group_bounds[1:], count)
        remainders_so_far = (self.bounds - self.group_bounds * self.size)[1:]
        starts = iota(count) * self.size + take(remainders_so_far, segment_ids)
        # The padding groups all read the same rows, which therefore stay in cache.
        starts = jnp.where(iota(count) < self.group_bounds[-1], starts, 0)
        indices, weights = self._windows(starts, self.size)
        return Groups(indices, weights, starts, segment_ids)

    def _windows(self, starts: jax.Array, size: int) -> tuple[jax.Array, jax.Array | None]:
        """The indices and weights at the `size` positions from each of `starts`."""
        dimensions = lax.GatherDimensionNumbers((1,), (), (0,))
        return jax.tree.map(
            lambda x: lax.gather(x, starts[:, None], dimensions, (size,), mode="clip"),
            (self.indices, self.weights),
        )
