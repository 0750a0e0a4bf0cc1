"""Adds four products of bytes to each int32 lane, which x86's VNNI does in one instruction.

A kernel's IR only declares the function. It is defined once the processor is known, so that the
same IR can be built for any: LLVM aborts the process on an intrinsic that its target lacks.
"""

import re

import numpy as np

from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.pallas.backends.cpu.ir import I32, Builder, Value

_DECLARATION = re.compile(r"^declare .* @(add_byte_products\.(\d+))\(.*$", re.MULTILINE)
_FEWEST_VNNI_LANES = 4


def add(builder: Builder, total: Value, unsigned: Value, signed: Value) -> Value:
    """`total + Σ unsigned[k] * signed[k]` over the bytes k of each lane, modulo 2³²."""
    name = f"add_byte_products.{total.lanes}"
    return builder.call(name, I32, total.lanes, total, unsigned, signed)


def with_definitions(text: str, processor: host.Processor) -> str:
    """A module in which the functions that `add` declared are defined for this processor."""
    declarations: dict[str, None] = {}

    def define(match: re.Match[str]) -> str:
        b, lanes = Builder(), int(match[2])
        operands = [Value(name, I32, lanes) for name in ("%total", "%unsigned", "%signed")]
        width = min(lanes, processor.vnni_lanes)
        if width >= _FEWEST_VNNI_LANES and lanes % width == 0 and width.bit_count() == 1:
            result = _with_vnni(b, width, *operands)
        else:
            result = _with_shifts(b, *operands)
        b.do(f"ret {result}")
        declarations.update(b.globals)
        signature = f"{result.type} @{match[1]}({', '.join(map(str, operands))})"
        return f"define internal {signature} alwaysinline {{\n{b.text()}\n}}"

    return "\n".join([_DECLARATION.sub(define, text), *declarations])


def _with_vnni(b: Builder, width: int, *operands: Value) -> Value:
    """LLVM 15 takes three vectors of int32. LLVM 22 takes bytes, and converts this older form.

    The name says AVX-512, but the narrower widths serve AVX-VNNI as well.
    """
    name = f"llvm.x86.avx512.vpdpbusd.{32 * width}"
    registers = np.arange(operands[0].lanes).reshape(-1, width)
    return b.concatenate(
        [b.call(name, I32, width, *(b.shuffle(x, lanes) for x in operands)) for lanes in registers]
    )


def _with_shifts(b: Builder, total: Value, unsigned: Value, signed: Value) -> Value:
    def byte(word: Value, number: int, shift_right: str) -> Value:
        at_top = b.binary("shl", word, b.full_like(word, 24 - 8 * number))
        return b.binary(shift_right, at_top, b.full_like(word, 24))

    for number in range(4):
        term = b.binary("mul", byte(unsigned, number, "lshr"), byte(signed, number, "ashr"))
        total = b.binary("add", total, term)
    return total
