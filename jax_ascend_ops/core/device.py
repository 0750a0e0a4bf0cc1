"""Descriptions of the devices for which implementations are chosen."""

import contextlib
import dataclasses
import re

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    """As much of a device as the choice of implementation needs.

    Attributes:
        platform: JAX's lowering platform: "cpu", "cuda", "tpu", ...
        kind: JAX's `device_kind`.
        multiprocessors: How many a GPU has. If the chip is not present, an H100 SXM's count.
        partitioned: Whether XLA will split the call over several such devices.
        partitions: Over how many, where that is known: at lowering.
        exported: Whether the program is exported, and so may be compiled by any later XLA.
    """

    platform: str
    kind: str
    multiprocessors: int = 132
    partitioned: bool = False
    partitions: int = 1
    exported: bool = False

    @property
    def is_hopper(self) -> bool:
        return re.search(r"\bG?H(20|100|200|800)\b", self.kind) is not None


NAMED_DEVICES = {
    "cpu": Device("cpu", "cpu"),
    "t4": Device("cuda", "Tesla T4"),
    "l4": Device("cuda", "NVIDIA L4"),
    "a100": Device("cuda", "NVIDIA A100"),
    "h100": Device("cuda", "NVIDIA H100"),
    "v5e": Device("tpu", "TPU v5 lite"),
    "v6e": Device("tpu", "TPU v6 lite"),
}

# The chips to assume when nothing names one: in an interpreter, or in an export made on a machine
# without an accelerator. Mosaic GPU itself assumes Hopper there.
ASSUMED_DEVICES = {"cuda": NAMED_DEVICES["h100"], "tpu": NAMED_DEVICES["v5e"]}


def local_device() -> Device:
    """The device that this process computes on by default."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if platform == "cuda":
        return Device(
            platform, device.device_kind, getattr(device, "core_count", Device.multiprocessors)
        )
    return Device(platform, device.device_kind)


def named_device(name: str | None) -> Device:
    """The device called `name`, or this machine's for None."""
    if name is None:
        return local_device()
    if name not in NAMED_DEVICES:
        raise ValueError(f"device must be None or one of {', '.join(NAMED_DEVICES)}; got {name!r}")
    return NAMED_DEVICES[name]


def lowering_device(platform: str) -> Device:
    """The chip that a program being lowered for `platform` is meant for."""
    known, local = jax.sharding.get_abstract_mesh().abstract_device, local_device()
    if known is not None and known.platform.replace("gpu", "cuda") == platform:
        return local if known.device_kind == local.kind else Device(platform, known.device_kind)
    if local.platform == platform:
        return local
    return ASSUMED_DEVICES.get(platform, Device(platform, platform))


def declare_tpu_kind(device: Device) -> contextlib.AbstractContextManager[object]:
    """A context that names the chip to Mosaic TPU, which does not lower without knowing it."""
    mesh = jax.sharding.get_abstract_mesh()
    known = mesh.abstract_device
    if device.platform != "tpu" or (known is not None and known.platform == "tpu"):
        return contextlib.nullcontext()
    chip = jax.sharding.AbstractDevice(device_kind=device.kind, num_cores=1, platform="tpu")
    return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=chip))
