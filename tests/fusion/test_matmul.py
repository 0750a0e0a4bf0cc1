"""`matmul`, and the kernels under it and `fuse`, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.fusion import primitives
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.fusion import epilogues
from tests.support import (
    EVERY_IMPLEMENTATION,
    GPU_KERNELS,
    KERNELS,
    TPU_KERNELS,
    assert_matches,
    spec,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")

BF16 = jnp.bfloat16


def integers(*shapes, dtype=BF16):
    """Sums of their products are exact in float32."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def small_tiles(implementation):
    """Several tiles along every axis, and on the GPU several for each block and a partial band."""
    if "gpu" in implementation:
        return tiled(implementation, tile_n=128, stages=2, blocks=3, band=2)
    return (
        tiled(implementation, tile=(128, 128, 128)) if "tpu" in implementation else implementation
    )


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
@pytest.mark.parametrize(
    ("transpose_x1", "transpose_x2"), [(x1, x2) for x1 in (False, True) for x2 in (False, True)]
)
def test_variants(implementation, transpose_x1, transpose_x2):
    x1, x2 = integers((2, 1, 40, 70), (2, 70, 24))
    (bias,) = integers((24,), dtype=np.float32)
    expected = np.float64(x1) @ np.float64(x2)
    options = {
        "transpose_x1": transpose_x1,
        "transpose_x2": transpose_x2,
        "implementation": implementation,
    }
    operands = x1.mT if transpose_x1 else x1, x2.mT if transpose_x2 else x2
    if transpose_x1 == transpose_x2:
        assert_matches(jao.matmul(*operands, **options), expected.astype(BF16), Tolerance(ulps=0.1))
    else:
        got = jao.matmul(*operands, bias, relu=transpose_x1, **options)
        expected = np.maximum(expected + bias, 0 if transpose_x1 else -np.inf)
        assert_matches(got, expected.astype(np.float32), Tolerance(ulps=0.1))


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
def test_where_the_product_is_rounded(implementation):
    """257 is no bfloat16. matmul adds its bias before it rounds; a fused `a @ b + c` after."""
    a, b, bias = np.ones((1, 257), BF16), np.ones((257, 1), BF16), np.full(1, -256, BF16)
    assert jao.matmul(a, b, bias, implementation=implementation).item() == 1
    if implementation in ("reference", "xla"):
        return  # XLA may keep excess precision, with or without fuse
    assert (
        jao.fuse(lambda a, b, c: a @ b + c, implementation=implementation)(a, b, bias).item() == 0
    )


def test_derivatives():
    x1, x2, bias, cotangent = integers((2, 3, 5), (4, 5), (1, 4), (2, 3, 4), dtype=np.float32)

    def function(*operands):
        return jao.matmul(*operands, transpose_x2=True, relu=True)

    active = x1 @ x2.T + bias > 0
    passed = cotangent * active
    expected = passed @ x2, np.einsum("bmn,bmk->nk", passed, x1), passed.sum((0, 1))[None]
    assert_matches(jax.vjp(function, x1, x2, bias)[1](cotangent), expected, Tolerance(ulps=0.1))
    tangent = jax.jvp(lambda x1: function(x1, x2, bias), [x1], [x1])[1]
    assert_matches(tangent, x1 @ x2.T * active, Tolerance(ulps=0.1))


def test_empty_operands():
    assert_matches(
        jao.matmul(np.ones((2, 0)), np.ones((0, 3)), np.ones(3)), np.ones((2, 3), np.float32)
    )
    assert jao.matmul(np.ones((0, 2, 4)), np.ones((4, 3))).shape == (0, 2, 3)
    with pytest.raises(jao.UnsupportedError, match="no terms to sum"):
        jao.matmul(np.ones((2, 0)), np.ones((0, 3)), implementation="interpret_tpu")


