"""Copies a window of a matrix between global and shared memory, clipped at the matrix's edges.

Pallas describes a matrix to TMA as whole tiles of 8 swizzled lines, so it cannot copy one whose
extents are not multiples of a tile's. Such a matrix is called ragged here. TMA itself asks only
that rows start at multiples of 16 bytes, so the code for ragged matrices goes below Pallas and
describes them as they are. The interpreter runs Pallas's own copies, which it clips at any edge.

A window is given by its `origin`, which has an index for each axis of the array in global memory,
and by the shape of its buffer in shared memory: a vector, or a matrix made by `layouts.swizzled`.
Loads give zeros past the edges.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.gpu import inline
from jax_ascend_ops.pallas.backends.gpu.layouts import swizzle_transforms
from jax_ascend_ops.pallas.backends.gpu.tiling import (
    GPU_SWIZZLE_ROWS,
    GPU_THREADS,
    GPU_VECTOR_BYTES,
    has_aligned_rows,
    is_whole_tiles,
)
from jax_ascend_ops.pallas.compat import (
    arith,
    ir,
    memref,
    mgpu,
    pl,
    plgpu,
    read_only_ref_type,
)

Origin = Sequence[jax.Array | int]

_STORES_IN_FLIGHT = 8  # How many elements a thread reads before it stores them one by one.


@dataclasses.dataclass(frozen=True)
class Loads:
    """TMA loads, and the barriers that report them, for matrices of whole tiles.

    Attributes:
        barriers: What `allocate` describes.
        count: How many barriers there are.
        copies: How many windows complete one phase of a barrier.
    """

    barriers: Any
    count: int
    copies: int

    @staticmethod
    def allocate(count: int, copies: int) -> Any:
        return plgpu.Barrier(num_arrivals=copies, num_barriers=count)

    def initialise(self) -> None:
        """Every warpgroup must call this first. Pallas initialises its own barriers."""

    def start(self, source: jax.Ref, origin: Origin, buffer: jax.Ref, barrier: jax.Array) -> None:
        plgpu.copy_gmem_to_smem(_window(source, origin, buffer), buffer, self.barriers.at[barrier])

    def wait(self, barrier: jax.Array, phase: jax.Array) -> None:
        """Waits for a barrier's next phase. `phase` is its number, counted from 0."""
        plgpu.barrier_wait(self.barriers.at[barrier])


class RaggedLoads(Loads):
    """The same for ragged matrices too. `inline_mgpu` cannot be given one of Pallas's barriers."""

    @staticmethod
    def allocate(count: int, copies: int) -> Any:
        return plgpu.SMEM((2 * count,), jnp.int32)  # A barrier has 64 bits.

    def initialise(self) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def initialise(_: Any, words: Any) -> None:
            mgpu.BarrierRef.initialize(mgpu.memref_slice(words, slice(self.count)), self.copies)
            inline.ptx("fence.mbarrier_init.release.cluster; fence.proxy.async; bar.sync 0;", "")

        initialise(self.barriers)

    def start(self, source: jax.Ref, origin: Origin, buffer: jax.Ref, barrier: jax.Array) -> None:
        def start(context: Any, source: Any, buffer: Any, words: Any, *scalars: Any) -> None:
            barrier, leader = self._barrier(words, scalars[0]), _leader()
            mgpu.warpgroup_barrier()  # Every warp has finished with what the buffer holds now.
            size = math.prod(buffer.type.shape) * mgpu.bytewidth(buffer.type.element_type)
            barrier.arrive_expect_tx(size, predicate=leader)

            def load(box: Any, **where: Any) -> None:
                where.update(barrier=barrier, arrive=False, predicate=leader)
                context.async_copy(src_ref=source, dst_ref=box, **where)

            _for_boxes(source, scalars[1:], buffer, load)

        _inline(
            start, read_only_ref_type(), source, buffer, self.barriers, scalars=(barrier, *origin)
        )

    def wait(self, barrier: jax.Array, phase: jax.Array) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[plgpu.Layout.WG_SPLAT] * 2))
        def wait(_: Any, words: Any, barrier: Any, phase: Any) -> None:
            self._barrier(words, barrier).wait_parity((phase & 1 == 1).registers.item())

        wait(self.barriers, barrier, phase)

    def _barrier(self, words: Any, number: Any) -> Any:
        address = mgpu.utils.memref_ptr(words)
        return mgpu.BarrierRef(address, number.registers.item(), None, num_barriers=1)


