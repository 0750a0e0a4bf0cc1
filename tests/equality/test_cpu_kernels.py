"""The CPU kernel of tensor_equal across its tilings."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.equality import test_tensor_equal
from tests.support import cpu_kernels, tiled

pytestmark = cpu_kernels

F32, F16, BF16 = map(np.dtype, (np.float32, np.float16, jnp.bfloat16))


@pytest.mark.parametrize(
    "dtype", [*test_tensor_equal.FLOATS, *test_tensor_equal.INTEGERS, "f8", bool]
)
@pytest.mark.usefixtures("x64")
def test_equality_sees_one_change_anywhere(dtype):
    x, forced = test_tensor_equal.draw(70, dtype), tiled("pallas_cpu", tile=8, block=20, threads=4)
    test_tensor_equal.assert_sees_one_change(x, np.repeat(np.arange(70), 2), forced)


@pytest.mark.parametrize("shape", [(), (3,), (7, 300_001)], ids=str)
def test_equality_sees_one_change_at_each_default_block(shape):
    x = test_tensor_equal.draw(shape, np.int16)
    block = test_tensor_equal.tiling_of(x, "pallas_cpu").block
    positions = test_tensor_equal.both_sides(range(0, x.size, block), x.size)
    test_tensor_equal.assert_sees_one_change(np.asarray(x), positions, "pallas_cpu")
