"""Runs a region so that it has the derivatives of the user's own steps.

A graph has lost the custom rules: at 0 the slope of relu is 0, but that of the `max` inside it is
1/2. So tangents are pushed through the original steps. The kernel stores the product for this, and
XLA recomputes any other intermediate value that the backward pass needs.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import PyTree
from jax_ascend_ops.fusion import policies
from jax_ascend_ops.fusion.operator import compute_graph
from jax_ascend_ops.fusion.partitioned import GraphInputs
from jax_ascend_ops.fusion.tracing import rules
from jax_ascend_ops.fusion.tracing.program import Environment, Step, Value
from jax_ascend_ops.fusion.tracing.region import Region

_Tangent: TypeAlias = jax.Array | SymbolicZero
# Some of a region's inputs or outputs, or their tangents, by position.
_ByPosition: TypeAlias = dict[int, jax.Array]

_AFFINE_PRIMITIVES = (
    primitives.add_p,
    primitives.sub_p,
    primitives.neg_p,
    primitives.convert_element_type_p,
    primitives.copy_p,
    primitives.stop_gradient_p,
)


def run_region(region: Region, request: Request, inputs: GraphInputs) -> Sequence[jax.Array]:
    """The region's outputs."""
    if any(_has_custom_vjp(step.equation) for step in region.epilogue_steps):
        outputs = _with_custom_vjp(region, request, *inputs)
    else:
        outputs = _with_custom_jvp(region, request, *inputs)
    # A region whose inputs have no tangents, such as a frozen layer, never reaches the rules below.
    plain_ops = _plain_ops([*region.product_steps, *region.epilogue_steps])
    return [policies.saved_like(plain_ops, y, until_differentiated=True) for y in outputs]


def _plain_ops(steps: Sequence[Step]) -> policies.PlainOps:
    """The matmuls and the calls of `checkpoint_name` among the steps, and in their bodies."""
    outermost = [step.equation for step in steps]

    def equations() -> Iterator[JaxprEqn]:
        bodies = (body for each in outermost for body in jaxprs_in_params(each.params))
        for each in (*outermost, *(each for body in bodies for each in equations_of(body))):
            if each.primitive in (primitives.dot_general_p, primitives.name_p):
                yield each

    return policies.PlainOps(equations)


def _compute_region(region: Region, request: Request, *inputs: jax.Array) -> list[jax.Array]:
    """The region's outputs, with the shardings and weak types that the original steps gave."""
    specs = [PartitionSpec(*value.aval.sharding.spec) for value in region.outputs]
    function = functools.partial(compute_graph, request, region.graph)
    results = meshes.with_auto_axes(function, specs, *inputs)
    return [
        _weakly_typed(y) if value.aval.weak_type else y
        for y, value in zip(results, region.outputs, strict=True)
    ]


def _weakly_typed(x: jax.Array) -> jax.Array:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


_with_custom_jvp = jax.custom_jvp(_compute_region, nondiff_argnums=(0, 1))


@functools.partial(_with_custom_jvp.defjvp, symbolic_zeros=True)
def _jvp(
    region: Region, request: Request, inputs: GraphInputs, input_tangents: Sequence[_Tangent]
) -> tuple[list[jax.Array], PyTree]:
    primals = dict(zip(region.inputs, inputs, strict=True))
    tangents = {
        value: tangent
        for value, tangent in zip(region.inputs, input_tangents, strict=True)
        if is_float(value.aval.dtype) and not isinstance(tangent, SymbolicZero)
    }
    unfused_products, product_tangents = _jvp_of_steps(
        region.product_steps, region.products, primals, tangents
    )
    # The derivative of an affine epilogue does not depend on the product, which then need not be
    # stored. The unfused product stands in for it, and is removed as dead code.
    is_affine = all(map(_is_affine, region.epilogue_steps))
    forward = region if is_affine else region.with_product_output
    results = dict(zip(forward.outputs, _with_custom_jvp(forward, request, *inputs), strict=True))
    dots = _plain_ops(region.product_steps)
    for product, unfused in zip(region.products, unfused_products, strict=True):
        primals[product] = unfused if is_affine else policies.saved_like(dots, results[product])
    recomputed, nonzero = _jvp_of_steps(
        region.epilogue_steps, region.outputs, primals, tangents | product_tangents
    )
    # Under a checkpoint that saves products, the backward pass must not run the kernel again for
    # its outputs. They are recomputed from the products, or saved if there are none.
    plain_ops = _plain_ops([*region.product_steps, *region.epilogue_steps])
    outputs = [
        policies.saved_like(plain_ops, results[value])
        if is_affine
        else policies.recomputed_as(plain_ops, results[value], substitute)
        for value, substitute in zip(region.outputs, recomputed, strict=True)
    ]
    return outputs, [
        nonzero[value] if value in nonzero else SymbolicZero(jax.typeof(y).to_tangent_aval())
        for value, y in zip(region.outputs, outputs, strict=True)
    ]


