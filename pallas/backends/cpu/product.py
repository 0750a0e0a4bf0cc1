"""A float32 matrix product whose sums stay in registers, and the loop over its tiles.

Each element is summed in the order of the inner axis, with fused multiply-adds. So the shape of a
tile, which suits the processor, never changes a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Primitive

from jax_ascend_ops.pallas.backends.cpu import host, loops, memory
from jax_ascend_ops.pallas.backends.cpu.ir import F32, I64, Builder, Value, integer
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
    a: Any, b: Any, depth: Index | None = None, *, transpose_a: bool = False
) -> list[jax.Array]:
    """The rows of `a[:, :depth] @ b[:depth]`, as vectors.

    Args:
        a: A float32 `ref.at[...]` of shape [rows, K], or [K, rows] with `transpose_a`.
        b: A float32 `ref.at[...]` of shape [K, columns], whose rows are contiguous.
        depth: How much of the inner axis to sum over. It defaults to K, and is at most that.
    """
    (inner, rows), (b_inner, columns) = a.shape[:: 1 if transpose_a else -1], b.shape
    if (a.dtype, b.dtype, inner) != (F32, F32, b_inner):
        raise Declined(f"the CPU compiler cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape}")
    indices, tree = jax.tree.flatten((a.transforms, b.transforms))
    depth = inner if depth is None else depth
    return product_p.bind(
        a.ref,
        b.ref,
        np.int32(depth) if isinstance(depth, int) else depth,
        *indices,
        tree=tree,
        tile=(rows, columns),
        transpose_a=transpose_a,
    )


product_p = Primitive("cpu_product")
product_p.multiple_results = True
product_p.def_abstract_eval(lambda *_, tile, **__: [jax.core.ShapedArray(tile[1:], F32)] * tile[0])


def emit(builder: Builder, a: Window, b: Window, depth: Value, *, transpose_a: bool) -> list[Value]:
    """Each step loads a row of b, and multiplies it by one element from each row of a."""
    (inner, columns), order = b.shape, slice(None, None, 1 if transpose_a else -1)
    (_, rows), (inner_stride, row_stride) = a.shape[order], a.strides[order]

    def at(window: Window, step: Value, stride: int, offset: int) -> Window:
        distance = builder.binary(
            "add", builder.binary("mul", step, integer(stride)), integer(offset)
        )
        return memory.moved(builder, window, distance)

    element = Window(a.pointer, F32, (), (), a.name)
    b_row = Window(b.pointer, F32, b.shape[1:], b.strides[1:], b.name)

    def run(start: Value, stop: Value, unroll: int, sums: Sequence[Value]) -> list[Value]:
        def body(carry: list[Value]) -> list[Value]:
            step, *sums = carry
            for k in range(unroll):
                right = memory.load(builder, at(b_row, step, b.strides[0], k * b.strides[0]))
                for row in range(rows):
                    offset = k * inner_stride + row * row_stride
                    left = memory.load(builder, at(element, step, inner_stride, offset))
                    left = builder.shuffle(left, np.zeros(columns, int))
                    sums[row] = builder.intrinsic("fmuladd", left, right, sums[row])
            return [builder.binary("add", step, integer(unroll)), *sums]

        return builder.while_loop(
            [start, *sums], lambda carry: builder.compare("icmp slt", carry[0], stop), body
        )

    stop = builder.intrinsic("umin", builder.cast("zext", depth, I64), integer(inner))
    zeros = [builder.constant(np.zeros(columns, F32))] * rows
    step, *sums = run(integer(0), builder.binary("and", stop, integer(-_UNROLL)), _UNROLL, zeros)
    return run(step, stop, 1, sums)[1:]
