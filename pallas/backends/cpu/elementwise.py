"""Elementwise primitives, with XLA's meaning wherever LLVM leaves a case undefined.

Each float operation is rounded by itself, unless the kernel allows fused multiply-adds.
"""

import functools
from collections.abc import Callable

import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu.ir import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    Builder,
    Value,
    is_float,
    type_of,
    unsigned,
    vector_of,
)
from jax_ascend_ops.pallas.tiling import Declined

_U32 = np.dtype(np.uint32)

# `(builder, *operands, **params) -> result`, where all operands have the result's lanes.
Rule = Callable[..., Value]


def _widen(b: Builder, x: Value) -> Value:
    """A 16-bit float as float32; anything else as it is."""
    if x.dtype == BF16:
        bits = b.cast("zext", x, _U32)
        return b.cast("bitcast", b.binary("shl", bits, b.full_like(bits, 16)), F32)
    if x.dtype == F16:
        half = vector_of("half", x.lanes)
        as_half = b.register(f"bitcast {x} to {half}")
        return b.value(F32, x.lanes, f"fpext {half} {as_half} to {type_of(F32, x.lanes)}")
    return x


def _round_to_16_bits(b: Builder, x: Value, dtype: np.dtype) -> Value:
    """float32 to the nearest float16 or bfloat16, with ties to even."""
    if dtype == F16:
        half = vector_of("half", x.lanes)
        as_half = b.register(f"fptrunc {x} to {half}")
        return b.value(F16, x.lanes, f"bitcast {half} {as_half} to {type_of(F16, x.lanes)}")
    bits = b.cast("bitcast", x, _U32)
    constant = functools.partial(b.full_like, bits)
    is_odd = b.binary("and", b.binary("lshr", bits, constant(16)), constant(1))
    rounded = b.binary("add", b.binary("add", bits, constant(0x7FFF)), is_odd)
    # Rounding could turn a NaN into infinity or zero, so a NaN gets its quiet bit instead.
    quiet = b.binary("or", bits, constant(1 << 22))
    chosen = b.select(b.compare("fcmp uno", x, x), quiet, rounded)
    return b.cast("trunc", b.binary("lshr", chosen, constant(16)), BF16)


def convert(b: Builder, x: Value, dtype: np.dtype) -> Value:
    """`astype`. Floats saturate on the way to integers, and NaN gives 0."""
    if x.dtype == dtype:
        return x
    if dtype in (F16, BF16):
        if x.dtype == F64:  # through float32 it would round twice, and directly it needs libgcc
            raise Declined(f"the CPU compiler has no convert_element_type from float64 to {dtype}")
        return _round_to_16_bits(b, convert(b, x, F32), dtype)
    x = _widen(b, x)
    is_signed = x.dtype.kind == "i"
    if dtype == BOOL:
        return b.compare("fcmp une" if is_float(x.dtype) else "icmp ne", x, b.full_like(x, 0))
    if is_float(x.dtype) and is_float(dtype):
        return x if x.dtype == dtype else b.cast("fpext" if dtype == F64 else "fptrunc", x, dtype)
    if is_float(dtype):
        return b.cast("sitofp" if is_signed else "uitofp", x, dtype)
    if is_float(x.dtype):
        name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat"
        return b.call(f"{name}.{x._replace(dtype=dtype).suffix}.{x.suffix}", dtype, x.lanes, x)
    if x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize:
        return b.cast("sext" if is_signed else "zext", x, dtype)
    return (
        b.cast("trunc", x, dtype) if dtype.itemsize < x.dtype.itemsize else x._replace(dtype=dtype)
    )


def _in_float32(rule: Rule) -> Rule:
    """Applies `rule` to 16-bit floats by widening them, and rounding its result back."""

    def widened(b: Builder, *operands: Value, **params: object) -> Value:
        result = rule(b, *(_widen(b, x) for x in operands), **params)
        return result if result.dtype == BOOL else convert(b, result, operands[0].dtype)

    return widened


def _arithmetic(opcode: str) -> Rule:
    def rule(b: Builder, x: Value, y: Value, **params: object) -> Value:
        if params.get("out_dtype") is not None:
            raise Declined(f"the CPU compiler has no {opcode} with an out_dtype")
        if not is_float(x.dtype):
            return b.binary(opcode, x, y)
        return b.binary(f"f{opcode} contract" if b.contracts else f"f{opcode}", x, y)

    return _in_float32(rule)


def _integer_division(b: Builder, opcode: str, x: Value, y: Value, if_zero: Value) -> Value:
    """The processor would trap on a divisor of 0, and on the lowest integer over -1."""
    is_zero = traps = b.compare("icmp eq", y, b.full_like(y, 0))
    if x.dtype.kind == "i":
        is_lowest = b.compare("icmp eq", x, b.full_like(x, np.iinfo(x.dtype).min))
        overflows = b.binary("and", is_lowest, b.compare("icmp eq", y, b.full_like(y, -1)))
        traps = b.binary("or", is_zero, overflows)
    divisor = b.select(traps, b.full_like(y, 1), y)
    return b.select(is_zero, if_zero, b.binary(_sign_letter(x) + opcode, x, divisor))


