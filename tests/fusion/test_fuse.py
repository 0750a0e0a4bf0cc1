"""`fuse`: what is fused, what is left and why, and that values and derivatives stay the same."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.fusion import execution
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import KERNELS, assert_matches, needs_gpu_kernels, on_cpu_only, spec

pytestmark = pytest.mark.usefixtures("no_races")

CLOSE = Tolerance(ulps=64, absolute=2e-5)
SQUARE = spec((128, 128), jnp.bfloat16)


def eighths(*shapes, seed=0, dtype=np.float32):
    """Their products are exact, so that ties and thresholds fall alike in every implementation."""
    rng = np.random.default_rng(seed)
    return [(rng.integers(-4, 5, shape) / 8).astype(dtype) for shape in shapes]


A, B, C = eighths((8, 8), (8, 8), (8, 8))


def shared_input(a, b):
    return (a @ b + a) * a


def epilogues(plan):
    return [
        [n.op for n in region.graph.nodes if n.kind == "elementwise"] for region in plan.regions
    ]


def with_gradients(function):
    def both(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        cotangents = jax.tree.map(
            lambda y: jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 3, results
        )
        return results, pull_back(cotangents)

    return jax.jit(both)


def test_the_shared_input_case_has_upstreams_counts():
    (region,) = jao.fuse(shared_input).plan(A, B).regions
    assert [(task.template, len(task.graphs)) for task in region.tasks] == [
        ("UBFuse", 2),
        ("Common", 2),
    ]
    vector, cube = region.tasks[0].graphs
    assert vector.find_data(0).name == cube.find_data(0).name == "data0"
    assert len(vector.consumers()[vector.find_data(0)]) == 2
    assert_matches(jao.fuse(shared_input)(A, B), shared_input(A, B))


@pytest.mark.parametrize("implementation", ["reference", "xla", *KERNELS])
@pytest.mark.parametrize("template", ["UBFuse", "Common", "Fixpip"])
def test_every_template_gives_the_same(template, implementation):
    a, b = (np.sign(x) for x in eighths((64, 64), (64, 64), dtype=jnp.bfloat16))
    fused = jao.fuse(shared_input, template=template, implementation=implementation)
    assert fused.plan(a, b).regions[0].template == template
    assert_matches(fused(a, b), shared_input(np.float64(a), np.float64(b)).astype(a.dtype))


@pytest.mark.parametrize("implementation", ["reference", "xla", *KERNELS])
def test_what_runs_is_generated_from_the_task(monkeypatch, implementation):
    def tampered(graph):
        tasks = jao.fusion.partition(graph)
        for task in tasks:
            next(node for node in task.graphs[0].nodes if node.op == "add").op = "sub"
        return tasks

    monkeypatch.setattr(execution, "partition", tampered)
    a, b = (x.astype(jnp.bfloat16) for x in (A[:3], B))
    got = jao.fuse(lambda a, b: a @ b + 0.375, implementation=implementation)(a, b)
    assert_matches(got, (A[:3] @ B - 0.375).astype(a.dtype))


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, g: (g * (x + 2),))


@jax.custom_jvp
def scaled(x, scale, slope):
    return x * (2 * scale[None, :])


scaled.defjvp(lambda p, t: (scaled(*p), t[0] * p[2] + 5 * t[1][None]))


@jax.custom_vjp
def dense(a, b):
    return jnp.tanh(a @ b)


dense.defvjp(lambda a, b: (dense(a, b), None), lambda _, g: (g, 2 * g))


# A function of three 8 x 8 matrices, and the ops of each region.
FUSED = {
    "bias and relu": (lambda a, b, c: jax.nn.relu(a @ b + c[0]), ["add max"]),
    "column and scalar": (lambda a, b, c: (a @ b) * c[:, :1] - c[0, 0], ["mul sub"]),
    "silu": (lambda a, b, c: jax.nn.silu(a @ b), ["logistic mul"]),
    "exact gelu": (lambda a, b, c: jax.nn.gelu(a @ b, False), ["mul neg mul erfc mul"]),
    "tanh gelu": (lambda a, b, c: jax.nn.gelu(a @ b), ["integer_pow mul add mul tanh add mul mul"]),
    "where and clip": (lambda a, b, c: jnp.where(c > 0, a @ b, 0).clip(0, 1), ["select_n max min"]),
    "casts": (
        lambda a, b, c: (a @ b).astype(jnp.bfloat16) + c.astype(jnp.bfloat16),
        ["Cast Cast add"],
    ),
    "transposes": (lambda a, b, c: a.T @ b.T + c, ["add"]),
    "einsum": (lambda a, b, c: jnp.einsum("km,nk->nm", a, b) + c, ["add"]),
    "batch": (lambda a, b, c: a.reshape(2, 4, 8) @ b.reshape(2, 8, 4) + c[0, :4], ["add"]),
    "two contracted axes": (
        lambda a, b, c: -jnp.tensordot(a.reshape(8, 2, 4), b.reshape(2, 4, 8)),
        ["neg"],
    ),
    "vectors": (
        lambda a, b, c: (a[0] @ b + 1, a @ b[0] * 2, -(a[0] @ b[0])),
        ["add", "mul", "neg"],
    ),
    "several outputs": (lambda a, b, c: (y := a @ b, y * y, y, a), ["mul"]),
    "a product written twice": (
        lambda a, b, c: jnp.where(a @ b.T > 0, a @ b.T, 0),
        ["gt select_n"],
    ),
    "mlp": (lambda a, b, c: jax.nn.relu(a @ b) @ c + a, ["max", "add"]),
    "swiglu": (lambda a, b, c: (jax.nn.silu(a @ b) * (a @ c)) @ b, ["logistic mul", "mul", ""]),
    "stop_gradient": (lambda a, b, c: jnp.sqrt(lax.stop_gradient(abs(a @ b)).sum(0)), ["abs"]),
    "custom_vjp": (lambda a, b, c: straight_through(a @ b) * c, ["round mul"]),
    "custom_jvp": (lambda a, b, c: scaled(a @ b, c[0], c), ["mul mul"]),
    "checkpoint": (lambda a, b, c: jax.checkpoint(jax.nn.relu)(a @ b), ["max"]),
    "inside checkpoint": (lambda a, b, c: jax.checkpoint(shared_input)(a, b), ["add mul"]),
    "inside custom_vjp": (lambda a, b, c: dense(a, b), ["tanh"]),
    "inner fuse": (lambda a, b, c: jao.fuse(shared_input)(a, b) - c, ["add mul sub"]),
    "inner matmul": (lambda a, b, c: jao.matmul(a, b, c[0], relu=True) * c, ["add max mul"]),
    "a gradient": (
        lambda a, b, c: jax.grad(lambda a: jnp.sin(a @ b).sum())(a) + c,
        ["cos mul", "add"],
    ),
}


@pytest.mark.parametrize(("function", "ops"), FUSED.values(), ids=FUSED)
def test_what_is_fused(function, ops):
    fused = jao.fuse(function)
    assert list(map(" ".join, epilogues(fused.plan(A, B, C)))) == ops
    assert_matches(with_gradients(fused)(A, B, C), with_gradients(function)(A, B, C), CLOSE)


def half(x):
    return x.astype(jnp.bfloat16)


def chain(y):
    for _ in range(70):
        y = y + 1
    return y


# A function, the step that is left, and the reason.
LEFT = [
    (lambda a, b: jnp.exp(a) @ b, "exp", "reads no fused matmul"),
    (lambda a, b: (a @ b).max(1), "reduce_max", "not on the list"),
    (lambda a, b: (y := a @ b) - y.max(), "sub", "not ready until after"),
    (lambda a, b: (a @ b).T + 1, "add", "follows a step that is not fused"),
    (lambda a, b: (a @ b)[None] + 1, "broadcast_in_dim", "read as it is"),
    (lambda a, b: a[:1] @ b + a, "add", "broadcasts the matmul's result"),
    (lambda a, b: (a @ b).astype(jnp.float8_e4m3fn), "convert_element_type", "float8_e4m3fn"),
    (lambda a, b: lax.div((a @ b).astype(jnp.int32), np.int32(2)), "div", "div for int32"),
    (lambda a, b: (a @ b).astype(jnp.complex64), "convert_element_type", "complex64"),
    (lambda a, b: a.astype(jnp.int32) @ b.astype(jnp.int32), "dot_general", "not int32"),
    (lambda a, b: a[:, :0] @ b[:0] + 1, "dot_general", "empty"),
    (lambda a, b: jnp.einsum("mb,nb->bmn", a, b), "dot_general", "batch axes first"),
    (lambda a, b: lax.scan(lambda x, _: (x @ b, None), a, length=2)[0], "scan", "fuse inside it"),
    (lambda a, b: dense(a, b) + 1, "add", "custom derivative around a matmul"),
    (lambda a, b: ((y := a @ b), (y * y).sum()), "mul", "saves storing it"),
    (lambda a, b: (half(a) @ half(b)).astype(jnp.float32).clip(0).sum(), "max", "saves storing"),
    (
        jax.checkpoint(shared_input, policy=jax.checkpoint_policies.dots_saveable),
        "shared_input (remat2)",
        "its policy",
    ),
    (lambda a, b: chain(a @ b), "add", "at most 64 steps"),
]


@pytest.mark.parametrize(("function", "step", "reason"), LEFT, ids=[each[2] for each in LEFT])
def test_what_is_left_runs_as_it_would_have(function, step, reason):
    fused = jao.fuse(function)
    plan = fused.plan(A, B)
    assert any(name == step and reason in why for name, why in plan.left_to_xla), plan
    assert reason in str(plan)
    jax.tree.map(np.testing.assert_array_equal, fused(A, B), jax.jit(function)(A, B))


def random_function(seed):
    """One or two matmuls and random steps on them, of a, b, a row, a column and a scalar."""
    unary = [jax.nn.relu, jax.nn.silu, jax.nn.gelu, jnp.tanh, jnp.abs, jax.nn.softplus, jax.nn.elu]
    unary += [functools.partial(jax.nn.gelu, approximate=False), lambda x: x.clip(-0.5, 1)]
    unary += [straight_through if seed % 4 == 0 else jnp.negative, lambda x: x - x.mean(0)]
    binary = [jnp.add, jnp.subtract, jnp.multiply, lambda x, y: x / (2 + y * y)]
    binary += [lambda x, y: jnp.where(y > 1 / 3, x, y)]

    def function(a, b, *sides):
        rng = np.random.default_rng(seed)

        def pick(options):
            return options[rng.integers(len(options))]

        tiles = [pick([a, a.T]) @ pick([b, b.T, a])]
        for _ in range(rng.integers(3, 9)):
            x, kind = pick(tiles[-2:]), rng.random()
            if kind < 0.35:
                tiles.append(pick(unary)(x))
            elif kind < 0.9:
                tiles.append(pick(binary)(x, pick([a, b, *sides, 0.5, *tiles])))
            else:
                tiles.append(x @ b / 4)
        return tiles[-1], pick(tiles)

    return function


@pytest.mark.parametrize(
    ("seed", "implementation"),
    [(seed, None) for seed in range(4)]
    + [(4, "interpret_tpu"), (5, "interpret_tpu")]
    + [pytest.param(seed, None, marks=pytest.mark.thorough) for seed in range(6, 16)]
    + [pytest.param(seed, "interpret_tpu", marks=pytest.mark.thorough) for seed in range(16, 150)],
)
def test_random_epilogues(seed, implementation):
    function, arrays = random_function(seed), eighths((8, 8), (8, 8), (8,), (8, 1), (), seed=seed)
    fused = jao.fuse(function, implementation=implementation)
    assert_matches(with_gradients(fused)(*arrays), with_gradients(function)(*arrays), CLOSE)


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
    def outputs_of_each_call(function):
        loss = jax.value_and_grad(lambda a, b: jao.fuse(function)(a, b).astype(jnp.float32).sum())
        text = jax.jit(loss).trace(SQUARE, SQUARE).lower(lowering_platforms=("tpu",)).as_text()
        assert text.count("stablehlo.dot_general") == 1  # the backward one
        return [
            line.rpartition("->")[2].count("tensor<")
            for line in text.splitlines()
            if "@tpu_custom_call" in line
        ]

    assert outputs_of_each_call(lambda a, b: jax.nn.gelu(a @ b)) == [2]
    assert outputs_of_each_call(lambda a, b: a @ b + b) == [1]


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (1, 0, 2), (None, None, 0)])
def test_vmap_is_one_kernel(axes):
    def function(a, b, row):
        return jnp.where(row > 0, jnp.tanh(a @ b + row[0]), 0)

    shapes = [(8, 8) if axis is None else (*(8, 8)[:axis], 3, *(8, 8)[axis:]) for axis in axes]
    arrays, mapped = eighths(*shapes), jax.vmap(jao.fuse(function), axes)
    assert_matches(mapped(*arrays), jax.vmap(function, axes)(*arrays), CLOSE)
    large = [spec([128 if n == 8 else n for n in shape]) for shape in shapes]
    (call,) = jao.explain(mapped, *large, device="v5e")
    assert call.implementation == ("xla" if axes[:2] == (None, None) else "pallas_tpu")


def test_pytrees_closures_scalars_and_static_arguments():
    @jao.fuse
    def layer(parameters, x, *, activation, power, scale, noisy):
        """Documented."""
        y = getattr(jax.nn, activation)(x @ parameters["w"] + C) ** power * scale
        key = jax.random.key(0) if noisy else None
        return {"y": y + (jax.random.normal(key, y.shape) if noisy else 0), "rest": (None, 3)}

    for scale, noisy in ((0.5, False), (2.0, False), (2.0, True)):
        options = {"activation": "relu", "power": 2, "scale": scale, "noisy": noisy}
        got, expected = layer({"w": B}, A, **options), layer.__wrapped__({"w": B}, A, **options)
        assert_matches(got["y"], expected["y"], CLOSE)
        assert got["rest"] == (None, 3)
    assert layer.__doc__ == "Documented."


def test_python_floats_stay_python_floats():
    fused = jao.fuse(lambda a, depth: a @ a / math.sqrt(depth))
    assert_matches([fused(A, 4.0), fused(A, 16.0)], [A @ A / 2, A @ A / 4])


def test_no_zero_tangent_meets_an_infinite_slope():
    def with_metric(a, b):
        y = straight_through(a @ b)
        return y.sum(), jnp.sqrt(y)

    def with_floor(a):
        return jnp.sqrt(jnp.floor(abs(a @ B) / 50).sum()) + a.sum()

    gradient, _ = jax.grad(jao.fuse(with_metric), has_aux=True)(A, B)
    assert_matches(gradient, (A @ B + 2) @ B.T)
    assert jax.jvp(jao.fuse(with_floor), [A], [C])[1] == C.sum()


def test_a_fused_layer_in_a_loop_keeps_its_kernel():
    layer = jao.fuse(lambda x, w: jax.nn.relu(x @ w + 1))
    network = jao.fuse(lambda x, ws: lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0])
    operands = SQUARE, spec((3, 128, 128), SQUARE.dtype)
    assert [call.implementation for call in jao.explain(network, *operands, device="v5e")] == [
        "pallas_tpu"
    ]
    assert "has its own plan" in str(network.plan(*operands))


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


def test_a_method_and_a_closed_over_tracer():
    @dataclasses.dataclass(eq=False)
    class Layer:
        weight: jax.Array

        @jao.fuse
        def apply(self, x):
            return x @ self.weight * 2

    assert_matches(jax.grad(lambda w: Layer(w).apply(A).sum())(B), 2 * A.T @ np.ones_like(A))
    assert epilogues(Layer(B).apply.plan(A)) == [["mul"]]


def test_effects_happen_once_and_in_order():
    seen = []

    def function(a, total):
        y = a @ a + 1
        jax.debug.callback(lambda _: seen.append("first"), y, ordered=True)
        total[...] = lax.stop_gradient(y)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        total[...] *= 2
        return y.sum()

    total = jax.new_ref(jnp.zeros_like(A))
    jax.grad(jao.fuse(function))(A, total)
    jax.effects_barrier()
    assert seen == ["first", "second"]
    assert_matches(total[...], 2 * (A @ A + 1))


def test_weak_types_and_64_bit_mode(x64):
    def function(a, b, scale):
        return (
            jnp.where(a @ b > 0, 1.0, 0.0),
            jnp.where(a @ b > 0, a @ b * scale, 0),
            np.float64(A) @ a,
        )

    got, expected = jao.fuse(function)(A, B, 0.5), jax.jit(function)(A, B, 0.5)
    assert_matches(got, expected)
    assert list(map(jax.typeof, got)) == list(map(jax.typeof, expected))


def test_a_weak_result_stays_weak():
    assert jao.fuse(lambda a: jnp.where(a @ a > 0, 1.0, 0.0))(A).weak_type


@on_cpu_only
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_rows_split_over_devices_are_not_gathered(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    function = FUSED["bias and relu"][0]
    a = jax.device_put(A, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        program = jax.jit(jao.fuse(function)).lower(a, B, C).compile()
        assert "all-gather" not in program.as_text()
        assert_matches(program(a, B, C), function(A, B, C))
        assert (
            "shard_map"
            in jao.fuse(function).plan(a, B, C, device="v5e").regions[0].declined["pallas_tpu"]
        )
        mapped = jax.shard_map(jao.fuse(function), in_specs=(P("x"), P(), P()), out_specs=P("x"))
        gradients = jax.jit(jax.grad(lambda *x: mapped(*x).sum(), (1, 2)))(a, B, C)
    assert_matches(gradients, jax.grad(lambda *x: function(*x).sum(), (1, 2))(A, B, C))


@on_cpu_only
def test_export_over_any_number_of_rows():
    function = FUSED["mlp"][0]
    rows = spec((*jax.export.symbolic_shape("m"), 8))
    exported = jax.export.export(jax.jit(jao.fuse(function)), platforms=["cpu", "cuda", "tpu"])(
        rows, B, C
    )
    for count in (1, 5):
        assert_matches(exported.call(A[:count], B, C), function(A[:count], B, C))


@pytest.mark.parametrize(
    ("device", "platform", "kernel", "custom_call"),
    [
        pytest.param("h100", "cuda", "pallas_gpu", "@mosaic_gpu", marks=needs_gpu_kernels),
        ("v5e", "tpu", "pallas_tpu", "@tpu_custom_call"),
    ],
)
@pytest.mark.parametrize(
    ("function", "template", "why_not"),
    [
        (shared_input, None, None),
        (
            lambda a, b: jnp.where(a[0] > 0, jax.nn.gelu(a.T @ b.T * a[:, :1], False), b).astype(
                jnp.int8
            ),
            None,
            None,
        ),
        (shared_input, "Common", "XLA's own matmul"),
        (jnp.matmul, None, "XLA's own matmul"),
        (lambda a, b: a[:, :100] @ b[:100] + 1, None, "XLA"),
    ],
)
def test_the_plan_says_what_is_lowered(
    device, platform, kernel, custom_call, function, template, why_not
):
    fused = jao.fuse(function, template=template)
    (region,) = fused.plan(SQUARE, SQUARE, device=device).regions
    assert region.implementation == ("xla" if why_not else kernel)
    assert why_not is None or why_not in region.declined[kernel]
    assert region.bytes_saved == (0 if why_not else 2 * 2 * 128 * 128)
    text = jax.jit(fused).trace(SQUARE, SQUARE).lower(lowering_platforms=(platform,)).as_text()
    assert (text.count(custom_call), "dot_general" in text) == (
        (0, True) if why_not else (1, False)
    )


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("function", "operand", "device", "reason"),
    [
        (shared_input, SQUARE, "a100", "needs a Hopper GPU"),
        (shared_input, spec((128, 128)), "h100", "bfloat16 and float16, not float32"),
        (lambda a, b: (a @ b) ** a, SQUARE, "h100", "its epilogue has no pow"),
        (lambda a, b: fan_out(a @ b), SQUARE, "h100", "shared memory"),
    ],
)
def test_what_the_gpu_kernel_declines(function, operand, device, reason):
    (region,) = jao.fuse(function).plan(operand, operand, device=device).regions
    assert region.implementation == "xla"
    assert reason in region.declined["pallas_gpu"]
    with pytest.raises(jao.UnsupportedError, match=reason):
        jao.fuse(function, template="UBFuse", implementation="pallas_gpu").plan(
            operand, operand, device=device
        )


def fan_out(y):
    return [y + i for i in range(14)]


def test_a_named_kernel_takes_common_when_it_cannot_hold_the_epilogue():
    def function(a, b):
        return (a @ b).astype(jnp.float16) * 2

    fused = jao.fuse(function, implementation="interpret_tpu")
    (region,) = fused.plan(A, B).regions
    assert (region.template, region.bytes_saved) == ("Common", 0)
    assert "float16" in region.declined["UBFuse"]
    assert_matches(fused(A, B), function(A, B))


def test_the_report_and_the_drawing():
    plan = jao.fuse(lambda a, b: shared_input(a, b).sum(), template="ubfuse").plan(
        SQUARE, SQUARE, device="v5e"
    )
    report = str(plan)
    assert report.startswith("1 region on TPU v5 lite, saving 65,536 bytes of memory traffic")
    assert "tasks: UBFuse (2 graphs), Common (2 graphs)\n  runs: UBFuse on pallas_tpu" in report
    assert "left to XLA:" in report
    assert plan._repr_html_().count("<svg") == 3


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function; got ndarray"):
        jao.fuse(A)
    with pytest.raises(
        ValueError, match="template must be None or one of Fixpip, Common, UBFuse; got 'L2Fuse'"
    ):
        jao.fuse(shared_input, template="L2Fuse")
    with pytest.raises(ValueError, match="implementation must be"):
        jao.fuse(shared_input, implementation="cublas")
