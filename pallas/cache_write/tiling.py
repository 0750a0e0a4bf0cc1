"""The tiling of the cache write's CPU kernel."""

import dataclasses
import math

import numpy as np

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, threads_for
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements

GPU_TOKENS = 32  # eight for each warp, with four threads across each row
GPU_SWEEP = ({"rows_in_flight": 2}, {"rows_in_flight": 4}, {"rows_in_flight": 16})
TPU_SWEEP = ({"tokens_per_block": 32}, {"tokens_per_block": 128})

CPU_SWEEP = ({"batch": 4}, {"batch": 16}, {"tokens_per_block": 1024})

_ELEMENT_COST = 8  # in bytes streamed: the encoders do some thirty operations for each element
_BLOCK_ELEMENTS = 2**15


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuWriteTiling(CpuTiling):
    """Blocks of consecutive tokens.

    Attributes:
        batch: Tokens whose scales are worked out together, in vectors. Their slots are prefetched
            while their peaks are found.
    """

    tokens_per_block: int
    batch: int


def cpu_write(
    slots: int,
    x_shape: tuple[int, ...],
    *,
    tokens_per_block: int | None = None,
    batch: int = 8,
    threads: int | None = None,
) -> CpuWriteTiling:
    tokens, width = x_shape
    require_elements(slots, "slots")
    require_elements(tokens, "tokens")
    return CpuWriteTiling(
        threads=threads or threads_for(tokens * width * _ELEMENT_COST),
        tokens_per_block=tokens_per_block or max(_BLOCK_ELEMENTS // width, batch),
        batch=batch,
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CacheTiling(Tiling):
    """Blocks of consecutive tokens, each quantised together and then copied out to their slots."""

    tokens_per_block: int
    blocks: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuCacheTiling(CacheTiling):
    """`rows_in_flight` rows and their slots are read back before the first of them is stored."""

    rows_in_flight: int


def _check(cache_shape: tuple[int, ...], x_shape: tuple[int, ...], widest: int) -> None:
    require_elements(math.prod(cache_shape[:-1]), "slots")
    require_elements(math.prod(x_shape), "key elements")
    if x_shape[1] > widest:
        raise Declined(f"it holds keys of up to {widest} elements on chip; these have {x_shape[1]}")


def gpu_cache(
    cache_shape: tuple[int, ...],
    x_shape: tuple[int, ...],
    dtype: np.dtype,
    per_byte: int,
    *,
    rows_in_flight: int | None = None,
) -> GpuCacheTiling:
    _check(cache_shape, x_shape, widest=256)
    if x_shape[1] // per_byte % 32:
        raise Declined(f"a warp stores 32 bytes, and a key has {x_shape[1] // per_byte}")
    return GpuCacheTiling(
        tokens_per_block=GPU_TOKENS,
        blocks=ceil_div(x_shape[0], GPU_TOKENS),
        rows_in_flight=rows_in_flight or (8 if x_shape[0] >= 2 * GPU_TOKENS else 1),
    )


def tpu_cache(
    cache_shape: tuple[int, ...],
    x_shape: tuple[int, ...],
    dtype: np.dtype,
    per_byte: int,
    *,
    tokens_per_block: int = 64,
) -> CacheTiling:
    _check(cache_shape, x_shape, widest=512)
    copies = None
    if len(cache_shape) != 2:
        copies = "XLA copies a 4-D cache into the kernel's layout and back; use an IndexerCache"
    elif cache_shape[0] % TPU_LANES:
        copies = "XLA copies the cache, as its slots are no multiple of 128"
    per_block = min(tokens_per_block, 16 * ceil_div(x_shape[0], 16))
    blocks = ceil_div(x_shape[0], per_block)
    return CacheTiling(tokens_per_block=per_block, blocks=blocks, copies=copies)
