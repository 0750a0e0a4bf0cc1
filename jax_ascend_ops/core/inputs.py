"""Checks that operators share for what users pass in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float64)))


def as_array(name: str, value: Any) -> Array:
    """`value` as a JAX or NumPy array. NumPy stays on the host, so 64-bit values stay whole."""
    if isinstance(value, jax.Array):
        if not isinstance(value.dtype, np.dtype):
            raise TypeError(f"{name} must be an array of numbers; got dtype {value.dtype}")
        return value
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers; got {type(value).__name__}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_float_array(name: str, value: Any) -> Array:
    """`value` as an array of float32, float16, bfloat16 or float64."""
    array = as_array(name, value)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64; got {array.dtype}")
    return array


def as_integer_array(name: str, value: Any) -> Array:
    """`value` as an array of any integer dtype. An empty list counts as one."""
    array = as_array(name, value)
    if isinstance(value, list | tuple) and array.size == 0:
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {array.dtype}")
    return array


def as_integer(name: str, value: Any) -> int:
    """An attribute that must be a whole number known at trace time."""
    if not is_traced(value) and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu":
        return int(value)
    raise TypeError(f"{name} must be an integer that is known at trace time; got {value!r}")


def as_flag(name: str, value: Any) -> bool:
    """An attribute that must be true or false at trace time."""
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {value!r}")


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def concrete(array: Array) -> np.ndarray | None:
    """The values of `array` on the host, or None if they are traced or held by other processes."""
    if isinstance(array, jax.Array) and (is_traced(array) or not array.is_fully_addressable):
        return None
    return np.asarray(array)


def device_dtype(array: Array) -> np.dtype:
    """The dtype that `array` has once JAX holds it: narrower, when 64-bit mode is off."""
    return jax.dtypes.canonicalize_dtype(array.dtype)


def without_wrapping(integers: Array) -> Array:
    """Indices that stay negative, or stay too large, when JAX narrows them to 32 bits."""
    if integers.dtype == device_dtype(integers):
        return integers
    return integers.clip(-1 if integers.dtype.kind == "i" else 0, np.iinfo(np.int32).max)


def is_static(*extents: Any) -> bool:
    """Whether no extent is symbolic."""
    return not any(map(jax.export.is_symbolic_dim, extents))


def is_empty(*extents: Any) -> bool:
    """Whether an extent is 0. A symbolic extent never is."""
    return any(is_static(extent) and extent == 0 for extent in extents)
