"""The lightning indexer's last step: the positions of the best scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend, Operator, TuningKey


def _plan(device: Device, *operands: Any, top_k: int) -> str:
    return "sort" if device.partitioned else "top_k"  # XLA gathers the batch of a top_k


def _best_positions(form: str, scores: jax.Array, limits: jax.Array, *, top_k: int) -> jax.Array:
    """Both forms keep ties in order, so masked keys come after all others."""
    count = jax.core.min_dim(top_k, scores.shape[2])
    if form == "sort":
        ranks = floats.argmax_key(floats.to_bits(scores), scores.dtype, nan_is_greatest=True)
        positions = jnp.argsort(~ranks, stable=True, dtype=jnp.int32)[..., :count]
    else:
        _, positions = lax.top_k(jnp.where(scores == 0, 0, scores), count)  # or +0 would beat -0
    positions = jnp.where(positions < limits[:, :, None], positions, -1)
    return jnp.pad(positions, ((0, 0), (0, 0), (0, top_k - count)), constant_values=-1)


# Operands: float32 scores [B, Sq, keys], and int32 [B, Sq], how many keys each query sees.
BEST_POSITIONS = Operator(
    name="best_positions",
    result_types=lambda scores, limits, *, top_k: jax.ShapeDtypeStruct(
        (*limits.shape, top_k), jnp.int32
    ),
    reference=functools.partial(_best_positions, "top_k"),
    xla=Backend(_plan, _best_positions),
    is_internal=True,
    tuning_key=TuningKey(sizes=("top_k",)),
)
