"""EmbeddingBag's forward pass on a CPU.

So that threads can share a long bag, it is cut into segments of a fixed length. They are counted
from the bag's own start, so its result depends neither on other bags nor on the number of threads.

1. For each block of `segment` positions: if a segment other than a bag's first starts there, pool
   it into scratch memory. This stage is left out if no bag can be that long.
2. For each block of bags: pool each bag's first segment, and merge its later segments in order.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import loops, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.bag.arithmetic import MergeablePooling, Packing, State
from jax_ascend_ops.pallas.bag.cpu_rows import FloatRows, PackedRows
from jax_ascend_ops.pallas.bag.tiling import CpuBagTiling
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div


class _Inputs(NamedTuple):
    """The Refs of the operands, with the indices and weights flattened."""

    table: jax.Ref
    indices: jax.Ref
    bounds: jax.Ref | None
    weights: jax.Ref | None


def pool_bags(
    pooling: MergeablePooling[State],
    out_dtypes: Sequence[np.dtype],
    tiling: CpuBagTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array | None,
    weights: jax.Array | None,
    *,
    packing: Packing | None = None,
    features: int = 1,
) -> list[jax.Array]:
    """Pools `table[indices[bounds[b] : bounds[b + 1]]]` for each bag b.

    Args:
        table: [V, D]. With the "gathered" strategy it is [N, D], the row of each position.
        indices: int32 [N], or [B, L] with one bag in each row. They may be outside the table.
        bounds: int32 [B + 1], non-decreasing and within [0, N]. None for 2-D indices.
        weights: Floats with the shape of `indices`, or None.
        packing: The format of a quantised table, which is uint8 [V, bytes].
        features: The bags come in this many runs of equal length, and the results interleave them.

    Returns:
        An array [B, D] for each of `out_dtypes`.
    """
    tiles, segment, positions = tiling.tiles, tiling.segment, indices.size
    num_bags = indices.shape[0] if bounds is None else bounds.shape[0] - 1
    zeros = np.zeros(tiles.lanes, np.float64 if table.dtype == np.float64 else np.float32)
    is_gathered, longest_possible = tiling.strategy == "gathered", indices.shape[-1]
    has_segments = longest_possible > segment
    short_length = min(tiling.compensate_every, segment)
    reader = FloatRows(tiles, zeros.dtype) if packing is None else PackedRows(tiles, packing)

    def prefetch(refs: _Inputs, position: jax.Array, tile: Index) -> None:
        if not is_gathered:
            index = refs.indices[loops.clamp(position, positions)]
            reader.prefetch(refs.table, loops.clamp(index, len(table)), tile)

    def add_row(refs: _Inputs, tile: jax.Array, position: jax.Array, state: State) -> State:
        prefetch(refs, position + tiling.prefetch_rows, tile)
        index = refs.indices[position]
        row = position if is_gathered else loops.clamp(index, len(table))
        return pooling.add(
            state,
            reader.load(refs.table, row, tile),
            index=index,
            position=position,
            weight=None if refs.weights is None else refs.weights[position].astype(zeros.dtype),
            in_bag=True,
        )

    def pool_segment(
        refs: _Inputs, start: jax.Array, stop: jax.Array, tile: jax.Array, state: State
    ) -> State:
        add, run = functools.partial(add_row, refs, tile), tiling.compensate_every
        return loops.fold_in_runs(start, stop, add, pooling.compensate, run, state)

    def pool_later_segment(
        block: jax.Array, refs: _Inputs, out_refs: Sequence[jax.Ref], state_refs: State
    ) -> None:
        # A later segment that starts in this block can only belong to the bag that holds the
        # block's first position.
        bounds, first = Bounds(refs.bounds, num_bags, positions), block * np.int32(segment)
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
                    state = pool_segment(refs, start, stop, tile, state)
                    jax.tree.map(lambda ref, x: ref.set(x, (block, tile)), state_refs, state)

    def pool_long_bag(
        refs: _Inputs, state_refs: State, start: jax.Array, stop: jax.Array, tile: jax.Array
    ) -> State:
        def add_segment(number: jax.Array, state: State) -> State:
            offset, end = loops.span(number, segment, stop - start)

            def merge() -> State:
                block = lax.div(start + offset, np.int32(segment))
                return pooling.merge(state, jax.tree.map(lambda ref: ref[block, tile], state_refs))

            def pool() -> State:
                return pool_segment(refs, start + offset, start + end, tile, state)

            # Stage 1 assumed that some row came before each later segment. If all were padding,
            # the segment is pooled again here, like a first one.
            return lax.cond(pooling.is_empty(state), pool, merge)

        empty = pooling.start(jnp.zeros_like(zeros))
        if not has_segments:
            return pool_segment(refs, start, stop, tile, empty)
        return loops.fold(0, loops.count_of(stop - start, segment), add_segment, empty)

    def pool_block_of_bags(
        block: jax.Array, refs: _Inputs, out_refs: Sequence[jax.Ref], state_refs: State
    ) -> None:
        bounds = Bounds(refs.bounds, num_bags, positions)
        first_bag, stop_bag = loops.span(block, tiling.bags_per_block, num_bags)
        first = bounds.start(first_bag)
        loops.each(first, first + tiling.prefetch_rows)(lambda at: prefetch(refs, at, 0))

        @loops.each(first_bag, stop_bag)
        def _(bag: jax.Array) -> None:
            start, stop = bounds.start(bag), bounds.start(bag + 1)
            out_row = bounds.result_row(bag, features)

            def store(tile: jax.Array, state: State) -> None:
                for out_ref, result in zip(out_refs, pooling.finish(state), strict=True):
                    rows.store(tiles, out_ref, out_row, tile, reader.in_column_order(result))

            # A short bag needs no compensation, so its loop keeps the whole state in registers.
            def pool_short(tile: jax.Array) -> None:
                add = functools.partial(add_row, refs, tile)
                store(tile, loops.fold(start, stop, add, pooling.start(jnp.zeros_like(zeros))))

            def pool_long(tile: jax.Array) -> None:
                store(tile, pool_long_bag(refs, state_refs, start, stop, tile))

            @loops.each(0, tiles.count)
            def _(tile: jax.Array) -> None:
                if longest_possible <= short_length:
                    pool_short(tile)
                elif refs.bounds is None:
                    pool_long(tile)
                else:
                    lax.cond(stop - start <= short_length, pool_short, pool_long, tile)

    stages = [Stage(pool_block_of_bags, range(ceil_div(num_bags, tiling.bags_per_block)))]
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
        inputs=[_Inputs._make((table, View.flat(indices), bounds, View.flat(weights)))],
        outputs=[[jax.ShapeDtypeStruct((num_bags, tiles.width), dtype) for dtype in out_dtypes]],
        scratch=[segment_states],
        contracts=packing is not None,  # Decoding is then one fused multiply-add.
    )
    return results
