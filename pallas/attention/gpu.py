"""The forward pass of sparse attention on a Hopper GPU, where a value is the start of its key.

The last warpgroup of a block is the producer. It gathers each chunk of 64 keys into one stage of
shared memory while the other stage is in use, and there a row serves as both key and value. The
first warpgroup, the leader, computes the scores and the online softmax, and sums the weighted
values. The sums of 64 heads of 512 elements do not fit its registers, so a follower then sums some
of the columns, with the weights that the leader leaves in shared memory.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.attention.gpu_keys import Decode, StoredKeys, fill_stage, request_chunk
from jax_ascend_ops.pallas.attention.gpu_tiling import GPU_CHUNK, GPU_STAGES, GpuAttentionTiling
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import spread, swizzled
from jax_ascend_ops.pallas.broadcasting import split
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row
from jax_ascend_ops.pallas.tiling import ceil_div

# Registers per thread in a block of three warpgroups, which all start with 168.
_LEADER_REGISTERS, _FOLLOWER_REGISTERS, _PRODUCER_REGISTERS = 216, 160, 128
_LOG2_E = math.log2(math.e)


class _SharedMemory(NamedTuple):
    """A block's shared memory: its description outside the kernel, and its refs inside.

    Attributes:
        q: [heads, Dk]. In the end it holds `out`.
        keys: [stages, 64, Dk].
        weights: [heads, 64], the exponentials of a chunk's scores.
        factors: [heads], by which the follower multiplies its sums before it goes on.
        stage_full: A barrier for each stage, which completes when its keys have been gathered.
        stage_empty: A barrier for each stage, which completes when every consumer has used it.
        handed_over: Completes when the leader has written `factors`, and any `weights`.
        handed_back: Completes when the follower has used them.
    """

    q: Any
    keys: Any
    weights: Any
    factors: Any
    q_arrived: Any
    stage_full: Any
    stage_empty: Any
    handed_over: Any
    handed_back: Any


class _Block(NamedTuple):
    """One block's windows on global memory.

    Attributes:
        q: [heads, Dk].
        slots: [entries], its part of the query's list.
        chunks: How many chunks of that part there are, up to the last entry that is kept.
        sinks: [heads].
        out: [heads, Dv].
        lse: [heads].
    """

    q: Any
    slots: Any
    chunks: jax.Array
    sinks: Any
    out: Any
    lse: Any

    def slots_of(self, chunk: jax.Array) -> jax.Ref:
        return self.slots.at[pl.ds(chunk * GPU_CHUNK, GPU_CHUNK)]


class _Tiles(NamedTuple):
    """Operations on tiles of registers, which are [heads, n], or [n, heads] if `head_axis` is 1."""

    head_axis: int
    heads: int
    interpret: bool

    @property
    def head_layout(self) -> Any:
        return plgpu.Layout.WGMMA.reduce(1 - self.head_axis)

    def zeros(self, n: int) -> jax.Array:
        shape = (n, self.heads) if self.head_axis else (self.heads, n)
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)

    def for_each_head(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.heads, value, jnp.float32), self.head_layout)

    def by_head(self, vector: jax.Array, tile: jax.Array) -> jax.Array:
        return spread(vector, (self.head_axis,), tile.shape, plgpu.Layout.WGMMA)

    def add_product(self, sums: jax.Array, left: Any, right: Any) -> jax.Array:
        """Adds the product of `left` [heads, k] and `right` [k, n], both in shared memory."""
        if self.head_axis:
            left, right = right.T, left.T
        if self.interpret:
            # The interpreter's wgmma cannot start from given sums, and hides its reads from the
            # detection of races.
            return sums + jnp.dot(left[...], right[...], preferred_element_type=jnp.float32)
        return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(sums))

    def store(self, ref: Any, tile: jax.Array) -> None:
        """Stores a tile to `ref` [heads, n]."""
        tile = tile.astype(ref.dtype)
        if not self.head_axis:
            ref[...] = tile
        elif self.interpret:
            ref[...] = tile.T
        else:
            ref.T[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)


def attend(
    decode: Decode,
    tiling: GpuAttentionTiling,
    q: jax.Array,
    keys: StoredKeys,
    slots: jax.Array,
    sinks: jax.Array,
    *,
    scale: float,
    value_width: int,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns `out` [queries, H, value_width] in the dtype of q, and float32 `lse` [queries, H].

    Args:
        q: bfloat16 or float16 [queries, H, Dk]. Each pool of keys has an equal run of the queries.
        slots: int32 [queries, K], with -1 for a skipped entry.
        sinks: float32 [H].
    """
    (queries, heads, width), splits = q.shape, tiling.splits
    head_tiles, entries = ceil_div(heads, tiling.heads), tiling.chunks * GPU_CHUNK
    queries_per_pool = queries // keys.floats.shape[0]
    tiles = _Tiles(int(tiling.strategy == "keys_as_rows"), tiling.heads, interpret)

    def body(number: jax.Array, keys: StoredKeys, *refs: Any) -> None:
        q_ref, slots_ref, chunks_ref, sinks_ref, out_ref, lse_ref, shared = refs
        # Neighbouring blocks have the same keys and different heads, so they share them in L2.
        part, head_tile = split(number, head_tiles)
        query, _ = split(part, splits)
        block = _Block(
            q_ref.at[query * head_tiles + head_tile],
            slots_ref.at[part],
            chunks_ref[part],
            sinks_ref.at[head_tile],
            out_ref.at[number],
            lse_ref.at[number],
        )
        pool, _ = split(query, queries_per_pool)
        roles = [
            functools.partial(_lead, tiling, tiles, block, shared, scale),
            *[functools.partial(_follow, tiling, tiles, block, shared)] * _has_follower(tiling),
            functools.partial(_produce, decode, tiling, keys, pool, block, shared, interpret),
        ]
        lax.switch(lax.axis_index("warpgroup"), roles)

    padding = head_tiles * tiling.heads - heads
    slots = jnp.pad(slots, ((0, 0), (0, splits * entries - slots.shape[1])), constant_values=-1)
    slots = slots.reshape(queries * splits, entries)
    chunk_numbers = lax.div(lax.broadcasted_iota(jnp.int32, slots.shape, 1), np.int32(GPU_CHUNK))
    # A sink counts once, so with several parts it is left to the merge.
    own_sinks = jnp.pad(sinks if splits == 1 else jnp.full_like(sinks, -np.inf), (0, padding))
    blocks = queries * splits * head_tiles
    out_shape = blocks, tiling.heads, sum(tiling.columns)
    out, lse = launch(
        body,
        [
            jax.ShapeDtypeStruct(out_shape, q.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct(out_shape[:2], jnp.float32),
        ],
        blocks=blocks,
        warpgroups=len(tiling.columns) + 1,
        scratch=[_shared_memory(tiling, width, q.dtype)],
        reduces_across_warps=tiling.strategy == "keys_as_rows",
        name="sparse_attention",
        interpret=interpret,
    )(
        keys,
        jnp.pad(q, ((0, 0), (0, padding), (0, 0))).reshape(-1, tiling.heads, width),
        slots,
        jnp.where(slots >= 0, chunk_numbers + 1, 0).max(1),
        own_sinks.reshape(head_tiles, tiling.heads),
    )
    out = out.reshape(queries, splits, heads + padding, -1)[:, :, :heads, :value_width]
    lse = lse.reshape(queries, splits, -1)[:, :, :heads]
    out, lse = (out[:, 0], lse[:, 0]) if splits == 1 else _merge(out, lse, sinks)
    return out.astype(q.dtype), lse


def _has_follower(tiling: GpuAttentionTiling) -> bool:
    return len(tiling.columns) > 1


def _stage_of(chunk: jax.Array) -> jax.Array:
    return lax.rem(chunk, np.int32(GPU_STAGES))


def _finite_shift(largest: jax.Array) -> jax.Array:
    """What to subtract from scores: their maximum, or 0 while nothing has been kept."""
    return jnp.where(largest == -np.inf, 0, largest)


def _produce(
    decode: Decode,
    tiling: GpuAttentionTiling,
    keys: StoredKeys,
    pool: jax.Array,
    block: _Block,
    shared: _SharedMemory,
    interpret: bool,
) -> None:
    if _has_follower(tiling):
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

    @pl.loop(np.int32(0), block.chunks)
    def _(chunk: jax.Array) -> None:
        stage = _stage_of(chunk)
        requested = request_chunk(keys, block.slots_of(chunk), interpret=interpret)
        pl.when(chunk >= GPU_STAGES)(lambda: plgpu.barrier_wait(shared.stage_empty.at[stage]))
        target = shared.keys.at[stage]
        fill_stage(decode, keys.floats.at[pool], requested, target, interpret=interpret)
        plgpu.barrier_arrive(shared.stage_full.at[stage])

    # Each completed phase of a barrier must be waited for before the kernel ends.
    pl.loop(np.int32(0), jnp.minimum(block.chunks, GPU_STAGES))(
        lambda stage: plgpu.barrier_wait(shared.stage_empty.at[stage])
    )


def _lead(
    tiling: GpuAttentionTiling, tiles: _Tiles, block: _Block, shared: _SharedMemory, scale: float
) -> None:
    """Runs the online softmax, in base 2, and sums the first columns of the values."""
    key_axis, columns = 1 - tiles.head_axis, pl.ds(0, tiling.columns[0])
    if _has_follower(tiling):
        plgpu.set_max_registers(_LEADER_REGISTERS, action="increase")

    def share(step: jax.Array, factors: jax.Array, weights: jax.Array | None) -> None:
        """Writes the weights for wgmma, and hands them and the factors to any follower."""
        if _has_follower(tiling):
            pl.when(step > 0)(lambda: plgpu.barrier_wait(shared.handed_back))
            store_row(shared.factors, factors)
        if weights is not None:
            tiles.store(shared.weights, weights)
            plgpu.commit_smem()
        if _has_follower(tiling):
            plgpu.barrier_arrive(shared.handed_over)

    def add_chunk(chunk: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        sums, total, previous = carry
        stage, layout = _stage_of(chunk), plgpu.Layout.WGMMA
        slots = plgpu.load(
            block.slots_of(chunk), layout=layout.reduce(tiles.head_axis), optimized=False
        )
        plgpu.barrier_wait(shared.stage_full.at[stage])
        scores = tiles.add_product(tiles.zeros(GPU_CHUNK), shared.q, shared.keys.at[stage].T)
        is_kept = spread(slots, (key_axis,), scores.shape, layout) >= 0
        scores = jnp.where(is_kept, scores * np.float32(scale * _LOG2_E), -np.inf)

        largest = jnp.maximum(previous, scores.max(key_axis))
        shift = _finite_shift(largest)
        weights, factors = (
            jnp.exp2(scores - tiles.by_head(shift, scores)),
            jnp.exp2(previous - shift),
        )
        total = total * factors + weights.sum(key_axis)
        share(chunk, factors, weights)

        values = shared.keys.at[stage, :, columns]
        sums = tiles.add_product(sums * tiles.by_head(factors, sums), shared.weights, values)
        plgpu.barrier_arrive(shared.stage_empty.at[stage])
        return sums, total, largest

    plgpu.copy_gmem_to_smem(block.q, shared.q, shared.q_arrived)
    plgpu.barrier_wait(shared.q_arrived)
    start = tiles.zeros(tiling.columns[0]), tiles.for_each_head(0), tiles.for_each_head(-np.inf)
    sums, total, largest = lax.fori_loop(np.int32(0), block.chunks, add_chunk, start)

    total = jnp.where(largest == -np.inf, 1, total)  # Then the sums are 0, and lse is -inf.
    sinks = plgpu.load(block.sinks, layout=tiles.head_layout, optimized=False)
    factors = 1 / (total + jnp.exp2(sinks * np.float32(_LOG2_E) - _finite_shift(largest)))
    share(block.chunks, factors, None)
    store_row(block.lse, largest * np.float32(1 / _LOG2_E) + jnp.log(total))
    _write_out(tiles, block, shared, columns, sums * tiles.by_head(factors, sums))


def _follow(
    tiling: GpuAttentionTiling, tiles: _Tiles, block: _Block, shared: _SharedMemory
) -> None:
    """Sums the remaining columns of the values."""
    columns = pl.ds(*tiling.columns)
    plgpu.set_max_registers(_FOLLOWER_REGISTERS, action="decrease")

    def rescaled(sums: jax.Array) -> jax.Array:
        plgpu.barrier_wait(shared.handed_over)
        factors = plgpu.load(shared.factors, layout=tiles.head_layout, optimized=False)
        return sums * tiles.by_head(factors, sums)

    def add_chunk(chunk: jax.Array, sums: jax.Array) -> jax.Array:
        stage = _stage_of(chunk)
        sums = tiles.add_product(rescaled(sums), shared.weights, shared.keys.at[stage, :, columns])
        plgpu.barrier_arrive(shared.handed_back)
        plgpu.barrier_arrive(shared.stage_empty.at[stage])
        return sums

    sums = lax.fori_loop(np.int32(0), block.chunks, add_chunk, tiles.zeros(tiling.columns[1]))
    _write_out(tiles, block, shared, columns, rescaled(sums))


def _write_out(
    tiles: _Tiles, block: _Block, shared: _SharedMemory, columns: Any, out: jax.Array
) -> None:
    if block.out.dtype == jnp.float32:
        tiles.store(block.out.at[:, columns], out)
        return
    # Stored from registers, 16-bit elements would fill only half of each sector of 32 bytes. The
    # last scores have been computed, so they can go through the buffer of q.
    tiles.store(shared.q.at[:, columns], out)
    plgpu.commit_smem()
    for first in range(0, tiles.heads, 8):  # TMA needs contiguous memory, and tiles have 8 rows.
        window = pl.ds(first, 8), columns
        plgpu.copy_smem_to_gmem(shared.q.at[window], block.out.at[window])
    plgpu.wait_smem_to_gmem(0)


def _merge(out: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Merges `out` [queries, splits, H, Dv] and `lse` [queries, splits, H]; applies the sinks."""
    largest = lse.max(1)
    shift = _finite_shift(largest)
    weights = jnp.exp(lse - shift[:, None])
    total = jnp.where(largest == -np.inf, 1, weights.sum(1))
    weights /= (total + jnp.exp(sinks[None] - shift))[:, None]
    return (out * weights[..., None]).sum(1), largest + jnp.log(total)


def _shared_memory(tiling: GpuAttentionTiling, width: int, dtype: np.dtype) -> _SharedMemory:
    has_follower = _has_follower(tiling)
    return _SharedMemory(
        q=swizzled((tiling.heads, width), dtype, GPU_CHUNK),
        keys=swizzled((GPU_STAGES, GPU_CHUNK, width), dtype, GPU_CHUNK),
        weights=swizzled((tiling.heads, GPU_CHUNK), dtype, GPU_CHUNK),
        factors=plgpu.SMEM((tiling.heads,), jnp.float32) if has_follower else None,
        q_arrived=plgpu.Barrier(),
        stage_full=plgpu.Barrier(num_barriers=GPU_STAGES),
        stage_empty=plgpu.Barrier(num_arrivals=len(tiling.columns), num_barriers=GPU_STAGES),
        handed_over=plgpu.Barrier() if has_follower else None,
        handed_back=plgpu.Barrier() if has_follower else None,
    )
