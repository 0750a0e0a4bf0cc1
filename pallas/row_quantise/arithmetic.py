"""The quantisation formula that the caller passes to the kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np


class RowParameters(NamedTuple):
    """What a row's maxima determine. Each array has one float32 value for each row.

    Attributes:
        stored: The kernel's results beside the codes, such as a scale and an offset.
        coefficients: The arguments that `RowQuantising.codes` takes after the tile.
    """

    stored: Sequence[jax.Array]
    coefficients: Sequence[jax.Array]


class RowQuantising(Protocol):
    """Turns rows of floats into int8 codes and float32 parameters.

    Every method is elementwise. The kernel does the one reduction, a maximum along each row:

        maxima = [key.max(-1) for key in sort_keys(x)]
        stored, coefficients = parameters(x.dtype, *maxima)
        q = codes(x, *coefficients)
    """

    @property
    def parameter_count(self) -> int:
        """How many parameters are stored for each row."""

    def sort_keys(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """One int32 array for each maximum that the row's parameters depend on."""

    def parameters(self, dtype: np.dtype, *maxima: jax.Array) -> RowParameters:
        """The parameters of rows of `dtype`, from the maxima of their `sort_keys`."""

    def codes(self, x: jax.Array, factor: jax.Array, *more_coefficients: jax.Array) -> jax.Array:
        """The int8 codes of `x`."""
