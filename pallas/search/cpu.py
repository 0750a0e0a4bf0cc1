"""The search on a CPU. A hit ends its own block and cancels all that have not begun."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.search.tiling import CpuSearchTiling
from jax_ascend_ops.pallas.tiling import ceil_div


def no_pair(
    predicate: Callable[[jax.Array, jax.Array], jax.Array],
    tiling: CpuSearchTiling,
    x: jax.Array,
    y: jax.Array,
) -> jax.Array:
    """`not predicate(x, y).any()`, for an elementwise predicate and arrays of one shape."""

    def clear(block: jax.Array, x_ref: Any, y_ref: Any, none_ref: Any) -> None:
        none_ref[...] = jnp.bool_(True)

    def search(block: jax.Array, x_ref: Any, y_ref: Any, none_ref: Any) -> None:
        start, stop = loops.span(block, tiling.block, x.size)

        def test_tile(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            # The array's last tile ends at its end, and so overlaps the one before.
            first = jnp.minimum(state[0], x.size - tiling.tile)
            at = pl.ds(first, tiling.tile)
            return first + tiling.tile, predicate(x_ref[at], y_ref[at]).any()

        is_hit = lax.while_loop(
            lambda state: (state[0] < stop) & ~state[1], test_tile, (start, jnp.bool_(False))
        )[1]

        @pl.when(is_hit)
        def _() -> None:
            none_ref[...] = jnp.bool_(False)  # several threads may store this same value
            primitives.skip_remaining_blocks()

    return launch(
        [Stage(clear, range(1)), Stage(search, range(ceil_div(x.size, tiling.block)))],
        name="search",
        threads=tiling.threads,
        inputs=[View.flat(x), View.flat(y)],
        outputs=[jax.ShapeDtypeStruct((), jnp.bool_)],
    )[0]
