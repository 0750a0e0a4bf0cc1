"""The tiling of sparse attention's forward pass on a Hopper GPU."""

import dataclasses
from typing import Literal

from jax_ascend_ops.pallas.attention.tiling import AttentionExtents
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements, round_up

GPU_SWEEP = ({"heads": 16}, {"heads": 32}, {"splits": 1}, {"splits": 4}, {"splits": 16})

GPU_CHUNK = 64  # The rows of a wgmma, the keys of a stage, and the elements of a swizzled line.
GPU_STAGES = 2  # No more fit in shared memory at DeepSeek's width.

_SHARED_BYTES = 227 * 1024
_OTHER_SHARED_BYTES = 3 * 1024  # Barriers, and the follower's factors or Mosaic's reductions.
_WGMMA_COLUMNS = 256
_MOST_SUMS = 144 * 128  # The float32 sums that fit in a warpgroup's registers beside the scores.
_LEAST_SPLIT_CHUNKS = 4  # With fewer, a block would write about as many bytes as it gathers.
_MOST_SPLIT_WAVES = 4  # This bounds the memory of the parts' results, whatever the knobs.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuAttentionTiling(Tiling):
    """A block takes some `heads` of one query through a part of its list, 64 keys at a time.

    Attributes:
        strategy: What the 64 rows of each wgmma are. With "keys_as_rows" the products are
            transposed, so that as few as 8 heads need no padding.
        heads: 64, or a multiple of 8 up to 32. Heads of zeros fill up the last block.
        columns: How many elements of a value each warpgroup sums. Each is a multiple of 64.
        splits: The parts of a list. With several, their results are merged after the kernel.
        chunks: The chunks of 64 entries in each part.
    """

    strategy: Literal["heads_as_rows", "keys_as_rows"]
    heads: int
    columns: tuple[int, ...]
    splits: int
    chunks: int


def gpu_tiling(
    extents: AttentionExtents,
    multiprocessors: int,
    *,
    heads: int = GPU_CHUNK,
    splits: int | None = None,
) -> GpuAttentionTiling:
    """The knobs are upper bounds. By default lists are split until the blocks fill the GPU."""
    width, value_width = extents.key_width, round_up(extents.value_width, GPU_CHUNK)
    if width % GPU_CHUNK:
        raise Declined(f"a key's width must be a multiple of {GPU_CHUNK}; got {width}")
    fitting = [tile for tile in (8, 16, 24, 32, GPU_CHUNK) if _fits(tile, width, value_width)]
    if not fitting:
        raise Declined(
            f"two stages of {GPU_CHUNK} keys of width {width} do not fit in shared memory"
        )
    allowed = [tile for tile in fitting if tile <= max(heads, 8)]
    # Each tile of heads gathers the keys again, so take the fewest tiles, and then the smallest.
    heads = min(allowed, key=lambda tile: ceil_div(extents.heads, tile))
    blocks = extents.queries * ceil_div(extents.heads, heads)

    all_chunks = ceil_div(extents.entries, GPU_CHUNK)
    if splits is None:
        splits = min(multiprocessors // blocks, all_chunks // _LEAST_SPLIT_CHUNKS)
    splits = max(1, min(splits, _MOST_SPLIT_WAVES * multiprocessors // blocks))
    chunks = ceil_div(all_chunks, splits)
    splits = ceil_div(all_chunks, chunks)
    require_elements(blocks * splits * heads, "heads")
    require_elements(splits * chunks * GPU_CHUNK, "entries of a list")

    columns: tuple[int, ...] = (value_width,)
    if heads == GPU_CHUNK and value_width > _WGMMA_COLUMNS:
        # The first warpgroup computes the scores too, so it takes the smaller share.
        columns = value_width - _WGMMA_COLUMNS, _WGMMA_COLUMNS
    return GpuAttentionTiling(
        strategy="heads_as_rows" if heads == GPU_CHUNK else "keys_as_rows",
        heads=heads,
        columns=columns,
        splits=splits,
        chunks=chunks,
    )


def _fits(heads: int, width: int, value_width: int) -> bool:
    """Whether a block of so many heads has enough shared memory and registers."""
    elements = (heads + GPU_STAGES * GPU_CHUNK) * width + heads * GPU_CHUNK
    if 2 * elements + _OTHER_SHARED_BYTES > _SHARED_BYTES:
        return False
    if heads == GPU_CHUNK:
        return value_width <= 2 * _WGMMA_COLUMNS
    return heads * value_width <= _MOST_SUMS
