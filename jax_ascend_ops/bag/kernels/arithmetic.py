"""The arithmetic that the bag kernels apply to each row."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.options import Mode
from jax_ascend_ops.core import floats


class _State(NamedTuple):
    """The running result of one bag. The last two fields are int32 scalars, and the others rows.

    Attributes:
        value: The maximum so far. For a sum, the part that `compensate` has not yet moved to
            `total`: the latest rows, and what rounding has lost.
        total: The rest of a sum; None in max mode.
        max_key: The sort key of the maximum; None for a sum.
        argmax: The position of the maximum, if it is wanted.
        num_kept: How many indices were not padding.
        has_invalid: 1 if an index was outside the table.
    """

    value: jax.Array
    total: jax.Array | None
    max_key: jax.Array | None
    argmax: jax.Array | None
    num_kept: jax.Array
    has_invalid: jax.Array


@dataclasses.dataclass(frozen=True)
class RowPooling:
    """Sum, mean and max pooling. `pallas.bag.arithmetic.MergeablePooling` documents the methods."""

    mode: Mode
    table_rows: int
    padding_idx: int | None
    find_argmax: bool
    partial: bool

    def start(self, zeros: jax.Array) -> _State:
        argmax = jnp.full(zeros.shape, -1, jnp.int32) if self.find_argmax else None
        lowest, key_dtype = floats.lowest_sort_key(zeros.dtype), floats.bits_dtype(zeros.dtype)
        max_key = jnp.full(zeros.shape, lowest, key_dtype) if self.mode == "max" else None
        total = None if self.mode == "max" else zeros
        return _State(zeros, total, max_key, argmax, jnp.int32(0), jnp.int32(0))

    def add(
        self,
        state: _State,
        row: jax.Array,
        *,
        index: jax.Array,
        position: jax.Array,
        weight: jax.Array | None,
        in_bag: jax.Array | bool,
    ) -> _State:
        keep = in_bag if self.padding_idx is None else in_bag & (index != self.padding_idx)
        is_invalid: jax.Array | bool = keep & ((index < 0) | (index >= self.table_rows))
        num_kept = state.num_kept + _as_int(keep)
        if self.partial:  # An index outside this shard belongs to another device.
            keep, is_invalid = keep & jnp.invert(is_invalid), False
        value, max_key, argmax = state.value, state.max_key, state.argmax
        if max_key is not None:
            bits = floats.to_bits(row)
            key = floats.argmax_key(bits, row.dtype, nan_is_greatest=state.num_kept == 0)
            key = _where(keep, key, max_key)
            is_greater, max_key = key > max_key, jnp.maximum(key, max_key)
            value = jnp.where(is_greater, row, value)
            argmax = None if argmax is None else jnp.where(is_greater, position, argmax)
        else:
            value = _where(keep, value + (row if weight is None else row * weight), value)
        has_invalid = state.has_invalid | _as_int(is_invalid)
        return _State(value, state.total, max_key, argmax, num_kept, has_invalid)

    def compensate(self, state: _State) -> _State:
        if state.total is None:
            return state
        total, lost = kahan_step(state.total, state.value)
        return state._replace(value=lost, total=total)

    def resume(self, zeros: jax.Array) -> _State:
        # Counting one row keeps a NaN from being treated as the bag's first. `merge` subtracts it.
        return self.start(zeros)._replace(num_kept=jnp.int32(1))

    def is_empty(self, state: _State) -> jax.Array:
        return state.num_kept == 0

    def merge(self, state: _State, following: _State) -> _State:
        state = state._replace(
            num_kept=state.num_kept + following.num_kept - 1,
            has_invalid=state.has_invalid | following.has_invalid,
        )
        if following.total is not None:
            state = self.compensate(state)
            return state._replace(value=state.value + (following.value + following.total))
        assert following.max_key is not None and state.max_key is not None
        is_greater = following.max_key > state.max_key
        value, max_key, argmax = jax.tree.map(
            lambda later, earlier: jnp.where(is_greater, later, earlier),
            (following.value, following.max_key, following.argmax),
            (state.value, state.max_key, state.argmax),
        )
        return state._replace(value=value, max_key=max_key, argmax=argmax)

    def finish(self, state: _State) -> tuple[jax.Array, ...]:
        value = state.value if state.total is None else state.total + state.value
        if self.mode == "mean" and not self.partial:
            value = floats.divide(value, jnp.maximum(state.num_kept, 1))
        value = _where(state.has_invalid != 0, value.dtype.type(np.nan), value)
        if state.argmax is None:
            return (value,)
        return value, _where(state.has_invalid != 0, np.int32(-1), state.argmax)


def kahan_step(total: jax.Array, latest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """total + latest, and what rounding has lost of that."""
    rounded = total + latest
    lost = latest - (rounded - total)
    # An infinite sum would leave NaN here, and that must not be added back.
    return rounded, jnp.where(jnp.abs(lost) < np.inf, lost, 0)


def index_gradient(
    rows: Sequence[jax.Array | None], scalars: Sequence[jax.Array | None]
) -> jax.Array:
    """What one position adds to its row's gradient: factor · cotangent, where it is the argmax.

    Args:
        rows: Its bag's cotangent, and its bag's argmax or None.
        scalars: Its factor or None, and the position, which is needed only with an argmax.
    """
    (cotangent, argmax), (factor, position) = rows, scalars
    assert cotangent is not None
    term = cotangent.astype(floats.accumulator_dtype(cotangent.dtype))
    term = term if factor is None else term * factor
    return term if argmax is None else jnp.where(argmax == position, term, 0)


def _where(flag: jax.Array | bool, x: jax.Array | np.number, row: jax.Array) -> jax.Array:
    """`jnp.where` with a scalar condition, which Mosaic GPU does not broadcast by itself."""
    return jnp.where(jnp.broadcast_to(flag, row.shape), x, row)


def _as_int(flag: jax.Array | bool) -> jax.Array:
    return jnp.where(flag, np.int32(1), np.int32(0))
