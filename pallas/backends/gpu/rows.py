"""Loads and stores the rows of a tile at rows of a matrix in global memory that an array names.

Pallas cannot say this: its vector accesses take neither indices nor masks, and it puts barriers
around each store. So both functions are a few lines of PTX, with a plain twin for the interpreter.

A row number outside the matrix is skipped. Columns must be inside it. Each vector of the layout is
one access, or several of 16 bytes, and the caller sees to it that those are aligned.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_ascend_ops.pallas.backends.gpu import inline
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_VECTOR_BYTES
from jax_ascend_ops.pallas.compat import arith, ir, llvm, mgpu, pl, plgpu, read_only_ref_type


def load_rows(
    source: jax.Ref,
    rows: jax.Array,
    columns: jax.Array | int,
    width: int,
    layout: Any,
    *,
    interpret: bool,
    may_skip: bool = True,
    dtype: DTypeLike | None = None,
    zero_if_skipped: bool = True,
    offset: int = 0,
) -> jax.Array:
    """result[r, c] = source[rows[r], columns[r] + offset + c], as [R, width] in `layout`.

    Args:
        source: A matrix that the kernel does not write to.
        rows: int32 [R], in `layout.reduce(1)`.
        columns: The same, or one column for all rows.
        may_skip: If false, no row may be negative, and one past the end is read as the last. That
            needs no predicate, which ptxas may turn into a branch around each load.
        dtype: If given, a source of bytes is read as this. `columns` still count bytes.
        zero_if_skipped: If false, a skipped row is arbitrary, which saves some instructions.
        offset: It is part of the instruction, so loads that differ only in it share an address.
    """
    dtype, shape = np.dtype(dtype or source.dtype), (rows.shape[0], width)
    if not may_skip:
        rows, zero_if_skipped = jnp.minimum(rows, source.shape[0] - 1), False
    rows, columns = _for_each_row(rows, columns, layout, interpret)
    if interpret:
        return _take(source, rows, columns + offset, width, dtype, zero_if_skipped)
    first_byte = offset * source.dtype.itemsize

    @plgpu.inline_mgpu(
        arg_types=(read_only_ref_type(), layout.reduce(1), layout.reduce(1)),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout),
    )
    def load(_: Any, source: Any, rows: Any, columns: Any) -> Any:
        size = layout.to_mgpu().vector_length * dtype.itemsize
        access = math.gcd(size, GPU_VECTOR_BYTES)
        piece = ir.VectorType.get((access // dtype.itemsize,), mgpu.utils.dtype_to_ir_type(dtype))
        registers = []
        for is_inside, start in _vectors(source, rows, columns, shape, dtype, layout):
            is_inside = is_inside if may_skip else inline.scalar(mgpu.c(1, inline.integer(1)))
            words = [
                _load(is_inside, start, first_byte + at, access, zero_if_skipped)
                for at in range(0, size, access)
            ]
            registers.append(mgpu.utils.vector_concat([llvm.bitcast(piece, x) for x in words]))
        return inline.fragments(registers, shape, layout, is_signed=mgpu.utils.is_signed(dtype))

    return load(source, rows, columns)


def store_rows(
    target: jax.Ref,
    rows: jax.Array,
    columns: jax.Array | int,
    tile: jax.Array,
    layout: Any,
    *,
    interpret: bool,
) -> None:
    """target[rows[r], columns[r] + c] = tile[r, c], with the arguments of `load_rows`.

    There is no barrier, so the kernel must not read `target`. A target of bytes takes any dtype.
    """
    rows, columns = _for_each_row(rows, columns, layout, interpret)
    if interpret:
        _put(target, rows, columns, tile)
        return
    shape, dtype = tile.shape, tile.dtype

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout.reduce(1), layout.reduce(1), layout))
    def store(_: Any, target: Any, rows: Any, columns: Any, tile: Any) -> None:
        vector = tile.layout.vector_length
        step = math.gcd(vector, GPU_VECTOR_BYTES // dtype.itemsize)
        places = _vectors(target, rows, columns, shape, dtype, layout)
        for (is_inside, start), register in zip(places, tile.registers.flat, strict=True):
            for at in range(0, vector, step):
                piece = mgpu.utils.vector_slice(register, slice(at, at + step))
                _store(is_inside, start + at * dtype.itemsize, piece, step * dtype.itemsize)

    store(target, rows, columns, plgpu.layout_cast(tile, layout))


def _for_each_row(
    rows: jax.Array, columns: jax.Array | int, layout: Any, interpret: bool
) -> list[jax.Array]:
    """Without a cast, `inline_mgpu` fails to compile if an operand folds to a constant."""
    both = jnp.broadcast_arrays(rows, jnp.int32(columns))
    return both if interpret else [plgpu.layout_cast(x, layout.reduce(1)) for x in both]


def _take(
    source: jax.Ref,
    rows: jax.Array,
    columns: jax.Array,
    width: int,
    dtype: np.dtype,
    zero_if_skipped: bool,
) -> jax.Array:
    """The interpreter's load. What the caller must not use has all bits set: NaN, as a float."""
    ratio = dtype.itemsize // source.dtype.itemsize
    bits = lax.bitcast_convert_type(source[...], np.dtype(f"uint{8 * source.dtype.itemsize}"))
    at = rows[:, None], columns[:, None] + lax.iota(jnp.int32, width * ratio)[None]
    taken = bits.at[at].get(mode="fill", wrap_negative_indices=False)
    if zero_if_skipped:
        taken = jnp.where(_is_inside(source, rows)[:, None], taken, 0)
    return lax.bitcast_convert_type(taken.reshape(-1, width, ratio) if ratio > 1 else taken, dtype)


