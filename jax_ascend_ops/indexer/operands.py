"""The operands that every implementation receives, and byte views of a cache's arrays."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.types import ArrayType

# Implementations get arrays; tilings and result types get only shapes and dtypes.
_Leaf = TypeVar("_Leaf", jax.Array, ArrayType)


class WriteInputs(NamedTuple, Generic[_Leaf]):
    """The operands of the cache write.

    Attributes:
        cache: uint8 or an FP8 dtype; [slots, columns], or CANN's [blocks, size, 1, columns].
        scales: float32, or E8M0 as uint8 or float8_e8m0fnu, with the leading axes of `cache`.
        x: The keys [T, d], with T at least 1.
        slots: int32 [T]. A token whose slot is outside the cache is skipped.
    """

    cache: _Leaf
    scales: _Leaf
    x: _Leaf
    slots: _Leaf


class ScoreInputs(NamedTuple, Generic[_Leaf]):
    """The operands of the lightning indexer's scores.

    Attributes:
        q: Floats of up to 32 bits, [B, Sq, H, d].
        weights: float32 [B, Sq, H].
        codes: uint8 [slots, bytes].
        scales: float32 or uint8 [slots, columns].
        block_table: int32 [B, blocks]. An entry may be outside the cache.
        limits: int32 [B, Sq]. Query i of sequence b sees the first `limits[b, i]` keys.
    """

    q: _Leaf
    weights: _Leaf
    codes: _Leaf
    scales: _Leaf
    block_table: _Leaf
    limits: _Leaf


def as_bytes(stored: jax.Array) -> jax.Array:
    """Views an FP8, FP4 or E8M0 array as uint8, two FP4 to a byte. float32 is returned as it is."""
    if stored.dtype == jnp.float4_e2m1fn:
        stored = stored.reshape(*stored.shape[:-1], stored.shape[-1] // 2, 2)
    return stored if stored.dtype == jnp.float32 else floats.bitcast(stored, jnp.uint8)


def from_bytes(stored: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `as_bytes(like)`."""
    return floats.bitcast(stored, like.dtype).reshape(like.shape)


def write_as_bytes(
    write: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]],
    operands: WriteInputs[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """Calls `write(cache, scales)` on byte views, and gives its results the original dtypes.

    On a CPU, XLA copies an FP8 or E8M0 array to view it so.
    """
    cache, scales = write(as_bytes(operands.cache), as_bytes(operands.scales))
    return from_bytes(cache, operands.cache), from_bytes(scales, operands.scales)
