"""The rule of `infer_shapes`."""

from typing import Any

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.inputs import as_flag
from jax_ascend_ops.core.shapes import ANY_RANK
from jax_ascend_ops.core.types import Shape


def like_x(x: Any, **_: Any) -> dict[str, Shape]:
    return {"y": shapes.as_shape("x", x)}


def of_two(x: Any, y: Any, **_: Any) -> dict[str, Shape]:
    return {"y": shapes.broadcast("x and y", shapes.as_shape("x", x), shapes.as_shape("y", y))}


def dynamic_quant(x: Any, asymmetric: Any, **_: Any) -> dict[str, Shape]:
    x = shapes.check_rank("x", shapes.as_shape("x", x), at_least=2)
    parameters = ("scale", "offset")[: 1 + as_flag("asymmetric", asymmetric)]
    return {"y": x} | dict.fromkeys(parameters, x if x == ANY_RANK else x[:-1])
