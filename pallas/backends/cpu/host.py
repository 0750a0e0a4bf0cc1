"""The processor that kernels are built for, and whether this machine can run them."""

import functools
import importlib
import platform
import sys
from typing import Any, NamedTuple

from jax_ascend_ops.pallas.backends.cpu import ffi

_OLDEST_LLVMLITE = (0, 44)
# Without these, LLVM calls library functions for float16 and for rounding.
_X86_FEATURES = ("avx2", "f16c")


class Processor(NamedTuple):
    """A target in LLVM's terms. If `features` is empty, those of the processor `name` apply."""

    triple: str
    name: str
    features: str = ""

    @property
    def vnni_lanes(self) -> int:
        """The int32 lanes of its widest vpdpbusd, or 0 if `features` lists no VNNI."""
        features = set(self.features.split(","))
        if {"+avx512vnni", "+avx512vl"} <= features:
            return 16
        return 8 if "+avxvnni" in features else 0


@functools.cache
def llvm() -> Any:
    """`llvmlite.binding`. It is large, so it is loaded only once a CPU kernel is wanted."""
    binding = importlib.import_module("llvmlite.binding")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def processor() -> Processor:
    try:
        features = llvm().get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return Processor(llvm().get_process_triple(), llvm().get_host_cpu_name(), features)


def has_feature(name: str) -> bool:
    """Whether the processor has a feature, by LLVM's name for it."""
    return f"+{name}" in processor().features.split(",")


def has_512_bit_vectors() -> bool:
    return has_feature("avx512f")


def has_vnni() -> bool:
    return processor().vnni_lanes > 0


def _architecture() -> str:
    return {"arm64": "aarch64"}.get(platform.machine(), platform.machine())


@functools.cache
def unsupported_reason() -> str | None:
    """Why this machine cannot run CPU kernels, or None."""
    if sys.platform not in ("linux", "darwin") or _architecture() not in ("x86_64", "aarch64"):
        return (
            "the CPU kernels need Linux or macOS on x86-64 or AArch64; "
            f"this is {sys.platform} on {platform.machine()}"
        )
    if reason := ffi.unsupported_version_reason():
        return reason
    try:
        version = importlib.import_module("llvmlite").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_LLVMLITE:
            return f"the CPU kernels need llvmlite 0.44 or later; this is {version}"
        features = processor().features.split(",")
    except (ImportError, OSError) as error:
        return f"the CPU kernels need llvmlite, which cannot be imported ({error})"
    missing = [name.upper() for name in _X86_FEATURES if f"+{name}" not in features]
    if _architecture() == "x86_64" and missing:
        return f"the CPU kernels need {' and '.join(missing)}, which this processor lacks"
    return None


def untested_reason() -> str | None:
    """A message if the test suite has never run on this kind of machine, or None."""
    if (sys.platform, _architecture()) == ("linux", "x86_64"):
        return None
    return f"the CPU kernels have not been tested on {sys.platform} with {platform.machine()}"
