"""Transposes and reshapes, and how each applies to the operands of an elementwise step.

Such an operand has the rank of the step's result, and extent 1 along the axes on which it is
broadcast. A view of the result then amounts to a view of each operand.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend.core import primitives

from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.fusion.tracing.program import Step, Value


@dataclasses.dataclass(frozen=True)
class Transpose:
    permutation: tuple[int, ...]

    @property
    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(int, np.argsort(self.permutation))))

    def then(self, other: "Transpose") -> "Transpose":
        return Transpose(tuple(self.permutation[axis] for axis in other.permutation))

    def shape_of(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.permutation)

    def is_free(self, shape: Shape) -> bool:
        """Whether an operand of this shape keeps its order in memory."""
        moved = [axis for axis in self.permutation if shape[axis] != 1]
        return moved == sorted(moved)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.is_free(x.shape):
            return lax.reshape(x, self.shape_of(x.shape))
        return lax.transpose(x, self.permutation)


@dataclasses.dataclass(frozen=True)
class Reshape:
    before: Shape
    after: Shape

    @property
    def inverse(self) -> "Reshape":
        return Reshape(self.after, self.before)

    def shape_of(self, shape: Shape) -> Shape:
        """The new shape of an operand. It has the operand's size only if `is_free`."""
        # An axis spans the strides from its own up to that of the axis before it.
        varying = [span for span, n in zip(_spans(self.before), shape, strict=True) if n != 1]
        return tuple(
            extent if any(low < end and start < high for start, end in varying) else 1
            for extent, (low, high) in zip(self.after, _spans(self.after), strict=True)
        )

    def is_free(self, shape: Shape) -> bool:
        """Whether an operand of this shape is broadcast along all or none of any merged axes."""
        return math.prod(self.shape_of(shape)) == math.prod(shape)

    def __call__(self, x: jax.Array) -> jax.Array:
        return lax.reshape(x, self.shape_of(x.shape))


View: TypeAlias = Transpose | Reshape


def _spans(shape: Shape) -> list[tuple[int, int]]:
    return [(math.prod(shape[i + 1 :]), math.prod(shape[i:])) for i in range(len(shape))]


def view_of(step: Step | None) -> View | None:
    """The view that a step takes of its operand, if that is all it does."""
    if step is None or len(step.inputs) != 1:
        return None
    if step.primitive is primitives.transpose_p:
        return Transpose(tuple(map(int, step.params["permutation"])))
    is_reshape = step.primitive is primitives.reshape_p and step.params["dimensions"] is None
    if is_reshape or step.primitive is primitives.squeeze_p or _is_broadcast(step):
        before, after = step.inputs[0].aval, step.outputs[0].aval
        if before.size == after.size and before.ndim and after.ndim:
            return Reshape(before.shape, after.shape)
    return None


def before_broadcast(value: Value) -> tuple[Value, Shape]:
    """The array that a value is a broadcast of, and its shape at the rank of the value."""
    source, positions = value, list(range(value.aval.ndim))
    while (step := source.producer) is not None and _is_broadcast(step):
        positions = [positions[axis] for axis in step.params["broadcast_dimensions"]]
        source = step.inputs[0]
    extents = dict(zip(positions, source.aval.shape, strict=True))
    return source, tuple(extents.get(axis, 1) for axis in range(value.aval.ndim))


def _is_broadcast(step: Step) -> bool:
    if step.primitive is not primitives.broadcast_in_dim_p or len(step.inputs) != 1:
        return False
    axes: Sequence[int] = step.params["broadcast_dimensions"]
    return list(axes) == sorted(axes)


def is_plain(value: Value) -> bool:
    """Whether the value has a static shape, and no axis that is split over an explicit mesh.

    No kernel takes any other, so a new layout would gain nothing.
    """
    aval = value.aval
    return (
        isinstance(aval, jax.core.ShapedArray)
        and not any(map(jax.export.is_symbolic_dim, aval.shape))
        and all(axis is None for axis in aval.sharding.spec)
    )
