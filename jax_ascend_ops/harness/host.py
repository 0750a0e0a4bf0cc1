"""Computes expected values on the host's processor, where an accelerator's faults cannot reach."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_ascend_ops.core.types import Array, PyTree


def enable() -> None:
    """Adds the CPU to a `JAX_PLATFORMS` that leaves it out. Call it before JAX opens a device.

    The first platform stays the default one.
    """
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def run(program: Callable[..., PyTree], arrays: Sequence[Array]) -> PyTree:
    """Runs a jitted program that donates nothing on the CPU, and returns NumPy arrays."""
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu):
        return jax.tree.map(np.asarray, program(*jax.device_put(jax.device_get(arrays), cpu)))