def start_store(buffer: jax.Ref, target: jax.Ref, origin: Origin, *, interpret: bool) -> None:
    """Starts to store a window of `target` [matrices, rows, columns], as one group of TMA stores.

    Call `plgpu.commit_smem` first. Where the rows are not aligned for TMA, the threads store the
    elements themselves, and the group is empty.
    """
    if interpret or is_whole_tiles(target.shape, target.dtype, buffer.shape[-1]):
        plgpu.copy_smem_to_gmem(buffer, _window(target, origin, buffer))
        return
    store = _store_boxes if has_aligned_rows(target.shape[-1], target.dtype) else _store_elements
    _inline(store, plgpu.RefType(), target, buffer, scalars=origin)
    plgpu.commit_smem_to_gmem_group()


def _window(array: jax.Ref, origin: Origin, buffer: jax.Ref) -> Any:
    rank = len(buffer.shape)
    return array.at[(*origin[:-rank], *map(pl.ds, origin[-rank:], buffer.shape))]


def _inline(
    body: Callable[..., None],
    array_type: Any,
    array: jax.Ref,
    buffer: jax.Ref,
    *refs: jax.Ref,
    scalars: Origin,
) -> None:
    """Runs `body(context, array, buffer, *refs, *scalars)` below Pallas.

    There a matrix's buffer is [row tiles, column tiles, 8, line], and a scalar is a
    `FragmentedArray` of no dimensions, which has Python's operators.
    """
    is_matrix = len(buffer.shape) == 2
    transforms = swizzle_transforms(buffer.dtype, buffer.shape[-1]) if is_matrix else ()
    types = [array_type, plgpu.RefType(transforms), *(plgpu.RefType() for _ in refs)]
    types += [plgpu.Layout.WG_SPLAT] * len(scalars)
    plgpu.inline_mgpu(arg_types=types)(body)(array, buffer, *refs, *map(jnp.int32, scalars))


def _for_boxes(array: Any, origin: Sequence[Any], buffer: Any, copy: Callable[..., None]) -> None:
    """Calls `copy(part of the buffer, **arguments of async_copy)` for each box of a window."""
    if buffer.type.rank == 1:
        *leading, start = map(_index, origin)
        copy(buffer, gmem_slice=(*leading, mgpu.ds(start, buffer.type.shape[0])))
        return
    (matrix, row, column), (_, rows, columns) = origin, array.type.shape
    row_tiles, column_tiles, _, line = buffer.type.shape
    height, width = row_tiles * GPU_SWIZZLE_ROWS, column_tiles * line
    swizzle = line * mgpu.bytewidth(buffer.type.element_type)

    def copy_box(box: Any, row: Any, column: Any, shape: tuple[int, int], **tiled: Any) -> None:
        spans = map(mgpu.ds, (_index(row), _index(column)), shape)
        copy(box, gmem_slice=(_index(matrix), *spans), swizzle=swizzle, **tiled)

    if column_tiles == 1:  # The tiles lie in the buffer just as the rows of one untiled box do.
        copy_box(mgpu.memref_reshape(buffer, (height, line)), row, column, (height, line))
        return

    # Otherwise a window of whole tiles is one tiled box, and any other takes a box for each tile.
    is_inside = (row <= rows - height) & (column <= columns - width)
    is_whole = is_inside & (row & (GPU_SWIZZLE_ROWS - 1) == 0) & (column & (line - 1) == 0)
    if rows >= height and columns >= width:
        with mgpu.when(is_whole.registers.item()):
            tiles = mgpu.TileTransform((GPU_SWIZZLE_ROWS, line), mgpu.launch_context.Rounding.DOWN)
            copy_box(buffer, row, column, (height, width), gmem_transform=tiles)

    tiled_steps = is_whole.select(inline.constant(0), inline.constant(row_tiles))

    @mgpu.fori(tiled_steps.registers.item(), None)
    def copy_tiles(step: Any, _: None) -> None:
        down = inline.scalar(step)
        for across in range(column_tiles):
            tile = mgpu.memref_slice(buffer, (_index(down), across))
            first_row = row + down * GPU_SWIZZLE_ROWS
            copy_box(tile, first_row, column + across * line, (GPU_SWIZZLE_ROWS, line))


