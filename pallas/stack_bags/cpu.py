"""One stack's bags on a CPU, in one pass on the calling thread. XLA takes several passes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, launch
from jax_ascend_ops.pallas.compat import pl

# `(indices, the table's first row, its number of rows) ->` rows of the stack, all int32.
Rebase: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_LANES = 16


def select_bags(
    rebase: Rebase,
    indices: jax.Array,
    bounds: jax.Array,
    features: jax.Array,
    *,
    samples: int,
    fill: int,
    with_positions: bool,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Moves the indices of the listed features to the front, in order.

    Args:
        indices: int32 [N].
        bounds: int32 [F · samples + 1], non-decreasing and within [0, N].
        features: int32 [K, 3]: each one's number, which ascend, and the last two arguments of
            `rebase`.
        fill: The index at the positions after the last bag.

    Returns:
        The new indices [N] and their bounds [K · samples + 1]. Then, if asked for, the position
        [N] that each index came from, which is 0 after the last bag.
    """
    size, count = len(indices), len(features)

    def body(
        block: jax.Array,
        indices_ref: jax.Ref,
        bounds_ref: jax.Ref,
        features_ref: jax.Ref,
        out_indices: jax.Ref,
        out_bounds: jax.Ref,
        out_positions: jax.Ref | None,
    ) -> None:
        def copy_feature(k: jax.Array, target: jax.Array) -> jax.Array:
            first_bag = features_ref[k, 0] * np.int32(samples)
            table = features_ref[k, 1], features_ref[k, 2]
            start, stop = bounds_ref[first_bag], bounds_ref[first_bag + samples]

            def copy_bounds(b: jax.Array, lanes: int) -> None:
                moved = bounds_ref[pl.ds(first_bag + b, lanes)] + (target - start)
                out_bounds[pl.ds(k * np.int32(samples) + b, lanes)] = moved

            def copy_indices(j: jax.Array, lanes: int) -> None:
                window = pl.ds(target + j, lanes)
                out_indices[window] = rebase(indices_ref[pl.ds(start + j, lanes)], *table)
                if out_positions is not None:
                    out_positions[window] = start + j + lax.iota(jnp.int32, lanes)

            _in_vectors(np.int32(samples), samples, copy_bounds)
            _in_vectors(stop - start, size, copy_indices)
            return target + (stop - start)

        def fill_rest(j: jax.Array, lanes: int) -> None:
            out_indices[pl.ds(end + j, lanes)] = jnp.full(lanes, fill, jnp.int32)
            if out_positions is not None:
                out_positions[pl.ds(end + j, lanes)] = jnp.zeros(lanes, jnp.int32)

        end = loops.fold(0, count, copy_feature, jnp.int32(0))
        out_bounds[count * samples] = end
        _in_vectors(size - end, size, fill_rest)

    per_position = jax.ShapeDtypeStruct((size,), jnp.int32)
    new_bounds = jax.ShapeDtypeStruct((count * samples + 1,), jnp.int32)
    indices, bounds, positions = launch(
        [Stage(body, range(1))],
        name="stack_bags",
        threads=1,
        inputs=[indices, bounds, features],
        outputs=[per_position, new_bounds, per_position if with_positions else None],
    )
    return indices, bounds, positions


def _in_vectors(count: Any, limit: int, visit: Callable[[jax.Array, int], None]) -> None:
    """Covers [0, count) with calls of `visit(first, lanes)`. `count` is at most `limit`."""
    vectors = lax.div(count, np.int32(_LANES))
    if limit >= _LANES:
        loops.each(0, vectors)(lambda number: visit(number * _LANES, _LANES))
    loops.each(vectors * _LANES, count)(lambda first: visit(first, 1))
