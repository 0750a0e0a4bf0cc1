"""`LatentCache`: a paged FP8 cache of the keys of multi-head latent attention (MLA).

Pickles name this module, the class and its fields, and Orbax checkpoints name its three arrays. So
none of them can be renamed.
"""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp

from jax_ascend_ops.attention import cache_bytes, cache_checks, cache_operator, cache_storage
from jax_ascend_ops.attention.cache_bytes import Layout
from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import archives, exports, inputs
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike
from jax_ascend_ops.indexer import checks


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_codes", "_scales", "_rope"],
    meta_fields=["block_size"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LatentCache:
    """A paged FP8 cache of MLA keys, which `sparse_attention` reads.

    A key has `latent_dim` latent elements, stored as E4M3 with a float32 scale for every 128, and
    then `rope_dim` rotated elements, stored as bfloat16.

    Make one with `empty`, `load` or `from_bytes`. It is a pytree, so it passes through `jit`,
    `scan`, donation, `jax.export`, pickle and Orbax.

    `vmap` and `scan` make a stack of caches, such as one for each layer. The attributes describe
    each cache of a stack, and `save`, `load` and the conversions keep its leading axes. To write,
    read or attend to a stack, map or scan over it.

    Attributes:
        block_size: The number of slots in each block. Slot n is row `n % block_size` of block
            `n // block_size`.
    """

    # `LatentKeys` describes these three.
    _codes: jax.Array
    _scales: jax.Array
    _rope: jax.Array
    block_size: int

    @property
    def num_blocks(self) -> int:
        """The number of blocks."""
        return self._rope.shape[-2] // self.block_size

    @property
    def latent_dim(self) -> int:
        """The number of quantised elements in each key."""
        return self._codes.shape[-2] // self._rope.shape[-2] * LATENT_GROUP

    @property
    def rope_dim(self) -> int:
        """The number of rotated elements, which follow the quantised ones in each key."""
        return self._rope.shape[-1]

    @property
    def _keys(self) -> LatentKeys[jax.Array]:
        return LatentKeys(self._codes, self._scales, self._rope)

    def __repr__(self) -> str:
        # JAX sometimes fills a pytree with placeholders.
        if not all(getattr(x, "ndim", 0) >= 2 for x in self._keys):
            return f"LatentCache(blocks of {self.block_size})"
        blocks = " x ".join(map(str, (*self._rope.shape[:-2], self.num_blocks)))
        width = f"({self.latent_dim} + {self.rope_dim})"
        return f"LatentCache({blocks} blocks of {self.block_size} x {width})"

    @classmethod
    def empty(
        cls, num_blocks: int, block_size: int, latent_dim: int = 512, rope_dim: int = 64
    ) -> "LatentCache":
        """Makes a cache in which every slot reads as zeros.

        Args:
            num_blocks: The number of blocks. The number of slots in all, times `latent_dim / 128`,
                must be below 2^31 - 1.
            block_size: The number of slots in each block.
            latent_dim: The number of quantised elements in each key: a multiple of 128, up to 8192.
            rope_dim: The number of rotated elements in each key, from 1 to 8192.

        Returns:
            The new cache.

        Raises:
            TypeError, ValueError: For a wrong argument.
        """
        num_blocks, block_size = checks.check_blocks(num_blocks, block_size)
        widths = cache_checks.check_widths(latent_dim, rope_dim)
        cache_checks.check_capacity(num_blocks, block_size, widths)
        slots = num_blocks * block_size
        codes = jnp.zeros((slots * widths.groups, LATENT_GROUP), jnp.uint8)
        scales = jnp.zeros((slots * widths.groups, 1), jnp.float32)
        return cls(codes, scales, jnp.zeros((slots, widths.rope_dim), jnp.uint16), block_size)

    def write(
        self,
        x: ArrayLike,
        slot_mapping: ArrayLike,
        donate: bool = False,
        *,
        implementation: ImplementationName | None = None,
    ) -> "LatentCache":
        """Quantises keys by FlashMLA's rule, and stores each in its slot.

        The scale of 128 latent elements is the smallest power of two that is at least both 1e-4
        and their largest finite magnitude divided by 448. An infinite or NaN latent element is
        stored as NaN, and does not affect the others.

        Args:
            x: The keys, `[..., latent_dim + rope_dim]` with two or more axes, in float16, bfloat16
                or float32.
            slot_mapping: Integers of shape `x.shape[:-1]`. A token with a negative slot is skipped.
            donate: Whether to update in place, after which this cache can no longer be used.
                Inside your own `jax.jit`, donate the cache to that function instead.
            implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

        Returns:
            The updated cache. It has no gradient.

        Raises:
            TypeError, ValueError: For a wrong argument, or a concrete slot that is past the end or
                given twice. Nothing has then been written or donated.
        """
        checks.check_not_stacked(self._codes)
        keys = checks.check_keys(x, width=self.latent_dim + self.rope_dim)
        slots = checks.check_slot_mapping(slot_mapping, keys, self._keys.slots)
        in_place, request = inputs.as_flag("donate", donate), Request.of(implementation)
        write = cache_operator.write_in_place if in_place else cache_operator.write_to_copy
        codes, scales, rope = write(self._keys, keys, slots, request=request)
        return LatentCache(codes, scales, rope, self.block_size)

    def read(
        self, slots: ArrayLike, *, implementation: ImplementationName | None = None
    ) -> jax.Array:
        """Dequantises the keys in the given slots.

        Args:
            slots: Integers of any shape. A slot may be repeated.
            implementation: None to choose automatically, or "reference" or "xla".

        Returns:
            float32 `[*slots.shape, latent_dim + rope_dim]`. A negative slot gives zeros, and so
            does a traced slot that is past the end.

        Raises:
            TypeError, ValueError: If the slots are not integers, or a concrete one is past the end.
        """
        checks.check_not_stacked(self._codes)
        slots = checks.check_slots("slots", slots, self._keys.slots, distinct=False)
        return cache_operator.read(self._keys, slots, request=Request.of(implementation))

    def to_bytes(self, layout: Layout = "flashmla") -> jax.Array:
        """Converts to the single array in which other software keeps such a cache.

        Args:
            layout: The order within a slot. "flashmla", which is also vLLM's `fp8_ds_mla`, has the
                codes, the scales and then the rotated elements. "cann" has the scales last.

        Returns:
            uint8 `[blocks, size, bytes]`, little-endian, with `latent_dim + latent_dim / 32 +
            2 * rope_dim` bytes in a slot: 656 by default. A stack's leading axes come first.

        Raises:
            ValueError: For another layout.
        """
        layout = cache_bytes.check_layout(layout)
        return cache_bytes.pack(self._keys, block_size=self.block_size, layout=layout)

    @classmethod
    def from_bytes(
        cls, data: ArrayLike, layout: Layout = "flashmla", latent_dim: int = 512, rope_dim: int = 64
    ) -> "LatentCache":
        """Converts from a layout that `to_bytes` describes.

        The bytes do not say which layout they have, and the wrong one gives wrong keys.

        Args:
            data: uint8 `[blocks, size, bytes]`, or `[blocks, size, 1, bytes]` with the axis of key
                heads that FlashMLA and CANN have. Leading axes make a stack, which must have the
                second form if `size` is 1. The scales may be any float32.
            layout: "flashmla" or "cann". The codes must be E4M3, and the rotated elements bfloat16.
            latent_dim: The number of quantised elements in each key.
            rope_dim: The number of rotated elements in each key.

        Returns:
            A cache with the same keys.

        Raises:
            TypeError, ValueError: For another layout, dtype or shape.
        """
        layout = cache_bytes.check_layout(layout)
        widths = cache_checks.check_widths(latent_dim, rope_dim)
        data = cache_checks.check_bytes(data, widths)
        codes, scales, rope = cache_bytes.unpack(data, widths=widths, layout=layout)
        return cls(codes, scales, rope, data.shape[-2])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the cache with its sizes in an .npz file, which `load` opens.

        Args:
            path: The file's exact name. One that exists is replaced only by a complete new one.

        Raises:
            TypeError: If the cache is traced, or other processes hold part of it.
            OSError: If the file cannot be written.
        """
        cache_storage.write_file(archives.as_path(path), self._keys, self.block_size)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LatentCache":
        """Opens a file that `save` wrote. It never unpickles anything.

        Args:
            path: The file.

        Returns:
            A cache with the same bytes, sizes and leading axes, on the default device.

        Raises:
            ValueError: If the file is missing, damaged, of another kind, or of a newer version.
        """
        keys, block_size = cache_storage.read_file(archives.as_path(path))
        return cls(*keys, block_size)


exports.register_pytree(
    LatentCache,
    version=1,
    to_fields=lambda static: {"block_size": static[0]},
    from_fields=lambda fields: (fields["block_size"],),
)
