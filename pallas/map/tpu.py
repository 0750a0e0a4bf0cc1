"""An elementwise function of arrays that broadcast."""

import math
from typing import Any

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
    """`function` of the operands' elements, as `dtype`, in the order of `tiling.view`.

    `dtype` cannot be float16. Operands that are float16 or broadcast reach `function` in 32 bits.
    """
    view, block = tiling.view, tiling.block
    batch, rank = view[: -len(block)], len(block)

    arrays = [
        _loadable(x, own, view) for x, own in zip(operands, tiling.operand_views, strict=True)
    ]
    views = [x.shape if own else () for x, own in zip(arrays, tiling.operand_views, strict=True)]

    def body(*refs: Any) -> None:
        *operand_refs, y_ref = refs

        def tiles() -> list[jax.Array]:
            shape = block if rank == 2 else (block[0] // TPU_LANES, TPU_LANES)
            return [
                jnp.broadcast_to(load_block(ref) if own else ref[0], shape)
                for ref, own in zip(operand_refs, views, strict=True)
            ]

        def store(tile: jax.Array) -> None:
            y_ref[...] = tile.reshape(y_ref.shape)

        if function.shortcut is None:
            store(function.general(*tiles()))
        else:
            store(function.shortcut.function(*tiles()))
            is_unusual = function.shortcut.needs_general(*tiles()).astype(jnp.int32).max() > 0
            pl.when(is_unusual)(lambda: store(function.general(*tiles())))

    def blocks_of(own: Shape) -> Any:
        if not own:
            return pl.BlockSpec(memory_space=pltpu.SMEM)
        follows = [extent == full for extent, full in zip(own[-rank:], view[-rank:], strict=True)]
        shape = [size if each else 1 for size, each in zip(block, follows, strict=True)]

        def index(matrix: Any, *position: Any) -> tuple[Any, ...]:
            along = [at if each else 0 for at, each in zip(position, follows, strict=True)]
            return (matrix_of(own, batch, matrix), *along) if batch else tuple(along)

        return pl.BlockSpec((None, *shape) if batch else tuple(shape), index)

    stacked = (math.prod(batch), *view[-rank:]) if batch else view
    return launch(
        body,
        jax.ShapeDtypeStruct(stacked, dtype),
        grid=(math.prod(batch), *map(ceil_div, view[-rank:], block)),
        in_specs=list(map(blocks_of, views)),
        out_specs=blocks_of(view),
        parallel=True,
        name="map",
        interpret=interpret,
    )(*(x.reshape(-1, *x.shape[-2:]) if x.ndim > 2 else x for x in arrays))


def _loadable(x: jax.Array, own: Shape, view: Shape) -> jax.Array:
    if not own:
        return widened(x).reshape(1)
    x = x.reshape(own)
    if own[-2:] != view[-2:]:
        return broadcastable(x, view[-1])
    return widened(x) if x.dtype == jnp.float16 else x
