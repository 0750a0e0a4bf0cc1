"""The operators that update a stack's touched rows, and their backends."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag import operator as bag_operator
from jax_ascend_ops.bag.bags import Bags, by_feature, in_table
from jax_ascend_ops.bag.kernels.gradient import sorted_terms
from jax_ascend_ops.bag.options import GradientAttributes, Mode
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take, take_rows
from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.core.types import ArrayType, Extent
from jax_ascend_ops.pallas.row_update import tiling as tilings
from jax_ascend_ops.pallas.row_update.arithmetic import Slots
from jax_ascend_ops.pallas.row_update.cpu import update_rows
from jax_ascend_ops.tables import reference
from jax_ascend_ops.tables.rounding import to_table_dtype
from jax_ascend_ops.tables.rules import Rule, Scalars

Updated: TypeAlias = tuple[jax.Array, Slots]


def _apply_in_xla(
    table: jax.Array,
    slots: Slots,
    rows: jax.Array,
    values: jax.Array,
    scalars: Scalars,
    *,
    rule: Rule,
) -> Updated:
    """Gathers the rows, applies the rule to all of them, and scatters them back."""
    if is_empty(*table.shape, *rows.shape):
        return table, slots
    old = {name: take(x, rows).reshape(rows.shape[0], -1) for name, x in slots.items()}
    weights = take_rows(table, rows).astype(values.dtype)
    mean = rule.averaged(weights, values).mean(1, keepdims=True) if rule.needs_mean else None
    weights, new = rule.update(weights, values, old, mean, scalars)
    columns = iota(table.shape[1])[None]
    weights = to_table_dtype(table.dtype, weights, rows[:, None], columns, scalars)
    # Unless every gather has finished first, XLA copies an array that it reads and also updates.
    weights, new = jax.lax.optimization_barrier((weights, new))
    targets = jnp.where(in_table(rows, table.shape[0]), rows, int32(table.shape[0]))

    def put(array: jax.Array, new_rows: jax.Array) -> jax.Array:
        new_rows = new_rows.reshape(rows.shape[0], *array.shape[1:])
        return array.at[targets].set(new_rows, mode="drop", wrap_negative_indices=False)

    return put(table, weights), {name: put(x, new[name]) for name, x in slots.items()}


def _gradient_attributes(rows: Extent, mode: Mode, padding_idx: int | None) -> GradientAttributes:
    return GradientAttributes(
        table_rows=rows, mode=mode, padding_idx=padding_idx, scale_grad_by_freq=False
    )


def _fed_by(gradient: Backend) -> Backend:
    """A step in two parts: this backend of the bag's sparse gradient, and then XLA's update."""

    def make_tiling(
        device: Device,
        table: ArrayType,
        slots: Slots,
        cotangent: ArrayType,
        bags: Bags,
        scalars: Scalars,
        *,
        rule: Rule,
        features: int,
        **keywords: object,
    ) -> object:
        wide = jax.ShapeDtypeStruct(cotangent.shape, floats.accumulator_dtype(table.dtype))
        return gradient.make_tiling(device, wide, bags, None, table_rows=table.shape[0], **keywords)

    def run(
        tiling: object,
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
        **interpret: bool,
    ) -> Updated:
        cotangent = by_feature(cotangent, features).astype(floats.accumulator_dtype(table.dtype))
        attributes = _gradient_attributes(table.shape[0], mode, padding_idx)
        rows, values = gradient.run(tiling, cotangent, bags, None, **attributes, **interpret)
        return _apply_in_xla(table, slots, rows, values, scalars, rule=rule)

    return Backend(make_tiling, run, gradient.sweep)


def _cpu_step_tiling(
    device: Device,
    table: ArrayType,
    slots: Slots,
    cotangent: ArrayType,
    bags: Bags,
    scalars: Scalars,
    *,
    rule: Rule,
    mode: Mode = "sum",
    padding_idx: int | None = None,
    features: int = 1,
    **knobs: Any,
) -> tilings.CpuUpdateTiling:
    return tilings.cpu_update(
        table.shape,
        table.dtype,
        bags.indices.size,
        bags.num_bags,
        needs_mean=rule.needs_mean,
        row_arrays=1 + sum(x.ndim == 2 for x in slots.values()),
        **knobs,
    )


def _step_on_cpu(
    tiling: tilings.CpuUpdateTiling,
    table: jax.Array,
    slots: Slots,
    cotangent: jax.Array,
    bags: Bags,
    scalars: Scalars,
    *,
    rule: Rule,
    mode: Mode = "sum",
    padding_idx: int | None = None,
    features: int = 1,
) -> Updated:
    attributes = _gradient_attributes(table.shape[0], mode, padding_idx)
    terms = sorted_terms(tiling, cotangent, bags, None, features=features, **attributes)
    rounding = functools.partial(to_table_dtype, table.dtype)
    return update_rows(rule, rounding, tiling, terms, table, slots, scalars)


def _cpu_apply_tiling(
    device: Device,
    table: ArrayType,
    slots: Slots,
    rows: ArrayType,
    values: ArrayType,
    scalars: Scalars,
    *,
    rule: Rule,
    **knobs: Any,
) -> tilings.CpuUpdateTiling:
    bags = Bags._make((jax.ShapeDtypeStruct((*rows.shape, 1), rows.dtype), None, None))
    return _cpu_step_tiling(device, table, slots, values, bags, scalars, rule=rule, **knobs)


def _apply_on_cpu(
    tiling: tilings.CpuUpdateTiling,
    table: jax.Array,
    slots: Slots,
    rows: jax.Array,
    values: jax.Array,
    scalars: Scalars,
    *,
    rule: Rule,
) -> Updated:
    """Each entry is a bag of one row. The kernel's sort then orders the visits to the table."""
    bags = Bags(rows[:, None], None, None)
    return _step_on_cpu(tiling, table, slots, values, bags, scalars, rule=rule)


def _updated_types(table: ArrayType, slots: Slots, *_: object, **__: object) -> object:
    return table, slots


# (table, slots, cotangent [B · features, D], bags, scalars) -> (table, slots). The cotangent is
# float64 for a float64 table, and otherwise narrower.
STEP = Operator(
    name="embedding_tables_step",
    result_types=_updated_types,
    reference=reference.step,
    xla=_fed_by(bag_operator.SPARSE_GRADIENT.xla),
    kernels={
        "cpu": Backend(_cpu_step_tiling, _step_on_cpu, tilings.CPU_SWEEP),
        "cuda": _fed_by(bag_operator.SPARSE_GRADIENT.kernels["cuda"]),
    },
)
# (table, slots, int32 rows [C], values [C, D] in the dtype of the slots, scalars) ->
# (table, slots). No row of the table appears twice, and the other entries are skipped.
APPLY = Operator(
    name="embedding_tables_apply",
    result_types=_updated_types,
    reference=reference.apply,
    xla=Backend.untiled(_apply_in_xla),
    kernels={"cpu": Backend(_cpu_apply_tiling, _apply_on_cpu, tilings.CPU_SWEEP)},
)
