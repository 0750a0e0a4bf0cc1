"""Connects the bag's four operators to their CPU kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag.bags import Bags, pooled_dtype, take_rows
from jax_ascend_ops.bag.tiles import RowPooling, gradient_term
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.pallas.bag import tiling as bag_tiling
from jax_ascend_ops.pallas.bag.cpu import pool_bags
from jax_ascend_ops.pallas.bag_gradient import tiling as gradient_tiling
from jax_ascend_ops.pallas.bag_gradient.cpu import Operands, TableGradient
from jax_ascend_ops.pallas.bag_weights_gradient import tiling as dot_tiling
from jax_ascend_ops.pallas.bag_weights_gradient.cpu import dot_rows


def _plan_forward(
    device: Device,
    table: Any,
    *operands: Any,
    mode: str,
    padding_idx: int | None,
    find_winners: bool,
    scale_grad_by_freq: bool,
    partial: bool = False,
    table_is_computed: bool = False,
    **knobs: Any,
) -> bag_tiling.CpuBagTiling:
    bags = Bags(*operands)
    return bag_tiling.cpu_bag(
        table.shape,
        table.dtype,
        bags.indices.size,
        bags.count,
        is_max=mode == "max",
        table_is_computed=table_is_computed,
        **knobs,
    )


def _forward(
    tiling: bag_tiling.CpuBagTiling,
    table: jax.Array,
    *operands: Any,
    mode: str,
    padding_idx: int | None,
    find_winners: bool,
    scale_grad_by_freq: bool,
    partial: bool = False,
    table_is_computed: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    pooling = RowPooling(mode, table.shape[0], padding_idx, find_winners, partial)
    dtypes = [pooled_dtype(table.dtype, mode, partial)] + [jnp.int32] * find_winners
    if tiling.strategy == "gathered":
        table = take_rows(table, Bags(*operands).indices.reshape(-1))
    y, *winners = pool_bags(pooling, dtypes, tiling, table, *operands)
    return y, winners[0] if find_winners else None


def _plan_gradient(
    is_dense: bool,
    device: Device,
    cotangent: Any,
    indices: Any,
    *operands: Any,
    table_rows: int,
    mode: str,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    **knobs: Any,
) -> gradient_tiling.CpuGradientTiling:
    (bags, width), result_rows = cotangent.shape, table_rows if is_dense else indices.size
    return gradient_tiling.cpu_gradient(
        (table_rows, width), cotangent.dtype, indices.size, bags, result_rows, **knobs
    )


def _gradient(
    is_dense: bool,
    tiling: gradient_tiling.CpuGradientTiling,
    *operands: Any,
    table_rows: int,
    mode: str,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
) -> Any:
    kernel = TableGradient(
        tiling,
        gradient_term,
        RowPooling("sum", table_rows, padding_idx=None, find_winners=False, partial=False),
        Operands(*operands),
        table_rows,
        padding_idx,
        is_mean=mode == "mean",
        by_frequency=scale_grad_by_freq,
    )
    return kernel.dense() if is_dense else kernel.sparse()


def _plan_weights_gradient(
    device: Device,
    table: Any,
    indices: Any,
    bounds: Any,
    cotangent: Any,
    *,
    padding_idx: int | None,
    **knobs: Any,
) -> dot_tiling.CpuDotTiling:
    return dot_tiling.cpu_dots(table.shape, table.dtype, indices.size, cotangent.shape[0], **knobs)


def _weights_gradient(
    tiling: dot_tiling.CpuDotTiling,
    table: jax.Array,
    indices: jax.Array,
    *others: Any,
    **named: Any,
) -> jax.Array:
    return dot_rows(tiling, table, indices, *others, **named).reshape(indices.shape)


FORWARD = Backend(_plan_forward, _forward, bag_tiling.CPU_SWEEP)
DENSE_GRADIENT, SPARSE_GRADIENT = (
    Backend(
        functools.partial(_plan_gradient, is_dense),
        functools.partial(_gradient, is_dense),
        gradient_tiling.CPU_SWEEP,
    )
    for is_dense in (True, False)
)
WEIGHTS_GRADIENT = Backend(_plan_weights_gradient, _weights_gradient, dot_tiling.CPU_SWEEP)
