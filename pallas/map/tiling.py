"""The tiling of the elementwise CPU kernel."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.pallas.backends.cpu.tiling import (
    CpuTiling,
    blocks_for,
    if_tiny,
    items_per_block,
    threads_for,
)
from jax_ascend_ops.pallas.backends.gpu.tiling import (
    GPU_THREADS,
    GPU_VECTOR_BYTES,
    GpuTileTiling,
    thread_grid,
)
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES, TpuTileTiling, tpu_stream
from jax_ascend_ops.pallas.broadcasting import merge_axes
from jax_ascend_ops.pallas.tiling import (
    power_of_two_within,
    require_32_bit,
    require_elements,
    round_up,
)

GPU_SWEEP = ({"tile": 1024}, {"tile": 4096}, {"tile": 8192})
TPU_SWEEP = ({"tile": 2**16}, {"tile": 2**19})

_ELEMENT_COST = 8  # in bytes streamed
_WHOLE_LINES = 64  # elements
_LOOKUP_FROM = 2**19  # elements, from which filling the table pays
_NEVER = 2**31

CPU_SWEEP = (
    {"tile": 16},
    {"tile": 64},
    {"block": 2**16},
    *({"lookup_from": n} for n in (1, _NEVER)),
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuMapTiling(CpuTiling):
    """The flat array in blocks of `block` elements, computed `tile` at a time.

    The last block also takes what is left over.

    Attributes:
        by_lookup: Whether the function is computed once for every 16-bit value, and the elements
            are then looked up. The results are the same.
    """

    block: int
    tile: int
    by_lookup: bool


def cpu_map(
    size: int,
    dtype: np.dtype,
    *,
    block: int | None = None,
    tile: int = 32,
    lookup_from: int | None = None,
    threads: int | None = None,
) -> CpuMapTiling:
    require_32_bit(dtype)
    require_elements(size, "elements")
    cost = size * _ELEMENT_COST
    least = round_up(size // blocks_for(cost), _WHOLE_LINES)
    block = min(block or items_per_block(size, dtype.itemsize, least), size)
    if lookup_from is None:
        # Lookups go one by one, and 512-bit vectors compute the function sooner.
        lookup_from = _NEVER if host.has_512_bit_vectors() else _LOOKUP_FROM
    return CpuMapTiling(
        threads=threads or threads_for(cost),
        slower=if_tiny(size),
        block=block,
        tile=power_of_two_within(min(tile, block)),
        by_lookup=dtype.itemsize == 2 and size >= lookup_from,
    )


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
        vector = min(vector, power_of_two_within(min(columns, tile) // GPU_THREADS))
    else:
        vector = math.gcd(vector, columns)  # so that every row starts at a whole vector
    threads = thread_grid(view, vector, GPU_THREADS)
    tile_columns = max(power_of_two_within(min(columns, tile)), threads[1] * vector)
    tile_rows = max(power_of_two_within(min(rows, tile // tile_columns)), threads[0])
    return GpuTileTiling(view=view, tile=(tile_rows, tile_columns), threads=threads, vector=vector)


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
