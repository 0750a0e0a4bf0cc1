"""Calling a fused function: templates, kinds of arguments, and JAX's transformations."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.fusion import partitioned
from tests.fusion.support import CLOSE, FUSED, A, B, C, eighths, epilogue_ops, shared_input
from tests.support import (
    ALL_BUT_THE_CPU_KERNEL,
    assert_matches,
    on_cpu_only,
    spec,
)

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
@pytest.mark.parametrize("template", ["UBFuse", "Common", "Fixpip"])
def test_every_template_gives_the_same_result(template, implementation):
    a, b = (np.sign(x) for x in eighths((64, 64), (64, 64), dtype=jnp.bfloat16))
    fused = jao.fuse(shared_input, template=template, implementation=implementation)
    assert fused.plan(a, b).regions[0].template == template
    assert_matches(fused(a, b), shared_input(np.float64(a), np.float64(b)).astype(a.dtype))


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_what_runs_is_generated_from_the_task(monkeypatch, implementation):
    """A change to the tasks shows, except in the reference, which runs the unpartitioned graph."""

    def tampered(graph):
        tasks = jao.fusion.partition(graph)
        for task in tasks:
            next(node for node in task.graphs[0].nodes if node.op == "add").op = "sub"
        return tasks

    monkeypatch.setattr(partitioned, "partition", tampered)
    a, b = (x.astype(jnp.bfloat16) for x in (A[:3], B))
    got = jao.fuse(lambda a, b: a @ b + 0.375, implementation=implementation)(a, b)
    constant = 0.375 if implementation == "reference" else -0.375
    assert_matches(got, (A[:3] @ B + constant).astype(a.dtype))


def test_regions_that_differ_only_in_a_constant_are_told_apart():
    def function(a, b):
        return 1 / (abs(a @ b) * 0.0), 1 / (abs(b @ a) * -0.0)

    first, second = jao.explain(jao.fuse(function), A, B)
    assert first.signature == second.signature
    assert_matches(jao.fuse(function)(A, B), (np.full_like(A, np.inf), np.full_like(A, -np.inf)))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (1, 0, 2), (None, None, 0)])
def test_vmap_is_one_kernel(axes):
    def function(a, b, row):
        return jnp.where(row > 0, jnp.tanh(a @ b + row[0]), 0)

    shapes = [(8, 8) if axis is None else (*(8, 8)[:axis], 3, *(8, 8)[axis:]) for axis in axes]
    arrays, mapped = eighths(*shapes), jax.vmap(jao.fuse(function), axes)
    assert_matches(mapped(*arrays), jax.jit(jax.vmap(function, axes))(*arrays), CLOSE)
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


def test_a_method_and_a_closed_over_tracer():
    @dataclasses.dataclass(eq=False)
    class Layer:
        weight: jax.Array

        @jao.fuse
        def apply(self, x):
            return x @ self.weight * 2

    assert_matches(jax.grad(lambda w: Layer(w).apply(A).sum())(B), 2 * A.T @ np.ones_like(A))
    assert epilogue_ops(Layer(B).apply.plan(A)) == ["mul"]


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


# JAX warns when it transposes any float64 matmul after the block has ended.
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype float64 requested in dot")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_64_bit_mode_that_is_on_only_inside_jit(dtype):
    fused = jao.fuse(lambda a, b: ((a @ b).astype(np.float64) + 2**30) - 2**30)

    def loss(a):
        with jax.enable_x64(True):
            y = fused(a.astype(dtype), B.astype(dtype)) + jao.matmul(a, np.float32(B))
            return y.sum().astype(np.float32)

    expected = 2 * (A @ B).sum(), 2 * np.ones_like(A) @ B.T
    assert_matches(jax.jit(jax.value_and_grad(loss))(A), expected)


@pytest.mark.parametrize(
    "function",
    [
        jao.fuse(lambda a: jax.nn.relu(a @ B + C[0])),
        lambda a: jao.matmul(a, B, C[0], relu=True),
    ],
    ids=["fuse", "matmul"],
)
def test_debugging_modes_accept_valid_input(function):
    differentiated, y = jax.value_and_grad(lambda a: function(a).sum()), A @ B + C[0]
    expected = np.maximum(y, 0).sum(), np.float32(y > 0) @ B.T
    with jax.debug_nans(True), jax.disable_jit():
        assert_matches(differentiated(A), expected, CLOSE)
    error, got = checkify.checkify(differentiated, checkify.all_checks)(A)
    assert error.get() is None
    assert_matches(got, expected, CLOSE)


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
@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_constants_in_an_epilogue_inside_shard_map(implementation):
    fused = jao.fuse(lambda a, b: jax.nn.relu(a @ b + 1), implementation=implementation)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(fused, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    assert_matches(jax.jit(mapped)(A, B), np.maximum(A @ B + 1, 0))


@on_cpu_only
def test_export_over_any_number_of_rows():
    function = FUSED["mlp"][0]
    rows = spec((*jax.export.symbolic_shape("m"), 8))
    exported = jax.export.export(jax.jit(jao.fuse(function)), platforms=["cpu", "cuda", "tpu"])(
        rows, B, C
    )
    for count in (1, 5):
        assert_matches(exported.call(A[:count], B, C), function(A[:count], B, C))


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function; got ndarray"):
        jao.fuse(A)
    with pytest.raises(
        ValueError, match="template must be None or one of Fixpip, Common, UBFuse; got 'L2Fuse'"
    ):
        jao.fuse(shared_input, template="L2Fuse")
    with pytest.raises(ValueError, match="implementation must be"):
        jao.fuse(shared_input, implementation="cublas")
