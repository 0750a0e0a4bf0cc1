"""Runs a function on stacks whose rows may be split over the axes of a mesh."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.types import PyTree

Axes: TypeAlias = tuple[str, ...]


def on_each_shard(
    function: Callable[[Axes, PyTree, PyTree], tuple[PyTree, PyTree]],
    row_axes: Axes,
    by_row: PyTree,
    whole: PyTree,
    *,
    results_like: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """Calls `function(axes, by_row, whole)`, which returns such a pair too.

    Args:
        function: With `axes`, it runs inside `shard_map` and has one shard of each of `by_row`.
            If they are empty, it has all the rows.
        row_axes: The axes that the tables were made for.
        by_row: Arrays with an entry for each row of a stack. The first is a stack.
        whole: Arrays that every device needs in full.
        results_like: For each of the first results, an array whose rows are placed in the same way.
    """
    mesh = jax.typeof(jax.tree.leaves(by_row)[0]).sharding.mesh
    if not _can_split(mesh, row_axes, by_row):
        specs = jax.tree.map(meshes.first_axis_spec, results_like), PartitionSpec()
        return meshes.with_auto_axes(functools.partial(function, ()), specs, by_row, whole)
    specs = PartitionSpec(row_axes), PartitionSpec()
    return jax.shard_map(
        functools.partial(function, row_axes),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )(
        jax.tree.map(lambda x: meshes.split_first_axis(x, mesh, row_axes), by_row),
        jax.tree.map(lambda x: meshes.split_first_axis(x, mesh, ()), whole),
    )


def with_devices(stack: jax.Array) -> jax.Array:
    """Tells a surrounding `jit` which devices hold a stack that is not among its arguments.

    Types name only an abstract mesh, so that `jit` would otherwise be compiled for one device.
    """
    sharding = None if inputs.is_traced(stack) else getattr(stack, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto):
        return stack
    # Only inside `jit` is a sum of constants traced. Outside, the constraint would copy the stack.
    is_in_jit = inputs.is_traced(lax.add(0, 0))
    return lax.with_sharding_constraint(stack, sharding) if is_in_jit else stack


def _can_split(mesh: AbstractMesh, axes: Axes, by_row: PyTree) -> bool:
    """It is False for tables that have left their mesh, as they do through pickle."""
    if not axes or not set(axes) <= set(mesh.axis_names) - set(mesh.manual_axes):
        return False
    devices = meshes.device_count(mesh, axes)
    return all(x.shape[0] % devices == 0 for x in jax.tree.leaves(by_row))
