"""Tilings of the kernels that score the keys of a paged cache."""

import dataclasses
import math
from typing import NamedTuple

from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements, round_up

GPU_KEYS = 64  # the rows of one wgmma
_GPU_SHARED_BYTES = 110 * 1024  # so that two blocks fit on a multiprocessor
_TPU_MOST_PAGES = 2**17  # whose numbers must fit in scalar memory

GPU_SWEEP = ({"keys": 128}, {"keys": 256}, {"keys": 512})
TPU_SWEEP = ({"keys": 256}, {"keys": 1024})


class Scoring(NamedTuple):
    """The extents of one call.

    Attributes:
        keys: The most that a sequence has.
        groups: Parts of a key that each have a factor.
        pieces: How many bfloat16 numbers it takes to hold an element of a query exactly.
    """

    batch: int
    queries: int
    heads: int
    width: int
    keys: int
    block_size: int
    groups: int
    pieces: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ScoreTiling(Tiling):
    """One block for each sequence, tile of queries and span of keys.

    Attributes:
        page: Consecutive slots in one copy from the cache.
        keys: Keys of one block.
        queries: Queries of one block.
        heads: Heads of a query, with those of weight 0 that fill it up.
    """

    page: int
    keys: int
    queries: int
    heads: int


def _check(work: Scoring, block_multiple: int) -> None:
    require_elements(work.batch * work.queries * work.keys, "scores")
    require_elements(work.heads, "heads")
    if work.block_size % block_multiple:
        raise Declined(
            f"the cache's block size must be a multiple of {block_multiple}; "
            f"it is {work.block_size}"
        )


def gpu_scores(work: Scoring, *, keys: int = 512) -> ScoreTiling:
    """A block holds one query and all of its keys in shared memory."""
    _check(work, block_multiple=8)
    if work.width not in (64, 128, 256):
        raise Declined(f"keys must have 64, 128 or 256 elements; these have {work.width}")
    if work.groups > 4:
        raise Declined(f"its registers hold 4 scales for each key; these have {work.groups}")
    heads = round_up(work.heads, 8)
    room = _GPU_SHARED_BYTES - 2 * work.pieces * heads * work.width
    while keys and keys * work.width > room:
        keys //= 2
    keys = min(keys, round_up(work.keys, GPU_KEYS))
    if heads > 64 or keys < GPU_KEYS:
        raise Declined(f"a query of {work.heads} x {work.width} does not fit on chip")
    return ScoreTiling(page=math.gcd(work.block_size, GPU_KEYS), keys=keys, queries=1, heads=heads)


def tpu_scores(work: Scoring, *, keys: int = 512) -> ScoreTiling:
    _check(work, block_multiple=32)
    if work.width not in (128, 256):
        raise Declined(f"keys must have 128 or 256 elements; these have {work.width}")
    if work.heads > 128:
        raise Declined(f"a query of {work.heads} heads does not fit in VMEM")
    page, keys = math.gcd(work.block_size, TPU_LANES), min(keys, round_up(work.keys, TPU_LANES))
    if work.batch * ceil_div(work.keys, keys) * (keys // page) > _TPU_MOST_PAGES:
        raise Declined("the block table does not fit in scalar memory")
    heads = round_up(work.heads, 16)
    return ScoreTiling(page=page, keys=keys, queries=min(work.queries, 8), heads=heads)
