"""Results that are in range, although a number, a scale or a step on the way is not."""

import functools

import jax
import numpy as np
import pytest

from jax_ascend_ops import elewise
from jax_ascend_ops.testing.comparison import Tolerance
from tests.elewise.oracle import BF16, F16, F32
from tests.support import (
    ALL_BUT_THE_CPU_KERNEL,
    EVERY_IMPLEMENTATION,
    assert_matches,
    thorough,
)

pytestmark = pytest.mark.usefixtures("no_races")

eagerly_and_jitted = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eagerly_and_jitted
def test_a_number_outside_float16_keeps_its_value(run):
    def f16(*values):
        return np.float16(values)

    assert_matches(run(elewise.mul)(f16(2**-6), 2.0**17), f16(2048))
    assert_matches(run(elewise.mul)(2**17, f16(2**-6)), f16(2048))
    assert_matches(run(elewise.mul)(f16(60000), 1e-8), f16(6e-4))
    assert_matches(run(elewise.mul)(f16(1000), 1e-7), f16(1e-4))
    assert_matches(run(elewise.realdiv)(f16(2048), 2.0**17), f16(0.015625))
    assert_matches(run(elewise.realdiv)(1e5, f16(100)), f16(1000))
    assert_matches(run(elewise.add)(f16(-60000), 70000.0), f16(10000))
    assert_matches(run(elewise.sub)(f16(60000), 70000.0), f16(-10000))
    assert_matches(run(elewise.dequant_per_channel)(np.int8([0, 100]), 1e-8), f16(0, 1e-6))
    assert_matches(run(elewise.dequant_per_channel)(np.int8([0, 1]), 1e5), f16(0, 65504))
    assert_matches(run(elewise.quant)(f16(0, 2**-17, -(2**-15)), 2.0**17), np.int8([0, 1, -4]))
    assert_matches(run(elewise.quant_per_channel)(f16(0, 2**-24), 2.0**-27), np.int8([0, 8]))


@eagerly_and_jitted
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_number_within_range_is_rounded_to_the_arrays_dtype(run, dtype):
    x = np.arange(1, 200).astype(dtype)
    assert_matches(run(elewise.mul)(x, 0.1), x * dtype.type(0.1))
    assert run(elewise.equal)(x[:1] / dtype.type(10), 0.1) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_every_implementation_takes_such_a_number(implementation):
    x, options = np.float16([2**-6, 2048]), {"implementation": implementation}
    assert_matches(elewise.mul(x, 2.0**17, **options), np.float16([2048, np.inf]))
    assert_matches(elewise.realdiv(x, 2.0**17, **options), np.float16([2**-23, 2**-6]))
    got = elewise.dequant_per_channel(np.int8([0, 100]), 1e-8, **options)
    assert_matches(got, np.float16([0, 1e-6]))
    x = np.float16([0, 1, -3, 40]) * np.float16(2**-17)
    assert elewise.quant_per_channel(x, x[1:2], **options).tolist() == [0, 1, -3, 40]


def test_a_scale_whose_reciprocal_overflows_float16():
    x = np.float16([0, 1, -3, 40]) * np.float16(2**-17)
    for scale in (x[1:2], np.full(4, x[1])):
        assert elewise.quant_per_channel(x, scale).tolist() == [0, 1, -3, 40]


@pytest.mark.parametrize("name", ["less", "greater", "equal"])
@pytest.mark.parametrize(
    ("dtype", "sizes", "is_traced"),
    [
        (F16, (1e5, 1e-10), False),
        (F16, (1e5, 1e-10), True),
        thorough(BF16, (3.4e38, 1e-50), False),
        thorough(F32, (1e300, 1e-50), False),
    ],
    ids=str,
)
def test_comparisons_with_such_a_number(name, dtype, sizes, is_traced):
    limits = jax.numpy.finfo(dtype)
    x = np.array([0, limits.smallest_subnormal, 1, limits.max, np.inf], dtype)
    x = np.concatenate([x, -x])
    function, expected = getattr(elewise, name), getattr(np, name)
    function = jax.jit(function) if is_traced else function
    for number in (*sizes, *(-size for size in sizes)):
        assert_matches(function(x, number), np.int8(expected(np.float64(x), number)))
        assert_matches(function(number, x), np.int8(expected(number, np.float64(x))))


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("number", [1e-40, -1e50, thorough(1e-70), thorough(1e300)])
def test_a_factor_outside_float32_keeps_its_value(number, is_jitted):
    def results(x):
        products = elewise.mul(x, number), elewise.mul(number, x), elewise.muls(x, number)
        return *products, elewise.realdiv(x, number), elewise.realdiv(number, x)

    x = np.float32([0, 3e-38, -1e-30, 1e-3, 1e30, -3e38, np.inf])
    with np.errstate(all="ignore"):
        wide = np.float64(x)
        expected = np.float32([*[wide * number] * 3, wide / number, number / wide])
    got = np.array((jax.jit(results) if is_jitted else results)(x))
    assert_matches(got, expected, Tolerance(ulps=1, absolute=2.0**-126))


