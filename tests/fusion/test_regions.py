"""Which ops `fuse` puts into regions and which it leaves, and that results stay the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ascend_ops as jao
from tests.fusion.support import (
    CLOSE,
    FUSED,
    A,
    B,
    C,
    checkpointed_matmul,
    dense,
    eighths,
    epilogue_ops,
    shared_input,
    straight_through,
    with_gradients,
)
from tests.sampling import sample_product
from tests.support import GPU_KERNELS, TPU_KERNELS, assert_matches, thorough

pytestmark = pytest.mark.usefixtures("no_races")


@functools.cache
def unfused_results(function):
    return with_gradients(function)(A, B, C)


@pytest.mark.parametrize(("function", "ops"), FUSED.values(), ids=FUSED)
def test_what_is_fused(function, ops):
    assert epilogue_ops(jao.fuse(function).plan(A, B, C)) == ops


@pytest.mark.parametrize("implementation", [None, *map(thorough, ("reference", *TPU_KERNELS))])
@pytest.mark.parametrize("function", [function for function, _ in FUSED.values()], ids=FUSED)
def test_fusion_keeps_values_and_gradients(function, implementation):
    fused = jao.fuse(function, implementation=implementation)
    if function is checkpointed_matmul and implementation == "interpret_tpu":
        # The interpreter uses callbacks, and JAX cannot differentiate those inside a checkpoint.
        assert_matches(fused(A, B, C), function(A, B, C), CLOSE)
        return
    assert_matches(with_gradients(fused)(A, B, C), unfused_results(function), CLOSE)


def to_bf16(x):
    return x.astype(jnp.bfloat16)


def add_70_times(y):
    for _ in range(70):
        y = y + 1
    return y


# A function of two 8 x 8 matrices, an op of it that is not fused, and part of the reason.
NOT_FUSED = [
    (lambda a, b: jnp.exp(a) @ b, "exp", "does not use the result of any region"),
    (lambda a, b: (a @ b).max(1), "reduce_max", "not one of the elementwise ops"),
    (lambda a, b: (y := a @ b) - y.max(), "sub", "not available until after"),
    (lambda a, b: (a @ b).max(1) + 1, "add", "only through other ops that are not fused"),
    (lambda a, b: lax.broadcast(a @ b, [2]) + 1, "broadcast_in_dim", "cannot reshape or broadcast"),
    (lambda a, b: a[:1] @ b + a, "add", "shape (1, 8); got (8, 8)"),
    (lambda a, b: (a @ b).astype(jnp.float8_e4m3fn), "convert_element_type", "float8_e4m3fn"),
    (lambda a, b: lax.div((a @ b).astype(jnp.int32), np.int32(2)), "div", "float16; got int32"),
    (lambda a, b: (a @ b).astype(jnp.complex64), "convert_element_type", "complex64"),
    (
        lambda a, b: a.astype(jnp.int32) @ b.astype(jnp.int32),
        "dot_general",
        "or float16; got int32",
    ),
    (lambda a, b: lax.dot(a, to_bf16(b)), "dot_general", "got float32 and bfloat16"),
    (lambda a, b: lax.dot(a, b, precision="F32_F32_F32"), "dot_general", "got the algorithm"),
    (lambda a, b: lax.select_n((a > 0).astype(int), a @ b, a, b), "select_n", "a bool condition"),
    (lambda a, b: jax.checkpoint(jnp.cumsum)(a @ b), "cumsum (checkpoint)", "in its body"),
    (lambda a, b: a[:, :0] @ b[:0] + 1, "dot_general", "empty"),
    (lambda a, b: jnp.einsum("mb,nb->bmn", a, b), "dot_general", "batch axes first"),
    (
        lambda a, b: lax.custom_linear_solve(lambda x: a @ x, b, lambda _, x: a.T @ x),
        "custom_linear_solve",
        "apply fuse to its body",
    ),
    (lambda a, b: dense(a, b) + 1, "add", "a checkpoint or a custom derivative"),
    (lambda a, b: ((y := a @ b), (y * y).sum()), "mul", "write more to memory"),
    (
        lambda a, b: (to_bf16(a) @ to_bf16(b)).astype(jnp.float32).clip(0).sum(),
        "max",
        "write more to memory",
    ),
    (
        lambda a, b: a.astype(jnp.float8_e5m2) @ b.astype(jnp.float8_e5m2),
        "dot_general",
        "got float8_e5m2 (preferred_element_type",
    ),
    (lambda a, b: add_70_times(a @ b), "add", "at most 64 ops"),
]


@pytest.mark.parametrize(
    ("function", "op", "reason"), NOT_FUSED, ids=[each[2] for each in NOT_FUSED]
)
def test_unfused_ops_are_reported_and_still_run(function, op, reason):
    fused = jao.fuse(function)
    plan = fused.plan(A, B)
    assert any(name == op and reason in why for name, why in plan.left_to_xla), plan
    assert reason in str(plan)
    jax.tree.map(np.testing.assert_array_equal, fused(A, B), jax.jit(function)(A, B))


@pytest.mark.parametrize(
    "call",
    [
        lambda f, a, b: lax.scan(lambda x, _: (f(x, b), None), a, length=2)[0],
        lambda f, a, b: lax.cond(a[0, 0] < 1, f, jnp.add, a, b),
        lambda f, *x: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)(*x),
    ],
    ids=["scan", "cond", "policy"],
)
def test_a_named_kernel_leaves_to_xla_what_it_cannot_run_in_a_body(call):
    function, arrays = functools.partial(call, shared_input), (np.float16(A), np.float16(B))
    fused = jao.fuse(function, implementation="pallas_tpu")
    assert len(fused.plan(A, B, device="v5e").regions) == 1
    assert not (plan := fused.plan(*arrays, device="v5e")).regions
    assert "pallas_tpu cannot run it" in str(plan)
    assert_matches(fused(*arrays), jax.jit(function)(*arrays))


def plain_product(pick, a, b, *_):
    return [pick([a, a.T]) @ pick([b, b.T, a])]


def layer_products(pick, a, b, row, column, scalar):
    """The two products of a gated layer, of separate or packed weights, and their own product."""
    dtype = pick([jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2])
    x, w1, w2 = ((8 * each).astype(dtype) for each in (pick([a, a.T]), b, pick([a, b.T])))
    if dtype != jnp.bfloat16:  # Their gradients would be rounded to 8 bits.
        x, w1, w2 = lax.stop_gradient((x, w1, w2))

    def dot(w):
        return lax.dot(x, w, preferred_element_type=jnp.int32 if dtype == jnp.int8 else "float32")

    def packed():
        weight = pick([jnp.concatenate([w1, w2], 1), jnp.concatenate([w1, w2]).T])
        return jnp.split(dot(weight), 2, 1)

    scales = [lambda y: y / 64, lambda y: y * column * row / 16, lambda y: y * (column * row / 16)]
    products = pick([packed, lambda: [dot(w1), dot(w2)]])()
    gate, up = (pick(scales)(y.astype(jnp.float32)) for y in products[:: pick([1, -1])])
    return [gate, up, pick([up, jax.nn.silu(gate + row) * up, up * jax.nn.relu(gate)])]


def random_function(seed, products=plain_product):
    """Random matmuls and elementwise ops, as a function of a, b, a row, a column and a scalar."""
    unary = [jax.nn.relu, jax.nn.silu, jax.nn.gelu, jnp.tanh, jnp.abs, jax.nn.softplus, jax.nn.elu]
    unary += [functools.partial(jax.nn.gelu, approximate=False), lambda x: x.clip(-0.5, 1)]
    unary += [straight_through if seed % 4 == 0 else jnp.negative, lambda x: x - x.mean(0)]
    binary = [jnp.add, jnp.subtract, jnp.multiply, lambda x, y: x / (2 + y * y)]
    binary += [lambda x, y: jnp.where(y > 1 / 3, x, y)]

    def function(a, b, *operands):
        rng = np.random.default_rng(seed)

        def pick(options):
            return options[rng.integers(len(options))]

        values = products(pick, a, b, *operands)
        for _ in range(rng.integers(3, 9)):
            x, kind = pick(values[-2:]), rng.random()
            if kind < 0.35:
                values.append(pick(unary)(x))
            elif kind < 0.9 or products is not plain_product:
                values.append(pick(binary)(x, pick([a, b, *operands, 0.5, *values])))
            else:
                values.append(x @ b / 4)
        return values[-1], pick(values)

    return function


def check_random_function(seed, implementation, products=plain_product):
    function = random_function(seed, products)
    arrays = eighths((8, 8), (8, 8), (8,), (8, 1), (), seed=seed)
    fused = jao.fuse(function, implementation=implementation)
    assert_matches(with_gradients(fused)(*arrays), with_gradients(function)(*arrays), CLOSE)


@pytest.mark.parametrize("implementation", [None, *TPU_KERNELS])
@sample_product(1, seed=range(10))
def test_random_epilogues(seed, implementation):
    check_random_function(seed, implementation)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, *TPU_KERNELS])
@sample_product(15, seed=range(10, 150))
def test_more_random_epilogues(seed, implementation):
    check_random_function(seed, implementation)


@sample_product(1, seed=range(10))
def test_random_gated_and_quantised_layers(seed):
    check_random_function(seed, None, layer_products)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "reference", *GPU_KERNELS, *TPU_KERNELS])
@sample_product(2, seed=range(10, 40))
def test_more_random_gated_and_quantised_layers(seed, implementation):
    check_random_function(seed, implementation, layer_products)
