"""The policy of an enclosing `jax.checkpoint` saves what it would save without `fuse`."""

import contextlib
import io

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

import jax_ascend_ops as jao
from tests.fusion.support import BF16, CLOSE, eighths
from tests.sampling import sample_product
from tests.support import assert_matches, spec, thorough

POLICIES = {
    "dots": jax.checkpoint_policies.dots_saveable,
    "dots without batch axes": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "names": jax.checkpoint_policies.save_only_these_names("hidden"),
    "nothing": None,
}
ARRAYS = eighths((2, 4, 8), (8, 8), (8, 8), (8, 8), (8,))
FROZEN = eighths((4, 8), (8, 8), seed=1)


def mlp(x, w1, w2, w3, bias):
    hidden = checkpoint_name(x @ w1 + bias, "hidden")
    return jnp.tanh(jax.nn.gelu(hidden) @ w2) @ w3


def affine_layers(x, w1, w2, w3, bias):
    return (checkpoint_name(x @ w1 + bias, "hidden") @ w2 + x) @ w3


def gated(x, w1, w2, w3, bias):
    return (jax.nn.silu(x @ w1) * (x @ w2)) @ w3 + bias


def attention(x, w1, w2, w3, bias):
    weights = jnp.exp(jnp.einsum("bqd,bkd->bqk", x @ w1, x @ w2) / 8)
    return jnp.tanh(weights @ x) @ w3


def frozen_first_layer(x, w1, w2, w3, bias):
    return jnp.tanh(jnp.tanh(jnp.matmul(*FROZEN)) @ w1) @ w2


def matmuls(matmul):
    def function(x, w1, w2, w3, bias):
        frozen = matmul(*FROZEN, bias=None, relu=False)
        hidden = matmul(x * frozen, w1, bias, relu=True)
        return matmul(
            jnp.sin(matmul(hidden, hidden.mT, None, relu=False)) @ x, w2, None, relu=False
        )

    return function


def plain_matmul(x1, x2, bias, relu):
    y = jnp.matmul(x1, x2) + (0 if bias is None else bias)
    return jax.nn.relu(y) if relu else y


def under_vmap(function):
    return jax.vmap(function, (0, None, None, None, None))


def under_scan(function):
    return lambda x, *weights: lax.scan(lambda x, _: (function(x, *weights), ()), x, length=2)[0]


# Each plain function, and its counterpart.
PAIRS = {
    **{f.__name__: (f, jao.fuse(f)) for f in (mlp, affine_layers, gated, attention)},
    "frozen": (frozen_first_layer, jao.fuse(frozen_first_layer)),
    "vmap": (under_vmap(mlp), under_vmap(jao.fuse(mlp))),
    "scan": (under_scan(mlp), under_scan(jao.fuse(mlp))),
    "by the reference": (mlp, jao.fuse(mlp, implementation="reference")),
    "matmul": (matmuls(plain_matmul), matmuls(jao.matmul)),
}


def step(function, policy):
    layer = jax.checkpoint(lambda *arrays: function(*arrays), policy=POLICIES[policy])
    return jax.jit(jax.value_and_grad(lambda *x: layer(*x).sum().astype(float), range(5)))


def product_count(function, policy):
    """With the CPU's own kernels left out, every product is a `dot_general`."""
    traced = step(function, policy).trace(*ARRAYS)
    return traced.lower(lowering_platforms=("rocm",)).as_text().count("stablehlo.dot_general")


@pytest.mark.parametrize("policy", ["dots", thorough("dots without batch axes")])
@pytest.mark.parametrize("name", PAIRS)
def test_as_many_products_as_the_plain_function(name, policy):
    plain, ours = (product_count(function, policy) for function in PAIRS[name])
    assert ours == plain


@pytest.mark.parametrize("name", ["mlp", "affine_layers"])
def test_a_policy_sees_the_names_in_an_epilogue(name):
    plain, ours = PAIRS[name]
    assert product_count(ours, "names") == product_count(plain, "names")
    assert product_count(ours, "names") < product_count(ours, "nothing")


@pytest.mark.parametrize("policy", POLICIES)
def test_no_more_arrays_are_saved(policy):
    def saved_count(function):
        with contextlib.redirect_stdout(io.StringIO()) as report:
            print_saved_residuals(jax.checkpoint(function, policy=POLICIES[policy]), *ARRAYS)
        return len(report.getvalue().splitlines())

    assert saved_count(jao.fuse(mlp)) == saved_count(mlp)


@sample_product(1, name=PAIRS, policy=POLICIES)
def test_values_and_gradients(name, policy):
    plain, ours = (step(function, policy)(*ARRAYS) for function in PAIRS[name])
    assert_matches(ours, plain, CLOSE)


def test_the_forward_pass_keeps_its_kernels_and_the_backward_pass_has_none():
    arrays = [spec((128, 128), BF16)] * 4 + [spec((128,), BF16)]
    traced = step(jao.fuse(mlp), "dots").trace(*arrays)
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 2
