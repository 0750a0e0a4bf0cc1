"""The tiling of the CPU kernel for the table's gradient."""

import dataclasses
import math

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    ColumnTiles,
    CpuTiling,
    blocks_for,
    items_per_block,
    threads_for,
)
from jax_ascend_ops.pallas.bag.tiling import gpu_bag, register_columns, require_work, row_cost
from jax_ascend_ops.pallas.tiling import (
    Tiling,
    ceil_div,
    require_32_bit,
    require_elements,
    round_up,
)

GPU_SEGMENT_SWEEP = ({"span": 32}, {"span": 128}, {"rows_in_flight": 4}, {"rows_in_flight": 16})

CPU_SWEEP = ({"columns": 64}, {"digit_bits": 8}, {"positions_per_block": 2**16})

_MOST_DIGIT_BITS = 11  # whose counters, and the lines that they write to, stay in the L2 cache
_MOST_SORT_BLOCKS = 64


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuGradientTiling(CpuTiling):
    """A radix sort of the positions by row, and then blocks of consecutive result rows.

    Attributes:
        passes, digit_bits: The sort's passes, and the bits of a row number that each orders.
        positions_per_block: In the sort.
        rows_per_block: Of the result.
        settle_rows: As in `CpuBagTiling`.
    """

    tiles: ColumnTiles
    passes: int
    digit_bits: int
    positions_per_block: int
    rows_per_block: int
    settle_rows: int


def cpu_gradient(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    result_rows: int,
    *,
    columns: int | None = None,
    digit_bits: int | None = None,
    positions_per_block: int | None = None,
    rows_per_block: int | None = None,
    settle_rows: int = 64,
    threads: int | None = None,
) -> CpuGradientTiling:
    require_work(table_shape, positions, bags)
    table_rows, width = table_shape
    row_bits = table_rows.bit_length()  # V itself is a key, for positions that send nothing
    passes = ceil_div(row_bits, digit_bits or min(max(positions.bit_length(), 4), _MOST_DIGIT_BITS))
    cost = positions * row_cost(width, dtype) + result_rows * width * dtype.itemsize
    least_rows = ceil_div(result_rows, blocks_for(cost))
    return CpuGradientTiling(
        threads=threads or threads_for(cost),
        tiles=ColumnTiles.of(width, columns or register_columns(dtype)),
        passes=passes,
        digit_bits=ceil_div(row_bits, passes),
        positions_per_block=positions_per_block
        or max(ceil_div(positions, _MOST_SORT_BLOCKS), 2**14),
        rows_per_block=rows_per_block
        or items_per_block(result_rows, width * dtype.itemsize, least_rows),
        settle_rows=settle_rows,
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
