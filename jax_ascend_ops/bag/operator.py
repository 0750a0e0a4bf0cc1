"""The bag's `Operator` records, its `vmap` rule, and the rule that ties it to its gradients."""

import functools
import math
from collections.abc import Callable
from types import NotImplementedType
from typing import TypeAlias, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag import reference, row_sharding
from jax_ascend_ops.bag.bags import MAX_POSITIONS, Bags, by_feature, by_sample, pooled_dtype
from jax_ascend_ops.bag.kernels import forward as forward_kernels
from jax_ascend_ops.bag.kernels import gradient as gradient_kernels
from jax_ascend_ops.bag.options import CommonAttributes, ForwardAttributes, Options
from jax_ascend_ops.bag.packing import row_width
from jax_ascend_ops.bag.xla import forward as xla_forward
from jax_ascend_ops.bag.xla import gradient as xla_gradient
from jax_ascend_ops.bag.xla import row_wise as xla_row_wise
from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import REFERENCE, XLA
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32
from jax_ascend_ops.core.inputs import is_static, keeping_64_bits
from jax_ascend_ops.core.operator import Operator, Request, TuningKey
from jax_ascend_ops.core.types import ArrayType, Extent, PyTree

# y [B, D], and the position of each maximum [B, D] if it was asked for.
Pooled: TypeAlias = tuple[jax.Array, jax.Array | None]
# What the backward pass keeps: the table, the bags and the argmax. None of it has size [N, D].
_Residuals: TypeAlias = tuple[jax.Array, Bags, jax.Array | None]


def _bounds_type(offsets: ArrayType, end: ArrayType, *, append_end: bool) -> ArrayType:
    return jax.ShapeDtypeStruct((offsets.shape[0] + int(append_end),), jnp.int32)


def _forward_types(
    table: ArrayType, bags: Bags, **attributes: Unpack[ForwardAttributes]
) -> tuple[ArrayType, ArrayType | None]:
    shape = (bags.num_bags, row_width(table, attributes.get("packing")))
    argmax = jax.ShapeDtypeStruct(shape, jnp.int32) if attributes["find_argmax"] else None
    return jax.ShapeDtypeStruct(shape, pooled_dtype(table.dtype, attributes)), argmax


def _dense_gradient_type(
    cotangent: ArrayType, bags: Bags, argmax: ArrayType | None, *, table_rows: Extent, **_: object
) -> ArrayType:
    return jax.ShapeDtypeStruct((table_rows, cotangent.shape[1]), cotangent.dtype)


def _sparse_gradient_types(
    cotangent: ArrayType, bags: Bags, argmax: ArrayType | None, **_: object
) -> tuple[ArrayType, ArrayType]:
    return (
        jax.ShapeDtypeStruct((bags.indices.size,), jnp.int32),
        jax.ShapeDtypeStruct((bags.indices.size, cotangent.shape[1]), cotangent.dtype),
    )


def _weights_gradient_type(
    table: ArrayType, bags: Bags, cotangent: ArrayType, **_: object
) -> ArrayType:
    return jax.ShapeDtypeStruct(bags.indices.shape, cotangent.dtype)


def _fold_batch(
    forward: Callable[..., Pooled],
    operands: tuple[jax.Array, Bags],
    batched: tuple[bool, Bags],
    **attributes: Unpack[ForwardAttributes],
) -> Pooled | NotImplementedType:
    """If the whole batch shares one table, `vmap` is the same as one call with more bags."""
    (table, bags), (table_is_batched, bags_are_batched) = operands, batched
    # Frequencies must be counted within each element of the batch.
    if table_is_batched or attributes["scale_grad_by_freq"]:
        return NotImplemented
    leaves = zip(jax.tree.leaves(bags), jax.tree.leaves(bags_are_batched), strict=True)
    batch = next(x.shape[0] for x, is_batched in leaves if is_batched)
    indices, bounds, weights = jax.tree.map(
        lambda x, is_batched: x if is_batched else jnp.broadcast_to(x, (batch, *x.shape)),
        bags,
        bags_are_batched,
    )
    positions = math.prod(indices.shape[1:])
    if is_static(batch, positions) and batch * positions >= MAX_POSITIONS:
        return NotImplemented
    first_positions = iota(batch) * int32(positions)
    merged_shape = (batch * indices.shape[1], *indices.shape[2:])
    num_bags = num_computed = indices.shape[1]
    if bounds is not None:
        # Each element gets one extra bag, which is discarded. It covers the positions between
        # that element's last bag and the next element's first.
        num_bags, num_computed = bounds.shape[1] - 1, bounds.shape[1]
        bounds = jnp.append((bounds + first_positions[:, None]).reshape(-1), int32(indices.size))
    indices, weights = jax.tree.map(lambda x: x.reshape(merged_shape), (indices, weights))
    features = attributes.get("features", 1)
    if features > 1:  # Each element's bags are reordered among themselves, below.
        forward = functools.partial(forward, features=1)
    y, argmax = jax.tree.map(
        lambda x: x.reshape(batch, num_computed, x.shape[1])[:, :num_bags],
        forward(table, Bags(indices, bounds, weights)),
    )
    y = jax.vmap(functools.partial(by_sample, features=features))(y)
    if argmax is not None:
        argmax = jnp.where(argmax < 0, -1, argmax - first_positions[:, None, None])
    return y, argmax


