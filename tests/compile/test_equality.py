"""Compiles the kernels of `tensor_equal` with each accelerator's real compiler, without a run."""

import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.compile.support import MB, assert_in_flight, compile_kernel, wide_loads
from tests.support import spec


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8192, 8192), jnp.float32),
        ((2**26 + 5,), jnp.bfloat16),
        ((8192, 8192), jnp.float16),
        ((64, 1024, 1152), jnp.int8),
        ((2**26,), jnp.uint8),
        ((2048, 2**15), jnp.int16),
        ((1001, 999), jnp.uint16),
        ((2**26 + 1,), jnp.uint32),
        ((8192, 8192), jnp.float8_e4m3fn),
        ((4099, 384), jnp.bool_),
        ((), jnp.int32),
    ],
)
def test_tensor_equal(target, shape, dtype):
    x = spec(shape, dtype)
    program, tiling = compile_kernel(target, jao.tensor_equal, x, x)
    assert tiling.copies or program.temporary_bytes < MB
    if target.is_gpu and shape:
        assert wide_loads(program) >= 2
        assert_in_flight(program, 2 * tiling.tile * x.dtype.itemsize)
