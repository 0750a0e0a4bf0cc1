"""EmbeddingBag, its gradients and `embedding_renorm` in plain jnp, written from the formulas.

Everything else is checked against these functions, so they share only `core`'s helpers with it:
they read the fields of `Bags` and call none of its methods.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ops import segment_max, segment_min, segment_sum

from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.options import Mode
from jax_ascend_ops.bag.packing import Packing
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.division import divide
from jax_ascend_ops.core.indexing import clamp, int32, iota, take
from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.core.types import Extent


def bounds(offsets: jax.Array, end: jax.Array, *, append_end: bool) -> jax.Array:
    """bounds[b] = min(max(0, offsets[0], ..., offsets[b]), end), and then `end` if asked for."""
    starts = jnp.minimum(lax.cummax(jnp.maximum(offsets, 0)), end)
    return jnp.append(starts, end) if append_end else starts


class _Positions(NamedTuple):
    """What is known about each position. All arrays are [N]."""

    num_bags: Extent
    bag: jax.Array  # Outside [0, B) for a position that is in no bag.
    row: jax.Array
    is_kept: jax.Array  # It is in a bag and is not padding.
    is_pooled: jax.Array  # It is kept and its row is in the table.

    @classmethod
    def of(cls, bags: Bags, table_rows: Extent, padding_idx: int | None) -> "_Positions":
        row = bags.indices.reshape(-1)
        if bags.bounds is None:
            num_bags = bags.indices.shape[0]
            bag = jnp.broadcast_to(iota(num_bags)[:, None], bags.indices.shape).reshape(-1)
        else:
            num_bags = bags.bounds.shape[0] - 1
            bags_starting_at = _by_segment(
                segment_sum, jnp.ones_like(bags.bounds), bags.bounds, row.shape[0]
            )
            bag = jnp.cumsum(bags_starting_at, dtype=jnp.int32) - 1
        is_kept = (bag >= 0) & (bag < int32(num_bags))
        if padding_idx is not None:
            is_kept &= row != padding_idx
        return cls(num_bags, bag, row, is_kept, is_kept & (row >= 0) & (row < int32(table_rows)))

    def count_by_bag(self, flags: jax.Array) -> jax.Array:
        """int32 [B, 1]: how many of each bag's flags are set."""
        return _by_segment(segment_sum, flags.astype(jnp.int32), self.bag, self.num_bags)[:, None]

    def frequency(self, table_rows: Extent) -> jax.Array:
        """int32 [N, 1]: how often each position's row occurs in all bags, and at least 1."""
        by_row = _by_segment(segment_sum, self.is_pooled.astype(jnp.int32), self.row, table_rows)
        return jnp.maximum(_take(by_row, self.row), 1)[:, None]

    def mask(self, values: jax.Array) -> jax.Array:
        """`values` [N, k], with zeros at the positions that are not pooled."""
        return jnp.where(self.is_pooled[:, None], values, 0)


def _take(source: jax.Array, rows: jax.Array) -> jax.Array:
    return take(source, clamp(rows, source.shape[0]))


def _by_segment(
    reduce: Callable[..., jax.Array], values: jax.Array, segment_ids: jax.Array, count: Extent
) -> jax.Array:
    """A segment reduction. Ids outside [0, count) go to a spare segment, to satisfy `checkify`."""
    is_segment = (segment_ids >= 0) & (segment_ids < int32(count))
    return reduce(values, jnp.where(is_segment, segment_ids, int32(count)), count + 1)[:count]


def _widen(x: jax.Array) -> jax.Array:
    """Apply it before a gather, so that the gather's transpose accumulates in float32 too."""
    return x.astype(floats.accumulator_dtype(x.dtype))


