"""What the tests of `tensor_equal` share."""

import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao

FLOATS = [np.float32, np.float16, jnp.bfloat16]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def equal(x, y, implementation=None):
    result = jao.tensor_equal(x, y, implementation=implementation)
    assert (result.shape, result.dtype) == ((), np.bool_)
    return bool(result)


def with_bits_flipped(x, position, byte=0, mask=1):
    """A copy of `x` that differs in one byte of the element at a flat `position`."""
    y = x.copy()
    y.reshape(-1).view(np.uint8).reshape(x.size, -1)[position, byte] ^= mask
    return y
