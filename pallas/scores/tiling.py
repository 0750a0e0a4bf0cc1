"""Tilings of the kernels that score the keys of a paged cache."""

import dataclasses
import math
from typing import NamedTuple

from jax_ascend_ops.pallas.backends.cpu.product import RegisterTile
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, cost_of_products, threads_for
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import (
    Declined,
    Tiling,
    ceil_div,
    power_of_two_within,
    require_elements,
    round_up,
)

_CPU_QUERY_BYTES = 2**18  # The queries of a block should stay in the second-level cache.
GPU_TILE_KEYS = 64  # The rows of one wgmma.
GPU_STEP_KEYS = 128  # The keys in one stage of shared memory.
# The most shared memory with which three blocks fit on a multiprocessor, or two, or one.
_GPU_SHARED_BYTES = 74 * 1024, 112 * 1024, 225 * 1024
_GPU_LONGEST_SPAN, _GPU_SHORTEST_SPAN = 4096, 256
_GPU_BLOCKS = 6  # For each multiprocessor, so that sequences of unequal lengths even out.
_TPU_MAX_PAGES = 2**17  # The page numbers must fit in scalar memory.

CPU_SWEEP = ({"queries": 4}, {"queries": 32}, {"keys": 4096})
GPU_SWEEP = (
    *({"keys": keys} for keys in (128, 256, 512, 1024, 4096)),
    {"stages": 2},
    {"queries": 2},
)
TPU_SWEEP = ({"keys": 256}, {"keys": 1024})


class ScoreExtents(NamedTuple):
    """The sizes of one call.

    Attributes:
        width: The number of elements in a key.
        keys: How many keys the block table can address for each sequence.
        block_size: The number of slots in a block of the cache.
        groups: How many scales each key has.
        pieces: How many numbers a GPU or TPU kernel splits an element of a query into.
        piece_bytes: The size of each.
    """

    batch: int
    queries: int
    heads: int
    width: int
    keys: int
    block_size: int
    groups: int
    pieces: int
    piece_bytes: int = 2


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ScoreTiling(Tiling):
    """The grid has a block for each sequence, tile of queries and span of keys.

    Attributes:
        page: How many consecutive slots one copy fetches from the cache.
        keys: The number of keys in a span.
        queries: The number of queries in a tile.
        heads: The number of heads, after padding with heads of weight 0.
    """

    page: int
    keys: int
    queries: int
    heads: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuScoreTiling(ScoreTiling):
    """Adds what only a GPU has.

    Attributes:
        stages: How many, of 128 keys each, a block has in shared memory.
        unportable: A message if the program may run on another GPU, or None.
    """

    stages: int
    unportable: str | None = None

    @property
    def reason_to_avoid(self) -> str | None:
        return self.copies or self.unportable


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuScoreTiling(CpuTiling):
    """A block scores some `queries` of one sequence against a span of so many `keys`.

    Attributes:
        tile: Its rows are heads, and its columns are the keys of a panel.
    """

    tile: RegisterTile
    keys: int
    queries: int


def cpu_tiling(
    extents: ScoreExtents,
    *,
    keys: int = 512,
    queries: int | None = None,
    tile: tuple[int, int] | None = None,
    threads: int | None = None,
) -> CpuScoreTiling:
    _require_supported(extents, block_multiple=1)
    registers = RegisterTile.for_columns(power_of_two_within(extents.keys))
    registers = RegisterTile(*tile or registers)
    query_elements = extents.heads * extents.width
    products = extents.batch * extents.queries * extents.keys * query_elements
    return CpuScoreTiling(
        threads=threads or threads_for(cost_of_products(products)),
        tile=registers,
        keys=round_up(keys, registers.columns),
        queries=min(queries or max(_CPU_QUERY_BYTES // (4 * query_elements), 1), extents.queries),
    )


def _require_supported(extents: ScoreExtents, block_multiple: int) -> None:
    require_elements(extents.batch * extents.queries * extents.keys, "scores")
    require_elements(extents.heads, "heads")
    if extents.block_size % block_multiple:
        raise Declined(
            f"the cache's block size must be a multiple of {block_multiple}; "
            f"got {extents.block_size}"
        )


def _queries_in_registers(extents: ScoreExtents) -> int:
    """How many queries' weights a thread can hold, beside two tiles of sums and of widened keys."""
    widens_keys = extents.piece_bytes > 1
    if extents.groups > 1:  # That takes a third tile of sums, and more scales.
        return 1 if widens_keys else 2
    if not widens_keys:
        return 4
    return 3 if extents.width <= 128 else 1


def gpu_tiling(
    extents: ScoreExtents,
    multiprocessors: int,
    *,
    keys: int | None = None,
    queries: int = 4,
    stages: int = 4,
) -> GpuScoreTiling:
    """`queries` and `stages` are upper limits, which registers and shared memory may lower."""
    _require_supported(extents, block_multiple=8)
    if extents.width not in (64, 128, 256):
        raise Declined(f"a key must have 64, 128 or 256 elements; got {extents.width}")
    if extents.groups > 4:
        raise Declined(
            f"a key must have at most 4 scales, to fit in registers; got {extents.groups}"
        )
    if extents.heads > 64:
        raise Declined(f"a query must have at most 64 heads, to fit on chip; got {extents.heads}")
    require_elements(extents.keys + (stages + 1) * GPU_STEP_KEYS, "keys")
    heads, stage_bytes = round_up(extents.heads, 8), GPU_STEP_KEYS * extents.width
    query_bytes = extents.pieces * extents.piece_bytes * heads * extents.width

    fitting = (_GPU_SHARED_BYTES[1] - 2 * stage_bytes) // query_bytes
    queries = max(min(queries, fitting, _queries_in_registers(extents)), 1)
    query_tiles = ceil_div(extents.queries, queries)
    queries = ceil_div(extents.queries, query_tiles)

    if keys is None:
        work = extents.batch * query_tiles * extents.keys
        keys = power_of_two_within(work // (_GPU_BLOCKS * multiprocessors))
        keys = min(max(keys, _GPU_SHORTEST_SPAN), _GPU_LONGEST_SPAN)
    keys = round_up(min(keys, extents.keys), GPU_STEP_KEYS)
    rooms = ((size - queries * query_bytes) // stage_bytes for size in _GPU_SHARED_BYTES)
    stages = min(stages, keys // GPU_STEP_KEYS, next(room for room in rooms if room >= 2))
    page = math.gcd(extents.block_size, GPU_TILE_KEYS)
    return GpuScoreTiling(page=page, keys=keys, queries=queries, heads=heads, stages=stages)


def tpu_tiling(extents: ScoreExtents, *, keys: int = 512) -> ScoreTiling:
    _require_supported(extents, block_multiple=32)
    if extents.width not in (128, 256):
        raise Declined(f"a key must have 128 or 256 elements; got {extents.width}")
    if extents.heads > 128:
        raise Declined(f"a query must have at most 128 heads, to fit on chip; got {extents.heads}")
    page = math.gcd(extents.block_size, TPU_LANES)
    keys = min(keys, round_up(extents.keys, TPU_LANES))
    if (pages := extents.batch * ceil_div(extents.keys, keys) * (keys // page)) > _TPU_MAX_PAGES:
        raise Declined(
            f"the block table must span at most {_TPU_MAX_PAGES} pages of {page} keys, to fit in "
            f"scalar memory; got {pages}"
        )
    heads = round_up(extents.heads, 16)
    return ScoreTiling(page=page, keys=keys, queries=min(extents.queries, 8), heads=heads)
