"""Runs a row on checked operands, with its derivatives and on any mesh."""

import functools
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.inputs import device_dtype
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.tangents import tangent_of
from jax_ascend_ops.elewise import quantisers
from jax_ascend_ops.elewise.operator import OPERATORS
from jax_ascend_ops.elewise.table import ROWS

_Attributes = tuple[tuple[str, Any], ...]


def launch(name: str, implementation: Any, *operands: Any, **attributes: Any) -> Any:
    """The row's result. Its `dtype` defaults to the row's own, or else the first operand's."""
    if name != "dynamic_quant":
        output = ROWS[name].output
        attributes.setdefault("dtype", device_dtype(operands[0]) if output is None else output)
    return _launch(name, Request.of(implementation), tuple(attributes.items()), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(name: str, request: Request, attributes: _Attributes, *operands: jax.Array) -> Any:
    specs: Any = meshes.broadcast_spec(*map(meshes.spec_of, operands))
    if name == "dynamic_quant":
        specs = (specs, *[PartitionSpec(*tuple(specs)[:-1])] * (1 + dict(attributes)["asymmetric"]))
    function = _computed if request.name == "reference" else _differentiable

    def on_mesh(*operands: jax.Array) -> Any:
        return function(name, request, attributes, *meshes.vary_together(operands))

    return meshes.with_auto_axes(on_mesh, specs, *operands)


def _computed(name: str, request: Request, attributes: _Attributes, *operands: jax.Array) -> Any:
    return compute(OPERATORS[name], request, *operands, **dict(attributes))


_differentiable = jax.custom_jvp(_computed, nondiff_argnums=(0, 1, 2))


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(name: str, request: Request, attributes: _Attributes, operands: Any, tangents: Any) -> Any:
    y = _differentiable(name, request, attributes, *operands)
    if name == "sin":
        return y, _differentiable("cos", request, attributes, *operands) * tangents[0]
    if name == "cos":
        return y, -_differentiable("sin", request, attributes, *operands) * tangents[0]
    reference = functools.partial(OPERATORS[name].reference, **dict(attributes))
    return y, tangent_of(reference, operands, tangents)


@functools.partial(jax.jit, static_argnames=("x_dtype", "divides"))
def static_factor(scale: jax.Array, *, x_dtype: Any, divides: bool) -> jax.Array:
    scale = lax.stop_gradient(scale).reshape(())
    return quantisers.static_factor(scale, x_dtype, divides=divides)
