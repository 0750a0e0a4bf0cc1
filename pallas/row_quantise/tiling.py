"""The tiling of the row quantiser's CPU kernel."""

import dataclasses
import math

import jax

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    CpuTiling,
    if_tiny,
    items_per_block,
    power_of_two_within,
    threads_for,
)
from jax_ascend_ops.pallas.tiling import require_32_bit, require_elements

CPU_SWEEP = ({"tile": 16}, {"tile": 64}, {"rows_per_block": 64})

_ELEMENT_COST = 6  # in bytes streamed
_BLOCK_ELEMENTS = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuRowTiling(CpuTiling):
    """Blocks of consecutive rows. A row is read twice, `tile` elements at a time."""

    rows_per_block: int
    tile: int


def cpu_rows(
    x: jax.ShapeDtypeStruct,
    *,
    rows_per_block: int | None = None,
    tile: int = 32,
    threads: int | None = None,
) -> CpuRowTiling:
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    require_32_bit(x.dtype)
    require_elements(rows, "rows")
    require_elements(columns, "columns")
    return CpuRowTiling(
        threads=threads or threads_for(rows * columns * _ELEMENT_COST),
        slower=if_tiny(x.size),
        rows_per_block=rows_per_block or items_per_block(rows, columns, _BLOCK_ELEMENTS // columns),
        tile=power_of_two_within(min(tile, columns)),
    )
