"""The `info` command: the versions, settings and devices that a bug report needs."""

import collections
import importlib.metadata
import os
import platform
import re

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from jax_ascend_ops.pallas import compat

_PACKAGES = (
    r"jax|jaxlib|jax.ascend.ops|jax.cuda.*|jax.rocm.*|libtpu.*|llvmlite|ml.dtypes|numpy|torch"
)
# The output is meant to be posted, so variables that may hold addresses or paths are left out.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "GLIBC_TUNABLES",
    "JAX_PLATFORMS",
    "LIBTPU_INIT_ARGS",
    "XLA_FLAGS",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
)
SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_disable_jit")


def cores() -> int:
    """How many of the host's cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> str:
    """One line that names the device and the version of jax."""
    device = local_device()
    name = device.kind
    if device.platform == "cpu":
        name = f"CPU ({platform.machine()}, {cores()} cores)"
    return f"{name}, jax {jax.__version__}"


def info() -> None:
    """Prints a line for each fact."""
    for name, value in facts().items():
        print(f"{name}: {value}")


def facts() -> dict[str, object]:
    """The versions, settings and devices. It works even if JAX cannot start its backend."""
    installed = {each.name or "": each.version for each in importlib.metadata.distributions()}
    rows: dict[str, object] = {
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: installed[name] for name in sorted(installed) if re.fullmatch(_PACKAGES, name)},
        **{name: jax.config.values[name] for name in SETTINGS},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    try:
        rows |= _devices()
    except (RuntimeError, AssertionError) as error:
        rows["devices"] = f"JAX cannot start: {error!r}"
    return rows


def _devices() -> dict[str, str]:
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    device = local_device()
    reason: str | None = f"there are none for platform {device.platform}"
    if kernels := COMPILED_KERNELS.get(device.platform):
        reason = kernels.unsupported_reason(device)
    return {
        "machine": describe_machine(),
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "backend": " ".join(jax.devices()[0].client.platform_version.split()),
        "kernels": reason or "available",
        "GPU interpreter": compat.gpu_unsupported_reason() or "available",
    }
