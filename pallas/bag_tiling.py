"""Tilings of the bag's kernels."""

import dataclasses
import math

import numpy as np

from jax_ascend_ops.pallas.tiling import (
    GPU_THREADS,
    GPU_VECTOR_BYTES,
    TPU_LANES,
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
GPU_SEGMENT_SWEEP = ({"span": 32}, {"span": 128}, {"rows_in_flight": 4}, {"rows_in_flight": 16})
TPU_BAG_SWEEP = ({"rows_in_flight": 16}, {"rows_in_flight": 128}, {"bags_per_block": 512})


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

    rows: str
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
        rows="narrow" if narrow else "wide",
        columns=columns,
        threads=threads,
        vector=vector,
        rows_in_flight=rows_in_flight or (16 if narrow else 8 if vector * loads <= 4 else 4),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuSegmentTiling(Tiling):
    """One block for each span of sorted positions and tile of columns.

    Attributes:
        columns, vector, rows_in_flight: As in `GpuBagTiling`.
        span: Positions of one block. Each pass leaves two for each span to the next.
    """

    columns: int
    vector: int
    rows_in_flight: int
    span: int


def gpu_segments(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    span: int = 64,
    rows_in_flight: int | None = None,
) -> GpuSegmentTiling:
    """The rows that it reads are float32, whatever the table's dtype."""
    require_32_bit(dtype)
    rows = gpu_bag(table_shape, np.dtype(np.float32), positions, bags)
    require_elements(ceil_div(positions, span) * (table_shape[1] // rows.columns), "blocks")
    depth = math.gcd(rows_in_flight or min(rows.rows_in_flight, 8), span)
    return GpuSegmentTiling(
        columns=rows.columns,
        vector=rows.vector,
        rows_in_flight=depth,
        span=min(span, round_up(positions, depth)),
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

    rows: str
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
        rows="narrow" if narrow else "wide",
        columns=TPU_LANES * max(n for n in range(1, 9) if lane_tiles % n == 0),
        bags_per_block=min(bags_per_block, round_up(bags, 16)),
        rows_in_flight=min(rows_in_flight or (64 if narrow else 32), window),
        rows_per_copy=1 if dtype.itemsize == 4 else 8,
        window=window,
    )
