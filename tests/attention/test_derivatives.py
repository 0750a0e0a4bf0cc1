"""The derivative rule: what it keeps, what it leaves out, and higher orders."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops.testing.comparison import Tolerance
from tests.attention.support import GQA, LATENT, MLA, PAGED_GQA, Problem
from tests.sampling import sample_product
from tests.support import assert_matches, cpu_kernels

FLOATS = ("q", "k", "v", "sinks")
ROUGHLY = Tolerance(absolute=2e-5, of_largest=2e-5)


def central_difference(problem, tangents):
    """The derivative of the oracle's results and gradients along `tangents`."""

    def moved(step):
        changes = {name: getattr(problem, name) + step * x for name, x in tangents.items()}
        return dataclasses.replace(problem, **changes).expected()

    ahead, behind = moved(np.float64(1e-6)), moved(np.float64(-1e-6))
    return {
        name: ((ahead[name] - behind[name]) / 2e-6).astype(np.float32) for name in ("out", *FLOATS)
    }


def draw_tangents(problem):
    other = Problem.draw(problem.form, seed=1)
    return {name: getattr(other, name) for name in FLOATS}


def test_the_backward_pass_keeps_only_its_inputs_out_and_lse():
    problem = Problem.draw(GQA)

    def residuals(problem):
        varied = {name: getattr(problem, name) for name in FLOATS}
        return jax.tree.leaves(jax.vjp(lambda x: problem.attend(**x), varied)[1])

    inputs = [getattr(problem, name) for name in (*FLOATS, "indices")]
    expected = [(x.shape, x.dtype.name) for x in (*inputs, problem.d_out, problem.d_lse)]
    kept = [(x.shape, x.dtype.name) for x in jax.eval_shape(residuals, problem)]
    assert sorted(kept) == sorted(expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "implementation"), [("q", "xla"), pytest.param("v", "pallas_cpu", marks=cpu_kernels)]
)
def test_one_argument_and_one_result_alone(name, implementation):
    """The other arguments are frozen, and the cotangent of lse is a symbolic zero."""
    problem = Problem.draw(PAGED_GQA)
    problem.d_lse[:] = 0

    def loss(x):
        return (problem.attend(implementation, **{name: x})[0] * problem.d_out).sum()

    problem.assert_correct({name: jax.jit(jax.grad(loss))(getattr(problem, name))})


@pytest.mark.thorough
def test_the_scales_of_a_latent_cache_get_no_gradient():
    problem = Problem.draw(LATENT).stored()
    gradient = jax.grad(lambda k: problem.attend("reference", k=k)[0].sum(), allow_int=True)
    _, d_scales, _ = jax.tree.leaves(jax.jit(gradient)(problem.k))
    assert not d_scales.any()


@pytest.mark.thorough
@sample_product(1, outer=["forward", "reverse"])
def test_second_derivatives(outer):
    problem = Problem.draw(GQA).with_nan_in_all_that_is_skipped()
    varied, tangents = {name: getattr(problem, name) for name in FLOATS}, draw_tangents(problem)

    def gradients(x):
        results = dataclasses.replace(problem, **x).both_passes()
        return {name: results[name] for name in FLOATS}

    @jax.jit
    def hessian_times(x, tangents):
        if outer == "forward":
            return jax.jvp(gradients, (x,), (tangents,))[1]
        return jax.vjp(gradients, x)[1](tangents)[0]  # The Hessian is symmetric.

    expected = central_difference(problem, tangents)
    assert_matches(hessian_times(varied, tangents), {n: expected[n] for n in FLOATS}, ROUGHLY)


@pytest.mark.thorough
def test_only_the_reference_has_a_forward_mode():
    problem = Problem.draw(GQA)
    varied, tangents = {name: getattr(problem, name) for name in FLOATS}, draw_tangents(problem)

    def tangent_of_out(implementation):
        return jax.jvp(lambda x: problem.attend(implementation, **x)[0], (varied,), (tangents,))[1]

    expected = central_difference(problem, tangents)["out"]
    assert_matches(jax.jit(tangent_of_out, static_argnums=0)("reference"), expected, ROUGHLY)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(tangent_of_out, static_argnums=0)(None)


@pytest.mark.thorough
def test_sinks_of_another_dtype_get_a_gradient_of_their_own():
    problem = Problem.draw(MLA)
    problem.sinks = problem.sinks.astype(jnp.bfloat16)
    problem.assert_correct(jax.jit(lambda x: x.both_passes("xla"))(problem))
