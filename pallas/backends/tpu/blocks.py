"""Loading and broadcasting the blocks of an array in VMEM."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES, TpuStreamTiling
from jax_ascend_ops.pallas.compat import pl


def block_spec(tiling: TpuStreamTiling, first: int = 0) -> Any:
    """Block `first + i` along the leading axis, and block `j` along the other if there is one."""
    return pl.BlockSpec(tiling.block, lambda i, *j: (first + i, *j))


def load_block(ref: jax.Ref) -> jax.Array:
    """A block as a matrix. A flat one is folded, so that it fills the vector registers."""
    block = ref[...]
    return block.reshape(-1, TPU_LANES) if block.ndim == 1 else block


def widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


def broadcastable(x: jax.Array, columns: int) -> jax.Array:
    """Prepares matrices of one row or one column for broadcasting in a kernel.

    Mosaic broadcasts only 32-bit values, and only along one axis at a time.
    """
    x = widened(x)
    return jnp.broadcast_to(x, (*x.shape[:-1], columns)) if x.shape[-2] == 1 else x
