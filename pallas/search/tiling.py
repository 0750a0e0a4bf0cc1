"""The tiling of the search's CPU kernel."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    CpuTiling,
    blocks_for,
    if_tiny,
    power_of_two_within,
    threads_for,
)
from jax_ascend_ops.pallas.tiling import ceil_div, require_elements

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
