"""Connects the forward pass of sparse attention to its Hopper kernel."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.attention.operands import AttentionInputs, AttentionResults, LatentKeys
from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.pallas.attention import gpu
from jax_ascend_ops.pallas.attention.gpu_keys import StoredKeys
from jax_ascend_ops.pallas.attention.gpu_tiling import GPU_SWEEP, GpuAttentionTiling, gpu_tiling
from jax_ascend_ops.pallas.attention.tiling import AttentionExtents
from jax_ascend_ops.pallas.tiling import Declined


def _tiling(
    device: Device,
    inputs: AttentionInputs[ArrayType],
    *,
    scale: float,
    value_dim: int,
    **knobs: int,
) -> GpuAttentionTiling:
    if not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU, for wgmma and TMA; got {device.kind}")
    if inputs.values is not None or inputs.groups != 1:
        raise Declined("it supports only the MLA form, with v=None and one key head")
    q, keys = inputs.q, inputs.keys
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        raise Declined(f"q must be bfloat16 or float16; got {q.dtype}")
    if isinstance(keys, LatentKeys):
        if q.dtype != jnp.bfloat16:
            raise Declined(f"with a LatentCache, q must be bfloat16; got {q.dtype}")
    elif keys.dtype != q.dtype:
        raise Declined(f"q and k must have the same dtype; got {q.dtype} and {keys.dtype}")
    batch, queries, heads, width = q.shape
    extents = AttentionExtents(batch * queries, 1, heads, inputs.slots.shape[2], width, value_dim)
    return gpu_tiling(extents, device.multiprocessors, **knobs)


def _decode(codes: jax.Array) -> jax.Array:
    """Hopper converts E4M3 in hardware."""
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)


def _stored(keys: jax.Array | LatentKeys[jax.Array]) -> StoredKeys:
    if not isinstance(keys, LatentKeys):
        return StoredKeys(keys.squeeze(2))
    codes, scales = (x.reshape(keys.slots, -1) for x in (keys.codes, keys.scales))
    return StoredKeys(lax.bitcast_convert_type(keys.rope, jnp.bfloat16)[None], codes, scales)


def _attend(
    tiling: GpuAttentionTiling,
    inputs: AttentionInputs[jax.Array],
    *,
    scale: float,
    value_dim: int,
    interpret: bool,
) -> AttentionResults[jax.Array]:
    if interpret:
        meshes.require_one_device_to_interpret_barriers()
    out, lse = gpu.attend(
        _decode,
        tiling,
        lax.collapse(inputs.q, 0, 2),
        _stored(inputs.keys),
        lax.collapse(inputs.slots, 0, 2),
        inputs.sinks,
        scale=scale,
        value_width=value_dim,
        interpret=interpret,
    )
    shape = inputs.q.shape[:3]
    return AttentionResults(out.reshape(*shape, value_dim), lse.reshape(shape))


FORWARD = Backend(_tiling, _attend, GPU_SWEEP)
