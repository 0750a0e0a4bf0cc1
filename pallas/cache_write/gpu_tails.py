"""The part of the GPU's cache write that copies the tails of keys, which are not quantised."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.gpu.lanes import Groups, thread_numbers
from jax_ascend_ops.pallas.cache_write.tiling import GPU_LANE_ELEMENTS
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div


def copy_tails(
    threads: Groups,
    convert: Callable[[jax.Array], jax.Array],
    x_ref: jax.Ref,
    tails_ref: jax.Ref,
    tokens: Sequence[jax.Array],
    slots: Sequence[jax.Array],
    part: jax.Array,
    parts: int,
) -> None:
    """tails[slot] = convert(the last columns of x[token]), for each token and its slot.

    The blocks that share a key take turns with the strips of its tail. In the last turn, a lane
    that is past the end of the tail does not store.
    """
    width = tails_ref.shape[1]
    vector = math.gcd(width, GPU_LANE_ELEMENTS)
    strip, start = threads.lanes * vector, x_ref.shape[1] - width
    # So many consecutive lanes are all inside the tail, or all past it.
    together = Groups(math.gcd(width, strip) // vector, threads.interpret)

    def copy(turn: jax.Array | int) -> None:
        column = (turn * parts + part) * strip + (thread_numbers() & (threads.lanes - 1)) * vector
        # The loads are clamped and not skipped, since ptxas would branch around them and wait.
        loaded_column = start + jnp.minimum(column, width - vector)
        tails = [threads.load(x_ref, row, loaded_column, vector, may_skip=False) for row in tokens]
        for slot, tail in zip(slots, tails, strict=True):
            target = jnp.where(column < width, slot, -1) if width % (parts * strip) else slot
            together.store(tails_ref, target, column, convert(tail))

    # Most tails need one turn. It stays outside the loop, to be in flight with the rest of the key.
    copy(0)
    if (turns := ceil_div(width, parts * strip)) > 1:
        pl.loop(np.int32(1), np.int32(turns))(copy)
