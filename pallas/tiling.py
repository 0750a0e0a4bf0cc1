"""Tilings: how each kernel divides its work.

A tiling is a frozen record made by a pure function of shapes and dtypes, which raises `Declined`
for a call that the kernel does not support. Its keyword arguments are knobs: they override its
choices, so that tests can reach every boundary with small arrays. A sweep lists the sets of knobs
that `tune` tries. Tuning files hold them, so a released set must stay in its sweep.

A tiling that picks between algorithms names its pick in a field `strategy`, typed as a Literal.
"""

import dataclasses

import numpy as np


class Declined(Exception):
    """A kernel does not support this call. `explain` shows the message, which says why."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Tiling:
    """Base of the kernels' tilings.

    Attributes:
        copies: A message if XLA must copy an operand to feed the kernel, or None.
    """

    copies: str | None = None

    @property
    def reason_to_avoid(self) -> str | None:
        """Why the automatic choice should prefer XLA to the kernel, or None."""
        return self.copies

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value is not None}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def growing_spans(total: int, first: int, growth: int) -> tuple[tuple[int, int], ...]:
    """Cuts [0, total) into spans that end at first, first * growth, first * growth², ..."""
    spans = []
    start, stop = 0, first
    while start < total:
        spans.append((start, min(stop, total)))
        start, stop = stop, stop * growth
    return tuple(spans)


def require_32_bit(dtype: np.dtype) -> None:
    if dtype.itemsize > 4:
        raise Declined(f"it has no {dtype} arithmetic")


def require_elements(count: int, what: str) -> None:
    if count == 0:
        raise Declined(f"there are no {what}, so there is nothing to launch")
    if count >= 2**31:
        raise Declined(f"it counts {what} in 32 bits, and there are {count}")


def power_of_two_within(limit: int) -> int:
    """The largest power of two that does not exceed `limit`, and at least 1."""
    return 1 << (max(limit, 1).bit_length() - 1)
