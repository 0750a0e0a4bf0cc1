"""Tilings of the matmul kernels."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements, round_up

# The GPU kernel works in chunks of 64 x 64. One wgmma computes 64 rows, and one swizzled line of
# shared memory holds 64 elements of 16 bits.
GPU_CHUNK = 64
_GPU_SHARED_BYTES = 226 * 1024  # A block may use 227 KB. The rest is left for the barriers.
_GPU_VECTOR_BYTES = 2048  # The most that a row or column operand takes, for all warpgroups.
_TPU_VMEM_BYTES = 48 * 2**20

GPU_SWEEP = ({"tile_n": 128}, {"tile_n": 256}, {"tile_n": 128, "stages": 4}, {"band": 8})
TPU_SWEEP = ({"tile": (512, 1024, 1024)}, {"tile": (1024, 1024, 512)}, {"tile": (512, 512, 2048)})


@dataclasses.dataclass(frozen=True)
class MatmulProblem:
    """The shapes and dtypes of x1 [*batch, m, k] @ x2 [*batch, k, n], and of its epilogue.

    Every operand has all the batch axes, each with its full extent or with 1. A gated layer has two
    products of the same x1, each with its own x2, and one epilogue that reads both.

    Attributes:
        dtype: That of x1 and x2: a float of 32 or 16 bits, int8, E4M3 or E5M2.
        transpose_x1: Whether x1 is stored as [*batch, k, m].
        transpose_x2: Whether x2 is stored as [*batch, n, k].
        full_precision: Whether float32 operands must be multiplied in full precision.
        epilogue_operands: The other arrays that the epilogue reads, each [*batch, m or 1, n or 1].
        result_dtypes: One for each array that the epilogue writes, which is [*batch, m, n].
        x2_columns: For each product, the first of the n columns that it takes from its x2.
        x2_width: How many columns each x2 has. It exceeds n for the halves of a packed weight.
    """

    batch: tuple[int, ...]
    x1_batch: tuple[int, ...]
    x2_batch: tuple[int, ...]
    m: int
    n: int
    k: int
    dtype: np.dtype
    transpose_x1: bool
    transpose_x2: bool
    full_precision: bool
    epilogue_operands: tuple[jax.ShapeDtypeStruct, ...]
    result_dtypes: tuple[np.dtype, ...]
    x2_columns: tuple[int, ...]
    x2_width: int

    @property
    def accumulator_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.dtype == np.int8 else np.float32)

    @property
    def x1_shape(self) -> tuple[int, ...]:
        return self.x1_batch + ((self.k, self.m) if self.transpose_x1 else (self.m, self.k))

    @property
    def x2_shape(self) -> tuple[int, ...]:
        width = self.x2_width
        return self.x2_batch + ((width, self.k) if self.transpose_x2 else (self.k, width))


def _require_extents(problem: MatmulProblem) -> None:
    """Declines a problem that is empty, or too large to index in 32 bits."""
    counts = {"matrices": math.prod(problem.batch), "rows": problem.m, "columns": problem.n}
    for what, count in (*counts.items(), ("terms to sum", problem.k)):
        require_elements(count, what)


def is_matrix(operand: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Whether an epilogue operand is a full matrix, and not a row, a column or a scalar."""
    return bool(operand.shape[-2] > 1 and operand.shape[-1] > 1)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuMatmulTiling(Tiling):
    """The tiling of a persistent kernel, in which each block computes many tiles of the result.

    Attributes:
        tile: The rows and columns of a tile, and the extent along K of one pipeline stage. There is
            one consumer warpgroup for every 64 rows.
        stages: How many pairs of x1 and x2 tiles shared memory holds.
        store_slots: How many chunks of each result a warpgroup may be storing at once.
        band: The order of tiles goes down this many rows of tiles before it moves right, so that
            blocks that run together share their operands in the L2 cache.
        blocks: How many blocks are launched.
        padded: The extents (m, n, k) after padding.
    """

    tile: tuple[int, int, int]
    stages: int
    store_slots: int
    band: int
    blocks: int
    padded: tuple[int, int, int]


