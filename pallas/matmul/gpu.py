"""A persistent, warp-specialised Hopper matmul that runs its epilogue in registers.

The last warpgroup of a block is the producer. It only issues TMA copies of x1 and x2 into a ring
buffer of stages, and runs ahead into the block's next tile. Each other warpgroup is a consumer,
which computes 64 rows of the tile with wgmma. A consumer starts to copy its epilogue operands
before it multiplies, so that they have arrived when the accumulator is complete.

A gated layer has two products. They share each stage's tile of x1, and a consumer holds both sums.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import swizzled
from jax_ascend_ops.pallas.backends.gpu.tiling import (
    GPU_SWIZZLE_ROWS,
    GPU_VECTOR_BYTES,
    has_aligned_rows,
)
from jax_ascend_ops.pallas.backends.gpu.windows import Loads, RaggedLoads, start_store
from jax_ascend_ops.pallas.broadcasting import matrix_of, split
from jax_ascend_ops.pallas.compat import pl, plgpu
from jax_ascend_ops.pallas.matmul import gpu_sums
from jax_ascend_ops.pallas.matmul.arithmetic import Epilogue
from jax_ascend_ops.pallas.matmul.tiling import (
    GPU_CHUNK,
    GpuFactor,
    GpuMatmulTiling,
    MatmulProblem,
    gpu_factors,
    is_matrix,
)
from jax_ascend_ops.pallas.tiling import ceil_div, round_up

# Registers per thread. Two consumers and a producer then fill the 65,536 of a multiprocessor.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class _TileOrigin(NamedTuple):
    """The position of a tile's first element in the result."""

    matrix: jax.Array
    row: jax.Array
    column: jax.Array


class _SharedMemory(NamedTuple):
    """A block's shared memory: its description outside the kernel, and its refs inside.

    Attributes:
        factors: For x1, and for the x2 of each product, a tile for each stage.
        stage_full: A barrier for each stage, which completes when all its tiles have arrived.
        stage_empty: A barrier for each stage, which completes when every consumer has used it.
        operands: For each epilogue operand a buffer [consumers, chunks, ...], or None for a scalar.
        operands_ready: A barrier for each chunk of each consumer.
        results: For each result a buffer [consumers, store slots, 64, 64].
    """

    factors: Sequence[Any]
    stage_full: Any
    stage_empty: Any
    operands: Sequence[Any]
    operands_ready: Any
    results: Sequence[Any]


