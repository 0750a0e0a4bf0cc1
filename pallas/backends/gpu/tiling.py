"""What the tilings of all GPU kernels share."""

import dataclasses
import math

import numpy as np

from jax_ascend_ops.pallas.broadcasting import Shape
from jax_ascend_ops.pallas.tiling import Tiling, power_of_two_within

GPU_THREADS, GPU_WARP = 128, 32
GPU_VECTOR_BYTES = 16
# TMA and wgmma keep a matrix in shared memory as swizzled tiles of 8 lines of up to 128 bytes.
GPU_SWIZZLE_ROWS, GPU_LINE_BYTES = 8, 128


def line_elements(dtype: np.dtype, columns: int) -> int:
    """The length of a swizzled line, in a buffer that is used `columns` at a time."""
    return min(GPU_LINE_BYTES // dtype.itemsize, columns)


def is_whole_tiles(shape: Shape, dtype: np.dtype, columns: int) -> bool:
    """Whether the matrices of an array divide into the swizzled tiles of such a buffer."""
    return shape[-2] % GPU_SWIZZLE_ROWS == 0 and shape[-1] % line_elements(dtype, columns) == 0


def has_aligned_rows(columns: int, dtype: np.dtype) -> bool:
    """Whether rows of this length all start at multiples of 16 bytes, as TMA requires."""
    return columns * dtype.itemsize % GPU_VECTOR_BYTES == 0


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuTileTiling(Tiling):
    """Divides a batch of matrices into tiles, one for each block.

    Mosaic GPU has no masked loads. So what is left after the last whole tile along an axis is
    covered by one more, which ends at the edge and overlaps only a tile of the same block.

    Attributes:
        view: The shape that the result is given: [*matrices, rows, columns].
        tile: Rows and columns of a tile.
        threads: Threads along its rows and columns. If fewer than 128, the rest duplicate them.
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


def thread_grid(view: Shape, vector: int, widest: int) -> tuple[int, int]:
    """A tile's `threads`, with at most `widest` of them along a row."""
    across = min(power_of_two_within(view[-1] // vector), widest)
    return min(GPU_THREADS // across, power_of_two_within(view[-2])), across
