"""`infer_shapes`: the operators' shape rules, in CANN's notation for what is not known."""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

from jax_ascend_ops import elewise
from jax_ascend_ops.bag import api as bag
from jax_ascend_ops.bag.checks import check_mode
from jax_ascend_ops.core.inputs import as_flag, as_integer
from jax_ascend_ops.equality.api import tensor_equal
from jax_ascend_ops.fusion.matmul import matmul
from jax_ascend_ops.indexer import score_api
from jax_ascend_ops.indexer.cache import IndexerCache
from jax_ascend_ops.indexer.write_api import indexer_quant_cache

Shape = tuple[int, ...]
Shapes = dict[str, Shape]

UNKNOWN = -1
ANY_RANK = (-2,)


def infer_shapes(operator: str, /, **arguments: Any) -> Shapes:
    """The shapes of an operator's outputs, from what is known of its inputs' shapes.

    As in CANN, -1 is an unknown extent and (-2,) a shape of unknown rank. `embedding_bag` judges
    each input as a whole, so a table of (-1, 16) leaves the width unknown too.

    Args:
        operator: The name of a public function, such as "embedding_bag", "matmul" or "sin".
        **arguments: That function's, with a shape in place of each array. The `cache` of a reader
            is an `IndexerCache`, or the shape [blocks, size, 1, width] of upstream's array.

    Returns:
        Each output's shape, by CANN's name for it; "y" where there is only one.

    Raises:
        TypeError, ValueError: For an argument that is unknown or missing, or for known extents
            that leave the result undefined.
    """
    name = operator.removeprefix("elewise.") if isinstance(operator, str) else None
    if name not in _RULES:
        raise ValueError(f"operator must be one of {', '.join(_RULES)}; got {operator!r}")
    function, rule = _RULES[name]
    signature = inspect.signature(function)
    try:
        bound = signature.bind_partial(**arguments)
        bound.apply_defaults()
        inspect.signature(rule).bind(**bound.arguments)
    except TypeError as error:
        raise TypeError(f"{name} takes {', '.join(signature.parameters)}: {error}") from None
    return rule(**bound.arguments)


def _shape(name: str, value: Any, *ranks: int, at_least: int = 0) -> Shape:
    """`value` as a shape whose rank, if it is known, is one of `ranks`."""
    try:
        shape = tuple(as_integer(name, extent) for extent in value)
    except TypeError:
        raise TypeError(f"{name} must be a shape, a sequence of integers; got {value!r}") from None
    if shape == ANY_RANK:
        return shape
    if min(shape, default=0) < UNKNOWN:
        raise ValueError(f"{name} must have extents of -1 or more, or be (-2,); got {shape}")
    if len(shape) < at_least or (ranks and len(shape) not in ranks):
        wanted = " or ".join(map(str, ranks)) or f"{at_least} or more"
        raise ValueError(f"{name} must have {wanted} axes; got {shape}")
    return shape


def _of_rank(name: str, value: Any, rank: int) -> Shape:
    shape = _shape(name, value, rank)
    return (UNKNOWN,) * rank if shape == ANY_RANK else shape


def _is_known(shape: Shape) -> bool:
    return min(shape, default=0) >= 0


def _product(*extents: int) -> int:
    return math.prod(extents) if _is_known(extents) else UNKNOWN


def _common(what: str, *extents: int) -> int:
    known = set(extents) - {UNKNOWN}
    if len(known) > 1:
        raise ValueError(f"{what} must agree; got {' and '.join(map(str, extents))}")
    return max(known, default=UNKNOWN)


def _broadcast(what: str, first: Shape, second: Shape) -> Shape:
    """An unknown extent may be 1, so it gives way to any other but 1."""
    if ANY_RANK in (first, second):
        return ANY_RANK
    extents = []
    for pair in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        stretched = set(pair) - {1}
        if len(stretched - {UNKNOWN}) > 1:
            raise ValueError(f"{what} must broadcast; got shapes {first} and {second}")
        extents.append(max(stretched, default=1))
    return tuple(extents[::-1])


def _bag(
    weight: Any, indices: Any, offsets: Any, mode: Any, include_last_offset: Any, **_: Any
) -> Shapes:
    weight, indices = _shape("weight", weight, 2), _shape("indices", indices, 1, 2)
    mode, has_last = check_mode(mode), as_flag("include_last_offset", include_last_offset)
    if offsets is None and len(indices) == 1 and indices != ANY_RANK:
        raise ValueError("1-D indices need offsets; or pass indices of shape [bags, length]")
    (starts,) = _of_rank("offsets", ANY_RANK if offsets is None else offsets, 1)
    if len(indices) == 2:
        bags = starts = indices[0] if _is_known(indices) else UNKNOWN
    elif starts == 0 and has_last:
        raise ValueError("offsets must have at least one entry with include_last_offset")
    else:
        bags = UNKNOWN if starts == UNKNOWN else starts - has_last
    y = (bags, weight[1] if _is_known(weight) else UNKNOWN)
    return {
        "y": y,
        "offset2bag": (_product(*indices),),
        "bag_size": (starts,),
        "max_indices": y if mode == "max" else (0,),
    }


