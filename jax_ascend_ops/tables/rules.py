"""Each optimiser's update of one row. `pallas.row_update.arithmetic.RowRule` has the interface.

The CPU kernel applies a rule to one tile of one row, and XLA to all touched rows at once.
"""

import dataclasses
import math
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.row_update.arithmetic import Slots

# Whether each array of a rule's state has a number for every element of the table, or every row.
SlotKinds: TypeAlias = dict[str, Literal["element", "row"]]


class Scalars(NamedTuple):
    """The numbers that change from step to step.

    Attributes:
        learning_rate: η.
        corrections: Adam's 1 - β₁ⁿ and 1 - β₂ⁿ. Empty for the other rules.
        seeds: Two uint32 for stochastic rounding, or None to round to nearest.
        first_row: int32, the row of the whole stack at which this device's shard starts.
    """

    learning_rate: jax.Array
    corrections: tuple[jax.Array, ...]
    seeds: tuple[jax.Array, jax.Array] | None
    first_row: jax.Array


@dataclasses.dataclass(frozen=True)
class Rule:
    """The base of the rules, with the defaults of one that keeps no state."""

    @property
    def slot_kinds(self) -> SlotKinds:
        return {}

    @property
    def needs_mean(self) -> bool:
        return False

    def corrections(self, step: jax.Array) -> tuple[jax.Array, ...]:
        """`Scalars.corrections` for step n, a float that counts from 1."""
        return ()

    def averaged(self, weights: jax.Array, gradient: jax.Array) -> jax.Array:
        return gradient * gradient

    def update(
        self, w: jax.Array, g: jax.Array, slots: Slots, mean: jax.Array | None, scalars: Scalars, /
    ) -> tuple[jax.Array, Slots]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Sgd(Rule):
    def update(
        self, w: jax.Array, g: jax.Array, slots: Slots, mean: jax.Array | None, scalars: Scalars, /
    ) -> tuple[jax.Array, Slots]:
        return w - scalars.learning_rate * g, {}


@dataclasses.dataclass(frozen=True)
class Adagrad(Rule):
    eps: float

    @property
    def slot_kinds(self) -> SlotKinds:
        return {"accumulator": "element"}

    def update(
        self, w: jax.Array, g: jax.Array, slots: Slots, mean: jax.Array | None, scalars: Scalars, /
    ) -> tuple[jax.Array, Slots]:
        accumulator = slots["accumulator"] + g * g
        step = _over_root(scalars.learning_rate * g, accumulator, self.eps)
        return w - step, {"accumulator": accumulator}


@dataclasses.dataclass(frozen=True)
class RowwiseAdagrad(Rule):
    eps: float
    weight_decay: float
    decoupled: bool

    @property
    def slot_kinds(self) -> SlotKinds:
        return {"accumulator": "row"}

    @property
    def needs_mean(self) -> bool:
        return True

    def averaged(self, weights: jax.Array, gradient: jax.Array) -> jax.Array:
        if self.weight_decay and not self.decoupled:
            gradient = gradient + self.weight_decay * weights
        return gradient * gradient

    def update(
        self, w: jax.Array, g: jax.Array, slots: Slots, mean: jax.Array | None, scalars: Scalars, /
    ) -> tuple[jax.Array, Slots]:
        assert mean is not None
        accumulator = slots["accumulator"] + mean
        rate = _over_root(scalars.learning_rate, accumulator, self.eps)
        if self.weight_decay:
            w = (1 - (scalars.learning_rate if self.decoupled else rate) * self.weight_decay) * w
        return w - rate * g, {"accumulator": accumulator}


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    b1: float
    b2: float
    eps: float
    weight_decay: float
    rowwise: bool
    count_per_row: bool

    @property
    def slot_kinds(self) -> SlotKinds:
        kinds: SlotKinds = {"m": "element", "v": "row" if self.rowwise else "element"}
        if self.count_per_row:
            kinds.update(m_correction="row", v_correction="row")
        return kinds

    @property
    def needs_mean(self) -> bool:
        return self.rowwise

    def corrections(self, step: jax.Array) -> tuple[jax.Array, ...]:
        # In float32, 1 - 0.999ⁿ would keep only four digits at the first steps.
        return tuple(
            -jnp.expm1(step * math.log(beta)) if beta else jnp.ones_like(step)
            for beta in (self.b1, self.b2)
        )

    def update(
        self, w: jax.Array, g: jax.Array, slots: Slots, mean: jax.Array | None, scalars: Scalars, /
    ) -> tuple[jax.Array, Slots]:
        new = {
            "m": _moving_average(slots["m"], g, self.b1),
            "v": _moving_average(slots["v"], g * g if mean is None else mean, self.b2),
        }
        m_correction, v_correction = scalars.corrections
        if self.count_per_row:  # After n updates from zero, a moving average of ones is 1 - βⁿ.
            m_correction = _moving_average(slots["m_correction"], 1.0, self.b1)
            v_correction = _moving_average(slots["v_correction"], 1.0, self.b2)
            new.update(m_correction=m_correction, v_correction=v_correction)
        step = _over_root(new["m"] * (1 / m_correction), new["v"] * (1 / v_correction), self.eps)
        if self.weight_decay:
            step = step + self.weight_decay * w
        return w - scalars.learning_rate * step, new


def _moving_average(average: jax.Array, x: jax.Array | float, beta: float) -> jax.Array:
    return beta * average + (1 - beta) * x


def _over_root(x: jax.Array, square: jax.Array, eps: float) -> jax.Array:
    """x / (√square + ε). With no ε, it is 0 where `square` is: no gradient has been seen there."""
    if eps >= jnp.finfo(square.dtype).tiny:  # A smaller one is flushed to zero.
        return x / (jnp.sqrt(square) + eps)
    is_zero = square == 0
    return jnp.where(is_zero, 0, x) / jnp.sqrt(jnp.where(is_zero, 1, square))
