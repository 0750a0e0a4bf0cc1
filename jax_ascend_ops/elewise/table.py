"""The Elewise types. The functions, their operators and ATB's kernels all come from these rows."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import casts, floats
from jax_ascend_ops.core.inputs import FLOAT_DTYPES
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.elewise import quantisers, shapes, trig
from jax_ascend_ops.pallas.map.arithmetic import Shortcut

# ATB's tags for dtypes, in the names of its kernels.
TAGS = {
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "BF16": np.dtype(jnp.bfloat16),
    **dict.fromkeys(("I8", "Int8"), np.dtype(np.int8)),
    "I32": np.dtype(np.int32),
    **dict.fromkeys(("I64", "Int64"), np.dtype(np.int64)),
}
INT8 = TAGS["I8"]
_NUMBERS = (*FLOAT_DTYPES, TAGS["I32"], TAGS["I64"])
_CASTS = "F16 F32, BF16 F32, I32 I64, F16 I32, F32 I32, I8 F16"


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One type.

    Attributes:
        number: In ATB's public enum.
        inputs: How many tensors ATB passes.
        dtypes: What the function takes as its first input.
        kernels: ATB's kernels by name, each with the dtypes of input 0 that it is for.
        plain: `(*operands, **attributes)` in plain jnp. Its result gets the output dtype.
        tile: The same for the kernels and the tuned XLA path, on operands widened to 32 bits, if
            `plain` does not serve.
        shortcut: A cheaper `tile` that serves most inputs.
        xla: A tuned XLA path, if `tile` is not one.
        output: The dtype of the result, if it is not that of the first input.
        outputs: How many tensors ATB's kernels write.
        fields: Those of ATB's parameter record that the function takes.
        shape: Checks the inputs' shapes, and gives the result's.
    """

    name: str
    number: int
    inputs: int
    dtypes: tuple[np.dtype, ...]
    kernels: Mapping[str, tuple[np.dtype, ...]]
    plain: Callable[..., Any]
    tile: Callable[..., Any] | None = None
    shortcut: Shortcut | None = None
    xla: Backend | None = None
    output: np.dtype | None = None
    outputs: int = 1
    fields: tuple[str, ...] = ()
    shape: Callable[..., tuple[Any, ...]] = shapes.broadcast


def _tagged(stem: str, tags: str) -> dict[str, tuple[np.dtype, ...]]:
    return {f"{stem}{tag}Kernel": (TAGS[tag],) for tag in tags.split()}


def _named(stem: str, tags: str) -> dict[str, tuple[np.dtype, ...]]:
    return {f"{stem}Kernel": tuple(TAGS[tag] for tag in tags.split())}


# The input and output dtypes of each Cast kernel.
CAST_KERNELS = {
    f"Cast{source}{target}Kernel": (TAGS[source], TAGS[target])
    for pair in _CASTS.split(", ")
    for source, target in (pair.split(), pair.split()[::-1])
}


