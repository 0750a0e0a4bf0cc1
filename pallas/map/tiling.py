"""The tiling of the elementwise CPU kernel."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    CpuTiling,
    blocks_for,
    items_per_block,
    power_of_two_within,
    threads_for,
)
from jax_ascend_ops.pallas.tiling import require_32_bit, require_elements, round_up

CPU_SWEEP = ({"tile": 16}, {"tile": 64}, {"block": 2**16})

_ELEMENT_COST = 8  # in bytes streamed
_WHOLE_LINES = 64  # elements


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuMapTiling(CpuTiling):
    """The flat array in blocks of `block` elements, computed `tile` at a time.

    The last block also takes what is left over.
    """

    block: int
    tile: int


def cpu_map(
    size: int,
    dtype: np.dtype,
    *,
    block: int | None = None,
    tile: int = 32,
    threads: int | None = None,
) -> CpuMapTiling:
    require_32_bit(dtype)
    require_elements(size, "elements")
    cost = size * _ELEMENT_COST
    least = round_up(size // blocks_for(cost), _WHOLE_LINES)
    block = min(block or items_per_block(size, dtype.itemsize, least), size)
    return CpuMapTiling(
        threads=threads or threads_for(cost),
        block=block,
        tile=power_of_two_within(min(tile, block)),
    )
