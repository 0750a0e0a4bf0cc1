"""Copies tables into their stacks, and out again."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.pallas.tiling import round_up
from jax_ascend_ops.tables.layout import Layout, Stack
from jax_ascend_ops.tables.sharding import with_devices


def stack_tables(
    arrays: Sequence[Array], layout: Layout, sharding: NamedSharding | None
) -> tuple[jax.Array, ...]:
    """The stacks. They are new buffers, so donating them never deletes one of `arrays`.

    With `sharding`, each ends in enough rows of zeros for the devices to share it equally.
    """
    devices = 1 if sharding is None else meshes.device_count(sharding.mesh, sharding.spec[0])
    stacks = []
    for stack in layout.stacks:
        members, rows = [arrays[t] for t in stack.tables], round_up(stack.format.rows, devices)
        if any(map(inputs.is_traced, members)) or not all(map(_is_addressable, members)):
            stacks.append(_stack_on_device(members, rows=rows, sharding=sharding))
        elif sharding is None:
            stacks.append(inputs.placed_like(_rows_on_host(members, stack, range(rows)), members))
        else:
            stacks.append(with_devices(_stack_by_shard(members, stack, rows, sharding)))
    return tuple(stacks)


@functools.partial(jax.jit, static_argnames="layout")
def unstack_tables(stacks: Sequence[jax.Array], *, layout: Layout) -> list[jax.Array]:
    """A copy of each table's rows."""
    return [rows_of_table(stacks[place.stack], layout, t) for t, place in enumerate(layout.places)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def rows_of_table(by_row: jax.Array, layout: Layout, table: int) -> jax.Array:
    """A table's part of an array with an entry for each row of its stack, whole on every device."""

    def gather(x: jax.Array) -> jax.Array:
        part, mesh = jnp.copy(x[layout.rows_of(table)]), jax.typeof(x).sharding.mesh
        if not mesh.auto_axes:
            return part
        return lax.with_sharding_constraint(part, NamedSharding(mesh, PartitionSpec()))

    return meshes.with_auto_axes(gather, PartitionSpec(), by_row)


def _is_addressable(array: Array) -> bool:
    return getattr(array, "is_fully_addressable", True)


def _rows_on_host(members: Sequence[Array], stack: Stack, wanted: range) -> np.ndarray:
    """Some rows of a stack. It reads no others, so tables may be memory-mapped files."""
    rows = np.zeros((len(wanted), stack.format.stored_width), jnp.dtype(stack.format.dtype))
    first = -wanted.start  # where the next table starts among `rows`
    for table in members:
        start, stop = max(first, 0), min(first + len(table), len(wanted))
        if start < stop:
            rows[start:stop] = np.asarray(table)[start - first : stop - first]
        first += len(table)
    return rows


def _stack_by_shard(
    members: Sequence[Array], stack: Stack, rows: int, sharding: NamedSharding
) -> jax.Array:
    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        return _rows_on_host(members, stack, range(rows)[index[0]])

    return jax.make_array_from_callback((rows, stack.format.stored_width), sharding, shard)


@functools.partial(jax.jit, static_argnames=("rows", "sharding"))
def _stack_on_device(
    members: Sequence[jax.Array], *, rows: int, sharding: NamedSharding | None
) -> jax.Array:
    def join(members: Sequence[jax.Array]) -> jax.Array:
        stack = lax.concatenate(meshes.vary_together(members), 0)
        return jnp.copy(jnp.pad(stack, ((0, rows - len(stack)), (0, 0))))

    if sharding is None:
        return meshes.with_auto_axes(join, PartitionSpec(), members)
    mesh, axes = sharding.mesh, tuple(jax.tree.leaves(sharding.spec[0]))
    explicit = PartitionSpec(tuple(axis for axis in axes if axis in mesh.explicit_axes))
    stack = meshes.split_first_axis(meshes.with_auto_axes(join, explicit, members), mesh, axes)
    return stack if mesh.explicit_axes else lax.with_sharding_constraint(stack, sharding)
