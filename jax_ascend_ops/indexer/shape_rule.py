"""The rule of `infer_shapes`."""

from typing import Any

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.shapes import ANY_RANK
from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.indexer import checks


def write(cache: Any, cache_scale: Any, **_: Any) -> dict[str, Shape]:
    given = {"cache": cache, "cache_scale": cache_scale}
    return {
        name: shapes.check_rank(name, shapes.as_shape(name, shape), 4)
        for name, shape in given.items()
    }


def _queries(q: Any, weights: Any = ANY_RANK, **others: Any) -> Shape:
    """[B, Sq], from whichever input knows them."""
    q, weights = (
        shapes.with_rank("q", shapes.as_shape("q", q), 4),
        shapes.with_rank("weights", shapes.as_shape("weights", weights), 3),
    )
    batches = [
        shapes.with_rank(name, shapes.as_shape(name, others.get(name, ANY_RANK)), rank)[0]
        for name, rank in (("block_table", 2), ("lengths", 1))
    ]
    return (
        shapes.common_extent(
            "the batch of q, weights, block_table and lengths", q[0], weights[0], *batches
        ),
        shapes.common_extent("the queries of q and weights", q[1], weights[1]),
    )


def scores(q: Any, cache: Any, block_table: Any, **others: Any) -> dict[str, Shape]:
    size = (
        cache.block_size
        if hasattr(cache, "block_size")
        else shapes.with_rank("cache", shapes.as_shape("cache", cache), 4)[1]
    )
    keys = shapes.product(
        shapes.with_rank("block_table", shapes.as_shape("block_table", block_table), 2)[1], size
    )
    return {"y": (*_queries(q, block_table=block_table, **others), keys)}


def best_keys(q: Any, top_k: Any, **others: Any) -> dict[str, Shape]:
    return {"y": (*_queries(q, **others), checks.check_top_k(top_k))}
