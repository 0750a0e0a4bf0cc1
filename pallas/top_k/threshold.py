"""The search for the k-th best key, which the CPU's and the GPU's kernels share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LOWEST = -(2**31)


def find_least_key(
    count_from: Callable[[jax.Array], jax.Array], total: jax.Array, chosen: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Raises an int32 threshold bit by bit, while more than `chosen` of `total` keys reach it.

    Args:
        count_from: How many keys are at least its argument.

    Returns:
        The threshold, and how many keys reach it. If that is more than `chosen`, then the third
        result counts those that are above it.
    """

    def try_bit(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        bit, least, reaching, above = state
        # Adding the top bit to the lowest int32 wraps around to 0, as it should.
        count = count_from(least + bit)
        return (
            lax.shift_right_logical(bit, np.int32(1)),
            lax.select(count >= chosen, least + bit, least),
            lax.select(count >= chosen, count, reaching),
            lax.select(count >= chosen, above, count),
        )

    start: tuple[jax.Array, ...] = jnp.int32(_LOWEST), jnp.int32(_LOWEST), total, jnp.int32(0)
    _, least, reaching, above = lax.while_loop(
        lambda state: (state[0] != 0) & (state[2] > chosen), try_bit, start
    )
    return least, reaching, above
