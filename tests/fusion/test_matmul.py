"""`matmul`, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ascend_ops as jao
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.core.explain import equations_of
from tests.fusion.support import BF16, SAME_VALUE, integers
from tests.support import ALL_BUT_THE_CPU_KERNEL, TPU_KERNELS, assert_matches, spec, thorough

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
@pytest.mark.parametrize(
    ("transpose_x1", "transpose_x2"),
    [(True, False), thorough(False, True), thorough(False, False), thorough(True, True)],
)
def test_transposes_bias_and_relu(implementation, transpose_x1, transpose_x2):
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
        assert_matches(jao.matmul(*operands, **options), expected.astype(BF16), SAME_VALUE)
    else:
        got = jao.matmul(*operands, bias, relu=transpose_x1, **options)
        expected = np.maximum(expected + bias, 0 if transpose_x1 else -np.inf)
        assert_matches(got, expected.astype(np.float32), SAME_VALUE)


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_where_the_product_is_rounded(implementation):
    """bfloat16 rounds 257 to 256. `matmul` adds its bias before that, and `a @ b + c` after."""
    a, b, bias = np.array([[256, 1]], BF16), np.ones((2, 1), BF16), np.full(1, -256, BF16)

    def run(function):
        # By default XLA may skip a rounding to 16 bits, which would hide a misplaced one.
        strict = jax.jit(function, compiler_options={"xla_allow_excess_precision": False})
        return strict(a, b, bias).item()

    assert run(functools.partial(jao.matmul, implementation=implementation)) == 1
    assert run(jao.fuse(lambda a, b, c: a @ b + c, implementation=implementation)) == 0


@pytest.mark.parametrize("implementation", ["reference", "xla", "pallas_tpu"])
@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_precision_reaches_the_multiplication(implementation, precision, fused):
    """A CPU always multiplies float32 in full precision, so no result here could show this."""
    function = functools.partial(jao.matmul, implementation=implementation)
    if fused:
        function = jao.fuse(lambda a, b: a @ b + 1, implementation=implementation)
    operands = [spec((128, 128))] * 2
    with jax.default_matmul_precision(precision):
        traced = jax.make_jaxpr(function)(*operands)
    (call,) = {each.params.get("call") for each in equations_of(traced.jaxpr)} - {None}
    lowered = jax.make_jaxpr(choose(call, NAMED_DEVICES["v5e"]).function)(*operands)
    (dot,) = (each for each in equations_of(lowered.jaxpr) if each.primitive is lax.dot_general_p)
    assert (dot.params["precision"] == (lax.Precision.HIGHEST,) * 2) == (precision == "highest")


@pytest.mark.parametrize("implementation", [None, "reference", *map(thorough, TPU_KERNELS)])
def test_derivatives(implementation):
    x1, x2, bias, cotangent = integers((2, 3, 5), (4, 5), (1, 4), (2, 3, 4), dtype=np.float32)

    def function(*operands):
        return jao.matmul(*operands, transpose_x2=True, relu=True, implementation=implementation)

    active = x1 @ x2.T + bias > 0
    passed = cotangent * active
    expected = passed @ x2, np.einsum("bmn,bmk->nk", passed, x1), passed.sum((0, 1))[None]
    assert_matches(jax.vjp(function, x1, x2, bias)[1](cotangent), expected, SAME_VALUE)
    tangent = jax.jvp(lambda x1: function(x1, x2, bias), [x1], [x1])[1]
    assert_matches(tangent, x1 @ x2.T * active, SAME_VALUE)


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_empty_operands(implementation):
    matmul = functools.partial(jao.matmul, implementation=implementation)
    y = matmul(np.ones((2, 0)), np.ones((0, 3)), np.ones(3))
    assert_matches(y, np.ones((2, 3), np.float32))
    assert matmul(np.ones((0, 2, 4)), np.ones((4, 3))).shape == (0, 2, 3)


def test_a_kernel_declines_empty_operands():
    with pytest.raises(jao.UnsupportedError, match="terms to sum"):
        jao.matmul(np.ones((2, 0)), np.ones((0, 3)), implementation="interpret_tpu")


def test_the_automatic_choice_is_xla():
    x = spec((256, 256), BF16)
    (call,) = jao.explain(
        lambda x, bias: jao.matmul(x, x, bias, relu=True), x, spec((256,)), device="v5e"
    )
    assert (call.implementation, call.tiling.strategy) == ("xla", "Fixpip")
    assert "MatMulBias relu" in call.signature


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ([spec((2, 3)), spec((2, 3))], ValueError, "K of x1 and x2 must agree; got 3 and 2"),
        ([spec((3,)), spec((3, 3))], ValueError, "2 or more axes"),
        ([spec((2, 3, 3)), spec((3, 3, 3))], ValueError, "batch axes .* must broadcast"),
        ([spec((3, 3)), spec((3, 3), BF16)], TypeError, "the same dtype; got float32 and bfloat16"),
        ([spec((3, 3), jnp.int16)] * 2, TypeError, "x1 must be float32, bfloat16, float16, int8"),
        ([spec((3, 3), jnp.int8), spec((3, 3), jnp.uint8)], TypeError, "x2 must be .* got uint8"),
        ([spec((3, 3), jnp.int8)] * 2 + [spec((3,), jnp.int8)], TypeError, "bias must .* got int8"),
        ([spec((3, 3))] * 2 + [spec((3,), jnp.int32)], TypeError, "x2 are float32; got int32"),
        ([spec((3, 3))] * 3, ValueError, r"bias must have shape \[N\] or \[1, N\]; got \(3, 3\)"),
        ([spec((3, 3)), spec((3, 3)), spec(())], ValueError, "bias must have shape"),
        ([spec((3, 3)), spec((3, 3)), spec((1,))], ValueError, "N of x2 and bias must agree"),
        ([spec((2**40, 0)), spec((0, 2**40))], ValueError, r"x1 and x2 .* at most 2\*\*48"),
        ([None, spec((3, 3))], TypeError, "x1 must be an array"),
    ],
)
@pytest.mark.parametrize("function", [jao.matmul, jao.fuse(lambda *x: jao.matmul(*x))])
def test_bad_input(function, operands, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(function, *operands)
