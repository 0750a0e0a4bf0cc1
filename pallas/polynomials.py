"""Evaluates a polynomial on a tile, in operations that every kernel compiler has."""

from collections.abc import Sequence

import jax


def polynomial(x: jax.Array, terms: Sequence[float]) -> jax.Array:
    """Horner's rule, for two or more coefficients, the lowest power first."""
    total = terms[-1] * x + terms[-2]
    for term in reversed(terms[:-2]):
        total = total * x + term
    return total
