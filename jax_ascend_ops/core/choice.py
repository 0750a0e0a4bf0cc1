"""The choice of implementation: one function, used by lowering and by `explain`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jax_ascend_ops.core import errors, tuning
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.implementations import (
    COMPILED_KERNELS,
    IMPLEMENTATIONS,
    REFERENCE,
    XLA,
    Implementation,
)
from jax_ascend_ops.core.operator import Call, Request
from jax_ascend_ops.pallas.tiling import Declined


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs for a call, and why each other candidate does not.

    Attributes:
        function: Maps the call's flat arrays, without the batch axes of `vmaps`, to flat results.
    """

    implementation: Implementation
    tiling: Any
    function: Callable[..., list[jax.Array]]
    declined: dict[str, str] = dataclasses.field(default_factory=dict)


def choose(call: Call, device: Device, *, partitioned: bool = False) -> Choice:
    """Picks the implementation of `call` on `device`.

    A named one is used or raises. Otherwise a loaded tuning file decides, then the shipped tuning,
    then the device's kernel if it supports the call and nothing speaks against it, and XLA in all
    other cases.

    Args:
        partitioned: Whether XLA will split the call over several devices.

    Raises:
        UnsupportedError: If the call names an implementation that does not support it.
    """
    with call.keeping_64_bits():
        return _choose(call, dataclasses.replace(device, partitioned=partitioned))


def _choose(call: Call, device: Device) -> Choice:
    if (named := call.request.implementation) is not None:
        try:
            return _prepare(call, named, _make_tiling(call, named, device))
        except Declined as reason:
            raise errors.unsupported(f"{named.name} cannot run {call}", str(reason)) from None

    declined: dict[str, str] = {}
    for source, entry in (
        ("the loaded tuning file", tuning.loaded_entry(call, device)),
        ("the tuning that comes with the package", tuning.shipped_entry(call, device)),
    ):
        try:
            if entry is not None:
                return _choose_as_tuned(call, device, entry, source)
        except Declined as reason:
            declined.setdefault("as tuned", str(reason))
    for kernel in COMPILED_KERNELS.values():
        try:
            return dataclasses.replace(_choose_kernel(call, kernel, device), declined=declined)
        except Declined as reason:
            declined[kernel.name] = str(reason)
    choice = _prepare(call, XLA, _make_tiling(call, XLA, device))
    return dataclasses.replace(choice, declined=declined)


def reference_choice(call: Call) -> Choice:
    return _prepare(call, REFERENCE, None)


def _choose_kernel(call: Call, kernel: Implementation, device: Device) -> Choice:
    """Raises `Declined` if the kernel does not support the call, or XLA is the better choice."""
    _require_enabled(kernel, device)
    tiling = _make_tiling(call, kernel, device)
    reason = (
        (call.vmaps and "under this vmap it would be launched once for each element")
        or kernel.reason_to_avoid(device)
        or call.operator.backend(kernel).reason_to_avoid
        or tiling.reason_to_avoid
    )
    if reason:
        raise Declined(f"supported if requested, but not chosen because {reason}")
    return _prepare(call, kernel, tiling)


def _choose_as_tuned(call: Call, device: Device, entry: tuning.Entry, source: str) -> Choice:
    tuned = IMPLEMENTATIONS[entry.implementation]
    if not call.operator.has(tuned) or (
        entry.knobs and entry.knobs not in call.operator.backend(tuned).sweep
    ):
        raise Declined(f"this release has no {tuned.name} with {entry.knobs}")
    call = dataclasses.replace(call, request=Request(tuned.name, tuple(entry.knobs.items())))
    _require_enabled(tuned, device)
    tiling = _make_tiling(call, tuned, device)
    # A measurement outweighs the tiling's warning only for the very shapes that were measured.
    if tuned.is_kernel and tiling.reason_to_avoid and not entry.is_for(call):
        raise Declined(tiling.reason_to_avoid)
    declined = {"any other": f"{source} selects this implementation"}
    return dataclasses.replace(_prepare(call, tuned, tiling), declined=declined)


def _require_enabled(implementation: Implementation, device: Device) -> None:
    is_for_device = implementation.platform == device.platform
    if is_for_device and (reason := implementation.disabled_reason(device)):
        raise Declined(reason)


def _make_tiling(call: Call, implementation: Implementation, device: Device) -> Any:
    """Raises `Declined` if the implementation does not support the call."""
    if implementation is REFERENCE:
        return None
    device = implementation.tiling_device(device)
    if implementation.is_kernel:
        _require_kernel(call, implementation, device)
    return call.operator.backend(implementation).make_tiling(
        device, *call.operand_types, **dict(call.attributes), **dict(call.request.knobs)
    )


def _require_kernel(call: Call, kernel: Implementation, device: Device) -> None:
    """The conditions that all kernels share."""
    if not call.operator.has(kernel):
        raise Declined(f"{call.operator.name} has no such kernel")
    if device.platform != kernel.platform:
        raise Declined(
            f"it needs platform {kernel.platform}, and the program is for {device.platform}"
        )
    if device.partitioned:
        raise Declined("XLA cannot split a kernel over several devices; call it in shard_map")
    if reason := kernel.unsupported_reason(device):
        raise Declined(reason)
    extents = [extent for array in call.array_types for extent in array.shape]
    if any(map(jax.export.is_symbolic_dim, [*extents, *dict(call.attributes).values()])):
        raise Declined("it needs static shapes, and a dimension is symbolic")


def _prepare(call: Call, implementation: Implementation, tiling: object) -> Choice:
    """Raises `Declined` if the kernel's compiler lacks something that its body needs."""
    run = call.operator.reference
    if implementation is not REFERENCE:
        run = functools.partial(call.operator.backend(implementation).run, tiling)
    if implementation.has_interpreter:
        run = functools.partial(run, interpret=implementation.interpreted)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(run(*call.unflatten(arrays), **dict(call.attributes)))

    if not implementation.checked_by_tracing:
        return Choice(implementation, tiling, function)
    return Choice(implementation, tiling, jaxpr_as_fun(jax.make_jaxpr(function)(*call.array_types)))
