"""Tilings of the cache write's kernels."""

import dataclasses
import math
from typing import NamedTuple

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, threads_for
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_WARP
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import (
    Declined,
    Tiling,
    ceil_div,
    power_of_two_within,
    require_elements,
)

CPU_SWEEP = ({"batch": 4}, {"batch": 16}, {"tokens_per_block": 1024})
GPU_SWEEP = ({"rows_in_flight": 2}, {"rows_in_flight": 4}, {"rows_in_flight": 16})
TPU_SWEEP = ({"tokens_per_block": 32}, {"tokens_per_block": 128})

# Encoding an element takes about thirty operations, or as long as streaming this many bytes.
_CPU_BYTES_PER_ELEMENT = 8
_CPU_BLOCK_ELEMENTS = 2**15
GPU_LANE_ELEMENTS = 8  # 16 bytes of a 16-bit key, and 4 bytes of 4-bit codes.
_GPU_MIN_STRIP = 32  # Four lanes still fill a 32-byte sector with each store of 8-bit codes.
_GPU_WARP_ELEMENTS = 2048  # The most that a warp holds in its registers.
_GPU_PART_ELEMENTS = 512  # Four keys of this width fill them.


class WriteExtents(NamedTuple):
    """The sizes of one call.

    Attributes:
        cache_shape: [slots, bytes], or CANN's [blocks, size, 1, bytes].
        width: The number of elements in each key.
        codes_per_byte: 1 for 8-bit codes, and 2 for 4-bit ones.
        group: How many elements share a scale, or None if the whole key does.
    """

    cache_shape: tuple[int, ...]
    tokens: int
    width: int
    codes_per_byte: int
    group: int | None

    @property
    def slots(self) -> int:
        return math.prod(self.cache_shape[:-1])


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuWriteTiling(CpuTiling):
    """Threads take blocks of consecutive tokens, and work through each block in batches.

    Attributes:
        batch: How many tokens have their scales computed together, in vectors. Their slots are
            prefetched while their amax is found.
    """

    tokens_per_block: int
    batch: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class WriteTiling(Tiling):
    """Blocks of consecutive tokens. Each is quantised on chip, and then copied to its slots."""

    tokens_per_block: int
    blocks: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuWriteTiling(WriteTiling):
    """The GPU's `WriteTiling`.

    Attributes:
        rows_in_flight: How many keys a warp loads before it stores the first.
        lanes: How many threads share a key.
        group: How many elements share a scale.
        converts_fp8: Whether the codes are FP8, and come from the GPU's own conversion.
        parts: For keys with tails, how many blocks share each of them. Otherwise None.
    """

    rows_in_flight: int
    lanes: int
    group: int
    converts_fp8: bool
    parts: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class UncompiledWriteTiling(WriteTiling):
    """The TPU's `WriteTiling`, for arithmetic that its compiler has never built."""

    @property
    def reason_to_avoid(self) -> str:
        return "with this arithmetic it has only been interpreted, and never compiled for a TPU"


def cpu_tiling(
    extents: WriteExtents,
    *,
    tokens_per_block: int | None = None,
    batch: int = 8,
    threads: int | None = None,
) -> CpuWriteTiling:
    require_elements(extents.slots, "slots")
    require_elements(extents.tokens, "tokens")
    return CpuWriteTiling(
        threads=threads or threads_for(extents.tokens * extents.width * _CPU_BYTES_PER_ELEMENT),
        tokens_per_block=tokens_per_block or max(_CPU_BLOCK_ELEMENTS // extents.width, batch),
        batch=batch,
    )


def _require_supported(extents: WriteExtents, max_width: int) -> None:
    require_elements(extents.slots, "slots")
    require_elements(extents.tokens * extents.width, "key elements")
    if extents.width > max_width:
        raise Declined(
            f"a key must have at most {max_width} elements, to fit on chip; got {extents.width}"
        )


def gpu_tiling(
    extents: WriteExtents, *, converts_fp8: bool, rows_in_flight: int | None = None
) -> GpuWriteTiling:
    _require_supported(extents, max_width=256)
    if (key_bytes := extents.width // extents.codes_per_byte) % 32:  # Whole sectors of memory.
        raise Declined(f"the packed key must be a multiple of 32 bytes; got {key_bytes}")
    return _share_keys(extents, converts_fp8, rows_in_flight)


def gpu_tiling_with_tails(
    extents: WriteExtents, *, converts_fp8: bool, rows_in_flight: int | None = None
) -> GpuWriteTiling:
    """For keys that end in a tail, which is not quantised and which `extents` leaves out.

    They may have any number of groups of 128, because a wide key is cut into equal parts.
    """
    require_elements(extents.slots, "slots")
    require_elements(extents.tokens * extents.width, "key elements")
    part = math.gcd(extents.width, _GPU_PART_ELEMENTS)
    tiling = _share_keys(extents._replace(width=part), converts_fp8, rows_in_flight)
    parts = extents.width // part
    return dataclasses.replace(tiling, blocks=tiling.blocks * parts, parts=parts)


def _share_keys(
    extents: WriteExtents, converts_fp8: bool, rows_in_flight: int | None
) -> GpuWriteTiling:
    """`rows_in_flight` is rounded to what the width, the groups and the registers allow."""
    group = extents.group or extents.width
    most = power_of_two_within(_GPU_WARP_ELEMENTS // extents.width)
    rows = power_of_two_within(min(rows_in_flight or max(most // 2, 8), most))
    widest_strip = max(GPU_WARP // rows * GPU_LANE_ELEMENTS, _GPU_MIN_STRIP)
    lanes = math.gcd(widest_strip, group) // GPU_LANE_ELEMENTS
    rows = max(rows, GPU_WARP // lanes)
    per_block = rows * GPU_THREADS // GPU_WARP
    return GpuWriteTiling(
        tokens_per_block=per_block,
        blocks=ceil_div(extents.tokens, per_block),
        rows_in_flight=rows,
        lanes=lanes,
        group=group,
        converts_fp8=converts_fp8,
    )


def tpu_tiling(extents: WriteExtents, *, tokens_per_block: int = 64) -> WriteTiling:
    _require_supported(extents, max_width=512)
    copies = None
    if len(extents.cache_shape) != 2:
        copies = "XLA would copy a 4-D cache into the kernel's layout and back; use an IndexerCache"
    elif extents.slots % TPU_LANES:
        copies = f"XLA would copy the cache to pad its {extents.slots} slots to a multiple of 128"
    per_block = min(tokens_per_block, 16 * ceil_div(extents.tokens, 16))
    blocks = ceil_div(extents.tokens, per_block)
    return WriteTiling(tokens_per_block=per_block, blocks=blocks, copies=copies)
