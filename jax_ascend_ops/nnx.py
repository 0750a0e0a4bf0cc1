"""Embedding tables as a Flax NNX module. Flax is imported only when `jao.nnx` is first used."""

from typing import Literal

import jax
from flax import nnx

from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.types import ArrayLike
from jax_ascend_ops.tables import api
from jax_ascend_ops.tables.gradient import SparseGradient
from jax_ascend_ops.tables.optimizer import Optimizer

__all__ = ["EmbeddingTables", "SparseVariable"]


class SparseVariable(nnx.Variable):
    """Holds tables or their state. It is no `nnx.Param`, so `nnx.grad` and Optax leave it alone."""


class EmbeddingTables(nnx.Module):
    """`jao.EmbeddingTables` together with their optimiser and its state.

    Donate the module to `nnx.jit`, and the tables are updated in their buffers.

    Args:
        tables: From `jao.EmbeddingTables.from_arrays`.
        optimizer: From `jao.optim`, or None to serve.
        mode, skip_negative, implementation: As for `lookup`. They apply to every call.

    Attributes:
        tables, state: `SparseVariable`s, whose `get_value()` gives the `jao.EmbeddingTables` and
            the optimiser's state.
    """

    def __init__(
        self,
        tables: api.EmbeddingTables,
        optimizer: Optimizer | None = None,
        *,
        mode: Literal["sum", "mean"] = "sum",
        skip_negative: bool = False,
        implementation: ImplementationName | None = None,
    ) -> None:
        api.stacks_of(tables)
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must come from jao.optim; got {type(optimizer).__name__}")
        self.tables = SparseVariable(tables)
        self.state = SparseVariable(None if optimizer is None else optimizer.init(tables))
        self._optimizer, self._implementation = optimizer, implementation
        self._mode, self._skip_negative = mode, skip_negative

    def __call__(
        self, indices: ArrayLike, offsets: ArrayLike, per_sample_weights: ArrayLike | None = None
    ) -> jax.Array:
        """The tables' `lookup`."""
        return self.tables.get_value().lookup(indices, offsets, **self._options(per_sample_weights))

    def sparse_grad(
        self,
        cotangent: ArrayLike,
        indices: ArrayLike,
        offsets: ArrayLike,
        per_sample_weights: ArrayLike | None = None,
    ) -> SparseGradient:
        """The tables' `sparse_grad`, with the same arguments.

        Returns:
            The gradient, for `apply`.
        """
        options = self._options(per_sample_weights)
        return self.tables.get_value().sparse_grad(cotangent, indices, offsets, **options)

    def step(
        self,
        cotangent: ArrayLike,
        indices: ArrayLike,
        offsets: ArrayLike,
        per_sample_weights: ArrayLike | None = None,
        *,
        key: jax.Array | None = None,
    ) -> None:
        """Runs the optimiser's `step` with the same arguments, and keeps its results.

        Raises:
            ValueError: If the module has no optimiser.
        """
        options = self._options(per_sample_weights)
        self._update("step", cotangent, indices, offsets, key=key, **options)

    def apply(self, grad: SparseGradient, *, key: jax.Array | None = None) -> None:
        """Runs the optimiser's `apply` with the same arguments, and keeps its results.

        Raises:
            ValueError: If the module has no optimiser.
        """
        self._update("apply", grad, key=key, implementation=self._implementation)

    def _options(self, per_sample_weights: ArrayLike | None) -> dict:
        return {
            "mode": self._mode,
            "per_sample_weights": per_sample_weights,
            "skip_negative": self._skip_negative,
            "implementation": self._implementation,
        }

    def _update(self, method: str, *arguments: object, **options: object) -> None:
        if self._optimizer is None:
            raise ValueError(f"{method} needs an optimizer, and these tables were made without one")
        old = self.tables.get_value(), self.state.get_value()
        tables, state = getattr(self._optimizer, method)(*old, *arguments, **options)
        self.tables.set_value(tables)
        self.state.set_value(state)
