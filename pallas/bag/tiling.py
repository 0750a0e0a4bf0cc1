"""The tiling of the bag's CPU kernel."""

import dataclasses
import math
from typing import Literal

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    ColumnTiles,
    CpuTiling,
    blocks_for,
    threads_for,
)
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_VECTOR_BYTES
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import (
    Declined,
    Tiling,
    ceil_div,
    require_32_bit,
    require_elements,
    round_up,
)

# Upstream's dividing line between narrow and wide embedding rows.
NARROW_ROW_BYTES = 512
GPU_BAG_SWEEP = tuple({"rows_in_flight": rows} for rows in (4, 8, 16, 32))
TPU_BAG_SWEEP = ({"rows_in_flight": 16}, {"rows_in_flight": 128}, {"bags_per_block": 512})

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

    strategy: Literal["direct", "gathered"]
    tiles: ColumnTiles
    bags_per_block: int
    prefetch_rows: int
    settle_rows: int
    segment: int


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
        strategy="gathered" if table_is_computed and is_few else "direct",
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuBagTiling(Tiling):
    """One block for each bag and tile of columns.

    Attributes:
        rows: "narrow" rows get all of a row at once and many rows in flight; "wide" rows are split
            into tiles of columns, loaded in wide vectors.
        columns: Columns of one block.
        threads: Threads that share them. The others repeat the same work.
        vector: Elements in one load of one thread.
        rows_in_flight: Rows loaded before the first of them is used.
    """

    strategy: Literal["narrow", "wide"]
    columns: int
    threads: int
    vector: int
    rows_in_flight: int


def require_work(table_shape: tuple[int, ...], positions: int, bags: int) -> None:
    require_elements(table_shape[0], "table rows")
    require_elements(table_shape[1], "table columns")
    require_elements(positions, "indices")
    require_elements(bags, "bags")


def gpu_bag(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    rows_in_flight: int | None = None,
) -> GpuBagTiling:
    require_32_bit(dtype)
    require_work(table_shape, positions, bags)
    width = table_shape[1]
    if width % 16:
        raise Declined(f"the table's width must be a multiple of 16; it is {width}")
    threads = math.gcd(width, GPU_THREADS)
    vector = math.gcd(width // threads, GPU_VECTOR_BYTES // dtype.itemsize)
    narrow = width * dtype.itemsize <= NARROW_ROW_BYTES
    # A wide row's block takes as many vectors a thread as divide the row, up to 8 elements.
    vectors = width // (threads * vector)
    loads = vectors if narrow else max(n for n in range(1, 8 // vector + 1) if vectors % n == 0)
    columns = threads * vector * loads
    require_elements(bags * (width // columns), "blocks")
    return GpuBagTiling(
        strategy="narrow" if narrow else "wide",
        columns=columns,
        threads=threads,
        vector=vector,
        rows_in_flight=rows_in_flight or (16 if narrow else 8 if vector * loads <= 4 else 4),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TpuBagTiling(Tiling):
    """Blocks of consecutive bags, whose rows stream through a ring of DMA buffers.

    Attributes:
        rows: "narrow" rows are copied whole, many at once; "wide" ones in tiles of columns.
        columns: Columns of one block.
        bags_per_block: Bags of one block.
        rows_in_flight: Length of the ring.
        rows_per_copy: Rows in one DMA: 16-bit rows can only be copied eight at a time.
        window: Indices fetched into scalar memory at once.
    """

    strategy: Literal["narrow", "wide"]
    columns: int
    bags_per_block: int
    rows_in_flight: int
    rows_per_copy: int
    window: int


def tpu_bag(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    bags_per_block: int = 128,
    rows_in_flight: int | None = None,
    window: int = 1024,
) -> TpuBagTiling:
    require_32_bit(dtype)
    require_work(table_shape, positions, bags)
    width = table_shape[1]
    if dtype == np.float16:
        raise Declined("Mosaic TPU cannot load float16, and converting would copy the table")
    if width % TPU_LANES:
        raise Declined(f"a width of {width} would copy the table; it must be a multiple of 128")
    narrow = width * dtype.itemsize <= NARROW_ROW_BYTES
    lane_tiles = width // TPU_LANES
    return TpuBagTiling(
        strategy="narrow" if narrow else "wide",
        columns=TPU_LANES * max(n for n in range(1, 9) if lane_tiles % n == 0),
        bags_per_block=min(bags_per_block, round_up(bags, 16)),
        rows_in_flight=min(rows_in_flight or (64 if narrow else 32), window),
        rows_per_copy=1 if dtype.itemsize == 4 else 8,
        window=window,
    )