def _dequantise(rows: jax.Array, bits: int) -> jax.Array:
    """uint8 [N, bytes] to float32 [N, D]: code · scale + bias, which end each row in that order."""
    dtype = jnp.dtype(jnp.float32 if bits == 8 else jnp.float16)
    size = rows.shape[1] - 2 * dtype.itemsize
    scale, bias = (
        floats.bitcast(rows[:, at : at + dtype.itemsize], dtype).astype(jnp.float32)
        for at in (size, size + dtype.itemsize)
    )
    first_bits = iota(size * (8 // bits)) * bits
    codes = (rows[:, first_bits // 8].astype(jnp.int32) >> first_bits[None] % 8) % 2**bits
    return codes.astype(jnp.float32) * scale[:, None] + bias[:, None]


def pool(
    table: jax.Array,
    bags: Bags,
    *,
    mode: Mode,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    find_argmax: bool,
    partial: bool = False,
    table_is_computed: bool = False,
    packing: Packing | None = None,
    unrounded: bool = False,
    features: int = 1,
) -> tuple[jax.Array, jax.Array | None]:
    """y [B, D], and with `find_argmax` the position of each maximum, or -1 if there is none."""
    at = _Positions.of(bags, table.shape[0], padding_idx)
    if packing is None:
        rows = _take(_widen(table), at.row)
    else:
        rows = _dequantise(_take(table, at.row), packing.bits)
    dtype = rows.dtype if packing or unrounded or (partial and mode != "max") else table.dtype
    if is_empty(at.num_bags, rows.shape[1]):
        y = jnp.zeros_like(table, dtype, shape=(at.num_bags, rows.shape[1]))
        return y, y.astype(jnp.int32) if find_argmax else None

    rows = at.mask(rows)
    if scale_grad_by_freq:
        rows = _divide_derivative(rows, at.frequency(table.shape[0]).astype(rows.dtype))
    # In a shard of the table, an index that is out of range belongs to another device.
    is_invalid = (at.count_by_bag(at.is_kept & ~at.is_pooled) > 0) & (not partial)

    argmax = None
    if mode == "max":
        argmax = jnp.where(is_invalid, -1, _argmax(lax.stop_gradient(rows), at))
        y = jnp.zeros_like(rows, shape=argmax.shape)
        if not is_empty(*rows.shape):
            y = jnp.where(argmax >= 0, rows[jnp.maximum(argmax, 0), iota(rows.shape[1])], 0)
    else:
        if bags.weights is not None:
            rows *= at.mask(_widen(bags.weights).reshape(-1)[:, None])
        y = _by_segment(segment_sum, rows, at.bag, at.num_bags)
        if mode == "mean" and not partial:
            y = divide(y, jnp.maximum(at.count_by_bag(at.is_kept), 1))
    y = floats.nan_where(is_invalid, y)
    if features > 1:
        y = jnp.concatenate(jnp.split(y, features), axis=1).reshape(y.shape)
    return y.astype(dtype), argmax if find_argmax else None


def _argmax(rows: jax.Array, at: _Positions) -> jax.Array:
    """[B, D]: the first position of each maximum. A NaN counts only in a bag's first kept row."""
    positions, none = iota(rows.shape[0]), int32(rows.shape[0])
    first_kept = _by_segment(
        segment_min, jnp.where(at.is_kept, positions, none), at.bag, at.num_bags
    )
    is_first = positions == _take(first_kept, at.bag)
    # Integer keys, because XLA would compare subnormals as zeros.
    keys = floats.argmax_key(floats.to_bits(rows), rows.dtype, nan_is_greatest=is_first[:, None])
    lowest = floats.lowest_sort_key(rows.dtype)
    keys = jnp.where(at.is_pooled[:, None], keys, lowest)
    is_max = (keys == _take(_by_segment(segment_max, keys, at.bag, at.num_bags), at.bag)) & (
        keys > lowest
    )
    argmax = _by_segment(
        segment_min, jnp.where(is_max, positions[:, None], none), at.bag, at.num_bags
    )
    return jnp.where(argmax < none, argmax, -1)


@jax.custom_jvp
def _divide_derivative(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Returns x, but with a derivative of 1 / divisor."""
    return x


_divide_derivative.defjvps(lambda tangent, _, x, divisor: tangent / divisor, None)


def dense_gradient(
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    *,
    table_rows: Extent,
    mode: Mode,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
) -> jax.Array:
    """[V, D]: row r is the sum of c[j] · cotangent[bag of j] over the positions j that name r.

    c[j] is the per-sample weight for a sum, 1 / (the bag's size) for a mean, and for a maximum
    whether j is the argmax.
    """
    at = _Positions.of(bags, table_rows, padding_idx)
    terms = _take(_widen(cotangent), at.bag)
    if bags.weights is not None:
        terms *= at.mask(_widen(bags.weights).reshape(-1)[:, None])
    if mode == "mean":
        terms /= jnp.maximum(_take(at.count_by_bag(at.is_kept), at.bag), 1).astype(terms.dtype)
    if argmax is not None:
        terms = jnp.where(_take(argmax, at.bag) == iota(terms.shape[0])[:, None], terms, 0)
    if scale_grad_by_freq:
        terms /= at.frequency(table_rows).astype(terms.dtype)
    return _by_segment(segment_sum, at.mask(terms), at.row, table_rows).astype(cotangent.dtype)


def sparse_gradient(
    cotangent: jax.Array,
    bags: Bags,
    argmax: jax.Array | None,
    *,
    table_rows: Extent,
    mode: Mode,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
) -> tuple[jax.Array, jax.Array]:
    """Each pooled row and its gradient, at the first position that names it; else V and zeros."""
    dense = dense_gradient(
        cotangent,
        bags,
        argmax,
        table_rows=table_rows,
        mode=mode,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )
    at = _Positions.of(bags, table_rows, padding_idx)
    positions = iota(at.row.shape[0])
    first_position = _by_segment(
        segment_min, positions, jnp.where(at.is_pooled, at.row, -1), table_rows
    )
    is_first = at.is_pooled & (_take(first_position, at.row) == positions)
    rows = jnp.where(is_first, at.row, int32(table_rows))
    return rows, jnp.where(is_first[:, None], _take(dense, at.row), 0)


def weights_gradient(
    table: jax.Array, bags: Bags, cotangent: jax.Array, *, padding_idx: int | None
) -> jax.Array:
    """cotangent[bag of j] · table[indices[j]] for each pooled position j, and 0 for the others."""
    at = _Positions.of(bags, table.shape[0], padding_idx)
    rows = at.mask(_take(_widen(table), at.row))
    cotangents = at.mask(_take(_widen(cotangent), at.bag))
    return (rows * cotangents).sum(1).astype(cotangent.dtype).reshape(bags.indices.shape)


def renorm(
    table: jax.Array, indices: jax.Array, max_norm: jax.Array, *, norm_type: float
) -> jax.Array:
    """Multiplies each indexed row whose norm exceeds `max_norm` by max_norm / (norm + 1e-7)."""
    # With s as a row's largest magnitude, nothing computed from x / s overflows or underflows.
    s = lax.stop_gradient(jnp.max(jnp.abs(_widen(table)), 1, initial=0, keepdims=True))
    s = jnp.where((s == 0) | jnp.isinf(s), 1, s)
    scaled = floats.divide(_widen(table), s)
    norms = jnp.linalg.norm(lax.stop_gradient(scaled), norm_type, axis=1, keepdims=True)
    factors = lax.stop_gradient(max_norm / (norms + 1e-7 / s))
    is_indexed = (
        _by_segment(segment_sum, jnp.ones_like(indices), indices, table.shape[0])[:, None] > 0
    )
    shrinks = is_indexed & (s * norms > max_norm)
    return jnp.where(shrinks, (scaled * jnp.where(shrinks, factors, 0)).astype(table.dtype), table)
