"""The tiling of the elementwise CPU kernel."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.pallas.backends.cpu.tiling import (
    CpuTiling,
    blocks_for,
    if_tiny,
    items_per_block,
    power_of_two_within,
    threads_for,
)
from jax_ascend_ops.pallas.tiling import require_32_bit, require_elements, round_up

_ELEMENT_COST = 8  # in bytes streamed
_WHOLE_LINES = 64  # elements
_LOOKUP_FROM = 2**19  # elements, from which filling the table pays
_NEVER = 2**31

CPU_SWEEP = (
    {"tile": 16},
    {"tile": 64},
    {"block": 2**16},
    *({"lookup_from": n} for n in (1, _NEVER)),
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuMapTiling(CpuTiling):
    """The flat array in blocks of `block` elements, computed `tile` at a time.

    The last block also takes what is left over.

    Attributes:
        by_lookup: Whether the function is computed once for every 16-bit value, and the elements
            are then looked up. The results are the same.
    """

    block: int
    tile: int
    by_lookup: bool


def cpu_map(
    size: int,
    dtype: np.dtype,
    *,
    block: int | None = None,
    tile: int = 32,
    lookup_from: int | None = None,
    threads: int | None = None,
) -> CpuMapTiling:
    require_32_bit(dtype)
    require_elements(size, "elements")
    cost = size * _ELEMENT_COST
    least = round_up(size // blocks_for(cost), _WHOLE_LINES)
    block = min(block or items_per_block(size, dtype.itemsize, least), size)
    if lookup_from is None:
        # Lookups go one by one, and 512-bit vectors compute the function sooner.
        lookup_from = _NEVER if host.has_512_bit_vectors() else _LOOKUP_FROM
    return CpuMapTiling(
        threads=threads or threads_for(cost),
        slower=if_tiny(size),
        block=block,
        tile=power_of_two_within(min(tile, block)),
        by_lookup=dtype.itemsize == 2 and size >= lookup_from,
    )
