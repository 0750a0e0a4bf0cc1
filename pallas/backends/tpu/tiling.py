"""What the tilings of all TPU kernels share."""

import dataclasses
import math

import numpy as np

from jax_ascend_ops.pallas.broadcasting import Shape
from jax_ascend_ops.pallas.tiling import (
    Tiling,
    ceil_div,
    require_32_bit,
    require_elements,
    round_up,
)

TPU_LANES = 128
TPU_STREAM_SWEEP = ({"tile": 2**16}, {"tile": 2**18}, {"tile": 2**19})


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
            copies = (
                f"XLA may copy the operands, as their row count is not a multiple of {sublanes}"
            )
    else:
        view = (size,)
        block = (round_up(min(tile, size), sublanes * TPU_LANES),)
        if len(shape) >= 2:
            copies = "XLA copies the operands to flatten them: their width is not a multiple of 128"
    if dtype in (np.float16, np.bool_) or dtype.name.startswith("float8"):
        copies = f"the TPU kernel cannot load {dtype}, so XLA converts the operands first"
    grid = tuple(map(ceil_div, view, block))
    return TpuStreamTiling(view=view, block=block, grid=grid, copies=copies)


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
