"""The file of `LatentCache.save`. Its arrays are [..., blocks, size, width], and give every size.

The host reshapes them, because a device may have no room for a copy.
"""

import pathlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.attention import cache_checks
from jax_ascend_ops.attention.cache_checks import Widths
from jax_ascend_ops.attention.operands import LATENT_GROUP, LatentKeys
from jax_ascend_ops.core import archives
from jax_ascend_ops.core.files import UnreadableFile
from jax_ascend_ops.indexer.storage import on_host

_FILE = archives.Format("jax_ascend_ops.LatentCache", version=1, writer="LatentCache.save")


def _check_entries(entries: Mapping[str, np.ndarray]) -> Widths:
    """A file holds exactly the cache's own dtypes, in shapes that agree."""
    *stack, blocks, block_size, latent_dim = entries["codes"].shape
    widths = cache_checks.check_widths(latent_dim, entries["rope"].shape[-1])
    cache_checks.check_capacity(blocks, block_size, widths)
    if blocks * block_size == 0:
        raise ValueError(f"it must have at least one slot; got {blocks} blocks of {block_size}")
    for name, dtype, width in (
        ("codes", "uint8", widths.latent_dim),
        ("scales", "float32", widths.groups),
        ("rope", "uint16", widths.rope_dim),
    ):
        x, shape = entries[name], (*stack, blocks, block_size, width)
        if (x.dtype, x.shape) != (dtype, shape):
            raise ValueError(f"{name} must be {dtype} of shape {shape}; got {x.dtype} of {x.shape}")
    return widths


def write_file(path: pathlib.Path, keys: LatentKeys[jax.Array], block_size: int) -> None:
    """Stores arrays that may have the leading axes of a stack."""
    codes, scales, rope = map(on_host, keys)
    *stack, slots, rope_dim = rope.shape
    shape, groups = (*stack, slots // block_size, block_size), codes.shape[-2] // slots
    entries = {
        "codes": codes.reshape(*shape, groups * LATENT_GROUP),
        "scales": scales.reshape(*shape, groups),
        "rope": rope.reshape(*shape, rope_dim),
    }
    _check_entries(entries)
    archives.write(path, _FILE, archives.Contents({}, entries))


def read_file(path: pathlib.Path) -> tuple[LatentKeys[jax.Array], int]:
    """The arguments of `write_file`, checked. Raises `UnreadableFile` for any other file."""
    entries = archives.read(path, _FILE).arrays
    try:
        widths = _check_entries(entries)
    except (LookupError, ValueError) as error:
        raise UnreadableFile(f"{path} does not hold a valid LatentCache: {error!r}") from None
    *stack, blocks, block_size, _ = entries["codes"].shape
    slots = blocks * block_size
    keys = LatentKeys(
        codes=jnp.asarray(entries["codes"].reshape(*stack, slots * widths.groups, LATENT_GROUP)),
        scales=jnp.asarray(entries["scales"].reshape(*stack, slots * widths.groups, 1)),
        rope=jnp.asarray(entries["rope"].reshape(*stack, slots, widths.rope_dim)),
    )
    return keys, block_size
