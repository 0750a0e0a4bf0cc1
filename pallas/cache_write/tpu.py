"""The cache write on a TPU.

A DMA moves whole tiles of the cache, and one tile holds many slots. So a block of tokens reads each
tile that it touches once, merges all its tokens into it, and writes it back once. The first token
of the block that falls in a tile is that tile's leader, and the tile is held in the leader's
buffer. Blocks run in order and wait for their writes, so none reads a stale tile.

If an array's rows are not a multiple of 128 long, XLA stores it with the slots along the lanes. The
kernel receives such an array transposed, which then moves no data.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.backends.tpu.tiling import TPU_LANES
from jax_ascend_ops.pallas.cache_write.arithmetic import Quantising
from jax_ascend_ops.pallas.cache_write.tiling import WriteTiling
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.tiling import round_up

_BYTE_ROWS = 32  # Rows in a tile of a one-byte dtype.


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The tiles of one array, the codes or the scales, that a block of tokens touches.

    Attributes:
        stored: The whole array, in HBM.
        buffers: A tile for each token. Only the leaders' are used.
        semaphores: A DMA semaphore for each buffer.
        staging: The new values, with the tokens along `axis`.
        axis: The axis of `stored` that runs over the slots: 1 if it is transposed, and else 0.
        routes: This block's part of `_routes`.
    """

    stored: jax.Ref
    buffers: jax.Ref
    semaphores: jax.Ref
    staging: jax.Ref
    axis: int
    routes: jax.Ref

    @property
    def _slots_per_tile(self) -> int:
        return self.buffers.shape[1 + self.axis]

    def _slot(self, token: jax.Array) -> jax.Array:
        return self.routes[0, token]

    def _leader(self, token: jax.Array) -> jax.Array:
        return self.routes[1 + self.axis, token]

    def transfer(self, step: Literal["start", "wait"], *, to_buffers: bool) -> None:
        """Starts, or waits for, the copy of each leader's tile to or from its buffer."""

        @pl.loop(np.int32(0), np.int32(self.buffers.shape[0]))
        def _(token: jax.Array) -> None:
            @pl.when(self._leader(token) == token)
            def _() -> None:
                size = self._slots_per_tile
                span = pl.ds(pl.multiple_of(self._slot(token) & -size, size), size)
                tile = self.stored.at[:, span] if self.axis else self.stored.at[span]
                buffer = self.buffers.at[token]
                source, destination = (tile, buffer) if to_buffers else (buffer, tile)
                copy = pltpu.make_async_copy(source, destination, self.semaphores.at[token])
                if step == "start":
                    copy.start()
                else:
                    copy.wait()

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
            # Select the token's column with a mask, because lanes cannot be sliced dynamically.
            staged = self.staging[: round_up(width, 8)]
            is_token = lax.broadcasted_iota(jnp.int32, staged.shape, 1) == token
            return jnp.where(is_token, staged, 0).sum(1, jnp.int32, keepdims=True)[:width]

        @pl.loop(np.int32(0), np.int32(self.buffers.shape[0]))
        def _(token: jax.Array) -> None:
            leader = self._leader(token)

            @pl.when(leader >= 0)
            def _() -> None:
                tile = self.buffers[leader]
                slot_index, column = (
                    lax.broadcasted_iota(jnp.int32, tile.shape, axis)
                    for axis in (self.axis, 1 - self.axis)
                )
                is_slot = slot_index == self._slot(token) & (self._slots_per_tile - 1)
                is_new = is_slot & (column < count)
                if tile.dtype == jnp.float32:
                    value = lax.bitcast_convert_type(new_bits(token), jnp.float32)
                    self.buffers[leader] = jnp.where(is_new, value, tile)
                else:
                    merged = jnp.where(is_new, new_bits(token), tile.astype(jnp.int32))
                    self.buffers[leader] = merged.astype(tile.dtype)


