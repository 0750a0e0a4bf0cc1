"""Everything about Pallas that depends on the version of JAX."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax


class _LazyModule:
    """A module imported on first use: CPU users should not pay for loading Mosaic."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


pl: Any = _LazyModule("jax.experimental.pallas")
plgpu: Any = _LazyModule("jax.experimental.pallas.mosaic_gpu")
pltpu: Any = _LazyModule("jax.experimental.pallas.tpu")
# The level below Pallas, for the bodies of `plgpu.inline_mgpu`.
mgpu: Any = _LazyModule("jax.experimental.mosaic.gpu")
ir: Any = _LazyModule("jaxlib.mlir.ir")
arith: Any = _LazyModule("jaxlib.mlir.dialects.arith")
llvm: Any = _LazyModule("jaxlib.mlir.dialects.llvm")
memref: Any = _LazyModule("jaxlib.mlir.dialects.memref")
vector: Any = _LazyModule("jaxlib.mlir.dialects.vector")


def gpu_unsupported_reason() -> str | None:
    """Why this JAX cannot build our GPU kernels, or None."""
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernels need jax 0.11.2 or later (Python 3.12); this is {jax.__version__}"
    return None


def is_computed(array: object) -> bool:
    """Whether the tracer `array` is the result of an operation, and not an argument.

    This is a hint for speed alone. It reads an attribute that JAX does not promise, and is False
    where it cannot tell.
    """
    return getattr(array, "parent", None) is not None


def gpu_interpreter(interpret: bool) -> Any:
    """The `interpret=` argument of a GPU kernel. Bounds are always checked, races on one device.

    When a block ends on any device, JAX's interpreter resets the clocks of all devices. It then
    reports false races, and from jax 0.12.1 the device that raises leaves the others waiting.
    """
    is_one_device = jax.sharding.get_abstract_mesh().size <= 1
    return plgpu.InterpretGPUParams(detect_races=is_one_device) if interpret else None


def tpu_interpreter(interpret: bool) -> Any:
    """The `interpret=` argument of a TPU kernel. Races and bounds are always checked."""
    return pltpu.InterpretParams(detect_races=True) if interpret else False


def reset_interpreter() -> None:
    """Makes the TPU interpreter usable again after a kernel has raised in it."""
    pltpu.reset_tpu_interpret_mode_state()


def store_row(ref: jax.Ref, row: jax.Array) -> None:
    """Stores to a GPU's global memory. jax 0.12 needs a flag for under 4 bytes per thread."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, row, optimized=False)
    else:
        ref[...] = row


def read_only_ref_type() -> Any:
    """For `inline_mgpu`. Without the flag, jax 0.12 takes it to write to the kernel's input."""
    return plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def tiled_layout(
    tiles: Sequence[tuple[int, ...]], warp_dims: Sequence[object], lane_dims: Sequence[object]
) -> Any:
    """A GPU register layout whose last axis is the vector, and whose tiles may have extents of 1.

    Mosaic accepts only the canonical form, and only this flag lets it work that out.
    """
    loose = plgpu.Layout.TILED(
        plgpu.Tiling(tiles), warp_dims, lane_dims, -1, _check_canonical=False
    )
    form = loose.to_mgpu().canonicalize()
    return plgpu.Layout.TILED(form.tiling, form.warp_dims, form.lane_dims, form.vector_dim)
