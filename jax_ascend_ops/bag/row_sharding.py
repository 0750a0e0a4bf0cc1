"""EmbeddingBag inside `shard_map`, for a table whose rows are sharded over mesh axes.

Each device runs the forward pass on its shard with `partial=True`. An index outside the shard then
names another device's row: it is not padding and not an error, and it adds nothing. Sums stay in
float32, and means are not yet divided. The gradient operators already treat an out-of-range index
in that way, so the table's gradient needs no communication.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.bag.bags import NO_POSITION, Bags, in_table
from jax_ascend_ops.bag.options import Options
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.division import divide
from jax_ascend_ops.core.indexing import int32
from jax_ascend_ops.core.types import Extent

# Local indices that name no row of the shard.
_PADDING, _ON_ANOTHER_DEVICE = -1, -2


def to_local_indices(bags: Bags, local_rows: Extent, options: Options) -> tuple[Bags, Options]:
    """The same bags, with indices counted from the first row of this device's shard."""
    rows = bags.indices - lax.axis_index(options.table_axes) * int32(local_rows)
    rows = jnp.where(in_table(rows, local_rows) & (bags.indices >= 0), rows, _ON_ANOTHER_DEVICE)
    if options.padding_idx is not None:
        rows = jnp.where(bags.indices == options.padding_idx, _PADDING, rows)
        options = options._replace(padding_idx=_PADDING)
    return bags._replace(indices=rows), options


def merge(
    partial: jax.Array, argmax: jax.Array | None, bags: Bags, options: Options, dtype: np.dtype
) -> tuple[jax.Array, jax.Array | None]:
    """Combines all devices' partial results into y and, in max mode, the argmax."""
    axes = options.table_axes
    if options.mode == "sum":
        return lax.psum(partial, axes).astype(dtype), None
    if options.mode == "mean":
        # The sizes are already equal on all devices. The pmax proves that to shard_map.
        sizes = lax.pmax(jnp.maximum(bags.sizes(options.padding_idx), 1), axes)
        return divide(lax.psum(partial, axes), sizes[:, None]).astype(dtype), None

    assert argmax is not None
    # A device reports NaN only if it came from the bag's first row, so it wins overall too.
    bits = floats.to_bits(lax.stop_gradient(partial))
    keys = floats.argmax_key(bits, dtype, nan_is_greatest=True)
    keys = jnp.where(argmax >= 0, keys, floats.lowest_sort_key(dtype))
    is_max = (argmax >= 0) & (keys == lax.pmax(keys, axes))
    first = lax.pmin(jnp.where(is_max, argmax, NO_POSITION), axes)
    y = _broadcast_from(axes, partial, argmax == first)
    return y, jnp.where(first == NO_POSITION, -1, first)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _broadcast_from(axes: tuple[str, ...], x: jax.Array, is_source: jax.Array) -> jax.Array:
    """Each element of x from the one device where `is_source`, or 0 if there is none.

    It sums bit patterns, because a sum of floats would lose -0 and subnormals.
    """
    return floats.from_bits(lax.psum(jnp.where(is_source, floats.to_bits(x), 0), axes), x.dtype)


@_broadcast_from.defjvp
def _broadcast_from_jvp(
    axes: tuple[str, ...],
    primals: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (x, is_source), (x_tangent, _) = primals, tangents
    return _broadcast_from(axes, x, is_source), lax.psum(jnp.where(is_source, x_tangent, 0), axes)


def nan_for_invalid_bags(
    y: jax.Array, bags: Bags, table_rows: Extent, options: Options
) -> jax.Array:
    """Sets y to NaN for each bag with an index that is in no device's shard."""
    is_invalid = bags.has_invalid_index(table_rows, options.padding_idx)[:, None]
    # As on one device, the valid rows of such a bag get a gradient from a sum, but not a maximum.
    if options.mode == "max":
        y = jnp.where(is_invalid, 0, y)
    return floats.nan_where(is_invalid, y)
