"""`Bags`, the operand that all implementations take, and what follows from it without the table."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag.options import ForwardAttributes
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.indexing import clamp, int32, iota, take
from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.core.types import Extent

MAX_POSITIONS = 2**30  # XLA's max mode packs a position and a sign bit into one int32.
NO_POSITION = 2**31 - 1  # Greater than every position, so it is the identity of a minimum.


class Bags(NamedTuple):
    """Which rows each bag pools. In a tiling function, the fields are only shapes and dtypes.

    Attributes:
        indices: int32 [N] or [B, L]. They may be invalid.
        bounds: int32 [B + 1], non-decreasing and within [0, N]. Bag b holds the positions j with
            bounds[b] <= j < bounds[b + 1]. None for 2-D indices.
        weights: The per-sample weights, with the shape of `indices`, or None.
    """

    indices: jax.Array
    bounds: jax.Array | None
    weights: jax.Array | None

    @property
    def num_bags(self) -> Extent:
        return self.indices.shape[0] if self.bounds is None else self.bounds.shape[0] - 1

    def flat(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The indices, bounds and weights of the same bags, with 1-D indices."""
        if self.bounds is not None:
            return self.indices, self.bounds, self.weights
        bounds = iota(self.num_bags + 1) * int32(self.indices.shape[1])
        weights = None if self.weights is None else self.weights.reshape(-1)
        return self.indices.reshape(-1), bounds, weights

    def segment_ids(self) -> jax.Array:
        """int32 [N]: the bag of each position, or -1 for a position that is in no bag."""
        if self.bounds is None:
            return lax.broadcasted_iota(jnp.int32, self.indices.shape, 0).reshape(-1)
        bag = count_at_most(self.bounds, self.indices.size) - 1
        return jnp.where(bag < int32(self.num_bags), bag, -1)

    def sizes(self, padding_idx: int | None) -> jax.Array:
        """int32 [B]: how many indices of each bag are not padding."""
        if padding_idx is None:
            if self.bounds is None:
                return jnp.full(self.num_bags, int32(self.indices.shape[1]))
            return jnp.diff(self.bounds)
        kept = self.indices != padding_idx
        if self.bounds is None:
            return kept.sum(1, jnp.int32)
        kept_before = jnp.pad(jnp.cumsum(kept, dtype=jnp.int32), (1, 0))
        return jnp.diff(take(kept_before, self.bounds))

    def has_invalid_index(self, table_rows: Extent, padding_idx: int | None) -> jax.Array:
        """bool [B]: which bags have an index that is neither in the table nor padding."""
        is_invalid = ~in_table(self.indices, table_rows)
        if padding_idx is not None:
            is_invalid &= self.indices != padding_idx
        flags = is_invalid.astype(jnp.int32)
        return self._replace(indices=flags).sizes(padding_idx=0) > 0  # Counts the nonzero flags.

    def index_at(self, positions: jax.Array) -> jax.Array:
        """The indices at `positions` [B, k]. Unspecified where a position is not in its bag."""
        if self.bounds is not None or is_empty(*self.indices.shape):
            return take(self.indices.reshape(-1), clamp(positions, self.indices.size))
        # Gathering within each row needs no communication if the bags are sharded.
        columns = clamp(positions - self.starts()[:, None], self.indices.shape[1])
        return jnp.take_along_axis(self.indices, columns, 1, mode="clip")

    def starts(self) -> jax.Array:
        """int32 [B]: the first position of each bag."""
        if self.bounds is None:
            return iota(self.num_bags) * int32(self.indices.shape[1])
        return self.bounds[:-1]

    def first_kept(self, padding_idx: int | None) -> jax.Array:
        """int32 [B]: the first position of each bag that is not padding, or -1 if there is none."""
        first = self.starts()
        if padding_idx is not None:
            kept = self.indices != padding_idx
            if self.bounds is None:
                return jnp.where(kept.any(1), first + lax.argmax(kept, 1, jnp.int32), -1)
            kept_positions = jnp.where(kept, iota(kept.size), int32(kept.size))
            first = jnp.maximum(first, take(lax.cummin(kept_positions, reverse=True), first))
        return jnp.where(first < self.starts() + self.sizes(None), first, -1)


def pooled_dtype(table_dtype: np.dtype, attributes: ForwardAttributes) -> np.dtype:
    """The dtype of y. One shard's partial sum stays wide, so that the total is rounded once."""
    is_partial_sum = attributes.get("partial") and attributes["mode"] != "max"
    if is_partial_sum or attributes.get("unrounded") or "packing" in attributes:
        return floats.accumulator_dtype(table_dtype)
    return table_dtype


def by_sample(y: jax.Array, features: int) -> jax.Array:
    """Reorders the rows of [F · B, D], from f · B + b to b · F + f."""
    if features == 1:
        return y
    return y.reshape(features, y.shape[0] // features, y.shape[1]).swapaxes(0, 1).reshape(y.shape)


def by_feature(y: jax.Array, features: int) -> jax.Array:
    """The inverse of `by_sample`."""
    if features == 1:
        return y
    return y.reshape(y.shape[0] // features, features, y.shape[1]).swapaxes(0, 1).reshape(y.shape)


def in_table(indices: jax.Array, table_rows: Extent) -> jax.Array:
    return (indices >= 0) & (indices < int32(table_rows))


def is_pooled(indices: jax.Array, table_rows: Extent, padding_idx: int | None) -> jax.Array:
    """Which indices are valid and are not padding."""
    valid = in_table(indices, table_rows)
    return valid if padding_idx is None else valid & (indices != padding_idx)


def count_at_most(values: jax.Array, size: Extent) -> jax.Array:
    """int32 [size]: for each i, how many of the non-negative `values` are at most i."""
    counts = jnp.zeros(size + 1, jnp.int32).at[clamp(values, size + 1)].add(1)
    return jnp.cumsum(counts[:size], dtype=jnp.int32)
