"""Matmuls inside loops, branches, and checkpoints that have a policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from tests.fusion.support import (
    CLOSE,
    SQUARE,
    A,
    B,
    C,
    epilogue_ops,
    straight_through,
    with_gradients,
)
from tests.sampling import sample_product
from tests.support import assert_matches, on_cpu_only, spec, thorough

pytestmark = pytest.mark.usefixtures("no_races")
POLICIES = jax.checkpoint_policies


def layer(x, w):
    return jax.nn.relu(x @ w + 0.125)


def stack(x, w, layer=layer):
    return lax.scan(lambda x, w: (y := layer(x, w), y[0]), x, jnp.stack([w, w.T]), reverse=True)


def until_small(x, w):
    def body(state):
        return state[0] + 1, layer(state[1], w)

    return lax.while_loop(lambda s: (s[0] < 3) & (abs(s[1] @ w).max() > 0.1), body, (0, x))


def branch(x, w):
    return lax.cond(x[0, 0] > 0, layer, lambda x, w: x + w, x, w)


def saving_dots(x, w):
    return jax.checkpoint(layer, policy=POLICIES.dots_saveable)(x, w)


# Functions of two square matrices, each with the `epilogue_ops` of its plan.
FORMS = {
    "scan": (stack, ["add max"]),
    "fori_loop": (
        lambda x, w: lax.fori_loop(0, 2, lambda i, x: x @ w * i + x, x),
        ["Cast mul add"],
    ),
    "map": (lambda x, w: lax.map(lambda v: jnp.tanh(w @ v), x, batch_size=4), ["tanh"]),
    "while_loop": (until_small, ["abs", "add max"]),
    "cond": (branch, ["add max"]),
    "switch": (
        lambda x, w: lax.switch(x.argmax() % 2 + 1, [jnp.add, layer, lambda x, w: -(w @ x)], x, w),
        ["add max", "neg"],
    ),
    "a policy": (saving_dots, ["add max"]),
    "nested": (
        lambda x, w: stack(x, w, lambda x, w: saving_dots(branch(x, w), w)),
        ["add max"] * 2,
    ),
    "a custom_vjp": (lambda x, w: stack(x, w, lambda x, w: straight_through(x @ w)), ["round"]),
    "an inner fuse": (
        lambda x, w: stack(x, w, lambda *x: jao.fuse(layer)(*x) * 2),
        ["add max mul"],
    ),
    "a gradient": (jax.grad(lambda x, w: stack(x, w)[0].sum()), ["add max gt", ""]),
}


@pytest.mark.parametrize(("function", "ops"), FORMS.values(), ids=FORMS)
def test_what_is_fused(function, ops):
    assert epilogue_ops(jao.fuse(function).plan(A, B, device="cpu")) == ops


def transformed(function):
    """Values and derivatives under vmap, with a predicate that differs along the batch."""

    def both(x, w):
        if function is until_small or getattr(function, "__wrapped__", None) is until_small:
            return jax.jvp(lambda x: jax.vmap(function, (0, None))(x, w)[1], [x], [x])
        return with_gradients(jax.vmap(function, (0, None)))(x, w)

    return jax.jit(both)(np.stack([A, -A]), B)


@pytest.mark.parametrize("implementation", [None, thorough("interpret_tpu")])
@sample_product(4, name=FORMS)
def test_values_and_derivatives_stay_the_same(name, implementation):
    function = FORMS[name][0]
    fused = jao.fuse(function, implementation=implementation)
    assert_matches(transformed(fused), transformed(function), CLOSE)


@pytest.mark.parametrize("function", [stack, branch, saving_dots])
def test_the_kernel_is_what_is_lowered(function):
    fused = jao.fuse(function)
    assert fused.plan(SQUARE, SQUARE, device="v5e").regions[0].implementation == "pallas_tpu"
    text = jax.jit(fused).trace(SQUARE, SQUARE).lower(lowering_platforms=("tpu",)).as_text()
    assert (text.count("@tpu_custom_call"), "dot_general" in text) == (1, False)


def test_a_scan_saves_traffic_in_every_iteration():
    def saved(function):
        return jao.fuse(function).plan(SQUARE, SQUARE, device="v5e").bytes_saved

    assert saved(lambda x, w: stack(x, w, lambda *x: stack(*x)[0])) == 4 * saved(layer) > 0


def test_a_named_kernel_leaves_to_xla_what_it_cannot_run_in_a_loop():
    arrays, fused = (
        [x.astype(jnp.float16) for x in (A, B)],
        jao.fuse(stack, implementation="pallas_tpu"),
    )
    plan = fused.plan(*arrays, device="v5e")
    assert "float16" in dict(plan.left_to_xla)["dot_general"]
    assert_matches(fused(*arrays), jax.jit(stack)(*arrays))


def test_an_interpreter_runs_in_a_scan_but_not_in_a_branch():
    assert jao.fuse(stack, implementation="interpret_tpu").plan(A, B).bytes_saved > 0
    plan = jao.fuse(branch, implementation="interpret_tpu").plan(A, B)
    assert "interpreter" in dict(plan.left_to_xla)["cond"]


def test_effects_and_refs_in_a_loop():
    seen, closed_over = [], jax.new_ref(jnp.zeros_like(A))

    def function(x, total):
        def step(i, x):
            y = layer(x, total[...])
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
            lax.cond(i == 1, lambda: total.set(y @ B - 1), lambda: None)
            closed_over[...] += y
            return y

        return lax.fori_loop(0, 3, step, x)

    def run(function):
        total, closed_over[...] = jax.new_ref(jnp.asarray(C)), jnp.zeros_like(A)
        return function(A, total), total[...], closed_over[...]

    fused = jao.fuse(function)
    assert epilogue_ops(fused.plan(A, jax.new_ref(jnp.asarray(C)))) == ["add max", "sub"]
    got = run(fused)
    jax.effects_barrier()
    assert seen == [0, 1, 2]
    assert_matches(got, run(jax.jit(function)), CLOSE)


def named_mlp(x, w):
    hidden = checkpoint_name(jnp.tanh(checkpoint_name(x @ w + 1, "before")), "after")
    return jnp.sin(checkpoint_name(hidden @ w + x, "out"))


INNER_POLICIES = {
    "dots": POLICIES.dots_saveable,
    "dots with no batch": POLICIES.dots_with_no_batch_dims_saveable,
    "nothing": POLICIES.nothing_saveable,
    "everything": POLICIES.everything_saveable,
    "before": POLICIES.save_only_these_names("before"),
    "after": POLICIES.save_only_these_names("after"),
    "all names": POLICIES.save_only_these_names("before", "out"),
    "another name": POLICIES.save_only_these_names("other"),
}


@pytest.mark.parametrize("in_scan", [False, thorough(True)])
@sample_product(3, policy=INNER_POLICIES)
def test_a_policy_spares_the_same_products(policy, in_scan):
    checkpointed = jax.checkpoint(named_mlp, policy=INNER_POLICIES[policy])

    def loss(x, w):
        return (stack(x, w, checkpointed)[0] if in_scan else checkpointed(x, w)).sum()

    def kernels_and_dots(function):
        traced = jax.jit(jax.value_and_grad(function, (0, 1))).trace(SQUARE, SQUARE)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        return text.count("@tpu_custom_call"), text.count("stablehlo.dot_general")

    kernels, dots = kernels_and_dots(jao.fuse(loss))
    assert kernels >= 2
    assert kernels + dots == kernels_and_dots(loss)[1]
    assert_matches(with_gradients(jao.fuse(loss))(A, B), with_gradients(loss)(A, B), CLOSE)


@on_cpu_only
@pytest.mark.thorough
def test_a_loop_over_rows_that_are_split_or_symbolic():
    def function(x, w):
        return lax.fori_loop(0, 2, lambda _, x: layer(x, w), x)

    fused, expected = jao.fuse(function), with_gradients(function)(A, B)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        got = jax.jit(fused)(jax.device_put(A, NamedSharding(mesh, P("x"))), B)
    assert_matches(got, expected[0], CLOSE)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    per_device = jax.shard_map(fused, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    assert_matches(with_gradients(per_device)(A, B), expected, CLOSE)
    exported = jax.export.export(jax.jit(fused))(spec((*jax.export.symbolic_shape("m"), 8)), B)
    assert_matches(exported.call(A, B), expected[0], CLOSE)
