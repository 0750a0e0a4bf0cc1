"""The selection of a stack's bags and the optimisers' steps in plain jnp, from the formulas.

A step here computes a dense gradient and updates the whole table, then keeps the touched rows. It
takes only the fields of a rule, and the random bits, from the code that it checks.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag import reference as bag_reference
from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.options import Mode
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.indexing import iota, take
from jax_ascend_ops.core.types import Extent
from jax_ascend_ops.pallas.row_update.arithmetic import Slots
from jax_ascend_ops.tables import rules
from jax_ascend_ops.tables.rounding import random_bits
from jax_ascend_ops.tables.rules import Rule, Scalars


def select(
    indices: jax.Array,
    bounds: jax.Array,
    features: jax.Array,
    *,
    samples: Extent,
    if_negative: int,
    if_too_large: int,
    with_positions: bool,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Moves the listed features' indices to the front, and adds their tables' first rows."""
    number, first_row, rows = features.T
    bags = (number[:, None] * samples + iota(samples)[None]).reshape(-1)
    new_bounds = jnp.cumsum(jnp.pad(take(jnp.diff(bounds), bags), (1, 0)), dtype=jnp.int32)
    new_positions = iota(indices.shape[0])
    starts = new_bounds[iota(len(number)) * samples]
    k = (new_positions[:, None] >= starts[None, 1:]).sum(1, jnp.int32)
    is_used = new_positions < new_bounds[-1]
    positions = jnp.where(is_used, new_positions - starts[k] + bounds[number[k] * samples], 0)
    index = take(indices, positions)
    conditions = [~is_used | (index < 0), index >= rows[k]]
    new_indices = jnp.select(conditions, [if_negative, if_too_large], index + first_row[k])
    return new_indices.astype(jnp.int32), new_bounds, positions if with_positions else None


def step(
    table: jax.Array,
    slots: Slots,
    cotangent: jax.Array,
    bags: Bags,
    scalars: Scalars,
    *,
    rule: Rule,
    mode: Mode,
    padding_idx: int | None,
    features: int,
) -> tuple[jax.Array, Slots]:
    """Updates each row that a bag names, once, with the sum of what the bags send to it."""
    by_sample = cotangent.reshape(cotangent.shape[0] // features, features, cotangent.shape[1])
    cotangent = by_sample.swapaxes(0, 1).reshape(cotangent.shape)

    def sum_by_row(cotangent: jax.Array, bags: Bags, mode: Mode) -> jax.Array:
        return bag_reference.dense_gradient(
            cotangent.astype(floats.accumulator_dtype(table.dtype)),
            bags,
            None,
            table_rows=table.shape[0],
            mode=mode,
            padding_idx=padding_idx,
            scale_grad_by_freq=False,
        )

    gradient = sum_by_row(cotangent, bags, mode)
    ones = jnp.ones((cotangent.shape[0], 1))
    is_touched = sum_by_row(ones, bags._replace(weights=None), "sum") > 0
    old = {name: x if x.ndim == 2 else x[:, None] for name, x in slots.items()}
    weights, new = _update(rule, table.astype(gradient.dtype), gradient, old, scalars)
    if scalars.seeds is not None:
        weights = _round_stochastically(weights, table.dtype, scalars)
    return jnp.where(is_touched, weights.astype(table.dtype), table), {
        name: jnp.where(is_touched, new[name], old[name]).reshape(x.shape)
        for name, x in slots.items()
    }


def apply(
    table: jax.Array,
    slots: Slots,
    rows: jax.Array,
    values: jax.Array,
    scalars: Scalars,
    *,
    rule: Rule,
) -> tuple[jax.Array, Slots]:
    """`step`, for one bag of one row for each entry of a sparse gradient."""
    bags = Bags(rows[:, None], None, None)
    return step(
        table, slots, values, bags, scalars, rule=rule, mode="sum", padding_idx=None, features=1
    )


def _update(
    rule: Rule, w: jax.Array, g: jax.Array, state: Slots, scalars: Scalars
) -> tuple[jax.Array, Slots]:
    lr = scalars.learning_rate

    def mean_square(x: jax.Array) -> jax.Array:
        return jnp.mean(x**2, axis=1, keepdims=True)

    def reciprocal(x: jax.Array) -> jax.Array:
        return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))

    if isinstance(rule, rules.Adagrad):
        a = state["accumulator"] + g**2
        return w - lr * g * reciprocal(jnp.sqrt(a) + rule.eps), {"accumulator": a}
    if isinstance(rule, rules.RowwiseAdagrad):
        a = state["accumulator"] + mean_square(g if rule.decoupled else g + rule.weight_decay * w)
        mu = lr * reciprocal(jnp.sqrt(a) + rule.eps)
        decay = (lr if rule.decoupled else mu) * rule.weight_decay
        return (1 - decay) * w - mu * g, {"accumulator": a}
    if isinstance(rule, rules.Adam):
        m = rule.b1 * state["m"] + (1 - rule.b1) * g
        v = rule.b2 * state["v"] + (1 - rule.b2) * (mean_square(g) if rule.rowwise else g**2)
        c1, c2 = scalars.corrections
        if rule.count_per_row:
            c1 = rule.b1 * state["m_correction"] + (1 - rule.b1)
            c2 = rule.b2 * state["v_correction"] + (1 - rule.b2)
        direction = m / c1 * reciprocal(jnp.sqrt(v / c2) + rule.eps) + rule.weight_decay * w
        return w - lr * direction, {"m": m, "v": v, "m_correction": c1, "v_correction": c2}
    assert isinstance(rule, rules.Sgd)
    return w - lr * g, {}


def _round_stochastically(x: jax.Array, dtype: np.dtype, scalars: Scalars) -> jax.Array:
    """Takes the neighbour further from zero if a uniform draw is at least 1 - distance / step."""
    info = jnp.finfo(dtype)
    exponent = jnp.maximum(jnp.frexp(x)[1] - 1, info.minexp)
    steps = jnp.ldexp(jnp.abs(x), info.nmant - exponent)
    bits = random_bits(iota(x.shape[0])[:, None], iota(x.shape[1])[None], scalars)
    uniform = (bits >> 8).astype(jnp.float32) / 2**24
    whole = jnp.floor(steps) + (uniform >= 1 - steps % 1).astype(x.dtype)
    return jnp.where(jnp.isfinite(x), jnp.copysign(jnp.ldexp(whole, exponent - info.nmant), x), x)
