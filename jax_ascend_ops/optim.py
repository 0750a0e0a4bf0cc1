"""Exact sparse optimisers for `EmbeddingTables`.

In the formulas, w is a touched row, g the sum of all that the batch sends to it, and η the learning
rate. State starts at zero. These are not Optax transformations, whose updates would be as large as
the tables.
"""

from jax_ascend_ops.core import inputs
from jax_ascend_ops.tables import rules
from jax_ascend_ops.tables.gradient import SparseGradient
from jax_ascend_ops.tables.optimizer import (
    LearningRate,
    Optimizer,
    check_learning_rate,
    check_number,
)
from jax_ascend_ops.tables.state import OptimizerState

__all__ = [
    "Optimizer",
    "OptimizerState",
    "SparseGradient",
    "adagrad",
    "adam",
    "rowwise_adagrad",
    "sgd",
]


def sgd(learning_rate: LearningRate = 0.01) -> Optimizer:
    """`w -= η · g`.

    Args:
        learning_rate: A number, which may be traced, or a function of the number of steps done,
            such as an Optax schedule.

    Returns:
        The optimiser.

    Raises:
        TypeError, ValueError: If the learning rate is negative, or not a finite number.
    """
    return _optimizer(rules.Sgd(), learning_rate)


def adagrad(learning_rate: LearningRate = 0.01, *, eps: float = 1e-8) -> Optimizer:
    """`a += g²`, then `w -= η · g / (√a + ε)`. The state is as large as float32 tables.

    Args:
        learning_rate: As for `sgd`.
        eps: ε. If it is 0, an element does not move until it has had a gradient.

    Returns:
        The optimiser.

    Raises:
        TypeError, ValueError: If an argument is negative, or not a finite number.
    """
    return _optimizer(rules.Adagrad(check_number("eps", eps)), learning_rate)


def rowwise_adagrad(
    learning_rate: LearningRate = 0.01,
    *,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
) -> Optimizer:
    """`a += mean(g²)`, `μ = η / (√a + ε)`, then `w -= μ · g`. The state is one number for each row.

    Args:
        learning_rate: As for `sgd`.
        eps: As for `adagrad`.
        weight_decay: λ, for touched rows. Then `a += mean((g + λw)²)`, and
            `w = (1 - μλ) · w - μ · g`.
        decoupled: Whether a is left as without decay, and `w = (1 - ηλ) · w - μ · g`.

    Returns:
        The optimiser.

    Raises:
        TypeError, ValueError: If an argument is negative, or not a finite number.
    """
    rule = rules.RowwiseAdagrad(
        check_number("eps", eps),
        check_number("weight_decay", weight_decay),
        inputs.as_flag("decoupled", decoupled),
    )
    return _optimizer(rule, learning_rate)


def adam(
    learning_rate: LearningRate = 0.01,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    rowwise: bool = False,
    count_per_row: bool = False,
) -> Optimizer:
    """Adam on the touched rows alone: `w -= η · (m̂ / (√v̂ + ε) + λw)`.

    First `m = β₁m + (1 - β₁)g` and `v = β₂v + (1 - β₂)g²`. Then `m̂ = m / (1 - β₁ⁿ)` and
    `v̂ = v / (1 - β₂ⁿ)`, where n counts all steps from 1.

    Args:
        learning_rate: As for `sgd`.
        b1, b2: β₁ and β₂, in [0, 1).
        eps: As for `adagrad`.
        weight_decay: λ, for touched rows.
        rowwise: Whether v is one number for each row, fed by `mean(g²)`. That is FBGEMM's partial
            row-wise Adam, and it halves the state.
        count_per_row: Whether n counts only the steps that touched the row.

    Returns:
        The optimiser.

    Raises:
        TypeError, ValueError: If an argument is out of range, or not a finite number.
    """
    rule = rules.Adam(
        check_number("b1", b1, below=1),
        check_number("b2", b2, below=1),
        check_number("eps", eps),
        check_number("weight_decay", weight_decay),
        inputs.as_flag("rowwise", rowwise),
        inputs.as_flag("count_per_row", count_per_row),
    )
    return _optimizer(rule, learning_rate)


def _optimizer(rule: rules.Rule, learning_rate: LearningRate) -> Optimizer:
    is_schedule = callable(learning_rate)
    return Optimizer(rule, learning_rate if is_schedule else check_learning_rate(learning_rate))
