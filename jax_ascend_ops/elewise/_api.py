"""The public Elewise functions and their derivatives."""

import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.inputs import as_float_array
from jax_ascend_ops.core.operator import Operator, Request
from jax_ascend_ops.elewise._operators import COS, SIN


def sin(x: Any, *, implementation: str | None = None) -> jax.Array:
    """The sine of `x` in radians, within 4 ULP for every finite float32.

    ±0 and tiny values give themselves; ±inf and NaN give NaN. Differentiable in both modes.

    Args:
        x: Any shape; float32, float16 or bfloat16 (computed in float32), or float64.
        implementation: None for the best one here, or a name.

    Returns:
        An array of the shape and dtype of `x`.
    """
    return _map(as_float_array("x", x), operator=SIN, request=Request.of(implementation))


def cos(x: Any, *, implementation: str | None = None) -> jax.Array:
    """The cosine of `x` in radians, within 4 ULP for every finite float32.

    ±0 and tiny values give 1; ±inf and NaN give NaN. Arguments and result are as for `sin`.
    """
    return _map(as_float_array("x", x), operator=COS, request=Request.of(implementation))


@functools.partial(jax.jit, static_argnames=("operator", "request"))
def _map(x: jax.Array, *, operator: Operator, request: Request) -> jax.Array:
    function = compute if request.name == "reference" else _differentiable
    result_spec = PartitionSpec(*meshes.spec_of(x))
    return meshes.on_any_mesh(functools.partial(function, operator, request), result_spec, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(operator: Operator, request: Request, x: jax.Array) -> jax.Array:
    return compute(operator, request, x)


@_differentiable.defjvp
def _jvp(operator: Operator, request: Request, primals: Any, tangents: Any) -> Any:
    (x,), (tangent,) = primals, tangents
    if operator is SIN:
        slope = _differentiable(COS, request, x)
    else:
        slope = -_differentiable(SIN, request, x)
    return _differentiable(operator, request, x), slope * tangent