def gpu_matmul(
    problem: MatmulProblem,
    multiprocessors: int,
    *,
    tile_n: int | None = None,
    stages: int | None = None,
    band: int = 16,
    blocks: int | None = None,
) -> GpuMatmulTiling:
    """Picks the widest tile that leaves room for three stages and keeps the GPU busy."""
    _require_extents(problem)
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        raise Declined(f"the matmul's operands must be bfloat16 or float16; got {problem.dtype}")
    # TMA clips a tile at the edge of an array, but only in whole units of 8 lines of 64 elements.
    row_multiple = GPU_CHUNK if problem.transpose_x1 else 8
    unpadded = (problem.m, problem.n, problem.k)
    m = max(round_up(problem.m, row_multiple), GPU_CHUNK)
    n, k = round_up(problem.n, GPU_CHUNK), round_up(problem.k, GPU_CHUNK)
    copies = None
    if (m, n, k) != unpadded:
        copies = (
            "XLA must pad the operands unless N and K are multiples of 64 and M is a multiple of "
            f"{row_multiple} and at least 64; got (M, N, K) = {unpadded}"
        )
    tile_m = 2 * GPU_CHUNK if m >= 2 * GPU_CHUNK else GPU_CHUNK
    row_tiles = math.prod(problem.batch) * ceil_div(m, tile_m)

    for width in (tile_n,) if tile_n else (256, 128, 64):
        tiles = row_tiles * ceil_div(n, width)
        is_too_wide = width > n or 4 * tiles < 3 * multiprocessors
        if not tile_n and width > GPU_CHUNK and is_too_wide:
            continue
        stage_bytes = 2 * GPU_CHUNK * (tile_m + width)
        slot_bytes = tile_m * GPU_CHUNK * sum(dtype.itemsize for dtype in problem.result_dtypes)
        free_bytes = _GPU_SHARED_BYTES - slot_bytes
        free_bytes -= sum(_gpu_operand_bytes(x, tile_m, width) for x in problem.epilogue_operands)
        stage_count = stages or min(free_bytes // stage_bytes, 4 if width == 256 else 6)
        fewest_stages = 2 if stages or width == GPU_CHUNK else 3
        if stage_count >= fewest_stages and stage_count * stage_bytes <= free_bytes:
            require_elements(tiles * (k // GPU_CHUNK), "pipeline steps")
            return GpuMatmulTiling(
                tile=(tile_m, width, GPU_CHUNK),
                stages=stage_count,
                store_slots=2 if stage_count * stage_bytes + slot_bytes <= free_bytes else 1,
                band=min(band, ceil_div(m, tile_m)),
                blocks=min(tiles, blocks or multiprocessors),
                padded=(m, n, k),
                copies=copies,
            )
    raise Declined(_does_not_fit(problem, "shared memory"))


def _gpu_operand_bytes(operand: jax.ShapeDtypeStruct, tile_m: int, tile_n: int) -> int:
    """The shared memory that an epilogue operand takes. A scalar is read from global memory."""
    if is_matrix(operand):
        return int(tile_m * tile_n * operand.dtype.itemsize)
    return 0 if operand.shape[-2:] == (1, 1) else _GPU_VECTOR_BYTES


def _does_not_fit(problem: MatmulProblem, memory: str) -> str:
    return (
        f"a tile of each epilogue operand and result must fit in {memory}; got "
        f"{len(problem.epilogue_operands)} operands and {len(problem.result_dtypes)} results"
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TpuMatmulTiling(Tiling):
    """A grid of result tiles, each of which is accumulated over the last grid axis.

    Attributes:
        tile: The extents along M, N and K. The last tile along an axis may reach past its end.
        grid: The number of matrices, and of tiles along M, N and K.
        epilogue_rows: How many rows of a tile go through the epilogue at once.
        vmem_bytes: The VMEM limit that the compiler is given.
    """

    tile: tuple[int, int, int]
    grid: tuple[int, int, int, int]
    epilogue_rows: int
    vmem_bytes: int


def tpu_matmul(
    problem: MatmulProblem, *, tile: tuple[int, int, int] = (1024, 1024, 1024)
) -> TpuMatmulTiling:
    """Picks tiles no larger than `tile`. At 1024 x 1024 a v5e is no longer limited by memory."""
    _require_extents(problem)
    operands = problem.epilogue_operands
    if np.dtype(np.float16) in (
        problem.dtype,
        *problem.result_dtypes,
        *(x.dtype for x in operands),
    ):
        raise Declined(
            "TPU kernels do not support float16, and an operand or result has that dtype"
        )
    tile_m, tile_n, tile_k = map(_balanced_tile, (problem.m, problem.n, problem.k), tile)
    # The pipeline double-buffers every operand and result. Two float32 tiles hold the accumulator
    # and the partial product that is added to it.
    matrix_dtypes = [*problem.result_dtypes, *(x.dtype for x in operands if is_matrix(x))]
    used_bytes = tile_m * tile_n * (2 * 4 + 2 * sum(dtype.itemsize for dtype in matrix_dtypes))
    used_bytes += 2 * problem.dtype.itemsize * tile_k * (tile_m + tile_n)
    if used_bytes > _TPU_VMEM_BYTES:
        if tile[0] <= TPU_LANES:
            raise Declined(_does_not_fit(problem, "VMEM"))
        return tpu_matmul(problem, tile=(tile[0] // 2, *tile[1:]))
    widths = (problem.x1_shape[-1], problem.x2_shape[-1], problem.n)
    copies = None
    if any(width % TPU_LANES for width in widths):
        copies = (
            "XLA may copy an array unless its last axis is a multiple of 128; "
            f"got {widths} for x1, x2 and the result"
        )
    return TpuMatmulTiling(
        tile=(tile_m, tile_n, tile_k),
        grid=(
            math.prod(problem.batch),
            ceil_div(problem.m, tile_m),
            ceil_div(problem.n, tile_n),
            ceil_div(problem.k, tile_k),
        ),
        epilogue_rows=tile_m if tile_m % 64 else 64,
        vmem_bytes=2 * _TPU_VMEM_BYTES,
        copies=copies,
    )


def _balanced_tile(extent: int, largest: int) -> int:
    """The tile size that covers `extent` in the fewest steps, and with the least padding."""
    if extent <= largest and (extent < TPU_LANES or extent % TPU_LANES == 0):
        return extent
    return round_up(ceil_div(extent, ceil_div(extent, largest)), TPU_LANES)
