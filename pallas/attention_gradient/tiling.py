"""The tiling of the kernel of sparse attention's backward pass."""

import dataclasses

from jax_ascend_ops.pallas.attention import tiling as forward
from jax_ascend_ops.pallas.attention.tiling import AttentionExtents, CpuAttentionTiling
from jax_ascend_ops.pallas.backends.cpu.product import RegisterTile
from jax_ascend_ops.pallas.tiling import ceil_div

CPU_SWEEP = ({"heads": 32}, {"keys": 96}, {"queries": 32})

STRIP = 32  # The columns of the keys' gradient that one block adds to.
_WAVE_BYTES = 2**23  # The weights of a wave should stay in the last-level cache.
_LEAST_WAVE = 4


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuAttentionGradientTiling(CpuAttentionTiling):
    """The forward pass's tiling, with the queries taken in waves.

    Attributes:
        queries: How many a wave has.
        key_tile: Its rows are keys, and its columns are elements of their gradients.
    """

    queries: int
    key_tile: RegisterTile


def cpu_tiling(
    extents: AttentionExtents, *, queries: int | None = None, **knobs: int
) -> CpuAttentionGradientTiling:
    tiling = forward.cpu_tiling(extents, **knobs)
    query_bytes = 8 * extents.groups * extents.entries * tiling.head_tiles(extents) * tiling.heads
    waves = ceil_div(extents.queries, queries or max(_WAVE_BYTES // query_bytes, _LEAST_WAVE))
    return CpuAttentionGradientTiling(
        **vars(tiling),
        queries=ceil_div(extents.queries, waves),
        key_tile=RegisterTile.for_columns(STRIP),
    )
