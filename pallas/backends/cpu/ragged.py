"""Which positions belong to which bag, inside a kernel body."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops


class Bounds(NamedTuple):
    """The boundaries of `bags` consecutive bags in a list of `positions` indices.

    Attributes:
        ref: int32 [bags + 1], not decreasing and within [0, positions]. None if all bags have one
            length and cover every position.
    """

    ref: Any
    bags: int
    positions: int

    def result_row(self, bag: jax.Array, features: int) -> jax.Array:
        """The row of y for `bag`, if the bags are ordered by feature and y's rows by sample."""
        if features == 1:
            return bag
        samples = np.int32(self.bags // features)
        return lax.rem(bag, samples) * np.int32(features) + lax.div(bag, samples)

    def start(self, bag: jax.Array) -> jax.Array:
        """The first position of `bag`. For `bag == bags`, the end of the last one."""
        return bag * np.int32(self.positions // self.bags) if self.ref is None else self.ref[bag]

    def bag_at(self, position: jax.Array) -> jax.Array:
        """The bag that holds `position`: -1 before the first bag, and `bags` after the last."""
        if self.ref is None:
            return lax.div(position, np.int32(self.positions // self.bags))
        return loops.lower_bound(self.bags + 1, lambda bag: self.ref[bag] > position) - 1

    def is_bag(self, bag: jax.Array) -> jax.Array:
        return (bag >= 0) & (bag < self.bags)

    def for_each_position(
        self, start: jax.Array, stop: jax.Array, visit: Callable[[jax.Array, jax.Array], None]
    ) -> None:
        """Calls `visit(position, bag_at(position))` for each position from `start` to `stop`."""

        def visit_bag(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first, bag = state
            end = lax.min(self.start(loops.clamp(bag + 1, self.bags + 1)), stop)
            end = lax.select(bag < self.bags, end, stop)
            loops.each(first, end)(lambda position: visit(position, bag))
            return end, bag + 1

        lax.while_loop(lambda state: state[0] < stop, visit_bag, (start, self.bag_at(start)))
