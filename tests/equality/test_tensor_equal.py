"""tensor_equal."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.support import (
    EVERY_AND_CPU,
    GPU_KERNELS,
    TPU_KERNELS,
    on_cpu_only,
    spec,
    tiled,
    upstream_cases,
)

pytestmark = pytest.mark.usefixtures("no_races")

FLOATS = [np.float32, np.float16, jnp.bfloat16]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def equal(x, y, implementation=None):
    result = jao.tensor_equal(x, y, implementation=implementation)
    assert (result.shape, result.dtype) == ((), np.bool_)
    return bool(result)


def with_byte_changed(x, position, byte=0, mask=1):
    y = x.copy()
    y.reshape(-1).view(np.uint8).reshape(x.size, -1)[position, byte] ^= mask
    return y


def assert_sees_one_change(x, positions, implementation):
    """At each position in turn: the lowest bit, or at every other one the highest byte."""
    assert equal(x, x.copy(), implementation)
    for turn, position in enumerate(positions):
        change = (-1, 0x80) if turn % 2 and x.dtype != np.bool_ else (0, 1)
        assert not equal(x, with_byte_changed(x, position, *change), implementation), position


def both_sides(boundaries, size):
    return sorted(
        {0, size - 1} | {b + side for b in boundaries for side in (-1, 0) if 0 < b < size}
    )


def draw(shape, dtype):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def tiling_of(x, implementation):
    return jao.explain(lambda x: jao.tensor_equal(x, x, implementation=implementation), x)[0].tiling


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, np.float64, np.bool_])
def test_one_change_anywhere(dtype):
    x = draw(70, dtype)
    assert_sees_one_change(x, np.repeat(np.arange(70), 2), tiled("xla", tile=5))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float64])
@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.usefixtures("x64")
def test_one_change_in_64_bit_mode(dtype, implementation):
    assert_sees_one_change(draw(70, dtype), np.repeat(np.arange(70), 2), implementation)


@on_cpu_only
@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_one_change_at_each_default_span(dtype):
    """Upstream missed changes beyond its first chunk, in integers over 4 MB."""
    x = draw(2_100_001, dtype)
    ends = tiling_of(x, "xla").span_ends
    assert len(ends) > 3
    assert_sees_one_change(x, both_sides([*ends, x.size // 32 * 32], x.size), "xla")


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.float32])
def test_one_change_at_each_gpu_tile(implementation, dtype):
    words = max(np.dtype(dtype).itemsize // 4, 1)
    x, forced = draw((7 * 256 + 38) // words, dtype), tiled(implementation, tile=256, max_blocks=2)
    tiling = tiling_of(draw(x.size * words, np.int32), forced)
    assert (tiling.blocks, tiling.tiles_per_block, tiling.tail) == (2, 4, 38)
    boundaries = [*range(0, x.size, 256 // words), x.size - 256 // words]
    assert_sees_one_change(x, both_sides(boundaries, x.size), forced)


@pytest.mark.parametrize("implementation", TPU_KERNELS)
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.float32])
@pytest.mark.thorough
def test_one_change_at_each_flat_tpu_block(implementation, dtype):
    block = 4096 // np.dtype(dtype).itemsize
    x, forced = draw(9 * block + 37, dtype), tiled(implementation, tile=block)
    assert tiling_of(x, forced).grid == (10,)
    assert_sees_one_change(x, both_sides(range(0, x.size, block), x.size), forced)


@pytest.mark.parametrize("implementation", TPU_KERNELS)
def test_one_change_at_each_tpu_block_corner(implementation):
    """The interpreter fills what lies beyond the array with NaN, which must not count."""
    x, forced = draw((19, 384), np.float32), tiled(implementation, tile=2048)
    assert tiling_of(x, forced).block == (8, 256)
    rows, columns = both_sides([8, 16], 19), both_sides([256], 384)
    assert_sees_one_change(x, [r * 384 + c for r in rows for c in columns], forced)


@pytest.mark.parametrize("implementation", [*GPU_KERNELS, *TPU_KERNELS])
@pytest.mark.parametrize("dtype", [np.uint16, np.uint64, np.bool_])
def test_kernels_at_their_default_tiling(implementation, dtype):
    x = draw(140_001 if "tpu" in implementation else 5001, dtype)
    assert_sees_one_change(x, [x.size // 2, x.size - 1], implementation)


@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
@pytest.mark.parametrize("dtype", FLOATS)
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


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit mode", "64-bit mode"])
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
def test_mixed_and_64_bit_dtypes(wide, x, y, expected):
    with jax.enable_x64(wide):
        assert equal(x, y) == equal(y, x) == expected
        if wide or y.dtype.itemsize < 8:  # else the caller's jit narrows y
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
        (np.float32, jnp.float8_e5m2, "y must be bool.*got float8_e5m2"),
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
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.uint8])
def test_no_copy_of_the_operands(dtype):
    x = spec((4096, 4096), dtype)
    memory = jax.jit(jao.tensor_equal).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.size // 4


@pytest.mark.slow
def test_a_change_past_2_to_the_31_elements():
    x = jnp.zeros((2**16 + 1, 2**15), jnp.int8)
    assert not equal(x, x.at[-1, -1].set(1))
    assert equal(x, x)


def _upstream_array(rng, described):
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


@pytest.mark.parametrize("case", upstream_cases("tensor_equal_cases.json"))
@pytest.mark.thorough
def test_upstream_case(case):
    rng = np.random.default_rng(0)
    x, y = _upstream_array(rng, case["x"]), _upstream_array(rng, case["y"])
    assert equal(x, y) == np.array_equal(x, y)
    assert equal(x, x.copy())
    for position in (0, x.size // 2, x.size - 1):
        assert not equal(x, with_byte_changed(x, position))
