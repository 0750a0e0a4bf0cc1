"""Argument checks that all operators share.

They take most of the time of an eager call on small arrays, so each tests for the usual case first.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.types import Array, Extent, PyTree

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float64)))

_ARRAY_TYPES: set[type] = set()  # A cache, because `isinstance(x, jax.Array)` is slow.


def as_array(name: str, value: Any) -> Array:
    """`value` as a JAX or NumPy array. NumPy stays on the host, so 64-bit values stay whole.

    It takes what `jnp.asarray` takes, and like JAX it refuses masked arrays.
    """
    if type(value) in _ARRAY_TYPES and isinstance(value.dtype, np.dtype):
        return value
    if isinstance(value, jax.Array):
        if not isinstance(value.dtype, np.dtype):
            raise TypeError(f"{name} must be an array of numbers; got dtype {value.dtype}")
        if not is_traced(value):  # A tracer's type says nothing: a Ref has it too.
            _ARRAY_TYPES.add(type(value))
        return value
    if type(value) is np.ndarray:
        parts = set()
    elif hasattr(value, "__jax_array__"):  # such as a Flax NNX parameter, which may hold a tracer
        return as_array(name, value.__jax_array__())
    else:
        parts = _types_within(value)
    if any(issubclass(kind, np.ma.MaskedArray) for kind in parts):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(value)"
        )
    if any(_is_tracer_type(kind) or hasattr(kind, "__jax_array__") for kind in parts):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers; got {type(value).__name__}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _types_within(value: object) -> set[type]:
    """The types of the items of nested lists and tuples, or the type of any other value."""
    if not isinstance(value, list | tuple):
        return {type(value)}
    kinds = set(map(type, value))
    if any(issubclass(kind, list | tuple) for kind in kinds):
        return set().union(*map(_types_within, value))
    return kinds


def is_array_like(value: object) -> bool:
    """Whether `value` presents itself as an array, as a torch tensor or a Flax parameter does.

    Lists and Python numbers do not, although `as_array` takes them too.
    """
    protocols = ("__array__", "__jax_array__", "__array_interface__")
    if isinstance(value, str | bytes | type):
        return False
    if isinstance(value, jax.Array) or any(hasattr(value, each) for each in protocols):
        return True
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def as_float_array(name: str, value: object) -> Array:
    """`value` as an array of float32, float16, bfloat16 or float64."""
    array = as_array(name, value)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64; got {array.dtype}")
    return array


def as_integer_array(name: str, value: object) -> Array:
    """`value` as an array of any integer dtype. An empty list counts as one."""
    array = as_array(name, value)
    if array.dtype.kind in "iu":
        return array
    if isinstance(value, list | tuple) and array.size == 0:
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {array.dtype}")
    return array


def as_integer(name: str, value: object) -> int:
    """Checks an attribute that must be an integer known at trace time."""
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    if is_array_like(value) or (isinstance(value, int) and -(2**63) <= value < 2**64):
        scalar = as_array(name, value)
        if not is_traced(scalar) and scalar.ndim == 0 and scalar.dtype.kind in "iu":
            return int(scalar)
    raise TypeError(f"{name} must be an integer that is known at trace time; got {value!r}")


def as_flag(name: str, value: object) -> bool:
    """Checks an attribute that must be a bool known at trace time."""
    if type(value) is bool:
        return value
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {value!r}")


def is_traced(value: Any) -> bool:
    return _is_tracer_type(value.__class__)


@functools.cache
def _is_tracer_type(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def concrete_values(array: Array) -> np.ndarray | None:
    """The values of `array` on the host, or None if they are traced or held by other processes."""
    if is_traced(array) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


def placed_like(values: np.ndarray, sources: Sequence[Array]) -> jax.Array:
    """Copies `values` to the one device that `sources` are committed to, or else to the default."""
    committed = [x for x in sources if isinstance(x, jax.Array) and x.committed]
    devices = {device for x in committed for device in x.devices()}
    return jnp.array(values, device=devices.pop() if len(devices) == 1 else None)


def device_dtype(array: Array) -> np.dtype:
    """The dtype that `array` has once JAX holds it: narrower, when 64-bit mode is off."""
    return jax.dtypes.canonicalize_dtype(array.dtype)


def keeping_64_bits(arrays: PyTree) -> contextlib.AbstractContextManager[object]:
    """Turns JAX's 64-bit mode on if any of these traced arrays, or array types, needs it.

    A call that was traced under `with jax.enable_x64(True)` may be transformed and lowered after
    that block has ended, when jnp would narrow its arrays.
    """
    would_narrow = any(x.dtype != device_dtype(x) for x in jax.tree.leaves(arrays))
    return jax.enable_x64(True) if would_narrow else contextlib.nullcontext()


def clip_before_narrowing(integers: Array) -> Array:
    """Clips 64-bit indices, so that a bad one stays bad when JAX narrows it to 32 bits."""
    if integers.dtype.itemsize <= 4 or integers.dtype == device_dtype(integers):
        return integers
    return integers.clip(-1 if integers.dtype.kind == "i" else 0, np.iinfo(np.int32).max)


def is_static(*extents: Extent) -> bool:
    """Whether no extent is symbolic."""
    for extent in extents:
        if type(extent) is not int and jax.export.is_symbolic_dim(extent):
            return False
    return True


def is_empty(*extents: Extent) -> bool:
    """Whether an extent is 0. A symbolic extent never is."""
    return 0 in filter(is_static, extents)


def all_in_range(values: np.ndarray, stop: int) -> bool:
    """Whether all the integers are in [0, stop), in one pass."""
    if values.dtype.kind == "i":
        stop = min(stop, 1 << (8 * values.itemsize - 1))
        values = values.view(f"u{values.itemsize}")  # Negative values become large ones.
    elif values.dtype.kind != "u":
        return all_in_range(values.astype(np.int8), stop)  # such as int4
    return values.size == 0 or values.item(values.argmax()) < stop  # argmax has less overhead
