"""The rule of `infer_shapes`."""

from typing import Any

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.types import Shape


def equality(x: Any, y: Any, **_: Any) -> dict[str, Shape]:
    shapes.as_shape("x", x), shapes.as_shape("y", y)
    return {"output_z": (1,)}
