"""Turns the jaxpr of a kernel body into the instructions of an LLVM function."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, JaxprEqn, Literal, Var

from jax_ascend_ops.pallas.backends.cpu import (
    elementwise,
    functions,
    memory,
    primitives,
    product,
    runtime,
    shapes,
    tracing,
)
from jax_ascend_ops.pallas.backends.cpu.ir import F32, F64, I32, Builder, Value, integer
from jax_ascend_ops.pallas.backends.cpu.memory import CACHE_LINE_BYTES, Window
from jax_ascend_ops.pallas.tiling import Declined

# XLA's pool threads may have as little as 512 KiB of stack.
MAX_STACK_BYTES = 2**16
MAX_HEAP_BYTES = 2**25


@dataclasses.dataclass(frozen=True)
class Lowering:
    """Walks jaxprs. An array becomes a `Value`, and a Ref a `Window`.

    Attributes:
        checked: Whether every address is tested first.
        is_last_stage: Whether the body may cancel the blocks that remain.
    """

    builder: Builder
    checked: bool
    is_last_stage: bool

    def run(self, closed_jaxpr: ClosedJaxpr, *operands: Value | Window) -> list[Any]:
        """Emits the jaxpr. Raises `Declined`, naming any primitive or dtype that is unsupported."""
        jaxpr = closed_jaxpr.jaxpr

        def read(atom: Var | Literal) -> Any:
            return self._constant(atom, atom.val) if isinstance(atom, Literal) else known[atom]

        known = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, array in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            known[variable] = self._constant(variable, array)
        for equation in jaxpr.eqns:
            results = self._equation(equation, *map(read, equation.invars))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, atom: Any, array: object) -> Value:
        return self.builder.constant(np.asarray(array).astype(atom.aval.dtype))

    def _equation(self, equation: JaxprEqn, *operands: Any) -> Sequence[Any]:
        name, b = equation.primitive.name, self.builder
        if name in elementwise.RULES:
            shape = shapes.lane_numbers(equation.outvars[0]).shape
            broadcast = (
                b.shuffle(x, np.broadcast_to(shapes.lane_numbers(atom), shape))
                for x, atom in zip(operands, equation.invars, strict=True)
            )
            return [elementwise.RULES[name](b, *broadcast, **equation.params)]
        if name in shapes.RULES:
            return [shapes.RULES[name](b, equation, *operands)]
        if name in RULES:
            return RULES[name](self, equation, *operands)
        raise Declined(f"the CPU compiler has no primitive {name}")

    def window(self, equation: JaxprEqn, ref: Window, indices: Sequence[Value]) -> Window:
        indexers = jax.tree.unflatten(equation.params["tree"], indices)
        return memory.sub_window(self.builder, ref, indexers, checked=self.checked)


def _get(lowering: Lowering, equation: JaxprEqn, ref: Window, *indices: Value) -> list[Value]:
    return [memory.load(lowering.builder, lowering.window(equation, ref, indices))]


def _swap(lowering: Lowering, equation: JaxprEqn, ref: Window, x: Value, *indices: Value) -> Any:
    b, window = lowering.builder, lowering.window(equation, ref, indices)
    old = None if isinstance(equation.outvars[0], DropVar) else memory.load(b, window)
    memory.store(b, window, x)
    return [old]


def _empty_ref(lowering: Lowering, equation: JaxprEqn) -> list[Window]:
    """Scratch that belongs to one block, on its thread's stack or, if that is full, the heap."""
    b, array_type = lowering.builder, equation.params["ty"]
    size = array_type.size * array_type.dtype.itemsize
    fits_stack = b.stack_bytes + size <= MAX_STACK_BYTES
    pointer = b.allocate(size) if fits_stack else b.allocate_on_heap(size)
    if b.heap_bytes > MAX_HEAP_BYTES:
        raise Declined(f"a block may have {MAX_HEAP_BYTES} bytes of scratch; got {b.heap_bytes}")
    return [Window.whole(pointer, array_type, "a block's scratch")]


def _prefetch(lowering: Lowering, equation: JaxprEqn, ref: Window, *indices: Value) -> list[Any]:
    window = lowering.window(equation, ref, indices)
    # Buffers start on a cache line. So a window is taken to need no extra line if both it and the
    # Ref's rows are made of whole lines, or fit into one line evenly.
    size = math.prod(window.shape) * window.dtype.itemsize
    unit = min(size, CACHE_LINE_BYTES)
    row_bytes = ref.strides[0] if len(ref.shape) > 1 else size
    is_line_aligned = CACHE_LINE_BYTES % unit == size % unit == row_bytes % unit == 0
    memory.prefetch(lowering.builder, window, is_line_aligned=is_line_aligned)
    return []


