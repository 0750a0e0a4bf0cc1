"""The tilings of the elementwise kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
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

_ELEMENT_COST = 8  # Computing one element takes as long as streaming this many bytes.
_BLOCK_ALIGNMENT = 64  # In elements, so that blocks are whole cache lines.
_LOOKUP_FROM = 2**19  # From this many elements on, filling the table pays for itself.
_NEVER = 2**31

CPU_SWEEP = (
    {"tile": 16},
    {"tile": 64},
    {"block": 2**16},
    *({"lookup_from": n} for n in (1, _NEVER)),
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuMapTiling(CpuTiling):
    """The flat array is cut into blocks, which threads take in turn.

    Attributes:
        strategy: "compute" evaluates the function for each element. "lookup" evaluates it once for
            every 16-bit value, and looks each element up in that table. The results are the same.
        block: Elements in a block. The last block also takes what is left over.
        tile: Elements that are computed at once.
    """

    strategy: Literal["compute", "lookup"]
    block: int
    tile: int


def cpu_map(
    size: int,
    dtype: np.dtype,
    *,
    block: int | None = None,
    tile: int = 32,
    lookup_from: int | None = None,
    threads: int | None = None,
) -> CpuMapTiling:
    """`lookup_from` is the size from which 16-bit arrays get the "lookup" strategy."""
    require_32_bit(dtype)
    require_elements(size, "elements")
    cost = size * _ELEMENT_COST
    min_block = round_up(size // blocks_for(cost), _BLOCK_ALIGNMENT)
    block = min(block or items_per_block(size, dtype.itemsize, min_block), size)
    if lookup_from is None:
        # Lookups are scalar, so with 512-bit vectors it is faster to compute the function.
        lookup_from = _NEVER if host.has_512_bit_vectors() else _LOOKUP_FROM
    return CpuMapTiling(
        threads=threads or threads_for(cost),
        slower=if_tiny(size),
        block=block,
        tile=power_of_two_within(min(tile, block)),
        strategy="lookup" if dtype.itemsize == 2 and size >= lookup_from else "compute",
    )


def _supported_dtypes(operands: Sequence[jax.ShapeDtypeStruct], dtype: np.dtype) -> list[np.dtype]:
    """Declines what no accelerator kernel supports, and returns the dtypes of all the arrays."""
    dtypes = [dtype, *(operand.dtype for operand in operands)]
    for each in dtypes:
        require_32_bit(each)
    require_elements(math.prod(np.broadcast_shapes(*(x.shape for x in operands))), "elements")
    return dtypes


def gpu_map(
    operands: Sequence[jax.ShapeDtypeStruct], dtype: np.dtype, *, tile: int = 2048
) -> GpuTileTiling:
    """Tiles of about `tile` elements. A thread loads 16 bytes at once of the widest full array."""
    _supported_dtypes(operands, dtype)
    view, _ = merge_axes([operand.shape for operand in operands])
    *_, rows, columns = view
    full_dtypes = [dtype, *(x.dtype for x in operands if x.size == math.prod(view))]
    vector = GPU_VECTOR_BYTES // max(each.itemsize for each in full_dtypes)
    if math.prod(view) == columns:
        vector = min(vector, power_of_two_within(min(columns, tile) // GPU_THREADS))
    else:
        vector = math.gcd(vector, columns)  # Every row must start on a vector boundary.
    threads = thread_grid(view, vector, GPU_THREADS)
    tile_columns = max(power_of_two_within(min(columns, tile)), threads[1] * vector)
    tile_rows = max(power_of_two_within(min(rows, tile // tile_columns)), threads[0])
    return GpuTileTiling(view=view, tile=(tile_rows, tile_columns), threads=threads, vector=vector)


def tpu_map(
    operands: Sequence[jax.ShapeDtypeStruct], dtype: np.dtype, *, tile: int = 2**17
) -> TpuTileTiling:
    """Blocks of about `tile` elements, if possible in a view that needs no change of layout."""
    dtypes = _supported_dtypes(operands, dtype)
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    full_dtypes = [dtype, *(x.dtype for x in operands if x.size == math.prod(shape))]
    narrowest = min(full_dtypes, key=lambda each: each.itemsize)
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
            copies = (
                f"XLA may copy operands that are not whole tiles of {sublanes} x 128; "
                f"got shape {shape}"
            )
    if np.dtype(np.float16) in dtypes:
        copies = "Mosaic TPU does not support float16, so XLA would convert it outside the kernel"
    return TpuTileTiling(view=view, block=block, operand_views=tuple(views), copies=copies)
