"""The byte layouts in which FlashMLA and CANN keep the keys of a `LatentCache`."""

import functools
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ascend_ops.attention.cache_checks import Widths
from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import floats, meshes

Layout = Literal["flashmla", "cann"]

# The order of the arrays of `LatentKeys` within a slot.
_PARTS = {"flashmla": ("codes", "scales", "rope"), "cann": ("codes", "rope", "scales")}


def check_layout(layout: object) -> Layout:
    if not isinstance(layout, str) or layout not in _PARTS:
        raise ValueError(f"layout must be 'flashmla' or 'cann'; got {layout!r}")
    return cast(Layout, layout)


@functools.partial(jax.jit, static_argnames=("block_size", "layout"))
def pack(keys: LatentKeys[jax.Array], *, block_size: int, layout: Layout) -> jax.Array:
    """uint8 [..., blocks, size, bytes], from arrays that may have the leading axes of a stack."""
    *stack, slots, rope_dim = keys.rope.shape
    sizes = Widths(keys.codes.shape[-2] // slots * LATENT_GROUP, rope_dim).bytes_by_part

    def run(keys: LatentKeys[jax.Array]) -> jax.Array:
        shape = *stack, slots // block_size, block_size
        parts = [
            floats.bitcast(getattr(keys, name), jnp.uint8).reshape(*shape, sizes[name])
            for name in _PARTS[layout]
        ]
        return jnp.concatenate(parts, axis=-1)

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(keys.rope)[:-1]), keys)


@functools.partial(jax.jit, static_argnames=("widths", "layout"))
def unpack(data: jax.Array, *, widths: Widths, layout: Layout) -> LatentKeys[jax.Array]:
    """Undoes `pack`."""
    *stack, blocks, block_size, _ = data.shape
    slots = blocks * block_size
    rows = slots * widths.groups

    def run(data: jax.Array) -> LatentKeys[jax.Array]:
        parts, start = {}, 0
        for name in _PARTS[layout]:
            end = start + widths.bytes_by_part[name]
            parts[name], start = data[..., start:end], end
        rope = parts["rope"].reshape(*stack, slots, widths.rope_dim, 2)
        return LatentKeys(
            codes=parts["codes"].reshape(*stack, rows, LATENT_GROUP),
            scales=floats.bitcast(parts["scales"].reshape(*stack, rows, 1, 4), jnp.float32),
            rope=floats.bitcast(rope, jnp.uint16),
        )

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(data)[:-2]), data)
