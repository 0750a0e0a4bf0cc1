"""The step that makes the bounds of bags from offsets.

Traced offsets were never checked. Bounds never decrease and stay within the indices, so every
implementation can read between them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling
from jax_ascend_ops.pallas.bag_bounds.cpu import running_bounds
from jax_ascend_ops.pallas.tiling import require_elements


def _in_jnp(offsets: jax.Array, end: jax.Array, *, append_end: bool) -> jax.Array:
    return lax.cummax(jnp.clip(jnp.append(offsets, end) if append_end else offsets, 0, end))


def _result_type(offsets: Any, end: Any, *, append_end: bool) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((offsets.shape[0] + int(append_end),), jnp.int32)


def _plan_cpu(device: Device, offsets: Any, end: Any, *, append_end: bool) -> CpuTiling:
    require_elements(offsets.size, "offsets")
    return CpuTiling(threads=1)


# Operands: int32 offsets [M], and the number of indices as an int32 scalar.
BOUNDS = Operator(
    name="embedding_bag_bounds",
    result_types=_result_type,
    reference=_in_jnp,
    xla=Backend.untiled(_in_jnp),
    kernels={"cpu": Backend(_plan_cpu, lambda _, *x, **named: running_bounds(*x, **named))},
    is_internal=True,
)
