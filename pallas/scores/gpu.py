"""The lightning indexer's scores on a Hopper GPU.

A block is one warpgroup, which scores a few queries against a span of keys, 128 keys a step. TMA
copies each step's pages into a ring of stages, ahead of their use. A stage is refilled by the same
warpgroup that has just used it, so the only barriers to wait for are those of the copies.

Keys are the rows of each wgmma and heads are its columns, so the sum over heads stays within four
threads. Each product is started before the one ahead of it is waited for, and so runs during that
one's epilogue. Two or three blocks share a multiprocessor, and fill each other's remaining gaps.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.elements import store_result, take
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import spread, swizzled
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl, plgpu
from jax_ascend_ops.pallas.scores.operands import PagedScoreOperands
from jax_ascend_ops.pallas.scores.tiling import GPU_STEP_KEYS, GPU_TILE_KEYS, GpuScoreTiling
from jax_ascend_ops.pallas.tiling import ceil_div, round_up

_TILES = GPU_STEP_KEYS // GPU_TILE_KEYS
_CODES = 256


class Arithmetic(NamedTuple):
    """What the kernel computes on a tile of keys.

    Attributes:
        codes: Converts codes to the queries' dtype, unscaled. If None, wgmma reads them as stored.
        tabulates_codes: Whether `codes` is so slow that it is better to look its results up.
        scales: Converts stored scales to float32.
        terms: Converts q · key and the heads' weights, both [keys, heads], to the terms of a score.
    """

    codes: Callable[[jax.Array], jax.Array] | None
    tabulates_codes: bool
    scales: Callable[[jax.Array], jax.Array]
    terms: Callable[[jax.Array, jax.Array], jax.Array]


class _SharedMemory(NamedTuple):
    """A block's shared memory: its description outside the kernel, and its refs inside.

    Attributes:
        q: [queries * pieces, heads, d].
        keys: [stages * tiles, 64, d].
        values: [256], the value of each code, or None.
        keys_arrived: A barrier for each stage.
    """

    q: Any
    keys: Any
    values: Any
    q_arrived: Any
    keys_arrived: Any


class _Product(NamedTuple):
    """One tile of sums: a tile of keys times a query's heads, over one group of their elements."""

    tile: int
    query: int
    group: int


