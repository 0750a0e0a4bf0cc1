"""The `Operator` record of each Elewise function, with their derivatives and their `vmap`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import add, eq, gt, lt, mul, sub
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import division, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import REFERENCE, ImplementationName
from jax_ascend_ops.core.inputs import keeping_64_bits
from jax_ascend_ops.core.operator import Backend, Operator, Request, TuningKey
from jax_ascend_ops.core.tangents import tangent_of
from jax_ascend_ops.core.types import Array, ArrayType, PyTree
from jax_ascend_ops.elewise import kernels, quantisers, reference, trig, xla
from jax_ascend_ops.elewise.formulas import Formula, exact_comparison, in_32_bits, negate
from jax_ascend_ops.pallas.map.arithmetic import Pointwise, Shortcut

_Attributes: TypeAlias = tuple[tuple[str, Hashable], ...]


def _fold_batch(
    compute: Callable[..., PyTree],
    operands: Sequence[jax.Array],
    batched: Sequence[bool],
    **_: Hashable,
) -> PyTree:
    """Pads each batched operand to a common rank, so that the batch axis broadcasts too."""
    pairs = list(zip(operands, batched, strict=True))
    rank = max(x.ndim - is_batched for x, is_batched in pairs)
    return compute(
        *(
            jnp.expand_dims(x, range(1, 2 + rank - x.ndim)) if is_batched else x
            for x, is_batched in pairs
        )
    )


def _pointwise_type(*operands: ArrayType, dtype: np.dtype, **_: Hashable) -> ArrayType:
    return jax.ShapeDtypeStruct(lax.broadcast_shapes(*(x.shape for x in operands)), dtype)


def _on_whole_arrays(formula: Formula) -> Formula:
    """Broadcasts the operands for `formula`, and converts its result to the attribute `dtype`."""

    def function(*operands: jax.Array, dtype: np.dtype, **attributes: Hashable) -> jax.Array:
        shape = lax.broadcast_shapes(*(x.shape for x in operands))
        return formula(*(jnp.broadcast_to(x, shape) for x in operands), **attributes).astype(dtype)

    return function


def _pointwise(
    name: str,
    reference_formula: Formula,
    formula: Formula,
    *,
    shortcut: Shortcut | None = None,
    xla_path: Backend | None = None,
    takes_divide: bool = False,
) -> Operator:
    """An elementwise operator. Its attributes are the result's `dtype` and the formulas' keywords.

    Args:
        formula: What the kernels compute, and XLA too unless there is an `xla_path`.
        shortcut: A cheaper version of `formula` for the kernels.
        takes_divide: Whether `formula` takes the platform's division, as the keyword `divide`.
    """
    for_xla = functools.partial(formula, divide=division.divide) if takes_divide else formula
    return Operator(
        name=name,
        result_types=_pointwise_type,
        reference=_on_whole_arrays(reference_formula),
        xla=xla_path or Backend.untiled(_on_whole_arrays(for_xla)),
        kernels=kernels.pointwise(Pointwise(formula, shortcut), takes_divide=takes_divide),
        fold_batch=_fold_batch,
        tuning_key=TuningKey(stored_names={"in_float16": "in_half"}),
    )


def _sine(name: str, reference_formula: Formula, quarter_turns: trig.QuarterTurns) -> Operator:
    return _pointwise(
        name,
        reference_formula,
        functools.partial(trig.sine, quarter_turns=quarter_turns),
        shortcut=trig.shortcut(quarter_turns),
        xla_path=xla.sine(quarter_turns),
    )


def _dynamic_quant_types(x: ArrayType, *, asymmetric: bool) -> tuple[ArrayType, ...]:
    codes = jax.ShapeDtypeStruct(x.shape, jnp.int8)
    per_row = jax.ShapeDtypeStruct(x.shape[:-1], jnp.float32)
    return (codes, per_row, per_row) if asymmetric else (codes, per_row)


CAST = _pointwise("cast", reference.cast, lambda x: x)
MULS = _pointwise("muls", reference.muls, in_32_bits(mul))
SIN = _sine("sin", reference.sin, quarter_turns=0)
COS = _sine("cos", reference.cos, quarter_turns=1)
TANH = _pointwise("tanh", reference.tanh, in_32_bits(jnp.tanh))
NEG = _pointwise("neg", reference.neg, in_32_bits(negate))
ADD = _pointwise("add", reference.add, add)
SUB = _pointwise("sub", reference.sub, sub)
MUL = _pointwise("mul", reference.mul, mul)
REALDIV = _pointwise(
    "realdiv", reference.realdiv, in_32_bits(lambda x, y, divide: divide(x, y)), takes_divide=True
)
LESS = _pointwise("less", reference.less, exact_comparison(lt))
GREATER = _pointwise("greater", reference.greater, exact_comparison(gt))
EQUAL = _pointwise("equal", reference.equal, exact_comparison(eq))
LOGICAL_NOT = _pointwise("logical_not", reference.logical_not, lambda x: x == 0)
LOGICAL_AND = _pointwise("logical_and", reference.logical_and, lambda x, y: (x != 0) & (y != 0))
LOGICAL_OR = _pointwise("logical_or", reference.logical_or, lambda x, y: (x | y) != 0)
QUANT = _pointwise("quant", reference.quantise, in_32_bits(quantisers.quantise), takes_divide=True)
QUANT_PER_CHANNEL = _pointwise(
    "quant_per_channel", reference.quantise, in_32_bits(quantisers.quantise), takes_divide=True
)
DEQUANT_PER_CHANNEL = _pointwise("dequant_per_channel", reference.dequantise, quantisers.dequantise)
DYNAMIC_QUANT = Operator(
    name="dynamic_quant",
    result_types=_dynamic_quant_types,
    reference=reference.dynamic_quant,
    xla=xla.DYNAMIC_QUANT,
    kernels=kernels.DYNAMIC_QUANT,
    fold_batch=_fold_batch,
)


def apply(
    operator: Operator,
    implementation: ImplementationName | None,
    *operands: Array,
    **attributes: Hashable,
) -> PyTree:
    """Runs one of these operators on checked operands: under jit, differentiably, on any mesh."""
    return _apply(operator, Request.of(implementation), tuple(attributes.items()), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply(
    operator: Operator, request: Request, attributes: _Attributes, *operands: jax.Array
) -> PyTree:
    # Each result is sharded as the broadcast operands are. A per-row result lacks their last axis.
    spec = tuple(meshes.broadcast_spec(*map(meshes.spec_of, operands)))
    result_specs = jax.tree.map(
        lambda result: PartitionSpec(*spec[: result.ndim]),
        operator.result_types(*operands, **dict(attributes)),
    )
    # JAX differentiates the reference directly, so that it stays open to every transformation.
    function = _compute if request.implementation is REFERENCE else _compute_with_jvp

    def on_mesh(*operands: jax.Array) -> PyTree:
        return function(operator, request, attributes, *meshes.vary_together(operands))

    return meshes.with_auto_axes(on_mesh, result_specs, *operands)


def _compute(
    operator: Operator, request: Request, attributes: _Attributes, *operands: jax.Array
) -> PyTree:
    return compute(operator, request, *operands, **dict(attributes))


_compute_with_jvp = jax.custom_jvp(_compute, nondiff_argnums=(0, 1, 2))


@functools.partial(_compute_with_jvp.defjvp, symbolic_zeros=True)
def _jvp(
    operator: Operator,
    request: Request,
    attributes: _Attributes,
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | SymbolicZero],
) -> tuple[PyTree, PyTree]:
    with keeping_64_bits((operands, operator.result_types(*operands, **dict(attributes)))):
        y = _compute_with_jvp(operator, request, attributes, *operands)
        if operator in (SIN, COS):
            # Each is the other's derivative, so the gradient runs on the same fast implementation.
            (x,), (dx,) = operands, tangents
            if operator is SIN:
                return y, _compute_with_jvp(COS, request, attributes, x) * dx
            return y, -_compute_with_jvp(SIN, request, attributes, x) * dx
        plain = functools.partial(operator.reference, **dict(attributes))
        return y, tangent_of(plain, operands, tangents)
