"""The backends that run the bag's gradients on the CPU and GPU kernels."""

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.index_gradients import IndexGradients
from jax_ascend_ops.bag.kernels.arithmetic import RowPooling, index_gradient
from jax_ascend_ops.bag.options import GradientAttributes, knobs_among
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.pallas.bag_gradient import tiling as tilings
from jax_ascend_ops.pallas.bag_gradient.cpu import dense_gradient, sparse_gradient
from jax_ascend_ops.pallas.bag_gradient.cpu_terms import Operands, SortedTerms
from jax_ascend_ops.pallas.bag_gradient.gpu import sum_runs
from jax_ascend_ops.pallas.bag_weights_gradient import tiling as dot_tilings
from jax_ascend_ops.pallas.bag_weights_gradient.cpu import dot_rows


def _cpu_tiling(
    device: Device,
    cotangent: ArrayType,
    bags: Bags,
    argmax: ArrayType | None,
    *,
    is_dense: bool,
    table_rows: int,
    **keywords: object,
) -> tilings.CpuGradientTiling:
    return tilings.cpu_gradient(
        (table_rows, cotangent.shape[1]),
        cotangent.dtype,
        bags.indices.size,
        bags.num_bags,
        result_rows=table_rows if is_dense else bags.indices.size,
        **knobs_among(keywords),
    )


def sorted_terms(
    tiling: tilings.CpuGradientTiling,
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    *,
    features: int = 1,
    **attributes: Unpack[GradientAttributes],
) -> SortedTerms:
    """The gradient's terms, for a CPU kernel that sums them by row."""
    table_rows = attributes["table_rows"]
    return SortedTerms(
        tiling,
        index_gradient,
        RowPooling("sum", table_rows, padding_idx=None, find_argmax=False, partial=False),
        Operands(cotangent, bags.indices, bags.bounds, bags.weights, argmax),
        table_rows,
        attributes["padding_idx"],
        is_mean=attributes["mode"] == "mean",
        by_frequency=attributes["scale_grad_by_freq"],
        features=features,
    )


def _run_on_cpu(
    tiling: tilings.CpuGradientTiling,
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    *,
    is_dense: bool,
    **attributes: Unpack[GradientAttributes],
) -> jax.Array | tuple[jax.Array, jax.Array]:
    terms = sorted_terms(tiling, cotangent, bags, argmax, **attributes)
    return dense_gradient(terms) if is_dense else sparse_gradient(terms)


def _cpu_weights_tiling(
    device: Device, table: ArrayType, bags: Bags, cotangent: ArrayType, **keywords: object
) -> dot_tilings.CpuDotTiling:
    knobs = knobs_among(keywords)
    return dot_tilings.cpu_dots(table.shape, table.dtype, bags.indices.size, bags.num_bags, **knobs)


def _cpu_weights(
    tiling: dot_tilings.CpuDotTiling,
    table: jax.Array,
    bags: Bags,
    cotangent: jax.Array,
    *,
    padding_idx: int | None,
) -> jax.Array:
    dots = dot_rows(tiling, table, bags.indices, bags.bounds, cotangent, padding_idx=padding_idx)
    return dots.reshape(bags.indices.shape)


def _gpu_tiling(
    device: Device,
    cotangent: ArrayType,
    bags: Bags,
    argmax: ArrayType | None,
    *,
    table_rows: int,
    **keywords: object,
) -> tilings.GpuGradientTiling:
    return tilings.gpu_gradient(
        (table_rows, cotangent.shape[1]),
        cotangent.dtype,
        bags.indices.size,
        bags.num_bags,
        is_max=argmax is not None,
        **knobs_among(keywords),
    )


def _sort_by_row(gradients: IndexGradients) -> tuple[jax.Array, jax.Array]:
    """The rows in ascending order, and their positions, which ascend within each row."""
    return lax.sort_key_val(gradients.rows, iota(gradients.rows.size), is_stable=True)


def _gpu_segment_sum(
    tiling: tilings.GpuGradientTiling,
    gradients: IndexGradients,
    order: jax.Array,
    targets: jax.Array,
    num_targets: int,
    dtype: np.dtype,
    interpret: bool,
) -> jax.Array:
    """[num_targets, D]: the per-index gradients summed by target. Target `num_targets` is skipped.

    Position `order[k]` has the target `targets[k]`, and equal targets are adjacent.
    """
    factors = None if gradients.factors is None else take(gradients.factors, order)
    return sum_runs(
        index_gradient,
        tiling,
        jax.ShapeDtypeStruct((num_targets, gradients.cotangent.shape[1]), dtype),
        sources=(gradients.cotangent, gradients.argmax),
        source_rows=take(gradients.segment_ids, order),
        scalars=(factors, None if gradients.argmax is None else order),
        targets=targets,
        interpret=interpret,
    )


def _gpu_dense(
    tiling: tilings.GpuGradientTiling,
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    *,
    interpret: bool,
    **attributes: Unpack[GradientAttributes],
) -> jax.Array:
    gradients = IndexGradients.of(cotangent, bags, argmax, sorts=True, **attributes)
    (rows, order), table_rows = _sort_by_row(gradients), attributes["table_rows"]
    return _gpu_segment_sum(tiling, gradients, order, rows, table_rows, cotangent.dtype, interpret)


def _gpu_sparse(
    tiling: tilings.GpuGradientTiling,
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    *,
    interpret: bool,
    **attributes: Unpack[GradientAttributes],
) -> tuple[jax.Array, jax.Array]:
    gradients = IndexGradients.of(cotangent, bags, argmax, sorts=True, **attributes)
    table_rows, size = attributes["table_rows"], bags.indices.size
    rows, order = _sort_by_row(gradients)
    # Each gradient is added at the first position that names the same row.
    starts_run = jnp.pad(rows[1:] != rows[:-1], (1, 0), constant_values=True)
    firsts = take(order, lax.cummax(jnp.where(starts_run, iota(size), 0)))
    firsts = jnp.where(rows < table_rows, firsts, int32(size))
    totals = _gpu_segment_sum(tiling, gradients, order, firsts, size, cotangent.dtype, interpret)
    return jnp.full(size, int32(table_rows)).at[firsts].set(rows, mode="drop"), totals


CPU_DENSE, CPU_SPARSE = (
    Backend(
        functools.partial(_cpu_tiling, is_dense=is_dense),
        functools.partial(_run_on_cpu, is_dense=is_dense),
        tilings.CPU_SWEEP,
    )
    for is_dense in (True, False)
)
CPU_WEIGHTS = Backend(_cpu_weights_tiling, _cpu_weights, dot_tilings.CPU_SWEEP)
GPU_DENSE = Backend(_gpu_tiling, _gpu_dense, tilings.GPU_SWEEP)
GPU_SPARSE = Backend(_gpu_tiling, _gpu_sparse, tilings.GPU_SWEEP)
