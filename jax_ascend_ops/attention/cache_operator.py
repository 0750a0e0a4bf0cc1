"""Writes and reads a `LatentCache`.

Each group of 128 latent elements is a key of the indexer's cache, with a row and a scale of its
own, so the indexer's operators and kernels handle those. Only the rotated part is handled here.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import floats, inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32, take
from jax_ascend_ops.core.operator import Backend, Operator, Request
from jax_ascend_ops.indexer import operator as indexer
from jax_ascend_ops.indexer import reference, xla
from jax_ascend_ops.indexer.operands import WriteInputs
from jax_ascend_ops.indexer.quantiser import ROW_SCALED, Quantiser

QUANTISER = Quantiser(ROW_SCALED, "e4m3", round_scale=True, x_scale=1.0, flashmla_scale=True)

# As an operator, the scatter hides the skipped tokens from `checkify`, which would report them.
_STORE_ROPE = Operator(
    name="latent_cache_rope",
    result_types=lambda rope, slots, rows: rope,
    reference=reference.store_rows,
    xla=Backend.untiled(xla.store_rows),
    is_internal=True,
)


def _inside(keys: LatentKeys[jax.Array], slots: jax.Array) -> jax.Array:
    """int32 slots, with -1 for any outside the cache, whose row numbers could wrap around."""
    slots = saturate_to_int32(slots)
    return jnp.where((slots >= 0) & (slots < int32(keys.slots)), slots, -1)


def _rows_of(slots: jax.Array, groups: int) -> jax.Array:
    """int32 [..., groups]: the rows of each slot's codes. Those of the slot -1 are negative."""
    return slots[..., None] * groups + lax.broadcast(iota(groups), slots.shape)


def _round_to_bfloat16(bits: jax.Array, dtype: jnp.dtype) -> jax.Array:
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


def _write(
    keys: LatentKeys[jax.Array], x: jax.Array, slots: jax.Array, *, request: Request
) -> LatentKeys[jax.Array]:
    def run(keys: LatentKeys[jax.Array], x: jax.Array, slots: jax.Array) -> LatentKeys[jax.Array]:
        if inputs.is_empty(*slots.shape):
            return keys
        slots, latent_dim = _inside(keys, slots).ravel(), keys.groups * LATENT_GROUP
        # The keys are cut as integers, because a CPU may pass bfloat16 through float32 to move it.
        bits = floats.to_bits(indexer.forbid_gradient(x)).reshape(slots.size, x.shape[-1])
        groups = bits[:, :latent_dim].reshape(slots.size * keys.groups, LATENT_GROUP)
        operands = WriteInputs(
            cache=keys.codes,
            scales=indexer.forbid_gradient(keys.scales),
            x=floats.from_bits(groups, x.dtype),
            slots=_rows_of(slots, keys.groups).ravel(),
        )
        codes, scales = compute(indexer.WRITE, request, operands, quantiser=QUANTISER)
        rotated = _round_to_bfloat16(bits[:, latent_dim:], x.dtype)
        rope = compute(_STORE_ROPE, request.for_step(_STORE_ROPE), keys.rope, slots, rotated)
        return LatentKeys(codes, scales, rope)

    specs = jax.tree.map(lambda stored: PartitionSpec(*meshes.spec_of(stored)), keys)
    return meshes.with_auto_axes(run, specs, keys, x, slots)


write_to_copy = jax.jit(_write, static_argnames="request")
write_in_place = jax.jit(_write, static_argnames="request", donate_argnums=0)


@functools.partial(jax.jit, static_argnames="request")
def read(keys: LatentKeys[jax.Array], slots: jax.Array, *, request: Request) -> jax.Array:
    """The float32 keys [..., width] in `slots`, and zeros for a slot outside the cache."""

    def run(keys: LatentKeys[jax.Array], slots: jax.Array) -> jax.Array:
        slots = _inside(keys, slots)
        rows = _rows_of(slots, keys.groups)
        groups = compute(indexer.READ, request, keys.codes, keys.scales, rows, quantiser=QUANTISER)
        latent = groups.reshape(*slots.shape, keys.groups * LATENT_GROUP)
        rope = jnp.where((slots >= 0)[..., None], take(keys.rope, jnp.maximum(slots, 0)), 0)
        rotated = floats.from_bits(rope.astype(jnp.uint32) << 16, jnp.float32)
        return jnp.concatenate([latent, rotated], axis=-1)

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(slots)), keys, slots)
