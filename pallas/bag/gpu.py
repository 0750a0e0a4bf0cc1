"""EmbeddingBag's forward pass on a GPU.

Each block takes one bag and one tile of columns. It loads the bag's rows straight into registers,
several at a time, and pools them in position order. Each byte of a quantised row holds up to four
elements. The k-th elements of all bytes form a plane, which is pooled like a row of its own.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import row_layout
from jax_ascend_ops.pallas.bag.arithmetic import Packing, Pooling, State
from jax_ascend_ops.pallas.bag.tiling import GpuBagTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row

# The table, the indices, the bounds and any weights.
_Inputs = tuple[jax.Ref, jax.Ref, jax.Ref, jax.Ref | None]


def pool_bags(
    pooling: Pooling[State],
    out_dtypes: Sequence[np.dtype],
    tiling: GpuBagTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array,
    weights: jax.Array | None,
    *,
    interpret: bool,
    packing: Packing | None = None,
) -> tuple[jax.Array, ...]:
    """Pools `table[indices[bounds[b] : bounds[b + 1]]]` for each bag b.

    Args:
        table: [V, D].
        indices: int32 [N]. They may be outside the table.
        bounds: int32 [B + 1], non-decreasing and within [0, N].
        weights: float32 [N], or None.
        packing: The format of a quantised table, which is uint8 [V, bytes].

    Returns:
        An array [B, D] for each of `out_dtypes`.
    """
    rows, width, planes = *table.shape, 1
    if packing is not None:
        width, planes = width - 2 * packing.scale_dtype.itemsize, packing.codes_per_byte
    num_bags = bounds.shape[0] - 1
    column_tiles = np.int32(width // tiling.columns)
    in_flight = np.int32(tiling.rows_in_flight)
    layout = row_layout(tiling.columns, tiling.vector)

    def body(block: jax.Array, operand_refs: _Inputs, *out_refs: jax.Ref) -> None:
        table_ref, indices_ref, bounds_ref, weights_ref = operand_refs
        bag = lax.div(block, column_tiles)
        first_column = lax.rem(block, column_tiles) * tiling.columns
        columns = pl.ds(first_column, tiling.columns)
        start, stop = bounds_ref[bag], bounds_ref[bag + 1]

        def load_planes(index: jax.Array) -> list[jax.Array]:
            row = jnp.minimum(jnp.maximum(index, 0), rows - 1)
            loaded = plgpu.load(table_ref.at[row, columns], layout=layout, optimized=False)
            if packing is None:
                return [loaded]
            dtype = packing.scale_dtype
            scale, bias = (
                _load_float(table_ref, row, at, dtype, loaded.shape)
                for at in (width, width + dtype.itemsize)
            )
            return packing.decode(loaded.astype(jnp.int32), scale, bias)

        def add_rows(step: jax.Array, states: list[State]) -> list[State]:
            # There is no branch between the loads, so that all of them are in flight together.
            # Loads past the end of the bag repeat its last row, which is in cache.
            positions = [start + step * in_flight + k for k in range(in_flight)]
            clamped = [jnp.minimum(position, stop - 1) for position in positions]
            step_indices = [indices_ref[position] for position in clamped]
            step_rows = [load_planes(index) for index in step_indices]
            loads = zip(positions, clamped, step_indices, step_rows, strict=True)
            for position, at, index, row in loads:
                add = functools.partial(
                    pooling.add,
                    index=index,
                    position=position,
                    weight=None if weights_ref is None else weights_ref[at],
                    in_bag=position < stop,
                )
                pairs = zip(states, row, strict=True)
                states = [add(state, plane.astype(jnp.float32)) for state, plane in pairs]
            return list(map(pooling.compensate, states))

        def with_layout(x: jax.Array) -> jax.Array:
            return plgpu.layout_cast(x, layout) if x.ndim else x

        empty = jax.tree.map(with_layout, pooling.start(jnp.zeros(tiling.columns, jnp.float32)))
        steps = lax.div(stop - start + in_flight - 1, in_flight)
        states = lax.fori_loop(np.int32(0), steps, add_rows, [empty] * planes)
        for plane, state in enumerate(states):
            out_columns = pl.ds(first_column + plane * width, tiling.columns)
            for out_ref, result in zip(out_refs, pooling.finish(state), strict=True):
                store_row(out_ref.at[bag, out_columns], result.astype(out_ref.dtype))

    out_type = [jax.ShapeDtypeStruct((num_bags, planes * width), dtype) for dtype in out_dtypes]
    blocks = num_bags * int(column_tiles)
    kernel = launch(body, out_type, blocks=blocks, name="bag", interpret=interpret)
    results = kernel((table, indices, bounds, weights))
    if planes == 1:
        return tuple(results)
    return tuple(y.reshape(num_bags, planes, width).mT.reshape(y.shape) for y in results)


def _load_float(
    table_ref: jax.Ref, row: jax.Array, first: int, dtype: np.dtype, shape: tuple[int, ...]
) -> jax.Array:
    """The little-endian float32 or float16 at byte `first` of a row, as float32 of `shape`."""
    pieces = [table_ref[row, first + k].astype(jnp.int32) << 8 * k for k in range(dtype.itemsize)]
    bits = functools.reduce(jnp.bitwise_or, pieces).astype(f"int{8 * dtype.itemsize}")
    # Mosaic GPU cannot bitcast a scalar.
    return lax.bitcast_convert_type(jnp.broadcast_to(bits, shape), dtype).astype(jnp.float32)
