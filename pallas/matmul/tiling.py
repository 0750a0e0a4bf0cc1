"""Tilings of the matmul kernels."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements, round_up

# Rows of one wgmma, and 16-bit elements of one swizzled line of shared memory.
GPU_CHUNK = 64
_GPU_SHARED_BYTES = 226 * 1024  # of 227 KB; the rest holds the barriers
_TPU_VMEM_BYTES = 48 * 2**20

GPU_SWEEP = ({"tile_n": 128}, {"tile_n": 256}, {"tile_n": 128, "stages": 4}, {"band": 8})
TPU_SWEEP = ({"tile": (512, 1024, 1024)}, {"tile": (1024, 1024, 512)}, {"tile": (512, 512, 2048)})


@dataclasses.dataclass(frozen=True)
class Product:
    """op(x1) [*batch, m, k] @ op(x2) [*batch, k, n], and the arrays of its epilogue.

    Every operand has all the batch axes, each with its full extent or with 1.

    Attributes:
        dtype: Of x1 and x2.
        precise: Whether float32 must be multiplied in full precision.
        sides: What the epilogue reads: [*batch, m or 1, n or 1].
        results: The dtypes of what it writes: [*batch, m, n].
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
    precise: bool
    sides: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[np.dtype, ...]

    @property
    def operand_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (
            self.x1_batch + ((self.k, self.m) if self.transpose_x1 else (self.m, self.k)),
            self.x2_batch + ((self.n, self.k) if self.transpose_x2 else (self.k, self.n)),
        )


def _require_work(product: Product) -> None:
    counts = {"matrices": math.prod(product.batch), "rows": product.m, "columns": product.n}
    for what, count in (*counts.items(), ("terms to sum", product.k)):
        require_elements(count, what)


def is_matrix(side: Any) -> bool:
    """Whether a side operand varies along both rows and columns."""
    return bool(side.shape[-2] > 1 and side.shape[-1] > 1)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuMatmulTiling(Tiling):
    """Resident blocks that take tiles of the result in turn.

    Attributes:
        tile: Rows and columns of a tile, and the depth of one stage. Each 64 rows have a warpgroup.
        stages: Pairs of operand tiles in shared memory.
        store_slots: Chunks of each result that a warpgroup may have on their way out.
        band: Tiles are taken down this many rows before moving right, so that the blocks that run
            together share their operands in the L2.
        blocks: Blocks launched.
        padded: The extents (m, n, k) that the kernel sees.
    """

    tile: tuple[int, int, int]
    stages: int
    store_slots: int
    band: int
    blocks: int
    padded: tuple[int, int, int]


