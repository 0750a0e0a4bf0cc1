"""EmbeddingBag's forward pass on a TPU.

Each block takes consecutive bags and one tile of columns. The table stays in HBM, and the bags'
rows stream through a ring of DMA buffers. Indices and weights are copied to scalar memory one
window at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.bag.arithmetic import Pooling, State
from jax_ascend_ops.pallas.bag.tiling import TpuBagTiling
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.tiling import ceil_div, round_up


class _Sources(NamedTuple):
    """The operands that stay in HBM.

    Attributes:
        last_rows: The table's final rows, if they are too few for a whole copy, padded to one.
        per_index: The indices, and then any weights. Each is [windows, 1, window].
    """

    table: jax.Ref
    last_rows: jax.Ref | None
    per_index: Sequence[jax.Ref]


class _Buffers(NamedTuple):
    """Scratch memory: the ring of rows, a DMA semaphore for each slot, and two windows in SMEM."""

    ring: jax.Ref
    semaphores: jax.Ref
    per_index: Sequence[jax.Ref]


class _RowStream:
    """The rows of successive positions, each copied `rows_in_flight` positions ahead of its use."""

    def __init__(self, tiling: TpuBagTiling, sources: _Sources, buffers: _Buffers) -> None:
        self._tiling, self._sources, self._buffers = tiling, sources, buffers
        self._columns = pl.ds(
            pl.multiple_of(pl.program_id(1) * tiling.columns, tiling.columns), tiling.columns
        )

    def index_and_weight(self, position: jax.Array) -> list[jax.Array]:
        """The index at `position`, and its weight if there are weights."""
        window, within = _divmod(position, self._tiling.window)
        return [buffer[window & 1, 0, within] for buffer in self._buffers.per_index]

    def request(self, position: jax.Array, *, is_first: jax.Array | bool) -> None:
        """Starts the copy of the row at `position`. Positions must come in order."""
        window, within = _divmod(position, self._tiling.window)

        @pl.when(is_first | (within == 0))
        def _() -> None:
            for source, buffer in zip(
                self._sources.per_index, self._buffers.per_index, strict=True
            ):
                pltpu.sync_copy(source.at[window], buffer.at[window & 1])

        table, last_rows, _ = self._sources
        group = self._tiling.rows_per_copy
        first = _divmod(self._row_number(position), group)[0] * group
        if last_rows is None:
            self._copy(table, first, position).start()
            return
        last_start = table.shape[0] // group * group
        if last_start:
            pl.when(first < last_start)(lambda: self._copy(table, first, position).start())
        pl.when(first >= last_start)(lambda: self._copy(last_rows, 0, position).start())

    def receive(self, position: jax.Array) -> jax.Array:
        """Waits for the row at `position`, and returns it as float32 [1, columns]."""
        table, last_rows, _ = self._sources
        self._copy(table if last_rows is None else last_rows, 0, position).wait()
        rows = self._buffers.ring[self._slot(position)].astype(jnp.float32)
        if self._tiling.rows_per_copy == 1:
            return rows
        # Select the wanted row with an integer sum, which preserves -0, NaN and subnormals.
        wanted = _divmod(self._row_number(position), self._tiling.rows_per_copy)[1]
        is_wanted = lax.broadcasted_iota(jnp.int32, rows.shape, 0) == wanted
        bits = jnp.where(is_wanted, lax.bitcast_convert_type(rows, jnp.int32), 0)
        return lax.bitcast_convert_type(bits.sum(0, jnp.int32, keepdims=True), jnp.float32)

    def _row_number(self, position: jax.Array) -> jax.Array:
        return jnp.clip(self.index_and_weight(position)[0], 0, self._sources.table.shape[0] - 1)

    def _slot(self, position: jax.Array) -> jax.Array:
        return _divmod(position, self._tiling.rows_in_flight)[1]

    def _copy(self, source: jax.Ref, first_row: jax.Array | int, position: jax.Array) -> Any:
        group, slot = self._tiling.rows_per_copy, self._slot(position)
        return pltpu.make_async_copy(
            source.at[pl.ds(pl.multiple_of(jnp.int32(first_row), group), group), self._columns],
            self._buffers.ring.at[slot],
            self._buffers.semaphores.at[slot],
        )


def _divmod(x: jax.Array, power_of_two: int) -> tuple[jax.Array, jax.Array]:
    return x >> (power_of_two.bit_length() - 1), x & (power_of_two - 1)


def pool_bags(
    pooling: Pooling[State],
    out_dtypes: Sequence[np.dtype],
    tiling: TpuBagTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array,
    weights: jax.Array | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    """Pools `table[indices[bounds[b] : bounds[b + 1]]]` for each bag b.

    Args:
        table: [V, D].
        indices: int32 [N]. They may be outside the table.
        bounds: int32 [B + 1], non-decreasing and within [0, N].
        weights: float32 [N], or None.

    Returns:
        An array [B, D] for each of `out_dtypes`.
    """
    bags, width = bounds.shape[0] - 1, table.shape[1]
    per_block, in_flight = tiling.bags_per_block, tiling.rows_in_flight
    blocks = ceil_div(bags, per_block)
    tile = (per_block, tiling.columns)
    zeros = jax.ShapeDtypeStruct((1, tiling.columns), jnp.float32)
    results = jax.eval_shape(lambda row: pooling.finish(pooling.start(row)), zeros)

    def body(bounds_ref: jax.Ref, sources: _Sources, *outputs_and_scratch: Any) -> None:
        *out_refs, buffers, result_refs = outputs_and_scratch
        stream = _RowStream(tiling, sources, buffers)
        first, stop = bounds_ref[0, 0], bounds_ref[0, per_block]

        @pl.loop(first, jnp.minimum(first + in_flight, stop))
        def _(position: jax.Array) -> None:
            stream.request(position, is_first=position == first)

        def add_row(position: jax.Array, state: State) -> State:
            index, *weight = stream.index_and_weight(position)
            row = stream.receive(position)
            ahead = position + in_flight
            pl.when(ahead < stop)(lambda: stream.request(ahead, is_first=False))
            state = pooling.add(
                state,
                row,
                index=index,
                position=position,
                weight=weight[0] if weight else None,
                in_bag=True,
            )
            return pooling.compensate(state)

        @pl.loop(np.int32(0), np.int32(per_block))
        def _(bag: jax.Array) -> None:
            empty = pooling.start(jnp.zeros(zeros.shape, zeros.dtype))
            state = lax.fori_loop(bounds_ref[0, bag], bounds_ref[0, bag + 1], add_row, empty)
            for result_ref, result in zip(result_refs, pooling.finish(state), strict=True):
                result_ref[pl.ds(bag, 1)] = result

        # Only 32-bit rows can be stored one at a time, so the whole block is cast at the end.
        for out_ref, result_ref in zip(out_refs, result_refs, strict=True):
            out_ref[...] = result_ref[...].astype(out_ref.dtype)

    per_index = [_in_windows(x, tiling.window) for x in (indices, weights) if x is not None]
    sources = _Sources._make((table, _last_rows(table, tiling.rows_per_copy), per_index))
    buffers = _Buffers(
        ring=pltpu.VMEM((in_flight, tiling.rows_per_copy, tiling.columns), table.dtype),
        semaphores=pltpu.SemaphoreType.DMA((in_flight,)),
        per_index=[pltpu.SMEM((2, 1, tiling.window), x.dtype) for x in per_index],
    )
    bounds_spec = pl.BlockSpec(
        (None, 1, per_block + 1), lambda i, j: (i, 0, 0), memory_space=pltpu.SMEM
    )
    outputs = launch(
        body,
        [jax.ShapeDtypeStruct((bags, width), dtype) for dtype in out_dtypes],
        grid=(blocks, width // tiling.columns),
        in_specs=[bounds_spec, jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), sources)],
        out_specs=[pl.BlockSpec(tile, lambda i, j: (i, j))] * len(out_dtypes),
        scratch_shapes=[buffers, [pltpu.VMEM(tile, result.dtype) for result in results]],
        parallel=True,
        name="bag",
        interpret=interpret,
    )(_bounds_by_block(bounds, blocks, per_block), sources)
    return tuple(outputs)


def _bounds_by_block(bounds: jax.Array, blocks: int, per_block: int) -> jax.Array:
    """Each block's bounds, [blocks, 1, per_block + 1]. The last is padded with empty bags."""
    padded = jnp.pad(bounds, (0, blocks * per_block + 1 - bounds.size), mode="edge")
    starts = padded[:-1].reshape(blocks, 1, per_block)
    return jnp.concatenate([starts, padded[per_block::per_block, None, None]], axis=2)


def _in_windows(x: jax.Array, window: int) -> jax.Array:
    return jnp.pad(x, (0, round_up(x.size, window) - x.size)).reshape(-1, 1, window)


def _last_rows(table: jax.Array, group: int) -> jax.Array | None:
    """The rows after the last whole group, padded to a group, so that no DMA is out of bounds."""
    extra = table.shape[0] % group
    return jnp.pad(table[-extra:], ((0, group - extra), (0, 0))) if extra else None
