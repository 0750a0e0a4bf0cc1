"""A warp-specialised Hopper matmul with an epilogue in registers.

The last warpgroup of a block only issues TMA copies of x1 and x2 into a ring of stages, and runs
ahead into the next tile. Each of the others multiplies 64 rows of the tile with wgmma. It asks for
its side operands before it starts, so that they have arrived when the sums are done.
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
from jax_ascend_ops.pallas.matmul.tiling import GPU_CHUNK, GpuMatmulTiling, Product, is_matrix
from jax_ascend_ops.pallas.tiling import ceil_div, round_up

# For each thread. Two consumers and a producer then fill the 65,536 of a multiprocessor.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class _Corner(NamedTuple):
    """Where a tile starts."""

    matrix: jax.Array
    row: jax.Array
    column: jax.Array


class _Shared(NamedTuple):
    """A block's shared memory. `sides` and `results` have leading axes of consumers and chunks."""

    x1: Any
    x2: Any
    filled: Any  # for each stage: both tiles have arrived
    emptied: Any  # for each stage: every consumer is done with it
    sides: Any
    sides_arrived: Any
    results: Any


def matmul(
    epilogue: Epilogue,
    product: Product,
    tiling: GpuMatmulTiling,
    x1: jax.Array,
    x2: jax.Array,
    *sides: jax.Array,
    interpret: bool,
) -> Sequence[jax.Array]:
    """The results of `epilogue` on op(x1) @ op(x2), each [matrices, m, n]."""
    (m, n, k), (tile_m, tile_n, _) = tiling.padded, tiling.tile
    consumers, steps = tile_m // GPU_CHUNK, k // GPU_CHUNK
    matrices = math.prod(product.batch)
    tiles = matrices * ceil_div(m, tile_m) * ceil_div(n, tile_n)
    stages = np.int32(tiling.stages)

    def body(block: jax.Array, x1_ref: Any, x2_ref: Any, *refs: Any) -> None:
        side_refs, result_refs, shared = refs[: len(sides)], refs[len(sides) : -1], refs[-1]
        warpgroup = lax.axis_index("warpgroup")
        turns = lax.div(tiles - 1 - block, np.int32(tiling.blocks)) + 1

        def produce(turn: jax.Array) -> None:
            corner = _corner(block + turn * tiling.blocks, tiling)

            @pl.loop(np.int32(0), np.int32(steps))
            def _(step: jax.Array) -> None:
                stage = lax.rem(turn * steps + step, stages)
                pl.when(turn * steps + step >= stages)(
                    lambda: plgpu.barrier_wait(shared.emptied.at[stage])
                )
                depth = pl.ds(step * GPU_CHUNK, GPU_CHUNK)
                for ref, ring, shape, span, depth_first in (
                    (x1_ref, shared.x1, x1.shape, pl.ds(corner.row, tile_m), product.transpose_x1),
                    (
                        x2_ref,
                        shared.x2,
                        x2.shape,
                        pl.ds(corner.column, tile_n),
                        not product.transpose_x2,
                    ),
                ):
                    window = (depth, span) if depth_first else (span, depth)
                    source = ref.at[(matrix_of(shape, product.batch, corner.matrix), *window)]
                    plgpu.copy_gmem_to_smem(source, ring.at[stage], shared.filled.at[stage])

        def multiply(turn: jax.Array, sum_ref: Any) -> jax.Array:
            rows = pl.ds(warpgroup * GPU_CHUNK, GPU_CHUNK)

            def release(step: Any) -> None:
                plgpu.barrier_arrive(shared.emptied.at[lax.rem(turn * steps + step, stages)])

            @pl.loop(np.int32(0), np.int32(steps))
            def _(step: jax.Array) -> None:
                stage = lax.rem(turn * steps + step, stages)
                plgpu.barrier_wait(shared.filled.at[stage])
                left = (
                    shared.x1.at[stage, :, rows].T
                    if product.transpose_x1
                    else shared.x1.at[stage, rows]
                )
                right = shared.x2.at[stage]
                plgpu.wgmma(sum_ref, left, right.T if product.transpose_x2 else right)
                plgpu.wgmma_wait(1)  # this step stays in flight; the one before is done
                pl.when(step > 0)(lambda: release(step - 1))

            sums = sum_ref[...]
            release(steps - 1)
            return sums

        def consume(turn: jax.Array) -> None:
            corner = _corner(block + turn * tiling.blocks, tiling)
            corner = corner._replace(row=corner.row + warpgroup * GPU_CHUNK)
            readers = [
                _fetch(product, corner, side, ref, buffer, shared.sides_arrived, warpgroup)
                for side, ref, buffer in zip(sides, side_refs, shared.sides, strict=True)
            ]
            sums = pl.run_scoped(
                functools.partial(multiply, turn), plgpu.ACC((GPU_CHUNK, tile_n), jnp.float32)
            )
            chunks = tile_n // GPU_CHUNK
            slots = min(tiling.store_slots, chunks)
            for chunk in range(chunks):
                # Waiting chunk by chunk also keeps ptxas from interleaving them until it spills.
                if any(buffer is not None for buffer in shared.sides):
                    plgpu.barrier_wait(shared.sides_arrived.at[warpgroup * chunks + chunk])
                start = chunk * GPU_CHUNK
                side_chunks = [read(chunk) for read in readers]
                results = epilogue(sums[:, start : start + GPU_CHUNK], *side_chunks)
                plgpu.wait_smem_to_gmem((slots - 1) * len(results), wait_read_only=True)
                for buffer, result in zip(shared.results, results, strict=True):
                    buffer[warpgroup, chunk % slots] = result
                plgpu.commit_smem()
                window = pl.ds(corner.row, GPU_CHUNK), pl.ds(corner.column + start, GPU_CHUNK)
                for buffer, ref in zip(shared.results, result_refs, strict=True):
                    plgpu.copy_smem_to_gmem(
                        buffer.at[warpgroup, chunk % slots], ref.at[(corner.matrix, *window)]
                    )

        def producer() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pl.loop(np.int32(0), turns)(produce)
            # No barrier may be left with a completed phase that nobody saw.
            pl.loop(np.int32(0), jnp.minimum(turns * steps, stages))(
                lambda stage: plgpu.barrier_wait(shared.emptied.at[stage])
            )

        def consumer() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            pl.loop(np.int32(0), turns)(consume)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == consumers, producer, consumer)

    side_operands = [_side_operand(side, tiling) for side in sides]
    results = launch(
        body,
        [jax.ShapeDtypeStruct((matrices, m, n), dtype) for dtype in product.results],
        blocks=tiling.blocks,
        warpgroups=consumers + 1,
        scratch=[_shared_memory(product, tiling, side_operands)],
        name="matmul",
        interpret=interpret,
    )(
        _padded(x1, *((k, m) if product.transpose_x1 else (m, k))),
        _padded(x2, *((n, k) if product.transpose_x2 else (k, n))),
        *side_operands,
    )
    return [result[:, : product.m, : product.n] for result in results]


