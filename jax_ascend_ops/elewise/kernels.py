"""Connects the Elewise formulas to the `map` and `row_quantise` kernels in pallas/."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from jax_ascend_ops.core import casts, division, floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import NOT_COMPILED_FOR_TPU, Backend, Knobs
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.elewise.formulas import Formula
from jax_ascend_ops.elewise.quantisers import DynamicQuantiser
from jax_ascend_ops.pallas.map import cpu as map_cpu
from jax_ascend_ops.pallas.map import gpu as map_gpu
from jax_ascend_ops.pallas.map import tiling as map_tiling
from jax_ascend_ops.pallas.map import tpu as map_tpu
from jax_ascend_ops.pallas.map.arithmetic import Pointwise, Shortcut
from jax_ascend_ops.pallas.row_quantise import cpu as row_cpu
from jax_ascend_ops.pallas.row_quantise import gpu as row_gpu
from jax_ascend_ops.pallas.row_quantise import tiling as row_tiling
from jax_ascend_ops.pallas.row_quantise import tpu as row_tpu
from jax_ascend_ops.pallas.tiling import Tiling

_XLA_FUSES_IT = "XLA can fuse this operation with others, and the kernel was not measured faster"


def pointwise(function: Pointwise, *, takes_divide: bool) -> dict[str, Backend]:
    """The kernels of an elementwise operator, by platform."""
    on_gpu, on_tpu = (
        Pointwise(functools.partial(function.general, divide=divide)) if takes_divide else function
        for divide in (division.divide_on_gpu, floats.divide)
    )
    accelerators = {
        "cuda": _accelerator_map(
            on_gpu, map_tiling.gpu_map, map_gpu.map_tiles, map_tiling.GPU_SWEEP, has_float16=True
        ),
        "tpu": _accelerator_map(
            on_tpu, map_tiling.tpu_map, map_tpu.map_tiles, map_tiling.TPU_SWEEP, has_float16=False
        ),
    }
    # On a CPU, a kernel beats XLA only by branching for each tile, so it needs a shortcut.
    return accelerators if function.shortcut is None else {"cpu": _cpu_map(function)} | accelerators


def _for_tiles(function: Pointwise, dtype: np.dtype, **attributes: Hashable) -> Pointwise:
    """`function` with its attributes bound. It widens its tiles to 32 bits and returns `dtype`."""

    def bind(formula: Formula) -> Formula:
        def of_tiles(*tiles: jax.Array) -> jax.Array:
            return casts.cast_tile(formula(*map(casts.widen, tiles), **attributes), dtype)

        return of_tiles

    general, shortcut = function
    if shortcut is not None:
        shortcut = Shortcut(bind(shortcut.function), shortcut.needs_general)
    return Pointwise(bind(general), shortcut)


def _cpu_map(function: Pointwise) -> Backend:
    def make_tiling(
        device: Device, x: ArrayType, *, dtype: np.dtype, **knobs: int
    ) -> map_tiling.CpuMapTiling:
        return map_tiling.cpu_map(x.size, x.dtype, **knobs)

    def run(tiling: map_tiling.CpuMapTiling, x: jax.Array, *, dtype: np.dtype) -> jax.Array:
        return map_cpu.map_tiles(_for_tiles(function, dtype), dtype, tiling, x).reshape(x.shape)

    return Backend(make_tiling, run, map_tiling.CPU_SWEEP)


def _accelerator_map(
    function: Pointwise,
    tiling_of: Callable[..., Tiling],
    map_tiles: Callable[..., jax.Array],
    sweep: Sequence[Knobs],
    *,
    has_float16: bool,
) -> Backend:
    """Without `has_float16`, the kernel writes such a result as float32, and XLA converts it."""

    def make_tiling(
        device: Device, *operands: ArrayType, dtype: np.dtype, tile: int | None = None, **_: object
    ) -> Tiling:
        return tiling_of(operands, dtype) if tile is None else tiling_of(operands, dtype, tile=tile)

    def run(
        tiling: Tiling,
        *operands: jax.Array,
        dtype: np.dtype,
        interpret: bool,
        **attributes: Hashable,
    ) -> jax.Array:
        written = dtype if has_float16 or dtype != np.float16 else np.dtype(np.float32)
        of_tiles = _for_tiles(function, written, **attributes)
        y = map_tiles(of_tiles, written, tiling, *operands, interpret=interpret)
        return y.astype(dtype).reshape(np.broadcast_shapes(*(x.shape for x in operands)))

    return Backend(make_tiling, run, sweep, reason_to_avoid=_XLA_FUSES_IT)


def _row_kernel(
    tiling_of: Callable[..., Tiling],
    quantise_rows: Callable[..., Sequence[jax.Array]],
    sweep: Sequence[Knobs],
    reason_to_avoid: str | None = None,
    *,
    on_gpu: bool = False,
) -> Backend:
    def make_tiling(device: Device, x: ArrayType, *, asymmetric: bool, **knobs: int) -> Tiling:
        return tiling_of(x, **knobs)

    def run(
        tiling: Tiling, x: jax.Array, *, asymmetric: bool, **options: bool
    ) -> tuple[jax.Array, ...]:
        quantiser = DynamicQuantiser(asymmetric, on_gpu)
        codes, *parameters = quantise_rows(quantiser, tiling, x, **options)
        return codes.reshape(x.shape), *(each.reshape(x.shape[:-1]) for each in parameters)

    return Backend(make_tiling, run, sweep, reason_to_avoid)


DYNAMIC_QUANT = {
    "cpu": _row_kernel(row_tiling.cpu_rows, row_cpu.quantise_rows, row_tiling.CPU_SWEEP),
    "cuda": _row_kernel(
        row_tiling.gpu_rows, row_gpu.quantise_rows, row_tiling.GPU_SWEEP, on_gpu=True
    ),
    "tpu": _row_kernel(
        row_tiling.tpu_rows, row_tpu.quantise_rows, row_tiling.TPU_SWEEP, NOT_COMPILED_FOR_TPU
    ),
}
