"""Ragged bags as groups of a fixed size, which XLA can compile."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import Bags, count_reached
from jax_ascend_ops.core.indexing import int32, iota, take


class Picked(NamedTuple):
    """Some positions of each of several groups or bags.

    Attributes:
        rows: int32 [count, size], the rows to fold; negative where there is none.
        scales: [count, size], or None.
        starts: [count], the position of the first column.
        owners: [count], the bag of each; None if there is one entry for each bag.
    """

    rows: jax.Array
    scales: jax.Array | None
    starts: jax.Array
    owners: Any


class Groups(NamedTuple):
    """Each bag cut into whole groups of `size` positions, after a head of fewer than that.

    Attributes:
        lists: The indices, negative where unusable, and any scales; padded by one group.
        firsts: [B + 1], the first group of each bag, then the number of groups in use.
    """

    size: int
    lists: Any
    bounds: jax.Array
    firsts: jax.Array

    @classmethod
    def cut(cls, bags: Bags, size: int) -> "Groups":
        lists = jax.tree.map(lambda x: jnp.pad(x, (0, size)), (bags.indices, bags.scales))
        ends = jnp.cumsum(lax.div(jnp.diff(bags.bounds), int32(size)), dtype=jnp.int32)
        return cls(size, lists, bags.bounds, jnp.pad(ends, (1, 0)))

    def heads(self) -> Picked:
        starts, lengths = self.bounds[:-1], lax.rem(jnp.diff(self.bounds), int32(self.size))
        rows, scales = self._windows(starts, self.size - 1)
        rows = jnp.where(iota(self.size - 1)[None] < lengths[:, None], rows, -1)
        return Picked(rows, scales, starts, None)

    def bodies(self, count: Any) -> Picked:
        """The first `count` groups. Those that are not in use have the owner B."""
        owners = count_reached(self.firsts[1:], count)
        starts = iota(count) * self.size + take((self.bounds - self.firsts * self.size)[1:], owners)
        starts = jnp.where(iota(count) < self.firsts[-1], starts, 0)  # whose rows stay in cache
        rows, scales = self._windows(starts, self.size)
        return Picked(rows, scales, starts, owners)

    def _windows(self, starts: jax.Array, size: int) -> Any:
        layout = lax.GatherDimensionNumbers((1,), (), (0,))
        return jax.tree.map(
            lambda x: lax.gather(x, starts[:, None], layout, (size,), mode="clip"), self.lists
        )
