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
        capability: An NVIDIA GPU's compute capability, as (major, minor). None if it is unknown.
        multiprocessors: How many a GPU has. If the chip is not present, an H100 SXM's count.
        partitioned: Whether XLA will split the call over several such devices.
        partitions: Over how many, where that is known: at lowering.
        exported: Whether the program is exported, and so may be compiled by any later XLA.
    """

    platform: str
    kind: str
    capability: tuple[int, int] | None = None
    multiprocessors: int = 132
    partitioned: bool = False
    partitions: int = 1
    exported: bool = False

    @property
    def is_hopper(self) -> bool:
        """Whether it has wgmma, which later generations dropped."""
        return self.capability == (9, 0)


NAMED_DEVICES = {
    "cpu": Device("cpu", "cpu"),
    "t4": Device("cuda", "Tesla T4", (7, 5)),
    "l4": Device("cuda", "NVIDIA L4", (8, 9)),
    "a100": Device("cuda", "NVIDIA A100", (8, 0)),
    "h100": Device("cuda", "NVIDIA H100", (9, 0)),
    "v5e": Device("tpu", "TPU v5 lite"),
    "v6e": Device("tpu", "TPU v6 lite"),
}

# The chips to assume when nothing names one: in an interpreter, or in an export made on a machine
# without an accelerator. Mosaic GPU itself assumes Hopper there.
ASSUMED_DEVICES = {"cuda": NAMED_DEVICES["h100"], "tpu": NAMED_DEVICES["v5e"]}

# A `jax.sharding.AbstractDevice` has only a name. A chip that is present, or that is described to
# the compiler, reports its own compute capability.
_CAPABILITY_BY_NAME = {
    r"K80": (3, 7),
    r"M60|GTX 9\d0|GTX TITAN X": (5, 2),
    r"G?P100": (6, 0),
    r"P40?|GTX 10\d0|TITAN Xp?": (6, 1),
    r"G?V100S?|TITAN V": (7, 0),
    r"T4": (7, 5),
    r"A100|A30|A800": (8, 0),
    r"L4|L40S?": (8, 9),
    r"G?H(20|100|200|800)": (9, 0),
}


def local_device() -> Device:
    """The device that this process computes on by default."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if platform != "cuda":
        return Device(platform, device.device_kind)
    major, minor = map(int, device.compute_capability.split("."))
    multiprocessors = getattr(device, "core_count", Device.multiprocessors)
    return Device(platform, device.device_kind, (major, minor), multiprocessors)


def _absent_device(platform: str, kind: str) -> Device:
    """A chip of which only the name is known."""
    matches = (c for name, c in _CAPABILITY_BY_NAME.items() if re.search(rf"\b({name})\b", kind))
    return Device(platform, kind, next(matches, None) if platform == "cuda" else None)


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
        kind = known.device_kind
        return local if kind == local.kind else _absent_device(platform, kind)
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
