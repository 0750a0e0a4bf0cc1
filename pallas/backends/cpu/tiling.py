"""What the tilings of all CPU kernels share."""

import dataclasses
import math

from jax_ascend_ops.pallas.tiling import Tiling, ceil_div, round_up

# Costs are in bytes: work of cost n takes one thread as long as streaming n bytes would.
_WAKE_COST = 2**16  # what waking one thread of the pool costs the caller
_BLOCK_COST = 2**21
_TINY_ELEMENTS = 32
HUGE_PAGE_BYTES = 2**21


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CpuTiling(Tiling):
    """Base of the CPU kernels' tilings.

    Whatever can change a result depends neither on the processor nor on its threads.

    Attributes:
        threads: The most threads worth waking. XLA's pool may have fewer.
        slower: A message if XLA was measured faster on calls like this one, or None.
    """

    threads: int
    slower: str | None = None

    @property
    def reason_to_avoid(self) -> str | None:
        return self.copies or self.slower


def cost_of_products(count: int) -> int:
    """The cost of so many multiply-adds in a matrix product."""
    return count // 4


def threads_for(cost: int) -> int:
    """The number of threads that minimises the time to wake them plus one's share of the work."""
    return max(math.isqrt(cost // _WAKE_COST), 1)


def blocks_for(cost: int) -> int:
    """Enough blocks that threads finish together, even if one starts late."""
    threads = threads_for(cost)
    return 1 if threads == 1 else max(cost // _BLOCK_COST, 8 * threads)


def if_tiny(elements: int) -> str | None:
    """`slower` for an elementwise kernel: in a loop, a launch costs more than so little work."""
    if elements >= _TINY_ELEMENTS:
        return None
    return f"XLA was measured faster on fewer than {_TINY_ELEMENTS} elements"


def items_per_block(items: int, item_bytes: int, least: int) -> int:
    """How many items one block writes: `least`, or for a large result about two huge pages.

    If two threads first touched the same huge page together, both would clear it.
    """
    whole_pages = min(2 * HUGE_PAGE_BYTES // item_bytes, items // 16)
    return max(whole_pages if items * item_bytes >= 16 * HUGE_PAGE_BYTES else 0, least, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class ColumnTiles:
    """A row of any width, cut into tiles that each fit the registers.

    The last tile ends at the row's end, and so may overlap its neighbour. A tile whose `columns`
    are not a power of two is held as two halves that overlap.
    """

    width: int
    columns: int

    @classmethod
    def of(cls, width: int, most_columns: int) -> "ColumnTiles":
        even = round_up(ceil_div(width, ceil_div(width, most_columns)), 16)
        return cls(width, min(even, most_columns, width))

    @property
    def count(self) -> int:
        return ceil_div(self.width, self.columns)

    @property
    def lanes(self) -> int:
        return 1 << (self.columns - 1).bit_length()

    def __repr__(self) -> str:
        return f"{self.count} x {self.columns}"
