"""The choice of implementation: one function, used by lowering and by `explain`."""

import dataclasses
from typing import Any

import jax

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.device import ASSUMED_DEVICES, Device
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.operator import Backend, Call, Request
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.tiling import Declined

KERNEL_PLATFORMS = {
    "pallas_gpu": "cuda",
    "pallas_tpu": "tpu",
    "interpret_gpu": "cuda",
    "interpret_tpu": "tpu",
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs for a call, and why each other candidate does not."""

    implementation: str
    tiling: Any
    declined: dict[str, str]

    def backend(self, call: Call) -> Backend:
        if self.implementation == "xla":
            return call.operator.xla
        return call.operator.kernels[KERNEL_PLATFORMS[self.implementation]]


def choose(call: Call, device: Device, *, partitioned: bool = False) -> Choice:
    """Picks the implementation of `call` on `device`.

    Args:
        partitioned: Whether XLA will split the call over several devices.

    Raises:
        UnsupportedError: If the call names an implementation that cannot take it.
    """
    name = call.request.name
    device = dataclasses.replace(device, partitioned=partitioned, mapped=bool(call.vmaps))
    if name == "reference":
        return Choice(name, None, {})
    if name in KERNEL_PLATFORMS:
        try:
            return Choice(name, _plan_kernel(call, name, device), {})
        except Declined as reason:
            raise UnsupportedError(f"{name} cannot run {call}: {reason}") from None

    declined = {}
    if name is None and (entry := tuning.loaded_entry(call, device)) is not None:
        try:
            return _as_tuned(call, device, entry)
        except Declined as reason:
            declined["as tuned"] = str(reason)
    for kernel in ("pallas_gpu", "pallas_tpu") if name is None else ():
        try:
            tiling = _plan_kernel(call, kernel, device)
        except Declined as reason:
            declined[kernel] = str(reason)
            continue
        if (drawback := _drawback(call, tiling)) is None:
            return Choice(kernel, tiling, declined)
        declined[kernel] = f"takes this case by name, but {drawback}"
    return Choice("xla", _plan(call, call.operator.xla, device), declined)


def _as_tuned(call: Call, device: Device, entry: tuning.Entry) -> Choice:
    name, operator = entry.implementation, call.operator
    backend = operator.xla if name == "xla" else operator.kernels.get(KERNEL_PLATFORMS[name])
    if backend is None or (entry.knobs and entry.knobs not in backend.sweep):
        raise Declined(f"this release has no {name} with {entry.knobs}")
    call = dataclasses.replace(call, request=Request(name, tuple(entry.knobs.items())))
    if name == "xla":
        tiling = _plan(call, backend, device)
    elif (tiling := _plan_kernel(call, name, device)).drawback and not entry.is_for(call):
        raise Declined(tiling.drawback)  # which the measured case may not have had
    return Choice(name, tiling, {"any other": "the loaded tuning names this one"})


def _plan(call: Call, backend: Backend, device: Device) -> Any:
    return backend.plan(
        device, *call.operand_types, **dict(call.attributes), **dict(call.request.knobs)
    )


def _plan_kernel(call: Call, name: str, device: Device) -> Any:
    platform = KERNEL_PLATFORMS[name]
    if platform not in call.operator.kernels:
        raise Declined(f"{call.operator.name} has no such kernel")
    if call.request.interpreted:
        device = ASSUMED_DEVICES[platform]
    elif device.platform != platform:
        raise Declined(f"it needs platform {platform}, and the program is for {device.platform}")
    elif device.partitioned:
        raise Declined("XLA cannot split a kernel over several devices; call it in shard_map")
    if obstacle := device.kernel_obstacle or compat.version_obstacle(platform):
        raise Declined(obstacle)
    extents = [n for operand in call.operand_types if operand is not None for n in operand.shape]
    if any(map(jax.export.is_symbolic_dim, extents)):
        raise Declined("it needs static shapes, and an extent is symbolic")
    return _plan(call, call.operator.kernels[platform], device)


def _drawback(call: Call, tiling: Any) -> str | None:
    """Why a kernel that takes the call is still not the automatic choice."""
    if call.vmaps:
        return "under this vmap it would be launched once for each element"
    return call.operator.prefer_xla or tiling.drawback
