"""How the Hopper attention kernel's producer gathers a chunk of keys into shared memory.

It takes two steps. `request_chunk` loads what goes through registers, and needs no free stage, so
its latency passes while the producer waits for one. `fill_stage` does the rest.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_ascend_ops.pallas.attention.gpu_tiling import GPU_CHUNK
from jax_ascend_ops.pallas.backends.gpu import gather
from jax_ascend_ops.pallas.backends.gpu.layouts import spread
from jax_ascend_ops.pallas.compat import pl, plgpu

# Converts a tile of uint8 codes to float32, unscaled. A code of 0 must give a finite number.
Decode = Callable[[jax.Array], jax.Array]


class StoredKeys(NamedTuple):
    """Arrays outside the kernel, and refs inside. A key is its decoded codes and then its floats.

    Attributes:
        floats: [pools, slots, width] in the dtype of q: one pool, or one for each sequence.
        codes: uint8 [slots, groups * a multiple of 64], or None. With codes there is one pool.
        scales: float32 [slots, groups], or None.
    """

    floats: Any
    codes: Any = None
    scales: Any = None


class Chunk(NamedTuple):
    """64 entries of a list, in registers.

    Attributes:
        slots: int32 [64], with -1 for a skipped entry.
        codes: uint8 tiles [64, 64], from left to right, with 0 for a skipped entry.
        scales: float32 [64] for each group of tiles.
    """

    slots: jax.Array
    codes: list[jax.Array]
    scales: list[jax.Array]


def request_chunk(keys: StoredKeys, slots_ref: jax.Ref, *, interpret: bool) -> Chunk:
    """Starts the loads for the 64 slots in `slots_ref`."""
    codes, scales = [], []
    if keys.codes is not None:
        rows = plgpu.load(slots_ref, layout=gather.byte_layout().reduce(1), optimized=False)
        for group in range(keys.scales.shape[1]):
            scales.append(gather.load_floats(keys.scales, rows, group, interpret=interpret))
        for column in range(0, keys.codes.shape[1], GPU_CHUNK):
            codes.append(gather.load_bytes(keys.codes, rows, column, interpret=interpret))
    # Next to the load of `rows`, Mosaic would merge the two, and then find no layout for both.
    slots = plgpu.load(slots_ref, layout=gather.copy_layout(), optimized=False)
    return Chunk(slots, codes, scales)


def fill_stage(
    decode: Decode, floats_ref: jax.Ref, chunk: Chunk, stage: jax.Ref, *, interpret: bool
) -> None:
    """Fills `stage` [64, Dk] for wgmma, with zeros for a skipped entry. `floats_ref` is a pool."""
    first_float = stage.shape[1] - floats_ref.shape[1]
    gather.start_row_copies(floats_ref, chunk.slots, stage, first_float, interpret=interpret)

    def store(tile: int) -> None:
        codes, scales = (
            chunk.codes[tile],
            chunk.scales[tile * len(chunk.scales) // len(chunk.codes)],
        )
        values = decode(codes) * spread(scales, (0,), codes.shape, gather.byte_layout())
        stage[:, tile * GPU_CHUNK : (tile + 1) * GPU_CHUNK] = values.astype(stage.dtype)

    for tile in range(len(chunk.codes)):
        # This always holds, but the branch keeps ptxas from decoding later tiles early, which
        # would spill registers.
        always = lax.optimization_barrier(lax.axis_index("block")) >= -tile
        pl.when(always)(functools.partial(store, tile))
    gather.wait_for_row_copies(interpret=interpret)
    plgpu.commit_smem()
