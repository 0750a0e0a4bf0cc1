"""Argument checks of `tensor_equal`, and its rule for `infer_shapes`."""

import functools

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.inputs import FLOAT_DTYPES, is_static
from jax_ascend_ops.core.types import Shape


def _is_small_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is one of the FP8 formats, or FP4."""
    return is_float(dtype) and jnp.finfo(dtype).bits in (4, 8)


@functools.cache
def common_dtype(x: np.dtype, y: np.dtype) -> np.dtype:
    """The dtype in which CANN's `aclnnEqual` compares arrays of these two dtypes."""
    for name, dtype in (("x", x), ("y", y)):
        if dtype.kind not in "biu" and dtype not in FLOAT_DTYPES and not _is_small_float(dtype):
            raise TypeError(
                f"{name} must be bool, an integer of 8 to 64 bits, or a float of 4, 8, 16, 32 or "
                f"64 bits; got {dtype}"
            )
    if x == y:
        return x
    if any(dtype.kind == "u" and dtype.itemsize > 1 for dtype in (x, y)):
        raise TypeError(
            f"uint16, uint32 and uint64 compare only with themselves; got x {x} and y {y}"
        )
    float_dtypes = [dtype for dtype in (x, y) if is_float(dtype)]
    if not float_dtypes:
        return np.promote_types(x, y)
    if float_dtypes == [np.float16]:
        return np.dtype(np.float16)
    # CANN never converts to bfloat16, and uses float32 in its place. So do we for FP8 and FP4.
    return np.dtype(np.float64 if np.float64 in float_dtypes else np.float32)


def have_same_shape(x: Shape, y: Shape) -> bool:
    """Whether the shapes are equal. Raises if they are symbolic and that cannot be decided."""
    if x == y:
        return True
    # A difference that is a constant, such as (n + 1) - n, shows that the extents are unequal.
    if len(x) != len(y) or any(m != n and is_static(m - n) for m, n in zip(x, y, strict=True)):
        return False
    raise ValueError(
        f"x and y have symbolic shapes {x} and {y}, which may or may not be equal; declare both "
        "with the same symbols"
    )


def infer_tensor_equal(x: object, y: object, **_: object) -> dict[str, Shape]:
    """Any two shapes are valid. CANN's result has shape [1], where ours is 0-d."""
    shapes.as_shape("x", x)
    shapes.as_shape("y", y)
    return {"output_z": (1,)}
