"""An optimiser's step on all stacks, from a batch and its cotangent or from a sparse gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag import row_sharding
from jax_ascend_ops.bag.bags import in_table
from jax_ascend_ops.core import floats, inputs
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.indexing import int32
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.pallas.row_update.arithmetic import Slots
from jax_ascend_ops.tables import columns
from jax_ascend_ops.tables.gradient import Entries
from jax_ascend_ops.tables.layout import Layout
from jax_ascend_ops.tables.rules import Rule, Scalars
from jax_ascend_ops.tables.selection import INVALID, Batch, Pooling, bags_by_stack
from jax_ascend_ops.tables.sharding import Axes, on_each_shard
from jax_ascend_ops.tables.update import APPLY, STEP, Updated


class Trained(NamedTuple):
    """The arrays that a step replaces, and that may be donated."""

    stacks: tuple[jax.Array, ...]
    slots: tuple[Slots, ...]
    steps_done: jax.Array


class FromBatch(NamedTuple):
    """A gradient that has yet to be summed by row."""

    cotangent: jax.Array
    batch: Batch


class Plan(NamedTuple):
    """The static arguments of a step. `pooling` is None if the gradient has been summed."""

    rule: Rule
    layout: Layout
    row_axes: Axes
    pooling: Pooling | None
    request: Request


Gradient: TypeAlias = FromBatch | tuple[Entries | None, ...]
_Update: TypeAlias = Callable[[jax.Array, Slots, Scalars], Updated]


def _step(
    trained: Trained, gradient: Gradient, rate: jax.Array, key: jax.Array | None, *, plan: Plan
) -> Trained:
    stacks, slots, count = trained
    if any(inputs.is_empty(*x.shape) for x in jax.tree.leaves(gradient)):
        return Trained(stacks, slots, _next(count))

    def update_shards(
        axes: Axes,
        shards: Sequence[Updated],
        whole: tuple[Gradient, jax.Array, jax.Array, jax.Array | None],
    ) -> tuple[list[Updated], jax.Array]:
        gradient, count, rate, key = whole
        updated = list(shards)
        for number, update in _updates(gradient, axes, plan).items():
            shard, state = shards[number]
            scalars = _scalars(plan.rule, shard, number, axes, count, rate, key)
            updated[number] = update(shard, state, scalars)
        return updated, _next(count)

    by_row = list(zip(stacks, slots, strict=True))
    whole = gradient, count, jnp.asarray(rate), key
    by_row, count = on_each_shard(update_shards, plan.row_axes, by_row, whole, results_like=by_row)
    return Trained(tuple(stack for stack, _ in by_row), tuple(state for _, state in by_row), count)


step_on_copies = jax.jit(_step, static_argnames="plan")
step_in_place = jax.jit(_step, static_argnames="plan", donate_argnums=0)


def _next(count: jax.Array) -> jax.Array:
    return jnp.minimum(count, jnp.iinfo(jnp.int32).max - 1) + 1  # It must not wrap.


def _scalars(
    rule: Rule,
    shard: jax.Array,
    number: int,
    axes: Axes,
    count: jax.Array,
    rate: jax.Array,
    key: jax.Array | None,
) -> Scalars:
    """The numbers for this device's shard of stack `number`."""
    dtype, seeds = floats.accumulator_dtype(shard.dtype), None
    if key is not None and shard.dtype != dtype:
        key = jax.random.fold_in(jax.random.fold_in(key, count), number)
        bits = jax.random.bits(key, (2,), jnp.uint32)
        seeds = bits[0], bits[1]
    first_row = lax.axis_index(axes) * int32(shard.shape[0]) if axes else int32(0)
    return Scalars(rate.astype(dtype), rule.corrections(count.astype(dtype) + 1), seeds, first_row)


def _updates(gradient: Gradient, axes: Axes, plan: Plan) -> dict[int, _Update]:
    """For each stack that a feature reads, the function that updates a shard of it."""
    rule, layout, _, pooling, request = plan
    if not isinstance(gradient, FromBatch):
        return {
            number: functools.partial(_apply, entries, layout.stacks[number].format.rows, plan)
            for number, entries in enumerate(gradient)
            if entries is not None
        }
    assert pooling is not None
    bags_of = bags_by_stack(gradient.batch, layout, pooling, request)

    def fused(number: int, shard: jax.Array, slots: Slots, scalars: Scalars) -> Updated:
        stack, bags, options = layout.stacks[number], bags_of[number], pooling.bag_options
        if axes:
            options = options._replace(table_axes=axes)
            bags, options = row_sharding.to_local_indices(bags, shard.shape[0], options)
        cotangent = columns.of_stack(gradient.cotangent, stack, layout)
        if jnp.float64 in (shard.dtype, cotangent.dtype):
            cotangent = cotangent.astype(floats.accumulator_dtype(shard.dtype))
        return compute(
            STEP,
            request,
            *(shard, slots, cotangent, bags, scalars),
            rule=rule,
            mode=options.mode,
            padding_idx=options.padding_idx,
            features=len(stack.features),
        )

    return {number: functools.partial(fused, number) for number in bags_of}


def _apply(
    entries: Entries, stack_rows: int, plan: Plan, shard: jax.Array, slots: Slots, scalars: Scalars
) -> Updated:
    rows, values = entries
    # An unused entry could otherwise name a row of the padding at the end of a sharded stack.
    rows = jnp.where(in_table(rows, stack_rows), rows - scalars.first_row, INVALID)
    values = values.astype(floats.accumulator_dtype(shard.dtype))
    return compute(APPLY, plan.request, shard, slots, rows, values, scalars, rule=plan.rule)
