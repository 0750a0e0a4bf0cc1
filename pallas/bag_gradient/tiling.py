"""The tilings of the kernels for the table's gradient."""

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
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_WARP
from jax_ascend_ops.pallas.bag.tiling import register_columns, require_work, row_cost
from jax_ascend_ops.pallas.tiling import (
    Declined,
    Tiling,
    ceil_div,
    power_of_two_within,
    require_32_bit,
    require_elements,
)

GPU_SWEEP = ({"span": 32}, {"span": 128}, {"rows_in_flight": 4}, {"rows_in_flight": 16})
CPU_SWEEP = ({"columns": 64}, {"digit_bits": 8}, {"positions_per_block": 2**17})

GPU_GRADIENT_VECTOR = 4  # The float32 elements in a load of 16 bytes.
# With digits this wide, the sort's counters and the cache lines that it writes still fit in L2.
_MAX_DIGIT_BITS = 11
_MAX_SORT_BLOCKS = 64


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuGradientTiling(CpuTiling):
    """A radix sort of the positions by row, and then blocks of consecutive result rows.

    Attributes:
        passes, digit_bits: The sort's passes, and how many bits of the row number each sorts by.
        positions_per_block: The positions of one block of the sort.
        rows_per_block: The result rows of one block.
        compensate_every: As in `CpuBagTiling`.
    """

    tiles: ColumnTiles
    passes: int
    digit_bits: int
    positions_per_block: int
    rows_per_block: int
    compensate_every: int


def _sort_block(positions: int) -> int:
    """The positions in one block of the sort.

    A block of 2¹⁶ fills several cache lines for each digit, so that threads seldom write to the
    same line. Fewer positions are still cut in eight, to keep the threads busy.
    """
    preferred = min(max(ceil_div(positions, 8), 2**14), 2**16)
    return max(preferred, ceil_div(positions, _MAX_SORT_BLOCKS))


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
    compensate_every: int = 64,
    threads: int | None = None,
) -> CpuGradientTiling:
    require_work(table_shape, positions, bags)
    table_rows, width = table_shape
    row_bits = table_rows.bit_length()  # V is a key too, for positions that contribute nothing.
    passes = ceil_div(row_bits, digit_bits or min(max(positions.bit_length(), 4), _MAX_DIGIT_BITS))
    cost = positions * row_cost(width, dtype) + result_rows * width * dtype.itemsize
    min_rows = ceil_div(result_rows, blocks_for(cost))
    return CpuGradientTiling(
        threads=threads or threads_for(cost),
        tiles=ColumnTiles.of(width, columns or register_columns(dtype)),
        passes=passes,
        digit_bits=ceil_div(row_bits, passes),
        positions_per_block=positions_per_block or _sort_block(positions),
        rows_per_block=rows_per_block
        or items_per_block(result_rows, width * dtype.itemsize, min_rows),
        compensate_every=compensate_every,
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuGradientTiling(Tiling):
    """One thread for each span of sorted positions and 16 bytes of the float32 cotangent's row.

    Attributes:
        threads, lanes, rows_in_flight: As in `GpuBagTiling`.
        span: The positions of one thread. Each span leaves two partial sums for the next pass.
    """

    threads: int
    lanes: int
    rows_in_flight: int
    span: int


def gpu_gradient(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    is_max: bool,
    span: int = 64,
    rows_in_flight: int | None = None,
) -> GpuGradientTiling:
    require_32_bit(dtype)
    require_work(table_shape, positions, bags)
    threads, rest = divmod(table_shape[1], GPU_GRADIENT_VECTOR)
    if rest:
        raise Declined(f"the table's width must be a multiple of 4; got {table_shape[1]}")
    require_elements(ceil_div(positions, span) * max(threads, span) + GPU_THREADS * span, "threads")
    # Max mode loads the argmax beside each row.
    in_flight = math.gcd(power_of_two_within(rows_in_flight or (4 if is_max else 8)), span)
    return GpuGradientTiling(
        threads=threads, lanes=math.gcd(threads, GPU_WARP), rows_in_flight=in_flight, span=span
    )
