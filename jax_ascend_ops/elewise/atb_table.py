"""ATB's own table of Elewise types and kernels, from which `jao.atb` answers its questions.

An ATB kernel is a name for one type and dtype. It has nothing to do with the kernels in pallas/.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.elewise import api, checks

F16, F32, BF16 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(jnp.bfloat16)
I8, I32, I64 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)

# How ATB spells dtypes in the names of its kernels.
_TAGS = {"F16": F16, "F32": F32, "BF16": BF16, "I8": I8, "I32": I32, "I64": I64}
_TAGS |= {"Int8": I8, "Int64": I64}
_FLOAT_TAGS = ("F16", "F32", "BF16")
_CAST_PAIRS = (
    ("F16", "F32"),
    ("BF16", "F32"),
    ("I32", "I64"),
    ("F16", "I32"),
    ("F32", "I32"),
    ("I8", "F16"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class TypeRow:
    """One Elewise type: a row of the table.

    Attributes:
        function: The public function that computes it. `ElewiseType` has its name, in capitals.
        kernels: For the name of each of its kernels, the dtypes that it accepts as input 0.
        input_count: How many tensors ATB passes to it.
        output_count: How many tensors ATB expects from it.
        output_dtype: That of output 0, or None if it follows input 0. Further outputs are float32.
        fields: The fields of `ElewiseParam` that are passed on to `function`.
        output_shape: Checks the inputs' shapes, and returns that of output 0.
    """

    function: Callable[..., jax.Array | tuple[jax.Array, ...]]
    kernels: Mapping[str, tuple[np.dtype, ...]]
    input_count: int = 1
    output_count: int = 1
    output_dtype: np.dtype | None = None
    fields: tuple[str, ...] = ()
    output_shape: Callable[..., Shape] = checks.unary_shape


def _one_per_tag(stem: str, *tags: str) -> dict[str, tuple[np.dtype, ...]]:
    return {f"{stem}{tag}Kernel": (_TAGS[tag],) for tag in tags}


def _binary(
    function: Callable[..., jax.Array], stem: str, *tags: str, output_dtype: np.dtype | None = None
) -> TypeRow:
    return TypeRow(
        function,
        _one_per_tag(stem, *tags),
        input_count=2,
        output_dtype=output_dtype,
        output_shape=checks.broadcast_shape,
    )


def _per_channel(
    function: Callable[..., jax.Array], kernel: str, *dtypes: np.dtype, output_dtype: np.dtype
) -> TypeRow:
    return TypeRow(
        function,
        {kernel: dtypes},
        input_count=3,
        output_dtype=output_dtype,
        output_shape=checks.per_channel_shape,
    )


_CASTS = {
    f"Cast{source}{target}Kernel": (_TAGS[source], _TAGS[target])
    for pair in _CAST_PAIRS
    for source, target in (pair, pair[::-1])
}
# The output dtype of each Cast kernel.
CAST_TARGETS = {name: target for name, (_, target) in _CASTS.items()}

TYPE_ROWS = (
    TypeRow(api.cast, {name: (source,) for name, (source, _) in _CASTS.items()}),
    TypeRow(api.muls, _one_per_tag("Muls", *_FLOAT_TAGS), fields=("var_attr",)),
    TypeRow(api.cos, _one_per_tag("Cos", *_FLOAT_TAGS)),
    TypeRow(api.sin, _one_per_tag("Sin", *_FLOAT_TAGS)),
    TypeRow(api.neg, _one_per_tag("Neg", "F16", "BF16")),
    TypeRow(
        api.quant,
        _one_per_tag("Quant", "F16"),
        output_dtype=I8,
        fields=("input_scale", "input_offset"),
    ),
    TypeRow(api.logical_not, {"LogicalNotKernel": (I8,)}),
    _binary(api.add, "Add", *_FLOAT_TAGS, "I32", "I64"),
    _binary(api.mul, "Mul", *_FLOAT_TAGS),
    _binary(api.realdiv, "RealDiv", *_FLOAT_TAGS),
    _binary(api.logical_and, "LogicalAnd", "Int8"),
    _binary(api.logical_or, "LogicalOr", "Int8"),
    _binary(api.less, "Less", *_FLOAT_TAGS, "Int64", output_dtype=I8),
    _binary(api.greater, "Greater", *_FLOAT_TAGS, "Int64", output_dtype=I8),
    _binary(api.sub, "Sub", "F16", "BF16", "Int64"),
    _binary(api.equal, "Equal", *_FLOAT_TAGS, output_dtype=I8),
    _per_channel(api.quant_per_channel, "AtbQuantPerChannelKernel", F16, BF16, output_dtype=I8),
    _per_channel(api.dequant_per_channel, "AtbDequantPerChannelKernel", I8, output_dtype=F16),
    TypeRow(
        api.dynamic_quant,
        {"DynamicQuantKernel": (F16, BF16)},
        output_count=3,  # ATB's kernel has the offset output even when it does not write it.
        output_dtype=I8,
        fields=("asymmetric",),
        output_shape=checks.dynamic_quant_shape,
    ),
    TypeRow(api.tanh, _one_per_tag("Tanh", "F16", "BF16")),
)
