"""The backends that run the forward pass on the CPU, GPU and TPU kernels."""

from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.bags import Bags, by_sample, pooled_dtype
from jax_ascend_ops.bag.kernels.arithmetic import RowPooling
from jax_ascend_ops.bag.kernels.gpu_arithmetic import GpuPooling
from jax_ascend_ops.bag.options import ForwardAttributes, Mode, knobs_among
from jax_ascend_ops.bag.packing import Packing, row_width
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import take_rows
from jax_ascend_ops.core.operator import NOT_COMPILED_FOR_TPU, Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling
from jax_ascend_ops.pallas.bag import cpu, gpu, gpu_tiling, tpu
from jax_ascend_ops.pallas.bag import tiling as tilings
from jax_ascend_ops.pallas.bag_bounds.cpu import bounds_from_offsets
from jax_ascend_ops.pallas.tiling import Declined, require_elements


def _bounds_tiling(
    device: Device, offsets: ArrayType, end: ArrayType, *, append_end: bool
) -> CpuTiling:
    require_elements(offsets.size, "offsets")
    return CpuTiling(threads=1)


def _bounds(
    tiling: CpuTiling, offsets: jax.Array, end: jax.Array, *, append_end: bool
) -> jax.Array:
    return bounds_from_offsets(offsets, end, append_end=append_end)


def _pooling(table: jax.Array, attributes: ForwardAttributes) -> tuple[RowPooling, list[np.dtype]]:
    """The arithmetic for a call, and the dtypes of its results: y, then any argmax."""
    mode, find_argmax = attributes["mode"], attributes["find_argmax"]
    partial = attributes.get("partial", False)
    pooling = RowPooling(mode, table.shape[0], attributes["padding_idx"], find_argmax, partial)
    return pooling, [pooled_dtype(table.dtype, attributes)] + [np.dtype(np.int32)] * find_argmax


def _cpu_tiling(
    device: Device,
    table: ArrayType,
    bags: Bags,
    *,
    mode: Mode,
    table_is_computed: bool = False,
    packing: Packing | None = None,
    **keywords: object,
) -> tilings.CpuBagTiling:
    return tilings.cpu_bag(
        (table.shape[0], row_width(table, packing)),
        table.dtype,
        bags.indices.size,
        bags.num_bags,
        is_max=mode == "max",
        table_is_computed=table_is_computed,
        codes_per_byte=None if packing is None else packing.codes_per_byte,
        **knobs_among(keywords),
    )


def _run_on_cpu(
    tiling: tilings.CpuBagTiling,
    table: jax.Array,
    bags: Bags,
    **attributes: Unpack[ForwardAttributes],
) -> tuple[jax.Array, jax.Array | None]:
    pooling, dtypes = _pooling(table, attributes)
    if tiling.strategy == "gathered":
        table = take_rows(table, bags.indices.reshape(-1))
    packing, features = attributes.get("packing"), attributes.get("features", 1)
    y, *argmax = cpu.pool_bags(
        pooling, dtypes, tiling, table, *bags, packing=packing, features=features
    )
    return y, argmax[0] if argmax else None


def _gpu_tiling(
    device: Device,
    table: ArrayType,
    bags: Bags,
    *,
    mode: str,
    packing: Packing | None = None,
    **keywords: object,
) -> gpu_tiling.GpuBagTiling:
    extents = bags.indices.size, bags.num_bags, bags.indices.shape[-1]
    knobs = knobs_among(keywords)
    return gpu_tiling.gpu_bag(table, packing, *extents, is_max=mode == "max", **knobs)


def _run_on_gpu(
    tiling: gpu_tiling.GpuBagTiling,
    table: jax.Array,
    bags: Bags,
    *,
    interpret: bool,
    **attributes: Unpack[ForwardAttributes],
) -> tuple[jax.Array, jax.Array | None]:
    by_row, dtypes = _pooling(table, attributes)
    weights = None if bags.weights is None else bags.weights.astype(jnp.float32)
    y, *argmax = gpu.pool_bags(
        GpuPooling(by_row, interpret),
        dtypes,
        tiling,
        gpu.Operands(table, bags.indices, bags.bounds, weights),
        packing=attributes.get("packing"),
        features=attributes.get("features", 1),
        interpret=interpret,
    )
    return y, argmax[0] if argmax else None


def _tpu_tiling(
    device: Device,
    table: ArrayType,
    bags: Bags,
    *,
    packing: Packing | None = None,
    **keywords: object,
) -> tilings.TpuBagTiling:
    if packing is not None:
        raise Declined("it cannot read a quantised table")
    knobs = knobs_among(keywords)
    return tilings.tpu_bag(table.shape, table.dtype, bags.indices.size, bags.num_bags, **knobs)


def _run_on_tpu(
    tiling: tilings.TpuBagTiling,
    table: jax.Array,
    bags: Bags,
    *,
    interpret: bool,
    **attributes: Unpack[ForwardAttributes],
) -> tuple[jax.Array, jax.Array | None]:
    pooling, dtypes = _pooling(table, attributes)
    indices, bounds, weights = bags.flat()
    weights = None if weights is None else weights.astype(jnp.float32)
    y, *argmax = tpu.pool_bags(
        pooling, dtypes, tiling, table, indices, bounds, weights, interpret=interpret
    )
    return by_sample(y, attributes.get("features", 1)), argmax[0] if argmax else None


CPU_BOUNDS = Backend(_bounds_tiling, _bounds)
CPU = Backend(_cpu_tiling, _run_on_cpu, tilings.CPU_SWEEP)
GPU = Backend(_gpu_tiling, _run_on_gpu, gpu_tiling.GPU_SWEEP)
TPU = Backend(_tpu_tiling, _run_on_tpu, tilings.TPU_SWEEP, reason_to_avoid=NOT_COMPILED_FOR_TPU)
