"""The Elewise functions in NumPy, from ATB's formulas, and a call of each in each dtype."""

import jax.numpy as jnp
import numpy as np

F32, F16, BF16, I32, I8 = map(np.dtype, (np.float32, np.float16, jnp.bfloat16, np.int32, np.int8))
FLOATS = (F32, F16, BF16)
NUMBERS = (*FLOATS, I32)


def _double(v):
    return np.asarray(v, np.float64)


def _rounded_once(function):
    """`function` computed in float64, and rounded to the dtype of its first operand."""

    def expected(x, *rest, **scalars):
        if x.dtype.kind == "i":
            return function(x, *rest)
        scalars = map(np.float32, scalars.values())
        return function(*map(_double, (x, *rest, *scalars))).astype(x.dtype)

    return expected


def _predicate(function):
    return lambda *arrays: function(*map(_double, arrays)).astype(np.int8)


def _round_to_float16(v):
    return np.asarray(v).astype(np.float16).astype(np.float64)


def _round_to_float32(v):
    return np.asarray(v).astype(np.float32).astype(np.float64)


def _to_int8(v, min_neg_127):
    return np.rint(np.nan_to_num(v).clip(-127 if min_neg_127 else -128, 127)).astype(np.int8)


def cast(x, out_tensor_type):
    if np.dtype(out_tensor_type).kind == "i" and x.dtype.kind != "i":
        limits = np.iinfo(out_tensor_type)
        return (
            np.nan_to_num(np.asarray(x, np.float64))
            .clip(limits.min, limits.max)
            .astype(out_tensor_type)
        )
    return x.astype(out_tensor_type)


def quant(x, input_scale=1.0, input_offset=0, min_neg_127=False):
    rounded = _round_to_float16 if x.dtype == F16 else _round_to_float32
    product = rounded(_double(x) * rounded(np.float32(input_scale)))
    return _to_int8(rounded(product + rounded(input_offset)), min_neg_127)


def quant_per_channel(x, scale, offset=0, min_neg_127=False):
    rounded = _round_to_float32 if x.dtype == F32 else _round_to_float16
    if scale.size == 1:
        reciprocal = 1 / np.float32(scale).reshape(())
        is_rounded = x.dtype == F16 and np.isfinite(np.float16(reciprocal))
        ratio = _double(x) * (_round_to_float16(reciprocal) if is_rounded else reciprocal)
    else:
        ratio = np.asarray(x, np.float64) / np.asarray(scale, np.float64)
    return _to_int8(rounded(rounded(_round_to_float32(ratio)) + offset), min_neg_127)


def dequant_per_channel(q, scale, offset=0):
    x = (np.asarray(q, np.float64) - offset) * np.asarray(scale, np.float64)
    return (x.clip(-65504, 65504) if scale.dtype == F16 else x).astype(scale.dtype)


def dynamic_quant(x, asymmetric=False):
    """Every step is rounded to float32."""
    x = np.asarray(x, np.float32)
    high, low = x.max(-1, keepdims=True), x.min(-1, keepdims=True)
    span = high - low if asymmetric else abs(x).max(-1, keepdims=True)
    factor = np.where(span > 0, (255 if asymmetric else 127) / span, 0)
    offset = -(high + low) * factor / 2
    v = np.asarray(x * factor + offset if asymmetric else x * factor, np.float64)
    q = _to_int8(np.copysign(np.floor(abs(v) + 0.5), v), False)
    if asymmetric:
        is_constant = (span == 0) & (high != 0)
        scale, offset = np.where(is_constant, 1, span / 255), np.where(is_constant, -high, offset)
        return q, scale[..., 0], offset[..., 0]
    return q, (span * np.float32(1 / 127))[..., 0]


_FUNCTIONS = {
    **{name: _rounded_once(getattr(np, name)) for name in ("sin", "cos", "tanh", "add")},
    "muls": _rounded_once(np.multiply),
    "neg": _rounded_once(np.negative),
    "sub": _rounded_once(np.subtract),
    "mul": _rounded_once(np.multiply),
    "realdiv": _rounded_once(np.divide),
    **{name: _predicate(getattr(np, name)) for name in ("less", "greater", "equal")},
    **{f"logical_{op}": _predicate(getattr(np, f"logical_{op}")) for op in ("not", "and", "or")},
    **{f.__name__: f for f in (cast, quant, quant_per_channel, dequant_per_channel, dynamic_quant)},
}


def expected(name, *arrays, **options):
    """What the `elewise` function of that name must return."""
    with np.errstate(all="ignore"):
        return _FUNCTIONS[name](*arrays, **options)


def _calls():
    for source in (*NUMBERS, I8):
        for target in (*NUMBERS, I8):
            yield "cast", (source,), {"out_tensor_type": target}
    for dtype in NUMBERS:
        yield "neg", (dtype,), {}
        for name in ("add", "sub", "mul", "less", "greater", "equal"):
            yield name, (dtype, dtype), {}
    for dtype in FLOATS:
        for name in ("sin", "cos", "tanh"):
            yield name, (dtype,), {}
        yield "muls", (dtype,), {"var_attr": 0.3}
        yield "realdiv", (dtype, dtype), {}
        yield "quant", (dtype,), {"input_scale": 13.1, "input_offset": -7}
        yield "quant_per_channel", (dtype, dtype, I8), {}
        yield "dequant_per_channel", (I8, dtype, I8), {}
        yield "dynamic_quant", (dtype,), {}
        yield "dynamic_quant", (dtype,), {"asymmetric": True}
    yield "logical_not", (I8,), {}
    yield "logical_and", (I8, I8), {}
    yield "logical_or", (I8, I8), {}


# Each function with each dtype of up to 32 bits, as (name, its arrays' dtypes, its options).
CALLS = list(_calls())
