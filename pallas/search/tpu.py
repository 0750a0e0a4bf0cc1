"""The search kernel for TPUs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.tpu.blocks import block_spec, load_block
from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES, TpuStreamTiling
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.tiling import growing_spans

_GROWTH = 8  # Each launch ends this many times as far into the array as the one before.


def any_pair(
    predicate: Callable[[jax.Array, jax.Array], jax.Array],
    tiling: TpuStreamTiling,
    x: jax.Array,
    y: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """`predicate(x, y).any()`, for an elementwise predicate.

    A pipeline cannot be stopped once it runs, so the blocks are searched in launches of growing
    length, and a hit skips the later ones.
    """
    x, y = x.reshape(tiling.view), y.reshape(tiling.view)

    def body(first: int, x_ref: jax.Ref, y_ref: jax.Ref, hit_ref: jax.Ref) -> None:
        steps = [pl.program_id(axis) for axis in range(len(tiling.grid))]

        @pl.when(sum(steps) == 0)
        def _() -> None:
            hit_ref[0] = jnp.int32(0)

        hits = predicate(load_block(x_ref), load_block(y_ref))
        hits = _inside_view(hits, tiling, [first + steps[0], *steps[1:]])
        hit_ref[0] |= hits.astype(jnp.int32).max()

    def search(first: int, stop: int) -> jax.Array:
        hit = launch(
            functools.partial(body, first),
            jax.ShapeDtypeStruct((1,), jnp.int32),
            grid=(stop - first, *tiling.grid[1:]),
            in_specs=[block_spec(tiling, first)] * 2,
            out_specs=pl.BlockSpec(memory_space=pltpu.SMEM),
            parallel=False,
            name="search",
            interpret=interpret,
        )(x, y)
        return hit[0] != 0

    head, *rest = growing_spans(tiling.grid[0], 1, _GROWTH)
    found = search(*head)
    for span in rest:
        found = lax.cond(found, lambda: jnp.bool_(True), functools.partial(search, *span))
    return found


def _inside_view(
    hits: jax.Array, tiling: TpuStreamTiling, block_index: list[jax.Array]
) -> jax.Array:
    """Clears false hits past the array's end, where a block holds stale contents of VMEM."""
    row, column = (lax.broadcasted_iota(jnp.int32, hits.shape, axis) for axis in (0, 1))
    positions = [row * TPU_LANES + column] if len(tiling.view) == 1 else [row, column]
    for position, index, extent, step in zip(
        positions, block_index, tiling.view, tiling.block, strict=True
    ):
        if extent % step:
            hits &= position < extent - index * step
    return hits