class _Sequence(NamedTuple):
    """Reads one sequence's keys from the cache.

    A position past the block table, or in a block outside the cache, reads some other key.
    """

    refs: PagedScoreOperands
    number: jax.Array
    block_size: int
    page: int
    interpret: bool

    def start_of(self, step: jax.Array, tile: int) -> jax.Array:
        """The position of a tile's first key. Past the last tile, that one is repeated."""
        last = ceil_div(self.refs.block_table.shape[1] * self.block_size, GPU_TILE_KEYS) - 1
        return jnp.minimum(step * _TILES + tile, last) * GPU_TILE_KEYS

    def positions(self, step: jax.Array, tile: int) -> jax.Array:
        within = lax.broadcasted_iota(jnp.int32, (GPU_TILE_KEYS,), 0)
        return plgpu.layout_cast(within, _by_key()) + self.start_of(step, tile)

    def _entry_and_row(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        entry, row = split(positions, self.block_size)
        return jnp.minimum(entry, self.refs.block_table.shape[1] - 1), row

    def _safe(self, blocks: jax.Array) -> jax.Array:
        last = self.refs.codes.shape[0] // self.block_size - 1
        return jnp.minimum(jnp.maximum(blocks, 0), last)

    def pages(self, step: jax.Array) -> list[jax.Array]:
        """The first slot of each page of a step."""
        pages = itertools.product(range(_TILES), range(0, GPU_TILE_KEYS, self.page))
        places = (self._entry_and_row(self.start_of(step, tile) + row) for tile, row in pages)
        return [
            self._safe(self.refs.block_table[self.number, entry]) * self.block_size + row
            for entry, row in places
        ]

    def start_copies(self, pages: list[jax.Array], shared: _SharedMemory, stage: jax.Array) -> None:
        """Pallas puts a barrier ahead of a copy, so by then no warp still reads the stage."""
        for number, slot in enumerate(pages):
            tile, row = divmod(number * self.page, GPU_TILE_KEYS)
            plgpu.copy_gmem_to_smem(
                self.refs.codes.at[pl.ds(pl.multiple_of(slot, self.page), self.page)],
                shared.keys.at[stage * _TILES + tile, pl.ds(row, self.page)],
                shared.keys_arrived.at[stage],
            )

    def scales(self, step: jax.Array, tile: int, groups: int) -> list[jax.Array]:
        """For a tile's keys: their blocks, and then each group's scales as they are stored."""
        layout = _by_key()
        load = functools.partial(take, layout=layout, interpret=self.interpret)
        entries, rows = self._entry_and_row(self.positions(step, tile))
        blocks = load(self.refs.block_table.at[self.number], entries)
        first = (self._safe(blocks) * self.block_size + rows) * groups
        return [blocks, *(load(self.refs.scales, first + group) for group in range(groups))]

    def factors(self, arithmetic: Arithmetic, stored: list[jax.Array]) -> list[jax.Array]:
        """Decodes the result of `scales`. A key outside the cache gets NaN."""
        blocks, *scales = stored
        exists = blocks == self._safe(blocks)
        return [jnp.where(exists, arithmetic.scales(scale), np.nan) for scale in scales]


def score_keys(
    arithmetic: Arithmetic,
    tiling: GpuScoreTiling,
    operands: PagedScoreOperands,
    block_size: int,
    *,
    interpret: bool,
) -> jax.Array:
    """float32 [B, Sq, keys]: -inf past a query's limit, and NaN in a block outside the cache.

    `operands.q` is [B, Sq, pieces, heads, d], in a dtype that wgmma takes. The sum over `pieces` is
    the query, and the largest comes first.
    """
    batch, queries, pieces, heads, width = operands.q.shape
    groups, keys = operands.scales.shape[1], operands.block_table.shape[1] * block_size
    steps, steps_per_span = ceil_div(keys, GPU_STEP_KEYS), tiling.keys // GPU_STEP_KEYS
    spans, query_tiles = ceil_div(steps, steps_per_span), ceil_div(queries, tiling.queries)
    padded_keys = round_up(keys, GPU_TILE_KEYS)

    def body(
        block: jax.Array, refs: PagedScoreOperands, scores_ref: jax.Ref, shared: _SharedMemory
    ) -> None:
        # Neighbouring blocks have the same span and different queries, so they share it in L2.
        rest, query_tile = split(block, query_tiles)
        number, span = split(rest, spans)
        sequence = _Sequence(refs, number, block_size, tiling.page, interpret)
        # A tile that reaches past the last query repeats it, and stores the same scores again.
        rows = [
            number * queries + jnp.minimum(query_tile * tiling.queries + k, queries - 1)
            for k in range(tiling.queries)
        ]
        limits = [refs.limits[row] for row in rows]
        first = span * steps_per_span
        stop = jnp.minimum(first + steps_per_span, steps)
        longest = functools.reduce(jnp.maximum, limits)
        visible_steps = lax.div(longest + (GPU_STEP_KEYS - 1), np.int32(GPU_STEP_KEYS))
        first_masked = jnp.minimum(jnp.maximum(visible_steps, first), stop)

        def store(step: jax.Array, tile: int, query: int, scores: jax.Array) -> None:
            target = scores_ref.at[rows[query], pl.ds(sequence.start_of(step, tile), GPU_TILE_KEYS)]
            scores = jnp.where(sequence.positions(step, tile) < limits[query], scores, -np.inf)
            store_result(target, scores, _by_key(), interpret=interpret)

        def scales_of(step: jax.Array) -> list[list[jax.Array]]:
            return [sequence.scales(step, tile, groups) for tile in range(_TILES)]

        def score_step(weights: list[jax.Array], step: jax.Array, scales: Any) -> Any:
            # These loads are not needed until the products are done, which hides their latency.
            later_pages = sequence.pages(step + tiling.stages)
            next_scales = scales_of(jnp.minimum(step + 1, first_masked - 1))

            stage = lax.rem(step - first, np.int32(tiling.stages))
            factors = [sequence.factors(arithmetic, stored) for stored in scales]
            plgpu.barrier_wait(shared.keys_arrived.at[stage])
            emit = functools.partial(store, step)
            _score_stage(arithmetic, shared, stage, factors, weights, emit, interpret)

            @pl.when(step + tiling.stages < first_masked)
            def _() -> None:
                if arithmetic.codes is not None or interpret:  # The threads have read the keys.
                    plgpu.commit_smem()
                sequence.start_copies(later_pages, shared, stage)

            return next_scales

        @pl.when(first < first_masked)
        def _() -> None:
            for k, (row, piece) in enumerate(itertools.product(rows, range(pieces))):
                source = refs.q.at[row * pieces + piece]
                plgpu.copy_gmem_to_smem(source, shared.q.at[k], shared.q_arrived)

            @pl.loop(np.int32(0), jnp.minimum(first_masked - first, tiling.stages))
            def _(stage: jax.Array) -> None:
                sequence.start_copies(sequence.pages(first + stage), shared, stage)

            if arithmetic.codes is not None and arithmetic.tabulates_codes:
                codes = lax.broadcasted_iota(jnp.int32, (_CODES,), 0)
                shared.values[...] = arithmetic.codes(plgpu.layout_cast(codes, _by_key()))
            by_head = plgpu.Layout.WGMMA.reduce(0)
            weights = [
                plgpu.load(refs.weights.at[row], layout=by_head, optimized=False) for row in rows
            ]
            scales = scales_of(first)
            plgpu.barrier_wait(shared.q_arrived)
            lax.fori_loop(first, first_masked, functools.partial(score_step, weights), scales)

        @pl.loop(first_masked, stop)
        def _(step: jax.Array) -> None:
            masked = plgpu.layout_cast(jnp.full(GPU_TILE_KEYS, -np.inf, jnp.float32), _by_key())
            for tile, query in itertools.product(range(_TILES), range(tiling.queries)):
                store(step, tile, query, masked)

    key_shape = tiling.stages * _TILES, GPU_TILE_KEYS, width
    shared = _SharedMemory(
        q=swizzled((tiling.queries * pieces, heads, width), operands.q.dtype, width // groups),
        keys=swizzled(key_shape, operands.codes.dtype, width // groups),
        values=plgpu.SMEM((_CODES,), operands.q.dtype) if arithmetic.tabulates_codes else None,
        q_arrived=plgpu.Barrier(num_arrivals=tiling.queries * pieces),
        keys_arrived=plgpu.Barrier(
            num_arrivals=GPU_STEP_KEYS // tiling.page, num_barriers=tiling.stages
        ),
    )
    flat = operands._replace(
        q=operands.q.reshape(-1, heads, width),
        weights=operands.weights.reshape(-1, heads),
        scales=operands.scales.ravel(),
        limits=operands.limits.ravel(),
    )
    scores: jax.Array = launch(
        body,
        jax.ShapeDtypeStruct((batch * queries, padded_keys), jnp.float32),
        blocks=batch * spans * query_tiles,
        scratch=[shared],
        reduces_across_warps=False,
        name="scores",
        interpret=interpret,
    )(flat)
    return scores.reshape(batch, queries, padded_keys)[:, :, :keys]


def _by_key() -> Any:
    """The layout of a vector with an element for each key of a tile."""
    return plgpu.Layout.WGMMA.reduce(1)


def _score_stage(
    arithmetic: Arithmetic,
    shared: _SharedMemory,
    stage: jax.Array,
    factors: list[list[jax.Array]],
    weights: list[jax.Array],
    emit: Callable[[int, int, jax.Array], None],
    interpret: bool,
) -> None:
    """Calls `emit(tile, query, scores)`, given `factors` [tile][group] and `weights` [query]."""
    (count, heads, width), layout = shared.q.shape, plgpu.Layout.WGMMA
    queries, groups, shape = len(weights), len(factors[0]), (GPU_TILE_KEYS, heads)
    pieces, group_width = count // queries, width // groups

    @functools.cache
    def keys_of(tile: int, group: int) -> Any:
        codes = shared.keys.at[stage * _TILES + tile, :, pl.ds(group * group_width, group_width)]
        if arithmetic.codes is None:
            return codes
        codes = plgpu.load(codes, layout=layout)
        if arithmetic.tabulates_codes:
            return take(shared.values, codes.astype(jnp.int32), layout, interpret=interpret)
        return arithmetic.codes(codes)

    def matrices(product: _Product) -> list[tuple[Any, Any]]:
        tile, query, group = product
        columns = pl.ds(group * group_width, group_width)
        smallest_first = reversed(range(query * pieces, (query + 1) * pieces))  # It loses least.
        return [(keys_of(tile, group), shared.q.at[k, :, columns].T) for k in smallest_first]

    def finish(earlier: jax.Array | None, product: _Product, sums: jax.Array) -> jax.Array:
        logits = sums * spread(factors[product.tile][product.group], (0,), shape, layout)
        if product.group > 0:
            logits += earlier
        if product.group == groups - 1:
            terms = arithmetic.terms(logits, spread(weights[product.query], (1,), shape, layout))
            emit(product.tile, product.query, terms.sum(1))
        return logits

    order = itertools.product(range(_TILES), range(queries), range(groups))
    _fold_products([_Product(*x) for x in order], shape, matrices, finish, interpret)


def _fold_products(
    products: Sequence[_Product],
    shape: tuple[int, int],
    matrices: Callable[[_Product], list[tuple[Any, Any]]],
    finish: Callable[[Any, _Product, jax.Array], Any],
    interpret: bool,
) -> None:
    """Sets `carry = finish(carry, product, sums)` for each product, while the next one runs.

    Its sums are those of `left @ right`, over the pairs in `matrices(product)`.
    """
    if interpret:  # Its wgmma cannot read registers, and hides reads from the detection of races.
        carry = None
        for product in products:
            pairs = ([x[...].astype(jnp.float32) for x in pair] for pair in matrices(product))
            sums = functools.reduce(jnp.add, itertools.starmap(jnp.dot, pairs))
            carry = finish(carry, product, sums)
        return

    # An accumulator is zeroed where its scope opens, so each scope opens within the one before.
    def run(number: int, carry: Any, running: jax.Ref | None) -> None:
        if number == len(products):
            finish(carry, products[-1], plgpu.wgmma_accumulator_load(running))
            return
        pairs = matrices(products[number])

        def multiply(sum_ref: jax.Ref) -> None:
            for left, right in pairs:
                plgpu.wgmma(sum_ref, left, right)
            if running is None:
                run(number + 1, carry, sum_ref)
            else:
                sums = plgpu.wgmma_accumulator_load(running, wait_n=len(pairs))
                run(number + 1, finish(carry, products[number - 1], sums), sum_ref)

        pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))

    run(0, None, None)
