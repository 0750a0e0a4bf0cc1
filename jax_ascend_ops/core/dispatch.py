"""The primitive through which operators run, so that the choice is made at lowering."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.choice import Choice, choose, reference_choice
from jax_ascend_ops.core.device import NAMED_DEVICES, declare_tpu_kind, lowering_device
from jax_ascend_ops.core.implementations import COMPILED_KERNELS, REFERENCE
from jax_ascend_ops.core.operator import Call, Operator, Request
from jax_ascend_ops.core.types import PyTree

# Computes `call` from the flat arrays of its operands.
operator_p = Primitive("ascend_op")
operator_p.multiple_results = True

# The identity. It shows `explain` the calls that are traced inline instead of bound as operator_p.
inline_mark_p = Primitive("ascend_op_inline")


def compute(
    operator: Operator, request: Request, *operands: PyTree, **attributes: Hashable
) -> PyTree:
    """Applies `operator` to checked operands, and returns what its `result_types` describes."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    call = Call(operator, request, tuple(attributes.items()), types)
    arrays = meshes.vary_together(jax.tree.leaves(operands))
    if request.implementation is REFERENCE or request.interpreted:
        # These are traced inline: the reference must stay open to every transformation, and the
        # interpreters' ordered callbacks cannot be lowered from inside a primitive. Neither depends
        # on the platform.
        arrays[0] = inline_mark_p.bind(arrays[0], call=call)
        function = _implementation(call, choose(call, NAMED_DEVICES["cpu"]))
        if request.interpreted:
            function = jax.custom_batching.sequential_vmap(meshes.without_varying_axes(function))
        # Kernels do not track varying axes, so the results inherit those of the operands.
        _, results = meshes.vary_together((arrays, function(*arrays)))
    else:
        results = operator_p.bind(*arrays, call=call)
    return jax.tree.unflatten(jax.tree.structure(call.result_types()), results)


def _implementation(call: Call, choice: Choice) -> Callable[..., list[jax.Array]]:
    """The chosen function, mapped over the call's `vmaps`."""
    function = choice.function
    for batched in call.vmaps:
        if choice.implementation.is_kernel:
            function = functools.partial(_sequential_vmap, function, batched)
        else:
            function = jax.vmap(function, [0 if each else None for each in batched])
    return function


def _sequential_vmap(
    function: Callable[..., list[jax.Array]], batched: Sequence[bool], *operands: jax.Array
) -> list[jax.Array]:
    """`vmap` as a loop, for a kernel.

    FP8 is sliced and stacked as bytes, because XLA on a CPU would convert it and rewrite its NaNs.
    """
    result_dtypes: list[DTypeLike] = []

    def as_bytes_if_fp8(x: jax.Array) -> jax.Array:
        is_fp8 = jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits == 8
        return x.view(jnp.uint8) if is_fp8 else x

    def one(slices: list[jax.Array | None]) -> list[jax.Array]:
        pairs = zip(operands, slices, strict=True)
        results = function(*(x if piece is None else piece.view(x.dtype) for x, piece in pairs))
        result_dtypes[:] = [result.dtype for result in results]
        return list(map(as_bytes_if_fp8, results))

    pairs = zip(operands, batched, strict=True)
    stacked = lax.map(one, [as_bytes_if_fp8(x) if each else None for x, each in pairs])
    return [x.view(dtype) for x, dtype in zip(stacked, result_dtypes, strict=True)]


def _abstract_eval(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    shapes = [aval.shape for aval in avals]
    batch_shape = []
    for batched in reversed(call.vmaps):
        batch_shape.append(shapes[batched.index(True)][0])
        shapes = [s[1:] if each else s for s, each in zip(shapes, batched, strict=True)]
    return [
        meshes.result_aval(avals[0], (*batch_shape, *result.shape), result.dtype)
        for result in jax.tree.leaves(call.result_types())
    ]


def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: ir.Value, call: Call
) -> PyTree:
    exported = ctx.module_context.lowering_parameters.for_export
    partitions = meshes.partition_count(ctx.module_context.axis_context)
    device = lowering_device(platform or "other")
    device = dataclasses.replace(device, exported=exported, partitions=partitions)
    choice = choose(call, device, partitioned=partitions > 1)
    function = _implementation(call, choice)
    allows_x64 = choice.implementation.allows_x64
    with declare_tpu_kind(device), call.keeping_64_bits() if allows_x64 else jax.enable_x64(False):
        return mlir.lower_fun(function, multiple_results=True)(
            meshes.unvarying_context(ctx), *operands
        )


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int]]:
    batched = tuple(axis is not None for axis in axes)
    operands = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    results = NotImplemented
    if call.operator.fold_batch is not None and not call.vmaps:
        attributes = dict(call.attributes)
        results = call.operator.fold_batch(
            functools.partial(compute, call.operator, call.request, **attributes),
            call.unflatten(operands),
            call.unflatten(batched),
            **attributes,
        )
    if results is NotImplemented:
        mapped = dataclasses.replace(call, vmaps=(*call.vmaps, batched))
        results = operator_p.bind(*operands, call=mapped)
    flat = jax.tree.leaves(results)
    return flat, [0] * len(flat)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, call: Call
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Differentiates the reference. Public functions bring their own first derivatives."""
    reference = _implementation(call, reference_choice(call))
    _, tangents_out = jax.jvp(reference, list(primals), list(map(ad.instantiate_zeros, tangents)))
    return operator_p.bind(*primals, call=call), tangents_out


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: jax.Array | ad.UndefinedPrimal, call: Call
) -> list[jax.Array | None]:
    """Transposes the reference, for a call that is linear in the operands that are not known."""
    reference = _implementation(call, reference_choice(call))
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(values: dict[int, jax.Array]) -> list[jax.Array]:
        return reference(*(values.get(i, x) for i, x in enumerate(operands)))

    (pulled,) = jax.linear_transpose(of_linear, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return [pulled.get(i) for i in range(len(operands))]


@functools.partial(jax.jit, static_argnames="call")
def _run_eagerly(*operands: jax.Array, call: Call) -> list[jax.Array]:
    return operator_p.bind(*operands, call=call)


def _impl(*operands: jax.Array, call: Call) -> list[jax.Array]:
    # Under disable_jit, or when debug_nans finds a NaN, JAX would run the jitted function op by op,
    # which calls this rule again without end. So those modes are handled here.
    watched = {"nan": jax.debug_nans.value, "inf": jax.debug_infs.value}
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _run_eagerly(*operands, call=call)
    for name, is_watched in watched.items():
        if is_watched and any(getattr(jnp, f"is{name}")(result).any() for result in results):
            raise FloatingPointError(f"invalid value ({name}) encountered in {call}")
    return results


operator_p.def_impl(_impl)
operator_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[operator_p] = _batch
ad.primitive_jvps[operator_p] = _jvp
ad.primitive_transposes[operator_p] = _transpose
for _platform in (None, *COMPILED_KERNELS):
    mlir.register_lowering(operator_p, functools.partial(_lower, _platform), platform=_platform)

inline_mark_p.def_impl(lambda x, *, call: x)
inline_mark_p.def_abstract_eval(lambda x, *, call: x)
batching.defvectorized(inline_mark_p)
ad.defjvp(inline_mark_p, lambda tangent, x, *, call: tangent)
ad.primitive_transposes[inline_mark_p] = lambda cotangent, x, *, call: [cotangent]
mlir.register_lowering(inline_mark_p, lambda ctx, x, *, call: [x])
