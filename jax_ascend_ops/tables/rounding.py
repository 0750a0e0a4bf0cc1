"""Rounds updated weights to the table's dtype: to nearest, or stochastically."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.tables.rules import Scalars

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # 2^32 divided by it
_FLOAT16_TINY, _FLOAT16_STEPS_IN_ONE = 2.0**-14, 2.0**24


def random_bits(row: jax.Array, columns: jax.Array, scalars: Scalars) -> jax.Array:
    """A uint32 for each element. It is a hash of the element's place, so no tiling changes it."""
    assert scalars.seeds is not None
    row_seed, column_seed = scalars.seeds
    by_row = _mix((scalars.first_row + row).astype(jnp.uint32) ^ row_seed)
    return _mix(by_row ^ (columns.astype(jnp.uint32) * _GOLDEN_RATIO + column_seed))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, a permutation in which every bit affects all the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def to_table_dtype(
    dtype: np.dtype, weights: jax.Array, row: jax.Array, columns: jax.Array, scalars: Scalars
) -> jax.Array:
    """With seeds, a value goes to each of its two neighbours in proportion to how near it is."""
    if scalars.seeds is None:
        return weights.astype(dtype)
    noise, dropped_bits = random_bits(row, columns, scalars), 23 - jnp.finfo(dtype).nmant
    # Noise in the bits that are dropped carries into the others with just that probability.
    bits = lax.bitcast_convert_type(weights, jnp.uint32) + (noise >> (32 - dropped_bits))
    rounded = lax.bitcast_convert_type(bits >> dropped_bits << dropped_bits, jnp.float32)
    size = jnp.abs(weights)
    if dtype == np.float16:  # Its subnormals are evenly spaced, and float32's bits there are not.
        steps = size * _FLOAT16_STEPS_IN_ONE
        uniform = (noise >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
        whole = jnp.floor(steps)
        small = jnp.where(steps - whole >= 1 - uniform, whole + 1, whole) / _FLOAT16_STEPS_IN_ONE
        rounded = jnp.where(size < _FLOAT16_TINY, jnp.where(weights < 0, -small, small), rounded)
    return jnp.where(size < np.inf, rounded, weights).astype(dtype)
