"""The shape rules of the Elewise types. Each gives the result's shape, or raises `ValueError`."""

import math
from typing import Any

from jax import lax

from jax_ascend_ops.core.inputs import is_empty

Shape = tuple[Any, ...]


def broadcast(*shapes: Shape) -> Shape:
    try:
        return lax.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise ValueError(
            f"x and y must broadcast; got shapes {shapes[0]} and {shapes[1]}"
        ) from None


def per_channel(x: Shape, scale: Shape, offset: Shape = (0,)) -> Shape:
    """An empty offset means 0."""
    if math.prod(scale) != 1 and (len(scale) > len(x) or scale != x[len(x) - len(scale) :]):
        raise ValueError(
            f"scale must have one element, or exactly the trailing extents of x {x}; got {scale}"
        )
    if offset != scale and not is_empty(*offset):
        raise ValueError(f"offset must be empty or have the shape of scale {scale}; got {offset}")
    return x


def rows(x: Shape) -> Shape:
    if len(x) < 2 or is_empty(x[-1]):
        raise ValueError(f"x must have 2 or more axes, and rows that are not empty; got shape {x}")
    return x
