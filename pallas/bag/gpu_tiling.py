"""The tiling of EmbeddingBag's forward pass on a GPU."""

import dataclasses
import math
from typing import Literal

import jax

from jax_ascend_ops.pallas.backends.gpu.tiling import (
    GPU_LINE_BYTES,
    GPU_THREADS,
    GPU_VECTOR_BYTES,
    GPU_WARP,
)
from jax_ascend_ops.pallas.bag.arithmetic import Packing
from jax_ascend_ops.pallas.bag.tiling import require_work
from jax_ascend_ops.pallas.tiling import (
    Declined,
    Tiling,
    ceil_div,
    power_of_two_within,
    require_32_bit,
    require_elements,
)

GPU_SWEEP = (
    *({"rows_in_flight": rows} for rows in (4, 8, 16, 32)),
    *({"segment": positions} for positions in (64, 1024)),
    *({"vectors": count} for count in (1, 2)),
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuBagTiling(Tiling):
    """One thread for each bag and one or two vectors of its row.

    Attributes:
        strategy: With "split", a first launch pools the segments of long bags, which all blocks
            share. With "whole" there is none, because no bag can be long.
        load_bytes: The size of a vector.
        vectors: How many of a row's vectors a thread has.
        threads: How many threads share a row.
        lanes: How many of those threads share their indices: a warp, or a part of one.
        rows_in_flight: How many rows are loaded before the first of them is used.
        segment: The positions in a segment. A bag is long if it has more than two segments' worth.
    """

    strategy: Literal["whole", "split"]
    load_bytes: int
    vectors: int
    threads: int
    lanes: int
    rows_in_flight: int
    segment: int


def gpu_bag(
    table: jax.ShapeDtypeStruct,
    packing: Packing | None,
    positions: int,
    bags: int,
    longest: int,
    *,
    is_max: bool,
    vectors: int | None = None,
    rows_in_flight: int | None = None,
    segment: int | None = None,
) -> GpuBagTiling:
    """`longest` bounds the length of a bag.

    `rows_in_flight` is rounded down to a power of two, and `vectors` to what the rows allow.
    """
    require_32_bit(table.dtype)
    row_bytes = table.shape[1] * table.dtype.itemsize
    data_bytes = row_bytes - (0 if packing is None else 2 * packing.scale_dtype.itemsize)
    require_work((table.shape[0], data_bytes), positions, bags)
    if packing is None and row_bytes % GPU_VECTOR_BYTES:
        raise Declined(
            f"the table's width must be a multiple of {GPU_VECTOR_BYTES // table.dtype.itemsize}, "
            f"which is 16 bytes; got {table.shape[1]}"
        )
    if packing is not None and data_bytes % 4:
        raise Declined(
            f"the table's codes must fill a multiple of 4 bytes, or {4 * packing.codes_per_byte} "
            f"columns; got {data_bytes * packing.codes_per_byte} columns"
        )
    load_bytes = math.gcd(row_bytes, GPU_VECTOR_BYTES)
    vectors = 1 if packing is not None or is_max else _vectors_per_thread(table, vectors)
    threads = ceil_div(data_bytes, load_bytes * vectors)
    # One group of lanes merges a bag's segments. So the more there can be, the longer they are.
    segment = segment or min(max(power_of_two_within(math.isqrt(longest) // 4), 64), 256)
    require_elements(max(bags, ceil_div(positions, segment)) * threads + GPU_THREADS, "threads")
    sums = load_bytes * (1 if packing is None else packing.codes_per_byte) // table.dtype.itemsize
    return GpuBagTiling(
        strategy="split" if longest > 2 * segment else "whole",
        load_bytes=load_bytes,
        vectors=vectors,
        threads=threads,
        lanes=math.gcd(threads, GPU_WARP),
        rows_in_flight=power_of_two_within(rows_in_flight or (8 if sums <= 16 else 4)),
        segment=segment,
    )


def _vectors_per_thread(table: jax.ShapeDtypeStruct, requested: int | None) -> int:
    """A second vector halves what a row's index and address cost, and the warps of a wide row.

    Each load of a group should still cover whole lines of the cache.
    """
    row_bytes = table.shape[1] * table.dtype.itemsize
    if requested:
        return math.gcd(min(requested, 2), row_bytes // GPU_VECTOR_BYTES)
    is_worthwhile = table.dtype.itemsize == 2 or row_bytes > GPU_WARP * GPU_VECTOR_BYTES
    return 2 if is_worthwhile and row_bytes % (2 * GPU_LINE_BYTES) == 0 else 1
