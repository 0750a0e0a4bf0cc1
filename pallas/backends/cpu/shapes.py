"""Primitives that move or combine the elements of an array. Each is a shuffle of vector lanes.

NumPy applies the same operation to an array of lane numbers, and that gives the shuffle.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_ascend_ops.pallas.backends.cpu import elementwise
from jax_ascend_ops.pallas.backends.cpu.ir import BF16, F16, F32, Builder, Value, is_float, type_of

# `(builder, equation, *operands) -> result`.
Rule = Callable[..., Value]


def lane_numbers(variable: Any) -> np.ndarray:
    shape = variable.aval.shape
    return np.arange(math.prod(shape)).reshape(shape)


def _result_type(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def _shuffling(rearrange: Callable[..., np.ndarray]) -> Rule:
    def rule(b: Builder, equation: JaxprEqn, x: Value) -> Value:
        return b.shuffle(x, rearrange(lane_numbers(equation.invars[0]), **equation.params))

    return rule


def _broadcast_in_dim(
    lanes: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    in_order = lanes.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(np.expand_dims(in_order, new_axes), shape)


def _slice(
    lanes: np.ndarray,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> np.ndarray:
    return lanes[tuple(map(slice, start_indices, limit_indices, strides or [1] * lanes.ndim))]


def _reshape(lanes: np.ndarray, *, dimensions: Sequence[int] | None, **_: object) -> np.ndarray:
    return lanes if dimensions is None else lanes.transpose(dimensions)


def _concatenate(b: Builder, equation: JaxprEqn, *parts: Value) -> Value:
    firsts = np.cumsum([0, *(part.lanes for part in parts[:-1])])
    lanes = [first + lane_numbers(x) for first, x in zip(firsts, equation.invars, strict=True)]
    return b.shuffle(b.concatenate(parts), np.concatenate(lanes, equation.params["dimension"]))


def _iota(b: Builder, equation: JaxprEqn) -> Value:
    result = _result_type(equation)
    return b.constant(np.indices(result.shape)[equation.params["dimension"]].astype(result.dtype))


def _bitcast(b: Builder, equation: JaxprEqn, x: Value) -> Value:
    result = _result_type(equation)
    return b.value(
        result.dtype, result.size, f"bitcast {x} to {type_of(result.dtype, result.size)}"
    )


def _reduction(combine: str) -> Rule:
    """Halves the reduced axes until one element is left, so a float sum has one fixed order."""

    def rule(b: Builder, equation: JaxprEqn, x: Value) -> Value:
        result, axes = _result_type(equation), equation.params["axes"]
        if result.size == 1 and x.lanes > 1 and not is_float(x.dtype):
            sign = ("s" if x.dtype.kind == "i" else "u") if combine in ("max", "min") else ""
            return b.call(f"llvm.vector.reduce.{sign}{combine}.{x.suffix}", x.dtype, 1, x)
        if x.dtype in (F16, BF16):
            x = elementwise.convert(b, x, F32)
        x = b.shuffle(x, np.moveaxis(lane_numbers(equation.invars[0]), axes, range(len(axes))))
        while x.lanes > result.size:
            half = x.lanes // result.size // 2 * result.size
            low, high, rest = np.split(np.arange(x.lanes), [half, 2 * half])
            combined = elementwise.RULES[combine](b, b.shuffle(x, low), b.shuffle(x, high))
            x = b.concatenate([combined, b.shuffle(x, rest)]) if rest.size else combined
        return elementwise.convert(b, x, result.dtype)

    return rule


RULES: dict[str, Rule] = {
    **{f"reduce_{name}": _reduction(name) for name in ("and", "or", "max", "min")},
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _shuffling(_broadcast_in_dim),
    "concatenate": _concatenate,
    "iota": _iota,
    "reduce_sum": _reduction("add"),
    "reshape": _shuffling(_reshape),
    "slice": _shuffling(_slice),
    "squeeze": _shuffling(lambda lanes, **_: lanes),
    "transpose": _shuffling(lambda lanes, *, permutation: lanes.transpose(permutation)),
}
