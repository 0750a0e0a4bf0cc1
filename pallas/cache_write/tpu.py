"""Quantises blocks of tokens, and merges them into the tiles of a cache in place.

A DMA moves whole tiles, and one tile holds many slots. So within a block, the first token that
lands in a tile leads it: the tile is read once, all its tokens are merged into it, and it is
written back once. Blocks run in order and wait for their writes, so none reads a stale tile.

XLA stores an array whose rows are no multiple of 128 long with its slots along the lanes. The
kernel takes such an array transposed, which costs nothing.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.cache_write.arithmetic import Quantising
from jax_ascend_ops.pallas.cache_write.tiling import CacheTiling
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.tiling import round_up

_BYTE_ROWS = 32  # rows in a tile of bytes


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The tiles that a block touches in an array whose `axis` runs over the slots."""

    stored: Any
    buffers: Any  # one for each token; only the leaders' are used
    semaphores: Any
    staging: Any  # what the tokens bring, with the tokens along `axis`
    axis: int
    plan: Any  # row 0 has each token's slot, and row 1 + axis its leader, or -1 if it is skipped

    @property
    def _slots_per_tile(self) -> int:
        return self.buffers.shape[1 + self.axis]

    def transfer(self, step: str, *, inward: bool) -> None:
        """Starts, or waits for, the copy of each leader's tile."""

        @pl.loop(np.int32(0), np.int32(self.buffers.shape[0]))
        def _(token: jax.Array) -> None:
            @pl.when(self.plan[1 + self.axis, token] == token)
            def _() -> None:
                size = self._slots_per_tile
                span = pl.ds(pl.multiple_of(self.plan[0, token] & -size, size), size)
                tile = self.stored.at[:, span] if self.axis else self.stored.at[span]
                ends = (tile, self.buffers.at[token])[:: 1 if inward else -1]
                getattr(pltpu.make_async_copy(*ends, self.semaphores.at[token]), step)()

    def merge(self, new: jax.Array, count: int) -> None:
        """Puts the first `count` columns of each token's row of int32 `new` into its slot."""
        width = self.buffers.shape[2 - self.axis]
        if self.axis:
            self.staging[: new.shape[1]] = new.T
        else:
            self.staging[:, : new.shape[1]] = new

        def new_bits(token: jax.Array) -> jax.Array:
            if not self.axis:
                return self.staging[pl.ds(token, 1)][:, :width]
            staged = self.staging[: round_up(width, 8)]
            is_token = lax.broadcasted_iota(jnp.int32, staged.shape, 1) == token
            return jnp.where(is_token, staged, 0).sum(1, jnp.int32, keepdims=True)[:width]

        @pl.loop(np.int32(0), np.int32(self.buffers.shape[0]))
        def _(token: jax.Array) -> None:
            leader = self.plan[1 + self.axis, token]

            @pl.when(leader >= 0)
            def _() -> None:
                tile = self.buffers[leader]
                along, across = (
                    lax.broadcasted_iota(jnp.int32, tile.shape, axis)
                    for axis in (self.axis, 1 - self.axis)
                )
                is_new = (along == self.plan[0, token] & (self._slots_per_tile - 1)) & (
                    across < count
                )
                if tile.dtype == jnp.float32:
                    value = lax.bitcast_convert_type(new_bits(token), jnp.float32)
                    self.buffers[leader] = jnp.where(is_new, value, tile)
                else:
                    merged = jnp.where(is_new, new_bits(token), tile.astype(jnp.int32))
                    self.buffers[leader] = merged.astype(tile.dtype)


