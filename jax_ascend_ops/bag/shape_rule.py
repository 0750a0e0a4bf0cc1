"""The rule of `infer_shapes`."""

from typing import Any

from jax_ascend_ops.bag.checks import check_mode
from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.inputs import as_flag
from jax_ascend_ops.core.shapes import ANY_RANK, UNKNOWN
from jax_ascend_ops.core.types import Shape


def bag(
    weight: Any, indices: Any, offsets: Any, mode: Any, include_last_offset: Any, **_: Any
) -> dict[str, Shape]:
    weight, indices = (
        shapes.check_rank("weight", shapes.as_shape("weight", weight), 2),
        shapes.check_rank("indices", shapes.as_shape("indices", indices), 1, 2),
    )
    mode, has_last = check_mode(mode), as_flag("include_last_offset", include_last_offset)
    if offsets is None and len(indices) == 1 and indices != ANY_RANK:
        raise ValueError("1-D indices need offsets; or pass indices of shape [bags, length]")
    (starts,) = shapes.with_rank(
        "offsets", shapes.as_shape("offsets", ANY_RANK if offsets is None else offsets), 1
    )
    if len(indices) == 2:
        bags = starts = indices[0] if shapes.is_known(*indices) else UNKNOWN
    elif starts == 0 and has_last:
        raise ValueError("offsets must have at least one entry with include_last_offset")
    else:
        bags = UNKNOWN if starts == UNKNOWN else starts - has_last
    y = (bags, weight[1] if shapes.is_known(*weight) else UNKNOWN)
    return {
        "y": y,
        "offset2bag": (shapes.product(*indices),),
        "bag_size": (starts,),
        "max_indices": y if mode == "max" else (0,),
    }


def sparse_gradient(cotangent: Any = ANY_RANK, **arguments: Any) -> dict[str, Shape]:
    shapes.check_rank("cotangent", shapes.as_shape("cotangent", cotangent), 2)
    if missing := {"weight", "indices"} - arguments.keys():
        raise TypeError(f"embedding_bag_sparse_grad is missing {' and '.join(sorted(missing))}")
    forward = bag(**arguments)
    return {"rows": forward["offset2bag"], "values": (*forward["offset2bag"], forward["y"][1])}


def renorm(weight: Any, **_: Any) -> dict[str, Shape]:
    return {"y": shapes.with_rank("weight", shapes.as_shape("weight", weight), 2)}
