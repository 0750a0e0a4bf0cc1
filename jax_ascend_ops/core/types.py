"""Type aliases that every operator uses."""

from typing import Any, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

# What a user may pass for an array: also nested lists, scalars, and anything with `__array__`.
ArrayLike: TypeAlias = jax.Array | npt.ArrayLike
# An argument after its checks. NumPy arrays stay on the host until they reach `jax.jit`.
Array: TypeAlias = jax.Array | np.ndarray
# The shape and dtype of an operand, which is all that a tiling may depend on.
ArrayType: TypeAlias = jax.ShapeDtypeStruct
# The size of an axis. Under `jax.export` it may be symbolic, a class that JAX keeps private and
# that supports the arithmetic of an int.
Extent: TypeAlias = int
Shape: TypeAlias = tuple[Extent, ...]
# A nest of tuples, lists, dicts and None whose structure only the caller knows.
PyTree: TypeAlias = Any
