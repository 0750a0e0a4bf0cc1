"""The tiling of the bag's CPU kernel."""

import dataclasses

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    ColumnTiles,
    CpuTiling,
    blocks_for,
    threads_for,
)
from jax_ascend_ops.pallas.bag_tiling import require_work
from jax_ascend_ops.pallas.tiling import ceil_div

CPU_SWEEP = (
    *({"prefetch_rows": rows} for rows in (8, 16, 32, 64)),
    *({"columns": columns} for columns in (32, 64, 128)),
)

# A random row costs at least as much as streaming this many bytes.
_LEAST_ROW_COST = 256
_MOST_GATHERED_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuBagTiling(CpuTiling):
    """Blocks of consecutive bags. Each tile of a bag's columns is pooled in registers.

    Attributes:
        prefetch_rows: How far ahead of its use a row is requested.
        settle_rows: Rows that are added one after the other, between compensations of a sum.
        segment: A longer bag is cut into segments of this many positions, which threads share.
        gathered: Whether XLA gathers the few rows first. It can then compute just those rows of a
            table such as `weight.astype(...)`, which the kernel would need stored whole.
    """

    tiles: ColumnTiles
    bags_per_block: int
    prefetch_rows: int
    settle_rows: int
    segment: int
    gathered: bool


def row_cost(width: int, dtype: np.dtype) -> int:
    """What gathering one row costs, in bytes streamed."""
    return 2 * max(width * dtype.itemsize, _LEAST_ROW_COST)


def prefetch_distance(tiles: ColumnTiles, dtype: np.dtype) -> int:
    """About 4 KiB in flight, in rows."""
    return min(max(4096 // (tiles.columns * dtype.itemsize), 10), 32)


def register_columns(dtype: np.dtype) -> int:
    """The sums that fill AVX2's sixteen registers."""
    return 64 if dtype == np.float64 else 128


def cpu_bag(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    is_max: bool,
    table_is_computed: bool,
    columns: int | None = None,
    bags_per_block: int | None = None,
    prefetch_rows: int | None = None,
    settle_rows: int = 128,
    segment: int = 4096,
    threads: int | None = None,
) -> CpuBagTiling:
    require_work(table_shape, positions, bags)
    # A maximum keeps a sort key beside each value.
    tiles = ColumnTiles.of(table_shape[1], columns or register_columns(dtype) // (1 + is_max))
    cost = (positions + bags) * row_cost(table_shape[1], dtype)
    is_few = (
        positions * table_shape[1] <= _MOST_GATHERED_ELEMENTS and 4 * positions <= table_shape[0]
    )
    return CpuBagTiling(
        threads=threads or threads_for(cost),
        tiles=tiles,
        bags_per_block=bags_per_block or ceil_div(bags, blocks_for(cost)),
        prefetch_rows=prefetch_rows or prefetch_distance(tiles, dtype),
        settle_rows=settle_rows,
        segment=segment,
        gathered=table_is_computed and is_few,
    )
