"""The choice of implementation: one function, used by lowering and by `explain`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.errors import UnsupportedError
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
        function: From the operands that are present, without the axes of `vmaps`, to flat results.
    """

    implementation: Implementation
    tiling: Any
    function: Callable[..., list[jax.Array]]
    declined: dict[str, str] = dataclasses.field(default_factory=dict)


def choose(call: Call, device: Device, *, partitioned: bool = False) -> Choice:
    """Picks the implementation of `call` on `device`.

    Args:
        partitioned: Whether XLA will split the call over several devices.

    Raises:
        UnsupportedError: If the call names an implementation that cannot take it.
    """
    device = dataclasses.replace(device, partitioned=partitioned)
    if (named := call.request.implementation) is not None:
        try:
            return _prepare(call, named, _plan(call, named, device))
        except Declined as reason:
            raise UnsupportedError(f"{named.name} cannot run {call}: {reason}") from None

    declined = {}
    if (entry := tuning.loaded_entry(call, device)) is not None:
        try:
            return _as_tuned(call, device, entry)
        except Declined as reason:
            declined["as tuned"] = str(reason)
    for kernel in COMPILED_KERNELS.values():
        try:
            return dataclasses.replace(_if_preferred(call, kernel, device), declined=declined)
        except Declined as reason:
            declined[kernel.name] = str(reason)
    return dataclasses.replace(_prepare(call, XLA, _plan(call, XLA, device)), declined=declined)


def reference_choice(call: Call) -> Choice:
    return _prepare(call, REFERENCE, None)


def _if_preferred(call: Call, kernel: Implementation, device: Device) -> Choice:
    tiling = _plan_unless_disabled(call, kernel, device)
    drawback = "under this vmap it would be launched once for each element" if call.vmaps else None
    drawback = drawback or kernel.drawback(device) or call.operator.backend(kernel).drawback
    if drawback := drawback or tiling.drawback:
        raise Declined(f"supported if requested, but not chosen because {drawback}")
    return _prepare(call, kernel, tiling)


def _as_tuned(call: Call, device: Device, entry: tuning.Entry) -> Choice:
    tuned = IMPLEMENTATIONS[entry.implementation]
    if not call.operator.has(tuned) or (
        entry.knobs and entry.knobs not in call.operator.backend(tuned).sweep
    ):
        raise Declined(f"this release has no {tuned.name} with {entry.knobs}")
    call = dataclasses.replace(call, request=Request(tuned.name, tuple(entry.knobs.items())))
    tiling = _plan_unless_disabled(call, tuned, device)
    if tuned.is_kernel and tiling.drawback and not entry.is_for(call):
        raise Declined(tiling.drawback)  # which the measured case may not have had
    declined = {"any other": "the loaded tuning names this one"}
    return dataclasses.replace(_prepare(call, tuned, tiling), declined=declined)


def _plan_unless_disabled(call: Call, implementation: Implementation, device: Device) -> Any:
    if implementation.platform == device.platform and (reason := implementation.disabled(device)):
        raise Declined(reason)
    return _plan(call, implementation, device)


def _plan(call: Call, implementation: Implementation, device: Device) -> Any:
    """The tiling. Raises `Declined` if the implementation cannot take the call."""
    if implementation is REFERENCE:
        return None
    device = implementation.planning_device(device)
    if implementation.is_kernel:
        _require_kernel(call, implementation, device)
    return call.operator.backend(implementation).plan(
        device, *call.operand_types, **dict(call.attributes), **dict(call.request.knobs)
    )


def _require_kernel(call: Call, kernel: Implementation, device: Device) -> None:
    if not call.operator.has(kernel):
        raise Declined(f"{call.operator.name} has no such kernel")
    if device.platform != kernel.platform:
        raise Declined(
            f"it needs platform {kernel.platform}, and the program is for {device.platform}"
        )
    if device.partitioned:
        raise Declined("XLA cannot split a kernel over several devices; call it in shard_map")
    if obstacle := kernel.obstacle(device):
        raise Declined(obstacle)
    extents = [n for operand in call.operand_types if operand is not None for n in operand.shape]
    if any(map(jax.export.is_symbolic_dim, [*extents, *dict(call.attributes).values()])):
        raise Declined("it needs static shapes, and an extent is symbolic")


def _prepare(call: Call, implementation: Implementation, tiling: Any) -> Choice:
    """Raises `Declined` if the kernel's compiler lacks something that its body needs."""
    run = call.operator.reference
    if implementation is not REFERENCE:
        run = functools.partial(call.operator.backend(implementation).run, tiling)
    if implementation.has_interpreter:
        run = functools.partial(run, interpret=implementation.interpreted)

    def function(*present: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(run(*call.with_gaps(present), **dict(call.attributes)))

    if not implementation.traced_when_planning:
        return Choice(implementation, tiling, function)
    jaxpr = jax.make_jaxpr(function)(*jax.tree.leaves(call.operand_types))
    return Choice(implementation, tiling, jaxpr_as_fun(jaxpr))
