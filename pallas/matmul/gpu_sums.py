"""The loop along K of the Hopper matmul: a consumer's sums for its rows of one tile."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.compat import pl, plgpu
from jax_ascend_ops.pallas.matmul.tiling import GPU_CHUNK, MatmulProblem

# The columns of one partial sum of FP8 products. It takes 64 registers beside the totals' 128.
_PARTIAL_COLUMNS = 128


class Ring(NamedTuple):
    """A consumer's view of the ring buffer, for one tile.

    Attributes:
        steps: How many stages cover K.
        is_x2_k_major: Whether a tile of x2 is [columns, k], and not [k, columns].
        acquire: Waits for a step's stage. Returns its x1 [rows, k], and its tile of each x2.
        release: Hands a step's stage back to the producer.
        end_turn: Lets another consumer have the tensor cores, once the last products are issued.
    """

    steps: int
    is_x2_k_major: bool
    acquire: Callable[[jax.Array], tuple[Any, list[Any]]]
    release: Callable[[jax.Array | int], None]
    end_turn: Callable[[], None]


def chunk_offsets(rows: int, columns: int) -> list[tuple[int, int]]:
    """The first row and column of each chunk of 64 x 64, row by row."""
    return list(itertools.product(range(0, rows, GPU_CHUNK), range(0, columns, GPU_CHUNK)))


def sum_tile(problem: MatmulProblem, shape: tuple[int, int], ring: Ring) -> list[list[jax.Array]]:
    """For each product its chunks, as in `chunk_offsets`, in the problem's `accumulator_dtype`."""
    chunks = [
        x[down : down + GPU_CHUNK, across : across + GPU_CHUNK]
        for x in (_promoted_sums if problem.is_fp8 else _sums)(problem, shape, ring)
        for down, across in chunk_offsets(*x.shape)
    ]
    count = len(chunks) // len(problem.x2_columns)
    return [chunks[first : first + count] for first in range(0, len(chunks), count)]


def _sums(problem: MatmulProblem, shape: tuple[int, int], ring: Ring) -> Sequence[jax.Array]:
    """The tensor cores keep each sum themselves, and one step's products are always in flight."""

    def accumulate(*sum_refs: jax.Ref) -> list[jax.Array]:
        @pl.loop(np.int32(0), np.int32(ring.steps))
        def _(step: jax.Array) -> None:
            x1, x2s = ring.acquire(step)
            for sum_ref, x2 in zip(sum_refs, x2s, strict=True):
                plgpu.wgmma(sum_ref, x1, x2.T if ring.is_x2_k_major else x2)
            plgpu.wgmma_wait(len(sum_refs))  # Waits for the previous step only.
            pl.when(step > 0)(lambda: ring.release(step - 1))

        ring.end_turn()
        sums = [sum_ref[...] for sum_ref in sum_refs]
        ring.release(ring.steps - 1)
        return sums

    accumulator = plgpu.ACC(shape, problem.accumulator_dtype)
    sums: Sequence[jax.Array] = pl.run_scoped(accumulate, *[accumulator] * len(problem.x2_columns))
    return sums


def _promoted_sums(
    problem: MatmulProblem, shape: tuple[int, int], ring: Ring
) -> Sequence[jax.Array]:
    """The sums of FP8 products, row by row in parts of 64 rows and up to 128 columns.

    Hopper's tensor cores keep only about 14 bits of such a sum. So they add up only the 128 terms
    of one stage, which are then added to a total in float32.
    """
    part = (GPU_CHUNK, min(shape[1], _PARTIAL_COLUMNS))
    row_spans, column_spans = (
        [pl.ds(start, size) for start in range(0, extent, size)]
        for extent, size in zip(shape, part, strict=True)
    )

    def partial_sum(x1: Any, x2: Any) -> Any:
        def multiply(sum_ref: jax.Ref) -> jax.Array:
            plgpu.wgmma(sum_ref, x1, x2.T)
            return sum_ref[...]

        return pl.run_scoped(multiply, plgpu.ACC(part, jnp.float32))

    def add_stage(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        x1, x2s = ring.acquire(step)
        parts = itertools.product(x2s, row_spans, column_spans)
        totals = [
            total + partial_sum(x1.at[rows], x2.at[columns])
            for total, (x2, rows, columns) in zip(totals, parts, strict=True)
        ]
        ring.release(step)
        return totals

    zeros = plgpu.layout_cast(jnp.zeros(part, jnp.float32), plgpu.Layout.WGMMA)
    initial = [zeros] * (len(problem.x2_columns) * len(row_spans) * len(column_spans))
    totals: Sequence[jax.Array] = lax.fori_loop(
        np.int32(0), np.int32(ring.steps), add_stage, initial
    )
    ring.end_turn()
    return totals