def matmul(
    epilogue: Epilogue,
    problem: MatmulProblem,
    tiling: GpuMatmulTiling,
    x1: jax.Array,
    x2s: Sequence[jax.Array],
    epilogue_operands: Sequence[jax.Array],
    *,
    interpret: bool,
) -> Sequence[jax.Array]:
    """Computes `epilogue([x1 @ x2, ...], *epilogue_operands)`. Each result is [matrices, m, n]."""
    tile_m, tile_n, tile_k = tiling.tile
    consumers, chunks = tile_m // GPU_CHUNK, tile_n // GPU_CHUNK
    k_steps, matrices = ceil_div(problem.k, tile_k), math.prod(problem.batch)
    tiles = matrices * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    stages = np.int32(tiling.stages)
    factors = [factor.as_read() for factor in gpu_factors(problem)]
    loads = RaggedLoads if tiling.ragged and not interpret else Loads
    buffered_operands = sum(x.shape[-2:] != (1, 1) for x in epilogue_operands)
    # The number of barriers, and of the copies that complete each.
    stage_barriers = tiling.stages, len(factors)
    operand_barriers = consumers * chunks, max(buffered_operands, 1)

    def body(block: jax.Array, *refs: Any) -> None:
        factor_refs, refs = refs[: len(factors)], refs[len(factors) :]
        operand_refs = refs[: len(epilogue_operands)]
        *result_refs, shared = refs[len(epilogue_operands) :]
        stage_loads = loads(shared.stage_full, *stage_barriers)
        operand_loads = loads(shared.operands_ready, *operand_barriers)
        stage_loads.initialise()
        operand_loads.initialise()
        warpgroup = lax.axis_index("warpgroup")
        # This block computes the tiles block, block + blocks, block + 2·blocks, ...
        iterations = lax.div(tiles - 1 - block, np.int32(tiling.blocks)) + 1

        def produce(iteration: jax.Array) -> None:
            """Copies x1 and x2 for one tile, a stage at a time, as stages become empty."""
            origin = _tile_origin(block + iteration * tiling.blocks, problem, tiling)

            @pl.loop(np.int32(0), np.int32(k_steps))
            def _(step: jax.Array) -> None:
                stage = lax.rem(iteration * k_steps + step, stages)
                pl.when(iteration * k_steps + step >= stages)(
                    lambda: plgpu.barrier_wait(shared.stage_empty.at[stage])
                )
                for factor, ref, ring in zip(factors, factor_refs, shared.factors, strict=True):
                    start = origin.row if factor.axis == "M" else origin.column + factor.start
                    corner = (start, step * tile_k) if factor.is_k_major else (step * tile_k, start)
                    matrix = matrix_of(factor.shape, problem.batch, origin.matrix)
                    stage_loads.start(ref, (matrix, *corner), ring.at[stage], stage)

        def multiply(iteration: jax.Array) -> list[list[jax.Array]]:
            """Sums this consumer's 64 rows of one tile. Returns each chunk of each product."""
            rows = pl.ds(warpgroup * GPU_CHUNK, GPU_CHUNK)

            def acquire(step: jax.Array) -> tuple[Any, list[Any]]:
                phase, stage = split(iteration * k_steps + step, tiling.stages)
                stage_loads.wait(stage, phase)
                x1, *x2s = (ring.at[stage] for ring in shared.factors)
                return x1.at[rows] if factors[0].is_k_major else x1.at[:, rows].T, x2s

            def release(step: jax.Array | int) -> None:
                plgpu.barrier_arrive(
                    shared.stage_empty.at[lax.rem(iteration * k_steps + step, stages)]
                )

            ring = gpu_sums.Ring(k_steps, factors[1].is_k_major, acquire, release)
            return gpu_sums.sum_tile(problem, tile_n, ring)

        def consume(iteration: jax.Array) -> None:
            """Multiplies, and then runs the epilogue and stores its results chunk by chunk."""
            origin = _tile_origin(block + iteration * tiling.blocks, problem, tiling)
            origin = origin._replace(row=origin.row + warpgroup * GPU_CHUNK)
            readers = [
                _prefetch_operand(problem, origin, operand, ref, buffer, operand_loads, warpgroup)
                for operand, ref, buffer in zip(
                    epilogue_operands, operand_refs, shared.operands, strict=True
                )
            ]
            slots = min(tiling.store_slots, chunks)
            for chunk, accumulators in enumerate(zip(*multiply(iteration), strict=True)):
                # Waiting here also stops ptxas from interleaving the chunks, which would spill.
                if buffered_operands:
                    operand_loads.wait(warpgroup * chunks + chunk, iteration)
                results = epilogue(accumulators, *(read(chunk) for read in readers))
                plgpu.wait_smem_to_gmem((slots - 1) * len(results), wait_read_only=True)
                for buffer, result in zip(shared.results, results, strict=True):
                    buffer[warpgroup, chunk % slots] = result
                plgpu.commit_smem()
                corner = origin._replace(column=origin.column + chunk * GPU_CHUNK)
                for buffer, ref in zip(shared.results, result_refs, strict=True):
                    slot = buffer.at[warpgroup, chunk % slots]
                    start_store(slot, ref, corner, interpret=interpret)

        def producer() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pl.loop(np.int32(0), iterations)(produce)
            # Each completed phase of a barrier must be waited for before the kernel ends.
            pl.loop(np.int32(0), jnp.minimum(iterations * k_steps, stages))(
                lambda stage: plgpu.barrier_wait(shared.stage_empty.at[stage])
            )

        def consumer() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            pl.loop(np.int32(0), iterations)(consume)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == consumers, producer, consumer)

    operands = list(map(_readable_operand, epilogue_operands))
    shared = _SharedMemory(
        factors=[_ring_buffer(factor, tiling) for factor in factors],
        stage_full=loads.allocate(*stage_barriers),
        stage_empty=plgpu.Barrier(num_arrivals=consumers, num_barriers=tiling.stages),
        operands=[
            _operand_buffer(operand, x.dtype, (consumers, chunks))
            for operand, x in zip(epilogue_operands, operands, strict=True)
        ],
        operands_ready=loads.allocate(*operand_barriers),
        results=[
            swizzled((consumers, tiling.store_slots, GPU_CHUNK, GPU_CHUNK), dtype, GPU_CHUNK)
            for dtype in problem.result_dtypes
        ],
    )
    result_shape = (matrices, problem.m, problem.n)
    results: Sequence[jax.Array] = launch(
        body,
        [jax.ShapeDtypeStruct(result_shape, dtype) for dtype in problem.result_dtypes],
        blocks=tiling.blocks,
        warpgroups=consumers + 1,
        scratch=[shared],
        name="matmul",
        interpret=interpret,
    )(*map(_readable_factor, [x1, *x2s], gpu_factors(problem)), *operands)
    return results


