"""Index arithmetic for operands that are broadcast."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]


def merge_axes(shapes: Sequence[Shape], *, keep_last: bool = False) -> tuple[Shape, list[Shape]]:
    """The broadcast shape and each of `shapes`, with as few axes as possible but at least two.

    Neighbouring axes become one where each operand is broadcast along both or along neither.
    """
    result = np.broadcast_shapes(*shapes)
    aligned = [(1,) * (len(result) - len(shape)) + shape for shape in shapes]

    def pattern(axis: int) -> tuple[bool, ...]:
        return *(shape[axis] > 1 for shape in aligned), keep_last and axis == len(result) - 1

    long_axes = [axis for axis, extent in enumerate(result) if extent > 1]
    groups = [list(axes) for _, axes in itertools.groupby(long_axes, pattern)]
    groups = [[]] * (2 - len(groups)) + groups

    def merged(shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in axes) for axes in groups)

    return merged(result), list(map(merged, aligned))


def split(count: jax.Array | int, size: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of an int32 index, which is never negative."""
    return lax.div(count, jnp.int32(size)), lax.rem(count, jnp.int32(size))


def matrix_of(operand: Shape, batch: Shape, matrix: jax.Array) -> Any:
    """Maps a flat index into the result's `batch` axes to one into the batch axes of `operand`."""
    if operand[:-2] == batch:
        return matrix
    index: Any = 0
    stride = 1
    for own, full in zip(reversed(operand[:-2]), reversed(batch), strict=True):
        matrix, position = split(matrix, full)
        if own > 1:
            index += position * stride
        stride *= own
    return index
