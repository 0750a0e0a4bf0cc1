"""A tiled TPU matmul. The last step along K runs the epilogue on the accumulated tile."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.tpu.blocks import broadcastable
from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.broadcasting import matrix_of
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.matmul.arithmetic import Epilogue
from jax_ascend_ops.pallas.matmul.tiling import MatmulProblem, TpuMatmulTiling, is_matrix

# Positions in `TpuMatmulTiling.tile`.
_M, _N, _K = range(3)


def matmul(
    epilogue: Epilogue,
    problem: MatmulProblem,
    tiling: TpuMatmulTiling,
    x1: jax.Array,
    x2s: Sequence[jax.Array],
    epilogue_operands: Sequence[jax.Array],
    *,
    interpret: bool,
) -> Sequence[jax.Array]:
    """Computes `epilogue([x1 @ x2], *epilogue_operands)`. Each result is [matrices, m, n]."""
    (x2,) = x2s
    tile_m, tile_n, tile_k = tiling.tile
    last_step, rows = tiling.grid[-1] - 1, tiling.epilogue_rows
    k_axes = (int(not problem.transpose_x1), int(problem.transpose_x2))
    full_precision = problem.full_precision and problem.dtype == jnp.float32

    def multiply(x1_ref: jax.Ref, x2_ref: jax.Ref, valid_k: int) -> jax.Array:
        tiles = [x1_ref[...], x2_ref[...]]
        if valid_k < tile_k:  # Data past the end of K is arbitrary, and may be NaN.
            tiles = [_zero_from(x, valid_k, axis) for x, axis in zip(tiles, k_axes, strict=True)]
        return lax.dot_general(
            tiles[0],
            tiles[1],
            ((k_axes[:1], k_axes[1:]), ((), ())),
            precision=lax.Precision.HIGHEST if full_precision else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )

    def body(x1_ref: jax.Ref, x2_ref: jax.Ref, *refs: jax.Ref) -> None:
        operand_refs = refs[: len(epilogue_operands)]
        *result_refs, acc_ref = refs[len(epilogue_operands) :]
        step = pl.program_id(3)

        def accumulate(is_first: bool, valid_k: int) -> None:
            partial = multiply(x1_ref, x2_ref, valid_k)
            acc_ref[...] = partial if is_first else acc_ref[...] + partial

        pl.when(step == 0)(lambda: accumulate(True, min(tile_k, problem.k)))
        if last_step > 1:
            pl.when((step > 0) & (step < last_step))(lambda: accumulate(False, tile_k))

        def run_epilogue(at: slice) -> None:
            """Runs the epilogue on these rows of the tile."""
            tiles = [
                jnp.broadcast_to(ref[...] if ref.shape[0] == 1 else ref[at], (rows, tile_n))
                for ref in operand_refs
            ]
            for ref, tile in zip(result_refs, epilogue([acc_ref[at]], *tiles), strict=True):
                ref[at] = tile

        @pl.when(step == last_step)
        def _() -> None:
            if last_step > 0:
                accumulate(False, problem.k - last_step * tile_k)
            if rows == tile_m:
                run_epilogue(slice(None))
            else:
                pl.loop(0, tile_m // rows)(
                    lambda i: run_epilogue(pl.ds(pl.multiple_of(i * rows, rows), rows))
                )

    def block_spec(shape: tuple[int, ...], *axes: int) -> Any:
        """Tiles an array whose last two axes are `axes`, except along one that is broadcast."""
        is_tiled = [
            extent > 1 or tiling.tile[axis] == 1
            for extent, axis in zip(shape[-2:], axes, strict=True)
        ]
        block = [
            tiling.tile[axis] if each else 1 for axis, each in zip(axes, is_tiled, strict=True)
        ]

        def index(matrix: jax.Array, *position: jax.Array) -> tuple[jax.Array | int, ...]:
            along = [
                position[axis] if each else 0 for axis, each in zip(axes, is_tiled, strict=True)
            ]
            return (matrix_of(shape, problem.batch, matrix), *along)

        return pl.BlockSpec((None, *block), index)

    epilogue_operands = tuple(
        operand if is_matrix(operand) else broadcastable(operand, problem.n)
        for operand in epilogue_operands
    )
    result_shape = (*problem.batch, problem.m, problem.n)
    result_types = [
        jax.ShapeDtypeStruct((tiling.grid[0], problem.m, problem.n), dtype)
        for dtype in problem.result_dtypes
    ]
    operands = x1, x2, *epilogue_operands
    arrays: list[jax.Array | jax.ShapeDtypeStruct] = [*operands, *result_types]
    return launch(
        body,
        result_types,
        grid=tiling.grid,
        in_specs=[
            block_spec(x1.shape, *((_K, _M) if problem.transpose_x1 else (_M, _K))),
            block_spec(x2.shape, *((_N, _K) if problem.transpose_x2 else (_K, _N))),
            *(block_spec(operand.shape, _M, _N) for operand in epilogue_operands),
        ],
        out_specs=[block_spec(result_shape, _M, _N)] * len(problem.result_dtypes),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["parallel", "parallel", "parallel", "arbitrary"],
            vmem_limit_bytes=tiling.vmem_bytes,
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * tiling.grid[0] * problem.m * problem.n * problem.k,
            transcendentals=0,
            bytes_accessed=sum(x.size * x.dtype.itemsize for x in arrays),
        ),
        parallel=False,
        name="matmul",
        interpret=interpret,
    )(*(x.reshape(-1, *x.shape[-2:]) for x in operands))


def _zero_from(tile: jax.Array, start: int, axis: int) -> jax.Array:
    """Sets the elements from index `start` on along `axis` to zero."""
    inside = lax.broadcasted_iota(jnp.int32, tile.shape, axis) < start
    return jnp.where(inside, tile.astype(jnp.float32), 0).astype(tile.dtype)
