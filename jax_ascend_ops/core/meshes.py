"""What it takes for an operator to work under `shard_map` and on explicit meshes."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_ascend_ops.core.errors import UnsupportedError


def _varying_axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def vary_together(arrays: Any) -> Any:
    """Marks every array of a pytree as varying over each `shard_map` axis that any of them does.

    Call it ahead of a `custom_vjp`: its transpose is the sum over devices that the gradient of a
    replicated operand needs.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(arrays)))

    def vary(x: Any) -> Any:
        missing = axes - _varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(vary, arrays)


def _without_varying(aval: Any) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


# The identity, with a result whose type varies over no axis.
_forget_varying_p = Primitive("ascend_forget_varying")
_forget_varying_p.def_abstract_eval(_without_varying)
mlir.register_lowering(_forget_varying_p, lambda ctx, x: [x])


def unchecked(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` without `shard_map`'s tracking of what varies, which the interpreters lack.

    Its results do not vary by type, so the caller must mark them with `vary_together`.
    """
    return lambda *operands: function(
        *(_forget_varying_p.bind(x) if _varying_axes(x) else x for x in operands)
    )


def result_aval(operand: Any, shape: tuple[Any, ...], dtype: Any) -> Any:
    """The type of a result that lives on the mesh of `operand` and varies as it does."""
    sharding = operand.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return operand.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def is_partitioned(axis_context: Any) -> bool:
    """Whether XLA will split what is lowered in this context over several devices."""
    if hasattr(axis_context, "manual_axes"):
        sizes = axis_context.mesh.shape
        return any(size > 1 for axis, size in sizes.items() if axis not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1) > 1


def per_device(ctx: Any) -> Any:
    """A lowering context on the current mesh in which nothing varies.

    Implementations then need not track what varies under `shard_map`.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def unvarying(aval: Any) -> Any:
        if not mesh.empty and not aval.sharding.mesh.empty:
            aval = aval.update(sharding=aval.sharding.update(mesh=mesh))
        return _without_varying(aval)

    return ctx.replace(
        avals_in=list(map(unvarying, ctx.avals_in)), avals_out=list(map(unvarying, ctx.avals_out))
    )


def spec_of(x: Any) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that it is split over, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def broadcast_spec(*specs: tuple[Any, ...]) -> PartitionSpec:
    """How a result is split whose operands, aligned on the right, are split so.

    Where they conflict the earlier operand wins.
    """
    rank = max(map(len, specs))
    merged: list[Any] = [None] * rank
    for spec in specs:
        for axis, entry in enumerate(spec, rank - len(spec)):
            if merged[axis] is None and not overlap(entry, merged):
                merged[axis] = entry
    return PartitionSpec(*merged)


def on_any_mesh(function: Callable[..., Any], result_specs: Any, *operands: Any) -> Any:
    """Calls `function`, leaving explicit mesh axes to XLA inside it.

    Args:
        result_specs: A `PartitionSpec` for all results, or a pytree of them. Only used when an
            operand lives on a mesh with explicit axes.
    """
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


def split_first_axis(x: Any, mesh: Any, axes: tuple[str, ...]) -> Any:
    """Reshards `x` over those of `axes` that are explicit: `shard_map` does only the others."""
    if not mesh.explicit_axes:
        return x
    spec = PartitionSpec(tuple(axis for axis in axes if axis in mesh.explicit_axes))
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def overlap(first: Any, second: Any) -> bool:
    """Whether two entries of a `PartitionSpec` share a mesh axis."""
    return bool(set(jax.tree.leaves(first)) & set(jax.tree.leaves(second)))


def require_one_device_to_interpret_barriers() -> None:
    if jax.sharding.get_abstract_mesh().size > 1:
        raise UnsupportedError("JAX's GPU interpreter cannot run barriers on several devices")
