"""The tilings of the top-k kernels."""

import dataclasses

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, blocks_for, threads_for
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, require_elements, round_up

# As long as streaming so many bytes takes: to test a score, and to sort one that is chosen.
_SCORE_COST, _CHOSEN_COST = 16, 64

GPU_VECTOR = 4  # The scores in one load.
_GPU_SEGMENT = 128 * GPU_THREADS  # A thread holds its scores in half of its registers.
GPU_MAX_TOP_K = _GPU_SEGMENT // 2  # A round must discard enough to make progress.
_XLA_MAX_TOP_K = 16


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


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GpuTopKTiling(Tiling):
    """Rounds shorten each row, until it has only the scores to be sorted.

    Attributes:
        chosen: How many scores a block keeps of its segment: k, rounded up to fill its threads.
        segments: For each round, the number of scores in a segment.
    """

    chosen: int
    segments: tuple[int, ...]
    top_k: int

    @property
    def reason_to_avoid(self) -> str | None:
        if self.top_k <= _XLA_MAX_TOP_K:
            return f"XLA has a kernel of its own for a top_k of up to {_XLA_MAX_TOP_K}"
        return None


def gpu_tiling(rows: int, scores: int, top_k: int, *, segment: int = _GPU_SEGMENT) -> GpuTopKTiling:
    """For `rows` rows of so many `scores` each. `segment` is the most that a block may hold."""
    require_elements(rows * scores, "scores")
    require_elements(scores + segment, "scores")
    chosen = round_up(min(top_k, scores), GPU_THREADS)
    if 2 * chosen > segment:
        raise Declined(f"top_k must be at most {segment // 2}, to fit in registers; got {top_k}")
    segments = []
    while True:
        count = ceil_div(scores, segment)
        segments.append(round_up(ceil_div(scores, count), GPU_THREADS * GPU_VECTOR))
        if count == 1:
            return GpuTopKTiling(chosen=chosen, segments=tuple(segments), top_k=top_k)
        scores = ceil_div(scores, segments[-1]) * chosen
