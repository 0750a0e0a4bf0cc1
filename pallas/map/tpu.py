"""The elementwise kernel for TPUs. Its operands broadcast without being expanded in memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.tpu.blocks import broadcastable, load_block, widened
from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES, TpuTileTiling
from jax_ascend_ops.pallas.broadcasting import Shape, matrix_of
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.map.arithmetic import Pointwise
from jax_ascend_ops.pallas.tiling import ceil_div


def map_tiles(
    function: Pointwise,
    dtype: np.dtype,
    tiling: TpuTileTiling,
    *operands: jax.Array,
    interpret: bool,
) -> jax.Array:
    """`function` of the broadcast operands, as `dtype`, in row-major order.

    `dtype` cannot be float16. Operands that are float16 or broadcast reach `function` in 32 bits.
    """
    view, block = tiling.view, tiling.block
    batch, rank = view[: -len(block)], len(block)

    arrays = [
        _loadable(x, operand_view, view)
        for x, operand_view in zip(operands, tiling.operand_views, strict=True)
    ]
    views = [
        x.shape if operand_view else ()
        for x, operand_view in zip(arrays, tiling.operand_views, strict=True)
    ]

    def body(*refs: jax.Ref) -> None:
        *operand_refs, y_ref = refs

        def tiles() -> list[jax.Array]:
            shape = block if rank == 2 else (block[0] // TPU_LANES, TPU_LANES)
            return [
                jnp.broadcast_to(load_block(ref) if operand_view else ref[0], shape)
                for ref, operand_view in zip(operand_refs, views, strict=True)
            ]

        def store(tile: jax.Array) -> None:
            y_ref[...] = tile.reshape(y_ref.shape)

        if function.shortcut is None:
            store(function.general(*tiles()))
        else:
            store(function.shortcut.function(*tiles()))
            needs_general = function.shortcut.needs_general(*tiles()).astype(jnp.int32).max() > 0
            pl.when(needs_general)(lambda: store(function.general(*tiles())))

    def block_spec_for(operand_view: Shape) -> object:
        if not operand_view:  # A scalar.
            return pl.BlockSpec(memory_space=pltpu.SMEM)
        # Along an axis where the operand is broadcast, every step reads its one element.
        is_full = [
            extent == full for extent, full in zip(operand_view[-rank:], view[-rank:], strict=True)
        ]
        shape = [size if each else 1 for size, each in zip(block, is_full, strict=True)]

        def index(matrix: jax.Array, *position: jax.Array) -> tuple[jax.Array | int, ...]:
            along = [at if each else 0 for at, each in zip(position, is_full, strict=True)]
            return (matrix_of(operand_view, batch, matrix), *along) if batch else tuple(along)

        return pl.BlockSpec((None, *shape) if batch else tuple(shape), index)

    stacked = (math.prod(batch), *view[-rank:]) if batch else view
    return launch(
        body,
        jax.ShapeDtypeStruct(stacked, dtype),
        grid=(math.prod(batch), *map(ceil_div, view[-rank:], block)),
        in_specs=list(map(block_spec_for, views)),
        out_specs=block_spec_for(view),
        parallel=True,
        name="map",
        interpret=interpret,
    )(*(x.reshape(-1, *x.shape[-2:]) if x.ndim > 2 else x for x in arrays))


def _loadable(x: jax.Array, operand_view: Shape, view: Shape) -> jax.Array:
    """`x` in a shape and dtype that Mosaic can load, and broadcast to `view`."""
    if not operand_view:
        return widened(x).reshape(1)
    x = x.reshape(operand_view)
    if operand_view[-2:] != view[-2:]:
        return broadcastable(x, view[-1])
    return widened(x) if x.dtype == jnp.float16 else x
