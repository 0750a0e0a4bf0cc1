"""The public EmbeddingBag functions."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ascend_ops.bag import checks, operator
from jax_ascend_ops.bag.options import Mode, Options
from jax_ascend_ops.bag.quantized import QuantizedTable
from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.indexing import saturate_to_int32
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.inputs import device_dtype
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike


class EmbeddingBagResult(NamedTuple):
    """The four outputs of CANN's EmbeddingBag.

    The integer outputs are int64 if the indices or the offsets are 64-bit, and otherwise int32.

    Attributes:
        y: [B, D], the pooled rows.
        offset2bag: [N], the bag of each index, padding included. It is -1 after the final offset.
            Indices and bags with several axes are counted in row-major order.
        bag_size: [B], how many indices of each bag are not padding. With `include_last_offset` it
            is [B + 1], and the last entry is 0.
        max_indices: In max mode [B, D], the row of the table that each maximum came from, or -1 for
            an empty bag. In the other modes its shape is [0].
    """

    y: jax.Array
    offset2bag: jax.Array
    bag_size: jax.Array
    max_indices: jax.Array


jax.export.register_namedtuple_serialization(
    EmbeddingBagResult, serialized_name="jax_ascend_ops.EmbeddingBagResult"
)


@with_shape_rule(checks.bag_shapes)
def embedding_bag(
    weight: ArrayLike | QuantizedTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode = "mean",
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    skip_negative: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Looks up rows of a table and pools each bag of them (CANN's EmbeddingBag).

    `y[b]` is the sum, mean or maximum of `weight[indices[j]]` over the positions j of bag b that
    are not padding, or 0 if there are none. Sums accumulate in float32 and are rounded once.

    Args:
        weight: The table, [V, D], in float32, float16, bfloat16 or float64. For a sum or a mean it
            may be a `QuantizedTable`, which is pooled straight from its codes and gives float32.
        indices: Integers in [0, V). Either [N] with `offsets`, or [..., L] with one bag along the
            last axis. B then stands for all the leading axes.
        offsets: Integers [B], the position at which each bag starts. The last bag ends at N. Not
            used with 2-D indices.
        mode: "sum", "mean" or "max".
        per_sample_weights: A factor for each index, with the shape of `indices` and any float
            dtype. It is never rounded to a 16-bit table's. Only allowed in sum mode.
        include_last_offset: Whether `offsets` has B + 1 entries, of which the final one ends the
            last bag. Indices after it are ignored, so they can be padded to a fixed length.
        padding_idx: A row that is left out of every bag. Negative values count from the end of the
            table, so CANN's -1, which means no padding, is None here.
        scale_grad_by_freq: Whether to divide each row's gradient by the number of times that the
            row occurs in all bags.
        skip_negative: Whether a negative index is padding, as in FBGEMM, instead of an error.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        [B, D] in the dtype of `weight`, differentiable with respect to `weight` and
        `per_sample_weights`. Traced indices cannot be checked; one that is outside the table makes
        its bag NaN.

    Raises:
        TypeError, ValueError: For a wrong dtype, shape or attribute, or for indices or offsets
            whose values are known and invalid.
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
        skip_negative=skip_negative,
    )
    return _pool(*arrays, options=options, request=Request.of(implementation))


@with_shape_rule(checks.bag_shapes)
def embedding_bag_with_aux(
    weight: ArrayLike | QuantizedTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode = "mean",
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    skip_negative: bool = False,
    implementation: ImplementationName | None = None,
) -> EmbeddingBagResult:
    """`embedding_bag` with all four of CANN's outputs. It takes the same arguments.

    Returns:
        The named tuple `(y, offset2bag, bag_size, max_indices)`, where `y` is the result of
        `embedding_bag`.

    Raises:
        TypeError, ValueError: As `embedding_bag` does.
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
        skip_negative=skip_negative,
    )
    return _pool_with_aux(*arrays, options=options, request=Request.of(implementation))


@with_shape_rule(checks.sparse_gradient_shapes)
def embedding_bag_sparse_grad(
    cotangent: ArrayLike,
    weight: ArrayLike,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Mode = "mean",
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    skip_negative: bool = False,
    implementation: ImplementationName | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `embedding_bag` with respect to `weight`, for only the rows that it reads.

    With the result, `weight.at[rows].add(-lr * values, mode="drop")` is a step of SGD. All
    arguments after `cotangent` are those of `embedding_bag`.

    Args:
        cotangent: [B, D], the gradient of the loss with respect to y. It is cast to the dtype of
            `weight`.

    Returns:
        `(rows, values)`: int32 [N], and [N, D] in the dtype of `weight`. Each touched row appears
        once, at the first position that names it. The other entries have row V and zero values.

    Raises:
        TypeError, ValueError: As `embedding_bag` does, or if `cotangent` is not a float array with
            the shape of y.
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
        skip_negative=skip_negative,
    )
    cotangent = checks.check_cotangent(cotangent, arrays, options)
    return _sparse_grad(cotangent, *arrays, options=options, request=Request.of(implementation))