def _store_boxes(context: Any, target: Any, buffer: Any, *origin: Any) -> None:
    leader = _leader()

    def store(box: Any, **where: Any) -> None:
        context.async_copy(src_ref=box, dst_ref=target, arrive=False, predicate=leader, **where)

    _for_boxes(target, origin, buffer, store)


def _store_elements(_: Any, target: Any, buffer: Any, matrix: Any, row: Any, column: Any) -> None:
    """Consecutive threads store consecutive elements of a row, so that the stores coalesce."""
    _, rows, columns = target.type.shape
    row_tiles, column_tiles, _, line = buffer.type.shape
    width, vector = (
        column_tiles * line,
        GPU_VECTOR_BYTES // mgpu.bytewidth(buffer.type.element_type),
    )
    rows_at_once, vectors = GPU_THREADS // width, line // vector
    thread = inline.scalar(mgpu.utils.thread_idx()) & (GPU_THREADS - 1)
    own_row, own_column = thread // width, thread & (width - 1)

    def read(down: Any) -> Any:
        # The swizzle permutes the vectors of a line by the number of its 128 bytes in the tile.
        within = down & (GPU_SWIZZLE_ROWS - 1)
        place = own_column & (line - 1) ^ within * vectors // GPU_SWIZZLE_ROWS * vector
        position = down // GPU_SWIZZLE_ROWS, own_column // line, within, place
        return memref.load(buffer, list(map(_index, position)))

    rows_in_step = rows_at_once * _STORES_IN_FLIGHT
    steps = inline.constant(row_tiles * GPU_SWIZZLE_ROWS // rows_in_step)
    own_rows_left = (own_column < columns - column).select(rows - row, inline.constant(0))
    corner = (_wide(matrix) * rows + _wide(row)) * columns + _wide(column) + _wide(own_column)

    @mgpu.fori(steps.registers.item(), None)
    def store_rows(step: Any, _: None) -> None:
        first = inline.scalar(step) * rows_in_step + own_row
        skips = range(0, rows_in_step, rows_at_once)
        for skip, element in zip(skips, [read(first + skip) for skip in skips], strict=True):
            offset = corner + _wide(first) * columns + skip * columns
            _store_if(first + skip < own_rows_left, target, offset, element)


def _store_if(condition: Any, target: Any, offset: Any, element: Any) -> None:
    """A predicated store, so that the threads of a warp never take different branches."""
    bits = mgpu.bitwidth(element.type)
    word = arith.bitcast(inline.integer(bits), element)
    word = inline.scalar(arith.extui(inline.integer(32), word) if bits < 32 else word)
    address = inline.address(target, 64) + offset * (bits // 8)
    inline.ptx(f"@$0 st.global.b{bits} [$1], $2;", "b,l,r", condition, address, word)


def _leader() -> Any:
    return mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP)


def _wide(scalar: Any) -> Any:
    return inline.scalar(arith.extui(ir.IntegerType.get_signless(64), scalar.registers.item()))


def _index(scalar: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), scalar.registers.item())
