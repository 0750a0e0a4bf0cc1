"""`tensor_equal` on FP8 and FP4, against the values that ml_dtypes gives their codes."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.equality.kernels import differs
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, thorough

pytestmark = pytest.mark.usefixtures("no_races")

FP8 = [name for name in dir(ml_dtypes) if name.startswith("float8") and hasattr(jnp, name)]


def every_value(name):
    return np.arange(2 ** ml_dtypes.finfo(name).bits, dtype=np.uint8).view(name)


@pytest.mark.parametrize("name", FP8)
def test_every_pair_of_codes(name):
    x, y = np.meshgrid(every_value(name), every_value(name))
    got = jax.jit(functools.partial(differs, x.dtype))(x.view(np.int8), y.view(np.int8))
    np.testing.assert_array_equal(got, x.astype(np.float64) != y.astype(np.float64))


@pytest.mark.parametrize(
    "implementation",
    ["xla", CPU_KERNEL, "reference", *ACCELERATOR_KERNELS],
)
@pytest.mark.parametrize(
    "name",
    ["float8_e4m3fn", *map(thorough, ["float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"])],
)
def test_the_dtypes_of_a_cache(name, implementation):
    values = every_value(name)
    is_nan = np.isnan(values.astype(np.float32))
    x = np.resize(values[~is_nan], 257)
    changed, other_zeros, with_nan = x.copy(), x.copy(), x.copy()
    changed[0] = x[1]
    other_zeros[x == 0] = 0
    with_nan[-1] = values[is_nan.argmax()]
    equal = functools.partial(jao.tensor_equal, implementation=implementation)
    assert equal(x, other_zeros)
    assert not equal(jnp.asarray(x), changed)
    assert equal(with_nan, with_nan) == (not is_nan.any())


@pytest.mark.parametrize(
    "name", ["float8_e8m0fnu", *map(thorough, ["float8_e5m2", "float4_e2m1fn"])]
)
def test_another_dtype_is_compared_by_value(name):
    values = every_value(name)
    x = values[~np.isnan(values.astype(np.float32))]
    for dtype in (np.float32, jnp.bfloat16, np.float64):
        y = x.astype(np.float32).astype(dtype)
        assert jao.tensor_equal(jnp.asarray(x), y)
        y[np.flatnonzero(y)[0]] = 0  # the smallest positive value
        assert not jao.tensor_equal(y, x)
    assert not jao.tensor_equal(x, x.view(np.uint8))
