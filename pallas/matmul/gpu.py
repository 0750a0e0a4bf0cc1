"""A persistent, warp-specialised Hopper matmul that runs its epilogue in registers.

The last warpgroup of a block is the producer. It only issues TMA copies of x1 and x2 into a ring
buffer of stages, and runs ahead into the block's next tile. Each other warpgroup is a consumer,
which computes 64 rows of the tile with wgmma. A consumer starts to copy its epilogue operands
before it multiplies, so that they have arrived when the accumulator is complete.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import swizzled
from jax_ascend_ops.pallas.broadcasting import matrix_of, split
from jax_ascend_ops.pallas.compat import pl, plgpu
from jax_ascend_ops.pallas.matmul.arithmetic import Epilogue
from jax_ascend_ops.pallas.matmul.tiling import GPU_CHUNK, GpuMatmulTiling, MatmulProblem, is_matrix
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
        x1: A tile of x1 for each stage.
        x2: A tile of x2 for each stage.
        stage_full: A barrier for each stage, which completes when both its tiles have arrived.
        stage_empty: A barrier for each stage, which completes when every consumer has used it.
        operands: For each epilogue operand a buffer [consumers, chunks, ...], or None for a scalar.
        operands_ready: A barrier for each chunk of each consumer.
        results: For each result a buffer [consumers, store slots, 64, 64].
    """

    x1: Any
    x2: Any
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
    """Computes `epilogue([x1 @ x2], *epilogue_operands)`. Each result is [matrices, m, n]."""
    (x2,) = x2s
    (m, n, k), (tile_m, tile_n, _) = tiling.padded, tiling.tile
    consumers, k_steps = tile_m // GPU_CHUNK, k // GPU_CHUNK
    matrices = math.prod(problem.batch)
    tiles = matrices * ceil_div(m, tile_m) * ceil_div(n, tile_n)
    stages = np.int32(tiling.stages)

    def body(block: jax.Array, x1_ref: jax.Ref, x2_ref: jax.Ref, *refs: Any) -> None:
        operand_refs = refs[: len(epilogue_operands)]
        *result_refs, shared = refs[len(epilogue_operands) :]
        warpgroup = lax.axis_index("warpgroup")
        # This block computes the tiles block, block + blocks, block + 2·blocks, ...
        iterations = lax.div(tiles - 1 - block, np.int32(tiling.blocks)) + 1

        def produce(iteration: jax.Array) -> None:
            """Copies x1 and x2 for one tile, a stage at a time, as stages become empty."""
            origin = _tile_origin(block + iteration * tiling.blocks, tiling)

            @pl.loop(np.int32(0), np.int32(k_steps))
            def _(step: jax.Array) -> None:
                stage = lax.rem(iteration * k_steps + step, stages)
                pl.when(iteration * k_steps + step >= stages)(
                    lambda: plgpu.barrier_wait(shared.stage_empty.at[stage])
                )
                k_slice = pl.ds(step * GPU_CHUNK, GPU_CHUNK)
                for ref, ring, shape, span, k_first in (
                    (x1_ref, shared.x1, x1.shape, pl.ds(origin.row, tile_m), problem.transpose_x1),
                    (
                        x2_ref,
                        shared.x2,
                        x2.shape,
                        pl.ds(origin.column, tile_n),
                        not problem.transpose_x2,
                    ),
                ):
                    window = (k_slice, span) if k_first else (span, k_slice)
                    source = ref.at[(matrix_of(shape, problem.batch, origin.matrix), *window)]
                    plgpu.copy_gmem_to_smem(source, ring.at[stage], shared.stage_full.at[stage])

        def multiply(iteration: jax.Array, acc_ref: jax.Ref) -> jax.Array:
            """Accumulates this consumer's 64 rows of one tile."""
            rows = pl.ds(warpgroup * GPU_CHUNK, GPU_CHUNK)

            def release(step: jax.Array | int) -> None:
                plgpu.barrier_arrive(
                    shared.stage_empty.at[lax.rem(iteration * k_steps + step, stages)]
                )

            @pl.loop(np.int32(0), np.int32(k_steps))
            def _(step: jax.Array) -> None:
                stage = lax.rem(iteration * k_steps + step, stages)
                plgpu.barrier_wait(shared.stage_full.at[stage])
                left = (
                    shared.x1.at[stage, :, rows].T
                    if problem.transpose_x1
                    else shared.x1.at[stage, rows]
                )
                right = shared.x2.at[stage]
                plgpu.wgmma(acc_ref, left, right.T if problem.transpose_x2 else right)
                plgpu.wgmma_wait(1)  # Waits for the previous step. This one stays in flight.
                pl.when(step > 0)(lambda: release(step - 1))

            accumulator = acc_ref[...]
            release(k_steps - 1)
            return accumulator

        def consume(iteration: jax.Array) -> None:
            """Multiplies, and then runs the epilogue and stores its results chunk by chunk."""
            origin = _tile_origin(block + iteration * tiling.blocks, tiling)
            origin = origin._replace(row=origin.row + warpgroup * GPU_CHUNK)
            readers = [
                _prefetch_operand(
                    problem, origin, operand, ref, buffer, shared.operands_ready, warpgroup
                )
                for operand, ref, buffer in zip(
                    epilogue_operands, operand_refs, shared.operands, strict=True
                )
            ]
            accumulator = pl.run_scoped(
                functools.partial(multiply, iteration), plgpu.ACC((GPU_CHUNK, tile_n), jnp.float32)
            )
            chunks = tile_n // GPU_CHUNK
            slots = min(tiling.store_slots, chunks)
            for chunk in range(chunks):
                # Waiting here also stops ptxas from interleaving the chunks, which would spill.
                if any(buffer is not None for buffer in shared.operands):
                    plgpu.barrier_wait(shared.operands_ready.at[warpgroup * chunks + chunk])
                start = chunk * GPU_CHUNK
                operand_chunks = [read(chunk) for read in readers]
                results = epilogue([accumulator[:, start : start + GPU_CHUNK]], *operand_chunks)
                plgpu.wait_smem_to_gmem((slots - 1) * len(results), wait_read_only=True)
                for buffer, result in zip(shared.results, results, strict=True):
                    buffer[warpgroup, chunk % slots] = result
                plgpu.commit_smem()
                window = pl.ds(origin.row, GPU_CHUNK), pl.ds(origin.column + start, GPU_CHUNK)
                for buffer, ref in zip(shared.results, result_refs, strict=True):
                    plgpu.copy_smem_to_gmem(
                        buffer.at[warpgroup, chunk % slots], ref.at[(origin.matrix, *window)]
                    )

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

    padded_operands = [_padded_operand(operand, tiling) for operand in epilogue_operands]
    results = launch(
        body,
        [jax.ShapeDtypeStruct((matrices, m, n), dtype) for dtype in problem.result_dtypes],
        blocks=tiling.blocks,
        warpgroups=consumers + 1,
        scratch=[_shared_memory(problem, tiling, padded_operands)],
        name="matmul",
        interpret=interpret,
    )(
        _padded(x1, *((k, m) if problem.transpose_x1 else (m, k))),
        _padded(x2, *((n, k) if problem.transpose_x2 else (k, n))),
        *padded_operands,
    )
    return [result[:, : problem.m, : problem.n] for result in results]


