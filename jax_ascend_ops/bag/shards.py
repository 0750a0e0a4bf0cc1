"""The bag of a table whose rows are split over mesh axes, as one device sees it in `shard_map`.

The operator is called with `partial=True`. An index outside the table then names another device's
row: it counts as kept, and adds nothing. Sums stay in float32 and are not divided. The gradients
treat such an index that way already, so they need no exchange at all.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import NO_POSITION, Bags, classify
from jax_ascend_ops.bag.checks import Options
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.indexing import int32

_PADDING, _ELSEWHERE = -1, -2


def localise(bags: Bags, local_rows: Any, options: Options) -> tuple[Bags, Options]:
    """The same bags, with rows counted from this device's first."""
    rows = bags.indices - lax.axis_index(options.table_axes) * int32(local_rows)
    rows = jnp.where(classify(rows, local_rows, None)[0] & (bags.indices >= 0), rows, _ELSEWHERE)
    if options.padding_idx is not None:
        rows = jnp.where(bags.indices == options.padding_idx, _PADDING, rows)
        options = options._replace(padding_idx=_PADDING)
    return bags._replace(indices=rows), options


def merge(
    partial: jax.Array, winners: Any, bags: Bags, options: Options, dtype: Any
) -> tuple[jax.Array, Any]:
    """y and the winning positions, from those of each device."""
    axes = options.table_axes
    if options.mode != "max":
        if options.mode == "mean":
            # Alike on every device, which a reduction lets shard_map see.
            sizes = lax.pmax(jnp.maximum(bags.sizes(options.padding_idx), 1), axes)
            return floats.divide(lax.psum(partial, axes), sizes[:, None]).astype(dtype), None
        return lax.psum(partial, axes).astype(dtype), None

    # A NaN has won on a device only if it stands in its bag's first row.
    ranks = floats.argmax_key(
        floats.to_bits(lax.stop_gradient(partial)), dtype, nan_is_greatest=True
    )
    ranks = jnp.where(winners >= 0, ranks, floats.lowest_sort_key(dtype))
    is_best = (winners >= 0) & (ranks == lax.pmax(ranks, axes))
    first = lax.pmin(jnp.where(is_best, winners, NO_POSITION), axes)
    return _from_owner(axes, partial, winners == first), jnp.where(first == NO_POSITION, -1, first)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _from_owner(axes: tuple[str, ...], x: jax.Array, is_owner: jax.Array) -> jax.Array:
    """Sums bits, as a sum of floats would lose -0 and subnormals."""
    return floats.from_bits(lax.psum(jnp.where(is_owner, floats.to_bits(x), 0), axes), x.dtype)


@_from_owner.defjvp
def _from_owner_jvp(axes: tuple[str, ...], primals: Any, tangents: Any) -> Any:
    return _from_owner(axes, *primals), lax.psum(jnp.where(primals[1], tangents[0], 0), axes)


def spoil_bad_bags(y: jax.Array, bags: Bags, table_rows: Any, mode: str) -> jax.Array:
    """NaN for each bag with an index that no device holds."""
    return jnp.where(
        bags.spoiled(table_rows)[:, None], jnp.nan if mode == "max" else y + jnp.nan, y
    )