def test_it_is_fixpip_and_goes_to_xla():
    x = spec((256, 256), BF16)
    (call,) = jao.explain(
        lambda x, bias: jao.matmul(x, x, bias, relu=True), x, spec((256,)), device="v5e"
    )
    assert (call.implementation, str(call.tiling)) == ("xla", "template=Fixpip")
    assert "MatMulBias relu" in call.signature


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ([spec((2, 3)), spec((2, 3))], ValueError, "must agree in K; .* it is 3 and 2"),
        ([spec((3,)), spec((3, 3))], ValueError, "2 or more axes"),
        ([spec((2, 3, 3)), spec((3, 3, 3))], ValueError, "batch axes .* must broadcast"),
        ([spec((3, 3)), spec((3, 3), BF16)], TypeError, "one dtype; got float32 and bfloat16"),
        ([spec((3, 3), jnp.int8)] * 2, TypeError, "x1 must be float32, bfloat16 or float16"),
        ([spec((3, 3))] * 3, ValueError, r"bias must have shape \[N\] or \[1, N\], with N = 3"),
    ],
)
@pytest.mark.parametrize("function", [jao.matmul, jao.fuse(lambda *x: jao.matmul(*x))])
def test_bad_input(function, operands, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(function, *operands)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("m", "n", "k", "transposed"),
    [
        (328, 192, 320, False),
        (130, 131, 257, True),
        pytest.param(384, 256, 384, True, marks=pytest.mark.thorough),
        pytest.param(1, 1, 1, False, marks=pytest.mark.thorough),
    ],
)
def test_tiles_tails_and_every_kind_of_operand(implementation, m, n, k, transposed):
    a, b, full, row = integers(
        (k, m) if transposed else (m, k), (n, k) if transposed else (k, n), (m, n), (n,)
    )
    column, scalar = integers((m, 1), (), dtype=np.int8)
    mask = integers((m, n))[0] > 1

    def function(xp, product, full, row, column, scalar, mask):
        y = (product + full) * row - column.astype(np.float32) + scalar
        return xp.where(mask, y, 0), y > 0

    def traced(a, b, *sides):
        product = jnp.matmul(
            *((a.T, b.T) if transposed else (a, b)), preferred_element_type=jnp.float32
        )
        return function(jnp, product, *sides)

    sides = full, row, column, scalar, mask
    got = jao.fuse(traced, template="UBFuse", implementation=small_tiles(implementation))(
        a, b, *sides
    )
    product = np.float64(a.T) @ np.float64(b.T) if transposed else np.float64(a) @ np.float64(b)
    y, positive = function(np, product, np.float64(full), np.float64(row), *sides[2:])
    assert_matches(got, (np.float32(y), positive), Tolerance(ulps=0.1))


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("x2_shape", "side_shape"),
    [((64, 64), (3, 1, 64)), ((64, 64), (2, 1, 8, 1)), ((2, 3, 64, 64), (1, 3, 1, 1))],
)
def test_operands_broadcast_along_batch_axes(implementation, x2_shape, side_shape):
    operands = integers((2, 3, 8, 64), x2_shape, side_shape)
    fused = jao.fuse(
        lambda a, b, c: jnp.matmul(a, b, preferred_element_type=jnp.float32) + c,
        template="UBFuse",
        implementation=implementation,
    )
    a, b, c = map(np.float64, operands)
    assert_matches(fused(*operands), np.float32(a @ b + c), Tolerance(ulps=0.1))


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        pytest.param(*getattr(k, "values", [k]), jnp.float16, marks=getattr(k, "marks", ()))
        for k in GPU_KERNELS
    ]
    + [(kernel, jnp.float32) for kernel in TPU_KERNELS],
)
def test_the_other_dtype_of_each_kernel(implementation, dtype):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(dtype)
    with jax.default_matmul_precision("highest"):
        got = jao.matmul(a, b, implementation=implementation)
    assert_matches(
        got, (np.float64(a) @ np.float64(b)).astype(dtype), Tolerance(ulps=1, absolute=2e-5)
    )


def test_every_primitive_has_a_use():
    assert {name.split()[0] for name in epilogues.FLOAT_USES} == set(primitives.OPERAND_DTYPES)
    on_integers = {op for op, dtypes in primitives.OPERAND_DTYPES.items() if np.int8 in dtypes}
    assert {name.split()[0] for name in epilogues.INTEGER_USES} == on_integers


def values_of_every_size():
    special = [
        0,
        0.5,
        1,
        1.5,
        2.5,
        127.5,
        128,
        129,
        2**23 + 1,
        2**31,
        3e9,
        np.inf,
        np.nan,
        0.49999997,
    ]
    values = np.concatenate([special, np.geomspace(1e-7, 80, 600), np.linspace(0, 9, 410)])
    return np.float32([values, -values]).reshape(32, 64)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    "dtype",
    [
        *(pytest.param(each, marks=pytest.mark.thorough) for each in (np.float32, np.int8)),
        *(pytest.param(each, marks=pytest.mark.thorough) for each in (BF16, np.int32)),
    ],
)
def test_every_primitive_on_each_backend(implementation, dtype):
    is_float = jnp.issubdtype(dtype, jnp.floating)
    uses = epilogues.FLOAT_USES if is_float else epilogues.INTEGER_USES
    y = (values_of_every_size() if is_float else np.arange(2048).reshape(32, 64) - 999).astype(
        dtype
    )
    c = np.where(np.arange(64) % 7 == 0, y, np.roll(y, 5).T.reshape(y.shape))
    exact = (np.float64(y), np.float64(c)) if is_float else (y, c)
    zeros = np.zeros((64, 64), BF16)

    # As many results as fit in a GPU's shared memory share a kernel.
    for group in epilogues.in_groups(epilogues.uses_of(implementation[-3:], uses), 10):

        def function(a, b, y, c, group=group):
            through_the_epilogue = jnp.where(a @ b == 0, y, c)
            return {name: in_jax(through_the_epilogue, c) for name, (in_jax, _) in group.items()}

        fused = jao.fuse(function, template="UBFuse", implementation=implementation)
        assert not fused.plan(zeros[:32], zeros, y, c).left_to_xla
        got = fused(zeros[:32], zeros, y, c)
        with np.errstate(all="ignore"):
            expected = {name: use[1](*exact).astype(got[name].dtype) for name, use in group.items()}
        for name in group:
            assert_matches({name: got[name]}, {name: expected[name]}, tolerance_of(name, dtype))


def tolerance_of(name, dtype):
    rounded = "div pow sqrt rsqrt exp exp2 expm1 log log1p tanh logistic erf erfc sin cos square"
    if name.split()[0] not in f"{rounded} integer_pow one_minus_square mul".split():
        return Tolerance(ulps=0.1) if name in ("max", "min", "clamp") else EXACT
    # exp(-x²) and exp(x·log 2) magnify the rounding of their argument. Subnormals are flushed.
    ulps = 80 if name in ("erfc", "exp2", "pow", "logistic") else 6
    return Tolerance(ulps=ulps if dtype == np.float32 else 1, absolute=2e-38)
