"""Connects the write of a `LatentCache` to the cache write's kernels.

The GPU's kernel takes whole keys if their rows are aligned. In all other cases a kernel takes only
the groups of latent elements, as `cache_rows` describes.
"""

import jax
import numpy as np

from jax_ascend_ops.attention import cache_rows
from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.indexer.kernels import write as indexer_kernels
from jax_ascend_ops.indexer.kernels.write_shortcut import WriteShortcut
from jax_ascend_ops.pallas.backends.gpu.tiling import has_aligned_rows
from jax_ascend_ops.pallas.cache_write import gpu as gpu_write
from jax_ascend_ops.pallas.cache_write import tiling as write_tiling

_IN_TWO_STEPS = {
    platform: cache_rows.in_two_steps(kernel) for platform, kernel in indexer_kernels.WRITE.items()
}


def _gpu_tiling(
    device: Device,
    keys: LatentKeys[ArrayType],
    bits: ArrayType,
    slots: ArrayType,
    *,
    dtype: np.dtype,
    **knobs: int,
) -> object:
    if not has_aligned_rows(keys.width, dtype):
        return _IN_TWO_STEPS["cuda"].make_tiling(device, keys, bits, slots, dtype=dtype, **knobs)
    width = keys.groups * LATENT_GROUP
    extents = write_tiling.WriteExtents((keys.slots, width), slots.size, width, 1, LATENT_GROUP)
    converts_fp8 = indexer_kernels.converts_fp8(device, cache_rows.QUANTISER)
    return write_tiling.gpu_tiling_with_tails(extents, converts_fp8=converts_fp8, **knobs)


def _write_on_gpu(
    tiling: write_tiling.GpuWriteTiling,
    keys: LatentKeys[jax.Array],
    bits: jax.Array,
    slots: jax.Array,
    *,
    dtype: np.dtype,
    interpret: bool,
) -> LatentKeys[jax.Array]:
    if tiling.parts is None:
        in_two_steps = _IN_TWO_STEPS["cuda"].run
        return in_two_steps(tiling, keys, bits, slots, dtype=dtype, interpret=interpret)
    general = cache_rows.QUANTISER.for_keys_of(dtype)
    written = gpu_write.write_rows(
        general,
        WriteShortcut(general, tiling.converts_fp8),
        tiling,
        gpu_write.Stored(*(stored.reshape(keys.slots, -1) for stored in keys)),
        floats.from_bits(bits, dtype),
        slots,
        codes_per_byte=1,
        convert_tail=lambda x: cache_rows.round_to_bfloat16(floats.to_bits(x), dtype),
        interpret=interpret,
    )
    return LatentKeys(*(new.reshape(old.shape) for new, old in zip(written, keys, strict=True)))


WRITE = _IN_TWO_STEPS | {"cuda": Backend(_gpu_tiling, _write_on_gpu, write_tiling.GPU_SWEEP)}
