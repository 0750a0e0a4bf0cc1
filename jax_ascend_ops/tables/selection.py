"""Picks one stack's bags out of a batch, and counts their indices from the top of the stack."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.bags import Bags, count_at_most
from jax_ascend_ops.bag.operator import make_bags
from jax_ascend_ops.bag.options import Options
from jax_ascend_ops.core import floats, inputs
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.indexing import clamp, iota, take
from jax_ascend_ops.core.operator import Backend, Operator, Request
from jax_ascend_ops.core.types import ArrayType, Extent
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling
from jax_ascend_ops.pallas.stack_bags.cpu import select_bags
from jax_ascend_ops.pallas.tiling import require_elements
from jax_ascend_ops.tables import reference
from jax_ascend_ops.tables.layout import Layout, Stack

# Indices that name no row of any stack.
PADDING, INVALID = -1, -2

_Selected = tuple[jax.Array, jax.Array, jax.Array | None]


class Batch(NamedTuple):
    """The arrays that say which rows to pool.

    Attributes:
        indices: [N], ordered by feature and then by sample. Each counts within its own table.
        offsets: [F · B + 1].
        weights: The per-sample weights [N], or None.
    """

    indices: jax.Array
    offsets: jax.Array
    weights: jax.Array | None

    def samples(self, layout: Layout) -> Extent:
        return (self.offsets.shape[0] - 1) // layout.num_features

    def is_empty(self, layout: Layout) -> bool:
        return inputs.is_empty(self.indices.shape[0], self.samples(layout))


class Pooling(NamedTuple):
    """The static arguments that go with a `Batch`."""

    mode: Literal["sum", "mean"] = "sum"
    skip_negative: bool = False

    @property
    def bag_options(self) -> Options:
        """For the bags that `bags_by_stack` gives."""
        return Options(
            self.mode,
            include_last_offset=True,
            padding_idx=PADDING if self.skip_negative else None,
            scale_grad_by_freq=False,
        )


def bags_by_stack(
    batch: Batch, layout: Layout, pooling: Pooling, request: Request
) -> dict[int, Bags]:
    """For each stack that a feature reads, its features' bags, in order.

    They keep all N positions, and fill the first. An index that is outside its own table becomes
    `INVALID`, or with `skip_negative` perhaps `PADDING`. So it cannot reach a neighbouring table.
    """
    bags = make_bags(*batch, pooling.bag_options, request)
    return {
        number: _bags_of_stack(bags, stack, layout, pooling.skip_negative, request)
        for number, stack in enumerate(layout.stacks)
        if stack.features
    }


def _bags_of_stack(
    bags: Bags, stack: Stack, layout: Layout, skip_negative: bool, request: Request
) -> Bags:
    tables = [layout.feature_table_map[feature] for feature in stack.features]
    features = [
        (feature, layout.places[table].first_row, layout.tables[table].rows)
        for feature, table in zip(stack.features, tables, strict=True)
    ]
    indices, bounds, positions = compute(
        SELECT,
        request.for_step(SELECT),
        bags.indices,
        bags.bounds,
        jnp.asarray(np.array(features, np.int32)),
        samples=bags.num_bags // layout.num_features,
        if_negative=PADDING if skip_negative else INVALID,
        if_too_large=INVALID,
        with_positions=bags.weights is not None,
    )
    if bags.weights is None:
        return Bags(indices, bounds, None)
    weights = bags.weights.astype(floats.accumulator_dtype(stack.format.dtype))
    return Bags(indices, bounds, take(weights, positions))


def _result_types(
    indices: ArrayType,
    bounds: ArrayType,
    features: ArrayType,
    *,
    samples: Extent,
    with_positions: bool,
    **_: object,
) -> tuple[ArrayType, ArrayType, ArrayType | None]:
    new_bounds = jax.ShapeDtypeStruct((features.shape[0] * samples + 1,), jnp.int32)
    return indices, new_bounds, indices if with_positions else None


def _rebase(
    indices: jax.Array, first_row: jax.Array, rows: jax.Array, if_negative: int, if_too_large: int
) -> jax.Array:
    in_stack = jnp.where(indices < rows, indices + first_row, np.int32(if_too_large))
    return jnp.where(indices < 0, np.int32(if_negative), in_stack)


def _select_in_xla(
    indices: jax.Array,
    bounds: jax.Array,
    features: jax.Array,
    *,
    samples: Extent,
    if_negative: int,
    if_too_large: int,
    with_positions: bool,
) -> _Selected:
    size, count = indices.shape[0], features.shape[0]
    old_bounds = take(bounds, features[:, :1] * samples + iota(samples + 1)[None])
    lengths = old_bounds[:, -1] - old_bounds[:, 0]
    stops = jnp.cumsum(lengths, dtype=jnp.int32)
    shifts = old_bounds[:, -1] - stops
    new_bounds = jnp.append((old_bounds[:, :-1] - shifts[:, None]).reshape(-1), stops[-1])
    feature, is_used = clamp(count_at_most(stops, size), count), iota(size) < stops[-1]
    positions = jnp.where(is_used, iota(size) + take(shifts, feature), 0)
    table = take(features[:, 1], feature), take(features[:, 2], feature)
    rows = _rebase(take(indices, positions), *table, if_negative, if_too_large)
    rows = jnp.where(is_used, rows, np.int32(if_negative))
    return rows, new_bounds, positions if with_positions else None


def _cpu_tiling(
    device: Device, indices: ArrayType, *others: ArrayType, samples: int, **_: object
) -> CpuTiling:
    require_elements(indices.size, "indices")
    require_elements(samples, "samples")
    return CpuTiling(threads=1)


def _select_on_cpu(
    tiling: CpuTiling,
    indices: jax.Array,
    bounds: jax.Array,
    features: jax.Array,
    *,
    samples: int,
    if_negative: int,
    if_too_large: int,
    with_positions: bool,
) -> _Selected:
    return select_bags(
        functools.partial(_rebase, if_negative=if_negative, if_too_large=if_too_large),
        indices,
        bounds,
        features,
        samples=samples,
        fill=if_negative,
        with_positions=with_positions,
    )


# (indices, bounds, int32 [K, 3]: each feature's number, and its table's first row and row count)
# -> (indices, bounds, the position that each index came from or None)
SELECT = Operator(
    name="embedding_tables_select",
    result_types=_result_types,
    reference=reference.select,
    xla=Backend.untiled(_select_in_xla),
    kernels={"cpu": Backend(_cpu_tiling, _select_on_cpu)},
    is_internal=True,
)