def write_rows(
    quantising: Quantising,
    tiling: CacheTiling,
    cache: jax.Array,
    scales: jax.Array | None,
    planes: Sequence[jax.Array],
    slots: jax.Array,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Stores the codes and scales of token t in row `slots[t]`, if the cache has such a row.

    The arguments are those of the GPU kernel's `write_rows`.
    """
    per_block, row_bytes = tiling.tokens_per_block, planes[0].shape[1]
    span = quantising.group // len(planes) if quantising.group else row_bytes
    groups = row_bytes // span
    originals = [cache] if scales is None else [cache, scales]
    axes = [int(x.shape[1] % TPU_LANES != 0) for x in originals]
    stored, buffers = [], []
    for x, axis in zip(originals, axes, strict=True):
        padded = _padded(x, TPU_LANES, 1)
        stored.append(padded.T if axis else padded)
        shape = (x.shape[1], TPU_LANES) if axis else (_BYTE_ROWS, x.shape[1])
        buffers.append(pltpu.VMEM((per_block, *shape), x.dtype))
    loadable = jnp.float32 if planes[0].dtype == jnp.float16 else planes[0].dtype
    planes = [_padded(plane.astype(loadable), 1, TPU_LANES) for plane in planes]
    tile = (per_block, planes[0].shape[1])

    def quantise(plane_refs: Any) -> list[jax.Array]:
        """The codes and the scales, each int32 with one row for each token."""
        keys = [ref[...].astype(jnp.float32) for ref in plane_refs]
        sizes = functools.reduce(jnp.maximum, map(quantising.magnitude_bits, keys))
        column = lax.broadcasted_iota(jnp.int32, tile, 1)
        new_scales = factors = jnp.zeros(tile, jnp.int32)
        for number in range(groups):
            inside = (column >= number * span) & (column < (number + 1) * span)
            scale, factor = quantising.scale_and_factor(
                jnp.where(inside, sizes, 0).max(1, keepdims=True)
            )
            new_scales = jnp.where(column == number, scale, new_scales)
            factors = jnp.where(inside, factor, factors)
        codes = [quantising.codes(x, factors) << 4 * k for k, x in enumerate(keys)]
        return [functools.reduce(jnp.bitwise_or, codes), new_scales]

    def body(plan: Any, plane_refs: Any, _: Any, *refs: Any) -> None:
        *stored_refs, buffer_refs, semaphores, staging = refs
        parts = zip(stored_refs, buffer_refs, semaphores, staging, axes, strict=True)
        arrays = [_Tiles(*each, plan) for each in parts]
        for tiles in arrays:
            tiles.transfer("start", inward=True)
        for tiles, new, count in zip(
            arrays, quantise(plane_refs), (row_bytes, groups), strict=False
        ):
            tiles.transfer("wait", inward=True)
            tiles.merge(new, count)
            tiles.transfer("start", inward=False)
        for tiles in arrays:
            tiles.transfer("wait", inward=False)

    def staging(x: jax.Array, axis: int) -> Any:
        width = round_up(max(x.shape[1], tile[1]), TPU_LANES)
        return pltpu.VMEM((width, per_block) if axis else (per_block, width), jnp.int32)

    in_hbm = [pl.BlockSpec(memory_space=pl.ANY)] * len(stored)
    written = launch(
        body,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in stored],
        grid=(tiling.blocks,),
        in_specs=[
            pl.BlockSpec((None, 3, per_block), lambda i: (i, 0, 0), memory_space=pltpu.SMEM),
            [pl.BlockSpec(tile, lambda i: (i, 0))] * len(planes),
            in_hbm,
        ],
        out_specs=in_hbm,
        scratch_shapes=[
            buffers,
            [pltpu.SemaphoreType.DMA((per_block,))] * len(stored),
            list(map(staging, originals, axes)),
        ],
        input_output_aliases={1 + len(planes) + k: k for k in range(len(stored))},
        parallel=False,
        name="cache",
        interpret=interpret,
    )(_plan(slots, cache.shape[0], tiling), planes, stored)
    new = [(x.T if axis else x)[: cache.shape[0]] for x, axis in zip(written, axes, strict=True)]
    return new[0], None if scales is None else new[1]


def _plan(slots: jax.Array, slot_count: int, tiling: CacheTiling) -> jax.Array:
    """[blocks, 3, tokens]: the slots, and their leaders among tiles of rows and tiles of lanes."""
    missing = tiling.blocks * tiling.tokens_per_block - slots.size
    slots = jnp.where((slots >= 0) & (slots < slot_count), slots, -1)
    slots = jnp.pad(slots, (0, missing), constant_values=-1).reshape(tiling.blocks, -1)

    def leaders(slots_per_tile: int) -> jax.Array:
        tiles = slots & -slots_per_tile
        first = lax.argmax(tiles[:, :, None] == tiles[:, None, :], 2, jnp.int32)
        return jnp.where(slots >= 0, first, -1)

    return jnp.stack([slots, leaders(_BYTE_ROWS), leaders(TPU_LANES)], axis=1)


def _padded(x: jax.Array, *multiples: int) -> jax.Array:
    missing = [round_up(n, multiple) - n for n, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, [(0, n) for n in missing]) if any(missing) else x
