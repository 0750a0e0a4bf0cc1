"""`Optimizer`, which checks the arguments of a step and runs it with a rule."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike
from jax_ascend_ops.tables import checks
from jax_ascend_ops.tables.api import EmbeddingTables, stacks_of
from jax_ascend_ops.tables.gradient import SparseGradient, entries_of
from jax_ascend_ops.tables.rules import Rule
from jax_ascend_ops.tables.selection import Pooling
from jax_ascend_ops.tables.state import OptimizerState, check_state, initial_state
from jax_ascend_ops.tables.step import (
    FromBatch,
    Gradient,
    Plan,
    Trained,
    step_in_place,
    step_on_copies,
)

LearningRate: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]


@dataclasses.dataclass(frozen=True, repr=False)
class Optimizer:
    """An exact sparse optimiser for `EmbeddingTables`. The functions of `jao.optim` make one.

    All that a batch sends to a row is summed in float32, and then the row is updated once. A row is
    touched if an index names it, even with a gradient of zero. No other row changes, nor does its
    state: there is no decay and no momentum for it.
    """

    _rule: Rule
    _learning_rate: LearningRate

    def __repr__(self) -> str:
        return f"Optimizer({self._rule}, learning_rate={self._learning_rate!r})"

    def init(self, tables: EmbeddingTables) -> OptimizerState:
        """Makes the state before the first step.

        Args:
            tables: The tables to train.

        Returns:
            Zeros, on the tables' devices.

        Raises:
            TypeError: If a table is quantised.
        """
        stacks = _trainable_stacks(tables)
        return initial_state(
            stacks, rule=self._rule, layout=tables._layout, row_axes=tables._row_axes
        )

    def step(
        self,
        tables: EmbeddingTables,
        state: OptimizerState,
        cotangent: ArrayLike,
        indices: ArrayLike,
        offsets: ArrayLike,
        *,
        mode: Literal["sum", "mean"] = "sum",
        per_sample_weights: ArrayLike | None = None,
        skip_negative: bool = False,
        key: jax.Array | None = None,
        donate: bool = False,
        implementation: ImplementationName | None = None,
    ) -> tuple[EmbeddingTables, OptimizerState]:
        """Updates the rows that a batch read: `sparse_grad` and `apply`, fused.

        The arguments that are not listed here are those that `lookup` was given.

        Args:
            tables: The tables.
            state: From `init`, or the last step.
            cotangent: [B, Σ D], the gradient of the loss with respect to y.
            key: A PRNG key, for stochastic rounding of float16 and bfloat16 tables. It is combined
                with `state.count`, so one key serves every step. Without it they round to nearest.
            donate: Whether to update `tables` and `state` in place, and so delete the old ones.
                Otherwise they are copied. Inside `jit`, donate them to that `jit` instead.

        Returns:
            The new tables and state. A traced index that is outside its own table writes nothing.

        Raises:
            TypeError, ValueError: As `sparse_grad` does, or for a `state` of another optimiser or
                other tables, or a wrong `key` or learning rate. Nothing has then been donated.
        """
        _trainable_stacks(tables)
        layout = tables._layout
        batch, pooling = checks.check_batch(
            layout, indices, offsets, per_sample_weights, mode=mode, skip_negative=skip_negative
        )
        gradient = FromBatch._make((checks.check_cotangent(cotangent, batch, layout), batch))
        return self._update(tables, state, gradient, pooling, key, donate, implementation)

    def apply(
        self,
        tables: EmbeddingTables,
        state: OptimizerState,
        grad: SparseGradient,
        *,
        key: jax.Array | None = None,
        donate: bool = False,
        implementation: ImplementationName | None = None,
    ) -> tuple[EmbeddingTables, OptimizerState]:
        """Updates the rows of a gradient. The other arguments are those of `step`.

        Args:
            grad: From `tables.sparse_grad`, perhaps summed with others and scaled.

        Returns:
            The new tables and state.

        Raises:
            TypeError, ValueError: As `step` does, or if `grad` is for other tables or is a stack of
                several. Nothing has then been donated.
        """
        _trainable_stacks(tables)
        entries = entries_of(grad, tables._layout)
        return self._update(tables, state, entries, None, key, donate, implementation)

    def _update(
        self,
        tables: EmbeddingTables,
        state: OptimizerState,
        gradient: Gradient,
        pooling: Pooling | None,
        key: object,
        donate: object,
        implementation: ImplementationName | None,
    ) -> tuple[EmbeddingTables, OptimizerState]:
        layout, row_axes, rate = tables._layout, tables._row_axes, self._learning_rate
        check_state(state, self._rule, tables._stacks, layout)
        if callable(rate):  # It runs outside our jit, so that a new function compiles nothing.
            rate = check_learning_rate(rate(state.count), "the result of learning_rate")
        step = step_in_place if inputs.as_flag("donate", donate) else step_on_copies
        stacks, slots, count = step(
            Trained(stacks_of(tables), state._slots, state.count),
            gradient,
            rate,
            _check_key(key),
            plan=Plan(self._rule, layout, row_axes, pooling, Request.of(implementation)),
        )
        return EmbeddingTables(stacks, layout, row_axes), OptimizerState(count, slots, layout)


def check_learning_rate(value: object, name: str = "learning_rate") -> ArrayLike:
    """A float if its value is known, and otherwise the traced scalar."""
    scalar = _real_scalar(name, value)
    return scalar if inputs.concrete_values(scalar) is None else check_number(name, scalar)


def check_number(name: str, value: object, below: float = math.inf) -> float:
    """Checks a hyperparameter that is in [0, below), and known at trace time."""
    if (scalar := inputs.concrete_values(_real_scalar(name, value))) is None:
        raise TypeError(f"{name} must be known at trace time; only learning_rate can be traced")
    if not 0 <= float(scalar) < below:
        raise ValueError(f"{name} must be in [0, {below}); got {scalar}")
    return float(scalar)


def _real_scalar(name: str, value: object) -> jax.Array:
    scalar = inputs.as_array(name, value)
    if scalar.ndim != 0 or scalar.dtype.kind in "bc":
        raise ValueError(f"{name} must be a real scalar; got {scalar.dtype}{scalar.shape}")
    return scalar  # type: ignore[return-value]


def _trainable_stacks(tables: EmbeddingTables) -> tuple[jax.Array, ...]:
    stacks = stacks_of(tables)
    checks.check_trainable(tables._layout)
    return stacks


def _check_key(key: object) -> jax.Array | None:
    """It takes the keys of `jax.random.PRNGKey` too."""
    if key is None:
        return None
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == jnp.uint32 and shape is not None and len(shape) == 1:
        return jax.random.wrap_key_data(jnp.asarray(key))
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not shape:
        return key
    got = type(key).__name__ if dtype is None else f"{dtype}{shape}"
    raise TypeError(f"key must be None or one key from jax.random.key; got {got}")
