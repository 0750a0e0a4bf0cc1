"""Tilings of the matmul kernels."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.gpu.tiling import (
    GPU_LINE_BYTES,
    GPU_SWIZZLE_ROWS,
    GPU_VECTOR_BYTES,
    has_aligned_rows,
    is_whole_tiles,
)
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements, round_up

# The GPU kernel works in chunks of 64 x 64. One wgmma computes 64 rows, and one swizzled line of
# shared memory holds 64 elements of 16 bits.
GPU_CHUNK = 64
_GPU_SHARED_BYTES = 226 * 1024  # A block may use 227 KB. The rest is left for the barriers.
_GPU_OPERAND_BYTES = 2048  # The most that a row or column operand takes, for all warpgroups.
_GPU_RAGGED_BYTES = 2048  # The barriers of ragged loads, which are two more aligned buffers.
_GPU_SUMS = 64 * 256  # Of a consumer, over all products. They take 128 of a thread's registers.
# Up to so many steps along K, hiding the epilogue is estimated to gain more than sharing a tile.
_GPU_PING_PONG_STEPS, _GPU_PING_PONG_FP8_STEPS = 32, 8
_GPU_DTYPES = (jnp.bfloat16, jnp.float16, jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2)
_TPU_VMEM_BYTES = 48 * 2**20

GpuStrategy = Literal["ping_pong", "cooperative"]

GPU_SWEEP = (
    {"tile_n": 128},
    {"tile_n": 256},
    {"tile_n": 128, "stages": 4},
    {"band": 8},
    {"teams": 1},
    {"teams": 2},
    {"teams": 2, "tile_n": 256},
)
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
    def is_fp8(self) -> bool:
        return self.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2)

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


class GpuFactor(NamedTuple):
    """How x1, or the x2 of one product, lies in memory.

    Attributes:
        axis: The name of its axis other than K.
        is_k_major: Whether K is its last axis.
        start, extent: The part of that other axis that the product takes.
    """

    name: str
    axis: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_k_major: bool
    start: int
    extent: int

    @property
    def must_transpose(self) -> bool:
        return self.dtype.itemsize == 1 and not self.is_k_major

    @property
    def reason_to_copy(self) -> str | None:
        """Why the kernel cannot read it where it lies, or None."""
        if self.must_transpose:
            return (
                f"XLA must transpose {self.name}, since Hopper multiplies 8-bit matrices only if "
                f"K is their last axis; store it as [{self.axis}, K] instead of [K, {self.axis}]"
            )
        if not has_aligned_rows(self.shape[-1], self.dtype):
            axis = "K" if self.is_k_major else self.axis
            is_packed = not self.is_k_major and self.extent < self.shape[-1]
            extent = f"{'its width' if is_packed else axis} = {self.shape[-1]}"
            return _must_pad(self.name, extent, self.dtype)
        if not self.is_k_major and not has_aligned_rows(self.start, self.dtype):
            return (
                f"XLA must copy the columns of {self.name} from {self.start} on, since the kernel "
                f"can start only at a multiple of {GPU_VECTOR_BYTES // self.dtype.itemsize}"
            )
        return None

    def as_read(self) -> "GpuFactor":
        """The factor that the kernel reads: itself, or a copy of its part padded to whole tiles."""
        if self.reason_to_copy is None:
            return self
        is_k_major = self.is_k_major or self.must_transpose
        k = self.shape[-1 if self.is_k_major else -2]
        rows, columns = (self.extent, k) if is_k_major else (k, self.extent)
        line = GPU_LINE_BYTES // self.dtype.itemsize
        shape = (*self.shape[:-2], round_up(rows, GPU_SWIZZLE_ROWS), round_up(columns, line))
        return self._replace(shape=shape, is_k_major=is_k_major, start=0)

    @property
    def is_ragged(self) -> bool:
        """Whether a window of it may start or end inside a swizzled tile."""
        line = GPU_LINE_BYTES // self.dtype.itemsize
        starts_inside = self.start % (GPU_SWIZZLE_ROWS if self.is_k_major else line) != 0
        return starts_inside or not is_whole_tiles(self.shape, self.dtype, line)


def gpu_factors(problem: MatmulProblem) -> list[GpuFactor]:
    """x1, and then the x2 of each product."""
    dtype, x2_shape = problem.dtype, problem.x2_shape
    return [
        GpuFactor("x1", "M", problem.x1_shape, dtype, not problem.transpose_x1, 0, problem.m),
        *(
            GpuFactor("x2", "N", x2_shape, dtype, problem.transpose_x2, start, problem.n)
            for start in problem.x2_columns
        ),
    ]


def _must_pad(name: str, extent: str, dtype: np.dtype) -> str:
    return (
        f"XLA must pad {name}, since the kernel reads only rows that are multiples of 16 bytes, "
        f"and {extent} is not a multiple of {GPU_VECTOR_BYTES // dtype.itemsize}"
    )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuMatmulTiling(Tiling):
    """The tiling of a persistent kernel, in which each block computes many tiles of the result.

    Attributes:
        strategy: With "ping_pong", two consumer warpgroups take alternate tiles, and one multiplies
            while the other runs its epilogue. With "cooperative", there is a consumer for every 64
            rows of a tile. That tile can be twice as large, but no products overlap its epilogue.
        tile: The rows and columns of a tile, and the extent along K of one pipeline stage.
        stages: How many sets of x1 and x2 tiles shared memory holds.
        store_slots: How many chunks of each result a warpgroup may be storing at once.
        band: The order of tiles goes down this many rows of tiles before it moves right, so that
            blocks that run together share their operands in the L2 cache.
        blocks: How many blocks are launched.
        ragged: Whether a matrix that the kernel reads is not made of whole swizzled tiles.
        slower: Why XLA is likely to be faster, or None. A copy alone need not make it so.
    """

    strategy: GpuStrategy
    tile: tuple[int, int, int]
    stages: int
    store_slots: int
    band: int
    blocks: int
    ragged: bool
    slower: str | None = None

    @property
    def reason_to_avoid(self) -> str | None:
        return self.slower and _joined([self.copies, self.slower])


class GpuConsumers(NamedTuple):
    """How the consumer warpgroups of a block divide its tiles.

    Attributes:
        teams: How many tiles are in progress at once. Each belongs to one team of consumers.
        team_size: How many consumers share a tile.
        rows: How many rows of its tile a consumer computes.
    """

    teams: int
    team_size: int
    rows: int

    @classmethod
    def of(cls, strategy: GpuStrategy, tile_m: int) -> "GpuConsumers":
        if strategy == "ping_pong":
            return cls(teams=2, team_size=1, rows=tile_m)
        return cls(teams=1, team_size=tile_m // GPU_CHUNK, rows=GPU_CHUNK)

    @property
    def warpgroups(self) -> int:
        return self.teams * self.team_size


def gpu_matmul(
    problem: MatmulProblem,
    multiprocessors: int,
    *,
    teams: int | None = None,
    tile_n: int | None = None,
    stages: int | None = None,
    band: int = 16,
    blocks: int | None = None,
) -> GpuMatmulTiling:
    """Picks the largest tile that leaves room for three stages and keeps the GPU busy.

    `tile_n` is narrowed where the result or the registers cannot hold a tile so wide. `teams` names
    a strategy, since knobs are numbers: 1 for "cooperative", and 2 for "ping_pong".
    """
    _require_extents(problem)
    if problem.dtype not in _GPU_DTYPES:
        raise Declined(
            f"the matmul's operands must be int8, FP8, bfloat16 or float16; got {problem.dtype}"
        )
    products = len(problem.x2_columns)
    if products > 2:
        raise Declined(f"the kernel holds at most two products at once; got {products}")
    tile_k, ragged = GPU_LINE_BYTES // problem.dtype.itemsize, _has_ragged_loads(problem)
    result_bytes = sum(dtype.itemsize for dtype in problem.result_dtypes)

    for strategy in _gpu_strategies(problem, multiprocessors, teams):
        for rows, columns in _gpu_tiles(problem, multiprocessors, strategy, tile_n):
            consumers = GpuConsumers.of(strategy, rows)
            stage_bytes = GPU_LINE_BYTES * (rows + products * columns)
            slot_bytes = consumers.warpgroups * GPU_CHUNK**2 * result_bytes
            free_bytes = _GPU_SHARED_BYTES - slot_bytes - ragged * _GPU_RAGGED_BYTES
            for operand in problem.epilogue_operands:
                free_bytes -= _gpu_operand_bytes(operand, consumers.teams * rows, columns)
            stage_count = stages or min(free_bytes // stage_bytes, 6)
            fewest_stages = 2 if stages or columns == GPU_CHUNK else 3
            if stage_count < fewest_stages or stage_count * stage_bytes > free_bytes:
                continue
            tiles = _tile_count(problem, rows, columns)
            require_elements(tiles * ceil_div(problem.k, tile_k), "pipeline steps")
            copies, slower = _gpu_drawbacks(problem)
            return GpuMatmulTiling(
                strategy=strategy,
                tile=(rows, columns, tile_k),
                stages=stage_count,
                store_slots=2 if stage_count * stage_bytes + slot_bytes <= free_bytes else 1,
                band=min(band, ceil_div(problem.m, rows)),
                blocks=min(tiles, blocks or multiprocessors),
                ragged=ragged,
                copies=copies,
                slower=slower,
            )
    raise Declined(_does_not_fit(problem, "shared memory"))


def _tile_count(problem: MatmulProblem, rows: int, columns: int) -> int:
    return math.prod(problem.batch) * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)


def _gpu_strategies(
    problem: MatmulProblem, multiprocessors: int, teams: int | None
) -> list[GpuStrategy]:
    """The strategies to try, the better one first.

    Ping-pong needs a tile for each consumer. Along a long K the epilogue matters little, and a
    shared tile reads a quarter less from L2. For FP8, sharing also lets one consumer multiply while
    the other promotes its sums, and that is worth twice as much if a step has two products.
    """
    if teams:
        return ["cooperative" if teams == 1 else "ping_pong"]
    largest, *_ = _gpu_tiles(problem, multiprocessors, "ping_pong", None)
    steps = ceil_div(problem.k * problem.dtype.itemsize, GPU_LINE_BYTES)
    fp8_steps = _GPU_PING_PONG_FP8_STEPS // len(problem.x2_columns)
    is_short = steps <= (fp8_steps if problem.is_fp8 else _GPU_PING_PONG_STEPS)
    if is_short and _tile_count(problem, *largest) >= 2 * multiprocessors:
        return ["ping_pong", "cooperative"]
    return ["cooperative"]


def _gpu_tiles(
    problem: MatmulProblem, multiprocessors: int, strategy: GpuStrategy, tile_n: int | None
) -> list[tuple[int, int]]:
    """The rows and columns of the tiles to try, the best one first."""
    sums = _GPU_SUMS // len(problem.x2_columns)
    heights = (128, 64) if problem.m >= 128 else (64,)
    # A result of one chunk must have tiles of one chunk. Mosaic drops its axis of chunks along with
    # the index, so TMA would store a second chunk over the first instead of clipping it.
    widest = GPU_CHUNK if problem.n <= GPU_CHUNK else sums // GPU_CHUNK
    # FP8 needs registers for a partial sum too, and a long epilogue then spills beside more totals.
    usual_sums = 64 * 128 if problem.is_fp8 else sums

    def is_worthwhile(width: int) -> bool:
        if width > min(round_up(problem.n, GPU_CHUNK), widest, usual_sums // GPU_CHUNK):
            return False
        if strategy == "ping_pong":
            return width <= 128  # A square tile reads the least for its size.
        return 4 * _tile_count(problem, heights[0], width) >= 3 * multiprocessors

    widths = [min(tile_n, widest)] if tile_n else [*filter(is_worthwhile, (256, 128)), GPU_CHUNK]
    if strategy == "cooperative":
        return [(heights[0], width) for width in widths]
    if problem.is_fp8 and len(problem.x2_columns) > 1:
        heights = (64,)  # The four partial sums of a taller tile would spill.
    tiles = [(rows, width) for width in widths for rows in heights]
    return [(rows, width) for rows, width in tiles if rows == 64 or rows * width <= usual_sums]


def _has_ragged_loads(problem: MatmulProblem) -> bool:
    """An operand whose rows are not aligned is padded to whole tiles, and so does not count."""
    return any(factor.as_read().is_ragged for factor in gpu_factors(problem)) or any(
        has_aligned_rows(problem.n, x.dtype) and not is_whole_tiles(x.shape, x.dtype, GPU_CHUNK)
        for x in filter(is_matrix, problem.epilogue_operands)
    )


def _gpu_drawbacks(problem: MatmulProblem) -> tuple[str | None, str | None]:
    """The tiling's `copies` and `slower`.

    cuBLAS can multiply without padding, so a padded copy always counts against the kernel. It
    needs 8-bit operands transposed just as the kernel does, so such a copy counts only if it moves
    more bytes than the products would, if they were written out and read back.
    """
    factors = gpu_factors(problem)
    transposed = [factor for factor in factors if factor.must_transpose]
    paddings = [x.reason_to_copy for x in factors if not x.must_transpose] + [
        _must_pad(f"the epilogue's {x.dtype} matrix", f"N = {problem.n}", x.dtype)
        for x in problem.epilogue_operands
        if is_matrix(x) and not has_aligned_rows(problem.n, x.dtype)
    ]
    moved = sum(2 * math.prod(x.shape[:-2]) * x.extent * problem.k for x in transposed)
    # cuBLAS writes the sums of int8 as int32, and can round those of FP8 to 16 bits.
    sums = len(problem.x2_columns) * math.prod(problem.batch) * problem.m * problem.n
    saved = 2 * sums * (4 if problem.dtype == np.int8 else 2)
    slower = None
    if problem.m < GPU_CHUNK:
        slower = (
            f"x1 has only M = {problem.m} rows, and the kernel computes {GPU_CHUNK} at a time, so "
            "the vendor's matmul is the better choice"
        )
    elif any(paddings):
        slower = "the vendor's matmul can do without that copy"
    elif moved > saved:
        slower = f"transposing moves {moved:,} bytes, and fusing saves only {saved:,}"
    return _joined([*(x.reason_to_copy for x in transposed), *paddings]), slower


def _joined(reasons: list[str | None]) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, reasons))) or None


def _gpu_operand_bytes(operand: jax.ShapeDtypeStruct, rows: int, columns: int) -> int:
    """The shared memory that an epilogue operand takes. A scalar is read from global memory."""
    if is_matrix(operand):
        return int(rows * columns * operand.dtype.itemsize)
    return 0 if operand.shape[-2:] == (1, 1) else _GPU_OPERAND_BYTES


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
    if len(problem.x2_columns) > 1:
        raise Declined("the TPU kernel computes one product at a time, and a gated layer has two")
    if problem.x2_width != problem.n:
        raise Declined("the TPU kernel reads all the columns of x2; got a part of a packed weight")
    if problem.dtype.itemsize == 1:
        raise Declined(f"the TPU kernel does not multiply 8-bit operands; got {problem.dtype}")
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
