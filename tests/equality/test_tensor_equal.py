"""What `tensor_equal` counts as equal, and what it accepts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.equality.support import FLOATS, equal, with_bits_flipped
from tests.sampling import sample_product
from tests.support import (
    EVERY_IMPLEMENTATION,
    cann_cases,
    on_cpu_only,
    spec,
)

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
@sample_product(2, dtype=FLOATS)
def test_floats_compare_by_value(implementation, dtype):
    subnormal = float(jnp.finfo(dtype).smallest_subnormal)
    for a, b, expected in [
        (0.0, -0.0, True),
        (np.inf, np.inf, True),
        (subnormal, subnormal, True),
        (np.inf, -np.inf, False),
        (np.nan, np.nan, False),
        (1.0, np.nan, False),
        (subnormal, 0.0, False),
        (subnormal, -subnormal, False),
    ]:
        x, y = np.array([2, a], dtype), np.array([2, b], dtype)
        assert equal(x, y, implementation) == expected, (a, b)
    same = jnp.array([2, np.nan], dtype)
    assert not jax.jit(lambda x: jao.tensor_equal(x, x, implementation=implementation))(same)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [((), (1,), False), ((2, 3), (6,), False), ((0, 3), (3, 0), False), ((0, 3), (0, 3), True)],
)
def test_nothing_broadcasts(x, y, expected):
    assert equal(np.ones(x), np.ones(y)) == expected


def scalar(value, dtype):
    return np.array([value], dtype)


@pytest.mark.parametrize("is_x64", [False, True], ids=["32-bit mode", "64-bit mode"])
@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (scalar(16777217, np.int32), scalar(16777216, np.float32), True),
        (scalar(2049, np.int32), scalar(2048, np.float16), True),
        (scalar(257, np.int32), scalar(256, jnp.bfloat16), False),
        (scalar(-1, np.int8), scalar(255, np.uint8), False),
        (scalar(True, bool), scalar(2, np.int32), False),
        (scalar(True, bool), scalar(1, np.float16), True),
        (scalar(1 + 2**-10, np.float16), scalar(1, jnp.bfloat16), False),
        (scalar(1e-39, jnp.bfloat16), scalar(0, np.float32), False),
        (scalar(2**32, np.int64), scalar(0, np.int64), False),
        (scalar(2**32, np.int64), scalar(0, np.int32), False),
        (scalar(-7, np.int64), scalar(-7, np.int8), True),
        (scalar(2**32, np.int64), scalar(2**32, np.float32), True),
        (scalar(2**53 + 1, np.int64), scalar(2**53, np.float64), True),
        (scalar(1 + 2**-40, np.float64), scalar(1, np.float64), False),
        (scalar(0.1, np.float64), scalar(0.1, np.float32), False),
        (scalar(0.5, np.float64), scalar(0.5, jnp.bfloat16), True),
        (scalar(0.5, np.float64), scalar(0, np.int32), False),
        (scalar(0, np.float64), scalar(1e-40, np.float32), False),
        (scalar(2.0**-140, np.float64), scalar(2.0**-140, np.float32), True),
        (scalar(-0.0, np.float64), scalar(0.0, np.float64), True),
        (scalar(np.nan, np.float64), scalar(np.nan, np.float64), False),
        (scalar(5e-324, np.float64), scalar(0, np.float64), False),
    ],
    ids=lambda value: f"{value.dtype}:{value[0]}" if isinstance(value, np.ndarray) else "",
)
def test_mixed_and_64_bit_dtypes(is_x64, x, y, expected):
    with jax.enable_x64(is_x64):
        assert equal(x, y) == equal(y, x) == expected
        if is_x64 or y.dtype.itemsize < 8:  # Otherwise jit narrows y before we see it.
            assert jax.jit(functools.partial(jao.tensor_equal, x))(y) == expected


def test_numpy_bools_compare_as_stored_bytes():
    assert not equal(np.uint8([2]).view(bool), np.array([True]))


def test_strided_numpy_views():
    x = np.arange(12).reshape(3, 4)
    assert equal(x.T, x.T.copy())
    assert not equal(x[:, ::2], x[:, 1::2])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.uint32, np.int32, "only with themselves; got x uint32 and y int32"),
        (np.float32, np.uint16, "only with themselves"),
        (np.uint64, np.uint8, "only with themselves"),
        (np.complex64, np.complex64, "x must be bool.*got complex64"),
        (np.float32, jnp.int4, "y must be bool.*got int4"),
    ],
)
def test_dtypes_are_checked_before_shapes(x, y, message):
    with pytest.raises(TypeError, match=message):
        jao.tensor_equal(np.zeros(1, x), np.zeros(2, y))


def test_usable_inside_a_differentiated_function():
    def function(x):
        return jnp.where(jao.tensor_equal(x, x), 2 * x, 3 * x).sum()

    assert jax.grad(function)(jnp.ones(2)).tolist() == [2, 2]


@on_cpu_only
@pytest.mark.parametrize("implementation", [None, "xla"])
@sample_product(2, dtype=[jnp.float32, jnp.bfloat16, jnp.uint8])
def test_no_copy_of_the_operands(implementation, dtype):
    x = spec((4096, 4096), dtype)
    function = functools.partial(jao.tensor_equal, implementation=implementation)
    memory = jax.jit(function).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.size // 4


def draw_as_described(rng, described):
    dtype, shape, (low, high) = (
        jnp.dtype(described["dtype"]),
        described["shape"],
        described["range"],
    )
    if dtype == np.bool_:
        return rng.integers(0, 2, shape, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(max(int(low), np.iinfo(dtype).min), int(high), shape, dtype, True)
    return rng.uniform(low, high, shape).astype(dtype)


@pytest.mark.parametrize("case", cann_cases("tensor_equal_cases.json"))
@pytest.mark.thorough
def test_canns_case(case):
    rng = np.random.default_rng(0)
    x, y = draw_as_described(rng, case["x"]), draw_as_described(rng, case["y"])
    assert equal(x, y) == np.array_equal(x, y)
    assert equal(x, x.copy())
    for position in (0, x.size // 2, x.size - 1):
        assert not equal(x, with_bits_flipped(x, position))