# (int32 offsets [M], N as an int32 scalar) -> `Bags.bounds`. Traced offsets cannot be checked, so
# this step clamps them, and no implementation can then read outside the indices.
BOUNDS = Operator(
    name="embedding_bag_bounds",
    result_types=_bounds_type,
    reference=reference.bounds,
    xla=xla_forward.BOUNDS,
    kernels={"cpu": forward_kernels.CPU_BOUNDS},
    is_internal=True,
)
# (table, bags) -> (y, argmax or None)
EMBEDDING_BAG = Operator(
    name="embedding_bag",
    result_types=_forward_types,
    reference=reference.pool,
    xla=xla_forward.POOL,
    kernels={"cpu": forward_kernels.CPU, "cuda": forward_kernels.GPU, "tpu": forward_kernels.TPU},
    fold_batch=_fold_batch,
    tuning_key=TuningKey(
        ignored=("table_is_computed",), stored_names={"find_argmax": "find_winners"}
    ),
)
# (cotangent, bags, argmax or None) -> the table's gradient [V, D]
DENSE_GRADIENT = Operator(
    name="embedding_bag_grad",
    result_types=_dense_gradient_type,
    reference=reference.dense_gradient,
    xla=xla_gradient.DENSE,
    kernels={"cpu": gradient_kernels.CPU_DENSE, "cuda": gradient_kernels.GPU_DENSE},
    tuning_key=TuningKey(sizes=("table_rows",)),
)
# (cotangent, bags, argmax or None) -> (rows [N], values [N, D])
SPARSE_GRADIENT = Operator(
    name="embedding_bag_sparse_grad",
    result_types=_sparse_gradient_types,
    reference=reference.sparse_gradient,
    xla=xla_gradient.SPARSE,
    kernels={"cpu": gradient_kernels.CPU_SPARSE, "cuda": gradient_kernels.GPU_SPARSE},
    tuning_key=TuningKey(sizes=("table_rows",)),
)
# (table, bags without their weights, cotangent) -> the gradient of the per-sample weights, in the
# cotangent's dtype
WEIGHTS_GRADIENT = Operator(
    name="embedding_bag_weights_grad",
    result_types=_weights_gradient_type,
    reference=reference.weights_gradient,
    xla=xla_row_wise.WEIGHTS_GRADIENT,
    kernels={"cpu": gradient_kernels.CPU_WEIGHTS},
)
# (table, int32 indices [N], max_norm as a scalar) -> the new table
RENORM = Operator(
    name="embedding_renorm",
    result_types=lambda table, indices, max_norm, norm_type: table,
    reference=reference.renorm,
    xla=xla_row_wise.RENORM,
)


def make_bags(
    indices: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    options: Options,
    request: Request,
) -> Bags:
    """Converts the checked arguments of a public function. Leading axes of bags are merged."""
    bounds = None
    if indices.ndim == 1:
        assert offsets is not None
        bounds = compute(
            BOUNDS,
            request.for_step(BOUNDS),
            saturate_to_int32(offsets),
            int32(indices.shape[0]),
            append_end=not options.include_last_offset,
        )
    elif indices.ndim > 2:
        merged = (math.prod(indices.shape[:-1]), indices.shape[-1])
        indices, weights = jax.tree.map(lambda x: x.reshape(merged), (indices, weights))
    indices = saturate_to_int32(indices)
    if options.skip_negative:
        assert options.padding_idx is not None
        indices = jnp.where(indices < 0, options.padding_idx, indices)
    return Bags(indices, bounds, weights)


