"""A tiled matmul with an epilogue on its last step."""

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
from jax_ascend_ops.pallas.matmul.tiling import Product, TpuMatmulTiling, is_matrix

_ROWS, _COLUMNS, _DEPTH = range(3)


def matmul(
    epilogue: Epilogue,
    product: Product,
    tiling: TpuMatmulTiling,
    x1: jax.Array,
    x2: jax.Array,
    *sides: jax.Array,
    interpret: bool,
) -> Sequence[jax.Array]:
    """The results of `epilogue` on op(x1) @ op(x2), each [matrices, m, n]."""
    tile_m, tile_n, tile_k = tiling.tile
    last_step, rows = tiling.grid[-1] - 1, tiling.epilogue_rows
    depth_axes = (int(not product.transpose_x1), int(product.transpose_x2))
    precise = product.precise and product.dtype == jnp.float32

    def multiply(x1_ref: Any, x2_ref: Any, depth: int) -> jax.Array:
        tiles = [x1_ref[...], x2_ref[...]]
        if depth < tile_k:  # what lies past the end is arbitrary, and may be NaN
            tiles = [_zero_from(x, depth, axis) for x, axis in zip(tiles, depth_axes, strict=True)]
        return lax.dot_general(
            tiles[0],
            tiles[1],
            ((depth_axes[:1], depth_axes[1:]), ((), ())),
            precision=lax.Precision.HIGHEST if precise else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )

    def body(x1_ref: Any, x2_ref: Any, *refs: Any) -> None:
        side_refs, result_refs, sum_ref = refs[: len(sides)], refs[len(sides) : -1], refs[-1]
        step = pl.program_id(3)

        def accumulate(is_first: bool, depth: int) -> None:
            partial = multiply(x1_ref, x2_ref, depth)
            sum_ref[...] = partial if is_first else sum_ref[...] + partial

        pl.when(step == 0)(lambda: accumulate(True, min(tile_k, product.k)))
        if last_step > 1:
            pl.when((step > 0) & (step < last_step))(lambda: accumulate(False, tile_k))

        def finish(at: Any) -> None:
            tiles = [
                jnp.broadcast_to(ref[...] if ref.shape[0] == 1 else ref[at], (rows, tile_n))
                for ref in side_refs
            ]
            for ref, tile in zip(result_refs, epilogue(sum_ref[at], *tiles), strict=True):
                ref[at] = tile

        @pl.when(step == last_step)
        def _() -> None:
            if last_step > 0:
                accumulate(False, product.k - last_step * tile_k)
            if rows == tile_m:
                finish(slice(None))
            else:
                pl.loop(0, tile_m // rows)(
                    lambda i: finish(pl.ds(pl.multiple_of(i * rows, rows), rows))
                )

    def blocks_of(shape: tuple[int, ...], *axes: int) -> Any:
        """Follows the grid along `axes`, except where the operand is broadcast."""
        follows = [
            extent > 1 or tiling.tile[axis] == 1
            for extent, axis in zip(shape[-2:], axes, strict=True)
        ]
        block = [tiling.tile[axis] if each else 1 for axis, each in zip(axes, follows, strict=True)]

        def index(matrix: Any, *position: Any) -> tuple[Any, ...]:
            along = [
                position[axis] if each else 0 for axis, each in zip(axes, follows, strict=True)
            ]
            return (matrix_of(shape, product.batch, matrix), *along)

        return pl.BlockSpec((None, *block), index)

    sides = tuple(side if is_matrix(side) else broadcastable(side, product.n) for side in sides)
    result_shape = (*product.batch, product.m, product.n)
    return launch(
        body,
        [jax.ShapeDtypeStruct((tiling.grid[0], *result_shape[-2:]), d) for d in product.results],
        grid=tiling.grid,
        in_specs=[
            blocks_of(x1.shape, *((_DEPTH, _ROWS) if product.transpose_x1 else (_ROWS, _DEPTH))),
            blocks_of(
                x2.shape, *((_COLUMNS, _DEPTH) if product.transpose_x2 else (_DEPTH, _COLUMNS))
            ),
            *(blocks_of(side.shape, _ROWS, _COLUMNS) for side in sides),
        ],
        out_specs=[blocks_of(result_shape, _ROWS, _COLUMNS)] * len(product.results),
        scratch_shapes=[pltpu.VMEM((tile_m, tile_n), jnp.float32)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["parallel", "parallel", "parallel", "arbitrary"],
            vmem_limit_bytes=tiling.vmem_bytes,
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * tiling.grid[0] * product.m * product.n * product.k,
            transcendentals=0,
            bytes_accessed=sum(x.size * x.dtype.itemsize for x in (x1, x2, *sides))
            + sum(tiling.grid[0] * product.m * product.n * d.itemsize for d in product.results),
        ),
        parallel=False,
        name="matmul",
        interpret=interpret,
    )(*(x.reshape(-1, *x.shape[-2:]) for x in (x1, x2, *sides)))


def _zero_from(tile: jax.Array, start: int, axis: int) -> jax.Array:
    inside = lax.broadcasted_iota(jnp.int32, tile.shape, axis) < start
    return jnp.where(inside, tile.astype(jnp.float32), 0).astype(tile.dtype)
