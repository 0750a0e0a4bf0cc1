"""For the `custom_jvp` rules that take symbolic zeros."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


def tangent_of(
    function: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    """The tangent of `function(*operands)`. No zeros are made up, as inf would turn them NaN."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def of_moving(moved: dict[int, Any]) -> Any:
        return function(*(moved.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(of_moving, [{i: operands[i] for i in moving}], [moving])[1]