def _tile_origin(tile: jax.Array, tiling: GpuMatmulTiling) -> _TileOrigin:
    """Locates a tile by its number. Within each band of rows, numbers run column by column."""
    (m, n, _), (tile_m, tile_n, _) = tiling.padded, tiling.tile
    rows, columns = ceil_div(m, tile_m), ceil_div(n, tile_n)
    matrix, tile = split(tile, rows * columns)
    band, tile = split(tile, tiling.band * columns)
    column, row = split(tile, jnp.minimum(tiling.band, rows - band * tiling.band))
    return _TileOrigin(matrix, (band * tiling.band + row) * tile_m, column * tile_n)


def _padded(x: jax.Array, rows: int, columns: int) -> jax.Array:
    """Flattens the batch axes, and pads each matrix with zeros to [rows, columns]."""
    x = x.reshape(-1, *x.shape[-2:])
    return jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])))


def _padded_operand(operand: jax.Array, tiling: GpuMatmulTiling) -> jax.Array:
    """Pads an epilogue operand to [matrices, m, n], [matrices, m or n] or [matrices]."""
    (m, n, _), (rows, columns) = tiling.padded, operand.shape[-2:]
    if is_matrix(operand):
        return _padded(operand, m, n)
    if operand.dtype.itemsize == 1:  # A chunk of 64 bytes would be too short for TMA.
        operand = operand.astype(jnp.int32)
    if rows == columns == 1:
        return operand.reshape(-1)
    length = round_up(m, tiling.tile[0]) if rows > 1 else round_up(n, tiling.tile[1])
    return jnp.pad(operand.reshape(-1, rows * columns), ((0, 0), (0, length - rows * columns)))


