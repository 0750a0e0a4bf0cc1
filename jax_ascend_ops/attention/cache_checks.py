"""Checks of a `LatentCache`'s sizes. Its keys and slots have the indexer's checks."""

from typing import NamedTuple

import numpy as np

from jax_ascend_ops.attention.operands import LATENT_GROUP
from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.types import Array, Extent
from jax_ascend_ops.indexer import checks

_MAX_WIDTH = 8192


class Widths(NamedTuple):
    """The checked numbers of elements in the two parts of a key."""

    latent_dim: int
    rope_dim: int

    @property
    def groups(self) -> int:
        return self.latent_dim // LATENT_GROUP

    @property
    def bytes_by_part(self) -> dict[str, int]:
        """How many bytes a slot has of each array of `LatentKeys`."""
        return {"codes": self.latent_dim, "scales": 4 * self.groups, "rope": 2 * self.rope_dim}


def check_widths(latent_dim: object, rope_dim: object) -> Widths:
    latent = inputs.as_integer("latent_dim", latent_dim)
    if latent % LATENT_GROUP or not 0 < latent <= _MAX_WIDTH:
        raise ValueError(f"latent_dim must be a multiple of 128, from 128 to 8192; got {latent}")
    return Widths(latent, checks.check_positive("rope_dim", rope_dim, _MAX_WIDTH))


def check_capacity(num_blocks: Extent, block_size: Extent, widths: Widths) -> None:
    """Each group of 128 codes is a row with an int32 number, as a slot of the indexer's is."""
    most = checks.MAX_SLOTS // widths.groups
    if inputs.is_static(num_blocks, block_size) and num_blocks * block_size > most:
        raise ValueError(
            f"a cache with a latent_dim of {widths.latent_dim} must have at most {most} slots; "
            f"got num_blocks {num_blocks} and block_size {block_size}"
        )


def check_bytes(data: object, widths: Widths) -> Array:
    """Returns uint8 [..., blocks, size, bytes], without any axis of key heads."""
    array, slot_bytes = inputs.as_array("data", data), sum(widths.bytes_by_part.values())
    if array.dtype != np.uint8:
        raise TypeError(f"data must be uint8; got {array.dtype}")
    slots_shape = checks.slots_shape_of_packed(array.shape)
    if array.ndim < 3 or array.shape[-1] != slot_bytes or inputs.is_empty(*slots_shape[-2:]):
        raise ValueError(
            f"data must have shape [..., blocks, size, {slot_bytes}] with at least one slot, for "
            f"latent_dim {widths.latent_dim} and rope_dim {widths.rope_dim}; got {array.shape}"
        )
    check_capacity(slots_shape[-2], slots_shape[-1], widths)
    return array.reshape(*slots_shape, slot_bytes)
