"""The cache write on a GPU. It needs no shared memory, and no barrier around its stores.

A few lanes of a warp share each key. They load it in strips, 8 elements for each lane, find its
maxima by shuffles, and store the codes straight to the key's slot. They use the cheap arithmetic
first. A warp with a key for which that would be wrong then loads that key again.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu import lanes
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.cache_write.arithmetic import Quantising, Shortcut
from jax_ascend_ops.pallas.cache_write.gpu_strips import (
    load_strips,
    look_up,
    store_codes,
)
from jax_ascend_ops.pallas.cache_write.tiling import GPU_LANE_ELEMENTS, GpuWriteTiling
from jax_ascend_ops.pallas.compat import pl


def write_rows(
    quantising: Quantising,
    shortcut: Shortcut,
    tiling: GpuWriteTiling,
    cache: jax.Array,
    scales: jax.Array | None,
    x: jax.Array,
    slots: jax.Array,
    *,
    codes_per_byte: int,
    interpret: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Stores the codes and scales of token t in row `slots[t]`, if the cache has such a row.

    Args:
        cache: uint8 [slots, columns], with a column for each byte of codes at least.
        scales: uint8 or float32 [slots, columns], with a column for each group at least; or None
            if the mode stores none.
        x: The keys [T, width].
        slots: int32 [T].
    """
    cache_ref = jax.new_ref(cache)
    scales_ref = None if scales is None else jax.new_ref(scales)
    threads = lanes.Groups(tiling.lanes, interpret)
    width, tokens_per_step = x.shape[1], GPU_THREADS // tiling.lanes

    def body(block: jax.Array, x_ref: jax.Ref, slots_ref: jax.Ref, *table_ref: jax.Ref) -> None:
        thread = lanes.thread_numbers()
        lane = thread & (tiling.lanes - 1)
        writer = _Writer(
            threads, lane, x_ref, cache_ref, scales_ref, quantising.group or width, codes_per_byte
        )
        first = block * tiling.tokens_per_block + (thread >> int(math.log2(tiling.lanes)))
        tokens = [first + step for step in range(0, tiling.tokens_per_block, tokens_per_step)]

        # All loads come before the first store, so that they are in flight together.
        keys = [writer.load_key(token) for token in tokens]
        targets = [threads.load_scalar(slots_ref, token) for token in tokens]
        left = [
            writer.write_common(shortcut, key, jnp.where(token < slots.size, slot, -1), *table_ref)
            for token, key, slot in zip(tokens, keys, targets, strict=True)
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
    return jax.freeze(cache_ref), None if scales_ref is None else jax.freeze(scales_ref)


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Writes one key for each group of lanes. A column counts the elements of a key.

    Attributes:
        lane: Each thread's place among those that share its key.
        group: How many elements share a scale.
    """

    threads: lanes.Groups
    lane: jax.Array
    x_ref: jax.Ref
    cache_ref: jax.Ref
    scales_ref: jax.Ref | None
    group: int
    codes_per_byte: int

    @property
    def _strip(self) -> int:
        return self.threads.lanes * GPU_LANE_ELEMENTS

    def load_key(self, token: jax.Array) -> list[jax.Array]:
        return load_strips(self.threads, self.x_ref, token, 0, self.x_ref.shape[1] // self._strip)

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
        self._store_codes(common_slot, 0, codes)
        self._store_scales(common_slot, 0, scales)
        return jnp.where(is_rare, slot, -1)

    def write_rare(self, quantising: Quantising, token: jax.Array, slot: jax.Array) -> None:
        """It takes one strip at a time, so that it needs few registers and compiles quickly."""
        zero, per_group = np.int32(0), np.int32(self.group // self._strip)

        @pl.loop(zero, np.int32(self.x_ref.shape[1] // self.group))
        def _(group: jax.Array) -> None:
            def column(strip: jax.Array) -> jax.Array:
                return group * self.group + strip * self._strip

            def load(strip: jax.Array) -> jax.Array:
                (x,) = load_strips(self.threads, self.x_ref, token, column(strip), 1)
                return x.astype(jnp.float32)

            def raise_amax(strip: jax.Array, amax: jax.Array) -> jax.Array:
                return jnp.maximum(amax, self._amax(quantising.magnitude_bits(load(strip))))

            amax = lax.fori_loop(zero, per_group, raise_amax, lanes.in_threads(self.lane * 0))
            scale, factor = quantising.scale_and_factor(amax)
            self._store_scales(slot, group, [scale])

            @pl.loop(zero, per_group)
            def _(strip: jax.Array) -> None:
                codes = quantising.codes(load(strip), lanes.widen(factor, GPU_LANE_ELEMENTS))
                self._store_codes(slot, column(strip), [codes])

    def _amax(self, sizes: jax.Array) -> jax.Array:
        return self.threads.reduce(jnp.maximum, lanes.in_threads(sizes.max(1)), self.threads.lanes)

    def _store_codes(
        self, slot: jax.Array, column: jax.Array | int, codes: Sequence[jax.Array]
    ) -> None:
        byte = column >> (self.codes_per_byte - 1)
        store_codes(self.threads, self.cache_ref, slot, byte, codes, self.codes_per_byte)

    def _store_scales(
        self, slot: jax.Array, first_group: jax.Array | int, scales: Sequence[jax.Array]
    ) -> None:
        """One-byte scales are packed into the widest words that the rows are aligned for."""
        if (ref := self.scales_ref) is None:
            return
        count = math.gcd(4 // ref.dtype.itemsize, len(scales), ref.shape[1])
        slot = jnp.where(self.lane == 0, slot, -1)
        for first in range(0, len(scales), count):
            parts = (scale << 8 * k for k, scale in enumerate(scales[first : first + count]))
            word = lanes.widen(functools.reduce(jnp.bitwise_or, parts), 1)
            if ref.dtype == jnp.float32:
                word = lax.bitcast_convert_type(word, ref.dtype)
            else:
                word = word.astype(f"int{8 * count}")
            self.threads.alone.store(ref, slot, first_group + first, word)
