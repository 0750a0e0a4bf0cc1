"""The tiling of the CPU kernel for the gradient of the per-sample weights."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import ColumnTiles, CpuTiling, threads_for
from jax_ascend_ops.pallas.bag.tiling import (
    prefetch_distance,
    register_columns,
    require_work,
    row_cost,
)

CPU_SWEEP = tuple({"prefetch_rows": rows} for rows in (4, 8, 32))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuDotTiling(CpuTiling):
    """Blocks of consecutive positions. `prefetch_rows` is as in `CpuBagTiling`."""

    tiles: ColumnTiles
    positions_per_block: int
    prefetch_rows: int


def cpu_dots(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    columns: int | None = None,
    positions_per_block: int = 1024,
    prefetch_rows: int | None = None,
    threads: int | None = None,
) -> CpuDotTiling:
    require_work(table_shape, positions, bags)
    tiles = ColumnTiles.of(table_shape[1], columns or register_columns(dtype))
    return CpuDotTiling(
        threads=threads or threads_for(positions * row_cost(tiles.width, dtype)),
        tiles=tiles,
        positions_per_block=positions_per_block,
        prefetch_rows=prefetch_rows or max(prefetch_distance(tiles, dtype) // tiles.count, 2),
    )
