"""The public bag functions."""

import functools
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ascend_ops.bag import checks, differentiable, shape_rule
from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.checks import Options
from jax_ascend_ops.bag.row_wise import RENORM
from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.indexing import saturate_to_int32
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request


class EmbeddingBagResult(NamedTuple):
    """CANN's four outputs. The integers are int64 if indices or offsets are, else int32.

    Attributes:
        y: [B, D], the pooled rows.
        offset2bag: [N], the bag of each position, padding included; -1 after the final offset.
        bag_size: How many positions each bag keeps. [B], or [B + 1] ending in 0 with
            `include_last_offset`.
        max_indices: In max mode [B, D], the row of the table that won, or -1 for an empty bag.
            Otherwise of shape [0].
    """

    y: jax.Array
    offset2bag: jax.Array
    bag_size: jax.Array
    max_indices: jax.Array


jax.export.register_namedtuple_serialization(
    EmbeddingBagResult, serialized_name="jax_ascend_ops.EmbeddingBagResult"
)


@with_shape_rule(shape_rule.bag)
def embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Looks up rows of a table and pools each bag of them (CANN's EmbeddingBag).

    y[b] is the sum, mean or maximum of `weight[indices[j]]` over the positions j of bag b that are
    not padding, and 0 if there are none. Sums run in float32 and are rounded once.

    Args:
        weight: [V, D]; float32, float16, bfloat16 or float64.
        indices: Integers in [0, V): [N] with `offsets`, or [B, L] with one bag in each row.
        offsets: Integers [B], the position at which each bag starts; the last bag ends at N.
            Unused with 2-D indices.
        mode: "sum", "mean" or "max".
        per_sample_weights: A factor for each position, in sum mode only; of the shape of `indices`
            and the dtype of `weight`.
        include_last_offset: `offsets` has B + 1 entries, and the last bag ends at the final one.
            Indices after it are ignored, so they can be padded to a fixed length.
        padding_idx: A row that is left out of every bag. Negative values count from the end, so
            CANN's -1 is None here.
        scale_grad_by_freq: Divide each row's gradient by the number of times that it occurs.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        [B, D] of the dtype of `weight`, differentiable in `weight` and `per_sample_weights`. Under
        a trace, where values cannot raise, an index outside the table makes its bag NaN.

    Raises:
        TypeError, ValueError: For a wrong dtype, shape or attribute, or a wrong concrete value.
    """
    arrays, options = checks.check_bag(
        weight,
        indices,
        offsets,
        per_sample_weights,
        mode=mode,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )
    return _pool(*arrays, options=options, request=Request.of(implementation))


@with_shape_rule(shape_rule.bag)
def embedding_bag_with_aux(
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: ImplementationName | None = None,
) -> EmbeddingBagResult:
    """`embedding_bag` with all of CANN's outputs: (y, offset2bag, bag_size, max_indices)."""
    arrays, options = checks.check_bag(
        weight,
        indices,
        offsets,
        per_sample_weights,
        mode=mode,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )
    return _pool_with_aux(*arrays, options=options, request=Request.of(implementation))


@with_shape_rule(shape_rule.sparse_gradient)
def embedding_bag_sparse_grad(
    cotangent: Any,
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: ImplementationName | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `embedding_bag` in `weight`, for the touched rows only.

    `weight.at[rows].add(-lr * values, mode="drop")` is a step of SGD.

    Args:
        cotangent: [B, D], the gradient of the loss in y; cast to the dtype of `weight`. The other
            arguments are those of `embedding_bag`.

    Returns:
        `rows`, int32 [N], and `values`, [N, D] of the dtype of `weight`. Each touched row stands
        once, at the first position that names it. Other entries have row V and zeros.
    """
    arrays, options = checks.check_bag(
        weight,
        indices,
        offsets,
        per_sample_weights,
        mode=mode,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )
    cotangent = checks.check_cotangent(cotangent, *arrays[:3], options)
    return _sparse_grad(cotangent, *arrays, options=options, request=Request.of(implementation))


@with_shape_rule(shape_rule.renorm)
def embedding_renorm(
    weight: Any,
    indices: Any,
    max_norm: Any,
    *,
    norm_type: float = 2.0,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """The table after PyTorch's `max_norm` step, which that library does in place.

    Each row that `indices` names and whose norm exceeds `max_norm` is multiplied by
    max_norm / (norm + 1e-7). Derivatives treat that factor as a constant.

    Args:
        weight: [V, D]; float32, float16, bfloat16 or float64.
        indices: Integers in [0, V), of any shape. Under a trace, others are skipped.
        max_norm: A scalar, not negative; it may be traced.
        norm_type: The p of the p-norm: positive, or `float("inf")`.
        implementation: None for the best one here, "xla" or "reference".
    """
    weight, indices = checks.check_table_and_indices(weight, indices)
    max_norm = checks.check_max_norm(max_norm)
    if not isinstance(norm_type, numbers.Real) or not float(norm_type) > 0:
        raise ValueError(f"norm_type must be a positive number or inf; got {norm_type!r}")
    checks.check_index_values(indices, weight.shape[0])
    request = Request.of(implementation)
    return _renorm(weight, indices, max_norm, norm_type=float(norm_type), request=request)


def _y_spec(weight: jax.Array, indices: jax.Array) -> PartitionSpec:
    """On an explicit mesh, y is split as the bags and the table's columns are."""
    by_bag = meshes.spec_of(indices)[0] if indices.ndim == 2 else None
    by_column = meshes.spec_of(weight)[1]
    return PartitionSpec(by_bag, None if meshes.share_an_axis(by_bag, by_column) else by_column)


_jit_bag = functools.partial(jax.jit, static_argnames=("options", "request"))


@_jit_bag
def _pool(weight: Any, indices: Any, *lists: Any, options: Options, request: Request) -> Any:
    def pool(table: Any, *lists: Any) -> jax.Array:
        return differentiable.pool(
            table,
            Bags.of(*lists, include_last_offset=options.include_last_offset, request=request),
            options,
            request,
            False,
        )[0]

    return meshes.with_auto_axes(pool, _y_spec(weight, indices), weight, indices, *lists)


@_jit_bag
def _pool_with_aux(
    weight: Any, indices: Any, offsets: Any, scales: Any, *, options: Options, request: Request
) -> EmbeddingBagResult:
    wide = any(x is not None and x.dtype.itemsize == 8 for x in (indices, offsets))
    is_max = options.mode == "max"

    def pool(table: Any, *lists: Any) -> EmbeddingBagResult:
        bags = Bags.of(*lists, include_last_offset=options.include_last_offset, request=request)
        y, winners = differentiable.pool(table, bags, options, request, is_max)
        sizes = jnp.pad(bags.sizes(options.padding_idx), (0, int(options.include_last_offset)))
        rows = jnp.zeros(0, jnp.int32)
        if is_max:
            rows = jnp.where(winners >= 0, bags.index_at(winners), -1)
        integers = (
            x.astype(jnp.int64 if wide else jnp.int32) for x in (bags.owners(), sizes, rows)
        )
        return EmbeddingBagResult(y, *integers)

    y_spec = _y_spec(weight, indices)
    by_bag = PartitionSpec(y_spec[0])
    specs = EmbeddingBagResult(y_spec, by_bag, by_bag, y_spec if is_max else PartitionSpec())  # type: ignore[arg-type]
    return meshes.with_auto_axes(pool, specs, weight, indices, offsets, scales)


@_jit_bag
def _sparse_grad(
    cotangent: Any, weight: Any, *lists: Any, options: Options, request: Request
) -> Any:
    def gradient(cotangent: Any, table: Any, *lists: Any) -> Any:
        bags = Bags.of(*lists, include_last_offset=options.include_last_offset, request=request)
        return differentiable.sparse_gradient(cotangent, table, bags, options, request)

    specs = PartitionSpec(), PartitionSpec(None, meshes.spec_of(weight)[1])
    return meshes.with_auto_axes(gradient, specs, cotangent.astype(weight.dtype), weight, *lists)


@functools.partial(jax.jit, static_argnames=("norm_type", "request"))
def _renorm(weight: Any, indices: Any, max_norm: Any, *, norm_type: float, request: Request) -> Any:
    def renorm(table: Any, indices: Any, max_norm: Any) -> jax.Array:
        max_norm = max_norm.astype(floats.accumulator_dtype(table.dtype))
        rows = saturate_to_int32(indices).reshape(-1)
        return compute(RENORM, request, table, rows, max_norm, norm_type=norm_type)

    spec = PartitionSpec(*meshes.spec_of(weight))
    return meshes.with_auto_axes(renorm, spec, weight, indices, max_norm)
