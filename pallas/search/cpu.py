"""The search kernel for CPUs. A hit ends its own block and cancels those not yet started."""

from collections.abc import Callable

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
    """`not predicate(x, y).any()`, for an elementwise predicate and arrays of one shape.

    The predicate gets elements of one byte as int8, since the compiler has no FP8 arithmetic.
    """
    dtype = jnp.dtype(jnp.int8) if x.dtype.itemsize == 1 and x.dtype != jnp.bool_ else x.dtype

    def initialise(block: jax.Array, x_ref: jax.Ref, y_ref: jax.Ref, no_hit_ref: jax.Ref) -> None:
        no_hit_ref[...] = jnp.bool_(True)

    def search(block: jax.Array, x_ref: jax.Ref, y_ref: jax.Ref, no_hit_ref: jax.Ref) -> None:
        start, stop = loops.span(block, tiling.block, x.size)

        def test_tile(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            position, _ = state
            # The last tile ends at the array's end, so it may overlap the one before.
            first = jnp.minimum(position, x.size - tiling.tile)
            window = pl.ds(first, tiling.tile)
            return first + tiling.tile, predicate(x_ref[window], y_ref[window]).any()

        is_hit = lax.while_loop(
            lambda state: (state[0] < stop) & ~state[1], test_tile, (start, jnp.bool_(False))
        )[1]

        @pl.when(is_hit)
        def _() -> None:
            no_hit_ref[...] = jnp.bool_(False)  # Several threads may store this same value.
            primitives.skip_remaining_blocks()

    return launch(
        [Stage(initialise, range(1)), Stage(search, range(ceil_div(x.size, tiling.block)))],
        name="search",
        threads=tiling.threads,
        inputs=[View(each, (x.size,), dtype) for each in (x, y)],
        outputs=[jax.ShapeDtypeStruct((), jnp.bool_)],
    )[0]
