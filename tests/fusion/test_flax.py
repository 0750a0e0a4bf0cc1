"""Fused functions of real Flax NNX modules, against the same modules without `fuse`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.fusion.support import CLOSE, A, B
from tests.support import assert_matches

pytestmark = [pytest.mark.thorough, pytest.mark.needs_package("flax")]


@pytest.fixture(scope="module")
def nnx():
    return pytest.importorskip("flax.nnx")


@pytest.fixture(scope="module")
def make_block(nnx):
    class Block(nnx.Module):
        traces = 0

        def __init__(self):
            self.linear = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
            self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
            self.shared_dropout = self.dropout

        def __call__(self, x):
            Block.traces += 1
            return self.dropout(self.norm(jnp.tanh(self.linear(x)))) + self.shared_dropout(x)

    return Block


def call(model, x):
    return model(x)


def statistics(model):
    return model.norm.mean[...], model.norm.var[...], model.dropout.rngs.count[...]


@pytest.mark.parametrize("form", ["argument", "nnx.jit"])
def test_dropout_and_batch_norm_advance(nnx, make_block, form):
    model, plain = make_block(), make_block()
    fused = {
        "argument": functools.partial(jao.fuse(call), model),
        "nnx.jit": functools.partial(nnx.jit(jao.fuse(call)), model),
    }[form]
    mean, traces = model.norm.mean, make_block.traces
    got = [fused(A) for _ in range(3)]
    assert make_block.traces == traces + 1
    assert_matches(got, [plain(A) for _ in range(3)], CLOSE)
    assert not np.array_equal(got[0], got[1])
    assert_matches(statistics(model), statistics(plain), CLOSE)
    assert model.norm.mean is mean
    for each in (model, plain):
        each.eval()
        each.linear.kernel[...] *= 2
    assert_matches(fused(A), plain(A), CLOSE)


def test_gradients_and_the_state_that_a_loss_leaves(nnx, make_block):
    def train(function):
        model = make_block()
        step = nnx.jit(nnx.grad(lambda model: (function(model, A) ** 2).mean()))
        return [jax.tree.leaves(step(model)) for _ in range(2)], statistics(model)

    assert_matches(train(jao.fuse(call)), train(call), CLOSE)


def test_flax_transformations_inside_the_function(nnx, make_block):
    def run(transform):
        model = make_block()
        function = transform(lambda model, x: nnx.jit(call)(model, nnx.remat(call)(model, x)))
        return [function(model, A) for _ in range(2)], statistics(model), model(A)

    assert_matches(run(jao.fuse), run(nnx.jit), CLOSE)


def test_rngs_as_an_argument_and_a_new_variable(nnx):
    def function(model, rngs, x):
        y = model(x) + rngs.normal(x.shape)
        model.last_output = nnx.Intermediate(y)
        return y

    def run(function):
        model, rngs = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Rngs(1)
        results = [function(model, rngs, A) for _ in range(2)]
        return results, jax.tree.leaves(nnx.state(model, nnx.Intermediate))

    assert_matches(run(jao.fuse(function)), run(function), CLOSE)


def test_a_closed_over_module_cannot_be_changed(make_block):
    model = make_block()
    for fn in (model, lambda x: model(x)):
        with pytest.raises(Exception, match=r"(?s)Cannot mutate.* Pass the state as such an arg"):
            jao.fuse(fn)(A)


def test_a_change_cannot_leak_a_tracer_out_of_an_outer_jit(make_block):
    model = make_block()
    with pytest.raises(Exception, match=r"(?s)Cannot mutate.* pass the module to that too"):
        jax.jit(lambda x: jao.fuse(call)(model, x))(A)
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model))


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_variables_whose_changes_jax_follows(nnx, kind):
    with nnx.var_defaults(**{kind: True}):
        norm = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))
    traces = []
    fused = jao.fuse(lambda norm, x: traces.append(None) or norm(x @ B))
    for _ in range(2):
        fused(norm, A)
    assert_matches(norm.mean[...], 0.75 * (A @ B).mean(0), CLOSE)
    assert len(traces) == 1


@pytest.mark.parametrize("transform", [jax.jit, jao.fuse])
def test_matmul_takes_parameters(nnx, transform):
    operands = [nnx.Param(jnp.asarray(x)) for x in (A, B, B[0])]
    assert_matches(transform(lambda *x: jao.matmul(*x))(*operands), A @ B + B[0])
