"""Helpers that make operators work under `shard_map` and on explicit meshes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.types import Array, PyTree, Shape

_Tree = TypeVar("_Tree")
# The mesh axes over which one axis of an array is split: an entry of a `PartitionSpec`.
AxisSpec: TypeAlias = str | tuple[str, ...] | None


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def vary_together(arrays: _Tree) -> _Tree:
    """Marks every array of a pytree as varying over each `shard_map` axis that any of them does.

    Call it ahead of a `custom_vjp`: its transpose is the sum over devices that the gradient of a
    replicated operand needs.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(arrays)))

    def vary(x: jax.Array) -> jax.Array:
        missing = axes - _varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(vary, arrays)


def _without_varying(aval: ShapedArray) -> ShapedArray:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


# The identity, with a result whose type varies over no axis.
_forget_varying_p = Primitive("ascend_forget_varying")
_forget_varying_p.def_abstract_eval(_without_varying)
mlir.register_lowering(_forget_varying_p, lambda ctx, x: [x])


def without_varying_axes(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Calls `function` on operands typed as varying over no `shard_map` axis.

    Pallas's interpreters do not track varying axes. The results are typed as unvarying too, so the
    caller must mark them with `vary_together`.
    """
    return lambda *operands: function(
        *(_forget_varying_p.bind(x) if _varying_axes(x) else x for x in operands)
    )


def result_aval(operand: ShapedArray, shape: Shape, dtype: DTypeLike) -> ShapedArray:
    """The type of a result that lives on the mesh of `operand` and varies as it does."""
    sharding = operand.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return operand.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def partition_count(axis_context: Any) -> int:
    """Over how many devices XLA will split what is lowered in this context."""
    if hasattr(axis_context, "manual_axes"):
        sizes = axis_context.mesh.shape
        return math.prod(n for axis, n in sizes.items() if axis not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1)


def unvarying_context(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`ctx` with its operands and results on the current mesh, and varying over no axis.

    Implementations then need not track what varies under `shard_map`.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def unvarying(aval: Any) -> ShapedArray:
        if not mesh.empty and not aval.sharding.mesh.empty:
            aval = aval.update(sharding=aval.sharding.update(mesh=mesh))
        return _without_varying(aval)

    return ctx.replace(
        avals_in=list(map(unvarying, ctx.avals_in)), avals_out=list(map(unvarying, ctx.avals_out))
    )


def spec_of(x: Array) -> tuple[AxisSpec, ...]:
    """For each axis of `x`, the explicit mesh axes that it is split over, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def first_axis_spec(x: Array) -> PartitionSpec:
    """The sharding of a result that is split along its first axis as `x` is, and along no other."""
    return PartitionSpec(spec_of(x)[0])


def broadcast_spec(*specs: tuple[AxisSpec, ...]) -> PartitionSpec:
    """The sharding of a broadcast result, given its operands' as `spec_of` returns them.

    Where they conflict the earlier operand wins.
    """
    rank = max(map(len, specs))
    merged: list[AxisSpec] = [None] * rank
    for spec in specs:
        for axis, entry in enumerate(spec, rank - len(spec)):
            if merged[axis] is None and not share_an_axis(entry, merged):
                merged[axis] = entry
    return PartitionSpec(*merged)


def with_auto_axes(
    function: Callable[..., _Tree], result_specs: PyTree, *operands: PyTree
) -> _Tree:
    """Calls `function(*operands)` with explicit mesh axes made automatic, so that XLA shards it.

    Args:
        result_specs: A `PartitionSpec` for all results, or a pytree of them. Only used when an
            operand lives on a mesh with explicit axes.
    """
    operands = jax.tree.map(jnp.asarray, operands)  # Under disable_jit, NumPy arrays get this far.
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=result_specs
        )
        # JAX cannot carry residuals out of auto_axes inside a shard_map over only some axes.
        return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*operands)


def check_axes(mesh: Mesh | AbstractMesh, axis_name: object) -> tuple[str, ...]:
    """Checks an argument that names one axis of the mesh, or several."""
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not axes or len(set(axes) & set(mesh.axis_names)) != len(axes):
        raise ValueError(f"axis_name must be among the mesh's {mesh.axis_names}; got {axis_name!r}")
    return axes


def device_count(mesh: Mesh | AbstractMesh, axes: AxisSpec) -> int:
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


def split_first_axis(x: jax.Array, mesh: Mesh | AbstractMesh, axes: tuple[str, ...]) -> jax.Array:
    """Reshards `x` over those of `axes` that are explicit: `shard_map` does only the others."""
    if not mesh.explicit_axes:
        return x
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    spec = PartitionSpec(explicit) if explicit else PartitionSpec()  # x may be a scalar.
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def share_an_axis(first: AxisSpec, second: AxisSpec | Sequence[AxisSpec]) -> bool:
    """Whether two entries of a `PartitionSpec` share a mesh axis."""
    return bool(set(jax.tree.leaves(first)) & set(jax.tree.leaves(second)))


def require_one_device_to_interpret_barriers() -> None:
    if jax.sharding.get_abstract_mesh().size > 1:
        raise UnsupportedError("JAX's GPU interpreter cannot run barriers on several devices")
