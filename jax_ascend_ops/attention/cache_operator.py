"""The operator that writes a `LatentCache`, and the jitted functions that write and read one."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ascend_ops.attention import cache_rows
from jax_ascend_ops.attention.cache_rows import QUANTISER
from jax_ascend_ops.attention.kernels import cache_write as write_kernels
from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import floats, inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.indexing import saturate_to_int32, take
from jax_ascend_ops.core.operator import Operator, Request
from jax_ascend_ops.indexer import operator as indexer
from jax_ascend_ops.indexer import reference

# It has the name of the indexer's write, because it runs the same kernels.
WRITE = Operator(
    name=indexer.WRITE.name,
    result_types=lambda keys, bits, slots, *, dtype: keys,
    reference=functools.partial(cache_rows.write, reference.write, reference.store_rows),
    xla=cache_rows.in_two_steps(indexer.WRITE.xla),
    kernels=write_kernels.WRITE,
)


def _write(
    keys: LatentKeys[jax.Array], x: jax.Array, slots: jax.Array, *, request: Request
) -> LatentKeys[jax.Array]:
    def run(keys: LatentKeys[jax.Array], x: jax.Array, slots: jax.Array) -> LatentKeys[jax.Array]:
        if inputs.is_empty(*slots.shape):
            return keys
        keys = keys._replace(scales=indexer.forbid_gradient(keys.scales))
        bits = floats.to_bits(indexer.forbid_gradient(x)).reshape(slots.size, x.shape[-1])
        return compute(WRITE, request, keys, bits, saturate_to_int32(slots).ravel(), dtype=x.dtype)

    specs = jax.tree.map(lambda stored: PartitionSpec(*meshes.spec_of(stored)), keys)
    return meshes.with_auto_axes(run, specs, keys, x, slots)


write_to_copy = jax.jit(_write, static_argnames="request")
write_in_place = jax.jit(_write, static_argnames="request", donate_argnums=0)


@functools.partial(jax.jit, static_argnames="request")
def read(keys: LatentKeys[jax.Array], slots: jax.Array, *, request: Request) -> jax.Array:
    """The float32 keys [..., width] in `slots`, and zeros for a slot outside the cache."""

    def run(keys: LatentKeys[jax.Array], slots: jax.Array) -> jax.Array:
        slots = cache_rows.inside(keys, saturate_to_int32(slots))
        rows = cache_rows.rows_of(slots, keys.groups)
        groups = compute(indexer.READ, request, keys.codes, keys.scales, rows, quantiser=QUANTISER)
        latent = groups.reshape(*slots.shape, keys.groups * LATENT_GROUP)
        rope = jnp.where((slots >= 0)[..., None], take(keys.rope, jnp.maximum(slots, 0)), 0)
        rotated = floats.from_bits(rope.astype(jnp.uint32) << 16, jnp.float32)
        return jnp.concatenate([latent, rotated], axis=-1)

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(slots)), keys, slots)