def _div(b: Builder, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return b.binary("fdiv", x, y)
    return _integer_division(b, "div", x, y, if_zero=_all_ones(b, x))


def _rem(b: Builder, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        raise Declined("the CPU compiler has no rem of floats")
    return _integer_division(b, "rem", x, y, if_zero=x)


def _sign_letter(x: Value) -> str:
    return "s" if x.dtype.kind == "i" else "u"


def _all_ones(b: Builder, x: Value) -> Value:
    return b.full_like(x, ~np.zeros((), x.dtype))


def _on_bits(b: Builder, opcode: str, x: Value, mask: int) -> Value:
    bits = b.cast("bitcast", x, unsigned(x.dtype))
    return b.cast("bitcast", b.binary(opcode, bits, b.full_like(bits, mask)), x.dtype)


def _sign_bit(x: Value) -> int:
    return 1 << (8 * x.dtype.itemsize - 1)


def _neg(b: Builder, x: Value) -> Value:
    if is_float(x.dtype):
        return _on_bits(b, "xor", x, _sign_bit(x))
    return b.binary("sub", b.full_like(x, 0), x)


def _abs(b: Builder, x: Value) -> Value:
    if is_float(x.dtype):
        return _on_bits(b, "and", x, _sign_bit(x) - 1)
    return b.intrinsic("abs", x, Value("false", BOOL))


def _flushed(b: Builder, x: Value) -> Value:
    """A subnormal as the zero of its sign, which is how a comparison sees it."""
    is_zero = b.compare("fcmp olt", _abs(b, x), b.full_like(x, np.finfo(x.dtype).tiny))
    return b.select(is_zero, _on_bits(b, "and", x, _sign_bit(x)), x)


def _extremum(name: str) -> Rule:
    def rule(b: Builder, x: Value, y: Value) -> Value:
        if not is_float(x.dtype):
            return b.intrinsic(_sign_letter(x) + name, x, y)
        # Any NaN wins, and +0 is above -0. Older LLVMs cannot compile llvm.maximum for x86.
        x, y = _flushed(b, x), _flushed(b, y)
        better = b.select(b.compare("fcmp ogt" if name == "max" else "fcmp olt", x, y), x, y)
        bits = (b.cast("bitcast", each, unsigned(x.dtype)) for each in (x, y))
        tied = b.cast("bitcast", b.binary("and" if name == "max" else "or", *bits), x.dtype)
        better = b.select(b.compare("fcmp oeq", x, y), tied, better)
        return b.select(b.compare("fcmp uno", x, x), x, better)

    return _in_float32(rule)


def _comparison(relation: str) -> Rule:
    def rule(b: Builder, x: Value, y: Value) -> Value:
        if is_float(x.dtype):
            return b.compare("fcmp une" if relation == "ne" else f"fcmp o{relation}", x, y)
        sign = "" if relation in ("eq", "ne") else _sign_letter(x)
        return b.compare(f"icmp {sign}{relation}", x, y)

    return _in_float32(rule)


def _shift(opcode: str) -> Rule:
    """A shift by the width or more moves every bit out."""

    def rule(b: Builder, x: Value, count: Value) -> Value:
        most = b.full_like(count, 8 * x.dtype.itemsize - 1)
        if opcode == "ashr":
            return b.binary(opcode, x, b.intrinsic("umin", count, most))
        in_range = b.compare("icmp ule", count, most)
        return b.select(in_range, b.binary(opcode, x, count), b.full_like(x, 0))

    return rule


def _select_n(b: Builder, which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return b.select(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        is_reached = RULES["ge"](b, which, b.full_like(which, number))
        chosen = b.select(is_reached, case, chosen)
    return chosen


def _round(b: Builder, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return b.intrinsic("rint", x)
    return b.intrinsic("round", x)


def _float_function(name: str) -> Rule:
    return _in_float32(lambda b, x, **_: b.intrinsic(name, x))


def _bitwise(opcode: str) -> Rule:
    return lambda b, x, y: b.binary(opcode, x, y)


RULES: dict[str, Rule] = {
    **{name: _arithmetic(name) for name in ("add", "sub", "mul")},
    **{name: _bitwise(name) for name in ("and", "or", "xor")},
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _extremum(name) for name in ("max", "min")},
    **{name: _float_function(name) for name in ("floor", "ceil", "sqrt")},
    "abs": _abs,
    "clamp": lambda b, low, x, high: RULES["min"](b, RULES["max"](b, low, x), high),
    "convert_element_type": lambda b, x, *, new_dtype, **_: convert(b, x, np.dtype(new_dtype)),
    "div": _in_float32(_div),
    "neg": _neg,
    "not": lambda b, x: b.binary("xor", x, _all_ones(b, x)),
    "rem": _rem,
    "round": _in_float32(_round),
    "select_n": _select_n,
    "shift_left": _shift("shl"),
    "shift_right_arithmetic": _shift("ashr"),
    "shift_right_logical": _shift("lshr"),
}
