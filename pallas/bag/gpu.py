"""EmbeddingBag's forward pass on a GPU.

Each block takes one bag and one tile of columns. It loads the bag's rows straight into registers,
several at a time, and pools them in position order.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import row_layout
from jax_ascend_ops.pallas.bag.arithmetic import Pooling, State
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
    rows, width = table.shape
    num_bags = bounds.shape[0] - 1
    column_tiles = np.int32(width // tiling.columns)
    in_flight = np.int32(tiling.rows_in_flight)
    layout = row_layout(tiling.columns, tiling.vector)

    def body(block: jax.Array, operand_refs: _Inputs, *out_refs: jax.Ref) -> None:
        table_ref, indices_ref, bounds_ref, weights_ref = operand_refs
        bag = lax.div(block, column_tiles)
        columns = pl.ds(lax.rem(block, column_tiles) * tiling.columns, tiling.columns)
        start, stop = bounds_ref[bag], bounds_ref[bag + 1]

        def load_row(index: jax.Array) -> jax.Array:
            row = jnp.minimum(jnp.maximum(index, 0), rows - 1)
            return plgpu.load(table_ref.at[row, columns], layout=layout, optimized=False)

        def add_rows(step: jax.Array, state: State) -> State:
            # There is no branch between the loads, so that all of them are in flight together.
            # Loads past the end of the bag repeat its last row, which is in cache.
            positions = [start + step * in_flight + k for k in range(in_flight)]
            clamped = [jnp.minimum(position, stop - 1) for position in positions]
            step_indices = [indices_ref[position] for position in clamped]
            step_rows = [load_row(index) for index in step_indices]
            loads = zip(positions, clamped, step_indices, step_rows, strict=True)
            for position, at, index, row in loads:
                state = pooling.add(
                    state,
                    row.astype(jnp.float32),
                    index=index,
                    position=position,
                    weight=None if weights_ref is None else weights_ref[at],
                    in_bag=position < stop,
                )
            return pooling.compensate(state)

        def with_layout(x: jax.Array) -> jax.Array:
            return plgpu.layout_cast(x, layout) if x.ndim else x

        empty = jax.tree.map(with_layout, pooling.start(jnp.zeros(tiling.columns, jnp.float32)))
        steps = lax.div(stop - start + in_flight - 1, in_flight)
        state = lax.fori_loop(np.int32(0), steps, add_rows, empty)
        for out_ref, result in zip(out_refs, pooling.finish(state), strict=True):
            store_row(out_ref.at[bag, columns], result.astype(out_ref.dtype))

    out_type = [jax.ShapeDtypeStruct((num_bags, width), dtype) for dtype in out_dtypes]
    blocks = num_bags * int(column_tiles)
    kernel = launch(body, out_type, blocks=blocks, name="bag", interpret=interpret)
    return tuple(kernel((table, indices, bounds, weights)))