def _jvp_of_steps(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    primals: Mapping[Value, jax.Array],
    tangents: Mapping[Value, jax.Array],
) -> tuple[list[jax.Array], dict[Value, jax.Array]]:
    """The values of `outputs`, and those of their tangents that are not symbolic zeros.

    `jax.jvp` turns a symbolic zero into an array of zeros. That must not be passed on, because
    multiplied by an infinite slope later it would give NaN.
    """
    has_tangent = set()

    def record_tangent(value: Value, array: jax.Array) -> jax.Array:
        """The identity. JAX calls its rule only if the array's tangent is not a symbolic zero."""

        def rule(xs: Sequence[jax.Array], dxs: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            has_tangent.add(value)
            return xs[0], dxs[0]

        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(rule)
        return identity(array)

    def function(perturbed: Sequence[jax.Array]) -> list[jax.Array]:
        environment = Environment(primals)
        environment.write(tangents, perturbed)
        environment.run(steps)
        return [record_tangent(value, environment[value]) for value in outputs]

    ys, dys = jax.jvp(function, [[primals[x] for x in tangents]], [list(tangents.values())])
    return ys, {value: dy for value, dy in zip(outputs, dys, strict=True) if value in has_tangent}


def _is_affine(step: Step) -> bool:
    """Whether the step's derivative is the same for all values of its operands."""
    if step.primitive in (primitives.mul_p, primitives.div_p):
        return step.inputs[1].is_literal
    return step.primitive in _AFFINE_PRIMITIVES or rules.is_view(step)


def _has_custom_vjp(equation: JaxprEqn) -> bool:
    """Whether differentiating the equation uses a `custom_vjp`. A `custom_jvp` hides its body."""
    if equation.primitive in (primitives.custom_vjp_call_p, primitives.custom_jvp_call_p):
        return equation.primitive is primitives.custom_vjp_call_p
    nested = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return any(map(_has_custom_vjp, nested))


class _Residuals(NamedTuple):
    linearised: Callable[[_ByPosition], list[jax.Array]]
    perturbed: _ByPosition


def _forward(
    region: Region, request: Request, *inputs: CustomVJPPrimal
) -> tuple[list[jax.Array], _Residuals]:
    """Runs the steps unfused, because the user's forward rule must run to give its residuals."""
    primals = {value: x.value for value, x in zip(region.inputs, inputs, strict=True)}
    perturbed = {
        i: x.value for i, x in enumerate(inputs) if x.perturbed and is_float(x.value.dtype)
    }

    def unfused(arrays: _ByPosition) -> list[jax.Array]:
        environment = Environment(primals)
        environment.write((region.inputs[i] for i in arrays), arrays.values())
        environment.run([*region.product_steps, *region.epilogue_steps])
        return environment.read(region.outputs)

    outputs, linearised = jax.linearize(unfused, perturbed)
    return outputs, _Residuals(linearised, perturbed)


def _backward(
    region: Region, request: Request, residuals: _Residuals, cotangents: Sequence[_Tangent]
) -> tuple[jax.Array | None, ...]:
    # Zero cotangents are left out, because one times an infinite slope would give NaN.
    nonzero = {
        i: cotangent
        for i, cotangent in enumerate(cotangents)
        if is_float(cotangent.dtype) and not isinstance(cotangent, SymbolicZero)
    }

    def linear(tangents: _ByPosition) -> _ByPosition:
        return {i: dy for i, dy in enumerate(residuals.linearised(tangents)) if i in nonzero}

    (gradients,) = jax.linear_transpose(linear, residuals.perturbed)(nonzero)
    return tuple(gradients.get(i) for i in range(len(region.inputs)))


# For a region that contains a custom_vjp. That has no forward mode, and inside the rule of a
# custom_jvp it could not be batched.
_with_custom_vjp = jax.custom_vjp(_compute_region, nondiff_argnums=(0, 1))
_with_custom_vjp.defvjp(_forward, _backward, symbolic_zeros=True)
