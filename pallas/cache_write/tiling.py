"""The tiling of the cache write's CPU kernel."""

import dataclasses

from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling, threads_for
from jax_ascend_ops.pallas.tiling import require_elements

CPU_SWEEP = ({"batch": 4}, {"batch": 16}, {"tokens_per_block": 1024})

_ELEMENT_COST = 8  # in bytes streamed: the encoders do some thirty operations for each element
_BLOCK_ELEMENTS = 2**15


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuWriteTiling(CpuTiling):
    """Blocks of consecutive tokens.

    Attributes:
        batch: Tokens whose scales are worked out together, in vectors. Their slots are prefetched
            while their peaks are found.
    """

    tokens_per_block: int
    batch: int


def cpu_write(
    slots: int,
    x_shape: tuple[int, ...],
    *,
    tokens_per_block: int | None = None,
    batch: int = 8,
    threads: int | None = None,
) -> CpuWriteTiling:
    tokens, width = x_shape
    require_elements(slots, "slots")
    require_elements(tokens, "tokens")
    return CpuWriteTiling(
        threads=threads or threads_for(tokens * width * _ELEMENT_COST),
        tokens_per_block=tokens_per_block or max(_BLOCK_ELEMENTS // width, batch),
        batch=batch,
    )
