"""A helper for `custom_jvp` rules that take symbolic zeros."""

from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import SymbolicZero

from jax_ascend_ops.core.types import PyTree


def tangent_of(
    function: Callable[..., PyTree],
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | SymbolicZero],
) -> PyTree:
    """The tangent of `function(*operands)`.

    Operands whose tangent is a symbolic zero are held constant. An array of zeros in its place
    would give NaN wherever a derivative is infinite.
    """
    nonzero = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def of_perturbed(values: dict[int, jax.Array]) -> PyTree:
        return function(*(values.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(of_perturbed, [{i: operands[i] for i in nonzero}], [nonzero])[1]
