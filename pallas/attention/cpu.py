"""Sparse attention's forward pass on a CPU, with an online softmax over chunks of keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.attention.cpu_keys import (
    AttentionOperands,
    Block,
    Chunk,
    with_padded_heads,
)
from jax_ascend_ops.pallas.attention.tiling import AttentionExtents, CpuAttentionTiling
from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, launch


def _shift(largest: jax.Array) -> jax.Array:
    """What to subtract from the scores: their maximum, unless that would make -inf a NaN."""
    return jnp.where(largest == -np.inf, 0, largest)


def attend(
    decode: Callable[[jax.Array], jax.Array],
    extents: AttentionExtents,
    tiling: CpuAttentionTiling,
    operands: AttentionOperands,
    sinks: jax.Array,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns `out` [queries, G, heads, Dv] in the dtype of q, and `lse` [queries, G, heads].

    Args:
        decode: Converts the int16 codes of quantised keys to float32.
        sinks: float32 [G, heads].
    """
    lists = extents.queries, extents.groups

    def body(
        number: jax.Array, refs: AttentionOperands, sinks: jax.Ref, out: jax.Ref, stats: jax.Ref
    ) -> None:
        block = Block.number(number, extents, tiling, decode)
        by_head = jax.ShapeDtypeStruct((tiling.heads,), jnp.float32)
        largest, total, decay, divisor = (jax.empty_ref(by_head) for _ in range(4))
        sums = block.head_sums(extents.value_width)

        @block.for_panels
        def _(panel: jax.Array, heads: Any) -> None:
            largest[heads] = jnp.full(heads.size, -np.inf, jnp.float32)
            total[heads] = jnp.zeros(heads.size, jnp.float32)

        def include(chunk: Chunk) -> None:
            (weights,) = chunk.products

            @block.for_panels
            def _(panel: jax.Array, heads: Any) -> None:
                def raise_maximum(j: jax.Array, most: jax.Array) -> jax.Array:
                    return jnp.where(weights[j, heads] > most, weights[j, heads], most)

                def exponentiate(j: jax.Array, added: jax.Array) -> jax.Array:
                    weights[j, heads] = weight = jnp.exp(weights[j, heads] - shift)
                    return added + weight

                before = largest[heads]
                largest[heads] = loops.fold(0, chunk.size, raise_maximum, before)
                shift = _shift(largest[heads])
                decay[heads] = jnp.exp(before - shift)
                added = loops.fold(0, chunk.size, exponentiate, jnp.zeros_like(shift))
                total[heads] = total[heads] * decay[heads] + added

            block.add_weighted_rows(
                sums, weights, chunk.values, chunk.size, extents.value_width, decay
            )

        kept = jax.empty_ref(jax.ShapeDtypeStruct((extents.entries,), jnp.int32))
        block.for_chunks(refs, kept, [block.transposed(refs.q)], scale, include)

        @block.for_panels
        def _(panel: jax.Array, heads: Any) -> None:
            shift = _shift(largest[heads])
            sink = jnp.exp(sinks[block.group, block.head_tile, heads] - shift)
            divisor[heads] = jnp.where(total[heads] == 0, 1, total[heads] + sink)

        @block.for_real_heads
        def _(number: jax.Array, head: jax.Array) -> None:
            at = block.query, block.group, head
            stats[(0, *at)], stats[(1, *at)] = _shift(largest[number]), total[number]

            def store(strip: Any) -> None:
                out[(*at, strip)] = (sums[number, strip] / divisor[number]).astype(out.dtype)

            loops.for_strips(extents.value_width, store)

    out, (shift, total) = launch(
        [Stage(body, range(extents.queries * extents.groups * tiling.head_tiles(extents)))],
        name="attention",
        threads=tiling.threads,
        inputs=[operands, with_padded_heads(sinks, tiling)],
        outputs=[
            jax.ShapeDtypeStruct((*lists, extents.heads, extents.value_width), operands.q.dtype),
            jax.ShapeDtypeStruct((2, *lists, extents.heads), jnp.float32),
        ],
        contracts=True,
    )
    return out, shift + jnp.log(total)
