"""The tiling that the CPU kernels of both passes of sparse attention share."""

import dataclasses
from typing import NamedTuple

from jax_ascend_ops.pallas.backends.cpu.product import RegisterTile
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, cost_of_products, threads_for
from jax_ascend_ops.pallas.tiling import ceil_div, require_elements, round_up

CPU_SWEEP = ({"heads": 32}, {"heads": 128}, {"keys": 96})

_ENOUGH_BLOCKS = 16
_LEAST_SPLIT_HEADS = 16  # With fewer, fetching a key would take longer than its products.


class AttentionExtents(NamedTuple):
    """The sizes of one call.

    Attributes:
        queries: Of all sequences together.
        groups: The number of key heads.
        heads: The query heads of each group.
        entries: The length of each query's list.
    """

    queries: int
    groups: int
    heads: int
    entries: int
    key_width: int
    value_width: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuAttentionTiling(CpuTiling):
    """A block takes some `heads` of one query and group through its list, `keys` at a time.

    Attributes:
        heads: A multiple of the columns of `score_tile`. Heads of zeros fill up the last block.
        keys: A multiple of the rows of `score_tile`. The softmax is rescaled after so many.
        score_tile: Its rows are keys, and its columns heads.
        value_tile: Its rows are heads, and its columns are elements of a value or key.
    """

    heads: int
    keys: int
    score_tile: RegisterTile
    value_tile: RegisterTile

    def head_tiles(self, extents: AttentionExtents) -> int:
        return ceil_div(extents.heads, self.heads)


def cpu_tiling(
    extents: AttentionExtents,
    *,
    heads: int | None = None,
    keys: int = 48,
    threads: int | None = None,
) -> CpuAttentionTiling:
    """With 64 heads, DeepSeek's queries, sums and keys just fit a second-level cache of 512 KiB."""
    lists = extents.queries * extents.groups
    require_elements(lists * extents.heads, "heads")
    if heads is None:
        heads = 64
        while (
            heads > _LEAST_SPLIT_HEADS and lists * ceil_div(extents.heads, heads) < _ENOUGH_BLOCKS
        ):
            heads //= 2
    heads = ceil_div(extents.heads, ceil_div(extents.heads, heads))
    score_tile = RegisterTile.for_columns(heads)
    elements = lists * extents.entries * (extents.key_width + extents.value_width)
    return CpuAttentionTiling(
        threads=threads or threads_for(2 * elements + cost_of_products(elements * extents.heads)),
        heads=round_up(heads, score_tile.columns),
        keys=round_up(keys, score_tile.rows),
        score_tile=score_tile,
        value_tile=RegisterTile.for_columns(extents.value_width),
    )
