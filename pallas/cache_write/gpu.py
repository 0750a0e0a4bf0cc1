"""The cache write on a GPU. It needs no shared memory, and no barrier around its stores.

A few lanes of a warp share each key. They load it in strips, 8 elements for each lane, find its
maxima by shuffles, and store the codes straight to the key's slot. They use the cheap arithmetic
first. A warp with a key for which that would be wrong then loads that key again.

A key may end in a tail, which is converted and stored but not quantised.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu import lanes
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS, GPU_VECTOR_BYTES
from jax_ascend_ops.pallas.cache_write.arithmetic import Quantising, Shortcut
from jax_ascend_ops.pallas.cache_write.gpu_strips import (
    load_strips,
    look_up,
    store_codes,
)
from jax_ascend_ops.pallas.cache_write.gpu_tails import copy_tails
from jax_ascend_ops.pallas.cache_write.tiling import GPU_LANE_ELEMENTS, GpuWriteTiling
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import power_of_two_within


class Stored(NamedTuple):
    """A cache's matrices, each with a row for every slot. In the kernel they are refs.

    Attributes:
        codes: uint8, with a column for each byte of codes at least.
        scales: uint8 or float32, with a column for each group at least; or None if the mode stores
            none.
        tails: It takes the last elements of each key, one for each of its columns; or None.
    """

    codes: Any
    scales: Any
    tails: Any = None


def write_rows(
    quantising: Quantising,
    shortcut: Shortcut,
    tiling: GpuWriteTiling,
    stored: Stored,
    x: jax.Array,
    slots: jax.Array,
    *,
    codes_per_byte: int,
    convert_tail: Callable[[jax.Array], jax.Array] = lambda x: x,
    interpret: bool,
) -> Stored:
    """Stores token t in row `slots[t]`, if the cache has such a row.

    Args:
        x: The keys [T, width], whose rows are multiples of 16 bytes.
        slots: int32 [T].
        convert_tail: The elementwise function from a key's tail to what is stored of it.
    """
    refs = jax.tree.map(jax.new_ref, stored)
    threads = lanes.Groups(tiling.lanes, interpret)
    parts, tokens_per_step = tiling.parts or 1, GPU_THREADS // tiling.lanes
    quantised = x.shape[1] - (0 if stored.tails is None else stored.tails.shape[1])
    width = quantised // parts

    def body(block: jax.Array, x_ref: jax.Ref, slots_ref: jax.Ref, *table_ref: jax.Ref) -> None:
        thread = lanes.thread_numbers()
        lane = thread & (tiling.lanes - 1)
        block, part = lax.div(block, np.int32(parts)), lax.rem(block, np.int32(parts))
        writer = _Writer(
            threads, lane, x_ref, refs, part * width, width, tiling.group, codes_per_byte
        )
        first = block * tiling.tokens_per_block + (thread >> int(math.log2(tiling.lanes)))
        tokens = [first + step for step in range(0, tiling.tokens_per_block, tokens_per_step)]

        # All loads come before the first store, so that they are in flight together.
        keys = [writer.load_key(token) for token in tokens]
        targets = [threads.load_scalar(slots_ref, token) for token in tokens]
        targets = [
            jnp.where(token < slots.size, slot, -1)
            for token, slot in zip(tokens, targets, strict=True)
        ]
        if refs.tails is not None:
            copy_tails(threads, convert_tail, x_ref, refs.tails, tokens, targets, part, parts)
        left = [
            writer.write_common(shortcut, key, slot, *table_ref)
            for key, slot in zip(keys, targets, strict=True)
        ]
        # The warp replays each step up to its last with a rare key, and stores only those keys.
        steps_needed = (jnp.where(slot >= 0, np.int32(n), 0) for n, slot in enumerate(left, 1))

        @pl.loop(np.int32(0), threads.steps_of_warp(functools.reduce(jnp.maximum, steps_needed)))
        def _(step: jax.Array) -> None:
            slot = left[0]
            for number, other in enumerate(left[1:], 1):
                slot = jnp.where(jnp.broadcast_to(step, slot.shape) == number, other, slot)
            writer.write_rare(quantising, first + step * tokens_per_step, slot)

    kernel = launch(
        body,
        (),
        blocks=tiling.blocks,
        name="cache",
        interpret=interpret,
        reduces_across_warps=False,
    )
    table = shortcut.table()
    kernel(x, slots.reshape(-1, 1), *([] if table is None else [table]))
    return jax.tree.map(jax.freeze, refs)


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Quantises one key, or one part of it, for each group of lanes. A column counts elements.

    Attributes:
        lane: Each thread's place among those that share its key.
        start: The first column of the part.
        width: How many columns it has.
        group: How many elements share a scale.
    """

    threads: lanes.Groups
    lane: jax.Array
    x_ref: jax.Ref
    refs: Stored
    start: jax.Array
    width: int
    group: int
    codes_per_byte: int

    @property
    def _strip(self) -> int:
        return self.threads.lanes * GPU_LANE_ELEMENTS

    def load_key(self, token: jax.Array) -> list[jax.Array]:
        return load_strips(self.threads, self.x_ref, token, self.start, self.width // self._strip)

    def write_common(
        self,
        shortcut: Shortcut,
        key: Sequence[jax.Array],
        slot: jax.Array,
        table_ref: jax.Ref | None = None,
    ) -> jax.Array:
        """Returns the slot if the key is left for `write_rare`, and -1 otherwise."""
        interpret, per_group = self.threads.interpret, self.group // self._strip
        strips = [lanes.to_float32(strip, interpret=interpret) for strip in key]
        sizes = [shortcut.magnitude_bits(strip) for strip in strips]
        maxima = [
            self._amax(functools.reduce(jnp.maximum, sizes[first : first + per_group]))
            for first in range(0, len(strips), per_group)
        ]
        is_rare = functools.reduce(jnp.logical_or, map(shortcut.needs_general, maxima))
        common_slot = jnp.where(is_rare, -1, slot)
        scales, factors = zip(*map(shortcut.scale_and_factor, maxima), strict=True)
        codes = [
            shortcut.codes(strip, lanes.widen(factors[number // per_group], GPU_LANE_ELEMENTS))
            for number, strip in enumerate(strips)
        ]
        if table_ref is not None:
            codes = [look_up(table_ref, indices, interpret=interpret) for indices in codes]
        self._store_codes(common_slot, self.start, codes)
        self._store_scales(common_slot, scales)
        return jnp.where(is_rare, slot, -1)

    def write_rare(self, quantising: Quantising, token: jax.Array, slot: jax.Array) -> None:
        """It takes one strip at a time, so that it needs few registers and compiles quickly."""
        zero, per_group = np.int32(0), np.int32(self.group // self._strip)
        groups, zeros = self.width // self.group, lanes.in_threads(self.lane * 0)

        def write_codes(group: jax.Array, scales: list[jax.Array]) -> list[jax.Array]:
            """Shifts the group's scale into the list, so that all can be stored together."""

            def column(strip: jax.Array) -> jax.Array:
                return self.start + group * self.group + strip * self._strip

            def load(strip: jax.Array) -> jax.Array:
                (x,) = load_strips(self.threads, self.x_ref, token, column(strip), 1)
                return x.astype(jnp.float32)

            def raise_amax(strip: jax.Array, amax: jax.Array) -> jax.Array:
                return jnp.maximum(amax, self._amax(quantising.magnitude_bits(load(strip))))

            amax = lax.fori_loop(zero, per_group, raise_amax, zeros)
            scale, factor = quantising.scale_and_factor(amax)

            @pl.loop(zero, per_group)
            def _(strip: jax.Array) -> None:
                codes = quantising.codes(load(strip), lanes.widen(factor, GPU_LANE_ELEMENTS))
                self._store_codes(slot, column(strip), [codes])

            return [*scales[1:], scale]

        scales = lax.fori_loop(zero, np.int32(groups), write_codes, [zeros] * groups)
        self._store_scales(slot, scales)

    def _amax(self, sizes: jax.Array) -> jax.Array:
        return self.threads.reduce(jnp.maximum, lanes.in_threads(sizes.max(1)), self.threads.lanes)

    def _store_codes(
        self, slot: jax.Array, column: jax.Array | int, codes: Sequence[jax.Array]
    ) -> None:
        byte = column >> (self.codes_per_byte - 1)
        store_codes(self.threads, self.refs.codes, slot, byte, codes, self.codes_per_byte)

    def _store_scales(self, slot: jax.Array, scales: Sequence[jax.Array]) -> None:
        """Each store is as wide as the rows are aligned for, and as the scales left can fill."""
        if (ref := self.refs.scales) is None:
            return
        slot = jnp.where(self.lane == 0, slot, -1)
        column = lax.div(self.start, np.int32(self.group))
        widest = math.gcd(GPU_VECTOR_BYTES // ref.dtype.itemsize, ref.shape[1])
        while scales:
            count = min(widest, power_of_two_within(len(scales)))
            self.threads.alone.store(ref, slot, column, _vector_of(scales[:count], ref.dtype))
            scales, column = scales[count:], column + count


def _vector_of(scales: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """The tile in which each thread holds its scales. Those of one byte are packed into words."""
    per_word = min(4 // dtype.itemsize, len(scales))
    shifted = [scale << 8 * (k % per_word) for k, scale in enumerate(scales)]
    words = [
        functools.reduce(jnp.add, shifted[first : first + per_word])
        for first in range(0, len(scales), per_word)
    ]
    count = len(words)
    tile = lanes.widen(words[0], count)
    for number, word in enumerate(words[1:], 1):
        tile = jnp.where(lanes.element_numbers(count) == number, lanes.widen(word, count), tile)
    if dtype == jnp.float32:
        return lax.bitcast_convert_type(tile, dtype)
    return tile.astype(f"int{8 * per_word}")
