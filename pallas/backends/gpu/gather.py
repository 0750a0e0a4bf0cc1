"""Gathers 64 rows of a matrix in global memory, with zeros for a negative row number.

Pallas cannot say this for Hopper: its vector loads take no indices, and TMA gathers only from
Blackwell on. So each function here is a few lines of PTX, with a plain twin for the interpreter.
A row with a negative number is never read. Addresses are computed in 64 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.gpu import inline
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_VECTOR_BYTES
from jax_ascend_ops.pallas.compat import (
    ir,
    llvm,
    mgpu,
    plgpu,
    read_only_ref_type,
    tiled_layout,
)

_LINE_BYTES = 128  # The width of a swizzled tile, which has 8 rows.
_COPY_LANES = _LINE_BYTES // GPU_VECTOR_BYTES  # Threads that share a row in `start_row_copies`.
_LOAD_LANES = 4  # The same in `load_bytes`.


def copy_layout() -> Any:
    """The layout of the row numbers that `start_row_copies` takes."""
    return tiled_layout(((16, 64), (4, 64), (8,)), (-5,), (-3, -2)).reduce(1)


def byte_layout() -> Any:
    """The layout of the result of `load_bytes`. Its `reduce(1)` is that of the row numbers.

    A thread loads 16 bytes, and holds them as two vectors. Once these are widened to 16 bits, a
    warp stores each to swizzled shared memory without bank conflicts.
    """
    return tiled_layout(((32, 64), (8, 64), (16,), (8,)), (-6,), (-4, -3))


def start_row_copies(
    source: jax.Ref, rows: jax.Array, target: jax.Ref, column: int, *, interpret: bool
) -> None:
    """Starts to copy `source[rows]` to the columns of `target` from `column` on, by `cp.async`.

    Args:
        source: 16-bit floats [any, width], where 64 divides the width and `column`.
        rows: int32 [64] in `copy_layout`.
        target: [64, at least column + width], in shared memory with a swizzle of 128 bytes.
    """
    width, line = source.shape[1], _LINE_BYTES // 2
    if interpret:
        target[:, column : column + width] = _take(source, rows)
        return
    swizzle = plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(_LINE_BYTES)

    @plgpu.inline_mgpu(arg_types=(read_only_ref_type(), copy_layout(), plgpu.RefType(swizzle)))
    def start(_: Any, source: Any, rows: Any, target: Any) -> None:
        (eight_rows, next_line, *_), _ = target.type.get_strides_and_offset()
        first_row, lane = _thread_position(_COPY_LANES)
        # The swizzle permutes the vectors of a line by the row's number within its tile.
        vector = lane ^ (first_row % 8)
        offset = first_row // 8 * (2 * eight_rows) + first_row % 8 * _LINE_BYTES + vector * 16
        to = inline.address(target, 32) + offset
        for step, row in enumerate(inline.own_words(rows)):
            origin = inline.row_address(source, row.max(0), lane * GPU_VECTOR_BYTES)
            size = (row >= 0).select(inline.constant(GPU_VECTOR_BYTES), inline.constant(0))
            for k in range(width // line):
                place = 2 * (2 * step * eight_rows + (column // line + k) * next_line)
                copy = f"cp.async.cg.shared.global [$0+{place}], [$1+{k * _LINE_BYTES}], 16, $2;"
                inline.ptx(copy, "r,l,r", to, origin, size)

    start(source, rows, target)


def wait_for_row_copies(*, interpret: bool) -> None:
    """Waits for the copies that each thread started. wgmma sees them after `plgpu.commit_smem`."""
    if not interpret:
        plgpu.inline_mgpu()(lambda _: inline.ptx("cp.async.wait_all;", ""))()


def load_bytes(source: jax.Ref, rows: jax.Array, column: int, *, interpret: bool) -> jax.Array:
    """`source[rows, column : column + 64]` of uint8, in `byte_layout`, from 16-byte boundaries."""
    width = _LOAD_LANES * GPU_VECTOR_BYTES
    if interpret:
        return _take(source, rows)[:, column : column + width]
    layout, shape = byte_layout(), (rows.shape[0], width)

    @plgpu.inline_mgpu(
        arg_types=(read_only_ref_type(), layout.reduce(1)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.uint8, layout),
    )
    def load(_: Any, source: Any, rows: Any) -> Any:
        offset = _thread_position(_LOAD_LANES)[1] * GPU_VECTOR_BYTES
        eight_bytes = ir.VectorType.get((8,), source.type.element_type)
        registers = [
            mgpu.utils.bitcast(half, eight_bytes)
            for row in inline.own_words(rows)
            for half in _load_or_zero(source, row, offset, column, words=2, bits=64)
        ]
        return inline.fragments(registers, shape, layout, is_signed=False)

    return load(source, rows)


def load_floats(source: jax.Ref, rows: jax.Array, column: int, *, interpret: bool) -> jax.Array:
    """`source[rows, column]` of float32. It has the layout of `rows`, `byte_layout().reduce(1)`."""
    if interpret:
        return _take(source, rows)[:, column]
    layout, shape = byte_layout().reduce(1), rows.shape

    @plgpu.inline_mgpu(
        arg_types=(read_only_ref_type(), layout),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout),
    )
    def load(_: Any, source: Any, rows: Any) -> Any:
        one_float = ir.VectorType.get((1,), source.type.element_type)
        registers = [
            mgpu.utils.bitcast(word, one_float)
            for row in inline.own_words(rows)
            for word in _load_or_zero(source, row, inline.constant(0), 4 * column, words=1, bits=32)
        ]
        return inline.fragments(registers, shape, layout, is_signed=None)

    return load(source, rows)


def _take(source: jax.Ref, rows: jax.Array) -> jax.Array:
    """The interpreter's gather. A row past the end gives NaN, as floats and as E4M3 codes."""
    taken = source[...].at[jnp.maximum(rows, 0)].get(mode="fill")
    return jnp.where(rows[:, None] >= 0, taken, 0)


def _thread_position(lanes: int) -> tuple[Any, Any]:
    """A thread's first row, and its place among the `lanes` threads that share each of its rows."""
    thread = inline.scalar(mgpu.utils.thread_idx()) & (GPU_THREADS - 1)
    return thread // lanes, thread & (lanes - 1)


def _load_or_zero(
    source: Any, row: Any, offset: Any, start: int, *, words: int, bits: int
) -> list[Any]:
    """Loads integers from byte `start + offset` of a row, without waiting for them."""
    word, names = ir.IntegerType.get_signless(bits), [f"${k}" for k in range(words)]
    kind, targets = (f"v{words}.b{bits}", f"{{{', '.join(names)}}}") if words > 1 else ("b32", "$0")
    loaded = inline.ptx(
        f"{{ .reg .pred kept; setp.ge.s32 kept, ${words}, 0; "
        + "".join(f"mov.b{bits} {name}, 0; " for name in names)
        + f"@kept ld.global.nc.{kind} {targets}, [${words + 1}+{start}]; }}",
        ("=&l," if bits == 64 else "=&r,") * words + "r,l",
        row,
        inline.row_address(source, row, offset),
        result=llvm.StructType.get_literal([word] * words) if words > 1 else word,
    )
    return [llvm.extractvalue(word, loaded, [k]) for k in range(words)] if words > 1 else [loaded]