def _tile_origin(tile: jax.Array, problem: MatmulProblem, tiling: GpuMatmulTiling) -> _TileOrigin:
    """Locates a tile by its number. Within each band of rows, numbers run column by column."""
    tile_m, tile_n, _ = tiling.tile
    rows, columns = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n)
    matrix, tile = split(tile, rows * columns)
    band, tile = split(tile, tiling.band * columns)
    column, row = split(tile, jnp.minimum(tiling.band, rows - band * tiling.band))
    return _TileOrigin(matrix, (band * tiling.band + row) * tile_m, column * tile_n)


def _padded(x: jax.Array, *extents: int) -> jax.Array:
    """Pads the last axes with zeros, to these extents."""
    shape = (*x.shape[: -len(extents)], *extents)
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def _readable_factor(x: jax.Array, factor: GpuFactor) -> jax.Array:
    """Flattens the batch axes of x1 or x2, and makes the copy that `factor.as_read` describes."""
    x = x.reshape(-1, *x.shape[-2:])
    if factor.reason_to_copy is None:
        return x
    axis = 1 if factor.is_k_major else 2
    part = lax.slice_in_dim(x, factor.start, factor.start + factor.extent, axis=axis)
    return _padded(part.mT if factor.must_transpose else part, *factor.as_read().shape[-2:])


def _readable_operand(operand: jax.Array) -> jax.Array:
    """An epilogue operand as [matrices, m, n], [matrices, m or n], [m or n] or [matrices].

    It is padded only if TMA could not read its rows. A single vector has no second row to align.
    """
    rows, columns = operand.shape[-2:]
    if is_matrix(operand):
        operand = operand.reshape(-1, rows, columns)
        if has_aligned_rows(columns, operand.dtype):
            return operand
        return _padded(operand, round_up(rows, GPU_SWIZZLE_ROWS), round_up(columns, GPU_CHUNK))
    if operand.dtype.itemsize == 1:  # A chunk of 64 bytes would be too short for TMA.
        operand = operand.astype(jnp.int32)
    length = rows * columns
    if length in (1, operand.size):
        return operand.reshape(-1)
    aligned = round_up(length, GPU_VECTOR_BYTES // operand.dtype.itemsize)
    return _padded(operand.reshape(-1, length), aligned)


def _prefetch_operand(
    problem: MatmulProblem,
    origin: _TileOrigin,
    operand: jax.Array,
    ref: jax.Ref,
    buffer: jax.Ref | None,
    loads: Loads,
    consumer: jax.Array,
) -> Callable[[int], jax.Array]:
    """Starts to copy a consumer's chunks of an epilogue operand to shared memory.

    Returns:
        A function that reads one chunk as a 64 x 64 tile. Wait for its barrier in `loads` first.
    """
    matrix, shape = matrix_of(operand.shape, problem.batch, origin.matrix), (GPU_CHUNK, GPU_CHUNK)
    layout = plgpu.Layout.WGMMA
    if buffer is None:
        scalar = ref[matrix]
        return lambda _: plgpu.layout_cast(jnp.broadcast_to(scalar, shape), layout)
    axes, chunks = [axis for axis in (0, 1) if operand.shape[axis - 2] > 1], buffer.shape[1]
    for chunk in range(chunks):
        starts = (origin.row, origin.column + chunk * GPU_CHUNK)
        corner = [starts[axis] for axis in axes]
        if len(ref.shape) > len(axes):
            corner.insert(0, matrix)
        loads.start(ref, corner, buffer.at[consumer, chunk], consumer * chunks + chunk)

    def read(chunk: int) -> jax.Array:
        source = buffer.at[consumer, chunk]
        if is_matrix(operand):
            return plgpu.load(source, layout=layout)
        vector = plgpu.load(source, layout=layout.reduce(1 - axes[0]), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, axes), layout)

    return read


def _ring_buffer(factor: GpuFactor, tiling: GpuMatmulTiling) -> Any:
    tile_m, tile_n, tile_k = tiling.tile
    span = tile_m if factor.axis == "M" else tile_n
    tile = (span, tile_k) if factor.is_k_major else (tile_k, span)
    return swizzled((tiling.stages, *tile), factor.dtype, tile_k)


def _operand_buffer(operand: jax.Array, dtype: np.dtype, chunks: tuple[int, int]) -> Any:
    if is_matrix(operand):
        return swizzled((*chunks, GPU_CHUNK, GPU_CHUNK), dtype, GPU_CHUNK)
    return None if operand.shape[-2:] == (1, 1) else plgpu.SMEM((*chunks, GPU_CHUNK), dtype)
