"""The table's gradient on a GPU: positions are sorted by row, and a kernel sums each run."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.shares import Shares, first_by_row
from jax_ascend_ops.bag.tiles import gradient_term
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.pallas.bag_gradient import tiling as gradient_tiling
from jax_ascend_ops.pallas.bag_gradient.gpu import sum_runs


def _plan(
    device: Device,
    cotangent: Any,
    indices: Any,
    *operands: Any,
    table_rows: int,
    mode: str,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    **knobs: Any,
) -> gradient_tiling.GpuSegmentTiling:
    table_shape, bags = (table_rows, cotangent.shape[1]), cotangent.shape[0]
    return gradient_tiling.gpu_segments(table_shape, cotangent.dtype, indices.size, bags, **knobs)


def _sum_by_target(
    tiling: Any, shares: Shares, targets: jax.Array, count: int, dtype: Any, interpret: bool
) -> jax.Array:
    """[count, D]: the sum of the shares of each target. `count` stands for none."""
    targets, order = lax.sort((targets, iota(targets.size)), num_keys=1, is_stable=True)
    factors = None if shares.factors is None else take(shares.factors, order)
    return sum_runs(
        gradient_term,
        tiling,
        jax.ShapeDtypeStruct((count, shares.cotangent.shape[1]), dtype),
        (shares.cotangent, shares.winners),
        jnp.maximum(take(shares.owners, order), 0),
        (factors, None if shares.winners is None else order),
        targets,
        interpret=interpret,
    )


def _dense(tiling: Any, *operands: Any, interpret: bool, **attributes: Any) -> jax.Array:
    shares, table_rows = Shares.of(*operands, **attributes), attributes["table_rows"]
    return _sum_by_target(tiling, shares, shares.rows, table_rows, operands[0].dtype, interpret)


def _sparse(tiling: Any, *operands: Any, interpret: bool, **attributes: Any) -> Any:
    shares, table_rows = Shares.of(*operands, **attributes), attributes["table_rows"]
    size = shares.rows.size
    firsts = take(first_by_row(shares.rows, table_rows), shares.rows)
    firsts = jnp.where(shares.rows < table_rows, firsts, int32(size))
    totals = _sum_by_target(tiling, shares, firsts, size, operands[0].dtype, interpret)
    return jnp.where(firsts == iota(size), shares.rows, int32(table_rows)), totals


DENSE = Backend(_plan, _dense, gradient_tiling.GPU_SEGMENT_SWEEP)
SPARSE = Backend(_plan, _sparse, gradient_tiling.GPU_SEGMENT_SWEEP)
