"""A matrix product whose sums stay in registers, and the loop over its tiles.

Each element is summed in the order of the inner axis, floats with fused multiply-adds. So the
shape of a tile, which suits the processor, never changes a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Primitive

from jax_ascend_ops.pallas.backends.cpu import byte_products, host, loops, memory
from jax_ascend_ops.pallas.backends.cpu.ir import F32, I32, I64, Builder, Value, integer, type_of
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.backends.cpu.memory import Window
from jax_ascend_ops.pallas.tiling import Declined, ceil_div

_UNROLL = 4
_State = TypeVar("_State")


class RegisterTile(NamedTuple):
    """The part of a product that one call of `multiply` should compute."""

    rows: int
    columns: int

    @classmethod
    def for_columns(cls, columns: int) -> "RegisterTile":
        """For a result with so many columns. The tile's are a power of two, which may be more.

        Its sums fill 12 of AVX2's 16 registers or 24 of AVX-512's 32, and its rows divide 12.
        """
        lanes = 16 if host.has_512_bit_vectors() else 8
        columns = min(1 << (columns - 1).bit_length(), 2 * lanes)
        return cls(6 if columns > lanes == 8 else 12, columns)

    def __repr__(self) -> str:
        return f"{self.rows} x {self.columns}"


def fold_row_tiles(
    tile: RegisterTile, rows: int, body: Callable[[Any, int, _State], _State], state: _State
) -> _State:
    """Runs `state = body(first row, number of rows, state)` for tiles that cover `rows` in order.

    The tiles are as even as possible, since one of few rows would wait for its own sums.
    """
    count = ceil_div(rows, tile.rows)
    size, larger = divmod(rows, count)
    if larger:
        state = loops.fold(0, larger, lambda n, s: body(n * (size + 1), size + 1, s), state)
    return loops.fold(larger, count, lambda n, s: body(n * size + larger, size, s), state)


def multiply(
    a: Any,
    b: Any,
    stop: Index | None = None,
    *,
    start: Index = 0,
    transpose_a: bool = False,
    of_bytes: bool = False,
) -> list[jax.Array]:
    """The rows of `a[:, start:stop] @ b[start:stop]`, as vectors.

    Both operands are float32, or both are int32. An int32 holds two int16 that are neighbours along
    the inner axis, since processors multiply such pairs in one instruction. The sums are int32.

    Args:
        a: A `ref.at[...]` of shape [rows, K], or [K, rows] with `transpose_a`.
        b: A `ref.at[...]` of shape [K, columns], whose rows are contiguous.
        start, stop: The part of the inner axis to sum over. They are clipped to it.
        of_bytes: Whether an int32 holds four bytes instead: uint8 in `a`, and int8 in `b`.
    """
    (inner, rows), (b_inner, columns) = a.shape[:: 1 if transpose_a else -1], b.shape
    if a.dtype not in (F32, I32) or (a.dtype, inner) != (b.dtype, b_inner):
        raise Declined(f"the CPU compiler cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape}")
    indices, tree = jax.tree.flatten((a.transforms, b.transforms))
    limits = start, inner if stop is None else stop
    return product_p.bind(
        a.ref,
        b.ref,
        *(np.int32(x) if isinstance(x, int) else x for x in limits),
        *indices,
        tree=tree,
        tile=(rows, columns),
        transpose_a=transpose_a,
        of_bytes=of_bytes,
    )


product_p = Primitive("cpu_product")
product_p.multiple_results = True
product_p.def_abstract_eval(
    lambda a, *_, tile, **__: [jax.core.ShapedArray(tile[1:], a.dtype)] * tile[0]
)


def _multiply_add(builder: Builder, x: Value, y: Value, total: Value, of_bytes: bool) -> Value:
    if x.dtype == F32:
        return builder.intrinsic("fmuladd", x, y, total)
    if of_bytes:
        return byte_products.add(builder, total, x, y)
    # LLVM recognises this form as x86's pmaddwd, or together with the last sum as VNNI's vpdpwssd.
    halves = np.dtype(np.int16), 2 * x.lanes
    x, y = (builder.value(*halves, f"bitcast {each} to {type_of(*halves)}") for each in (x, y))
    products = builder.binary("mul", builder.cast("sext", x, I32), builder.cast("sext", y, I32))
    even, odd = (builder.shuffle(products, np.arange(k, products.lanes, 2)) for k in (0, 1))
    return builder.binary("add", total, builder.binary("add", even, odd))


def emit(
    builder: Builder,
    a: Window,
    b: Window,
    start: Value,
    stop: Value,
    *,
    transpose_a: bool,
    of_bytes: bool,
) -> list[Value]:
    """Each step loads a row of b, and multiplies it by one element from each row of a."""
    (inner, columns), order = b.shape, slice(None, None, 1 if transpose_a else -1)
    (_, rows), (inner_stride, row_stride) = a.shape[order], a.strides[order]

    def load(window: Window, step: Value, stride: int, offset: int) -> Value:
        distance = builder.binary("mul", step, integer(stride))
        distance = builder.binary("add", distance, integer(offset))
        return memory.load(builder, memory.moved(builder, window, distance))

    element = Window(a.pointer, a.dtype, (), (), a.name)
    b_row = Window(b.pointer, b.dtype, b.shape[1:], b.strides[1:], b.name)

    def run(unroll: int, carry: Sequence[Value]) -> list[Value]:
        """Takes `unroll` steps at a time, while so many remain. The carry is (step, *sums)."""

        def body(carry: list[Value]) -> list[Value]:
            step, *sums = carry
            for k in range(unroll):
                right = load(b_row, step, b.strides[0], k * b.strides[0])
                for row in range(rows):
                    left = load(element, step, inner_stride, k * inner_stride + row * row_stride)
                    left = builder.shuffle(left, np.zeros(columns, int))
                    sums[row] = _multiply_add(builder, left, right, sums[row], of_bytes)
            return [builder.binary("add", step, integer(unroll)), *sums]

        last = builder.binary("sub", stop, integer(unroll))
        return builder.while_loop(carry, lambda x: builder.compare("icmp sle", x[0], last), body)

    start, stop = (
        builder.intrinsic("umin", builder.cast("zext", x, I64), integer(inner))
        for x in (start, stop)
    )
    zeros = [builder.constant(np.zeros(columns, a.dtype))] * rows
    # LLVM would reorder unrolled sums of integers, and run out of registers.
    return run(1, run(_UNROLL, [start, *zeros]) if a.dtype == F32 else [start, *zeros])[1:]
