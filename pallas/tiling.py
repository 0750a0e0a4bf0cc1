"""Tilings: how each kernel cuts up its work.

A tiling is a frozen record made by a pure function of shapes and dtypes, which raises `Declined`
for a case that the kernel cannot take. Keyword arguments override its choices, so that tests can
reach every boundary with small arrays. A sweep lists the overrides that `tune` tries. Tuning files
hold them, so a released one stays in its list.
"""

import dataclasses
import math

import numpy as np

GPU_THREADS = 128
GPU_VECTOR_BYTES = 16
TPU_LANES = 128

GPU_SEARCH_SWEEP = ({"tile": 1024}, {"tile": 4096}, {"tile": 8192}, {"max_blocks": 2048})
TPU_STREAM_SWEEP = ({"tile": 2**16}, {"tile": 2**18}, {"tile": 2**19})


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