def _wide(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *operands: function(*map(casts.widen, operands))


def _exactly(compare: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compares floats by their bits, as XLA would take subnormals for zero."""

    def function(x: jax.Array, y: jax.Array) -> jax.Array:
        if not casts.is_float(x.dtype):
            return compare(x, y)
        sizes = [floats.magnitude(floats.to_bits(v), x.dtype) for v in (x, y)]
        ranks = [floats.sort_key(floats.to_bits(v), x.dtype) for v in (x, y)]
        return compare(*ranks) & (jnp.maximum(*sizes) <= floats.bits_of(np.inf, x.dtype))

    return function


def _negate(x: jax.Array) -> jax.Array:
    """By the sign bit: Mosaic subtracts from zero, which loses -0 and subnormals."""
    if not casts.is_float(x.dtype):
        return -x
    return floats.from_bits(floats.to_bits(x) ^ floats.lowest_sort_key(x.dtype), x.dtype)


def _sine(name: str, number: int, quarter_turns: int, plain: Callable[..., jax.Array]) -> Row:
    general, shortcut = trig.sine(quarter_turns)
    kernels = _tagged(name.title(), "F16 F32 BF16")
    xla = trig.xla_path(plain, general, shortcut, is_odd=name == "sin")
    return Row(name, number, 1, FLOAT_DTYPES, kernels, plain, general, shortcut, xla)


def _keeping_subnormals(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For a function whose slope at 0 is 1: not every platform's own keeps a subnormal."""
    return lambda x: jnp.where(
        jnp.abs(x) < jnp.finfo(x.dtype).tiny, x, function(casts.widen(x)).astype(x.dtype)
    )


def _comparison(name: str, number: int, tags: str, compare: Callable[..., jax.Array]) -> Row:
    kernels = _tagged(name.title(), tags)
    return Row(name, number, 2, _NUMBERS, kernels, _exactly(compare), output=INT8)


_ALL = "F16 F32 BF16"
_ROWS = (
    Row(
        "cast",
        1,
        1,
        (*_NUMBERS, INT8),
        {name: pair[:1] for name, pair in CAST_KERNELS.items()},
        lambda x: x,
    ),
    Row(
        "muls", 2, 1, FLOAT_DTYPES, _tagged("Muls", _ALL), _wide(operator.mul), fields=("var_attr",)
    ),
    _sine("cos", 3, 1, _wide(jnp.cos)),
    _sine("sin", 4, 0, _keeping_subnormals(jnp.sin)),
    Row("neg", 5, 1, _NUMBERS, _tagged("Neg", "F16 BF16"), operator.neg, _negate),
    Row(
        "quant",
        6,
        1,
        FLOAT_DTYPES,
        _tagged("Quant", "F16"),
        quantisers.quantise_plainly,
        quantisers.quantise,
        output=INT8,
        fields=("input_scale", "input_offset"),
    ),
    Row("logical_not", 7, 1, (INT8,), _named("LogicalNot", "I8"), lambda x: x == 0),
    Row("add", 8, 2, _NUMBERS, _tagged("Add", f"{_ALL} I32 I64"), operator.add),
    Row("mul", 9, 2, _NUMBERS, _tagged("Mul", _ALL), operator.mul),
    Row("realdiv", 10, 2, FLOAT_DTYPES, _tagged("RealDiv", _ALL), _wide(floats.divide)),
    Row(
        "logical_and",
        11,
        2,
        (INT8,),
        _tagged("LogicalAnd", "Int8"),
        lambda x, y: (x != 0) & (y != 0),
    ),
    Row("logical_or", 12, 2, (INT8,), _tagged("LogicalOr", "Int8"), lambda x, y: (x | y) != 0),
    _comparison("less", 13, f"{_ALL} Int64", operator.lt),
    _comparison("greater", 14, f"{_ALL} Int64", operator.gt),
    Row("sub", 15, 2, _NUMBERS, _tagged("Sub", "F16 BF16 Int64"), operator.sub),
    _comparison("equal", 16, _ALL, operator.eq),
    Row(
        "quant_per_channel",
        17,
        3,
        FLOAT_DTYPES,
        _named("AtbQuantPerChannel", "F16 BF16"),
        quantisers.quantise_plainly,
        quantisers.quantise,
        output=INT8,
        shape=shapes.per_channel,
    ),
    Row(
        "dequant_per_channel",
        18,
        3,
        (INT8,),
        _named("AtbDequantPerChannel", "I8"),
        quantisers.dequantise,
        output=TAGS["F16"],
        shape=shapes.per_channel,
    ),
    Row(
        "dynamic_quant",
        19,
        1,
        FLOAT_DTYPES,
        _named("DynamicQuant", "F16 BF16"),
        lambda x, asymmetric: quantisers.DynamicQuantiser(asymmetric).plainly(x),
        output=INT8,
        outputs=3,
        fields=("asymmetric",),
        shape=shapes.rows,
    ),
    Row("tanh", 20, 1, FLOAT_DTYPES, _tagged("Tanh", "F16 BF16"), _wide(jnp.tanh)),
)
ROWS = {row.name: row for row in _ROWS}
