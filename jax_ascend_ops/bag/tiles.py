"""The arithmetic that the bag kernels apply to each row."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats


class _State(NamedTuple):
    value: jax.Array
    settled: jax.Array | None  # of a sum; `value` has the latest rows, and what rounding lost
    best_rank: jax.Array | None
    winners: jax.Array | None
    kept: jax.Array  # scalars from here on
    bad: jax.Array


@dataclasses.dataclass(frozen=True)
class RowPooling:
    """A `pallas.bag.arithmetic.MergeablePooling` for the three modes."""

    mode: str
    table_rows: int
    padding_idx: int | None
    find_winners: bool
    partial: bool

    def start(self, zeros: jax.Array) -> _State:
        winners = jnp.full(zeros.shape, -1, jnp.int32) if self.find_winners else None
        lowest, rank_dtype = floats.lowest_sort_key(zeros.dtype), floats.bits_dtype(zeros.dtype)
        ranks = jnp.full(zeros.shape, lowest, rank_dtype) if self.mode == "max" else None
        settled = None if self.mode == "max" else zeros
        return _State(zeros, settled, ranks, winners, kept=jnp.int32(0), bad=jnp.int32(0))

    def add(
        self,
        state: _State,
        row: jax.Array,
        *,
        index: jax.Array,
        position: jax.Array,
        weight: jax.Array | None,
        in_bag: Any,
    ) -> _State:
        bad = in_bag & ((index < 0) | (index >= self.table_rows))
        keep = in_bag if self.padding_idx is None else in_bag & (index != self.padding_idx)
        kept = state.kept + _count(keep)
        if self.partial:
            keep, bad = keep & ~bad, False
        value, best_rank, winners = state.value, state.best_rank, state.winners
        if best_rank is not None:
            rank = floats.argmax_key(
                floats.to_bits(row), row.dtype, nan_is_greatest=state.kept == 0
            )
            rank = _where(keep, rank, best_rank)
            wins, best_rank = rank > best_rank, jnp.maximum(rank, best_rank)
            value = jnp.where(wins, row, value)
            winners = None if winners is None else jnp.where(wins, position, winners)
        else:
            value = _where(keep, value + (row if weight is None else row * weight), value)
        return _State(value, state.settled, best_rank, winners, kept, state.bad | _count(bad))

    def compensate(self, state: _State) -> _State:
        """Kahan's summation."""
        if state.settled is None:
            return state
        settled = state.settled + state.value
        lost = state.value - (settled - state.settled)
        return state._replace(value=jnp.where(jnp.abs(lost) < np.inf, lost, 0), settled=settled)

    def resume(self, zeros: jax.Array) -> _State:
        """Counts one row as kept already, so that no NaN is taken for the bag's first."""
        return self.start(zeros)._replace(kept=jnp.int32(1))

    def is_empty(self, state: _State) -> jax.Array:
        return state.kept == 0

    def merge(self, state: _State, following: _State) -> _State:
        state = state._replace(kept=state.kept + following.kept - 1, bad=state.bad | following.bad)
        if following.settled is not None:
            state = self.compensate(state)
            return state._replace(value=state.value + (following.value + following.settled))
        assert following.best_rank is not None and state.best_rank is not None
        wins = following.best_rank > state.best_rank
        value, best_rank, winners = jax.tree.map(
            lambda later, earlier: jnp.where(wins, later, earlier),
            *((each.value, each.best_rank, each.winners) for each in (following, state)),
        )
        return state._replace(value=value, best_rank=best_rank, winners=winners)

    def finish(self, state: _State) -> tuple[jax.Array, ...]:
        value = state.value if state.settled is None else state.settled + state.value
        if self.mode == "mean" and not self.partial:
            value = floats.divide(value, jnp.maximum(state.kept, 1))
        value = _where(state.bad != 0, value.dtype.type(np.nan), value)
        if state.winners is None:
            return (value,)
        return value, _where(state.bad != 0, np.int32(-1), state.winners)


def gradient_term(rows: Sequence[Any], scalars: Sequence[Any]) -> jax.Array:
    """What a position adds to the gradient of its row: factor · cotangent, where it won any max."""
    (cotangent, winners), (factor, position) = rows, scalars
    term = cotangent.astype(floats.accumulator_dtype(cotangent.dtype))
    term = term if factor is None else term * factor
    return term if winners is None else jnp.where(winners == position, term, 0)


def _where(flag: Any, x: Any, row: jax.Array) -> jax.Array:
    """Mosaic GPU does not broadcast a scalar condition by itself."""
    return jnp.where(jnp.broadcast_to(flag, row.shape), x, row)


def _count(flag: Any) -> jax.Array:
    return jnp.where(flag, np.int32(1), np.int32(0))
