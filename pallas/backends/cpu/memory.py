"""Refs: the address of a window, its loads and stores, and the checked mode's bounds tests."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ascend_ops.pallas.backends.cpu import elementwise
from jax_ascend_ops.pallas.backends.cpu.ir import BOOL, I64, Builder, Value, integer, type_of
from jax_ascend_ops.pallas.tiling import Declined

CACHE_LINE_BYTES = 64
_BYTE = np.dtype(np.uint8)  # XLA stores a bool as one


@dataclasses.dataclass(frozen=True)
class Window:
    """A Ref, or a strided part of one.

    Attributes:
        pointer: The register that holds the `i8*` to its first element.
        strides: In bytes.
        name: What the checked mode calls it in an error.
    """

    pointer: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    name: str

    @classmethod
    def whole(cls, pointer: str, array_type: jax.ShapeDtypeStruct, name: str) -> "Window":
        """A buffer in row-major order."""
        dtype, shape = np.dtype(array_type.dtype), tuple(array_type.shape)
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        return cls(pointer, dtype, shape, tuple(strides), f"{name}, {dtype}{list(shape)}")


def sub_window(b: Builder, window: Window, indexers: Sequence[Any], *, checked: bool) -> Window:
    """Applies a Ref's indexers, whose traced indices have been replaced by `Value`s."""
    for indexer in indexers:
        if not hasattr(indexer, "indices"):
            raise Declined(f"the CPU compiler has no {type(indexer).__name__} of a Ref")
        offset, shape, strides = integer(0), [], []
        for axis, index in enumerate(indexer.indices):
            start, span = index, 1
            if hasattr(index, "stride"):  # a pl.ds, or a slice
                if not isinstance(index.size, int):
                    raise Declined("the CPU compiler has no slice of a traced size")
                start, span = index.start, (index.size - 1) * index.stride + 1
                shape.append(index.size)
                strides.append(window.strides[axis] * index.stride)
            start = _as_index(b, start)
            if checked:
                _check(b, window, axis, start, span)
            offset = b.binary("add", offset, b.binary("mul", start, integer(window.strides[axis])))
        if tuple(shape) != tuple(indexer.get_indexer_shape()):
            raise Declined("the CPU compiler has no indexing of a Ref by an array")
        pointer = _advance(b, window.pointer, offset)
        window = Window(pointer, window.dtype, tuple(shape), tuple(strides), window.name)
    return window


def _as_index(b: Builder, index: Value | int) -> Value:
    """Addresses are computed in 64 bits, so they are right past 2³¹ elements."""
    if isinstance(index, Value) and index.lanes == 1:
        return elementwise.convert(b, index, I64)
    if isinstance(index, Value) or np.ndim(index):
        raise Declined("the CPU compiler has no indexing of a Ref by an array")
    return integer(int(index))


def _check(b: Builder, window: Window, axis: int, start: Value, span: int) -> None:
    """Makes the block return an error message unless the span lies inside the axis."""
    message = f"out-of-bounds access to {window.name}, along axis {axis}"
    # Compared without a sign, a negative start is too large.
    is_inside = b.compare("icmp ult", start, integer(max(window.shape[axis] - span + 1, 0)))
    b.return_unless(is_inside, b.message(message))


def _advance(b: Builder, pointer: str, offset: Value) -> str:
    return b.register(f"getelementptr i8, i8* {pointer}, {offset}")


def moved(b: Builder, window: Window, offset: Value) -> Window:
    """The window that lies `offset` bytes further on. Nothing checks that it is in bounds."""
    return dataclasses.replace(window, pointer=_advance(b, window.pointer, offset))


def _contiguous_runs(b: Builder, window: Window) -> tuple[list[str], int]:
    """A pointer to each run of consecutive elements, and the length of every run."""
    type_of(window.dtype, math.prod(window.shape))
    length, axes = 1, list(zip(window.shape, window.strides, strict=True))
    while axes and (axes[-1][0] == 1 or axes[-1][1] == length * window.dtype.itemsize):
        length *= axes.pop()[0]
    offsets = [0]
    for extent, stride in axes:
        offsets = [offset + step * stride for offset in offsets for step in range(extent)]
    return [_advance(b, window.pointer, integer(offset)) for offset in offsets], length


def _typed(b: Builder, pointer: str, vector: str) -> str:
    return f"{vector}* {b.register(f'bitcast i8* {pointer} to {vector}*')}, align 1"


def load(b: Builder, window: Window) -> Value:
    pointers, length = _contiguous_runs(b, window)
    stored = _BYTE if window.dtype == BOOL else window.dtype
    vector = type_of(stored, length)
    runs = [b.value(stored, length, f"load {vector}, {_typed(b, at, vector)}") for at in pointers]
    return elementwise.convert(b, b.concatenate(runs), window.dtype)


def store(b: Builder, window: Window, x: Value) -> None:
    pointers, length = _contiguous_runs(b, window)
    x = elementwise.convert(b, x, _BYTE) if x.dtype == BOOL else x
    for number, pointer in enumerate(pointers):
        run = b.shuffle(x, number * length + np.arange(length))
        b.do(f"store {run}, {_typed(b, pointer, run.type)}")


def prefetch(b: Builder, window: Window, *, is_line_aligned: bool) -> None:
    """Asks for each cache line from the window's first byte to its last."""
    steps = zip(window.shape, window.strides, strict=True)
    last = sum((extent - 1) * stride for extent, stride in steps) + window.dtype.itemsize - 1
    b.globals["declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)"] = None
    for offset in [*range(0, last + 1, CACHE_LINE_BYTES), *([] if is_line_aligned else [last])]:
        line = _advance(b, window.pointer, integer(offset))
        # The constants ask for a read of data, into every level of the cache.
        b.do(f"call void @llvm.prefetch.p0i8(i8* {line}, i32 0, i32 3, i32 1)")