def _corner(tile: jax.Array, tiling: GpuMatmulTiling) -> _Corner:
    """Tiles are numbered down a band of rows, then across it, then band by band."""
    (m, n, _), (tile_m, tile_n, _) = tiling.padded, tiling.tile
    rows, columns = ceil_div(m, tile_m), ceil_div(n, tile_n)
    matrix, tile = split(tile, rows * columns)
    band, tile = split(tile, tiling.band * columns)
    column, row = split(tile, jnp.minimum(tiling.band, rows - band * tiling.band))
    return _Corner(matrix, (band * tiling.band + row) * tile_m, column * tile_n)


def _padded(x: jax.Array, rows: int, columns: int) -> jax.Array:
    x = x.reshape(-1, *x.shape[-2:])
    return jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])))


def _side_operand(side: jax.Array, tiling: GpuMatmulTiling) -> jax.Array:
    """A side as [matrices, m, n], [matrices, m or n] or [matrices]."""
    (m, n, _), (rows, columns) = tiling.padded, side.shape[-2:]
    if is_matrix(side):
        return _padded(side, m, n)
    if side.dtype.itemsize == 1:  # too short a line for TMA
        side = side.astype(jnp.int32)
    if rows == columns == 1:
        return side.reshape(-1)
    length = round_up(m, tiling.tile[0]) if rows > 1 else round_up(n, tiling.tile[1])
    return jnp.pad(side.reshape(-1, rows * columns), ((0, 0), (0, length - rows * columns)))


