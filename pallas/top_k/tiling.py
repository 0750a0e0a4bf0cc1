"""The tiling of the top-k kernel."""

import dataclasses

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, blocks_for, threads_for
from jax_ascend_ops.pallas.tiling import ceil_div, require_elements

# As long as streaming so many bytes takes: to test a score, and to sort one that is chosen.
_SCORE_COST, _CHOSEN_COST = 16, 64


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TopKTiling(CpuTiling):
    """Threads take blocks of consecutive rows."""

    rows_per_block: int


def cpu_tiling(rows: int, scores: int, top_k: int) -> TopKTiling:
    """For `rows` rows of so many `scores` each."""
    require_elements(rows, "rows")
    require_elements(scores, "scores")
    cost = rows * (scores * _SCORE_COST + min(top_k, scores) * _CHOSEN_COST)
    return TopKTiling(threads=threads_for(cost), rows_per_block=ceil_div(rows, blocks_for(cost)))
