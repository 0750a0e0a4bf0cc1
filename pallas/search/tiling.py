"""The tiling of the search's CPU kernel."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, power_of_two_within, threads_for
from jax_ascend_ops.pallas.tiling import require_elements

CPU_SWEEP = ({"tile": 16}, {"tile": 128}, {"block": 2**14}, {"block": 2**18})

_TILE_BYTES = 128
_BLOCK_BYTES = 2**18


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
    return CpuSearchTiling(
        threads=threads or threads_for(2 * size * dtype.itemsize),
        block=block or _BLOCK_BYTES // dtype.itemsize,
        tile=power_of_two_within(min(tile or _TILE_BYTES // dtype.itemsize, size)),
    )
