"""Tilings: how each kernel cuts up its work.

A tiling is a frozen record made by a pure function of shapes and dtypes, which raises `Declined`
for a case that the kernel cannot take. Keyword arguments override its choices, so that tests can
reach every boundary with small arrays.
"""

import dataclasses
import math

import numpy as np

GPU_THREADS = 128
GPU_VECTOR_BYTES = 16
TPU_LANES = 128

# Upstream's dividing line between narrow and wide embedding rows.
NARROW_ROW_BYTES = 512


class Declined(Exception):
    """A kernel cannot take this case. The message says why."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Tiling:
    """Base of the kernels' tilings.

    Attributes:
        copies: Says so if XLA must copy an operand to feed the kernel.
    """

    copies: str | None = None

    @property
    def drawback(self) -> str | None:
        """Why the automatic choice should pass over the kernel, or None."""
        return self.copies

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value is not None}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def growing_spans(total: int, first: int, growth: int) -> tuple[tuple[int, int], ...]:
    """Cuts [0, total) into spans that end at first, first * growth, first * growth², ..."""
    spans = []
    start, stop = 0, first
    while start < total:
        spans.append((start, min(stop, total)))
        start, stop = stop, stop * growth
    return tuple(spans)


def require_32_bit(dtype: np.dtype) -> None:
    if dtype.itemsize > 4:
        raise Declined(f"it has no {dtype} arithmetic")


def require_elements(count: int, what: str) -> None:
    if count == 0:
        raise Declined(f"there are no {what}, so there is nothing to launch")
    if count >= 2**31:
        raise Declined(f"it counts {what} in 32 bits, and there are {count}")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuStreamTiling(Tiling):
    """A flat array in tiles, dealt to the blocks in turn.

    Attributes:
        tile: Elements that a block holds at once.
        vector: Elements in one load of one thread.
        blocks: Blocks launched.
        loops: The most whole tiles that any block takes.
        tail: Elements after the last whole tile. They are covered by one more tile that ends at the
            array's end and so overlaps its neighbour, since Mosaic GPU has no masked loads.
    """

    tile: int
    vector: int
    blocks: int
    loops: int
    tail: int


def gpu_search(
    size: int, dtype: np.dtype, *, tile: int = 2048, max_blocks: int = 1024
) -> GpuStreamTiling:
    """Few enough blocks to be resident together, so that all of them stop early together.

    Fewer elements than one for each thread must be padded by the caller.
    """
    require_32_bit(dtype)
    require_elements(size, "elements")
    size = max(size, GPU_THREADS)
    while tile > size:
        tile //= 2
    blocks = min(size // tile, max_blocks)
    return GpuStreamTiling(
        tile=tile,
        vector=min(GPU_VECTOR_BYTES // dtype.itemsize, tile // GPU_THREADS),
        blocks=blocks,
        loops=ceil_div(size // tile, blocks),
        tail=size % tile,
        copies="bool operands are copied to bytes first" if dtype == np.bool_ else None,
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

    rows: str
    columns: int
    threads: int
    vector: int
    rows_in_flight: int


def _check_bag(table_shape: tuple[int, ...], dtype: np.dtype, positions: int, bags: int) -> None:
    require_32_bit(dtype)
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
    _check_bag(table_shape, dtype, positions, bags)
    width = table_shape[1]
    if width % 64:
        raise Declined(f"the table's width must be a multiple of 64; it is {width}")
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
class TpuStreamTiling(Tiling):
    """An array in blocks, pipelined through VMEM.

    Attributes:
        view: The shape that the array is given: [rows, columns], or flat.
        block: The shape of a block. The last along each axis may reach past the view's end.
        grid: Blocks along each axis.
    """

    view: tuple[int, ...]
    block: tuple[int, ...]
    grid: tuple[int, ...]


def tpu_stream(shape: tuple[int, ...], dtype: np.dtype, *, tile: int = 2**17) -> TpuStreamTiling:
    """Blocks of about `tile` elements, if possible in a view that needs no new layout."""
    require_32_bit(dtype)
    size = math.prod(shape)
    require_elements(size, "elements")
    sublanes = 32 // dtype.itemsize
    copies = None
    view: tuple[int, ...]
    block: tuple[int, ...]
    if len(shape) >= 2 and shape[-1] % TPU_LANES == 0:
        view = (size // shape[-1], shape[-1])
        columns = min(view[1], max(tile // sublanes, TPU_LANES))
        rows = min(round_up(view[0], sublanes), round_up(tile // columns, sublanes))
        block = (rows, columns)
        if view[0] % sublanes or (len(shape) > 2 and shape[-2] % sublanes):
            copies = f"XLA may copy the operands, as their rows are no multiple of {sublanes}"
    else:
        view = (size,)
        block = (round_up(min(tile, size), sublanes * TPU_LANES),)
        if len(shape) >= 2:
            copies = "XLA copies the operands to flatten them, as their width is no multiple of 128"
    if dtype in (np.float16, np.bool_):
        copies = f"Mosaic TPU cannot load {dtype}, so XLA converts the operands first"
    grid = tuple(map(ceil_div, view, block))
    return TpuStreamTiling(view=view, block=block, grid=grid, copies=copies)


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
    _check_bag(table_shape, dtype, positions, bags)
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