def _fetch(
    product: Product,
    corner: _Corner,
    side: Any,
    ref: Any,
    buffer: Any,
    arrived: Any,
    consumer: jax.Array,
) -> Callable[[int], jax.Array]:
    """Starts to copy a consumer's chunks of a side. Returns what reads one that has arrived."""
    matrix, shape = matrix_of(side.shape, product.batch, corner.matrix), (GPU_CHUNK, GPU_CHUNK)
    layout = plgpu.Layout.WGMMA
    if buffer is None:
        scalar = ref[matrix]
        return lambda _: plgpu.layout_cast(jnp.broadcast_to(scalar, shape), layout)
    axes, chunks = [axis for axis in (0, 1) if side.shape[axis - 2] > 1], buffer.shape[1]
    for chunk in range(chunks):
        starts = (corner.row, corner.column + chunk * GPU_CHUNK)
        source = ref.at[(matrix, *(pl.ds(starts[axis], GPU_CHUNK) for axis in axes))]
        barrier = arrived.at[consumer * chunks + chunk]
        plgpu.copy_gmem_to_smem(source, buffer.at[consumer, chunk], barrier)

    def read(chunk: int) -> jax.Array:
        source = buffer.at[consumer, chunk]
        if is_matrix(side):
            return plgpu.load(source, layout=layout)
        vector = plgpu.load(source, layout=layout.reduce(1 - axes[0]), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, axes), layout)

    return read


def _shared_memory(product: Product, tiling: GpuMatmulTiling, sides: Sequence[Any]) -> _Shared:
    tile_m, tile_n, tile_k = tiling.tile
    consumers, chunks = tile_m // GPU_CHUNK, tile_n // GPU_CHUNK

    def side_buffer(side: Any, dtype: np.dtype) -> Any:
        if is_matrix(side):
            return swizzled((consumers, chunks, GPU_CHUNK, GPU_CHUNK), dtype, GPU_CHUNK)
        is_scalar = side.shape[-2:] == (1, 1)
        return None if is_scalar else plgpu.SMEM((consumers, chunks, GPU_CHUNK), dtype)

    x1 = (tile_k, tile_m) if product.transpose_x1 else (tile_m, tile_k)
    x2 = (tile_n, tile_k) if product.transpose_x2 else (tile_k, tile_n)
    buffers = [side_buffer(side, x.dtype) for side, x in zip(product.sides, sides, strict=True)]
    copies = sum(buffer is not None for buffer in buffers)
    slots = (consumers, tiling.store_slots, GPU_CHUNK, GPU_CHUNK)
    return _Shared(
        x1=swizzled((tiling.stages, *x1), product.dtype, GPU_CHUNK),
        x2=swizzled((tiling.stages, *x2), product.dtype, GPU_CHUNK),
        filled=plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stages),
        emptied=plgpu.Barrier(num_arrivals=consumers, num_barriers=tiling.stages),
        sides=buffers,
        sides_arrived=plgpu.Barrier(num_arrivals=max(copies, 1), num_barriers=consumers * chunks),
        results=[swizzled(slots, dtype, GPU_CHUNK) for dtype in product.results],
    )
