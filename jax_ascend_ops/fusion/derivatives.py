"""Runs a region so that its derivatives are those of the user's own steps.

The graph has lost the custom rules (relu's slope at 0 is 0, a maximum's is 1/2), so tangents go
through the steps that the region stands for. The kernel stores the matmul's result for them, and
XLA recomputes the rest of what they need inside the backward pass.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxprs_in_params
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.fusion import rules
from jax_ascend_ops.fusion.execution import MATMUL
from jax_ascend_ops.fusion.program import Environment, Step, Value
from jax_ascend_ops.fusion.region import Region

_SLOPE_NEEDS_NO_OPERAND = ("add", "sub", "neg", "convert_element_type", "copy", "stop_gradient")


def run_region(region: Region, request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    """The region's outputs."""
    if any(_has_custom_vjp(step.equation) for step in region.epilogue_steps):
        return _with_reverse_mode(region, request, *operands)
    return _with_both_modes(region, request, *operands)


def _fused(region: Region, request: Request, *operands: Any) -> list[Any]:
    specs = [PartitionSpec(*value.aval.sharding.spec) for value in region.outputs]
    function = functools.partial(compute, MATMUL, request, work=region.work)
    return [
        lax.convert_element_type_p.bind(y, new_dtype=y.dtype, weak_type=True, sharding=None)
        if value.aval.weak_type
        else y
        for y, value in zip(
            meshes.with_auto_axes(function, specs, *operands), region.outputs, strict=True
        )
    ]


_with_both_modes = jax.custom_jvp(_fused, nondiff_argnums=(0, 1))


@functools.partial(_with_both_modes.defjvp, symbolic_zeros=True)
def _jvp(region: Region, request: Request, operands: Any, operand_tangents: Any) -> Any:
    known = dict(zip(region.inputs, operands, strict=True))
    tangents = {
        value: tangent
        for value, tangent in zip(region.inputs, operand_tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
    }
    products, product_tangents = _push(region.product_steps, [region.product], known, tangents)
    stored = region if all(map(_is_affine, region.epilogue_steps)) else region.keeping_product
    results = dict(zip(stored.outputs, _with_both_modes(stored, request, *operands), strict=True))
    # If the product was not stored, its value is not used either, and is never computed.
    known[region.product] = results.get(region.product, products[0])
    _, found = _push(region.epilogue_steps, region.outputs, known, tangents | product_tangents)
    outputs = [results[value] for value in region.outputs]
    return outputs, [
        found[value] if value in found else SymbolicZero(jax.typeof(y).to_tangent_aval())
        for value, y in zip(region.outputs, outputs, strict=True)
    ]


def _push(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    known: Mapping[Value, Any],
    tangents: Mapping[Value, Any],
) -> tuple[Any, dict[Value, Any]]:
    """The values of `outputs`, and those of their tangents that are not always zero.

    A zero must not be made up: times an infinite slope further on, it would be NaN.
    """
    moved = set()

    def watched(value: Value, array: Any) -> Any:
        def rule(primals: Any, tangents: Any) -> Any:  # JAX calls it only if there is a tangent
            moved.add(value)
            return primals[0], tangents[0]

        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(rule)
        return identity(array)

    def function(moving: Sequence[Any]) -> list[Any]:
        environment = Environment(known)
        environment.write(tangents, moving)
        environment.run(steps)
        return [watched(value, environment[value]) for value in outputs]

    values, pushed = jax.jvp(function, [[known[x] for x in tangents]], [list(tangents.values())])
    return values, {value: t for value, t in zip(outputs, pushed, strict=True) if value in moved}


def _is_affine(step: Step) -> bool:
    scales = step.name in ("mul", "div") and step.inputs[1].is_literal
    return scales or step.name in _SLOPE_NEEDS_NO_OPERAND or rules.is_view(step)


def _has_custom_vjp(equation: Any) -> bool:
    if equation.primitive.name in ("custom_vjp_call", "custom_jvp_call"):
        return bool(equation.primitive.name == "custom_vjp_call")
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return any(map(_has_custom_vjp, inner))


def _forward(region: Region, request: Request, *operands: Any) -> Any:
    """A custom_vjp's own forward rule must run to give its residuals, so nothing is fused."""
    known = dict(zip(region.inputs, operands, strict=True))
    moving = {
        i: operand.value
        for i, operand in enumerate(operands)
        if operand.perturbed and is_float(operand.value.dtype)
    }

    def unfused(moved: dict[int, Any]) -> list[Any]:
        environment = Environment({value: operand.value for value, operand in known.items()})
        environment.write((region.inputs[i] for i in moved), moved.values())
        environment.run([*region.product_steps, *region.epilogue_steps])
        return environment.read(region.outputs)

    outputs, linear = jax.linearize(unfused, moving)
    return outputs, (linear, moving)


def _backward(region: Region, request: Request, residuals: Any, cotangents: Any) -> Any:
    linear, moving = residuals
    used = {
        i: each
        for i, each in enumerate(cotangents)
        if is_float(each.dtype) and not isinstance(each, SymbolicZero)
    }

    def used_tangents(tangents: dict[int, Any]) -> dict[int, Any]:
        return {i: tangent for i, tangent in enumerate(linear(tangents)) if i in used}

    (pulled,) = jax.linear_transpose(used_tangents, moving)(used)
    return tuple(pulled.get(i) for i in range(len(region.inputs)))


# A custom_vjp has no forward mode, and inside a custom_jvp's rule it could not be batched.
_with_reverse_mode = jax.custom_vjp(_fused, nondiff_argnums=(0, 1))
_with_reverse_mode.defvjp(_forward, _backward, symbolic_zeros=True)
