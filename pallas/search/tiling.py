"""The tiling of the search's CPU kernel."""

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

GPU_SEARCH_SWEEP = ({"tile": 1024}, {"tile": 4096}, {"tile": 8192}, {"max_blocks": 2048})

CPU_SWEEP = ({"tile": 16}, {"tile": 128}, {"block": 2**14}, {"block": 2**18})

_TILE = 32
_BLOCK_BYTES = 2**18  # at the most, as a block that has begun is not stopped by another's hit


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
        block=block or min(ceil_div(size, blocks_for(cost)), _BLOCK_BYTES // dtype.itemsize),
        tile=power_of_two_within(min(tile or _TILE, size)),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuStreamTiling(Tiling):
    """A flat array in tiles, dealt to the blocks in turn.

    Attributes:
        tile: Elements that a block holds at once.
        vector: Elements in one load of one thread.
        blocks: Blocks launched.
        loops: The most whole tiles that any block takes.
        tail: Elements after the last whole tile. They are covered by one more tile that ends at the
            array's end and so overlaps its neighbour, since Mosaic GPU has no masked loads.
    """

    tile: int
    vector: int
    blocks: int
    loops: int
    tail: int


def gpu_search(
    size: int, dtype: np.dtype, *, tile: int = 2048, max_blocks: int = 1024
) -> GpuStreamTiling:
    """Few enough blocks to be resident together, so that all of them stop early together.

    Fewer elements than one for each thread must be padded by the caller.
    """
    require_32_bit(dtype)
    require_elements(size, "elements")
    size = max(size, GPU_THREADS)
    while tile > size:
        tile //= 2
    blocks = min(size // tile, max_blocks)
    return GpuStreamTiling(
        tile=tile,
        vector=min(GPU_VECTOR_BYTES // dtype.itemsize, tile // GPU_THREADS),
        blocks=blocks,
        loops=ceil_div(size // tile, blocks),
        tail=size % tile,
        copies="bool operands are copied to bytes first" if dtype == np.bool_ else None,
    )
