"""EmbeddingBag's forward pass on a GPU.

Each thread pools one or two vectors of one bag's rows, in position order, with several loads in
flight. There is no shared memory and no barrier.

A long bag is cut into segments, counted from its start. A first launch pools each whole segment,
and the second adds up those results and the rows that remain. A whole segment holds exactly one
multiple of its length among its positions, which gives it a number that no other has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.lanes import Groups, in_threads, thread_numbers, widen
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.bag.arithmetic import LanePooling, Packing, State, Tally
from jax_ascend_ops.pallas.bag.gpu_rows import FloatRows, PackedRows
from jax_ascend_ops.pallas.bag.gpu_tiling import GpuBagTiling
from jax_ascend_ops.pallas.tiling import ceil_div


class Operands(NamedTuple):
    """The arrays of a call, or their refs.

    Attributes:
        table: [V, D], or uint8 [V, bytes] if it is quantised.
        indices: int32 [N], or [B, L] without bounds. They may be outside the table. There are
            under 2³⁰, so positions a little past the end do not overflow.
        bounds: int32 [B + 1], non-decreasing and within [0, N], or None.
        weights: float32 with the shape of `indices`, or None.
    """

    table: Any
    indices: Any
    bounds: Any
    weights: Any


def pool_bags(
    pooling: LanePooling[State, Tally],
    out_dtypes: Sequence[np.dtype],
    tiling: GpuBagTiling,
    operands: Operands,
    *,
    packing: Packing | None,
    features: int,
    interpret: bool,
) -> Sequence[jax.Array]:
    """Pools `table[indices[bounds[b] : bounds[b + 1]]]`, into [B, D] for each of `out_dtypes`.

    The bags are ordered by feature and then by sample, and the results by sample and then feature.
    """
    table, indices, bounds, _ = operands
    num_bags = indices.shape[0] if bounds is None else bounds.size - 1
    width = table.shape[1]
    if packing is not None:
        width = (width - 2 * packing.scale_dtype.itemsize) * packing.codes_per_byte
    columns = Operands(table, *jax.tree.map(lambda x: x.reshape(-1, 1), operands[1:]))

    def run(body: Callable[..., None], name: str, items: int, out_type: Any, *more: Any) -> Any:
        def in_block(block: jax.Array, refs: Operands, *other_refs: Any) -> None:
            body(_Thread(pooling, tiling, packing, num_bags, block, refs, interpret), *other_refs)

        blocks = ceil_div(items * tiling.threads, GPU_THREADS)
        return launch(in_block, out_type, blocks=blocks, name=name, interpret=interpret)(
            columns, *more
        )

    segments = None
    if tiling.strategy == "split":
        count, index = ceil_div(indices.size, tiling.segment), np.int32(0)
        state = jax.eval_shape(pooling.start, jax.ShapeDtypeStruct((count, width), jnp.float32))
        _, tally = jax.eval_shape(pooling.screen, index, index, True)
        tallies = jax.tree.map(lambda x: x.update(shape=(count, 1)), tally)
        out_type = [jax.eval_shape(pooling.as_row, state), tallies]
        segments = run(_pool_segment, "bag_segments", count, out_type)
    out_type = [jax.ShapeDtypeStruct((num_bags, width), dtype) for dtype in out_dtypes]
    return run(functools.partial(_pool_bag, features), "bag", num_bags, out_type, segments)


def _pool_segment(thread: "_Thread", row_refs: Sequence[jax.Ref], tally_refs: Any) -> None:
    size, number = thread.tiling.segment, thread.item
    start, stop = thread.bounds_of(thread.bag_at(number * size))
    first = start + lax.div(number * size - start, np.int32(size)) * size
    is_whole = (start <= number * size) & (first + size <= stop) & thread.is_long(start, stop)
    states, tally = thread.add_rows(thread.empty(), first, jnp.where(is_whole, first + size, first))
    number = jnp.where(is_whole, number, -1)
    thread.store(row_refs, number, list(map(thread.pooling.as_row, states)))
    number, alone = jnp.where(thread.part == 0, number, -1), thread.groups.alone
    jax.tree.map(lambda ref, x: alone.store(ref, number, 0, widen(x, 1)), tally_refs, tally)


def _pool_bag(features: int, thread: "_Thread", segments: Any, *out_refs: jax.Ref) -> None:
    pooling, bag, pooled = thread.pooling, thread.item, thread.empty()
    start, stop = thread.bounds_of(bag)
    if segments is not None:
        size = np.int32(thread.tiling.segment)
        count = jnp.where(thread.is_long(start, stop), lax.div(stop - start, size), 0)
        first = lax.div(start + (size - 1), size)
        pooled = thread.add_segments(pooled, segments, first, first + count)
        start += count * size
    states, tally = thread.add_rows(pooled, start, stop)
    first_row = None if pooling.is_sum else thread.row_at(pooling.first_position(tally))
    tally = jax.tree.map(thread.widen, tally)
    samples = np.int32(thread.num_bags // features)
    row = lax.rem(bag, samples) * features + lax.div(bag, samples) if features > 1 else bag
    results = [pooling.finish(state, tally, first_row) for state in states]
    thread.store(out_refs, jnp.where(bag < thread.num_bags, row, -1), results)


class _Thread(Generic[State, Tally]):
    """A thread of either launch. What it has pooled is a state for each of its tiles, and a tally.

    Attributes:
        item: Its bag or segment. The last block has threads past the last of those.
        part: Its place among the threads that share each row.
    """

    def __init__(
        self,
        pooling: LanePooling[State, Tally],
        tiling: GpuBagTiling,
        packing: Packing | None,
        num_bags: int,
        block: jax.Array,
        refs: Operands,
        interpret: bool,
    ) -> None:
        self.pooling, self.tiling, self.num_bags, self._refs = pooling, tiling, num_bags, refs
        self.groups = Groups(tiling.lanes, interpret)
        number, threads = block * GPU_THREADS + thread_numbers(), np.int32(tiling.threads)
        self.item, self.part = lax.div(number, threads), lax.rem(number, threads)
        where = self.groups, refs.table, self.part
        self._rows = (
            FloatRows(*where, tiling)
            if packing is None
            else PackedRows(*where, tiling.load_bytes, packing)
        )
        # A lane's tally covers the indices that it screens, and so many lanes cover all.
        self._sharers = min(tiling.lanes, tiling.rows_in_flight)

    def widen(self, x: jax.Array) -> jax.Array:
        return widen(x, self._rows.vector)

    def is_long(self, start: jax.Array, stop: jax.Array) -> jax.Array:
        return stop - start > 2 * self.tiling.segment

    def bounds_of(self, bag: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its first position, and the one after its last. A bag past the last is empty."""
        if self._refs.bounds is None:
            start, stop = (x * self._length_of_all_bags() for x in (bag, bag + 1))
        else:
            start, stop = (self.groups.load_scalar(self._refs.bounds, x) for x in (bag, bag + 1))
        return start, jnp.where(bag < self.num_bags, stop, start)

    def bag_at(self, position: jax.Array) -> jax.Array:
        """The last bag that starts at or before `position`, or else the first."""
        if self._refs.bounds is None:
            return lax.div(position, self._length_of_all_bags())
        bits = (self.num_bags - 1).bit_length()

        def try_bit(step: jax.Array, bag: jax.Array) -> jax.Array:
            later = jnp.minimum(bag + (np.int32(1) << (bits - 1 - step)), self.num_bags - 1)
            start = self.groups.load_scalar(self._refs.bounds, later)
            return jnp.where(start <= position, later, bag)

        return lax.fori_loop(np.int32(0), np.int32(bits), try_bit, self._zeros())

    def empty(self) -> tuple[list[State], Tally]:
        state = self.pooling.start(jnp.zeros((GPU_THREADS, self._rows.vector), jnp.float32))
        zeros = self._zeros()
        _, tally = self.pooling.screen(zeros, zeros, zeros != 0)
        return jax.tree.map(in_threads, ([state] * len(self._rows.columns), tally))

    def add_rows(
        self, pooled: tuple[list[State], Tally], start: jax.Array, stop: jax.Array
    ) -> tuple[list[State], Tally]:
        """Adds the rows at the positions in [start, stop), and returns the tally of all lanes."""
        in_flight, groups, pooling = self.tiling.rows_in_flight, self.groups, self.pooling

        def fetch(first: jax.Array) -> list[Any]:
            lists = self._refs.indices, self._refs.weights
            return [
                jax.tree.map(functools.partial(groups.load_scalar, rows=position), lists)
                for position in groups.deal(first, in_flight)
            ]

        def add_step(step: jax.Array, carry: Any) -> Any:
            (states, tally), fetched = carry
            first, rows, weights = start + step * in_flight, [], []
            for position, (index, weight) in zip(
                groups.deal(first, in_flight), fetched, strict=True
            ):
                row, news = pooling.screen(index, position, position < stop)
                tally = pooling.combine(tally, news)
                rows.append(row)
                if weight is not None:
                    weights.append(weight)
            # The next step's indices are on their way while this one waits for its rows.
            fetched = fetch(first + in_flight)
            states = self._add_loaded(states, first, rows, weights)
            return (states, tally), fetched

        steps = groups.steps_of_warp(stop - start, in_flight)
        (states, tally), _ = lax.fori_loop(np.int32(0), steps, add_step, (pooled, fetch(start)))
        return states, groups.reduce(pooling.combine, tally, self._sharers)

    def add_segments(
        self,
        pooled: tuple[list[State], Tally],
        segments: tuple[Sequence[jax.Ref], Any],
        start: jax.Array,
        stop: jax.Array,
    ) -> tuple[list[State], Tally]:
        """Adds the first launch's rows and tallies, for the segments in [start, stop)."""
        row_refs, tally_refs = segments
        groups, pooling, vector = self.groups, self.pooling, self._rows.vector
        # The loads of a step take no more registers than those of a step of rows.
        floats = vector * len(self._rows.columns) * len(row_refs)
        in_flight = max(self.tiling.rows_in_flight * 4 // floats, 1)
        is_sharer = (thread_numbers() & (self._sharers - 1)) == 0

        def load(number: jax.Array) -> Any:
            tiles = [
                [groups.load(ref, self._row_for(ref, number, at), at, vector) for ref in row_refs]
                for at in self._rows.columns
            ]
            return number, tiles, jax.tree.map(lambda x: groups.load_scalar(x, number), tally_refs)

        def add_step(step: jax.Array, carry: Any) -> Any:
            states, tally = carry
            numbers = [start + step * in_flight + k for k in range(in_flight)]
            for number, tiles, news in [load(jnp.where(x < stop, x, -1)) for x in numbers]:
                is_kept = self.widen(number) >= 0
                states = [
                    pooling.add(state, tile[0], tile[-1], is_kept)
                    for state, tile in zip(states, tiles, strict=True)
                ]
                counts = functools.partial(jnp.where, is_sharer & (number >= 0))
                tally = jax.tree.map(counts, pooling.combine(tally, news), tally)
            return list(map(pooling.compensate, states)), tally

        steps = groups.steps_of_warp(stop - start, in_flight)
        return lax.fori_loop(np.int32(0), steps, add_step, pooled)

    def row_at(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The one tile of the row at a position, and whether there is such a row."""
        index = self.groups.load_scalar(self._refs.indices, position)
        exists = (position >= 0) & (position < self._refs.indices.shape[0])
        row, _ = self.pooling.screen(index, position, exists)
        (tile,) = self._rows.decode(self._rows.load(row))
        return tile, self._is_loaded(row)

    def store(
        self, refs: Sequence[jax.Ref], row: jax.Array, tiles: Sequence[Sequence[jax.Array]]
    ) -> None:
        """Stores `tiles[t][k]` in `refs[k]`, at the columns of the thread's tile t."""
        # A group's tiles are consecutive only if each is a whole load.
        groups = self.groups if len(tiles) == self.tiling.vectors else self.groups.alone
        for column, results in zip(self._rows.columns, tiles, strict=True):
            for ref, tile in zip(refs, results, strict=True):
                groups.store(ref, self._row_for(ref, row, column), column, tile.astype(ref.dtype))

    def _add_loaded(
        self, states: list[State], first: jax.Array, rows: list[jax.Array], weights: list[jax.Array]
    ) -> list[State]:
        """Adds one step's rows. Each lane brings the row numbers and weights that it was dealt."""
        in_flight = self.tiling.rows_in_flight
        rows, weights = (self.groups.collect(x, in_flight) for x in (rows, weights))
        loads = [self._rows.load(row) for row in rows]
        for k, (row, loaded) in enumerate(zip(rows, loads, strict=True)):
            tiles = self._rows.decode(loaded)
            if weights:
                tiles = [tile * self.widen(weights[k]) for tile in tiles]
            position, is_kept = self.widen(first + k), self._is_loaded(row)
            states = [
                self.pooling.add(state, tile, position, is_kept)
                for state, tile in zip(states, tiles, strict=True)
            ]
        # At most two segments of rows are added in a row. What float32 loses there is far below
        # the rounding of a 16-bit or quantised table's own elements, so those skip the Kahan step.
        is_float32 = self._refs.table.dtype == jnp.float32
        return list(map(self.pooling.compensate, states)) if is_float32 else states

    def _is_loaded(self, row: jax.Array) -> jax.Array:
        """As a tile. It is the comparison that the load makes, so that one serves both."""
        return self.widen(row).astype(jnp.uint32) < np.uint32(self._refs.table.shape[0])

    def _length_of_all_bags(self) -> np.int32:
        return np.int32(self._refs.indices.shape[0] // self.num_bags)

    @staticmethod
    def _row_for(ref: jax.Ref, row: jax.Array, column: jax.Array) -> jax.Array:
        """`row`, or -1 for a tile past the last column."""
        return jnp.where(column < ref.shape[1], row, -1)

    @staticmethod
    def _zeros() -> jax.Array:
        return in_threads(jnp.zeros(GPU_THREADS, jnp.int32))
