"""The forward pass: one call of the bag for each stack."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag import operator as bag_operator
from jax_ascend_ops.bag import row_sharding
from jax_ascend_ops.bag.bags import Bags, by_sample
from jax_ascend_ops.bag.options import Options
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.tables import columns
from jax_ascend_ops.tables.layout import Layout
from jax_ascend_ops.tables.selection import Batch, Pooling, bags_by_stack
from jax_ascend_ops.tables.sharding import Axes, on_each_shard


@functools.partial(jax.jit, static_argnames=("layout", "row_axes", "pooling", "request"))
def lookup(
    stacks: Sequence[jax.Array],
    batch: Batch,
    *,
    layout: Layout,
    row_axes: Axes,
    pooling: Pooling,
    request: Request,
) -> jax.Array:
    """y [B, Σ D]."""
    samples, dtype = batch.samples(layout), layout.result_dtype
    if batch.is_empty(layout):
        return jnp.zeros((samples, layout.width), dtype)

    def pool_stacks(
        axes: Axes, shards: Sequence[jax.Array], batch: Batch
    ) -> tuple[None, jax.Array]:
        parts = []
        for number, bags in bags_by_stack(batch, layout, pooling, request).items():
            table, _, features = layout.stacks[number]
            options = pooling.bag_options._replace(
                table_axes=axes,
                packing=table.packing,
                unrounded=table.bits is None and table.dtype != dtype.name,
                features=len(features),
            )
            y = _pool(shards[number], bags, table.rows, options, request)
            parts.append(y.astype(dtype).reshape(samples, len(features) * table.width))
        return None, columns.join(parts, layout)

    return on_each_shard(pool_stacks, row_axes, stacks, batch)[1]


def _pool(shard: jax.Array, bags: Bags, rows: int, options: Options, request: Request) -> jax.Array:
    """[B · features, D], by sample, from this device's shard of a stack of so many rows."""
    if not options.table_axes:
        return bag_operator.pool(shard, bags, options, request)[0]
    features, options = options.features, options._replace(features=1)
    local_bags, local_options = row_sharding.to_local_indices(bags, shard.shape[0], options)
    y, _ = bag_operator.pool(shard, local_bags, local_options, request)
    return by_sample(row_sharding.nan_for_invalid_bags(y, bags, rows, options), features)
