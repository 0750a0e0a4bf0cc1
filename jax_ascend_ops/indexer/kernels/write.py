"""Connects the cache write to its Pallas kernels."""

import functools
import math
from collections.abc import Callable

import jax
from jax import lax

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.indexer.formats import FP8_DTYPES
from jax_ascend_ops.indexer.kernels.write_shortcut import WriteShortcut
from jax_ascend_ops.indexer.operands import WriteInputs, write_as_bytes
from jax_ascend_ops.indexer.quantiser import Quantiser
from jax_ascend_ops.pallas.cache_write import cpu as cpu_write
from jax_ascend_ops.pallas.cache_write import gpu as gpu_write
from jax_ascend_ops.pallas.cache_write import tiling as write_tiling
from jax_ascend_ops.pallas.cache_write import tpu as tpu_write
from jax_ascend_ops.pallas.tiling import Tiling

_FP8_CAPABILITY = 8, 9  # The first GPUs that convert to FP8, such as the L4.


def _write_tiling(
    make_tiling: Callable[..., Tiling],
    device: Device,
    operands: WriteInputs[ArrayType],
    *,
    quantiser: Quantiser,
    **knobs: int,
) -> Tiling:
    tokens, width = operands.x.shape
    extents = write_tiling.WriteExtents(
        operands.cache.shape, tokens, width, quantiser.codes_per_byte, quantiser.group
    )
    return make_tiling(extents, **knobs)


def converts_fp8(device: Device, quantiser: Quantiser) -> bool:
    """Whether the GPU's own conversion can make the codes."""
    # An export may run on an older GPU than the one that is assumed for it.
    can_convert = (device.capability or (0, 0)) >= _FP8_CAPABILITY and not device.exported
    return can_convert and quantiser.element_format in FP8_DTYPES


def _gpu_write_tiling(
    device: Device, operands: WriteInputs[ArrayType], *, quantiser: Quantiser, **knobs: int
) -> Tiling:
    converts = converts_fp8(device, quantiser)
    make_tiling = functools.partial(write_tiling.gpu_tiling, converts_fp8=converts)
    return _write_tiling(make_tiling, device, operands, quantiser=quantiser, **knobs)


def _tpu_write_tiling(
    device: Device, operands: WriteInputs[ArrayType], *, quantiser: Quantiser, **knobs: int
) -> Tiling:
    tiling = _write_tiling(write_tiling.tpu_tiling, device, operands, quantiser=quantiser, **knobs)
    is_uncompiled = quantiser.ceil_scale or quantiser.flashmla_scale
    return write_tiling.UncompiledWriteTiling(**vars(tiling)) if is_uncompiled else tiling


def _write_on_cpu(
    tiling: write_tiling.CpuWriteTiling, operands: WriteInputs[jax.Array], *, quantiser: Quantiser
) -> tuple[jax.Array, jax.Array]:
    cache, scales = cpu_write.write_rows(
        quantiser.for_keys_of(operands.x.dtype),
        tiling,
        operands.cache,
        operands.scales if quantiser.writes_scales else None,
        operands.x,
        operands.slots,
        codes_per_byte=quantiser.codes_per_byte,
    )
    return cache, operands.scales if scales is None else scales


def _write_on_gpu(
    tiling: write_tiling.GpuWriteTiling,
    operands: WriteInputs[jax.Array],
    *,
    quantiser: Quantiser,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    general = quantiser.for_keys_of(operands.x.dtype)

    def write(cache: jax.Array, scales: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        cache, scales, _ = gpu_write.write_rows(
            general,
            WriteShortcut(general, tiling.converts_fp8),
            tiling,
            gpu_write.Stored(cache, scales),
            operands.x,
            operands.slots,
            codes_per_byte=quantiser.codes_per_byte,
            interpret=interpret,
        )
        return cache, scales

    return _write_as_matrices(write, operands, quantiser)


def _write_on_tpu(
    tiling: write_tiling.WriteTiling,
    operands: WriteInputs[jax.Array],
    *,
    quantiser: Quantiser,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    x, step = operands.x, quantiser.codes_per_byte

    def write(cache: jax.Array, scales: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        # Mosaic TPU cannot combine neighbouring elements, so for 4-bit codes the even and the odd
        # elements arrive as separate arrays.
        planes = [x[:, k::step] for k in range(step)]
        if interpret and step == 2:
            # If XLA fuses these slices with a kernel's padding, some CPUs pass bfloat16 through
            # float32, and flush its subnormals on the way back.
            planes = lax.optimization_barrier(planes)
        general = quantiser.for_keys_of(x.dtype)
        return tpu_write.write_rows(
            general, tiling, cache, scales, planes, operands.slots, interpret=interpret
        )

    return _write_as_matrices(write, operands, quantiser)


def _write_as_matrices(
    write: Callable[[jax.Array, jax.Array | None], tuple[jax.Array, jax.Array | None]],
    operands: WriteInputs[jax.Array],
    quantiser: Quantiser,
) -> tuple[jax.Array, jax.Array]:
    """Calls `write(cache, scales)` with a row for each slot, and None for scales that it keeps."""

    def write_bytes(cache: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        slot_count = math.prod(cache.shape[:-1])
        new_cache, new_scales = write(
            cache.reshape(slot_count, -1),
            scales.reshape(slot_count, -1) if quantiser.writes_scales else None,
        )
        new_scales = scales if new_scales is None else new_scales.reshape(scales.shape)
        return new_cache.reshape(cache.shape), new_scales

    return write_as_bytes(write_bytes, operands)


WRITE = {
    "cpu": Backend(
        functools.partial(_write_tiling, write_tiling.cpu_tiling),
        _write_on_cpu,
        write_tiling.CPU_SWEEP,
    ),
    "cuda": Backend(_gpu_write_tiling, _write_on_gpu, write_tiling.GPU_SWEEP),
    "tpu": Backend(_tpu_write_tiling, _write_on_tpu, write_tiling.TPU_SWEEP),
}
