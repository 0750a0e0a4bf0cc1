"""What the tilings of all GPU kernels share."""

import dataclasses
import math

from jax_ascend_ops.pallas.broadcasting import Shape
from jax_ascend_ops.pallas.tiling import Tiling, power_of_two_within

GPU_THREADS = 128
GPU_VECTOR_BYTES = 16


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
