"""The cache write on a CPU.

Each batch of tokens takes three passes: find the amax of every group, turn those into scales a
vector at a time, and encode each key straight into its slot.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, primitives
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.cache_write.arithmetic import Quantising
from jax_ascend_ops.pallas.cache_write.tiling import CpuWriteTiling
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div

_STRIP = 32  # Elements in one vector. Every key and every group is a whole number of strips.
_SCALE_LANES = 8  # Scales computed in one vector.


def write_rows(
    quantising: Quantising,
    tiling: CpuWriteTiling,
    cache: jax.Array,
    scales: jax.Array | None,
    x: jax.Array,
    slots: jax.Array,
    *,
    codes_per_byte: int,
) -> tuple[jax.Array, jax.Array | None]:
    """Quantises each key into its slot, in place, and returns `(cache, scales)`.

    Args:
        cache: [..., bytes] of any one-byte dtype, with a row for each slot.
        scales: [..., columns] of float32 or a one-byte dtype, or None if the mode stores none.
        x: The keys, floats [T, d].
        slots: int32 [T], of any value. A token whose slot is outside the cache is skipped.
        codes_per_byte: 1, or 2 with the first code in the low four bits.
    """
    (tokens, width), slot_count = x.shape, math.prod(cache.shape[:-1])
    groups = width // (quantising.group or width)
    strips_per_group = width // groups // _STRIP

    def load_strip(
        x_ref: jax.Ref, token: jax.Array, group: jax.Array, strip: jax.Array
    ) -> jax.Array:
        start = (group * strips_per_group + strip) * _STRIP
        return x_ref[token, pl.ds(start, _STRIP)].astype(jnp.float32)

    def find_amax(x_ref: jax.Ref, token: jax.Array, group: jax.Array) -> jax.Array:
        def include_strip(strip: jax.Array, amax: jax.Array) -> jax.Array:
            sizes = quantising.magnitude_bits(load_strip(x_ref, token, group, strip))
            return jnp.maximum(amax, sizes)

        return loops.fold(0, strips_per_group, include_strip, jnp.zeros(_STRIP, jnp.int32)).max()

    def body(
        block: jax.Array,
        x_ref: jax.Ref,
        slots_ref: jax.Ref,
        cache_ref: jax.Ref,
        scales_ref: jax.Ref | None,
    ) -> None:
        # One entry for each group of a batch, and padding so that the last vector can be whole.
        by_group = jax.ShapeDtypeStruct((tiling.batch * groups + _SCALE_LANES,), jnp.int32)
        amax_ref, scale_bits_ref, factors_ref = (jax.empty_ref(by_group) for _ in range(3))

        def measure(token: jax.Array, entry: jax.Array) -> None:
            """Prefetches the token's slot, and records the amax of its groups from `entry` on."""
            slot = loops.clamp(slots_ref[token], slot_count)
            primitives.prefetch(cache_ref.at[slot, : width // codes_per_byte])
            if scales_ref is None:
                return
            primitives.prefetch(scales_ref.at[slot, :groups])

            @loops.each(0, groups)
            def _(group: jax.Array) -> None:
                amax_ref[entry + group] = find_amax(x_ref, token, group)

        def store(token: jax.Array, entry: jax.Array, slot: jax.Array, group: jax.Array) -> None:
            factor = factors_ref[entry + group]
            if scales_ref is not None:
                scales_ref[slot, group] = scale_bits_ref[entry + group].astype(scales_ref.dtype)

            @loops.each(0, strips_per_group)
            def _(strip: jax.Array) -> None:
                codes = quantising.codes(load_strip(x_ref, token, group, strip), factor)
                codes = codes.astype(jnp.uint8)
                if codes_per_byte == 2:
                    pairs = lax.bitcast_convert_type(codes.reshape(-1, 2), jnp.uint16)
                    codes = (pairs | (pairs >> 4)).astype(jnp.uint8)
                start = (group * strips_per_group + strip) * codes.size
                cache_ref[slot, pl.ds(start, codes.size)] = codes

        first, last = loops.span(block, tiling.tokens_per_block, tokens)

        @loops.each(0, loops.count_of(last - first, tiling.batch))
        def _(batch: jax.Array) -> None:
            offset, end = loops.span(batch, tiling.batch, last - first)
            start, count = first + offset, end - offset
            loops.each(0, count)(lambda k: measure(start + k, k * groups))
            amax_ref[pl.ds(count * groups, _SCALE_LANES)] = jnp.zeros(_SCALE_LANES, jnp.int32)

            @loops.each(0, loops.count_of(count * groups, _SCALE_LANES))
            def _(vector: jax.Array) -> None:
                at = pl.ds(vector * _SCALE_LANES, _SCALE_LANES)
                amax = jnp.zeros(_SCALE_LANES, jnp.int32) if scales_ref is None else amax_ref[at]
                scale_bits_ref[at], factors_ref[at] = quantising.scale_and_factor(amax)

            @loops.each(0, count)
            def _(k: jax.Array) -> None:
                slot = slots_ref[start + k]

                @pl.when((slot >= 0) & (slot < slot_count))
                def _() -> None:
                    loops.each(0, groups)(lambda group: store(start + k, k * groups, slot, group))

    def as_integer_rows(stored: jax.Array) -> View:
        dtype = np.dtype(f"u{stored.dtype.itemsize}")
        return View(stored, (slot_count, stored.shape[-1]), dtype)

    new_cache, new_scales = launch(
        [Stage(body, range(ceil_div(tokens, tiling.tokens_per_block)))],
        name="cache_write",
        threads=tiling.threads,
        inputs=[x, slots],
        in_place=jax.tree.map(as_integer_rows, [cache, scales]),
    )
    return new_cache, new_scales