def _put(target: jax.Ref, rows: jax.Array, columns: jax.Array, tile: jax.Array) -> None:
    """The interpreter's store. It goes row by row, so that races and bounds are checked."""
    tile = lax.bitcast_convert_type(tile, target.dtype).reshape(rows.size, -1)

    @pl.loop(np.int32(0), np.int32(rows.size))
    def _(number: jax.Array) -> None:
        row, column, values = (x[number] for x in (rows, columns, tile))

        @pl.when(_is_inside(target, row))
        def _() -> None:
            target[row, pl.ds(column, values.size)] = values


def _is_inside(matrix: jax.Ref, rows: jax.Array) -> jax.Array:
    return (rows >= 0) & (rows < matrix.shape[0])


def _vectors(
    matrix: Any, rows: Any, columns: Any, shape: tuple[int, ...], dtype: np.dtype, layout: Any
) -> Iterator[tuple[Any, Any]]:
    """For each of a thread's vectors: whether its row is in the matrix, and its address there."""
    form, int32 = layout.to_mgpu(), inline.integer(32)
    rows, columns = (x.broadcast_in_dim(shape, (0,), form).registers.flat for x in (rows, columns))
    zero, limit = mgpu.c(0, int32), mgpu.c(matrix.type.shape[0], int32)
    for (_, within), *vectors in zip(form.thread_idxs(shape), rows, columns, strict=True):
        row, column = (llvm.extractelement(vector, zero) for vector in vectors)
        offset = inline.scalar(column) * (matrix.type.element_type.width // 8)
        offset += inline.scalar(arith.index_castui(int32, within)) * dtype.itemsize
        is_inside = arith.cmpi(arith.CmpIPredicate.ult, row, limit)
        yield inline.scalar(is_inside), inline.row_address(matrix, inline.scalar(row), offset)


def _access(size: int, first: int) -> tuple[str, list[str], str, int]:
    """For so many bytes: PTX's type, operands numbered from `first`, their constraint and bits."""
    names = [f"${first + k}" for k in range(max(size // 4, 1))]
    kind = f"v{len(names)}.b32" if size > 4 else f"b{8 * size}"
    return (kind, names, "r", 32) if size >= 4 else (kind, names, "h", 16)


def _load(condition: Any, address: Any, offset: int, size: int, or_zero: bool) -> Any:
    """A vector of integers that holds `size` bytes. The load is predicated, and does not branch."""
    kind, names, letter, bits = _access(size, 0)
    count, word = len(names), inline.integer(bits)
    zeros = "".join(f"mov.b{bits} {name}, 0; " for name in names if or_zero)
    loaded = inline.ptx(
        f"{zeros}@${count} ld.global.nc.{kind} {{{', '.join(names)}}}, [${count + 1}+{offset}];",
        f"=&{letter}," * count + "b,l",
        condition,
        address,
        result=llvm.StructType.get_literal([word] * count) if count > 1 else word,
    )
    words = [llvm.extractvalue(word, loaded, [k]) for k in range(count)] if count > 1 else [loaded]
    if size == 1:
        words = [arith.trunci(inline.integer(8), loaded)]
    return inline.vector_of(words)


def _store(condition: Any, address: Any, vector: Any, size: int) -> None:
    kind, names, letter, bits = _access(size, 2)
    packed = llvm.bitcast(
        ir.VectorType.get((len(names),), inline.integer(min(bits, 8 * size))), vector
    )
    words = inline.elements_of(packed)
    if size == 1:
        words = [arith.extui(inline.integer(16), words[0])]
    inline.ptx(
        f"@$0 st.global.{kind} [$1], {{{', '.join(names)}}};",
        "b,l" + f",{letter}" * len(names),
        condition,
        address,
        *map(inline.scalar, words),
    )
