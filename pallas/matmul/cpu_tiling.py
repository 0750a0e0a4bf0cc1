"""The tiling of the CPU's matmul kernel."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.cpu.product import RegisterTile
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, cost_of_products, threads_for
from jax_ascend_ops.pallas.matmul.tiling import MatmulProblem
from jax_ascend_ops.pallas.tiling import (
    Declined,
    ceil_div,
    power_of_two_within,
    require_elements,
    round_up,
)

CPU_SWEEP = ({"rows": 132}, {"rows": 1056}, {"columns": 64}, {"columns": 256}, {"depth": 256})

_PANELS_BYTES = 2**18  # The packed part of x2 should stay in the second-level cache.
_ENOUGH_BLOCKS = 8
_LEAST_SPLIT_ROWS = 128  # With fewer, packing x2 would take a noticeable share of a block's time.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuMatmulTiling(CpuTiling):
    """A block computes so many `rows` and `columns` of each product, `depth` terms at a time.

    Attributes:
        tile: What stays in registers. The block's rows and columns are multiples of its own.
        depth: Even for int8, which is multiplied in pairs. It alone can change a result.
    """

    tile: RegisterTile
    rows: int
    columns: int
    depth: int


def terms_per_word(problem: MatmulProblem) -> int:
    """How many terms of a sum one 32-bit element of a packed operand holds."""
    return 2 if problem.dtype == np.int8 else 1


def _even_parts(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, round_up(most, multiple))), multiple)


def cpu_matmul(
    problem: MatmulProblem,
    *,
    rows: int | None = None,
    columns: int | None = None,
    depth: int = 512,
    threads: int | None = None,
) -> CpuMatmulTiling:
    matrices, products = math.prod(problem.batch), len(problem.x2_columns)
    for what, count in (("rows", matrices * problem.m), ("columns", problem.x2_width)):
        require_elements(count, what)
    require_elements(problem.k, "terms to sum")
    if problem.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8):
        raise Declined(
            f"the operands must be float32, bfloat16, float16 or int8; got {problem.dtype}"
        )
    terms, tile = terms_per_word(problem), RegisterTile.for_columns(power_of_two_within(problem.n))
    depth = _even_parts(problem.k, depth * terms, terms)
    most_columns = min(max(_PANELS_BYTES * terms // (4 * depth * products), 1), 512)
    columns = _even_parts(problem.n, columns or most_columns, tile.columns)
    if rows is None:
        rows, spans = 528, matrices * ceil_div(problem.n, columns)
        while rows > 2 * _LEAST_SPLIT_ROWS and spans * ceil_div(problem.m, rows) < _ENOUGH_BLOCKS:
            rows //= 2
    rows = _even_parts(problem.m, rows, tile.rows)
    require_elements(matrices * ceil_div(problem.m, rows) * ceil_div(problem.n, columns), "blocks")
    elements = matrices * problem.m * problem.n
    copies = None
    if problem.k % terms:
        copies = f"XLA must pad int8 operands unless K is even; got {problem.k}"
    return CpuMatmulTiling(
        threads=threads
        or threads_for(8 * elements + cost_of_products(elements * products * problem.k)),
        tile=tile,
        rows=rows,
        columns=columns,
        depth=depth,
        copies=copies,
        slower=_slower_reason(problem),
    )


def _slower_reason(problem: MatmulProblem) -> str | None:
    return "it has not been measured"
