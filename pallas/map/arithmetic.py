"""The elementwise function that the caller passes to the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import jax


class Shortcut(NamedTuple):
    """A cheaper version of a function of one tile, which is right for most elements.

    Attributes:
        function: Gives the same result as the general function, except where `needs_general`.
        needs_general: An elementwise mask of the inputs for which `function` is wrong.
    """

    function: Callable[..., jax.Array]
    needs_general: Callable[..., jax.Array]


class Pointwise(NamedTuple):
    """An elementwise function of one or more tiles of the same shape.

    Attributes:
        general: Right for every element.
        shortcut: If there is one, a kernel runs it first, and runs `general` only where needed.
    """

    general: Callable[..., jax.Array]
    shortcut: Shortcut | None = None
