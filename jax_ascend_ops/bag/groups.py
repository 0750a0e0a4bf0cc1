"""Ragged bags as groups of a fixed size, which XLA can compile, and runs of partial results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import Bags, count_reached
from jax_ascend_ops.core.indexing import int32, iota, take


class Groups(NamedTuple):
    """Each bag cut into whole groups of `size` positions, after a head of fewer than that.

    Attributes:
        owners: The bag of each group; B for the unused groups at the end.
        firsts: [B + 1], the first group of each bag, then the number of groups in use.
        shifts: [B]: group g of bag b starts at position g * size + shifts[b].
        heads: [B], the length of each head.
    """

    size: int
    owners: jax.Array
    firsts: jax.Array
    shifts: jax.Array
    heads: jax.Array

    @classmethod
    def cut(cls, bags: Bags, size: int, *, spare: int) -> "Groups":
        """Cuts 1-D bags, leaving room for at least `spare` unused groups."""
        lengths = jnp.diff(bags.bounds)
        ends = jnp.cumsum(lax.div(lengths, int32(size)), dtype=jnp.int32)
        owners = count_reached(ends, bags.indices.size // size + spare)
        shifts = bags.bounds[1:] - ends * size
        return cls(size, owners, jnp.pad(ends, (1, 0)), shifts, lax.rem(lengths, int32(size)))

    def locate(self, first: Any, count: Any) -> tuple[jax.Array, jax.Array]:
        """The bags and the starting positions of `count` groups from `first`."""
        owners = lax.dynamic_slice_in_dim(self.owners, first, count)
        return owners, (first + iota(count)) * self.size + take(self.shifts, owners)


def merge_runs(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    parts: jax.Array,
    starts: jax.Array,
    stops: jax.Array,
    ends: jax.Array,
) -> jax.Array:
    """Combines each run of consecutive rows of `parts` in a fixed order, without a scatter.

    A scatter would add in any order on a GPU. Here each pass folds rows that are a stride apart and
    then widens the stride, so the passes grow with the logarithm of the longest run.

    Args:
        parts: [rows, D].
        starts, stops: The runs. The result for an empty one is unspecified.
        ends: For each row of `parts`, the stop of its run.
    """
    radix = 8

    def fold(source: jax.Array, heads: jax.Array, limits: jax.Array, stride: Any) -> jax.Array:
        merged = take(source, heads)
        for k in range(1, radix):
            rows = heads + k * stride
            in_run = (rows < limits)[:, None]
            merged = jnp.where(in_run, combine(merged, take(source, rows)), merged)
        return merged

    longest = jnp.max(stops - starts, initial=0)
    parts, stride = lax.while_loop(
        lambda state: state[1] <= lax.div(longest - 1, int32(radix)),
        lambda state: (fold(state[0], iota(ends.shape[0]), ends, state[1]), state[1] * radix),
        (parts, int32(1)),
    )
    return fold(parts, starts, stops, stride)
