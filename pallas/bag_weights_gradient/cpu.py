"""The gradient of the per-sample weights on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.cpu import loops, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.bag_weights_gradient.tiling import CpuDotTiling
from jax_ascend_ops.pallas.tiling import ceil_div


def dot_rows(
    tiling: CpuDotTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array | None,
    cotangent: jax.Array,
    *,
    padding_idx: int | None,
) -> jax.Array:
    """`cotangent[bag of j] · table[indices[j]]` where position j is kept, and 0 elsewhere.

    The operands are those of the forward pass, and the cotangent [B, D]. The result is [N], of the
    table's dtype.
    """
    tiles, size, bags = tiling.tiles, indices.size, len(cotangent)
    sum_dtype = np.float64 if table.dtype == np.float64 else np.float32

    def body(block: jax.Array, operand_refs: Any, out_ref: Any) -> None:
        table_ref, indices_ref, bounds_ref, cotangent_ref = operand_refs
        bounds = Bounds(bounds_ref, bags, size)

        def dot(position: jax.Array, bag: jax.Array) -> None:
            index = indices_ref[position]
            coming = indices_ref[loops.clamp(position + tiling.prefetch_rows, size)]

            def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
                rows.prefetch(tiles, table_ref, loops.clamp(coming, len(table)), tile)
                row = rows.load(tiles, table_ref, loops.clamp(index, len(table)), tile)
                weights = rows.load(tiles, cotangent_ref, loops.clamp(bag, bags), tile)
                products = row.astype(sum_dtype) * weights.astype(sum_dtype)
                return total + rows.without_repeats(tiles, tile, products).sum()

            total = loops.fold(0, tiles.count, add_tile, jnp.zeros((), sum_dtype))
            is_kept = bounds.is_bag(bag) & (index >= 0) & (index < len(table))
            if padding_idx is not None:
                is_kept &= index != padding_idx
            out_ref[position] = jnp.where(is_kept, total, 0).astype(out_ref.dtype)

        bounds.for_each_position(*loops.span(block, tiling.positions_per_block, size), dot)

    return launch(
        [Stage(body, range(ceil_div(size, tiling.positions_per_block)))],
        name="bag_weights_gradient",
        threads=tiling.threads,
        inputs=[(table, View.flat(indices), bounds, cotangent)],
        outputs=[jax.ShapeDtypeStruct((size,), table.dtype)],
    )[0]
