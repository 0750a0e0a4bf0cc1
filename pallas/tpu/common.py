"""Blocks of a streamed array."""

from typing import Any

import jax

from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import TPU_LANES, TpuStreamTiling


def block_spec(tiling: TpuStreamTiling, first: int = 0) -> Any:
    """Block `first + i` along the leading axis, and block `j` along the other if there is one."""
    return pl.BlockSpec(tiling.block, lambda i, *j: (first + i, *j))


def load_block(ref: Any) -> jax.Array:
    """A block as a matrix. A flat one is folded, so that it fills the vector registers."""
    block = ref[...]
    return block.reshape(-1, TPU_LANES) if block.ndim == 1 else block
