"""The search kernel for GPUs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import flat_for_threads, load_tile
from jax_ascend_ops.pallas.search.tiling import GpuSearchTiling


def any_pair(
    predicate: Callable[[jax.Array, jax.Array], jax.Array],
    tiling: GpuSearchTiling,
    x: jax.Array,
    y: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """`predicate(x, y).any()`, for an elementwise predicate that is false for two zeros.

    A block stops at its first hit, but cannot tell the others without a data race. So every block
    begins with the first tile, which stays in the L2 cache, and a hit there stops them all.
    """
    x, y = flat_for_threads(x), flat_for_threads(y)
    tile, tiles = tiling.tile, x.size // tiling.tile

    def body(block: jax.Array, x_ref: jax.Ref, y_ref: jax.Ref, hits_ref: jax.Ref) -> None:
        def hit(start: jax.Array | int, vector: int = tiling.vector) -> jax.Array:
            pair = (load_tile(ref, start, tile, vector) for ref in (x_ref, y_ref))
            return predicate(*pair).astype(jnp.int32).max()

        # The state is the next tile's index, and whether this block has had a hit.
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
