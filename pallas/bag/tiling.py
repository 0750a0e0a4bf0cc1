"""The tilings of EmbeddingBag's forward kernels on a CPU and a TPU."""

import dataclasses
from typing import Literal

import numpy as np

from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.pallas.backends.cpu.tiling import (
    ColumnTiles,
    CpuTiling,
    blocks_for,
    threads_for,
)
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import (
    Declined,
    Tiling,
    ceil_div,
    require_32_bit,
    require_elements,
    round_up,
)

TPU_SWEEP = ({"rows_in_flight": 16}, {"rows_in_flight": 128}, {"bags_per_block": 512})
CPU_SWEEP = (
    *({"prefetch_rows": rows} for rows in (8, 16, 32, 64)),
    *({"columns": columns} for columns in (32, 64, 128)),
)

# Rows of up to this size are narrow. CANN's kernels draw the line at the same place.
_NARROW_ROW_BYTES = 512
# On a CPU, a shorter row takes no less time to fetch from a random address.
_MIN_ROW_BYTES = 256
_MAX_GATHERED_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuBagTiling(CpuTiling):
    """Blocks of consecutive bags. Each tile of a bag's columns is pooled in registers.

    Attributes:
        strategy: With "direct", the kernel reads the table, which must therefore be in memory. With
            "gathered", XLA first gathers the few rows that are needed. Of a table such as
            `weight.astype(...)` it then computes only those rows.
        prefetch_rows: How many positions ahead of its use a row is prefetched.
        compensate_every: How many rows are added between two Kahan steps.
        segment: Longer bags are cut into segments of this many positions, which threads share.
    """

    strategy: Literal["direct", "gathered"]
    tiles: ColumnTiles
    bags_per_block: int
    prefetch_rows: int
    compensate_every: int
    segment: int


def row_cost(width: int, dtype: np.dtype) -> int:
    """The cost of reading one random row, as the bytes that could be streamed in that time."""
    return 2 * max(width * dtype.itemsize, _MIN_ROW_BYTES)


def prefetch_distance(tiles: ColumnTiles, dtype: np.dtype) -> int:
    """How many rows ahead to prefetch, so that about 4 KiB are in flight.

    Zen 5 can wait for many more cache misses at once, and was measured fastest with 12 KiB.
    """
    bytes_in_flight, most_rows = (12288, 48) if host.processor().name == "znver5" else (4096, 32)
    return min(max(bytes_in_flight // (tiles.columns * dtype.itemsize), 10), most_rows)


def register_columns(dtype: np.dtype) -> int:
    """How many columns' sums fill AVX2's sixteen registers."""
    return 64 if dtype == np.float64 else 128


def cpu_bag(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    is_max: bool,
    table_is_computed: bool,
    codes_per_byte: int | None = None,
    columns: int | None = None,
    bags_per_block: int | None = None,
    prefetch_rows: int | None = None,
    compensate_every: int = 128,
    segment: int = 4096,
    threads: int | None = None,
) -> CpuBagTiling:
    """`codes_per_byte` is None unless the table is quantised."""
    require_work(table_shape, positions, bags)
    # Max mode keeps a sort key beside each value, and decoding needs registers too. Then half as
    # many columns fit.
    is_tight = is_max or (codes_per_byte is not None and not host.has_512_bit_vectors())
    tiles = ColumnTiles.of(table_shape[1], columns or register_columns(dtype) // (1 + is_tight))
    if tiles.columns % (codes_per_byte or 1):
        raise Declined(f"a tile's codes must fill whole bytes; got {tiles.columns} columns")
    cost = (positions + bags) * row_cost(table_shape[1], dtype)
    reads_few_rows = (
        positions * table_shape[1] <= _MAX_GATHERED_ELEMENTS and 4 * positions <= table_shape[0]
    )
    return CpuBagTiling(
        threads=threads or threads_for(cost),
        tiles=tiles,
        bags_per_block=bags_per_block or ceil_div(bags, blocks_for(cost)),
        prefetch_rows=prefetch_rows or prefetch_distance(tiles, dtype),
        compensate_every=compensate_every,
        segment=segment,
        strategy="gathered" if table_is_computed and reads_few_rows else "direct",
    )


def require_work(table_shape: tuple[int, ...], positions: int, bags: int) -> None:
    """Declines a call in which one of these counts is zero, or does not fit in an int32."""
    require_elements(table_shape[0], "table rows")
    require_elements(table_shape[1], "table columns")
    require_elements(positions, "indices")
    require_elements(bags, "bags")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TpuBagTiling(Tiling):
    """Blocks of consecutive bags, whose rows stream through a ring of DMA buffers.

    Attributes:
        strategy: With "narrow", rows are copied whole and the ring is long. With "wide", they are
            copied in tiles of up to 1024 columns.
        columns: The columns of one block.
        bags_per_block: The bags of one block.
        rows_in_flight: The length of the ring, a power of two.
        rows_per_copy: The rows in one DMA. 16-bit rows can only be copied eight at a time.
        window: How many indices are copied to scalar memory at once, a power of two.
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
        raise Declined(
            "the table must be float32 or bfloat16; got float16, which Mosaic TPU cannot load, "
            "and converting it would copy the table"
        )
    if width % TPU_LANES:
        raise Declined(
            f"the table's width must be a multiple of 128; got {width}, and padding it would copy "
            "the table"
        )
    is_narrow = width * dtype.itemsize <= _NARROW_ROW_BYTES
    lane_tiles = width // TPU_LANES
    return TpuBagTiling(
        strategy="narrow" if is_narrow else "wide",
        columns=TPU_LANES * max(n for n in range(1, 9) if lane_tiles % n == 0),
        bags_per_block=min(bags_per_block, round_up(bags, 16)),
        rows_in_flight=min(rows_in_flight or (64 if is_narrow else 32), window),
        rows_per_copy=1 if dtype.itemsize == 4 else 8,
        window=window,
    )
