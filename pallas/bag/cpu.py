"""The bag on a CPU.

A bag is cut into segments from its own start, so its result depends neither on its neighbours nor
on the number of threads. The first stage pools the later segments of long bags, each in whichever
block of positions it starts. The second pools each bag's first segment, and merges the others in.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.bag.arithmetic import MergeablePooling
from jax_ascend_ops.pallas.bag.tiling import CpuBagTiling
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div


def pool_bags(
    pooling: MergeablePooling,
    out_dtypes: Sequence[Any],
    tiling: CpuBagTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array | None,
    scales: jax.Array | None,
) -> list[jax.Array]:
    """Pools `table[indices[bounds[b] : bounds[b + 1]]]` for each bag b.

    Args:
        table: [V, D]; or [N, D], the row of each position, if the tiling says `gathered`.
        indices: int32 [N], or [B, L] with one bag in each row; of any value.
        bounds: int32 [B + 1], not decreasing and within [0, N]; None for 2-D indices.
        scales: Floats of the shape of `indices`, or None.

    Returns:
        An array [B, D] for each of `out_dtypes`.
    """
    tiles, segment, positions = tiling.tiles, tiling.segment, indices.size
    bags = indices.shape[0] if bounds is None else bounds.shape[0] - 1
    zeros = np.zeros(tiles.lanes, np.float64 if table.dtype == np.float64 else np.float32)
    has_segments, short = indices.shape[-1] > segment, min(tiling.settle_rows, segment)

    def prefetch(operand_refs: Any, position: jax.Array, tile: Any) -> None:
        table_ref, indices_ref, _, _ = operand_refs
        if tiling.strategy != "gathered":
            index = indices_ref[loops.clamp(position, positions)]
            rows.prefetch(tiles, table_ref, loops.clamp(index, len(table)), tile)

    def add_row(operand_refs: Any, tile: Any, position: jax.Array, state: Any) -> Any:
        table_ref, indices_ref, _, scales_ref = operand_refs
        prefetch(operand_refs, position + tiling.prefetch_rows, tile)
        index = indices_ref[position]
        row = position if tiling.strategy == "gathered" else loops.clamp(index, len(table))
        return pooling.add(
            state,
            rows.load(tiles, table_ref, row, tile).astype(zeros.dtype),
            index=index,
            position=position,
            weight=None if scales_ref is None else scales_ref[position].astype(zeros.dtype),
            in_bag=True,
        )

    def pool_segment(operand_refs: Any, start: Any, stop: Any, tile: Any, state: Any) -> Any:
        add = functools.partial(add_row, operand_refs, tile)
        return loops.fold_in_runs(start, stop, add, pooling.compensate, tiling.settle_rows, state)

    def pool_later_segment(
        block: jax.Array, operand_refs: Any, out_refs: Any, state_refs: Any
    ) -> None:
        # Only the bag that holds this block's first position can have a later segment start in it.
        bounds, first = Bounds(operand_refs[2], bags, positions), block * np.int32(segment)
        bag = bounds.bag_at(first)

        @pl.when(bounds.is_bag(bag))
        def _() -> None:
            bag_start, bag_stop = bounds.start(bag), bounds.start(bag + 1)
            start = bag_start + loops.count_of(first - bag_start, segment) * segment

            @pl.when((start > bag_start) & (start < bag_stop))
            def _() -> None:
                @loops.each(0, tiles.count)
                def _(tile: jax.Array) -> None:
                    stop = start + lax.min(bag_stop - start, np.int32(segment))
                    state = pooling.resume(jnp.zeros_like(zeros))
                    state = pool_segment(operand_refs, start, stop, tile, state)
                    jax.tree.map(lambda ref, x: ref.set(x, (block, tile)), state_refs, state)

    def pool_long_bag(operand_refs: Any, state_refs: Any, start: Any, stop: Any, tile: Any) -> Any:
        def add_segment(number: jax.Array, state: Any) -> Any:
            offset, end = loops.span(number, segment, stop - start)

            def merge() -> Any:
                block = lax.div(start + offset, np.int32(segment))
                return pooling.merge(state, jax.tree.map(lambda ref: ref[block, tile], state_refs))

            def pool() -> Any:
                return pool_segment(operand_refs, start + offset, start + end, tile, state)

            # A later segment was pooled as if a row came before it. If none did, it is done again.
            return lax.cond(pooling.is_empty(state), pool, merge)

        empty = pooling.start(jnp.zeros_like(zeros))
        if not has_segments:
            return pool_segment(operand_refs, start, stop, tile, empty)
        return loops.fold(0, loops.count_of(stop - start, segment), add_segment, empty)

    def pool_block(block: jax.Array, operand_refs: Any, out_refs: Any, state_refs: Any) -> None:
        bounds = Bounds(operand_refs[2], bags, positions)
        first_bag, last_bag = loops.span(block, tiling.bags_per_block, bags)
        first = bounds.start(first_bag)
        loops.each(first, first + tiling.prefetch_rows)(lambda at: prefetch(operand_refs, at, 0))

        @loops.each(first_bag, last_bag)
        def _(bag: jax.Array) -> None:
            start, stop = bounds.start(bag), bounds.start(bag + 1)

            def store(tile: jax.Array, state: Any) -> None:
                for out_ref, result in zip(out_refs, pooling.finish(state), strict=True):
                    rows.store(tiles, out_ref, bag, tile, result)

            # A short bag has a loop of its own, in which the whole state stays in registers.
            def pool_short(tile: jax.Array) -> None:
                add = functools.partial(add_row, operand_refs, tile)
                store(tile, loops.fold(start, stop, add, pooling.start(jnp.zeros_like(zeros))))

            def pool_long(tile: jax.Array) -> None:
                store(tile, pool_long_bag(operand_refs, state_refs, start, stop, tile))

            @loops.each(0, tiles.count)
            def _(tile: jax.Array) -> None:
                if indices.shape[-1] <= short:
                    pool_short(tile)
                elif bounds.ref is None:
                    pool_long(tile)
                else:
                    lax.cond(stop - start <= short, pool_short, pool_long, tile)

    stages = [Stage(pool_block, range(ceil_div(bags, tiling.bags_per_block)))]
    segment_states = None
    if has_segments:
        blocks = ceil_div(positions, segment)
        stages.insert(0, Stage(pool_later_segment, range(1, blocks)))
        segment_states = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((blocks, tiles.count, *x.shape), x.dtype),
            jax.eval_shape(pooling.start, zeros),
        )
    (results,) = launch(
        stages,
        name="bag",
        threads=tiling.threads,
        inputs=[(table, View.flat(indices), bounds, View.flat(scales))],
        outputs=[[jax.ShapeDtypeStruct((bags, tiles.width), dtype) for dtype in out_dtypes]],
        scratch=[segment_states],
    )
    return results
