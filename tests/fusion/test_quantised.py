"""int8 and FP8 matmuls, in `fuse` and in `matmul`, against NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ascend_ops as jao
from tests.fusion.support import BF16, CLOSE, SAME_VALUE, eighths, epilogue_ops, with_gradients
from tests.support import assert_matches, needs_gpu_kernels, spec, thorough

pytestmark = pytest.mark.usefixtures("no_races")

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
ON_THE_GPU = pytest.param("interpret_gpu", marks=[needs_gpu_kernels, pytest.mark.thorough])
IMPLEMENTATIONS = [None, thorough("reference"), ON_THE_GPU]


def codes(dtype, *shapes):
    """int8 over its whole range, or FP8 whose sums are exact even in a narrow accumulator."""
    rng, (low, high) = np.random.default_rng(0), (-128, 128) if dtype == np.int8 else (-2, 3)
    return [rng.integers(low, high, shape).astype(dtype) for shape in shapes]


def product(q, w):
    return jnp.dot(q, w, preferred_element_type=jnp.int32 if q.dtype == np.int8 else jnp.float32)


def scales_in_turn(acc, sx, sw):
    return acc * sx[..., None] * sw


def scales_combined(acc, sx, sw):
    return acc * (sx[..., None] * sw)


def scales_combined_and_inverted(acc, sx, sw):
    return acc.astype(jnp.float32) / (0.5 / (sx[..., None] * sw)) / 2


SCALINGS = [scales_in_turn, scales_combined, scales_combined_and_inverted]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_integer_sums_are_exact(implementation):
    """The sums pass 2**24, where float32 would round them."""
    q, w = (
        np.abs(x.astype(np.int64)).clip(120, 127) for x in codes(np.int8, (64, 1280), (1280, 64))
    )
    fused = jao.fuse(lambda q, w: product(q, w) + 1, implementation=implementation)
    assert (q @ w).min() > 2**24
    assert_matches(fused(np.int8(q), np.int8(w)), np.int32(q @ w + 1))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_an_int8_result_wraps_around(implementation):
    q, w = codes(np.int8, (64, 128), (128, 64))
    fused = jao.fuse(lambda q, w: jnp.maximum(jnp.dot(q, w), 3), implementation=implementation)
    assert epilogue_ops(jao.fuse(lambda q, w: jnp.dot(q, w) + 1).plan(q, w)) == ["add"]
    assert_matches(fused(q, w), np.maximum((np.int64(q) @ np.int64(w)).astype(np.int8), 3))


@pytest.mark.parametrize("scale", SCALINGS)
@pytest.mark.parametrize("rows", [(256,), (2, 128)])
def test_a_w8a8_layer_leaves_nothing_large_to_xla(scale, rows):
    def layer(x, w, sw, bias):
        q, sx = jao.elewise.dynamic_quant(x)
        return jax.nn.gelu(scale(product(q, w.T), sx, sw) + bias).astype(BF16)

    arrays = spec((*rows, 128), BF16), spec((512, 128), np.int8), spec((512,)), spec((512,))
    fused = jao.fuse(layer)
    assert [call.operator for call in jao.explain(fused, *arrays)] == ["dynamic_quant", "matmul"]
    plan = fused.plan(*arrays)
    assert [name for name, _ in plan.left_to_xla] == ["dynamic_quant"], plan
    (region,) = plan.regions
    loads = [node for node in region.graph.nodes if node.op == "Load"]
    assert max(math.prod(load.layout.repeats) for load in loads) == 512 * 128
    assert [node.dtype for node in region.graph.nodes if node.op == "Output"] == [BF16]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.int8, scales_combined), (E4M3, scales_in_turn), thorough(E5M2, scales_combined)],
)
def test_scales_and_bias_and_their_gradients(implementation, dtype, scale):
    q, w = codes(dtype, (2, 32, 128), (128, 64))
    sx, sw, bias = eighths((2, 32), (64,), (64,))

    def layer(q, w, sx, sw, bias):
        return jax.nn.relu(scale(product(q, w), sx, sw) + bias)

    fused = jao.fuse(layer, implementation=implementation)
    got = with_gradients(lambda *floats: fused(q, w, *floats))(sx, sw, bias)
    acc = np.float64(q) @ np.float64(w)
    y = np.maximum(scale(acc, sx, sw) + bias, 0)
    dy = np.arange(y.size).reshape(y.shape) % 3 * (y > 0)
    gradients = (dy * acc * sw).sum(2), (dy * acc * sx[..., None]).sum((0, 1)), dy.sum((0, 1))
    assert_matches(got, jax.tree.map(np.float32, (y, gradients)), CLOSE)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", [np.int8, thorough(E4M3)])
def test_a_gated_layer(implementation, dtype):
    def layer(product, q, w1, w2, sx, s1, s2):
        gate, up = scales_combined(product(q, w1), sx, s1), scales_in_turn(product(q, w2), sx, s2)
        return gate.clip(0) * up

    arrays = *codes(dtype, (64, 128), (128, 64), (128, 64)), *eighths((64,), (64,), (64,))
    fused = jao.fuse(lambda *arrays: layer(product, *arrays), implementation=implementation)
    assert len(fused.plan(*arrays).regions) == 1
    assert_matches(fused(*arrays), np.float32(layer(np.dot, *map(np.float64, arrays))), CLOSE)


def test_fp8_operands_have_gradients():
    def layer(q, w):
        return jnp.tanh(jnp.dot(q, w, preferred_element_type=BF16).astype(jnp.float32) / 8)

    arrays = codes(E4M3, (8, 16), (16, 8))
    assert len(jao.fuse(layer).plan(*arrays).regions) == 1
    assert_matches(with_gradients(jao.fuse(layer))(*arrays), with_gradients(layer)(*arrays))


@pytest.mark.parametrize("dtype", [np.int8, E4M3])
def test_a_named_kernel_without_8_bit_matmuls_leaves_them_to_xla(dtype):
    def function(q, w, x):
        return product(q, w) * 0.5 + x @ x

    (q, w), (x,) = codes(dtype, (8, 8), (8, 8)), eighths((8, 8))
    fused = jao.fuse(function, implementation="interpret_tpu")
    plan = fused.plan(q, w, x)
    assert epilogue_ops(plan) == ["add"]
    assert "interpret_tpu cannot run it: the TPU kernel does not multiply 8-bit" in str(plan)
    assert_matches(fused(q, w, x), function(q, w, x), CLOSE)
    with pytest.raises(jao.UnsupportedError, match="does not multiply 8-bit"):
        jao.matmul(q, w, implementation="interpret_tpu")


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "result_dtype"),
    [
        (np.int8, None, np.int32),
        (np.int8, np.int32, np.int32),
        (np.int8, BF16, BF16),
        (E4M3, None, np.float32),
        thorough(E5M2, np.float16, np.float16),
    ],
)
def test_matmul(implementation, dtype, bias_dtype, result_dtype):
    q, w = codes(dtype, (64, 128), (64, 128))
    expected, bias = np.float64(q) @ np.float64(w).T, None
    if bias_dtype is not None:
        bias = (np.arange(64) + (2**30 if bias_dtype == np.int32 else 0)).astype(bias_dtype)
        expected += np.float64(bias)
    expected = np.maximum(expected, 0).astype(result_dtype)

    def function(*operands, implementation=None):
        return jao.matmul(*operands, transpose_x2=True, relu=True, implementation=implementation)

    assert_matches(function(q, w, bias, implementation=implementation), expected, SAME_VALUE)
    if implementation is None:
        assert_matches(jao.fuse(function)(q, w, bias), expected, SAME_VALUE)


def test_the_gradient_of_the_bias_of_an_int8_matmul():
    q, w = codes(np.int8, (8, 16), (16, 4))
    gradient = jax.grad(lambda bias: jao.matmul(q, w, bias, relu=True).sum())(np.zeros(4, "f"))
    assert_matches(gradient, np.float32((np.int64(q) @ np.int64(w) > 0).sum(0)))

    def through_a_quantiser(x):
        return lax.convert_element_type(jao.matmul(x.astype(jnp.int8), w), x.dtype).sum() + x.sum()

    assert_matches(jax.grad(through_a_quantiser)(np.float32(q)), np.ones(q.shape, np.float32))


def test_matmul_refuses_a_64_bit_integer_bias():
    with pytest.raises(TypeError, match="int32 if x1 and x2 are int8; got int64"):
        jao.matmul(*codes(np.int8, (2, 2), (2, 2)), np.full(2, 2**40))
