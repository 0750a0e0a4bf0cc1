"""The tiling of the kernel that updates rows."""

import dataclasses
from typing import Literal

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import blocks_for, threads_for
from jax_ascend_ops.pallas.bag.tiling import row_cost
from jax_ascend_ops.pallas.bag_gradient.tiling import CpuGradientTiling, cpu_gradient
from jax_ascend_ops.pallas.tiling import ceil_div

CPU_SWEEP = (
    *({"prefetch_rows": rows} for rows in (4, 8, 16, 32)),
    {"columns": 64},
    {"digit_bits": 8},
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuUpdateTiling(CpuGradientTiling):
    """The gradient's sort, and then blocks of `rows_per_block` sorted positions.

    Attributes:
        strategy: With "one pass", each tile of a row is summed and updated at once. "two passes"
            is for a rule that needs a mean over a row of several tiles, which are summed twice.
        prefetch_rows: How many positions ahead of its update a row is prefetched.
    """

    strategy: Literal["one pass", "two passes"]
    prefetch_rows: int


def cpu_update(
    table_shape: tuple[int, ...],
    dtype: np.dtype,
    positions: int,
    bags: int,
    *,
    needs_mean: bool,
    row_arrays: int,
    prefetch_rows: int | None = None,
    rows_per_block: int | None = None,
    threads: int | None = None,
    **knobs: int,
) -> CpuUpdateTiling:
    """`row_arrays` counts the table and the arrays of state that have its shape."""
    cost = 2 * row_arrays * positions * row_cost(table_shape[1], dtype)
    sort = cpu_gradient(
        table_shape,
        dtype,
        positions,
        bags,
        result_rows=positions,
        rows_per_block=rows_per_block or ceil_div(positions, blocks_for(cost)),
        threads=threads or threads_for(cost),
        **knobs,
    )
    return CpuUpdateTiling(
        **vars(sort),
        strategy="two passes" if needs_mean and sort.tiles.count > 1 else "one pass",
        prefetch_rows=prefetch_rows or 16,
    )