def _sparse_gradient(cotangent: Any = ANY_RANK, **arguments: Any) -> Shapes:
    _shape("cotangent", cotangent, 2)
    if missing := {"weight", "indices"} - arguments.keys():
        raise TypeError(f"embedding_bag_sparse_grad is missing {' and '.join(sorted(missing))}")
    forward = _bag(**arguments)
    return {"rows": forward["offset2bag"], "values": (*forward["offset2bag"], forward["y"][1])}


def _renorm(weight: Any, **_: Any) -> Shapes:
    return {"y": _of_rank("weight", weight, 2)}


def _write(cache: Any, cache_scale: Any, **_: Any) -> Shapes:
    given = {"cache": cache, "cache_scale": cache_scale}
    return {name: _shape(name, shape, 4) for name, shape in given.items()}


def _queries(q: Any, weights: Any = ANY_RANK, **others: Any) -> Shape:
    """[B, Sq], from whichever input knows them."""
    q, weights = _of_rank("q", q, 4), _of_rank("weights", weights, 3)
    batches = [
        _of_rank(name, others.get(name, ANY_RANK), rank)[0]
        for name, rank in (("block_table", 2), ("lengths", 1))
    ]
    return (
        _common("the batch of q, weights, block_table and lengths", q[0], weights[0], *batches),
        _common("the queries of q and weights", q[1], weights[1]),
    )


def _scores(q: Any, cache: Any, block_table: Any, **others: Any) -> Shapes:
    size = cache.block_size if isinstance(cache, IndexerCache) else _of_rank("cache", cache, 4)[1]
    keys = _product(_of_rank("block_table", block_table, 2)[1], size)
    return {"y": (*_queries(q, block_table=block_table, **others), keys)}


def _best_keys(q: Any, top_k: Any, **others: Any) -> Shapes:
    return {"y": (*_queries(q, **others), score_api.check_top_k(top_k))}


def _equality(x: Any, y: Any, **_: Any) -> Shapes:
    _shape("x", x), _shape("y", y)
    return {"output_z": (1,)}


def _matmul(x1: Any, x2: Any, bias: Any, transpose_x1: Any, transpose_x2: Any, **_: Any) -> Shapes:
    x1, x2 = _shape("x1", x1, at_least=2), _shape("x2", x2, at_least=2)
    columns = UNKNOWN if bias is None else max(_shape("bias", bias, 1, 2)[-1], UNKNOWN)
    if ANY_RANK in (x1, x2):
        return {"y": ANY_RANK}
    m, k1 = x1[-2:][:: -1 if as_flag("transpose_x1", transpose_x1) else 1]
    k2, n = x2[-2:][:: -1 if as_flag("transpose_x2", transpose_x2) else 1]
    _common("K of x1 and x2", k1, k2)
    batch = _broadcast("the batch axes of x1 and x2", x1[:-2], x2[:-2])
    return {"y": (*batch, m, _common("N of x2 and bias", n, columns))}


def _like_x(x: Any, **_: Any) -> Shapes:
    return {"y": _shape("x", x)}


def _of_two(x: Any, y: Any, **_: Any) -> Shapes:
    return {"y": _broadcast("x and y", _shape("x", x), _shape("y", y))}


def _dynamic_quant(x: Any, asymmetric: Any, **_: Any) -> Shapes:
    x = _shape("x", x, at_least=2)
    parameters = ("scale", "offset")[: 1 + as_flag("asymmetric", asymmetric)]
    return {"y": x} | dict.fromkeys(parameters, x if x == ANY_RANK else x[:-1])


def _elewise_rule(function: Callable[..., Any]) -> Callable[..., Shapes]:
    if function is elewise.dynamic_quant:
        return _dynamic_quant
    return _of_two if "y" in inspect.signature(function).parameters else _like_x


_PAIRS: list[tuple[Callable[..., Any], Callable[..., Shapes]]] = [
    (bag.embedding_bag, _bag),
    (bag.embedding_bag_with_aux, _bag),
    (bag.embedding_bag_sparse_grad, _sparse_gradient),
    (bag.embedding_renorm, _renorm),
    (indexer_quant_cache, _write),
    (score_api.indexer_scores, _scores),
    (score_api.lightning_indexer, _best_keys),
    (tensor_equal, _equality),
    (matmul, _matmul),
    *((each, _elewise_rule(each)) for each in map(vars(elewise).__getitem__, elewise.__all__)),
]
_RULES = {function.__name__: (function, rule) for function, rule in _PAIRS}
