"""A persistent, warp-specialised Hopper matmul that runs its epilogue in registers.

The last warpgroup of a block is the producer. It only issues TMA copies of x1 and x2 into a ring
buffer of stages, and runs ahead into the block's next tile. Each other warpgroup is a consumer,
which multiplies with wgmma. A consumer starts to copy its epilogue operands before it multiplies,
so that they have arrived when the accumulator is complete.

The consumers that share a tile are a team. The cooperative strategy has one team. Ping-pong has two
teams of one consumer, which take the block's tiles alternately:

    consumer 0:  | products 0 | epilogue 0 | products 2 | epilogue 2 |
    consumer 1:               | products 1 | epilogue 1 | products 3 | epilogue 3 |

A barrier shows only the parity of its phase, so whoever waits on one must see every phase. Each
team therefore has its own barriers for the arrival of its stages, and uses them in rotation.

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
    GpuConsumers,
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

    def moved(self, down: jax.Array | int, across: int) -> "_TileOrigin":
        return _TileOrigin(self.matrix, self.row + down, self.column + across)


class _SharedMemory(NamedTuple):
    """A block's shared memory: its description outside the kernel, and its refs inside.

    Attributes:
        factors: For x1, and for the x2 of each product, a tile for each stage.
        stage_full: For each team, as many barriers as there are stages. One completes when all the
            tiles of one of that team's steps have arrived.
        stage_empty: A barrier for each stage, which completes when its team has used it.
        turn: With two teams a barrier for each, which completes when the other has issued the last
            products of a tile. They alternate, so neither can be more than one phase ahead.
        operands: For each epilogue operand a buffer [consumers, chunks, ...], or None for a scalar.
        operands_ready: A barrier for each chunk of each consumer.
        results: For each result a buffer [consumers, store slots, 64, 64].
    """

    factors: Sequence[Any]
    stage_full: Any
    stage_empty: Any
    turn: Any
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
    consumers = GpuConsumers.of(tiling.strategy, tile_m)
    teams, chunks = consumers.teams, gpu_sums.chunk_offsets(consumers.rows, tile_n)
    k_steps, matrices = ceil_div(problem.k, tile_k), math.prod(problem.batch)
    tiles = matrices * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    stages = np.int32(tiling.stages)
    factors = [factor.as_read() for factor in gpu_factors(problem)]
    loads = RaggedLoads if tiling.ragged and not interpret else Loads
    buffered_operands = sum(x.shape[-2:] != (1, 1) for x in epilogue_operands)
    # The number of barriers, and of the copies that complete each.
    stage_barriers = teams * tiling.stages, len(factors)
    operand_barriers = consumers.warpgroups * len(chunks), max(buffered_operands, 1)

    def body(block: jax.Array, *refs: Any) -> None:
        factor_refs, refs = refs[: len(factors)], refs[len(factors) :]
        operand_refs = refs[: len(epilogue_operands)]
        *result_refs, shared = refs[len(epilogue_operands) :]
        stage_loads = loads(shared.stage_full, *stage_barriers)
        operand_loads = loads(shared.operands_ready, *operand_barriers)
        stage_loads.initialise()
        operand_loads.initialise()
        warpgroup = lax.axis_index("warpgroup")
        own_team = warpgroup if teams > 1 else 0
        # This block computes the tiles block, block + blocks, block + 2·blocks, ...
        iterations = lax.div(tiles - 1 - block, np.int32(tiling.blocks)) + 1

        def stage_of(iteration: jax.Array, step: jax.Array | int) -> jax.Array:
            return lax.rem(iteration * k_steps + step, stages)

        def arrival_of(iteration: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Which barrier of `stage_full` reports a step, and in which of its phases.

            The barrier's previous step is at least a whole ring earlier. So the team has released
            that step, and seen its phase, before the producer starts this one.
            """
            own_iteration, team = split(iteration, teams)
            phase, barrier = split(own_iteration * k_steps + step, tiling.stages)
            return team * stages + barrier, phase

        def produce(iteration: jax.Array) -> None:
            """Copies x1 and x2 for one tile, a stage at a time, as stages become empty."""
            origin = _tile_origin(block + iteration * tiling.blocks, problem, tiling)

            @pl.loop(np.int32(0), np.int32(k_steps))
            def _(step: jax.Array) -> None:
                stage, (barrier, _) = stage_of(iteration, step), arrival_of(iteration, step)
                pl.when(iteration * k_steps + step >= stages)(
                    lambda: plgpu.barrier_wait(shared.stage_empty.at[stage])
                )
                for factor, ref, ring in zip(factors, factor_refs, shared.factors, strict=True):
                    start = origin.row if factor.axis == "M" else origin.column + factor.start
                    corner = (start, step * tile_k) if factor.is_k_major else (step * tile_k, start)
                    matrix = matrix_of(factor.shape, problem.batch, origin.matrix)
                    stage_loads.start(ref, (matrix, *corner), ring.at[stage], barrier)

        def multiply(iteration: jax.Array, first_row: jax.Array | int) -> list[list[jax.Array]]:
            """Sums this consumer's rows of one tile. Returns each chunk of each product."""
            rows = pl.ds(first_row, consumers.rows)

            def acquire(step: jax.Array) -> tuple[Any, list[Any]]:
                stage_loads.wait(*arrival_of(iteration, step))
                x1, *x2s = (ring.at[stage_of(iteration, step)] for ring in shared.factors)
                return x1.at[rows] if factors[0].is_k_major else x1.at[:, rows].T, x2s

            def release(step: jax.Array | int) -> None:
                plgpu.barrier_arrive(shared.stage_empty.at[stage_of(iteration, step)])

            def end_turn() -> None:
                if teams > 1:
                    other = shared.turn.at[1 - warpgroup]
                    pl.when(iteration + 1 < iterations)(lambda: plgpu.barrier_arrive(other))

            if teams > 1:
                pl.when(iteration > 0)(lambda: plgpu.barrier_wait(shared.turn.at[warpgroup]))
            ring = gpu_sums.Ring(k_steps, factors[1].is_k_major, acquire, release, end_turn)
            return gpu_sums.sum_tile(problem, (consumers.rows, tile_n), ring)

        def consume(own_iteration: jax.Array) -> None:
            """Multiplies, and then runs the epilogue and stores its results chunk by chunk."""
            iteration = own_iteration * teams + own_team
            origin = _tile_origin(block + iteration * tiling.blocks, problem, tiling)
            first_row = warpgroup * consumers.rows if consumers.team_size > 1 else 0
            corners = [origin.moved(first_row + down, across) for down, across in chunks]
            readers = [
                _prefetch_operand(problem, corners, operand, ref, buffer, operand_loads, warpgroup)
                for operand, ref, buffer in zip(
                    epilogue_operands, operand_refs, shared.operands, strict=True
                )
            ]
            slots = min(tiling.store_slots, len(chunks))
            for chunk, accumulators in enumerate(zip(*multiply(iteration, first_row), strict=True)):
                # Waiting here also stops ptxas from interleaving the chunks, which would spill.
                if buffered_operands:
                    operand_loads.wait(warpgroup * len(chunks) + chunk, own_iteration)
                results = epilogue(accumulators, *(read(chunk) for read in readers))
                plgpu.wait_smem_to_gmem((slots - 1) * len(results), wait_read_only=True)
                for buffer, result in zip(shared.results, results, strict=True):
                    buffer[warpgroup, chunk % slots] = result
                plgpu.commit_smem()
                for buffer, ref in zip(shared.results, result_refs, strict=True):
                    slot = buffer.at[warpgroup, chunk % slots]
                    start_store(slot, ref, corners[chunk], interpret=interpret)

        def producer() -> None:
            if consumers.warpgroups > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pl.loop(np.int32(0), iterations)(produce)
            # Each completed phase of a barrier must be waited for before the kernel ends.
            pl.loop(np.int32(0), jnp.minimum(iterations * k_steps, stages))(
                lambda stage: plgpu.barrier_wait(shared.stage_empty.at[stage])
            )

        def consumer() -> None:
            if consumers.warpgroups > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            own_iterations, _ = split(iterations - own_team + teams - 1, teams)
            pl.loop(np.int32(0), own_iterations)(consume)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == consumers.warpgroups, producer, consumer)

    operands = list(map(_readable_operand, epilogue_operands))
    slots_shape = consumers.warpgroups, tiling.store_slots, GPU_CHUNK, GPU_CHUNK
    shared = _SharedMemory(
        factors=[_ring_buffer(factor, tiling) for factor in factors],
        stage_full=loads.allocate(*stage_barriers),
        stage_empty=plgpu.Barrier(num_arrivals=consumers.team_size, num_barriers=tiling.stages),
        turn=plgpu.Barrier(num_barriers=teams) if teams > 1 else None,
        operands=[
            _operand_buffer(operand, x.dtype, (consumers.warpgroups, len(chunks)))
            for operand, x in zip(epilogue_operands, operands, strict=True)
        ],
        operands_ready=loads.allocate(*operand_barriers),
        results=[swizzled(slots_shape, dtype, GPU_CHUNK) for dtype in problem.result_dtypes],
    )
    result_shape = (matrices, problem.m, problem.n)
    results: Sequence[jax.Array] = launch(
        body,
        [jax.ShapeDtypeStruct(result_shape, dtype) for dtype in problem.result_dtypes],
        blocks=tiling.blocks,
        warpgroups=consumers.warpgroups + 1,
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
    corners: Sequence[_TileOrigin],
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
    matrix = matrix_of(operand.shape, problem.batch, corners[0].matrix)
    shape, layout = (GPU_CHUNK, GPU_CHUNK), plgpu.Layout.WGMMA
    if buffer is None:
        scalar = ref[matrix]
        return lambda _: plgpu.layout_cast(jnp.broadcast_to(scalar, shape), layout)
    axes = [axis for axis in (0, 1) if operand.shape[axis - 2] > 1]
    for chunk, corner in enumerate(corners):
        origin = [(corner.row, corner.column)[axis] for axis in axes]
        if len(ref.shape) > len(axes):
            origin.insert(0, matrix)
        loads.start(ref, origin, buffer.at[consumer, chunk], consumer * len(corners) + chunk)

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
