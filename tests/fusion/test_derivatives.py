"""A fused function has the derivatives of the original, custom rules included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.fusion.support import (
    CLOSE,
    FUSED,
    SQUARE,
    A,
    B,
    C,
    eighths,
    straight_through,
    with_gradients,
)
from tests.support import assert_matches

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", [None, "interpret_tpu"])
def test_relu_keeps_its_slope_at_zero(implementation):
    def slope(activation):
        fused = jao.fuse(
            lambda a: activation(a @ np.eye(8, dtype=a.dtype)), implementation=implementation
        )
        return jax.jvp(fused, [np.zeros_like(A)], [np.ones_like(A)])[1]

    assert_matches(slope(jax.nn.relu), np.zeros_like(A))
    assert_matches(slope(lambda y: jnp.maximum(y, 0)), np.full_like(A, 0.5))


@pytest.mark.parametrize("name", ["tanh gelu", "custom_jvp", "custom_vjp"])
def test_second_derivatives(name):
    def second(function):
        gradient = jax.grad(lambda a: (function(a, B, C) ** 2).sum())
        return jax.jit(lambda a: jax.jvp(gradient, [a], [C])[1])(A)

    assert_matches(second(jao.fuse(FUSED[name][0])), second(FUSED[name][0]), CLOSE)


def test_a_custom_vjp_under_vmap_and_in_forward_mode():
    function = FUSED["custom_vjp"][0]
    arrays = eighths(*[(2, 8, 8)] * 3)
    got, expected = (with_gradients(jax.vmap(f))(*arrays) for f in (jao.fuse(function), function))
    assert_matches(got, expected)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(jao.fuse(function), (A, B, C), (A, B, C))


def test_a_gradient_does_the_matmul_once_and_stores_only_what_it_needs():
    def output_count_of_each_kernel(function):
        loss = jax.value_and_grad(lambda a, b: jao.fuse(function)(a, b).astype(jnp.float32).sum())
        text = jax.jit(loss).trace(SQUARE, SQUARE).lower(lowering_platforms=("tpu",)).as_text()
        assert text.count("stablehlo.dot_general") == 1  # That of the backward pass.
        return [
            line.rpartition("->")[2].count("tensor<")
            for line in text.splitlines()
            if "@tpu_custom_call" in line
        ]

    assert output_count_of_each_kernel(lambda a, b: jax.nn.gelu(a @ b)) == [2]
    assert output_count_of_each_kernel(lambda a, b: a @ b + b) == [1]


def test_a_zero_tangent_times_an_infinite_slope_is_not_nan():
    def with_metric(a, b):
        y = straight_through(a @ b)
        return y.sum(), jnp.sqrt(y)

    def with_floor(a):
        return jnp.sqrt(jnp.floor(abs(a @ B) / 50).sum()) + a.sum()

    gradient, _ = jax.grad(jao.fuse(with_metric), has_aux=True)(A, B)
    assert_matches(gradient, (A @ B + 2) @ B.T)
    assert jax.jvp(jao.fuse(with_floor), [A], [C])[1] == C.sum()


def test_a_differentiated_checkpoint_keeps_its_barrier():
    step = jax.grad(
        lambda a, b: jax.checkpoint(lambda b: jnp.tanh(jnp.tanh(a @ b) @ b))(b).sum(), 1
    )
    program = jax.jit(jao.fuse(step)).lower(A, B)
    assert "optimization_barrier" in program.as_text()
    assert_matches(program.compile()(A, B), step(A, B), CLOSE)


def test_a_linear_function_transposes():
    (got,) = jax.linear_transpose(jao.fuse(lambda x: B @ x + 2 * x), A)(C)
    assert_matches(got, B.T @ C + 2 * C)
    assert_matches(jax.linear_transpose(lambda x: jao.matmul(x, B), A)(C), (C @ B.T,))
