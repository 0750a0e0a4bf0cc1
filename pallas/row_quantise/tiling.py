"""The tilings of the row quantiser's kernels."""

import dataclasses
import math

import jax
import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import (
    CpuTiling,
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
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES, TpuTileTiling
from jax_ascend_ops.pallas.tiling import (
    Declined,
    ceil_div,
    power_of_two_within,
    require_32_bit,
    require_elements,
    round_up,
)

_GPU_MAX_WIDTH = 2**14
_TPU_MAX_WIDTH = 2**16

GPU_SWEEP = ({"tile": 1024}, {"tile": 4096}, {"tile": 8192})
TPU_SWEEP = ({"tile": 2**16}, {"tile": 2**19})
CPU_SWEEP = ({"tile": 16}, {"tile": 64}, {"rows_per_block": 64})

_ELEMENT_COST = 6  # Quantising one element takes as long as streaming this many bytes.
_BLOCK_ELEMENTS = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuRowTiling(CpuTiling):
    """Blocks of consecutive rows. A row is read twice, `tile` elements at a time."""

    rows_per_block: int
    tile: int


def cpu_rows(
    x: jax.ShapeDtypeStruct,
    *,
    rows_per_block: int | None = None,
    tile: int = 32,
    threads: int | None = None,
) -> CpuRowTiling:
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    require_32_bit(x.dtype)
    require_elements(rows, "rows")
    require_elements(columns, "columns")
    return CpuRowTiling(
        threads=threads or threads_for(rows * columns * _ELEMENT_COST),
        slower=if_tiny(x.size),
        rows_per_block=rows_per_block or items_per_block(rows, columns, _BLOCK_ELEMENTS // columns),
        tile=power_of_two_within(min(tile, columns)),
    )


def gpu_rows(x: jax.ShapeDtypeStruct, *, tile: int = 2048) -> GpuTileTiling:
    """Tiles of whole rows, with about `tile` elements.

    A row of up to 1024 elements stays within one warp, so its reduction needs no barrier.
    """
    require_32_bit(x.dtype)
    require_elements(x.size, "elements")
    view = x.size // x.shape[-1], x.shape[-1]
    if view[1] > _GPU_MAX_WIDTH:
        raise Declined(
            f"a row must fit in registers, so its width must be at most {_GPU_MAX_WIDTH}; "
            f"got {view[1]}"
        )
    if view[1] == 1:
        raise Declined("Mosaic GPU can only reduce rows of at least 2 elements; got 1")
    vector = math.gcd(GPU_VECTOR_BYTES // x.dtype.itemsize, view[1])
    threads = thread_grid(view, vector, 32 if view[1] <= 1024 else GPU_THREADS)
    columns = view[1] - view[1] % (threads[1] * vector)
    rows = max(power_of_two_within(min(view[0], tile // columns)), threads[0])
    return GpuTileTiling(view=view, tile=(rows, columns), threads=threads, vector=vector)


def tpu_rows(x: jax.ShapeDtypeStruct, *, tile: int = 2**18) -> TpuTileTiling:
    """Blocks of whole rows, with about `tile` elements."""
    require_32_bit(x.dtype)
    require_elements(x.size, "elements")
    rows, columns = view = x.size // x.shape[-1], x.shape[-1]
    if columns > _TPU_MAX_WIDTH:
        raise Declined(
            f"32 rows must fit in VMEM, so the width must be at most {_TPU_MAX_WIDTH}; "
            f"got {columns}"
        )
    copies = None
    if x.dtype == np.float16:
        copies = "Mosaic TPU does not support float16, so XLA would convert it outside the kernel"
    elif columns % TPU_LANES or x.shape[-2] % 32:
        copies = f"XLA may copy arrays that are not whole tiles of 32 x 128; got shape {x.shape}"
    block_rows = min(rows, round_up(ceil_div(tile, round_up(columns, TPU_LANES)), 32))
    return TpuTileTiling(
        view=view, block=(block_rows, columns), operand_views=(view,), copies=copies
    )