def unmerge_bags(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Gives `x` [B, ...] the leading axes of `indices`, which `make_bags` merged."""
    return x.reshape(*indices.shape[:-1], *x.shape[1:]) if indices.ndim > 2 else x


def pool(
    table: jax.Array, bags: Bags, options: Options, request: Request, *, find_argmax: bool = False
) -> Pooled:
    """The differentiable forward pass. JAX differentiates the reference by itself.

    It does so for a quantised table too, where only the per-sample weights have a gradient.
    """
    has_rule = request.implementation is not REFERENCE and options.packing is None
    function = _forward_with_vjp if has_rule else _forward
    table, bags = meshes.vary_together((table, _with_usable_weights(bags, table)))
    return function(table, bags, options, request, find_argmax)


def sparse_gradient(
    cotangent: jax.Array, table: jax.Array, bags: Bags, options: Options, request: Request
) -> tuple[jax.Array, jax.Array]:
    """The touched rows and their gradients. Only max mode reads the table, to find the argmax."""
    argmax = None
    if options.mode == "max":
        _, argmax = _forward(lax.stop_gradient(table), bags, options, request, find_argmax=True)
    residuals = table, _with_usable_weights(bags, cotangent), argmax
    return _table_gradient(SPARSE_GRADIENT, request, cotangent, residuals, options)


def _with_usable_weights(bags: Bags, rows: jax.Array) -> Bags:
    """Implementations take weights in the dtype of the rows that they scale, or of their sums."""
    if bags.weights is None or bags.weights.dtype == rows.dtype:
        return bags
    return bags._replace(weights=bags.weights.astype(floats.accumulator_dtype(rows.dtype)))


def _common_attributes(options: Options) -> CommonAttributes:
    return {
        "mode": options.mode,
        "padding_idx": options.padding_idx,
        "scale_grad_by_freq": options.scale_grad_by_freq,
    }


def _forward(
    table: jax.Array, bags: Bags, options: Options, request: Request, find_argmax: bool
) -> Pooled:
    run = functools.partial(
        compute, EMBEDDING_BAG, request, table, bags, **_common_attributes(options)
    )
    # Attributes that have their defaults are left out, as they are in tuning files.
    for name in ("table_is_computed", "packing", "unrounded", "features"):
        if getattr(options, name) != Options._field_defaults[name]:
            run = functools.partial(run, **{name: getattr(options, name)})
    if not options.table_axes:
        return run(find_argmax=find_argmax)
    assert options.features == 1
    partial, argmax = run(find_argmax=options.mode == "max", partial=True)
    dtype = partial.dtype if options.unrounded or options.packing else table.dtype
    y, argmax = row_sharding.merge(partial, argmax, bags, options, dtype)
    return y, argmax if find_argmax else None


def _forward_and_residuals(
    table: jax.Array, bags: Bags, options: Options, request: Request, find_argmax: bool
) -> tuple[Pooled, _Residuals]:
    with keeping_64_bits(table):
        y, argmax = _forward(table, bags, options, request, find_argmax=options.mode == "max")
    return (y, argmax if find_argmax else None), (table, bags, argmax)


def _table_gradient(
    operator: Operator,
    request: Request,
    cotangent: jax.Array,
    residuals: _Residuals,
    options: Options,
) -> PyTree:
    table, bags, argmax = residuals
    attributes = {"table_rows": table.shape[0], **_common_attributes(options)}
    return compute(operator, request, cotangent, bags, argmax, **attributes)


def _backward(
    options: Options, request: Request, find_argmax: bool, residuals: _Residuals, cotangents: Pooled
) -> tuple[jax.Array, tuple[jax.Array | None, ...]]:
    def request_for(operator: Operator) -> Request:
        # The XLA gradients inherit the forward pass's knobs, so that tests can force a strategy.
        return request if request.implementation is XLA else request.for_step(operator)

    (table, bags, _), (cotangent, _) = residuals, cotangents
    with keeping_64_bits(table):
        cotangent = by_feature(cotangent, options.features)
        d_table = _table_gradient(
            DENSE_GRADIENT, request_for(DENSE_GRADIENT), cotangent, residuals, options
        ).astype(table.dtype)
        d_weights = None
        if bags.weights is not None:
            d_weights = compute(
                WEIGHTS_GRADIENT,
                request_for(WEIGHTS_GRADIENT),
                table,
                bags._replace(weights=None),
                cotangent.astype(bags.weights.dtype),
                padding_idx=options.padding_idx,
            )
    return d_table, Bags._make((None, None, d_weights))  # The integers have no gradient.


_forward_with_vjp = jax.custom_vjp(_forward, nondiff_argnums=(2, 3, 4))
_forward_with_vjp.defvjp(_forward_and_residuals, _backward)
