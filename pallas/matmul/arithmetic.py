"""The interface through which the matmul kernels are given their epilogue."""

from collections.abc import Sequence
from typing import Protocol

import jax


class Epilogue(Protocol):
    """The elementwise function that a kernel applies to each tile of the product."""

    def __call__(
        self, accumulators: Sequence[jax.Array], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """Returns one tile for each result.

        Args:
            accumulators: The same tile of each product, in the problem's `accumulator_dtype`.
            *operands: The same tile of each epilogue operand, broadcast to the same shape.
        """
