"""Operators whose operands are too large for one device, and so are sharded over a mesh."""

import functools

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_ascend_ops.bag import checks, operator, row_sharding
from jax_ascend_ops.bag.options import Mode, Options
from jax_ascend_ops.bag.quantized import QuantizedTable
from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array, ArrayLike

__all__ = ["embedding_bag"]


def embedding_bag(
    weight: ArrayLike | QuantizedTable,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: str | tuple[str, ...],
    mode: Mode = "mean",
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    skip_negative: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """`jao.embedding_bag` for a table that is sharded by rows.

    Each device pools the rows that it holds, and the devices exchange only [B, D] partial results.
    Neither the table nor its gradient is ever gathered. The arguments that are not listed here are
    those of `jao.embedding_bag`.

    Args:
        weight: The table, [V, D]. V must be a multiple of the number of devices along `axis_name`.
            Place it with `NamedSharding(mesh, PartitionSpec(axis_name))`, or it will be moved there
            on every call.
        mesh: A mesh with automatic or explicit axes. Indices of two or more axes may have their
            first sharded over its other axes. Automatic axes are used for that if they divide it.
        axis_name: The mesh axis, or axes, over which the rows are sharded.

    Returns:
        [B, D] in the dtype of `weight`, replicated along `axis_name`.

    Raises:
        TypeError, ValueError: As `jao.embedding_bag` does, and for a symbolic shape, an axis that
            is not in the mesh, or a V that the devices cannot share equally.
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
    if not inputs.is_static(*(n for x in arrays if x is not None for n in x.shape)):
        raise ValueError(
            "sharded.embedding_bag needs static shapes: shard_map does not support symbolic ones"
        )
    axes = _check_axes(mesh, axis_name, arrays.table.shape[0])
    if not inputs.is_traced(arrays.table) and isinstance(mesh, Mesh):
        arrays = arrays._replace(table=_put_on_mesh(arrays.table, mesh, axes))
    options = options._replace(table_axes=axes)
    return _pool(*arrays, mesh=mesh, options=options, request=Request.of(implementation))


def _check_axes(mesh: object, axis_name: str | tuple[str, ...], rows: int) -> tuple[str, ...]:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}")
    axes = meshes.check_axes(mesh, axis_name)
    devices = meshes.device_count(mesh, axes)
    if rows % devices != 0:
        raise ValueError(
            f"weight has {rows} rows, which {devices} devices along {axis_name!r} cannot share "
            f"equally; pad it to a multiple of {devices}"
        )
    return axes


def _put_on_mesh(table: Array, mesh: Mesh, axes: tuple[str, ...]) -> Array:
    """If the table is not on the mesh yet, sends each device only its own rows."""
    if getattr(getattr(table, "sharding", None), "mesh", None) == mesh:
        return table
    return jax.device_put(table, NamedSharding(mesh, PartitionSpec(axes)))


def _batch_axes(indices: jax.Array, mesh: Mesh | AbstractMesh, options: Options) -> tuple[str, ...]:
    """The axes over which to shard 2-D bags: their own explicit axes, and all automatic ones."""
    # Frequencies are counted over the whole batch, so every device needs all of it.
    if indices.ndim == 1 or options.scale_grad_by_freq:
        return ()
    candidates = (*jax.tree.leaves(meshes.spec_of(indices)[0]), *mesh.auto_axes)
    axes = tuple(axis for axis in candidates if axis not in options.table_axes)
    return axes if indices.shape[0] % meshes.device_count(mesh, axes) == 0 else ()


@functools.partial(jax.jit, static_argnames=("mesh", "options", "request"))
def _pool(
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    *,
    mesh: Mesh | AbstractMesh,
    options: Options,
    request: Request,
) -> jax.Array:
    def pool_shard(
        shard: jax.Array, indices: jax.Array, offsets: jax.Array | None, weights: jax.Array | None
    ) -> jax.Array:
        bags = operator.make_bags(indices, offsets, weights, options, request)
        local_bags, local_options = row_sharding.to_local_indices(bags, shard.shape[0], options)
        y, _ = operator.pool(shard, local_bags, local_options, request)
        y = row_sharding.nan_for_invalid_bags(y, bags, table.shape[0], options)
        return operator.unmerge_bags(y, indices)

    def shard(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        return meshes.split_first_axis(x, mesh, axes)

    batch_axes = _batch_axes(indices, mesh, options)
    by_row, by_bag = PartitionSpec(options.table_axes), PartitionSpec(batch_axes)
    in_specs = by_row, by_bag, PartitionSpec(), by_bag
    return jax.shard_map(pool_shard, mesh=mesh, in_specs=in_specs, out_specs=by_bag)(
        shard(table, options.table_axes),
        shard(indices, batch_axes),
        None if offsets is None else shard(offsets, ()),
        None if weights is None else shard(weights, batch_axes),
    )