def _prefetch_operand(
    problem: MatmulProblem,
    origin: _TileOrigin,
    operand: jax.Array,
    ref: jax.Ref,
    buffer: jax.Ref | None,
    ready: jax.Ref,
    consumer: jax.Array,
) -> Callable[[int], jax.Array]:
    """Starts to copy a consumer's chunks of an epilogue operand to shared memory.

    Returns:
        A function that reads one chunk as a 64 x 64 tile. Wait for its barrier in `ready` first.
    """
    matrix, shape = matrix_of(operand.shape, problem.batch, origin.matrix), (GPU_CHUNK, GPU_CHUNK)
    layout = plgpu.Layout.WGMMA
    if buffer is None:
        scalar = ref[matrix]
        return lambda _: plgpu.layout_cast(jnp.broadcast_to(scalar, shape), layout)
    axes, chunks = [axis for axis in (0, 1) if operand.shape[axis - 2] > 1], buffer.shape[1]
    for chunk in range(chunks):
        starts = (origin.row, origin.column + chunk * GPU_CHUNK)
        source = ref.at[(matrix, *(pl.ds(starts[axis], GPU_CHUNK) for axis in axes))]
        barrier = ready.at[consumer * chunks + chunk]
        plgpu.copy_gmem_to_smem(source, buffer.at[consumer, chunk], barrier)

    def read(chunk: int) -> jax.Array:
        source = buffer.at[consumer, chunk]
        if is_matrix(operand):
            return plgpu.load(source, layout=layout)
        vector = plgpu.load(source, layout=layout.reduce(1 - axes[0]), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, axes), layout)

    return read


def _shared_memory(
    problem: MatmulProblem, tiling: GpuMatmulTiling, padded_operands: Sequence[jax.Array]
) -> _SharedMemory:
    tile_m, tile_n, tile_k = tiling.tile
    consumers, chunks = tile_m // GPU_CHUNK, tile_n // GPU_CHUNK

    def operand_buffer(operand: jax.ShapeDtypeStruct, dtype: np.dtype) -> object:
        if is_matrix(operand):
            return swizzled((consumers, chunks, GPU_CHUNK, GPU_CHUNK), dtype, GPU_CHUNK)
        is_scalar = operand.shape[-2:] == (1, 1)
        return None if is_scalar else plgpu.SMEM((consumers, chunks, GPU_CHUNK), dtype)

    x1 = (tile_k, tile_m) if problem.transpose_x1 else (tile_m, tile_k)
    x2 = (tile_n, tile_k) if problem.transpose_x2 else (tile_k, tile_n)
    buffers = [
        operand_buffer(operand, x.dtype)
        for operand, x in zip(problem.epilogue_operands, padded_operands, strict=True)
    ]
    copies = sum(buffer is not None for buffer in buffers)
    slots = (consumers, tiling.store_slots, GPU_CHUNK, GPU_CHUNK)
    return _SharedMemory(
        x1=swizzled((tiling.stages, *x1), problem.dtype, GPU_CHUNK),
        x2=swizzled((tiling.stages, *x2), problem.dtype, GPU_CHUNK),
        stage_full=plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stages),
        stage_empty=plgpu.Barrier(num_arrivals=consumers, num_barriers=tiling.stages),
        operands=buffers,
        operands_ready=plgpu.Barrier(num_arrivals=max(copies, 1), num_barriers=consumers * chunks),
        results=[swizzled(slots, dtype, GPU_CHUNK) for dtype in problem.result_dtypes],
    )
