"""Sparse attention's operators, its derivative, and the jitted function that the API calls."""

import dataclasses
import functools
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from jax_ascend_ops.attention import reference, xla
from jax_ascend_ops.attention.kernels import cpu, gpu
from jax_ascend_ops.attention.operands import (
    AttentionGradients,
    AttentionInputs,
    AttentionResults,
    LatentKeys,
)
from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import REFERENCE, XLA
from jax_ascend_ops.core.indexing import clamp, int32, saturate_to_int32
from jax_ascend_ops.core.inputs import is_empty, keeping_64_bits
from jax_ascend_ops.core.operator import Operator, Request, TuningKey
from jax_ascend_ops.core.types import Array, ArrayType, Extent, PyTree
from jax_ascend_ops.indexer.sequences import visible_counts


def _result_types(
    inputs: AttentionInputs[ArrayType], *, scale: float, value_dim: Extent
) -> AttentionResults[ArrayType]:
    shape = inputs.q.shape[:3]
    return AttentionResults(
        jax.ShapeDtypeStruct((*shape, value_dim), inputs.q.dtype),
        jax.ShapeDtypeStruct(shape, inputs.sinks.dtype),
    )


def _gradient_types(
    inputs: AttentionInputs[ArrayType], *_: object, for_keys: bool, **__: object
) -> AttentionGradients[ArrayType]:
    if not for_keys:
        return AttentionGradients(inputs.q, None, None, inputs.sinks)
    assert not isinstance(inputs.keys, LatentKeys)
    return AttentionGradients(inputs.q, inputs.keys, inputs.values, inputs.sinks)


