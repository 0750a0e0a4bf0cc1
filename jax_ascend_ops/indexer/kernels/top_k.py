"""Connects the top-k selection to its Pallas kernels."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.pallas.top_k import cpu as cpu_top_k
from jax_ascend_ops.pallas.top_k import tiling as top_k_tiling


def _top_k_tiling(
    device: Device, scores: ArrayType, limits: ArrayType, *, top_k: int
) -> top_k_tiling.TopKTiling:
    return top_k_tiling.cpu_tiling(limits.size, scores.shape[2], top_k)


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


BEST_POSITIONS = {"cpu": Backend(_top_k_tiling, _best_positions_on_cpu)}
