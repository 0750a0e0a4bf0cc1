"""`tensor_equal`, and its exact comparison of 64-bit NumPy arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.inputs import as_array, device_dtype, is_empty
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array, ArrayLike
from jax_ascend_ops.equality import checks
from jax_ascend_ops.equality.operator import TENSOR_EQUAL


@with_shape_rule(checks.infer_tensor_equal)
def tensor_equal(
    x: ArrayLike, y: ArrayLike, *, implementation: ImplementationName | None = None
) -> jax.Array:
    """Whether `x` and `y` have the same shape and equal elements (CANN's TensorEqual).

    Nothing broadcasts: different shapes give false. Floats compare by value, so NaN equals nothing
    and +0 equals -0. Subnormals differ from each other and from 0. 64-bit NumPy arrays are compared
    exactly even when JAX's 64-bit mode is off.

    Args:
        x: Of any shape; bool, an integer of 8 to 64 bits, float16, bfloat16, float32, float64, any
            FP8 format or FP4.
        y: Likewise. If the dtypes differ, both are converted to a common one, as in `aclnnEqual`.
        implementation: None to choose automatically, or a name such as "xla".

    Returns:
        A 0-d bool array.

    Raises:
        TypeError: For any other dtype, and for uint16, uint32 or uint64 with a different dtype.
        ValueError: For symbolic shapes that may or may not be equal.
    """
    request = Request.of(implementation)
    x, y = as_array("x", x), as_array("y", y)
    common = checks.common_dtype(x.dtype, y.dtype)
    if not checks.have_same_shape(x.shape, y.shape):
        return jnp.asarray(False)
    if is_empty(*x.shape):
        return jnp.asarray(True)
    if isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
        pair = _without_narrowing(x, y, common)
        if pair is None:
            return jnp.asarray(False)
        x, y = pair
        common = checks.common_dtype(x.dtype, y.dtype)
    return _equal(x, y, common=common, request=request)


def _without_narrowing(x: Array, y: Array, common: np.dtype) -> tuple[Array, Array] | None:
    """Replaces `x` and `y`, of which at least one is a NumPy array, with a pair that JAX can hold.

    JAX would narrow 64-bit values when its 64-bit mode is off, and unequal ones could become equal.

    Returns:
        Two arrays that are equal exactly if `x` and `y` are, or None if those are clearly unequal.
    """
    if not isinstance(x, np.ndarray):
        x, y = y, x
    if isinstance(y, np.ndarray) and common == np.bool_:
        return x.view(np.uint8), y.view(np.uint8)  # CANN compares the stored bytes.
    with np.errstate(all="ignore"):
        if jax.dtypes.canonicalize_dtype(common) == common:
            # JAX holds the common dtype, so convert to it whatever JAX would narrow.
            x, y = (a if device_dtype(a) == a.dtype else a.astype(common) for a in (x, y))
            return x, y
        if not isinstance(y, np.ndarray):
            # y has at most 32 bits, so x can only equal it if y's dtype holds all of x's values.
            narrow = x.astype(y.dtype)
            return (narrow, y) if np.array_equal(narrow.astype(common), x) else None
        # Both are on the host. Their 64-bit values are compared as pairs of 32-bit words.
        wide = [np.asarray(each, common).reshape(-1) for each in (x, y)]
        if common == np.float64:
            if np.isnan(wide[0]).any():
                return None
            wide = [each + 0.0 for each in wide]  # This turns -0 into +0.
    x, y = (np.ascontiguousarray(each).view(np.int32) for each in wide)
    return x, y


def _convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x.astype(dtype)`, but it keeps the subnormals that XLA flushes as it widens."""
    if x.dtype == jnp.float8_e8m0fnu and x.dtype != dtype:
        # Its smallest value, 2^-127, is subnormal in float32.
        exponent = x.view(jnp.uint8).astype(jnp.int32)
        is_special = (exponent == 0) | (exponent == 255)
        x = floats.from_bits(exponent << 23 | is_special.astype(jnp.int32) << 22, jnp.float32)
    if dtype != np.float64 or x.dtype not in (jnp.float32, jnp.bfloat16):
        return x.astype(dtype)
    bits = floats.to_bits(x.astype(jnp.float32))
    magnitude = floats.magnitude(bits, jnp.float32)
    # A subnormal float32 is its sort key times 2^-149.
    subnormal = floats.sort_key(bits, jnp.float32).astype(dtype) * 2.0**-149
    return jnp.where(magnitude < 2**23, subnormal, x.astype(dtype))


@functools.partial(jax.jit, static_argnames=("common", "request"))
def _equal(x: jax.Array, y: jax.Array, *, common: np.dtype, request: Request) -> jax.Array:
    x, y = (_convert(lax.stop_gradient(each), common) for each in (x, y))
    if common == jnp.float4_e2m1fn:  # XLA may pack two in a byte, which no kernel addresses.
        x, y = (each.astype(jnp.float8_e4m3fn) for each in (x, y))
    compare = functools.partial(compute, TENSOR_EQUAL, request)
    return meshes.with_auto_axes(compare, PartitionSpec(), x, y)
