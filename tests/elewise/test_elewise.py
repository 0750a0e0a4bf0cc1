"""The Elewise types against NumPy. sin and cos have more tests in test_trig.py."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops import elewise
from jax_ascend_ops.testing.comparison import EXACT, Tolerance, unit_in_last_place
from tests.elewise.oracle import BF16, CALLS, F16, F32, I32, expected
from tests.support import (
    CPU_KERNEL,
    EVERY_IMPLEMENTATION,
    GPU_KERNELS,
    KERNELS,
    XLA_AND_CPU,
    assert_matches,
    cpu_kernels,
    needs_gpu_kernels,
    on_cpu_only,
    spec,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")


def check(name, *arrays, implementation=None, tolerance=EXACT, **options):
    got = getattr(elewise, name)(*arrays, **options, implementation=implementation)
    assert_matches(got, expected(name, *arrays, **options), tolerance)


def draw(shape, dtype, seed=0, special=True):
    rng = np.random.default_rng(seed)
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        wide = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.where(rng.random(shape) < 0.5, wide, wide % 3).astype(dtype)
    x = np.asarray(rng.standard_normal(shape) * 10 ** rng.uniform(-1, 2.5, shape))
    x = np.where(rng.random(shape) < 0.3, x.round() / 2, x)
    if special and x.size > 16:
        x.flat[seed : seed + 8] = 0, -0.0, np.inf, -np.inf, np.nan, 3e9, -3e9, 65520
    with np.errstate(over="ignore"):
        return x.astype(dtype)


@pytest.mark.parametrize(
    "implementation",
    [
        "xla",
        *(
            pytest.param(
                *getattr(each, "values", [each]),
                marks=[pytest.mark.thorough, *getattr(each, "marks", ())],
            )
            for each in ("reference", *KERNELS)
        ),
    ],
)
@pytest.mark.parametrize("name", elewise.__all__)
def test_every_dtype(name, implementation):
    for _, dtypes, options in (call for call in CALLS if call[0] == name):
        shapes = (12, 128), (128,), (128,)
        arrays = list(map(draw, shapes, dtypes, range(3)))
        ulps = {"sin": 4, "cos": 4, "tanh": 5}.get(name, 0)
        if name == "muls" and dtypes[0] != F32:
            ulps = 1  # rounded twice
        tolerance = Tolerance(ulps if dtypes[0] == F32 else min(ulps, 1))
        check(name, *arrays, **options, implementation=implementation, tolerance=tolerance)


@cpu_kernels
@pytest.mark.parametrize("name", ["sin", "cos", "dynamic_quant"])
def test_every_dtype_on_the_cpu_kernels(name):
    test_every_dtype(name, "pallas_cpu")


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    "shapes",
    [
        ((19, 300), (300,)),
        ((41, 1), (1, 136)),
        ((3, 1, 9, 7), (2, 9, 1)),
        ((2, 20, 128), (2, 1, 1)),
        ((), (1031,)),
        ((1,), ()),
    ],
)
def test_broadcasts_and_tails(implementation, shapes):
    arrays = [draw(shape, F32, seed) for seed, shape in enumerate(shapes)]
    check("sub", *arrays, implementation=tiled(implementation, tile=1024))


@pytest.mark.parametrize(
    ("platform", "kernel"),
    [pytest.param("cuda", "pallas_gpu", marks=needs_gpu_kernels), ("tpu", "pallas_tpu")],
)
@pytest.mark.parametrize("shape", [(384,), (256, 1), (2, 1, 1), ()])
def test_a_broadcast_operand_reaches_the_kernel_small(platform, kernel, shape):
    function = functools.partial(elewise.add, implementation=kernel)
    traced = jax.jit(function).trace(spec((2, 256, 384), BF16), spec(shape, BF16))
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    (call,) = (line for line in lines if "stablehlo.custom_call" in line)
    operand_types = call.rpartition(" : (")[2].partition(") ->")[0].split(", ")
    sizes = [np.prod([int(n) for n in each[7:].split("x")[:-1]]) for each in operand_types]
    assert sizes[0] == 2 * 256 * 384
    assert sizes[1] <= 2 * 384


EVERY_16_BIT = [
    ("neg", {}, 0),
    ("tanh", {}, 0.502),
    ("muls", {"var_attr": 0.3}, 0.501),
]


@pytest.mark.parametrize("implementation", ["reference", "xla", *KERNELS])
@pytest.mark.parametrize("dtype", [F16, BF16])
@np.errstate(invalid="ignore")
def test_every_16_bit_value(implementation, dtype):
    """Run with -s for the worst errors."""
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    label = implementation
    if implementation == "interpret_gpu":
        implementation = tiled(implementation, tile=2**15)  # fewer blocks to interpret
    wide = np.float64(x)
    exact = {"neg": -wide, "tanh": np.tanh(wide), "muls": wide * np.float64(np.float32(0.3))}
    for name, options, bound in EVERY_16_BIT:
        got = np.float64(getattr(elewise, name)(x, **options, implementation=implementation))
        finite = np.isfinite(exact[name])
        np.testing.assert_array_equal(got[~finite], exact[name][~finite])
        if name == "muls":  # XLA's arithmetic flushes what is subnormal in float32
            finite &= (got != 0) | (abs(exact[name]) >= np.finfo(np.float32).tiny)
        errors = abs(got[finite] - exact[name][finite]) / unit_in_last_place(
            exact[name][finite], dtype
        )
        print(f"{name} {dtype} {label}: {errors.max():.5f} ULP", file=sys.stderr)
        assert errors.max() <= bound
    for target in (F32, I32):
        check("cast", x, out_tensor_type=target, implementation=implementation)
    check("quant", x, input_scale=0.37, input_offset=5, implementation=implementation)


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
def test_comparisons_see_subnormals(implementation):
    x = np.float32([1e-45, -1e-45, 0.0, -0.0, 2e-45, np.nan, -np.inf])
    for name in ("less", "greater", "equal"):
        check(name, x[:, None], x, implementation=implementation)


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
def test_ties_and_limits(implementation):
    x = np.float16(
        [0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 127.5, 200, np.inf, -127.5, -128.5, -np.inf, np.nan]
    )
    to_even = np.int8([0, 2, 2, 0, -2, 126, 127, 127, 127, -128, -128, -128, 0])
    run = {"implementation": implementation}
    assert_matches(elewise.quant(x, **run), to_even)
    two = np.full(x.shape, 2, F16)
    assert_matches(
        elewise.quant_per_channel(2 * x, two, min_neg_127=True, **run), to_even.clip(-127)
    )

    rows = np.float16([[0.5, 1.5, 2.5, -0.5, -126.5, 127], [-127, 0, 0, 0, 0, 0.4998], [0] * 6])
    away = np.int8([[1, 2, 3, -1, -127, 127], [-127, 0, 0, 0, 0, 0], [0] * 6])
    assert_matches(elewise.dynamic_quant(rows, **run), (away, np.float32([1, 1, 0])))
    got = elewise.dynamic_quant(
        np.float16([[0, 127, 128, 255], [3, 3, 3, 3]]), asymmetric=True, **run
    )
    codes = np.int8([[-128, -1, 1, 127], [0] * 4])
    assert_matches(got, (codes, np.float32([1, 0]), np.float32([-127.5, -0.0])))

    q, scale = np.int8([127, -128, 127]), np.float16([1, 1, 1000])
    got = elewise.dequant_per_channel(q, scale, np.int8([-128, 127, 0]), **run)
    assert_matches(got, np.float16([255, -255, 65504]))


def test_the_offset_is_added_before_the_code_is_rounded():
    """0.51 + 100 is 100.5 in float16, which ties to 100. In float32 it would give 101."""
    x = np.float16([0.51, 0.5])
    assert elewise.quant(x, 1, 100).tolist() == [100, 100]
    assert elewise.quant(x, 1, 1).tolist() == [2, 2]
    assert elewise.quant(np.float32(x), 1, 100).tolist() == [101, 100]


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@np.errstate(invalid="ignore")
def test_a_scale_of_one_element_is_a_product(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(F16).astype(dtype)
    for scale in (0.37, 1e-5, 30000):
        check("quant_per_channel", x, np.full((1, 1), scale, dtype))
    as_divisor = np.full(x.shape, 0.37, dtype)
    check("quant_per_channel", x, as_divisor)
    if dtype == F16:
        assert (
            elewise.quant_per_channel(x, as_divisor) != elewise.quant_per_channel(x, 0.37)
        ).any()


def test_an_empty_offset_means_zero():
    x, scale = draw((4, 3, 5), F16), np.full((3, 5), 0.5, F16)
    assert_matches(
        elewise.quant_per_channel(x, scale, np.zeros(0, F16)),
        expected("quant_per_channel", x, scale),
    )


@pytest.mark.parametrize("implementation", ["xla", *KERNELS, CPU_KERNEL])
@pytest.mark.parametrize(
    ("shape", "asymmetric"), [((2, 35, 100), False), ((3, 1162), True), ((5, 3), True)]
)
def test_rows_of_other_widths(implementation, shape, asymmetric):
    x = draw(shape, BF16, special=False)
    x[..., 0, -1] = 4000  # the peak lies in the tail
    x[..., 1, :] = -abs(x[..., 1, :]) - 1
    x[..., 2, :] *= BF16.type(1e-16)
    if implementation == "interpret_tpu":
        implementation = tiled(implementation, tile=1024)
    check("dynamic_quant", x, asymmetric=asymmetric, implementation=implementation)


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_a_nan_anywhere_in_a_long_row_shows_in_its_scale(dtype, implementation):
    x = np.ones((64, 1024), dtype)
    x[np.arange(64), np.arange(64) * 16] = np.resize([np.nan, -np.nan], 64)
    for asymmetric in (False, True):
        q, scale, *_ = elewise.dynamic_quant(
            x, asymmetric=asymmetric, implementation=implementation
        )
        assert np.isnan(scale).all()
        assert not q.any()


def test_division_by_a_constant_is_a_division():
    x = draw((4096,), F32)
    assert_matches(
        jax.jit(lambda x: elewise.realdiv(x, 3))(x), expected("realdiv", x, np.float32(3))
    )


def test_python_scalars():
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


def test_only_a_scalar_is_a_python_number():
    got = elewise.dequant_per_channel(np.int8([100]), jnp.full((1,), 1000.0))
    assert_matches(got, np.float32([100000]))
    assert jax.jit(elewise.logical_not)(256) == 0


def test_a_flat_row_has_a_finite_gradient():
    def offsets(x):
        return elewise.dynamic_quant(x, asymmetric=True)[2].sum()

    assert not jax.grad(offsets)(np.float32([[1, -2], [0, 0]]))[1].any()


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


X, ROW = np.float32([[0.5, -2, 3], [1, 4, -0.25]]), np.float32([2, -1, 0.5])
# The same function in jnp, and its float operands.
SMOOTH = {
    "cast": (lambda x: x.astype(F16), [X]),
    "muls": (jnp.multiply, [X, np.float32(3)]),
    "neg": (jnp.negative, [X]),
    "tanh": (jnp.tanh, [X]),
    "add": (jnp.add, [X, ROW]),
    "sub": (jnp.subtract, [X[:, :1], ROW]),
    "mul": (jnp.multiply, [X, ROW]),
    "realdiv": (jnp.divide, [X, ROW]),
}


@pytest.mark.parametrize(
    "implementation", [None, pytest.param("interpret_tpu", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_in_both_modes(name, implementation):
    plain, operands = SMOOTH[name]

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(function, *operands):
        y, pull_back = jax.vjp(function, *operands)
        return jax.jvp(function, operands, operands), pull_back(y + 1)

    ours = functools.partial(getattr(elewise, name), implementation=implementation)
    assert_matches(derivatives(ours, *operands), derivatives(plain, *operands), Tolerance(ulps=8))


def test_derivatives_around_the_quantisers():
    q = np.int8([[1, 2, 3], [4, 5, 6]])
    assert_matches(
        jax.grad(lambda s: elewise.dequant_per_channel(q, s).sum())(ROW), np.float32([5, 7, 9])
    )

    def round_trip(x):
        q, scale = elewise.dynamic_quant(x)
        return scale.sum() + (q + elewise.quant(x) + elewise.less(x, 0)).sum()

    assert_matches(jax.grad(round_trip)(X), np.float32([[0, 0, 1], [0, 1, 0]]) / 127)


def test_a_constant_infinity_gives_no_nan_tangent():
    assert jax.jvp(lambda y: elewise.mul(2.0, y), [np.float32(np.inf)], [np.float32(1)])[1] == 2


def test_vmap_over_a_smaller_operand():
    offsets = np.int8([[1, 2, 3], [0, 0, 9]])
    got = jax.vmap(elewise.quant_per_channel, (None, 0, 0))(X, X, offsets)
    assert_matches(
        got,
        np.stack(
            [expected("quant_per_channel", X, *each) for each in zip(X, offsets, strict=True)]
        ),
    )
    assert_matches(jax.vmap(elewise.muls, (None, 0))(X, ROW), ROW[:, None, None] * X)


def test_empty_arrays():
    assert elewise.add(np.ones((0, 3), F32), ROW).shape == (0, 3)
    assert [each.shape for each in elewise.dynamic_quant(np.ones((0, 40), F16))] == [(0, 40), (0,)]


@on_cpu_only
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_the_quantisers_make_no_large_temporaries(dtype):
    x, scale = spec((4096, 4096), dtype), spec((4096,), dtype)
    for function, operands in (
        (elewise.dynamic_quant, [x]),
        (elewise.quant_per_channel, [x, scale]),
    ):
        assert (
            jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes
            < 2**22
        )


def test_only_dynamic_quant_gets_its_kernel_unasked():
    def function(x):
        return elewise.dynamic_quant(elewise.add(x, x))

    calls = jao.explain(function, spec((256, 256), BF16), device="v5e")
    assert [call.implementation for call in calls] == ["xla", "pallas_tpu"]


@pytest.mark.parametrize("implementation", GPU_KERNELS)
def test_rows_that_the_gpu_kernel_declines(implementation):
    for width, reason in ((1, "rows of one element"), (2**14 + 1, "must fit in registers")):
        with pytest.raises(jao.UnsupportedError, match=reason):
            elewise.dynamic_quant(np.ones((2, width), F16), implementation=implementation)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: elewise.add(X, X.astype(F16)), TypeError, "one dtype.* got float32 and float16"),
        (
            lambda: elewise.add(X, X.T),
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
        (lambda: elewise.logical_not(X), TypeError, "x must be int8; got float32"),
        (
            lambda: elewise.muls(X, ROW),
            TypeError,
            r"var_attr must be one real number; got float32\[3\]",
        ),
        (lambda: elewise.cast(X, "half precision"), TypeError, "out_tensor_type must be a dtype"),
        (lambda: elewise.cast(X, np.complex64), TypeError, "out_tensor_type must be float32"),
        (lambda: elewise.quant(X, 1, 0.5), TypeError, "input_offset must be an integer"),
        (lambda: elewise.quant(X, 1, 2**15), ValueError, "input_offset must fit in 16 bits"),
        (
            lambda: elewise.quant_per_channel(X, ROW[None]),
            ValueError,
            "exactly the trailing extents",
        ),
        (
            lambda: elewise.quant_per_channel(X, ROW.astype(F16)),
            TypeError,
            "scale must have the dtype of x",
        ),
        (lambda: elewise.quant_per_channel(X, ROW, ROW), TypeError, "offset must be int8"),
        (lambda: elewise.quant_per_channel(X, ROW, np.int8([1])), ValueError, "the shape of scale"),
        (lambda: elewise.dequant_per_channel(X, ROW), TypeError, "x must be int8"),
        (lambda: elewise.dynamic_quant(ROW), ValueError, "2 or more axes"),
        (lambda: elewise.dynamic_quant(X[:, :0]), ValueError, "rows that are not empty"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
