"""Argument checks of `sparse_attention`, and its rule of `infer_shapes`."""

from typing import Any, NamedTuple

import numpy as np

from jax_ascend_ops.attention.cache import LatentCache
from jax_ascend_ops.core import inputs, shapes
from jax_ascend_ops.core.shapes import ANY_RANK, UNKNOWN
from jax_ascend_ops.core.types import Array, Extent, Shape
from jax_ascend_ops.indexer.checks import MAX_SLOTS, MAX_TOP_K, check_positive, check_range

_MAX_HEADS = _MAX_WIDTH = 2**16


def check_scale(scale: Any) -> float:
    if scale is None:
        raise TypeError("scale must be given, since no default suits every model; got None")
    array = inputs.as_array("scale", scale) if type(scale) is not float else np.float64(scale)
    if inputs.is_traced(array) or array.ndim or array.dtype.kind in "bc":
        raise TypeError(
            f"scale must be a real number that is known at trace time; got {scale!r}. For a "
            "learned scale, multiply q by it"
        )
    if not abs(float(array)) <= float(np.finfo(np.float32).max):
        raise ValueError(f"scale must be a finite float32; got {float(array)}")
    return float(array)


def key_shape(k: LatentCache) -> Shape:
    """The shape that the cache's keys would have as an array."""
    return k.num_blocks, k.block_size, 1, k.latent_dim + k.rope_dim


def check_value_dim(value_dim: object, k: object, has_values: bool) -> int | None:
    """The width of a value in the MLA form, or None where v has its own."""
    if value_dim is not None:
        return check_positive("value_dim", value_dim)
    if isinstance(k, LatentCache):
        return k.latent_dim
    if not has_values:
        raise ValueError("with v=None, value_dim must say how much of each key is its value")
    return None


class Shapes(NamedTuple):
    """The shapes of the arrays of `sparse_attention`, with None for one that is not given."""

    q: Shape
    k: Shape
    v: Shape | None
    indices: Shape
    block_table: Shape | None
    lengths: Shape | None
    query_lengths: Shape | None
    sinks: Shape | None


_RANKS = {"q": 4, "k": 4, "v": 4, "indices": 3, "block_table": 2}


def check_shapes(given: Shapes, value_dim: int | None) -> Shape:
    """Returns the shape of `out`. Extents may be unknown."""
    ranked = {
        name: shapes.with_rank(name, shape, _RANKS.get(name, 1))
        for name, shape in given._asdict().items()
        if shape is not None
    }

    def common(what: str, **axes: int) -> Extent:
        names = [name for name in axes if name in ranked]
        extents = [ranked[name][axes[name]] for name in names]
        return shapes.common_extent(f"the {what} of {', '.join(names)}", *extents)

    by_sequence = dict.fromkeys(("q", "indices", "block_table", "lengths", "query_lengths"), 0)
    if given.block_table is None:
        batch = common("batch sizes", **by_sequence, k=0, v=0)
        common("numbers of keys", k=1, v=1)
    else:
        batch = common("batch sizes", **by_sequence)
        common("block counts", k=0, v=0)
        _check_limits("the block size of k", common("block sizes", k=1, v=1), 1, MAX_SLOTS)
    queries = common("numbers of queries", q=1, indices=1)
    heads, groups = common("numbers of heads", q=2, sinks=0), common("numbers of heads", k=2, v=2)
    width = common("last extents", q=3, k=3)
    _check_limits("the number of heads of q", heads, 0, _MAX_HEADS)
    _check_limits("the number of heads of k", groups, 1, _MAX_HEADS)
    _check_limits("the last extent of q", width, 1, _MAX_WIDTH)
    _check_limits("the last extent of indices", ranked["indices"][2], 0, MAX_TOP_K)
    _check_limits("the number of keys in k", shapes.product(*ranked["k"][:2]), 0, MAX_SLOTS)
    if "block_table" in ranked:
        span = shapes.product(ranked["block_table"][1], ranked["k"][1])
        _check_limits("the number of keys that a row of block_table spans", span, 0, MAX_SLOTS + 1)
    if shapes.is_known(heads, groups) and heads % groups != 0:
        raise ValueError(f"the heads of q must be a multiple of k's {groups}; got {heads}")

    if "v" in ranked:
        widths = ranked["v"][3], UNKNOWN if value_dim is None else value_dim
        value_dim = shapes.common_extent("the last extent of v and value_dim", *widths)
        _check_limits("the last extent of v", value_dim, 1, _MAX_WIDTH)
    elif value_dim is not None and inputs.is_static(width) and 0 <= width < value_dim:
        raise ValueError(
            f"value_dim must be at most the {width} elements of a key; got {value_dim}"
        )
    return batch, queries, heads, UNKNOWN if value_dim is None else value_dim


def _check_limits(what: str, extent: Extent, least: int, most: int) -> None:
    if inputs.is_static(extent) and extent != UNKNOWN and not least <= extent <= most:
        raise ValueError(f"{what} must be from {least} to {most}; got {extent}")


def check_sequences(
    k: Shape,
    indices: Array,
    block_table: Array | None,
    lengths: Array | None,
    query_lengths: Array | None,
    causal: bool,
) -> None:
    """Checks concrete lengths, and the entries of a concrete table that kept positions reach."""
    num_blocks, block_size = k[:2]
    capacity = block_size if block_table is None else block_table.shape[1] * block_size
    if lengths is not None:
        check_range("lengths", inputs.concrete_values(lengths), capacity + 1)
    if block_table is None or not inputs.is_static(num_blocks, capacity):
        return
    table = inputs.concrete_values(block_table)
    if table is None or inputs.all_in_range(table, num_blocks):
        return

    batch, queries, _ = indices.shape
    lengths = np.full(batch, capacity) if lengths is None else lengths
    query_lengths = np.full(batch, queries) if query_lengths is None else query_lengths
    known = [inputs.concrete_values(x) for x in (indices, lengths, query_lengths)]
    if any(x is None for x in known):
        return
    positions, key_counts, query_counts = (np.asarray(x, np.int64) for x in known)
    later_queries = query_counts[:, None] - 1 - np.arange(queries)
    counts = np.where(later_queries < 0, 0, key_counts[:, None] - causal * later_queries)
    kept = np.nonzero((positions >= 0) & (positions < counts[:, :, None]))
    entries = table[kept[0], positions[kept] // block_size]
    check_range("block_table's entries under kept positions", entries, num_blocks)


def shape_rule(
    q: object,
    k: object = ANY_RANK,
    v: object = None,
    indices: object = ANY_RANK,
    **others: object,
) -> dict[str, Shape]:
    given = {"q": q, "k": k, "v": v, "indices": indices} | others
    if isinstance(k, LatentCache):
        given |= {"k": key_shape(k), "block_table": others.get("block_table") or ANY_RANK}
    known = Shapes._make(
        None if given.get(name) is None else shapes.as_shape(name, given[name])
        for name in Shapes._fields
    )
    out = check_shapes(known, check_value_dim(others.get("value_dim"), k, v is not None))
    return {"y": out, "lse": out[:3]} if others.get("return_lse") else {"y": out}
