"""The canonical operands of a bag, and what follows from them without reading the table."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bounds import BOUNDS
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32, take
from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.core.operator import Request

Mode = Literal["sum", "mean", "max"]

MAX_POSITIONS = 2**30  # a position and one more bit must fit an int32
NO_POSITION = 2**31 - 1


class Bags(NamedTuple):
    """Which rows each bag pools.

    Attributes:
        indices: int32 [N] or [B, L], of any value.
        bounds: int32 [B + 1], not decreasing and within [0, N]: bag b holds the positions from
            bounds[b] up to bounds[b + 1]. None for 2-D indices.
        scales: The per-sample weights, of the shape of `indices`, or None.
    """

    indices: Any
    bounds: Any
    scales: Any

    @classmethod
    def of(
        cls, indices: Any, offsets: Any, scales: Any, *, include_last_offset: bool, request: Request
    ) -> "Bags":
        """From the public functions' arguments."""
        if indices.ndim == 2:
            return cls(saturate_to_int32(indices), None, scales)
        operands = saturate_to_int32(offsets), int32(indices.shape[0])
        bounds = compute(
            BOUNDS, request.for_step(BOUNDS), *operands, append_end=not include_last_offset
        )
        return cls(saturate_to_int32(indices), bounds, scales)

    @property
    def count(self) -> Any:
        """B."""
        return self.indices.shape[0] if self.bounds is None else self.bounds.shape[0] - 1

    def flat(self) -> "Bags":
        """The same bags with 1-D indices."""
        if self.bounds is not None:
            return self
        bounds = iota(self.count + 1) * int32(self.indices.shape[1])
        scales = None if self.scales is None else self.scales.reshape(-1)
        return Bags(self.indices.reshape(-1), bounds, scales)

    def owners(self) -> jax.Array:
        """int32 [N]: the bag of each position, or -1 outside all bags."""
        positions = self.indices.size
        if self.bounds is None:
            return lax.broadcasted_iota(jnp.int32, self.indices.shape, 0).reshape(-1)
        bag = count_reached(self.bounds, positions) - 1
        return jnp.where(bag < int32(self.count), bag, -1)

    def sizes(self, padding_idx: int | None) -> jax.Array:
        """int32 [B]: how many positions each bag keeps."""
        if padding_idx is None and self.bounds is None:
            return jnp.full(self.count, int32(self.indices.shape[1]))
        if padding_idx is None:
            return jnp.diff(self.bounds)
        kept = self.indices != padding_idx
        if self.bounds is None:
            return kept.sum(1, jnp.int32)
        before = jnp.pad(jnp.cumsum(kept, dtype=jnp.int32), (1, 0))
        return jnp.diff(take(before, self.bounds))

    def spoiled(self, table_rows: Any) -> jax.Array:
        """bool [B]: which bags have an index outside the table."""
        is_bad = classify(self.indices, table_rows, None)[1].astype(jnp.int32)
        return self._replace(indices=is_bad).sizes(padding_idx=0) > 0

    def index_at(self, positions: jax.Array) -> jax.Array:
        """The indices at `positions` [B, k], which lie in their own bag or give any value."""
        if self.bounds is not None or is_empty(*self.indices.shape):
            return take(self.indices.reshape(-1), positions)
        # Row by row, so that bags that are split over devices stay there.
        within = positions - self.starts()[:, None]
        return jnp.take_along_axis(self.indices, within, 1, mode="clip")

    def starts(self) -> jax.Array:
        """int32 [B]: the first position of each bag."""
        if self.bounds is None:
            return iota(self.count) * int32(self.indices.shape[1])
        return self.bounds[:-1]

    def first_kept(self, padding_idx: int | None) -> jax.Array:
        """int32 [B]: the first position that each bag keeps, or -1."""
        first = self.starts()
        if padding_idx is not None:
            kept = self.indices != padding_idx
            if self.bounds is None:
                return jnp.where(kept.any(1), first + lax.argmax(kept, 1, jnp.int32), -1)
            following = jnp.where(kept, iota(kept.size), int32(kept.size))
            first = jnp.maximum(first, take(lax.cummin(following, reverse=True), first))
        return jnp.where(first < self.starts() + self.sizes(None), first, -1)


def pooled_dtype(table_dtype: Any, mode: str, partial: bool) -> Any:
    """A partial sum is not rounded yet."""
    return floats.accumulator_dtype(table_dtype) if partial and mode != "max" else table_dtype


def classify(indices: Any, rows: Any, padding_idx: int | None) -> tuple[jax.Array, jax.Array]:
    """Which indices name a row to pool, and which are bad. Padding is neither."""
    in_table = (indices >= 0) & (indices < int32(rows))
    return (in_table if padding_idx is None else in_table & (indices != padding_idx)), ~in_table


def count_reached(marks: jax.Array, size: Any) -> jax.Array:
    """int32 [size]: for each i, how many of `marks` are at most i. Marks are not negative."""
    return jnp.cumsum(jnp.zeros(size, jnp.int32).at[marks].add(1, mode="drop"), dtype=jnp.int32)


def take_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`take` for a large table, which must not be copied on the way."""
    if table.dtype != jnp.bfloat16:
        return take(table, rows)
    # XLA's CPU would widen a whole bfloat16 operand of a gather, so gather its bits. The barrier
    # gives each gather its own bitcast, which fuses; a shared or hoisted one is a copy.
    table, rows = lax.optimization_barrier((table, rows))
    return floats.from_bits(take(floats.to_bits(table), rows), table.dtype)
