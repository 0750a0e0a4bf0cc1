"""Derivatives and `vmap` of the Elewise functions. Those of sin and cos are in test_trig.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops import elewise
from jax_ascend_ops.testing.comparison import Tolerance
from tests.elewise.oracle import F16, expected
from tests.elewise.support import MATRIX, ROW
from tests.support import assert_matches

pytestmark = pytest.mark.usefixtures("no_races")

# For each function, its equivalent in jnp and some operands.
DIFFERENTIABLE = {
    "cast": (lambda x: x.astype(F16), [MATRIX]),
    "muls": (jnp.multiply, [MATRIX, np.float32(3)]),
    "neg": (jnp.negative, [MATRIX]),
    "tanh": (jnp.tanh, [MATRIX]),
    "add": (jnp.add, [MATRIX, ROW]),
    "sub": (jnp.subtract, [MATRIX[:, :1], ROW]),
    "mul": (jnp.multiply, [MATRIX, ROW]),
    "realdiv": (jnp.divide, [MATRIX, ROW]),
}


@pytest.mark.parametrize(
    "implementation", [None, pytest.param("interpret_tpu", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_in_both_modes(name, implementation):
    plain, operands = DIFFERENTIABLE[name]

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(function, *operands):
        y, pull_back = jax.vjp(function, *operands)
        return jax.jvp(function, operands, operands), pull_back(y + 1)

    ours = functools.partial(getattr(elewise, name), implementation=implementation)
    assert_matches(derivatives(ours, *operands), derivatives(plain, *operands), Tolerance(ulps=8))


def test_scales_have_gradients_and_integer_results_have_none():
    q = np.int8([[1, 2, 3], [4, 5, 6]])
    assert_matches(
        jax.grad(lambda s: elewise.dequant_per_channel(q, s).sum())(ROW), np.float32([5, 7, 9])
    )

    def total(x):
        q, scale = elewise.dynamic_quant(x)
        return scale.sum() + (q + elewise.quant(x) + elewise.less(x, 0)).sum()

    assert_matches(jax.grad(total)(MATRIX), np.float32([[0, 0, 1], [0, 1, 0]]) / 127)


def test_a_constant_row_has_a_finite_gradient():
    def offsets(x):
        return elewise.dynamic_quant(x, asymmetric=True)[2].sum()

    assert not jax.grad(offsets)(np.float32([[1, -2], [0, 0]]))[1].any()


def test_an_infinite_operand_times_a_zero_tangent_gives_no_nan():
    assert jax.jvp(lambda y: elewise.mul(2.0, y), [np.float32(np.inf)], [np.float32(1)])[1] == 2


def test_vmap_over_an_operand_of_lower_rank():
    offsets = np.int8([[1, 2, 3], [0, 0, 9]])
    got = jax.vmap(elewise.quant_per_channel, (None, 0, 0))(MATRIX, MATRIX, offsets)
    assert_matches(
        got,
        np.stack(
            [
                expected("quant_per_channel", MATRIX, *each)
                for each in zip(MATRIX, offsets, strict=True)
            ]
        ),
    )
    assert_matches(jax.vmap(elewise.muls, (None, 0))(MATRIX, ROW), ROW[:, None, None] * MATRIX)
