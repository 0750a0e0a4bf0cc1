"""A `LatentCache` as rows of the indexer's cache, and the write that follows from that.

Each group of 128 latent elements is a key of the indexer's cache, with a row and a scale of its
own. So any implementation of the indexer's write can store those, and a scatter stores the rest.

Keys arrive as the `bits` of their `dtype`, because a CPU may pass bfloat16 through float32 to move
it, which would change a rotated element that is subnormal or NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, iota
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.indexer import xla
from jax_ascend_ops.indexer.operands import WriteInputs
from jax_ascend_ops.indexer.quantiser import ROW_SCALED, Quantiser

QUANTISER = Quantiser(ROW_SCALED, "e4m3", round_scale=True, x_scale=1.0, flashmla_scale=True)


def inside(keys: LatentKeys[jax.Array], slots: jax.Array) -> jax.Array:
    """The int32 slots, with -1 for any outside the cache, whose row numbers could wrap around."""
    return jnp.where((slots >= 0) & (slots < int32(keys.slots)), slots, -1)


def rows_of(slots: jax.Array, groups: int) -> jax.Array:
    """int32 [..., groups]: the rows of each slot's codes. Those of the slot -1 are negative."""
    return slots[..., None] * groups + lax.broadcast(iota(groups), slots.shape)


def round_to_bfloat16(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """From the bits of a `dtype` to the uint16 bits of the nearest bfloat16, with ties to even.

    It uses integers, because devices differ in how they convert subnormals and NaN.
    """
    if dtype == jnp.bfloat16:
        return bits.astype(jnp.uint16)
    wide = floats.to_bits(floats.from_bits(bits, dtype).astype(jnp.float32))
    size = floats.magnitude(wide, jnp.float32)
    rounded = (size + 0x7FFF + ((size >> 16) & 1)) >> 16
    rounded = jnp.where(floats.is_nan(bits, dtype), 0x7FC0, rounded)
    return jnp.where(bits < 0, rounded | 0x8000, rounded).astype(jnp.uint16)


def write(
    write_groups: Callable[..., tuple[jax.Array, jax.Array]],
    store_rope: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    keys: LatentKeys[jax.Array],
    bits: jax.Array,
    slots: jax.Array,
    *,
    dtype: np.dtype,
) -> LatentKeys[jax.Array]:
    """Writes in two steps, which are one of the indexer's writes and one of its `store_rows`."""
    slots, latent_dim = inside(keys, slots), keys.groups * LATENT_GROUP
    groups = bits[:, :latent_dim].reshape(slots.size * keys.groups, LATENT_GROUP)
    rows = rows_of(slots, keys.groups).ravel()
    operands = WriteInputs(keys.codes, keys.scales, floats.from_bits(groups, dtype), rows)
    codes, scales = write_groups(operands, quantiser=QUANTISER)
    rope = store_rope(keys.rope, slots, round_to_bfloat16(bits[:, latent_dim:], dtype))
    return LatentKeys(codes, scales, rope)


def in_two_steps(backend: Backend) -> Backend:
    """The backend that runs `write` with one of the indexer's, and with XLA's scatter."""

    def make_tiling(
        device: Device,
        keys: LatentKeys[ArrayType],
        bits: ArrayType,
        slots: ArrayType,
        *,
        dtype: np.dtype,
        **knobs: Any,
    ) -> object:
        count = slots.shape[0] * keys.groups
        groups = jax.ShapeDtypeStruct((count, LATENT_GROUP), dtype)
        rows = jax.ShapeDtypeStruct((count,), jnp.int32)
        operands = WriteInputs(keys.codes, keys.scales, groups, rows)
        return backend.make_tiling(device, operands, quantiser=QUANTISER, **knobs)

    def run(tiling: object, *operands: Any, dtype: np.dtype, **how: bool) -> LatentKeys[jax.Array]:
        write_groups = functools.partial(backend.run, tiling, **how)
        return write(write_groups, xla.store_rows, *operands, dtype=dtype)

    return Backend(make_tiling, run, backend.sweep, backend.reason_to_avoid)
