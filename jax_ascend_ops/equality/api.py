"""`tensor_equal`: its dtype rules, and exact comparison of 64-bit NumPy input."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.inputs import FLOAT_DTYPES, as_array, device_dtype, is_empty, is_static
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.equality import shape_rule
from jax_ascend_ops.equality.operator import TENSOR_EQUAL


@with_shape_rule(shape_rule.equality)
def tensor_equal(x: Any, y: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
    """Whether `x` and `y` have one shape and equal elements (CANN's TensorEqual).

    Nothing broadcasts. Floats compare by value: NaN equals nothing, +0 equals -0, and subnormals
    are told apart. 64-bit NumPy arrays are compared exactly even when 64-bit mode is off.

    Args:
        x: Any shape; bool, an integer of 8 to 64 bits, float16, bfloat16, float32 or float64.
        y: Likewise. Two dtypes are first cast to a common one, as `aclnnEqual` does.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        A 0-d bool array.

    Raises:
        TypeError: For any other dtype, and for uint16, uint32 or uint64 beside another dtype.
    """
    request = Request.of(implementation)
    x, y = as_array("x", x), as_array("y", y)
    common = common_dtype(x.dtype, y.dtype)
    if x.ndim == y.ndim and x.shape != y.shape:
        unlike = [pair for pair in zip(x.shape, y.shape, strict=True) if pair[0] != pair[1]]
        if not any(is_static(a - b) for a, b in unlike):
            raise ValueError(
                f"x and y have symbolic shapes {x.shape} and {y.shape}, which may or may not be "
                "equal; declare both with the same symbols"
            )
    if x.shape != y.shape or is_empty(*x.shape):
        return jnp.asarray(x.shape == y.shape)
    if isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
        pair = _without_narrowing(x, y, common)
        if pair is None:
            return jnp.asarray(False)
        x, y = pair
        common = common_dtype(x.dtype, y.dtype)
    return _equal(x, y, common=common, request=request)


@functools.cache
def common_dtype(x: np.dtype, y: np.dtype) -> np.dtype:
    """The dtype in which `aclnnEqual` compares an `x` with a `y`."""
    for name, dtype in (("x", x), ("y", y)):
        if dtype.kind not in "biu" and dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"{name} must be bool, an integer of 8 to 64 bits, float16, bfloat16, float32 or "
                f"float64; got {dtype}"
            )
    if x == y:
        return x
    if any(dtype.kind == "u" and dtype.itemsize > 1 for dtype in (x, y)):
        raise TypeError(
            f"uint16, uint32 and uint64 compare only with themselves; got x {x} and y {y}"
        )
    float_dtypes = [dtype for dtype in (x, y) if dtype in FLOAT_DTYPES]
    if not float_dtypes:
        return np.promote_types(x, y)
    if float_dtypes == [np.float16]:
        return np.dtype(np.float16)
    return np.dtype(np.float64 if np.float64 in float_dtypes else np.float32)


def _without_narrowing(x: Array, y: Array, common: np.dtype) -> tuple[Array, Array] | None:
    """Two arrays that JAX holds as they are and that are equal just when `x` and `y` are.

    At least one argument is a NumPy array. None means that they are unequal.
    """
    if not isinstance(x, np.ndarray):
        x, y = y, x
    if isinstance(y, np.ndarray) and common == np.bool_:
        return x.view(np.uint8), y.view(np.uint8)  # CANN compares the stored bytes
    with np.errstate(all="ignore"):
        if jax.dtypes.canonicalize_dtype(common) == common:
            x, y = (a if device_dtype(a) == a.dtype else a.astype(common) for a in (x, y))
            return x, y
        if not isinstance(y, np.ndarray):
            # y has at most 32 bits, so it can only equal values that its own dtype holds.
            narrow = x.astype(y.dtype)
            return (narrow, y) if np.array_equal(narrow.astype(common), x) else None
        wide = [np.asarray(side, common).reshape(-1) for side in (x, y)]
        if common == np.float64:
            if np.isnan(wide[0]).any():
                return None
            wide = [side + 0.0 for side in wide]  # -0 becomes +0
    x, y = (np.ascontiguousarray(side).view(np.int32) for side in wide)
    return x, y


def _cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype != np.float64 or x.dtype not in (jnp.float32, jnp.bfloat16):
        return x.astype(dtype)
    # XLA's own widening would turn subnormals into zero.
    bits = floats.to_bits(x.astype(jnp.float32))
    size = floats.magnitude(bits, jnp.float32)
    subnormal = floats.sort_key(bits, jnp.float32).astype(dtype) * 2.0**-149
    return jnp.where(size < 2**23, subnormal, x.astype(dtype))


@functools.partial(jax.jit, static_argnames=("common", "request"))
def _equal(x: jax.Array, y: jax.Array, *, common: np.dtype, request: Request) -> jax.Array:
    x, y = (_cast(lax.stop_gradient(side), common) for side in (x, y))
    compare = functools.partial(compute, TENSOR_EQUAL, request)
    return meshes.with_auto_axes(compare, PartitionSpec(), x, y)
