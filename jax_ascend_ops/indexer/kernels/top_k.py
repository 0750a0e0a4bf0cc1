"""Connects the top-k selection to its Pallas kernels."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend, Request
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.pallas.top_k import cpu as cpu_top_k
from jax_ascend_ops.pallas.top_k import gpu as gpu_top_k
from jax_ascend_ops.pallas.top_k import tiling as top_k_tiling


def _cpu_tiling(
    device: Device, scores: ArrayType, limits: ArrayType, *, top_k: int
) -> top_k_tiling.TopKTiling:
    return top_k_tiling.cpu_tiling(limits.size, scores.shape[2], top_k)


def _gpu_tiling(
    device: Device, scores: ArrayType, limits: ArrayType, *, top_k: int, **knobs: int
) -> top_k_tiling.GpuTopKTiling:
    return top_k_tiling.gpu_tiling(limits.size, scores.shape[2], top_k, **knobs)


def _score_sort_key(scores: jax.Array) -> jax.Array:
    """Both zeros get one key, and a NaN of either sign gets that of +inf."""
    bits = floats.to_bits(jnp.where(scores < np.inf, scores, np.inf))
    return floats.sort_key(bits, jnp.float32)


def _best_positions_on_cpu(
    tiling: top_k_tiling.TopKTiling, scores: jax.Array, limits: jax.Array, *, top_k: int
) -> jax.Array:
    rows = scores.reshape(limits.size, -1)
    positions = cpu_top_k.best_positions(_score_sort_key, tiling, rows, limits.ravel(), top_k)
    return positions.reshape(*limits.shape, top_k)


def _best_positions_on_gpu(
    tiling: top_k_tiling.GpuTopKTiling,
    scores: jax.Array,
    limits: jax.Array,
    *,
    top_k: int,
    interpret: bool,
) -> jax.Array:
    rows = scores.reshape(limits.size, -1)
    positions = gpu_top_k.best_positions(
        _score_sort_key, tiling, rows, limits.ravel(), top_k, interpret=interpret
    )
    return positions.reshape(*limits.shape, top_k)


def is_too_large(request: Request, top_k: int) -> bool:
    """Whether the request names the GPU kernel, and that cannot select so many positions."""
    named = request.implementation
    return named is not None and named.platform == "cuda" and top_k > top_k_tiling.GPU_MAX_TOP_K


BEST_POSITIONS = {
    "cpu": Backend(_cpu_tiling, _best_positions_on_cpu),
    "cuda": Backend(_gpu_tiling, _best_positions_on_gpu),
}
