"""The tiling of the CPU's matmul kernel."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.cpu import host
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

CPU_SWEEP = (
    {"rows": 132},
    {"rows": 1056},
    {"columns": 64},
    {"columns": 256},
    {"depth": 512},
    {"int8_terms": 2},
    {"int8_terms": 4},
)

_PANELS_BYTES = 2**18  # The packed part of x2 should stay in the second-level cache.
_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_TERMS = 32, 64, 16
_LEAST_PRODUCTS = 64**3
_ENOUGH_BLOCKS = 8
_SMALLER_BLOCKS = ((528, 128), (264, 128), (264, 96), (132, 96), (132, 64))  # rows and columns


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuMatmulTiling(CpuTiling):
    """A block computes so many `rows` and `columns` of each product, `depth` terms at a time.

    Attributes:
        tile: What stays in registers. The block's rows and columns are multiples of its own.
        depth: A multiple of `terms`. It alone can change a result.
        terms: How many terms of a sum one 32-bit *word* of a packed operand holds: one float, or
            two int8, or four for a processor with VNNI.
    """

    tile: RegisterTile
    rows: int
    columns: int
    depth: int
    terms: int


def _terms_per_word(problem: MatmulProblem, int8_terms: int | None) -> int:
    if int8_terms not in (None, 2, 4):
        raise Declined(f"int8_terms must be 2 or 4; got {int8_terms}")
    if problem.dtype != np.int8:
        return 1
    # Four terms have been measured only with AVX-512.
    takes_four = host.has_vnni() and host.has_512_bit_vectors() and problem.k % 4 == 0
    return int8_terms or (4 if takes_four else 2)


def _even_parts(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, round_up(most, multiple))), multiple)


def cpu_matmul(
    problem: MatmulProblem,
    *,
    rows: int | None = None,
    columns: int | None = None,
    depth: int = 256,
    int8_terms: int | None = None,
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
    terms = _terms_per_word(problem, int8_terms)
    tile = RegisterTile.for_columns(power_of_two_within(problem.n))
    depth = _even_parts(problem.k, depth * terms, terms)
    most_columns = min(max(_PANELS_BYTES * terms // (4 * depth * products), 1), 512)
    most_rows = 528
    # Smaller blocks pack more, and so are used only to give every thread some.
    for fewer_rows, fewer_columns in _SMALLER_BLOCKS:
        spans = ceil_div(problem.n, most_columns)
        if matrices * ceil_div(problem.m, most_rows) * spans < _ENOUGH_BLOCKS:
            most_rows, most_columns = fewer_rows, min(fewer_columns, most_columns)
    rows = _even_parts(problem.m, rows or most_rows, tile.rows)
    columns = _even_parts(problem.n, columns or most_columns, tile.columns)
    require_elements(matrices * ceil_div(problem.m, rows) * ceil_div(problem.n, columns), "blocks")
    elements = matrices * problem.m * problem.n
    copies = None
    if problem.k % terms:
        copies = f"XLA must pad int8 operands unless K is a multiple of {terms}; got {problem.k}"
    return CpuMatmulTiling(
        threads=threads
        or threads_for(8 * elements + cost_of_products(elements * products * problem.k)),
        tile=tile,
        rows=rows,
        columns=columns,
        depth=depth,
        terms=terms,
        copies=copies,
        slower=_slower_reason(problem),
    )


def _slower_reason(problem: MatmulProblem) -> str | None:
    """The kernel is chosen only for the kinds of problem on which it was measured faster."""
    if problem.dtype == jnp.bfloat16 and host.has_feature("avx512bf16"):
        return "XLA can be faster with this processor's bfloat16 instructions"
    if problem.dtype == jnp.int8 and host.has_feature("amx-int8"):
        return "XLA can be faster for int8 on a processor with AMX"
    if problem.m < _LEAST_ROWS or problem.n < _LEAST_COLUMNS or problem.k < _LEAST_TERMS:
        return (
            f"XLA can be faster unless M is at least {_LEAST_ROWS}, N {_LEAST_COLUMNS} and K "
            f"{_LEAST_TERMS}; got (M, N, K) = {problem.m, problem.n, problem.k}"
        )
    if math.prod(problem.batch) * problem.m * problem.n * problem.k < _LEAST_PRODUCTS:
        return f"XLA is as fast on fewer than {_LEAST_PRODUCTS} multiply-adds"
    if problem.transpose_x1:
        return "XLA can be faster for an x1 that is stored as [K, M]"
    return None