ATTENTION = Operator(
    name="sparse_attention",
    result_types=_result_types,
    reference=reference.attend,
    xla=xla.FORWARD,
    kernels={"cpu": cpu.FORWARD, "cuda": gpu.FORWARD},
    tuning_key=TuningKey(sizes=("value_dim",)),
)
# (inputs, results, their cotangents) -> gradients, with those of keys and values only `for_keys`
GRADIENT = Operator(
    name="sparse_attention_grad",
    result_types=_gradient_types,
    reference=reference.gradients,
    xla=xla.GRADIENT,
    kernels={"cpu": cpu.GRADIENT},
    tuning_key=TuningKey(sizes=("value_dim",)),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    """All that the backward pass keeps. `for_keys` says if keys or values are differentiated."""

    inputs: AttentionInputs[jax.Array]
    results: AttentionResults[jax.Array]
    for_keys: bool = dataclasses.field(metadata={"static": True})


def _forward(
    inputs: AttentionInputs[jax.Array], scale: float, value_dim: Extent, request: Request
) -> AttentionResults[jax.Array]:
    return compute(ATTENTION, request, inputs, scale=scale, value_dim=value_dim)


def _forward_and_residuals(
    primals: PyTree, scale: float, value_dim: Extent, request: Request
) -> tuple[AttentionResults[jax.Array], _Residuals]:
    inputs = custom_vjp_primal_tree_values(primals)
    # Frozen keys get no gradient, which would be as large as their whole cache.
    for_keys = not isinstance(inputs.keys, LatentKeys) and any(
        x is not None and x.perturbed for x in (primals.keys, primals.values)
    )
    with keeping_64_bits(inputs):
        results = _forward(inputs, scale, value_dim, request)
    return results, _Residuals(inputs, results, for_keys)


def _backward(
    scale: float, value_dim: Extent, request: Request, residuals: _Residuals, cotangents: PyTree
) -> tuple[PyTree]:
    # The XLA gradient inherits the forward pass's knobs, so that tests can force its pieces.
    step = request if request.implementation is XLA else request.for_step(GRADIENT)
    with keeping_64_bits(residuals):
        cotangents = AttentionResults._make(
            jnp.zeros_like(result) if isinstance(cotangent, SymbolicZero) else cotangent
            for result, cotangent in zip(residuals.results, cotangents, strict=True)
        )
        operands = residuals.inputs, residuals.results, cotangents
        gradients = compute(
            GRADIENT, step, *operands, scale=scale, value_dim=value_dim, for_keys=residuals.for_keys
        )
    return (AttentionInputs._make((*gradients[:3], None, gradients.sinks)),)


_forward_with_vjp = jax.custom_vjp(_forward, nondiff_argnums=(1, 2, 3))
_forward_with_vjp.defvjp(_forward_and_residuals, _backward, symbolic_zeros=True)

_Leaf = TypeVar("_Leaf", bound=Array)  # NumPy arrays stay on the host until they reach `attend`.


class Arguments(NamedTuple, Generic[_Leaf]):
    """The checked arrays of `sparse_attention`, with a `LatentCache` taken apart."""

    q: _Leaf
    k: _Leaf | LatentKeys[jax.Array]
    v: _Leaf | None
    indices: _Leaf
    block_table: _Leaf | None
    lengths: _Leaf | None
    query_lengths: _Leaf | None
    sinks: _Leaf | None


class Options(NamedTuple):
    """Its static arguments. `block_size` is that of a `LatentCache`, and otherwise None."""

    scale: float
    value_dim: int | None
    block_size: int | None
    causal: bool
    return_lse: bool


def _locate(
    arguments: Arguments[jax.Array], pool_size: Extent, block_size: Extent, causal: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The slot of each kept entry or -1, and for each query whether its table lacks a kept one."""
    positions, table = saturate_to_int32(arguments.indices), arguments.block_table
    batch, queries, _ = positions.shape
    capacity = pool_size if table is None else table.shape[1] * block_size
    lengths = jnp.full(batch, int32(capacity)) if arguments.lengths is None else arguments.lengths
    counts = visible_counts(
        lengths, arguments.query_lengths, queries=queries, capacity=capacity, causal=causal
    )
    is_kept = (positions >= 0) & (positions < counts[:, :, None])
    if table is None or is_empty(*positions.shape, capacity):
        return jnp.where(is_kept, positions, -1), None
    entries = clamp(lax.div(positions, int32(block_size)), table.shape[1])
    blocks = jax.vmap(lambda row, entries: row[entries])(saturate_to_int32(table), entries)
    exists = (blocks >= 0) & (blocks < int32(pool_size // block_size))
    slots = blocks * int32(block_size) + lax.rem(positions, int32(block_size))
    return jnp.where(is_kept & exists, slots, -1), (is_kept & ~exists).any(2)


def _attend(
    arguments: Arguments[jax.Array], options: Options, request: Request
) -> AttentionResults[jax.Array]:
    q, keys, values = arguments[:3]
    if isinstance(keys, LatentKeys):
        assert options.block_size is not None
        keys, pool_size, block_size = lax.stop_gradient(keys), keys.slots, options.block_size
    else:
        block_size = keys.shape[1]
        if arguments.block_table is not None:
            keys, values = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[None], (keys, values))
        pool_size = keys.shape[1]
    slots, lacks_a_block = _locate(arguments, pool_size, block_size, options.causal)

    sums = floats.accumulator_dtype(q.dtype)
    sinks = jnp.full(q.shape[2], -jnp.inf, sums) if arguments.sinks is None else arguments.sinks
    value_dim = (options.value_dim or q.shape[3]) if values is None else values.shape[3]
    if is_empty(*q.shape, *slots.shape, pool_size):
        out = jnp.zeros((*q.shape[:3], value_dim), q.dtype)
        _, results = meshes.vary_together(
            (arguments, AttentionResults(out, jnp.full(q.shape[:3], -jnp.inf, sums)))
        )
    else:
        inputs = AttentionInputs[jax.Array](q, keys, values, slots, sinks.astype(sums))
        function = _forward if request.implementation is REFERENCE else _forward_with_vjp
        results = function(meshes.vary_together(inputs), options.scale, value_dim, request)
    if lacks_a_block is None:
        return results
    # These are added, because the derivative of a select would copy the cotangent.
    marks = floats.nan_where(lacks_a_block, jnp.zeros(lacks_a_block.shape, sums))[:, :, None]
    out = lax.optimization_barrier(results.out)  # This lets a recent XLA add to it in place.
    return AttentionResults(out + marks[..., None].astype(q.dtype), results.lse + marks)


@functools.partial(jax.jit, static_argnames=("options", "request"))
def attend(
    arguments: Arguments[jax.Array], *, options: Options, request: Request
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`out`, or with `options.return_lse` the pair `(out, lse)`."""
    run = functools.partial(_attend, options=options, request=request)
    with jax.debug_infs(False):  # The -inf of a skipped entry never reaches the caller.
        out, lse = meshes.with_auto_axes(
            run, PartitionSpec(*meshes.spec_of(arguments.q)[:3]), arguments
        )
    return (out, lse) if options.return_lse else out