def gpu_matmul(
    product: Product,
    multiprocessors: int,
    *,
    tile_n: int | None = None,
    stages: int | None = None,
    band: int = 16,
    blocks: int | None = None,
) -> GpuMatmulTiling:
    """The widest tile that leaves room for three stages and still occupies the device."""
    _require_work(product)
    if product.dtype not in (jnp.bfloat16, jnp.float16):
        raise Declined(f"it multiplies bfloat16 and float16, not {product.dtype}")
    # TMA clips the last tile by itself, but only in whole cores of 8 lines of 64 elements.
    row_multiple = GPU_CHUNK if product.transpose_x1 else 8
    wanted = (product.m, product.n, product.k)
    m = max(round_up(product.m, row_multiple), GPU_CHUNK)
    n, k = round_up(product.n, GPU_CHUNK), round_up(product.k, GPU_CHUNK)
    copies = None
    if (m, n, k) != wanted:
        copies = (
            f"XLA pads (M, N, K) = {wanted}: N and K must be multiples of 64, "
            f"and M one of {row_multiple}, from 64 up"
        )
    tile_m = 2 * GPU_CHUNK if m >= 2 * GPU_CHUNK else GPU_CHUNK
    row_tiles = math.prod(product.batch) * ceil_div(m, tile_m)

    for width in (tile_n,) if tile_n else (256, 128, 64):
        tiles = row_tiles * ceil_div(n, width)
        if not tile_n and width > GPU_CHUNK and (width > n or 4 * tiles < 3 * multiprocessors):
            continue
        stage = 2 * GPU_CHUNK * (tile_m + width)
        slot = tile_m * GPU_CHUNK * sum(dtype.itemsize for dtype in product.results)
        room = _GPU_SHARED_BYTES - slot
        room -= sum(_gpu_side_bytes(side, tile_m, width) for side in product.sides)
        depth = stages or min(room // stage, 4 if width == 256 else 6)
        if depth >= (2 if stages or width == GPU_CHUNK else 3) and depth * stage <= room:
            require_elements(tiles * (k // GPU_CHUNK), "steps")
            return GpuMatmulTiling(
                tile=(tile_m, width, GPU_CHUNK),
                stages=depth,
                store_slots=2 if depth * stage + slot <= room else 1,
                band=min(band, ceil_div(m, tile_m)),
                blocks=min(tiles, blocks or multiprocessors),
                padded=(m, n, k),
                copies=copies,
            )
    raise Declined("the epilogue's operands and results do not fit in shared memory")


def _gpu_side_bytes(side: Any, tile_m: int, tile_n: int) -> int:
    if is_matrix(side):
        return int(tile_m * tile_n * side.dtype.itemsize)
    return 2048 if side.shape[-2:] != (1, 1) else 0  # a vector for each warpgroup, at its largest


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TpuMatmulTiling(Tiling):
    """Tiles of the result, each summed over the last grid axis.

    Attributes:
        tile: Rows, columns and depth. The last along each axis may reach past the end.
        grid: Matrices, and tiles along the rows, the columns and the depth.
        epilogue_rows: Rows that go through the epilogue at once.
        vmem_bytes: The limit given to the compiler.
    """

    tile: tuple[int, int, int]
    grid: tuple[int, int, int, int]
    epilogue_rows: int
    vmem_bytes: int


def tpu_matmul(
    product: Product, *, tile: tuple[int, int, int] = (1024, 1024, 1024)
) -> TpuMatmulTiling:
    """Tiles of up to `tile`. At 1024 rows and columns a v5e no longer waits for its memory."""
    _require_work(product)
    dtypes = (product.dtype, *product.results, *(side.dtype for side in product.sides))
    if np.dtype(np.float16) in dtypes:
        raise Declined("Mosaic TPU has no float16")
    extents = (product.m, product.n, product.k)
    tile_m, tile_n, tile_k = map(_even_tile, extents, tile)
    streamed = [*product.results, *(side.dtype for side in product.sides if is_matrix(side))]
    # Everything but the accumulator is held twice, for the pipeline; so is a product, for its sum.
    per_element = 8 + 2 * sum(dtype.itemsize for dtype in streamed)
    used = tile_m * tile_n * per_element + 2 * product.dtype.itemsize * tile_k * (tile_m + tile_n)
    if used > _TPU_VMEM_BYTES:
        if tile[0] <= TPU_LANES:
            raise Declined("the epilogue's operands and results do not fit in VMEM")
        return tpu_matmul(product, tile=(tile[0] // 2, *tile[1:]))
    minor = [product.n, *(shape[-1] for shape in product.operand_shapes)]
    copies = None
    if any(extent % TPU_LANES for extent in minor):
        copies = "XLA may copy the arrays whose width is no multiple of 128"
    return TpuMatmulTiling(
        tile=(tile_m, tile_n, tile_k),
        grid=(
            math.prod(product.batch),
            ceil_div(product.m, tile_m),
            ceil_div(product.n, tile_n),
            ceil_div(product.k, tile_k),
        ),
        epilogue_rows=tile_m if tile_m % 64 else 64,
        vmem_bytes=2 * _TPU_VMEM_BYTES,
        copies=copies,
    )


def _even_tile(extent: int, largest: int) -> int:
    """The tile that covers `extent` in the fewest steps, with the least reaching past its end."""
    if extent <= largest and (extent < TPU_LANES or extent % TPU_LANES == 0):
        return extent
    return round_up(ceil_div(extent, ceil_div(extent, largest)), TPU_LANES)
