"""What the Elewise functions accept and refuse: dtypes, Python numbers, 64 bits and shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops import elewise
from tests.elewise.oracle import BF16, CALLS, F16, F32, I8, I32, NUMBERS
from tests.elewise.support import MATRIX, ROW, check, draw
from tests.support import assert_matches, spec

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("name", elewise.__all__)
def test_the_oracles_calls_include_every_accepted_dtype(name):
    calls = [(dtypes, options) for each, dtypes, options in CALLS if each == name]
    dtypes, options = calls[0]
    function = functools.partial(getattr(elewise, name), **options)
    for other in {*NUMBERS, I8} - {dtypes[0] for dtypes, _ in calls}:
        operands = [spec((2, 2), other if each == dtypes[0] else each) for each in dtypes]
        with pytest.raises(TypeError, match="x must be"):
            jax.eval_shape(function, *operands)


def test_python_numbers():
    x = np.float16([1, 2])
    assert_matches(elewise.sub(1, x), np.float16([0, -1]))
    assert_matches(jax.jit(elewise.mul)(x, 0.5), np.float16([0.5, 1]))
    assert_matches(jax.jit(elewise.muls)(x, 3), np.float16([3, 6]))
    assert_matches(jax.jit(elewise.quant)(x, 3.0), np.int8([3, 6]))
    assert_matches(elewise.less(x, 1.5), np.int8([1, 0]))
    assert_matches([elewise.add(1, 2), elewise.add(1, 0.5)], [np.int32(3), np.float32(1.5)])
    assert_matches([elewise.realdiv(1, 4), elewise.tanh(0)], [np.float32(0.25), np.float32(0)])
    assert_matches(elewise.logical_and(np.int8([0, -3]), True), np.int8([0, 1]))
    assert_matches(elewise.logical_or(np.array([False, True]), 0), np.int8([0, 1]))
    assert_matches(elewise.dequant_per_channel(np.int8([3]), 0.5, 1), np.float16([1]))


def test_a_weakly_typed_array_keeps_its_dtype():
    got = elewise.dequant_per_channel(np.int8([100]), jnp.full((1,), 1000.0))
    assert_matches(got, np.float32([100000]))


def test_a_traced_integer_does_not_wrap_to_false():
    assert jax.jit(elewise.logical_not)(256) == 0


def test_default_casts():
    targets = [elewise.cast(np.ones(2, dtype)).dtype for dtype in (F32, F16, BF16, I32, bool)]
    assert targets == [F16, F32, F32, F32, F32]


def test_int64_without_64_bit_mode():
    big = np.int64([2**30, -5])
    assert_matches(elewise.less(big, np.int64(0)), np.int8([0, 1]))
    assert_matches(elewise.sub(big, 1), np.int32([2**30 - 1, -6]))
    for call in (
        lambda: elewise.add(big, big),
        lambda: elewise.equal(big * 4, 0),
        lambda: elewise.neg(big * -2),
    ):
        with pytest.raises(
            ValueError, match="does not fit in int32; for int64, turn on jax_enable_x64"
        ):
            call()
    with pytest.raises(ValueError, match="int64 needs jax_enable_x64"):
        elewise.cast(big, np.int64)


def test_64_bit_mode(x64):
    big, wide = np.int64([2**62, 2**53 + 1]), np.float64([[1e-310, 2.5, -300, 1e300]])
    assert_matches(elewise.add(big, 1), big + 1)
    assert_matches(elewise.greater(big, 2**53), np.int8([1, 1]))
    assert_matches(elewise.cast(np.int32([-7]), np.int64), np.int64([-7]))
    assert_matches(elewise.greater(wide, 0), np.int8([[1, 1, 0, 1]]))
    assert_matches(elewise.quant(wide, 1, 2), np.int8([[2, 4, -128, 127]]))
    check("dynamic_quant", wide[:, 1:3])
    for implementation in (None, "interpret_tpu"):
        check(
            "quant",
            draw((9, 9), F16),
            input_scale=0.3,
            input_offset=2,
            implementation=implementation,
        )
    with pytest.raises(jao.UnsupportedError, match="no int64 arithmetic"):
        elewise.add(big, big, implementation="interpret_tpu")


def test_empty_arrays():
    assert elewise.add(np.ones((0, 3), F32), ROW).shape == (0, 3)
    assert [each.shape for each in elewise.dynamic_quant(np.ones((0, 40), F16))] == [(0, 40), (0,)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: elewise.add(MATRIX, MATRIX.astype(F16)),
            TypeError,
            "same dtype.* got float32 and float16",
        ),
        (
            lambda: elewise.add(MATRIX, MATRIX.T),
            ValueError,
            r"must broadcast; got shapes \(2, 3\) and \(3, 2\)",
        ),
        (
            lambda: elewise.add(np.int32([1]), 0.5),
            TypeError,
            "y must be an integer, to go with int32",
        ),
        (lambda: elewise.logical_or(np.int8([1]), 256), ValueError, "y must fit in int8; got 256"),
        (lambda: elewise.realdiv(np.int32([1]), 2), TypeError, "x must be float32, .* got int32"),
        (lambda: elewise.logical_not(MATRIX), TypeError, "x must be int8; got float32"),
        (
            lambda: elewise.muls(MATRIX, ROW),
            TypeError,
            r"var_attr must be one real number; got float32\[3\]",
        ),
        (
            lambda: elewise.cast(MATRIX, "half precision"),
            TypeError,
            "out_tensor_type must be a dtype",
        ),
        (lambda: elewise.cast(MATRIX, np.complex64), TypeError, "out_tensor_type must be float32"),
        (lambda: elewise.quant(MATRIX, 1, 0.5), TypeError, "input_offset must be an integer"),
        (lambda: elewise.quant(MATRIX, 1, 2**15), ValueError, "input_offset must fit in 16 bits"),
        (
            lambda: elewise.quant_per_channel(MATRIX, ROW[None]),
            ValueError,
            "exactly the trailing extents",
        ),
        (
            lambda: elewise.quant_per_channel(MATRIX, ROW.astype(F16)),
            TypeError,
            "scale must have the dtype of x",
        ),
        (lambda: elewise.quant_per_channel(MATRIX, ROW, ROW), TypeError, "offset must be int8"),
        (
            lambda: elewise.quant_per_channel(MATRIX, ROW, np.int8([1])),
            ValueError,
            "the shape of scale",
        ),
        (lambda: elewise.dequant_per_channel(MATRIX, ROW), TypeError, "x must be int8"),
        (lambda: elewise.dynamic_quant(ROW), ValueError, "2 or more axes"),
        (lambda: elewise.dynamic_quant(MATRIX[:, :0]), ValueError, "rows that are not empty"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