def write_rows(
    quantising: Quantising,
    tiling: WriteTiling,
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
    group_bytes = quantising.group // len(planes) if quantising.group else row_bytes
    groups = row_bytes // group_bytes
    arrays_to_write = [cache] if scales is None else [cache, scales]
    axes = [int(x.shape[1] % TPU_LANES != 0) for x in arrays_to_write]
    stored, buffers = [], []
    for x, axis in zip(arrays_to_write, axes, strict=True):
        padded = _padded(x, TPU_LANES, 1)
        stored.append(padded.T if axis else padded)
        shape = (x.shape[1], TPU_LANES) if axis else (_BYTE_ROWS, x.shape[1])
        buffers.append(pltpu.VMEM((per_block, *shape), x.dtype))
    load_dtype = jnp.float32 if planes[0].dtype == jnp.float16 else planes[0].dtype
    planes = [_padded(plane.astype(load_dtype), 1, TPU_LANES) for plane in planes]
    tile = (per_block, planes[0].shape[1])

    def quantise(plane_refs: Sequence[jax.Ref]) -> list[jax.Array]:
        """The codes and the scales, each int32 with one row for each token."""
        keys = [ref[...].astype(jnp.float32) for ref in plane_refs]
        sizes = functools.reduce(jnp.maximum, map(quantising.magnitude_bits, keys))
        column = lax.broadcasted_iota(jnp.int32, tile, 1)
        new_scales = factors = jnp.zeros(tile, jnp.int32)
        for number in range(groups):
            in_group = (column >= number * group_bytes) & (column < (number + 1) * group_bytes)
            amax = jnp.where(in_group, sizes, 0).max(1, keepdims=True)
            scale, factor = quantising.scale_and_factor(amax)
            new_scales = jnp.where(column == number, scale, new_scales)
            factors = jnp.where(in_group, factor, factors)
        codes = [quantising.codes(x, factors) << 4 * k for k, x in enumerate(keys)]
        return [functools.reduce(jnp.bitwise_or, codes), new_scales]

    def body(
        routes: jax.Ref,
        plane_refs: Sequence[jax.Ref],
        _aliased_inputs: Sequence[jax.Ref],
        *refs: Any,
    ) -> None:
        # Pallas passes each output on its own, and then the three lists of scratch.
        *stored_refs, buffer_refs, semaphores, staging = refs
        parts = zip(stored_refs, buffer_refs, semaphores, staging, axes, strict=True)
        arrays = [_Tiles(*each, routes) for each in parts]
        for tiles in arrays:
            tiles.transfer("start", to_buffers=True)
        quantised, counts = quantise(plane_refs), (row_bytes, groups)
        for tiles, new, count in zip(arrays, quantised, counts, strict=False):
            tiles.transfer("wait", to_buffers=True)
            tiles.merge(new, count)
            tiles.transfer("start", to_buffers=False)
        for tiles in arrays:
            tiles.transfer("wait", to_buffers=False)

    def staging_buffer(x: jax.Array, axis: int) -> object:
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
            list(map(staging_buffer, arrays_to_write, axes)),
        ],
        input_output_aliases={1 + len(planes) + k: k for k in range(len(stored))},
        parallel=False,
        name="cache",
        interpret=interpret,
    )(_routes(slots, cache.shape[0], tiling), planes, stored)
    new = [(x.T if axis else x)[: cache.shape[0]] for x, axis in zip(written, axes, strict=True)]
    return new[0], None if scales is None else new[1]


def _routes(slots: jax.Array, slot_count: int, tiling: WriteTiling) -> jax.Array:
    """int32 [blocks, 3, tokens], which says where each token goes, or is -1 if it is skipped.

    The three rows are its slot, its leader in an array with the slots along the rows, and its
    leader in a transposed array.
    """
    missing = tiling.blocks * tiling.tokens_per_block - slots.size
    slots = jnp.where((slots >= 0) & (slots < slot_count), slots, -1)
    slots = jnp.pad(slots, (0, missing), constant_values=-1).reshape(tiling.blocks, -1)

    def leaders(slots_per_tile: int) -> jax.Array:
        tiles = slots & -slots_per_tile
        first = lax.argmax(tiles[:, :, None] == tiles[:, None, :], 2, jnp.int32)
        return jnp.where(slots >= 0, first, -1)

    return jnp.stack([slots, leaders(_BYTE_ROWS), leaders(TPU_LANES)], axis=1)


def _padded(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads each axis with zeros to its multiple."""
    missing = [round_up(n, multiple) - n for n, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, [(0, n) for n in missing]) if any(missing) else x
