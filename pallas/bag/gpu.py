"""Gathers the rows of each bag and pools them in registers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.backends.gpu.layouts import row_layout
from jax_ascend_ops.pallas.bag.arithmetic import Pooling
from jax_ascend_ops.pallas.bag.tiling import GpuBagTiling
from jax_ascend_ops.pallas.compat import pl, plgpu, store_row


def pool_bags(
    pooling: Pooling,
    out_dtypes: Sequence[Any],
    tiling: GpuBagTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array,
    scales: jax.Array | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    """Pools `table[indices[bounds[b] : bounds[b + 1]]]` for each bag b.

    Args:
        table: [V, D].
        indices: int32 [N], of any value.
        bounds: int32 [B + 1], not decreasing and within [0, N].
        scales: float32 [N], or None.

    Returns:
        An array [B, D] for each of `out_dtypes`.
    """
    rows, width = table.shape
    bags = bounds.shape[0] - 1
    column_tiles = np.int32(width // tiling.columns)
    depth = np.int32(tiling.rows_in_flight)
    layout = row_layout(tiling.columns, tiling.vector)

    def body(block: jax.Array, operand_refs: Any, *out_refs: Any) -> None:
        table_ref, indices_ref, bounds_ref, scales_ref = operand_refs
        bag = lax.div(block, column_tiles)
        columns = pl.ds(lax.rem(block, column_tiles) * tiling.columns, tiling.columns)
        start, stop = bounds_ref[bag], bounds_ref[bag + 1]

        def load_row(index: jax.Array) -> jax.Array:
            row = jnp.minimum(jnp.maximum(index, 0), rows - 1)
            return plgpu.load(table_ref.at[row, columns], layout=layout, optimized=False)

        def add_rows(step: jax.Array, state: Any) -> Any:
            # No branch stands between the loads, so all are in flight together. Those past the
            # end of the bag repeat its last row, which is in cache.
            positions = [start + step * depth + k for k in range(depth)]
            readable = [jnp.minimum(position, stop - 1) for position in positions]
            found = [indices_ref[position] for position in readable]
            loaded = [load_row(index) for index in found]
            for position, at, index, row in zip(positions, readable, found, loaded, strict=True):
                state = pooling.add(
                    state,
                    row.astype(jnp.float32),
                    index=index,
                    position=position,
                    weight=None if scales_ref is None else scales_ref[at],
                    in_bag=position < stop,
                )
            return pooling.compensate(state)

        def laid_out(x: jax.Array) -> jax.Array:
            return plgpu.layout_cast(x, layout) if x.ndim else x

        empty = jax.tree.map(laid_out, pooling.start(jnp.zeros(tiling.columns, jnp.float32)))
        steps = lax.div(stop - start + depth - 1, depth)
        state = lax.fori_loop(np.int32(0), steps, add_rows, empty)
        for out_ref, result in zip(out_refs, pooling.finish(state), strict=True):
            store_row(out_ref.at[bag, columns], result.astype(out_ref.dtype))

    out_type = [jax.ShapeDtypeStruct((bags, width), dtype) for dtype in out_dtypes]
    blocks = bags * int(column_tiles)
    kernel = launch(body, out_type, blocks=blocks, name="bag", interpret=interpret)
    return tuple(kernel((table, indices, bounds, scales)))
