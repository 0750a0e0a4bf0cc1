"""The 20 Elewise operators of Ascend Transformer Boost (ATB).

In these functions' descriptions, *floats* are float32, float16, bfloat16 and float64, and *numbers*
are floats, int32 and int64. Each takes `implementation`: None to choose automatically, or a name
such as "reference", "xla" or "pallas_gpu".
"""

from jax_ascend_ops.elewise.api import (
    add,
    cast,
    cos,
    dequant_per_channel,
    dynamic_quant,
    equal,
    greater,
    less,
    logical_and,
    logical_not,
    logical_or,
    mul,
    muls,
    neg,
    quant,
    quant_per_channel,
    realdiv,
    sin,
    sub,
    tanh,
)

__all__ = [
    "add",
    "cast",
    "cos",
    "dequant_per_channel",
    "dynamic_quant",
    "equal",
    "greater",
    "less",
    "logical_and",
    "logical_not",
    "logical_or",
    "mul",
    "muls",
    "neg",
    "quant",
    "quant_per_channel",
    "realdiv",
    "sin",
    "sub",
    "tanh",
]
