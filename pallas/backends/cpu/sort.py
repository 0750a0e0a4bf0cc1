"""A stable radix sort of keys, each with a value, as stages of a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.tiling import ceil_div


class SortScratch(NamedTuple):
    """The sort's memory, all int32. Each pass reads one half of `pairs` and writes the other.

    Attributes:
        pairs: [2, N, 2]. The caller fills `pairs[0]` with keys, which sort as unsigned, each
            followed by its value. Side by side, they take half as many cache lines to scatter.
        counts: [blocks, 2^digit_bits].
    """

    pairs: Any
    counts: Any

    def keys(self, half: Index) -> jax.Ref:
        return self.pairs.at[half, :, 0]

    def values(self, half: Index) -> jax.Ref:
        return self.pairs.at[half, :, 1]


class RadixSort(NamedTuple):
    """Sorts `size` keys of up to `passes * digit_bits` bits, from the lowest digit up."""

    size: int
    passes: int
    digit_bits: int
    keys_per_block: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.keys_per_block)

    @property
    def result_half(self) -> int:
        """Which half of the scratch holds the sorted pairs in the end."""
        return self.passes % 2

    def scratch(self) -> SortScratch:
        pairs = jax.ShapeDtypeStruct((2, self.size, 2), jnp.int32)
        counts = jax.ShapeDtypeStruct((self.blocks, 2**self.digit_bits), jnp.int32)
        return SortScratch(pairs, counts)

    def stages(self, scratch_of: Callable[..., SortScratch]) -> list[Stage]:
        """`scratch_of(*refs)` picks the sort's Refs from those of the kernel."""

        def taking_refs(body: Callable[[jax.Array, SortScratch], None]) -> Callable[..., None]:
            return lambda block, *refs: body(block, scratch_of(*refs))

        count, place, move = map(taking_refs, (self._count, self._place, self._move))
        stages = []
        for number in range(self.passes):
            # The block number says which pass it is, so that all passes share their code.
            blocks = range(number * self.blocks, (number + 1) * self.blocks)
            stages += [Stage(count, blocks), Stage(place, range(1)), Stage(move, blocks)]
        return stages

    def run_in_block(self, refs: SortScratch) -> None:
        """Sorts on the calling thread, for a kernel in which each block has a list of its own."""
        assert self.blocks == 1

        @loops.each(0, self.passes)
        def _(number: jax.Array) -> None:
            for step in (self._count, self._place, self._move):
                step(number, refs)

    def _for_each_key(
        self, number: jax.Array, refs: SortScratch, visit: Callable[..., None]
    ) -> None:
        """Calls `visit(source half, index, key, the block's counter for its digit)`."""
        sort_pass, block = (f(number, np.int32(self.blocks)) for f in (lax.div, lax.rem))
        source, shift = sort_pass & 1, sort_pass * self.digit_bits

        @loops.each(*loops.span(block, self.keys_per_block, self.size))
        def _(index: jax.Array) -> None:
            key = refs.keys(source)[index]
            visit(
                source, index, key, refs.counts.at[block, (key >> shift) & (2**self.digit_bits - 1)]
            )

    def _count(self, number: jax.Array, refs: SortScratch) -> None:
        """Counts how many keys of this block have each digit."""
        block = lax.rem(number, np.int32(self.blocks))

        @loops.each(0, 2**self.digit_bits)
        def _(digit: jax.Array) -> None:
            refs.counts[block, digit] = np.int32(0)

        def tally(source: jax.Array, index: jax.Array, key: jax.Array, counter: jax.Ref) -> None:
            counter[...] += 1

        self._for_each_key(number, refs, tally)

    def _place(self, number: jax.Array, refs: SortScratch) -> None:
        """Replaces each count by the index at which those keys will start."""

        def place_digit(digit: jax.Array, start: jax.Array) -> jax.Array:
            def place_block(block: jax.Array, start: jax.Array) -> jax.Array:
                return start + refs.counts.swap(start, (block, digit))

            return loops.fold(0, self.blocks, place_block, start)

        loops.fold(0, 2**self.digit_bits, place_digit, jnp.int32(0))

    def _move(self, number: jax.Array, refs: SortScratch) -> None:
        def move(source: jax.Array, index: jax.Array, key: jax.Array, counter: jax.Ref) -> None:
            target = counter[...]
            counter[...] = target + 1
            refs.pairs[1 - source, target] = refs.pairs[source, index]

        self._for_each_key(number, refs, move)