@pytest.mark.parametrize("number", [70000.0, 1e-9, jax.numpy.asarray(70000.0)], ids=str)
def test_debug_nans_accepts_a_number_that_equals_nothing(number):
    with jax.debug_nans(True), jax.disable_jit():
        assert not elewise.equal(np.float16([0, 1, 65504, np.inf]), number).any()


def test_other_numbers_outside_float32_are_refused_unless_every_result_is_right():
    x = np.float32([2.0**-100])
    for number in (2.0**200, 2.0**-200):
        with pytest.raises(ValueError, match="input_scale is outside the range of float32"):
            elewise.quant(x, number)
    with pytest.raises(ValueError, match="y is outside the range of float32"):
        elewise.add(np.float32([-3e38]), 5e38)
    assert [elewise.add(x, number)[0] for number in (1e-50, -1e300)] == [x[0], -np.inf]
    assert elewise.add(x.astype(BF16), float(np.finfo(F32).min)) == -np.inf


def test_a_bool_is_a_number_only_beside_another():
    for function in (elewise.add, elewise.mul, elewise.realdiv):
        with pytest.raises(TypeError, match=r"x must be .*; got bool"):
            function(True, True)
    for function in (elewise.neg, elewise.sin):
        with pytest.raises(TypeError, match=r"x must be .*; got bool"):
            function(True)
    assert [elewise.less(False, True), elewise.equal(True, False)] == [1, 0]
    assert_matches(elewise.add(True, 2), np.int32(3))
    assert_matches(elewise.mul(np.float16([2]), True), np.float16([2]))


def test_float64_is_truncated_before_jax_narrows_it():
    x = np.float64([0.99999999, 16777217, -126.99999999, 2**31 - 1.5, 1e300, -np.inf, np.nan])
    top = 2**31 - 1
    assert_matches(elewise.cast(x, np.int32), np.int32([0, 16777217, -126, top - 1, top, ~top, 0]))
    assert_matches(elewise.cast(x, np.int8), np.int8([0, 127, -126, 127, 127, -128, 0]))
    assert elewise.cast(0.99999999, np.int32) == 0


@pytest.mark.parametrize("name", ["less", "greater", "equal"])
def test_float64_on_the_host_is_compared_exactly(name):
    x = np.float64([1, 1 + 1e-12, 1e300, 2e300, 1e-60, 0, -0.0, np.nan, 16777217])
    for y in (x[:, None], 1.0, 1e-60, 16777216):
        assert_matches(getattr(elewise, name)(x, y), np.int8(getattr(np, name)(x, y)))


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
@pytest.mark.parametrize("asymmetric", [True, thorough(False)])
@pytest.mark.parametrize("dtype", [F32, thorough(BF16)], ids=str)
def test_dynamic_quant_reads_back_rows_of_any_size(implementation, asymmetric, dtype):
    constant = [[value] * 4 for value in (3, -0.37, 3e38, 1e-30, 0)]
    x = np.array([*constant, [-3e38, 1e38, 0, 2e38], [2e38, 3e38] * 2, [1e-20, -3e-20] * 2], dtype)
    quantise = functools.partial(elewise.dynamic_quant, implementation=implementation)
    q, scale, *offset = (np.float64(each) for each in quantise(x, asymmetric=asymmetric))
    restored = (q - (offset[0][:, None] if offset else 0)) * scale[:, None]
    exact = np.float64(x)
    step = np.ptp(exact, axis=1) / 255 if asymmetric else abs(exact).max(1) / 127
    assert (abs(restored - exact) <= 0.501 * step[:, None]).all()


def test_the_gradient_of_a_constant_row_that_is_read_back():
    def restored(value):
        q, scale, offset = elewise.dynamic_quant(jax.numpy.full((1, 4), value), asymmetric=True)
        return ((q - offset) * scale)[0, 0]

    assert_matches(jax.value_and_grad(restored)(3.0), list(np.float32([3, 1])), Tolerance(ulps=1))
