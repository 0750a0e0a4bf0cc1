"""Writes LLVM IR as text.

llvmlite's own builder follows a pointer setting of the whole process, which numba also uses. Text
with typed pointers is read by every supported LLVM, whatever that setting is.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jax_ascend_ops.pallas.tiling import Declined, round_up

BOOL, I32, I64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
F16, BF16 = np.dtype(np.float16), np.dtype(jnp.bfloat16)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)

# A vector that outgrows the registers lives on the stack of a pool thread, and compiles slowly.
MAX_LANES = 256

# 16-bit floats are held as their bits, and are widened to float32 for arithmetic.
_ELEMENT_TYPES = {BOOL: "i1", F16: "i16", BF16: "i16", F32: "float", F64: "double"} | {
    np.dtype(f"{sign}int{bits}"): f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
DTYPES = tuple(_ELEMENT_TYPES)


def is_float(dtype: np.dtype) -> bool:
    return dtype in (F16, BF16, F32, F64)


def unsigned(dtype: np.dtype) -> np.dtype:
    """The unsigned integer as wide as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")


def vector_of(element: str, lanes: int) -> str:
    """One lane is a plain scalar, which LLVM optimises better than a vector of one."""
    if not 0 < lanes <= MAX_LANES:
        raise Declined(f"the CPU compiler holds arrays of 1 to {MAX_LANES} elements; got {lanes}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype not in _ELEMENT_TYPES:
        raise Declined(f"the CPU compiler has no dtype {dtype}")
    return vector_of(_ELEMENT_TYPES[dtype], lanes)


class Value(NamedTuple):
    """A register or a constant that holds an array in row-major order. Prints as an operand."""

    name: str
    dtype: np.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it, such as v8f32."""
        element = {F32: "f32", F64: "f64"}.get(self.dtype) or type_of(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def integer(number: int, dtype: np.dtype = I64) -> Value:
    return Value(str(number), dtype)


class Builder:
    """Collects the instructions of one function.

    Attributes:
        globals: The declarations and constants that the function needs, in order of first use.
        stack_bytes: What `allocate` has reserved so far.
        heap_bytes: Likewise for `allocate_on_heap`.
        contracts: Whether a float product may be fused with the sum that follows it.
    """

    def __init__(self, *, contracts: bool = False) -> None:
        self.contracts = contracts
        self.globals: dict[str, None] = {}
        self.stack_bytes = self.heap_bytes = 0
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._splatted: dict[str, Value] = {}  # the scalar in every lane of a register
        self._block = "entry"

    def text(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._lines])

    def do(self, instruction: str) -> None:
        """Adds an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def register(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def value(self, dtype: np.dtype, lanes: int, instruction: str) -> Value:
        return Value(self.register(instruction), dtype, lanes)

    def binary(self, opcode: str, x: Value, y: Value) -> Value:
        return self.value(x.dtype, x.lanes, f"{opcode} {x}, {y.name}")

    def compare(self, opcode: str, x: Value, y: Value) -> Value:
        return self.value(BOOL, x.lanes, f"{opcode} {x}, {y.name}")

    def cast(self, opcode: str, x: Value, dtype: np.dtype) -> Value:
        return self.value(dtype, x.lanes, f"{opcode} {x} to {type_of(dtype, x.lanes)}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        # One condition for all lanes becomes a branch, which is cheaper than blending registers.
        condition = self._splatted.get(condition.name, condition)
        instruction = f"select {condition}, {if_true}, {if_false}"
        return self.value(if_true.dtype, if_true.lanes, instruction)

    def call(self, function: str, dtype: np.dtype, lanes: int, *operands: Value) -> Value:
        result = type_of(dtype, lanes)
        self.globals[f"declare {result} @{function}({', '.join(x.type for x in operands)})"] = None
        arguments = ", ".join(map(str, operands))
        return self.value(dtype, lanes, f"call {result} @{function}({arguments})")

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        """Calls `llvm.<name>`, whose result has the type of its first operand."""
        return self.call(f"llvm.{name}.{x.suffix}", x.dtype, x.lanes, x, *others)

    def allocate(self, size: int) -> str:
        """An `i8*` to `size` bytes of stack, reserved once even if asked for inside a loop."""
        self.stack_bytes += size
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"  {name} = alloca i8, i64 {size}, align 64")
        return name

    def allocate_on_heap(self, size: int) -> str:
        """Likewise for a part of `%heap`, which the function's caller provides."""
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"  {name} = getelementptr i8, i8* %heap, i64 {self.heap_bytes}")
        self.heap_bytes += round_up(size, 64)
        return name

    def message(self, text: str) -> str:
        """An `i8*` to a constant C string, as an operand."""
        array = f"[{len(text) + 1} x i8]"
        symbol = f"@message.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        self.globals[f'{symbol} = private constant {array} c"{text}\\00"'] = None
        return f"i8* bitcast ({array}* {symbol} to i8*)"

    def constant(self, array: np.ndarray) -> Value:
        """Floats are given by their bits, so that every NaN and subnormal stays as it is."""
        dtype, flat = array.dtype, array.reshape(-1)
        type_of(dtype, flat.size)
        bits_dtype = dtype if dtype == BOOL else np.dtype(f"i{dtype.itemsize}")
        numbers = [str(int(number)) for number in flat.view(bits_dtype).tolist()]
        element = type_of(bits_dtype)
        text = numbers[0] if flat.size == 1 else f"<{element} {f', {element} '.join(numbers)}>"
        if dtype in (F32, F64):
            return self.cast("bitcast", Value(text, bits_dtype, flat.size), dtype)
        return Value(text, dtype, flat.size)

    def full_like(self, x: Value, number: npt.ArrayLike) -> Value:
        return self.shuffle(self.constant(np.array(number, x.dtype)), np.zeros(x.lanes, int))

    def shuffle(self, x: Value, lanes: npt.ArrayLike, second: Value | None = None) -> Value:
        """The given lanes of `x`. Those of `second`, which has its type, are numbered after it."""
        lanes = np.ravel(lanes).astype(I32)
        if np.array_equal(lanes, np.arange(x.lanes)):
            return x
        first_vector = self._as_vector(x)
        if lanes.size == 1 and second is None:
            return self.value(x.dtype, 1, f"extractelement {first_vector}, i32 {lanes[0]}")
        pair = f"{first_vector}, {first_vector if second is None else self._as_vector(second)}"
        result = self.value(x.dtype, lanes.size, f"shufflevector {pair}, {self.constant(lanes)}")
        if x.lanes == 1 and second is None:
            self._splatted[result.name] = x
        return result

    def concatenate(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2
        left, right = self.concatenate(parts[:middle]), self.concatenate(parts[middle:])
        width = max(left.lanes, right.lanes)  # LLVM shuffles only vectors of one length
        padded = [self.shuffle(x, np.arange(width) % x.lanes) for x in (left, right)]
        lanes = np.append(np.arange(left.lanes), width + np.arange(right.lanes))
        return self.shuffle(padded[0], lanes, padded[1])

    def _as_vector(self, x: Value) -> str:
        if x.lanes > 1:
            return str(x)
        vector = f"<1 x {x.type}>"
        return f"{vector} {self.register(f'insertelement {vector} undef, {x}, i32 0')}"

    def while_loop(
        self,
        initial: Sequence[Value],
        condition: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        before, (head, inside, after) = self._block, self._new_blocks(3)
        self.do(f"br label %{head}")
        self._begin(head)
        carried = [x._replace(name=f"%v{next(self._numbers)}") for x in initial]
        phi_line = len(self._lines)
        self.do(f"br {condition(carried)}, label %{inside}, label %{after}")
        self._begin(inside)
        following = body(carried)
        # Only now is it known what the loop carries back. Inner loops have finished inserting.
        self._lines[phi_line:phi_line] = [
            f"  {x.name} = phi {x.type} [{first.name}, %{before}], [{later.name}, %{self._block}]"
            for x, first, later in zip(carried, initial, following, strict=True)
        ]
        self.do(f"br label %{head}")
        self._begin(after)
        return carried

    def switch(
        self, index: Value, branches: Sequence[Callable[[], Sequence[Value]]]
    ) -> list[Value]:
        """Runs branch `index`, or the last one for any other number."""
        *labels, after = self._new_blocks(len(branches) + 1)
        cases = " ".join(f"{index.type} {n}, label %{name}" for n, name in enumerate(labels[:-1]))
        self.do(f"switch {index}, label %{labels[-1]} [{cases}]")
        results, last_blocks = [], []
        for label, branch in zip(labels, branches, strict=True):
            self._begin(label)
            results.append(branch())
            last_blocks.append(self._block)
            self.do(f"br label %{after}")
        self._begin(after)
        merged = []
        for options in zip(*results, strict=True):
            pairs = zip(options, last_blocks, strict=True)
            sources = ", ".join(f"[{x.name}, %{block}]" for x, block in pairs)
            x = options[0]
            merged.append(self.value(x.dtype, x.lanes, f"phi {x.type} {sources}"))
        return merged

    def return_unless(self, condition: Value, result: str) -> None:
        leave, go_on = self._new_blocks(2)
        self.do(f"br {condition}, label %{go_on}, label %{leave}")
        self._begin(leave)
        self.do(f"ret {result}")
        self._begin(go_on)

    def _new_blocks(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block
