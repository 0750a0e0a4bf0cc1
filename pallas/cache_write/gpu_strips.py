"""The loads and stores of the GPU's cache write that Pallas cannot say.

A strip is a tile [128, n] with a vector for each thread, as in `backends.gpu.lanes`. The vectors of
a group of lanes are consecutive in their row, and so are the strips of a list. Each function has a
plain twin for the interpreter, which takes a list in one access, because each is slow to compile.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.gpu import inline
from jax_ascend_ops.pallas.backends.gpu.lanes import Groups, thread_numbers, vector_layout
from jax_ascend_ops.pallas.backends.gpu.rows import load_rows, store_rows
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.cache_write.tiling import GPU_LANE_ELEMENTS
from jax_ascend_ops.pallas.compat import arith, plgpu, read_only_ref_type


def load_strips(
    threads: Groups, source: jax.Ref, rows: jax.Array, column: jax.Array | int, count: int
) -> list[jax.Array]:
    """`count` strips from `column` on. A row past the end of the source is read as its last."""
    vector = GPU_LANE_ELEMENTS
    if not threads.interpret:
        at, views = _places(threads, source, column, count, vector)
        return [threads.load(view, rows, at, vector, may_skip=False) for view in views]
    where = rows[:: threads.lanes], column, count * threads.lanes * vector
    loaded = load_rows(source, *where, None, interpret=True, may_skip=False)
    return [strip.reshape(GPU_THREADS, vector) for strip in jnp.split(loaded, count, axis=1)]


def look_up(table: jax.Ref, indices: jax.Array, *, interpret: bool) -> jax.Array:
    """`table[indices]` as int32, for a uint8 vector in global memory that has every index."""
    if interpret:
        return table[...][indices].astype(jnp.int32)
    shape, layout = indices.shape, vector_layout(indices.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(read_only_ref_type(), layout),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.int32, layout),
    )
    def load(_: Any, table: Any, indices: Any) -> Any:
        start, entries = inline.address(table, 64), []
        for index in inline.elements_of(indices.registers.item()):
            address = start + inline.scalar(arith.extui(inline.integer(64), index))
            text = "ld.global.nc.u8 $0, [$1];"
            entries.append(inline.ptx(text, "=r,l", address, result=inline.integer(32)))
        return inline.fragments([inline.vector_of(entries)], shape, layout, is_signed=True)

    return load(table, indices)


def store_codes(
    threads: Groups,
    target: jax.Ref,
    rows: jax.Array,
    column: jax.Array | int,
    strips: Sequence[jax.Array],
    codes_per_byte: int,
) -> None:
    """Stores the low byte of each code from `column` on, in accesses that the rows are aligned for.

    With two codes for each byte, their low bytes must be below 16. The first takes the low half.
    """
    if threads.interpret:
        rows = rows[:: threads.lanes]
        codes = jnp.hstack([strip.reshape(rows.size, -1) for strip in strips])
        packed = codes if codes_per_byte == 1 else codes[:, ::2] + 16 * codes[:, 1::2]
        store_rows(target, rows, column, packed.astype(jnp.uint8), None, interpret=True)
        return
    shape = GPU_THREADS, GPU_LANE_ELEMENTS // codes_per_byte
    access = math.gcd(shape[1], target.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(vector_layout(GPU_LANE_ELEMENTS),),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.uint8, vector_layout(access)),
    )
    def pack(_: Any, codes: Any) -> Any:
        packed = inline.elements_of(codes.registers.item())
        if codes_per_byte == 2:
            pairs = zip(*(map(inline.scalar, packed[k::2]) for k in (0, 1)), strict=True)
            packed = [(low + high * 16).registers.item() for low, high in pairs]
        if codes.mlir_dtype != inline.integer(8):
            packed = [arith.trunci(inline.integer(8), each) for each in packed]
        vectors = [
            inline.vector_of(packed[at : at + access]) for at in range(0, len(packed), access)
        ]
        return inline.fragments(vectors, shape, vector_layout(access), is_signed=False)

    at, views = _places(threads, target, column, len(strips), shape[1])
    for codes, view in zip(strips, views, strict=True):
        store_rows(view, rows, at, pack(codes), vector_layout(access), interpret=False)


def _places(
    threads: Groups, matrix: jax.Ref, column: jax.Array | int, count: int, vector: int
) -> tuple[jax.Array, list[Any]]:
    """The column of a thread's first vector, and for each strip a view that has its vector there.

    With views, the accesses share one address and differ by constants, which cost nothing.
    """
    first = (thread_numbers() & (threads.lanes - 1)) * vector + column
    return first, [matrix.at[:, number * threads.lanes * vector :] for number in range(count)]
