"""The table of implementations: the one place that lists their names and platforms."""

import dataclasses
import re
from collections.abc import Callable
from typing import Literal

import jax

from jax_ascend_ops.core.device import ASSUMED_DEVICES, Device
from jax_ascend_ops.core.inputs import as_flag
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.backends.cpu import host, native

ImplementationName = Literal[
    "reference", "xla", "pallas_cpu", "pallas_gpu", "pallas_tpu", "interpret_gpu", "interpret_tpu"
]


def _no_reason(device: Device) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One value of `implementation=`.

    Attributes:
        platform: The lowering platform whose kernels it runs; None for the jnp paths.
        interpreted: Whether those kernels run in Pallas's interpreter, and so on any platform.
        unsupported_reason: Why none of its kernels can run on a device, or None.
        reason_to_avoid: Why the automatic choice avoids all its kernels on a device, or None.
        disabled_reason: Why neither the automatic choice nor a tuning file may pick it, or None.
        checked_by_tracing: Whether a kernel must be traced to learn if its compiler supports it.
        allows_x64: Whether its kernels can be lowered in JAX's 64-bit mode.
    """

    name: ImplementationName
    platform: str | None = None
    interpreted: bool = False
    unsupported_reason: Callable[[Device], str | None] = _no_reason
    reason_to_avoid: Callable[[Device], str | None] = _no_reason
    disabled_reason: Callable[[Device], str | None] = _no_reason
    checked_by_tracing: bool = False
    allows_x64: bool = True

    @property
    def is_kernel(self) -> bool:
        return self.platform is not None

    @property
    def has_interpreter(self) -> bool:
        """Whether its kernels can be interpreted too, and so take `interpret=`."""
        return any(each.platform == self.platform for each in INTERPRETERS)

    def tiling_device(self, device: Device) -> Device:
        """The chip to make tilings for. An interpreter emulates one of `ASSUMED_DEVICES`."""
        return ASSUMED_DEVICES[self.platform] if self.platform and self.interpreted else device


_cpu_kernels_enabled = True


def use_cpu_kernels(enabled: bool) -> None:
    """Turns the automatic choice of CPU kernels on or off, for the whole process.

    While it is off, `implementation=None` runs XLA on a CPU, whatever a tuning file says, and
    `implementation="pallas_cpu"` still works. Turn it off before compiling an executable that you
    save with `jax.experimental.serialize_executable`: one that holds a CPU kernel loads only in a
    process that has lowered the same kernel. A change clears JAX's caches, so that functions which
    have already run are compiled again.
    """
    global _cpu_kernels_enabled
    if as_flag("enabled", enabled) != _cpu_kernels_enabled:
        _cpu_kernels_enabled = bool(enabled)
        jax.clear_caches()  # the choice is made at lowering, which JAX remembers


def _cpu_disabled_reason(device: Device) -> str | None:
    if not _cpu_kernels_enabled:
        return "use_cpu_kernels(False) has turned the CPU kernels off"
    return native.too_many_kernels_reason()


def _cpu_unsupported_reason(device: Device) -> str | None:
    if device.exported:
        return "an export cannot hold a CPU kernel, whose code exists only in this process"
    return host.unsupported_reason()


def _gpu_unsupported_reason(device: Device) -> str | None:
    # An absent chip with an unfamiliar name is assumed to be a newer one.
    if device.capability is not None and device.capability < (7, 5):
        major, minor = device.capability
        return (
            f"the kernels need compute capability 7.5 or later, and a {device.kind} has "
            f"{major}.{minor}"
        )
    return compat.gpu_unsupported_reason()


def _tpu_unsupported_reason(device: Device) -> str | None:
    if re.search(r"\bv[234]\b", device.kind):
        return f"the kernels need a TPU v5e or later, and this is a {device.kind}"
    return None


REFERENCE = Implementation("reference")
XLA = Implementation("xla")
IMPLEMENTATIONS: dict[str, Implementation] = {
    each.name: each
    for each in (
        REFERENCE,
        XLA,
        Implementation(
            "pallas_cpu",
            "cpu",
            unsupported_reason=_cpu_unsupported_reason,
            reason_to_avoid=lambda device: host.untested_reason(),
            disabled_reason=_cpu_disabled_reason,
            checked_by_tracing=True,
        ),
        Implementation("pallas_gpu", "cuda", unsupported_reason=_gpu_unsupported_reason),
        # Mosaic TPU mixes up integer widths in 64-bit mode, and no kernel takes 64-bit operands.
        Implementation(
            "pallas_tpu", "tpu", unsupported_reason=_tpu_unsupported_reason, allows_x64=False
        ),
        Implementation(
            "interpret_gpu", "cuda", interpreted=True, unsupported_reason=_gpu_unsupported_reason
        ),
        Implementation(
            "interpret_tpu", "tpu", interpreted=True, unsupported_reason=_tpu_unsupported_reason
        ),
    )
}

INTERPRETERS = tuple(each for each in IMPLEMENTATIONS.values() if each.interpreted)
# By lowering platform, the implementation that runs kernels on that hardware.
COMPILED_KERNELS = {
    each.platform: each
    for each in IMPLEMENTATIONS.values()
    if each.platform and not each.interpreted
}


def compiled_for(device: Device) -> list[Implementation]:
    """What can run on the device at full speed: XLA, then its kernels if its platform has any."""
    return [XLA, *(each for each in COMPILED_KERNELS.values() if each.platform == device.platform)]
