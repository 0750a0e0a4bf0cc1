"""The tilings of the search kernels for CPUs and GPUs. The TPU's is a `TpuStreamTiling`."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, blocks_for, if_tiny, threads_for
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_VECTOR_BYTES
from jax_ascend_ops.pallas.tiling import (
    Tiling,
    ceil_div,
    power_of_two_within,
    require_32_bit,
    require_elements,
)

GPU_SWEEP = ({"tile": 1024}, {"tile": 4096}, {"tile": 8192}, {"max_blocks": 2048})

CPU_SWEEP = ({"tile": 16}, {"tile": 128}, {"block": 2**14}, {"block": 2**18})

_TILE = 32
# A block that has started runs on after another block's hit, so blocks are kept small.
_MAX_BLOCK_BYTES = 2**18


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuSearchTiling(CpuTiling):
    """The flat arrays in blocks of `block` elements, tested `tile` at a time."""

    block: int
    tile: int


def cpu_search(
    size: int,
    dtype: np.dtype,
    *,
    block: int | None = None,
    tile: int | None = None,
    threads: int | None = None,
) -> CpuSearchTiling:
    require_elements(size, "elements")
    cost = 2 * size * dtype.itemsize
    return CpuSearchTiling(
        threads=threads or threads_for(cost),
        slower=if_tiny(size),
        block=block or min(ceil_div(size, blocks_for(cost)), _MAX_BLOCK_BYTES // dtype.itemsize),
        tile=power_of_two_within(min(tile or _TILE, size)),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuSearchTiling(Tiling):
    """The flat arrays in tiles, which are assigned to the blocks round-robin.

    Attributes:
        tile: Elements that a block holds at once.
        vector: Elements in one load of one thread.
        blocks: Blocks launched.
        tiles_per_block: The most whole tiles that any block is assigned.
        tail: Elements after the last whole tile. They are covered by one more tile that ends at the
            array's end and so overlaps its neighbour, since Mosaic GPU has no masked loads.
    """

    tile: int
    vector: int
    blocks: int
    tiles_per_block: int
    tail: int


def gpu_search(
    size: int, dtype: np.dtype, *, tile: int = 2048, max_blocks: int = 1024
) -> GpuSearchTiling:
    """Uses few enough blocks that all are resident at once, and so all can stop early at once.

    The kernel pads an array that has fewer elements than a block has threads.
    """
    require_32_bit(dtype)
    require_elements(size, "elements")
    size = max(size, GPU_THREADS)
    while tile > size:
        tile //= 2
    blocks = min(size // tile, max_blocks)
    return GpuSearchTiling(
        tile=tile,
        vector=min(GPU_VECTOR_BYTES // dtype.itemsize, tile // GPU_THREADS),
        blocks=blocks,
        tiles_per_block=ceil_div(size // tile, blocks),
        tail=size % tile,
        copies="XLA would first copy the bool operands to bytes" if dtype == np.bool_ else None,
    )
