"""The operator record of the bag's forward pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.bag import cpu_kernels, reference, xla
from jax_ascend_ops.bag.bags import MAX_POSITIONS, Bags, pooled_dtype
from jax_ascend_ops.bag.tiles import RowPooling
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend, Operator, TuningKey
from jax_ascend_ops.pallas.bag import gpu as gpu_bag
from jax_ascend_ops.pallas.bag import tiling as bag_tiling
from jax_ascend_ops.pallas.bag import tpu as tpu_bag


def _result_types(
    table: Any, *operands: Any, mode: str, find_winners: bool, partial: bool = False, **_: Any
) -> Any:
    shape = (Bags(*operands).count, table.shape[1])
    winners = jax.ShapeDtypeStruct(shape, jnp.int32) if find_winners else None
    return jax.ShapeDtypeStruct(shape, pooled_dtype(table.dtype, mode, partial)), winners


def _plan_kernel(
    make_tiling: Callable[..., Any],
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
) -> Any:
    bags = Bags(*operands)
    return make_tiling(table.shape, table.dtype, bags.indices.size, bags.count, **knobs)


def _run_kernel(
    pool_bags: Callable[..., Any],
    tiling: Any,
    table: jax.Array,
    *operands: Any,
    mode: str,
    padding_idx: int | None,
    find_winners: bool,
    scale_grad_by_freq: bool,
    interpret: bool,
    partial: bool = False,
    table_is_computed: bool = False,
) -> Any:
    indices, bounds, scales = Bags(*operands).flat()
    y, *winners = pool_bags(
        RowPooling(mode, table.shape[0], padding_idx, find_winners, partial),
        [pooled_dtype(table.dtype, mode, partial)] + [jnp.int32] * find_winners,
        tiling,
        table,
        indices,
        bounds,
        None if scales is None else scales.astype(jnp.float32),
        interpret=interpret,
    )
    return y, winners[0] if find_winners else None


def _fold_batch(compute: Callable[..., Any], operands: Any, batched: Any, **attributes: Any) -> Any:
    """With one table for the whole batch, `vmap` is only more bags."""
    if batched[0] or attributes["scale_grad_by_freq"]:  # which counts within each element
        return NotImplemented
    table, *lists = operands
    size = next(x.shape[0] for x, each in zip(operands, batched, strict=True) if each)
    indices, bounds, scales = (
        x if x is None or each else jnp.broadcast_to(x, (size, *x.shape))
        for x, each in zip(lists, batched[1:], strict=True)
    )
    positions = math.prod(indices.shape[1:])
    if is_static(size, positions) and size * positions >= MAX_POSITIONS:
        return NotImplemented
    shift = iota(size) * int32(positions)
    merged_shape = (size * indices.shape[1], *indices.shape[2:])
    count = slots = indices.shape[1]
    if bounds is not None:
        # One more bag for each element takes what lies between its last bag and the next one's.
        count, slots = bounds.shape[1] - 1, bounds.shape[1]
        bounds = jnp.append((bounds + shift[:, None]).reshape(-1), int32(indices.size))
    indices, scales = jax.tree.map(lambda x: x.reshape(merged_shape), (indices, scales))
    y, winners = jax.tree.map(
        lambda x: x.reshape(size, slots, table.shape[1])[:, :count],
        compute(table, indices, bounds, scales),
    )
    if winners is not None:
        winners = jnp.where(winners < 0, -1, winners - shift[:, None, None])
    return y, winners


# Operands: the table, then the fields of `Bags`. Results: y, and the winning positions or None.
EMBEDDING_BAG = Operator(
    name="embedding_bag",
    result_types=_result_types,
    reference=reference.pool,
    xla=Backend(xla.plan, xla.pool, xla.SWEEP),
    kernels={
        "cpu": cpu_kernels.FORWARD,
        "cuda": Backend(
            functools.partial(_plan_kernel, bag_tiling.gpu_bag),
            functools.partial(_run_kernel, gpu_bag.pool_bags),
            bag_tiling.GPU_BAG_SWEEP,
        ),
        "tpu": Backend(
            functools.partial(_plan_kernel, bag_tiling.tpu_bag),
            functools.partial(_run_kernel, tpu_bag.pool_bags),
            bag_tiling.TPU_BAG_SWEEP,
            reason_to_avoid="this version of the kernel has not been compiled for a TPU",
        ),
    },
    fold_batch=_fold_batch,
    tuning_key=TuningKey(ignored=("table_is_computed",)),
)
