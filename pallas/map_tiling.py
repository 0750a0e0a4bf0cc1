"""Tilings of the map kernels, and of the kernels that quantise rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ascend_ops.pallas.broadcasting import Shape, merge_axes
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
    tpu_stream,
)

_GPU_WIDEST_ROW = 2**14
_TPU_WIDEST_ROW = 2**16

GPU_SWEEP = ({"tile": 1024}, {"tile": 4096}, {"tile": 8192})
TPU_SWEEP = ({"tile": 2**16}, {"tile": 2**19})


def _power_of_two_in(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuTileTiling(Tiling):
    """Matrices in tiles, one for each block.

    Mosaic GPU has no masked loads. So what is left after the last whole tile along an axis is
    covered by one more, which ends at the edge and overlaps only a tile of the same block.

    Attributes:
        view: The shape that the result is given: [*matrices, rows, columns].
        tile: Rows and columns of a tile.
        threads: Threads along its rows and columns. If they are under 128, the rest repeat them.
        vector: Elements in one load of one thread.
    """

    view: Shape
    tile: tuple[int, int]
    threads: tuple[int, int]
    vector: int

    @property
    def grid(self) -> tuple[int, int, int]:
        *matrices, rows, columns = self.view
        return math.prod(matrices), rows // self.tile[0], columns // self.tile[1]


def _gpu_threads(view: Shape, vector: int, widest: int) -> tuple[int, int]:
    across = min(_power_of_two_in(view[-1] // vector), widest)
    return min(GPU_THREADS // across, _power_of_two_in(view[-2])), across


def _check(operands: Sequence[Any], dtype: np.dtype) -> list[np.dtype]:
    dtypes = [dtype, *(operand.dtype for operand in operands)]
    for each in dtypes:
        require_32_bit(each)
    require_elements(math.prod(np.broadcast_shapes(*(x.shape for x in operands))), "elements")
    return dtypes


def gpu_map(operands: Sequence[Any], dtype: np.dtype, *, tile: int = 2048) -> GpuTileTiling:
    """Tiles of about `tile` elements, with 16-byte vectors of the widest array that is streamed."""
    _check(operands, dtype)
    view, _ = merge_axes([operand.shape for operand in operands])
    *_, rows, columns = view
    streamed = [dtype, *(x.dtype for x in operands if x.size == math.prod(view))]
    vector = GPU_VECTOR_BYTES // max(each.itemsize for each in streamed)
    if math.prod(view) == columns:
        vector = min(vector, _power_of_two_in(min(columns, tile) // GPU_THREADS))
    else:
        vector = math.gcd(vector, columns)  # so that every row starts at a whole vector
    threads = _gpu_threads(view, vector, GPU_THREADS)
    tile_columns = max(_power_of_two_in(min(columns, tile)), threads[1] * vector)
    tile_rows = max(_power_of_two_in(min(rows, tile // tile_columns)), threads[0])
    return GpuTileTiling(view=view, tile=(tile_rows, tile_columns), threads=threads, vector=vector)


def gpu_rows(x: Any, *, tile: int = 2048) -> GpuTileTiling:
    """Whole rows in registers. One of up to 1024 stays in a warp, and needs no barrier."""
    _check([x], x.dtype)
    view = x.size // x.shape[-1], x.shape[-1]
    if view[1] > _GPU_WIDEST_ROW:
        raise Declined(f"a row must fit in registers, {_GPU_WIDEST_ROW} at most; it has {view[1]}")
    if view[1] == 1:
        raise Declined("Mosaic GPU cannot reduce rows of one element")
    vector = math.gcd(GPU_VECTOR_BYTES // x.dtype.itemsize, view[1])
    threads = _gpu_threads(view, vector, 32 if view[1] <= 1024 else GPU_THREADS)
    columns = view[1] - view[1] % (threads[1] * vector)
    rows = max(_power_of_two_in(min(view[0], tile // columns)), threads[0])
    return GpuTileTiling(view=view, tile=(rows, columns), threads=threads, vector=vector)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TpuTileTiling(Tiling):
    """Blocks that are pipelined through VMEM.

    Attributes:
        view: The shape that the result is given: [*matrices, rows, columns], or flat.
        block: Along the last two axes, or the flat one. The last may reach past the view's end.
        operand_views: The shapes that the operands are given; () for a scalar.
    """

    view: Shape
    block: Shape
    operand_views: tuple[Shape, ...]


def tpu_map(operands: Sequence[Any], dtype: np.dtype, *, tile: int = 2**17) -> TpuTileTiling:
    """Blocks of about `tile` elements, if possible in a view that needs no new layout."""
    dtypes = _check(operands, dtype)
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    streamed = [dtype, *(x.dtype for x in operands if x.size == math.prod(shape))]
    narrowest = min(streamed, key=lambda each: each.itemsize)
    if all(operand.size in (1, math.prod(shape)) for operand in operands):
        stream = tpu_stream(shape, narrowest, tile=tile)
        view, block, copies = stream.view, stream.block, stream.copies
        views = [view if x.size == math.prod(shape) else () for x in operands]
    else:
        view, views = merge_axes([operand.shape for operand in operands], keep_last=True)
        views = [each if math.prod(each) > 1 else () for each in views]
        sublanes = 32 // narrowest.itemsize
        columns = min(view[-1], max(tile // sublanes, TPU_LANES))
        rows = round_up(tile // round_up(columns, TPU_LANES), sublanes)
        block, copies = (min(view[-2], rows), columns), None
        if view[-1] % TPU_LANES or view[-2] % sublanes or shape[-2] % sublanes:
            copies = f"XLA may copy the operands, as they are no whole tiles of {sublanes} x 128"
    if np.dtype(np.float16) in dtypes:
        copies = "Mosaic TPU has no float16, so XLA converts it outside the kernel"
    return TpuTileTiling(view=view, block=block, operand_views=tuple(views), copies=copies)


def tpu_rows(x: Any, *, tile: int = 2**18) -> TpuTileTiling:
    """Blocks of whole rows, with about `tile` elements."""
    _check([x], x.dtype)
    rows, columns = view = x.size // x.shape[-1], x.shape[-1]
    if columns > _TPU_WIDEST_ROW:
        raise Declined(
            f"32 rows must fit in VMEM, each {_TPU_WIDEST_ROW} at most; it has {columns}"
        )
    copies = None
    if x.dtype == np.float16:
        copies = "Mosaic TPU has no float16, so XLA converts it outside the kernel"
    elif columns % TPU_LANES or x.shape[-2] % 32:
        copies = "XLA may copy the arrays, as they are no whole tiles of 32 x 128"
    block_rows = min(rows, round_up(ceil_div(tile, round_up(columns, TPU_LANES)), 32))
    return TpuTileTiling(
        view=view, block=(block_rows, columns), operand_views=(view,), copies=copies
    )