def _product(
    lowering: Lowering, equation: JaxprEqn, a: Window, b: Window, *integers: Value
) -> list[Value]:
    start, stop, *indices = integers
    indexers = jax.tree.unflatten(equation.params["tree"], indices)
    a, b = (
        memory.sub_window(lowering.builder, ref, each, checked=lowering.checked)
        for ref, each in zip((a, b), indexers, strict=True)
    )
    options = {name: equation.params[name] for name in ("transpose_a", "of_bytes")}
    return product.emit(lowering.builder, a, b, start, stop, **options)


def _skip_remaining_blocks(lowering: Lowering, equation: JaxprEqn) -> list[Any]:
    if not lowering.is_last_stage:  # Skipped blocks count as done, which would start a later stage.
        raise ValueError("only the last stage of a kernel can skip the remaining blocks")
    lowering.builder.do(runtime.SKIP_REMAINING_BLOCKS)
    return []


def _call(parameter: str) -> Callable[..., list[Any]]:
    return lambda lowering, equation, *operands: lowering.run(equation.params[parameter], *operands)


@functools.cache
def _function_jaxpr(name: str, shape: tuple[int, ...]) -> ClosedJaxpr:
    return tracing.trace(
        functions.BY_PRIMITIVE[name], [jax.ShapeDtypeStruct(shape, F32)], x64=False
    )


def _function(lowering: Lowering, equation: JaxprEqn, x: Value) -> list[Value]:
    """Inlines one of `functions`. A 16-bit float is widened for it."""
    b, name = lowering.builder, equation.primitive.name
    if x.dtype.itemsize > 4 or equation.params.get("accuracy") is not None:
        raise Declined(f"the CPU compiler has no {name} of float64, or with an accuracy")
    (y,) = lowering.run(_function_jaxpr(name, (x.lanes,)), elementwise.convert(b, x, F32))
    return [elementwise.convert(b, y, x.dtype)]


def _barrier(lowering: Lowering, equation: JaxprEqn, *operands: Value) -> list[Value]:
    """Keeps a float's product from being fused with a sum that follows, so that it is rounded."""
    fence = functools.partial(lowering.builder.intrinsic, "arithmetic.fence")
    return [fence(x) if x.dtype in (F32, F64) else x for x in operands]


def _cond(
    lowering: Lowering, equation: JaxprEqn, index: Value, *operands: Value | Window
) -> list[Value]:
    branches = equation.params["branches"]
    return lowering.builder.switch(
        index, [functools.partial(lowering.run, branch, *operands) for branch in branches]
    )


def _while(lowering: Lowering, equation: JaxprEqn, *operands: Any) -> list[Value]:
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lowering.builder.while_loop(
        operands[end:],
        lambda carry: lowering.run(params["cond_jaxpr"], *operands[:middle], *carry)[0],
        lambda carry: lowering.run(params["body_jaxpr"], *operands[middle:end], *carry),
    )


def _scan(lowering: Lowering, equation: JaxprEqn, *operands: Any) -> list[Value]:
    """A `fori_loop` with static bounds: constants and a carry, with nothing sliced or stacked."""
    b, body = lowering.builder, equation.params["jaxpr"]
    outer = [atom.aval.shape for atom in (*equation.invars, *equation.outvars)]  # type: ignore[attr-defined]
    if outer != [aval.shape for aval in (*body.in_avals, *body.out_avals)]:
        raise Declined("the CPU compiler has no scan that slices or stacks arrays")
    constants = len(operands) - len(equation.outvars)
    return b.while_loop(
        [integer(0, I32), *operands[constants:]],
        lambda carry: b.compare("icmp slt", carry[0], integer(equation.params["length"], I32)),
        lambda carry: [
            b.binary("add", carry[0], integer(1, I32)),
            *lowering.run(body, *operands[:constants], *carry[1:]),
        ],
    )[1:]


# `(lowering, equation, *operands) -> results`, for Refs, control flow and inlined functions.
RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(functions.BY_PRIMITIVE, _function),
    "cond": _cond,
    "custom_jvp_call": _call("call_jaxpr"),
    "empty_ref": _empty_ref,
    "get": _get,
    "jit": _call("jaxpr"),
    "optimization_barrier": _barrier,
    "scan": _scan,
    "swap": _swap,
    "while": _while,
    primitives.prefetch_p.name: _prefetch,
    product.product_p.name: _product,
    primitives.skip_remaining_blocks_p.name: _skip_remaining_blocks,
}