@with_shape_rule(checks.renorm_shapes)
def embedding_renorm(
    weight: ArrayLike,
    indices: ArrayLike,
    max_norm: ArrayLike,
    *,
    norm_type: float = 2.0,
    skip_negative: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Limits the norms of the indexed rows, as PyTorch's `max_norm` option does in place.

    Each row that `indices` names and whose norm exceeds `max_norm` is multiplied by
    `max_norm / (norm + 1e-7)`. Derivatives treat that factor as a constant.

    Args:
        weight: The table, [V, D], in float32, float16, bfloat16 or float64.
        indices: Integers in [0, V), of any shape. Traced indices outside that range are skipped.
        max_norm: A non-negative scalar, which may be traced.
        norm_type: The p of the p-norm: a positive number or `float("inf")`.
        skip_negative: Whether a negative index is skipped, instead of an error.
        implementation: None to choose automatically, "xla" or "reference".

    Returns:
        The new table, with the shape and dtype of `weight`. Other rows are unchanged, bit for bit.

    Raises:
        TypeError, ValueError: For a wrong dtype, shape or `norm_type`, or for indices or a
            `max_norm` whose values are known and invalid.
    """
    table, indices, max_norm, norm_type = checks.check_renorm(
        weight, indices, max_norm, norm_type, skip_negative
    )
    request = Request.of(implementation)
    return _renorm(table, indices, max_norm, norm_type=norm_type, request=request)


def _y_spec(table: jax.Array, indices: jax.Array) -> PartitionSpec:
    """On an explicit mesh, y is sharded like the bags, and in its last axis like the table."""
    by_bag = meshes.spec_of(indices)[:-1] or (None,)
    by_column = meshes.spec_of(table)[1]
    return PartitionSpec(*by_bag, None if meshes.share_an_axis(by_column, by_bag) else by_column)


_jit_bag = functools.partial(jax.jit, static_argnames=("options", "request"))


@_jit_bag
def _pool(
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    *,
    options: Options,
    request: Request,
) -> jax.Array:
    def pool(
        table: jax.Array, indices: jax.Array, offsets: jax.Array | None, weights: jax.Array | None
    ) -> jax.Array:
        bags = operator.make_bags(indices, offsets, weights, options, request)
        return operator.unmerge_bags(operator.pool(table, bags, options, request)[0], indices)

    return meshes.with_auto_axes(pool, _y_spec(table, indices), table, indices, offsets, weights)


@_jit_bag
def _pool_with_aux(
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    *,
    options: Options,
    request: Request,
) -> EmbeddingBagResult:
    is_64_bit = any(x is not None and device_dtype(x).itemsize == 8 for x in (indices, offsets))
    is_max = options.mode == "max"

    def pool(
        table: jax.Array, indices: jax.Array, offsets: jax.Array | None, weights: jax.Array | None
    ) -> EmbeddingBagResult:
        bags = operator.make_bags(indices, offsets, weights, options, request)
        y, argmax = operator.pool(table, bags, options, request, find_argmax=is_max)
        sizes = jnp.pad(bags.sizes(options.padding_idx), (0, int(options.include_last_offset)))
        max_indices = jnp.zeros(0, jnp.int32)
        if argmax is not None:
            max_indices = jnp.where(argmax >= 0, bags.index_at(argmax), -1)
            max_indices = operator.unmerge_bags(max_indices, indices)
        dtype = jnp.int64 if is_64_bit else jnp.int32
        integers = bags.segment_ids(), operator.unmerge_bags(sizes, indices), max_indices
        return EmbeddingBagResult(
            operator.unmerge_bags(y, indices), *(x.astype(dtype) for x in integers)
        )

    y_spec = _y_spec(table, indices)
    by_index, by_bag = PartitionSpec(y_spec[0]), PartitionSpec(*tuple(y_spec)[:-1])
    specs = EmbeddingBagResult._make(
        (y_spec, by_index, by_bag, y_spec if is_max else PartitionSpec())
    )
    return meshes.with_auto_axes(pool, specs, table, indices, offsets, weights)


@_jit_bag
def _sparse_grad(
    cotangent: jax.Array,
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    *,
    options: Options,
    request: Request,
) -> tuple[jax.Array, jax.Array]:
    def gradient(
        cotangent: jax.Array,
        table: jax.Array,
        indices: jax.Array,
        offsets: jax.Array | None,
        weights: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        bags = operator.make_bags(indices, offsets, weights, options, request)
        # A cotangent may be outside float16's range although its share for a row is not.
        needs_range = table.dtype == jnp.float16 and cotangent.dtype != table.dtype
        cotangent = cotangent.astype(jnp.float32 if needs_range else table.dtype)
        cotangent = cotangent.reshape(bags.num_bags, table.shape[1])
        rows, values = operator.sparse_gradient(cotangent, table, bags, options, request)
        return rows, values.astype(table.dtype)

    specs = PartitionSpec(), PartitionSpec(None, meshes.spec_of(table)[1])
    return meshes.with_auto_axes(gradient, specs, cotangent, table, indices, offsets, weights)


@functools.partial(jax.jit, static_argnames=("norm_type", "request"))
def _renorm(
    table: jax.Array, indices: jax.Array, max_norm: jax.Array, *, norm_type: float, request: Request
) -> jax.Array:
    def renorm(table: jax.Array, indices: jax.Array, max_norm: jax.Array) -> jax.Array:
        max_norm = max_norm.astype(floats.accumulator_dtype(table.dtype))
        indices = saturate_to_int32(indices).reshape(-1)
        return compute(operator.RENORM, request, table, indices, max_norm, norm_type=norm_type)

    spec = PartitionSpec(*meshes.spec_of(table))
    return meshes.with_auto_axes(renorm, spec, table, indices, max_norm)
