"""The gradient of the per-sample weights on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.pallas.backends.cpu import loops, rows
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View, launch
from jax_ascend_ops.pallas.backends.cpu.ragged import Bounds
from jax_ascend_ops.pallas.bag_weights_gradient.tiling import CpuDotTiling
from jax_ascend_ops.pallas.tiling import ceil_div

# The table, the flattened indices, any bounds, and the cotangent.
_Inputs = tuple[jax.Ref, jax.Ref, jax.Ref | None, jax.Ref]


def dot_rows(
    tiling: CpuDotTiling,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array | None,
    cotangent: jax.Array,
    *,
    padding_idx: int | None,
) -> jax.Array:
    """`cotangent[bag of j] · table[indices[j]]` for each position j, as [N] in `cotangent`'s dtype.

    It is 0 for padding, for an index outside the table, and for a position that is in no bag.
    `cotangent` is [B, D], and the other operands are as for the forward pass.
    """
    tiles, size, bags = tiling.tiles, indices.size, len(cotangent)
    sum_dtype = np.float64 if table.dtype == np.float64 else np.float32

    def body(block: jax.Array, operand_refs: _Inputs, out_ref: jax.Ref) -> None:
        table_ref, indices_ref, bounds_ref, cotangent_ref = operand_refs
        bounds = Bounds(bounds_ref, bags, size)

        def dot(position: jax.Array, bag: jax.Array) -> None:
            index = indices_ref[position]
            upcoming = indices_ref[loops.clamp(position + tiling.prefetch_rows, size)]

            def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
                rows.prefetch(tiles, table_ref, loops.clamp(upcoming, len(table)), tile)
                row = rows.load(tiles, table_ref, loops.clamp(index, len(table)), tile)
                cotangent_row = rows.load(tiles, cotangent_ref, loops.clamp(bag, bags), tile)
                products = row.astype(sum_dtype) * cotangent_row.astype(sum_dtype)
                return total + rows.without_repeats(tiles, tile, products).sum()

            total = loops.fold(0, tiles.count, add_tile, jnp.zeros((), sum_dtype))
            is_pooled = bounds.is_bag(bag) & (index >= 0) & (index < len(table))
            if padding_idx is not None:
                is_pooled &= index != padding_idx
            out_ref[position] = jnp.where(is_pooled, total, 0).astype(out_ref.dtype)

        bounds.for_each_position(*loops.span(block, tiling.positions_per_block, size), dot)

    return launch(
        [Stage(body, range(ceil_div(size, tiling.positions_per_block)))],
        name="bag_weights_gradient",
        threads=tiling.threads,
        inputs=[(table, View.flat(indices), bounds, cotangent)],
        outputs=[jax.ShapeDtypeStruct((size,), cotangent.dtype)],
    )[0]
