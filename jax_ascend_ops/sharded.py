"""Operators whose operands are too large for one device."""

import functools
import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ascend_ops.bag import checks, differentiable, shards
from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request

__all__ = ["embedding_bag"]


def embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mesh: jax.sharding.Mesh,
    axis_name: str | tuple[str, ...],
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """`jao.embedding_bag` for a table that is split by rows, with the same arguments and rules.

    Each device pools the rows that it holds, and only [B, D] partial results are exchanged. Neither
    the table nor its gradient is ever gathered.

    Args:
        weight: [V, D], where V is a multiple of the devices along `axis_name`. Place it with
            `NamedSharding(mesh, PartitionSpec(axis_name))`, or it is moved there on each call.
        mesh: With automatic or explicit axes. 2-D bags may be split over its other axes, and on
            automatic ones they are.
        axis_name: The axis, or axes, over which the rows are split.

    Returns:
        [B, D], the same on each device along `axis_name`.
    """
    (weight, *lists), options = checks.check_bag(
        weight,
        indices,
        offsets,
        per_sample_weights,
        mode=mode,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )
    if not inputs.is_static(*(n for x in (weight, *lists) if x is not None for n in x.shape)):
        raise ValueError(
            "sharded.embedding_bag needs static shapes: shard_map has no symbolic ones"
        )
    axes = _check_axes(mesh, axis_name, weight.shape[0])
    if not inputs.is_traced(weight) and isinstance(mesh, jax.sharding.Mesh):
        weight = _placed(weight, mesh, axes)
    options = options._replace(table_axes=axes)
    return _pool(weight, *lists, mesh=mesh, options=options, request=Request.of(implementation))


def _check_axes(mesh: Any, axis_name: Any, rows: Any) -> tuple[str, ...]:
    if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}")
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not axes or len(set(axes) & set(mesh.axis_names)) != len(axes):
        raise ValueError(f"axis_name must be among the mesh's {mesh.axis_names}; got {axis_name!r}")
    devices = _devices(mesh, axes)
    if rows % devices != 0:
        raise ValueError(
            f"weight has {rows} rows, which {devices} devices along {axis_name!r} cannot share "
            f"equally; pad it to a multiple of {devices}"
        )
    return axes


def _placed(table: Any, mesh: jax.sharding.Mesh, axes: tuple[str, ...]) -> jax.Array:
    """Sends each device only its own rows of a table that is not yet on the mesh."""
    if getattr(getattr(table, "sharding", None), "mesh", None) == mesh:
        return table
    return jax.device_put(table, NamedSharding(mesh, PartitionSpec(axes)))


def _batch_axes(indices: jax.Array, mesh: Any, options: checks.Options) -> tuple[str, ...]:
    """The explicit axes that 2-D bags are split over, and the automatic ones that they could be."""
    if indices.ndim == 1 or options.scale_grad_by_freq:  # which counts over the whole batch
        return ()
    candidates = (*jax.tree.leaves(meshes.spec_of(indices)[0]), *mesh.auto_axes)
    axes = tuple(axis for axis in candidates if axis not in options.table_axes)
    return axes if indices.shape[0] % _devices(mesh, axes) == 0 else ()


def _devices(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


@functools.partial(jax.jit, static_argnames=("mesh", "options", "request"))
def _pool(weight: Any, *lists: Any, mesh: Any, options: checks.Options, request: Request) -> Any:
    def pool(table: jax.Array, *lists: Any) -> jax.Array:
        bags = Bags.of(*lists, include_last_offset=options.include_last_offset, request=request)
        local, local_options = shards.localise(bags, table.shape[0], options)
        y, _ = differentiable.pool(table, local, local_options, request, False)
        return shards.spoil_bad_bags(y, bags, weight.shape[0], options.mode)

    batch_axes = _batch_axes(lists[0], mesh, options)
    splits = (options.table_axes, batch_axes, (), batch_axes)
    operands: list[Any] = [
        None if x is None else meshes.split_first_axis(x, mesh, axes)
        for x, axes in zip((weight, *lists), splits, strict=True)
    ]
    specs = tuple(PartitionSpec(axes) for axes in splits)
    return jax.shard_map(pool, mesh=mesh, in_specs=specs, out_specs=specs[1])(*operands)
