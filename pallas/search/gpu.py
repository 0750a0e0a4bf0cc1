"""Whether a predicate holds for any pair of elements, with early exit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import flat_for_threads, load_tile
from jax_ascend_ops.pallas.search.tiling import GpuStreamTiling


def any_pair(
    predicate: Callable[[jax.Array, jax.Array], jax.Array],
    tiling: GpuStreamTiling,
    x: jax.Array,
    y: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """`predicate(x, y).any()`, for an elementwise predicate that is false for two zeros.

    A block stops at its first hit. Blocks cannot tell one another without a race, so each begins
    with the array's first tile, which stays in the L2: a hit there stops them all.
    """
    x, y = flat_for_threads(x), flat_for_threads(y)
    tile, tiles = tiling.tile, x.size // tiling.tile

    def body(block: jax.Array, x_ref: Any, y_ref: Any, hits_ref: Any) -> None:
        def hit(start: Any, vector: int = tiling.vector) -> jax.Array:
            pair = (load_tile(ref, start, tile, vector) for ref in (x_ref, y_ref))
            return predicate(*pair).astype(jnp.int32).max()

        _, found = lax.while_loop(
            lambda state: (state[0] < tiles) & (state[1] == 0),
            lambda state: (state[0] + tiling.blocks, hit(state[0] * tile)),
            (block + 1, hit(0)),
        )
        if tiling.tail:
            found = lax.cond(
                (block == tiling.blocks - 1) & (found == 0),
                lambda: hit(x.size - tile, 1),
                lambda: found,
            )
        hits_ref[block] = found

    out_type = jax.ShapeDtypeStruct((tiling.blocks,), jnp.int32)
    kernel = launch(body, out_type, blocks=tiling.blocks, name="search", interpret=interpret)
    return kernel(x, y).any()
