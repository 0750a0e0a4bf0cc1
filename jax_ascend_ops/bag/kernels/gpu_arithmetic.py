"""The pooling of `arithmetic.RowPooling`, arranged to cost a GPU few instructions for each row."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.bags import NO_POSITION
from jax_ascend_ops.bag.kernels.arithmetic import RowPooling, kahan_step
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.division import divide_on_gpu


class _Tally(NamedTuple):
    """What some indices of a bag say.

    Attributes:
        first: The first position that is not padding, or `NO_POSITION`. -1 if an index is invalid.
        num_kept: How many are not padding, if a mean needs that.
    """

    first: jax.Array
    num_kept: jax.Array | None


class _State(NamedTuple):
    """The fields are those of `RowPooling`'s state. A maximum starts at -inf and ignores NaN."""

    value: jax.Array
    total: jax.Array | None
    argmax: jax.Array | None


@dataclasses.dataclass(frozen=True)
class GpuPooling:
    """`pallas.bag.arithmetic.LanePooling` documents the methods."""

    options: RowPooling
    interpret: bool

    @property
    def is_sum(self) -> bool:
        return self.options.mode != "max"

    @property
    def _divides(self) -> bool:
        return self.options.mode == "mean" and not self.options.partial

    def screen(
        self, index: jax.Array, position: jax.Array, in_bag: jax.Array
    ) -> tuple[jax.Array, _Tally]:
        padding_idx = self.options.padding_idx
        keep = in_bag if padding_idx is None else in_bag & (index != padding_idx)
        in_table = (index >= 0) & (index < self.options.table_rows)
        if not self.options.partial:  # An index outside a shard belongs to another device.
            position = jnp.where(in_table, position, -1)
        num_kept = jnp.where(keep, np.int32(1), np.int32(0)) if self._divides else None
        tally = _Tally(jnp.where(keep, position, NO_POSITION), num_kept)
        return jnp.where(keep & in_table, index, -1), tally

    def combine(self, a: _Tally, b: _Tally) -> _Tally:
        return _Tally(jnp.minimum(a.first, b.first), jax.tree.map(jnp.add, a.num_kept, b.num_kept))

    def first_position(self, tally: _Tally) -> jax.Array:
        return tally.first

    def start(self, zeros: jax.Array) -> _State:
        if self.is_sum:
            return _State(zeros, zeros, None)
        argmax = jnp.full(zeros.shape, -1, jnp.int32) if self.options.find_argmax else None
        return _State(jnp.full_like(zeros, -np.inf), None, argmax)

    def add(self, state: _State, row: jax.Array, position: jax.Array, is_kept: jax.Array) -> _State:
        if self.is_sum:
            return state._replace(value=jnp.where(is_kept, state.value + row, state.value))
        is_greater = is_kept & self._is_greater(row, state.value)
        argmax = None if state.argmax is None else jnp.where(is_greater, position, state.argmax)
        return _State(jnp.where(is_greater, row, state.value), None, argmax)

    def compensate(self, state: _State) -> _State:
        if state.total is None:
            return state
        total, lost = kahan_step(state.total, state.value)
        return state._replace(value=lost, total=total)

    def as_row(self, state: _State) -> tuple[jax.Array, ...]:
        value = state.value if state.total is None else state.total + state.value
        return (value,) if state.argmax is None else (value, state.argmax)

    def finish(
        self, state: _State, tally: _Tally, first: tuple[jax.Array, jax.Array] | None
    ) -> tuple[jax.Array, ...]:
        if first is not None:
            # The first row stands unless another is greater, so it supplies any NaN or -inf. A bag
            # without one gets zeros.
            row, is_loaded = first
            is_beaten = self._is_greater(state.value, jnp.where(is_loaded, row, -np.inf))
            argmax = None if state.argmax is None else jnp.where(is_loaded, tally.first, -1)
            first_state = _State(jnp.where(is_loaded, row, 0), None, argmax)
            state = jax.tree.map(functools.partial(jnp.where, is_beaten), state, first_state)
        value, *argmaxes = self.as_row(state)
        if tally.num_kept is not None:
            value = divide_on_gpu(value, jnp.maximum(tally.num_kept, 1))
        is_valid = tally.first >= 0
        return jnp.where(is_valid, value, np.nan), *(jnp.where(is_valid, x, -1) for x in argmaxes)

    def _is_greater(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if not self.interpret:
            return a > b
        # Unlike a GPU, the CPU under the interpreter compares subnormals as zeros.
        keys = [floats.sort_key(floats.to_bits(x), jnp.float32) for x in (a, b)]
        return (keys[0] > keys[1]) & (a >= b)
