"""Kernels that are written for one thread, as in CUDA.

An array [128] holds one scalar of each thread of the block, and a tile [128, n] one vector of each.
A group is a power of two of consecutive threads within a warp, its lanes, which work on one row.
Each use of `inline_mgpu` has a plain twin for the interpreter.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu import inline
from jax_ascend_ops.pallas.backends.gpu.layouts import spread, tile_layout
from jax_ascend_ops.pallas.backends.gpu.rows import load_rows, store_rows
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_WARP
from jax_ascend_ops.pallas.compat import arith, ir, llvm, mgpu, plgpu

_SHAPE = (GPU_THREADS,)


@functools.cache
def vector_layout(vector: int) -> Any:
    """The layout of a tile [128, n] that each thread holds in vectors of this length."""
    return tile_layout((GPU_THREADS, 1), vector)


@functools.cache
def _scalar_layout() -> Any:
    return vector_layout(1).reduce(1)


def in_threads(x: jax.Array) -> jax.Array:
    """Gives an array [128] or a tile its layout, which Mosaic cannot infer for a constant."""
    return plgpu.layout_cast(x, _scalar_layout() if x.ndim == 1 else vector_layout(x.shape[1]))


def widen(x: jax.Array, vector: int) -> jax.Array:
    """The tile in which each thread repeats its scalar."""
    return spread(x, (0,), (GPU_THREADS, vector), vector_layout(vector))


def element_numbers(vector: int) -> jax.Array:
    """The tile in which each thread counts from 0."""
    return in_threads(lax.broadcasted_iota(jnp.int32, (GPU_THREADS, vector), 1))


def thread_numbers() -> jax.Array:
    return in_threads(lax.iota(jnp.int32, GPU_THREADS))


def to_float32(x: jax.Array, *, interpret: bool) -> jax.Array:
    """`x.astype(float32)`. Mosaic's own takes two instructions for every second bfloat16."""
    if interpret or x.dtype != jnp.bfloat16:
        return x.astype(jnp.float32)
    shape, layout = x.shape, vector_layout(x.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.int32, layout)
    )
    def convert(_: Any, x: Any) -> Any:
        words = ir.VectorType.get((shape[1] // 2,), inline.integer(32))
        pairs = map(inline.scalar, inline.elements_of(llvm.bitcast(words, x.registers.item())))
        bits = [half.registers.item() for pair in pairs for half in (pair << 16, pair & -(2**16))]
        return inline.fragments([inline.vector_of(bits)], shape, layout, is_signed=True)

    return lax.bitcast_convert_type(convert(x), jnp.float32)


def unpack_codes(word: jax.Array, count: int, *, interpret: bool) -> jax.Array:
    """The float32 tile of the `count` unsigned integers in each thread's word, lowest first.

    A GPU converts integers at a fraction of the rate at which it subtracts. So a code, left where
    it is in its half of the word, gets the exponent at which its lowest bit is worth 1. That power
    of two is then subtracted.
    """
    bits, shape, layout = 32 // count, (GPU_THREADS, count), vector_layout(count)
    if interpret:
        codes = (word[:, None] >> element_numbers(count) * bits) & (2**bits - 1)
        return codes.astype(jnp.float32)

    def convert(half: Any, place: int) -> Any:
        mask, power = (2**bits - 1) << place, np.float32(2 ** (23 - place))
        # Left to itself, the compiler takes two instructions for `half & mask | power`.
        text = f"lop3.b32 $0, $1, {mask}, {power.view(np.int32)}, 0xEA;"
        total = inline.ptx(text, "=f,r", half, result=ir.F32Type.get())
        return arith.subf(total, mgpu.c(float(power), total.type))

    @plgpu.inline_mgpu(
        arg_types=(_scalar_layout(),),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout),
    )
    def unpack(_: Any, word: Any) -> Any:
        (low,) = inline.own_words(word)
        codes = [convert(half, place) for half in (low, low >> 16) for place in range(0, 16, bits)]
        return inline.fragments([inline.vector_of(codes)], shape, layout, is_signed=None)

    return unpack(word)


@dataclasses.dataclass(frozen=True)
class Groups:
    """A block's threads, in groups of `lanes`."""

    lanes: int
    interpret: bool

    @property
    def alone(self) -> "Groups":
        """The same threads, each in a group of its own."""
        return Groups(1, self.interpret)

    def load(
        self, source: jax.Ref, rows: jax.Array, columns: jax.Array | int, vector: int, **how: Any
    ) -> jax.Array:
        """Each thread's vector at its row and column. `load_rows` takes the keywords."""
        layout = vector_layout(vector)
        return load_rows(source, rows, columns, vector, layout, interpret=self.interpret, **how)

    def load_scalar(self, source: jax.Ref, rows: jax.Array) -> jax.Array:
        """`source[rows, 0]` of a 32-bit dtype, or zero for a row outside the source."""
        return self.elements(self.load(source, rows, 0, 1))[0]

    def store(
        self, target: jax.Ref, rows: jax.Array, columns: jax.Array | int, tile: jax.Array
    ) -> None:
        """Stores each thread's vector. A group's vectors must be consecutive, in the same row."""
        layout = vector_layout(tile.shape[1])
        if self.interpret:  # Each store is slow there, so one serves a whole group.
            rows, columns = (jnp.broadcast_to(x, _SHAPE)[:: self.lanes] for x in (rows, columns))
            tile = tile.reshape(rows.size, -1)
        store_rows(target, rows, columns, tile, layout, interpret=self.interpret)

    def elements(self, tile: jax.Array) -> list[jax.Array]:
        """The columns of a 32-bit tile."""
        vector, dtype = tile.shape[1], tile.dtype
        if self.interpret:
            return list(tile.T)
        column = plgpu.ShapeDtypeStruct(_SHAPE, dtype, _scalar_layout())

        @plgpu.inline_mgpu(arg_types=(vector_layout(vector),), return_type=[column] * vector)
        def split(_: Any, tile: Any) -> list[Any]:
            register = tile.registers.item()
            pieces = (mgpu.utils.vector_slice(register, slice(k, k + 1)) for k in range(vector))
            return [_scalars(piece, dtype) for piece in pieces]

        return split(tile)

    def from_lane(self, x: jax.Array, lane: int) -> jax.Array:
        """The 32-bit scalar of that lane of each thread's group."""
        if self.lanes == 1:
            return x
        if self.interpret:
            return jnp.repeat(x[lane :: self.lanes], self.lanes)
        return _shuffle(x, "idx", lane, self.lanes)

    def deal(self, first: jax.Array, count: int) -> list[jax.Array]:
        """Each lane's share of the `count` integers from `first` on, a power of two of them.

        If there are more lanes than integers, the others repeat the first lanes' shares.
        """
        sharers = min(self.lanes, count)
        return [first + (thread_numbers() & (sharers - 1)) + k for k in range(0, count, sharers)]

    def collect(self, shares: list[Any], count: int) -> list[Any]:
        """Gives all lanes, in order, the `count` pytrees of scalars made from what was dealt."""
        return [
            jax.tree.map(functools.partial(self.from_lane, lane=lane), share)
            for share in shares
            for lane in range(min(self.lanes, count))
        ]

    def reduce(self, combine: Callable[[Any, Any], Any], scalars: Any, lanes: int) -> Any:
        """Combines the 32-bit scalars of each `lanes` consecutive threads. Takes a pytree."""
        for bit in range(lanes.bit_length() - 1):
            others = jax.tree.map(functools.partial(self._from_partner, bit), scalars)
            scalars = combine(scalars, others)
        return scalars

    def steps_of_warp(self, items: jax.Array, per_step: int = 1) -> jax.Array:
        """The scalar trip count of a loop in which each group has so many items to get through.

        It is the most that a group of the warp needs, so the loop may hold shuffles but no barrier.
        The interpreter has one count for the whole block.
        """
        steps = lax.div(items + (per_step - 1), np.int32(per_step))
        if self.interpret:
            return steps.max()
        for bit in range(self.lanes.bit_length() - 1, GPU_WARP.bit_length() - 1):
            steps = jnp.maximum(steps, self._from_partner(bit, steps))
        count = plgpu.ShapeDtypeStruct((), jnp.int32, plgpu.Layout.WG_SPLAT(()))

        @plgpu.inline_mgpu(arg_types=(_scalar_layout(),), return_type=count)
        def own_scalar(_: Any, steps: Any) -> Any:
            return inline.own_words(steps)[0]

        # A shuffle tells ptxas that the lanes agree, which spares each later one a check.
        return own_scalar(_shuffle(steps, "idx", 0, GPU_WARP))

    def _from_partner(self, bit: int, x: jax.Array) -> jax.Array:
        """The scalar of the thread whose number differs in that bit."""
        if self.interpret:
            return x[thread_numbers() ^ (1 << bit)]
        return _shuffle(x, "bfly", 1 << bit, GPU_WARP)


def _shuffle(x: jax.Array, mode: str, operand: int, lanes: int) -> jax.Array:
    dtype = x.dtype
    result = plgpu.ShapeDtypeStruct(_SHAPE, dtype, _scalar_layout())
    # The high byte masks the bits of a lane's number that name its group.
    bounds = ((GPU_WARP - lanes) << 8) | (GPU_WARP - 1)

    @plgpu.inline_mgpu(arg_types=(_scalar_layout(),), return_type=result)
    def shuffle(_: Any, x: Any) -> Any:
        text = f"shfl.sync.{mode}.b32 $0, $1, {operand}, {bounds}, -1;"
        word = inline.ptx(text, "=r,r", *inline.own_words(x), result=inline.integer(32))
        one_element = ir.VectorType.get((1,), mgpu.utils.dtype_to_ir_type(dtype))
        return _scalars(llvm.bitcast(one_element, word), dtype)

    return shuffle(in_threads(x))


def _scalars(register: Any, dtype: np.dtype) -> Any:
    is_signed = mgpu.utils.is_signed(dtype)
    return inline.fragments([register], _SHAPE, _scalar_layout(), is_signed=is_signed)
