"""Transposes, reshapes and splits between a matmul and its epilogue."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.fusion.tracing.editor import Editor
from jax_ascend_ops.fusion.tracing.program import flatten
from jax_ascend_ops.fusion.tracing.rewrites import bring_epilogues_to_matmuls
from tests.fusion.support import (
    BF16,
    CLOSE,
    eighths,
    epilogue_ops,
    straight_through,
    with_gradients,
)
from tests.sampling import sample_product
from tests.support import (
    GPU_KERNELS,
    assert_matches,
    needs_gpu_kernels,
    on_cpu_only,
    spec,
    thorough,
)

pytestmark = pytest.mark.usefixtures("no_races")
relu, silu = jax.nn.relu, jax.nn.silu

# An input, a weight stored as [N, K], a second one as [K, N], and a bias. No two extents are equal.
SHAPES = (2, 3, 4), (10, 4), (4, 10), (10,)
ARRAYS = eighths(*SHAPES)


def mapped(layer, depth=2):
    """A layer of one vector as a function of ARRAYS, through one or two vmaps."""

    def function(x, *parameters):
        of_rows = jax.vmap(lambda v: layer(v, *parameters))
        return of_rows(x[0]) if depth == 1 else jax.vmap(of_rows)(x)

    return function


def mlp(v, w, u, b):
    return v + u @ relu(w @ v + b)


def glu(h):
    a, g = jnp.split(h, 2, -1)
    return silu(a) * g


def sliced_glu(h):
    n = h.shape[-1] // 2
    return h[..., n:] * jax.nn.sigmoid(h[..., n:]) * h[..., :n]


def indexed_glu(h):
    return relu(h[..., 0, :]) * h[..., 1, :]


def unpacked_glu(h):
    a, g = h
    return silu(a) * g


def rms_norm(y):
    return y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 0.25)


def gated(v, w, u, b):
    return u @ (silu(w @ v) * (u.T @ v))


def packed(v, w, u, b):
    return glu(w @ v + b)


ELU = "gt gt select_n expm1 mul select_n"
# Each function, the `epilogue_ops` of its plan, and how many transposes are left to XLA.
FORMS = {
    "one vmap": (mapped(mlp, 1), ["add max", "add"], 0),
    "two vmaps": (mapped(mlp), ["add max", "add"], 0),
    "no bias": (mapped(lambda v, w, u, b: relu(w @ v)), ["max"], 0),
    "a transpose in the epilogue": (
        mapped(lambda v, w, u, b: jnp.tanh(u @ jax.nn.softplus(w @ v)) + v),
        ["max sub ne add abs neg exp log1p add select_n", "tanh add"],
        0,
    ),
    "a custom_vjp before the transpose": (
        mapped(lambda v, w, u, b: relu(straight_through(w @ v)) * b),
        ["round max mul"],
        0,
    ),
    "gated": (mapped(gated), ["logistic mul mul", ""], 1),
    "a reshape": (
        lambda x, w, u, b: relu((x.reshape(6, 4) @ u).reshape(2, 3, 10) + b) * x[..., :1],
        ["add max mul"],
        0,
    ),
    "new axes": (lambda x, w, u, b: straight_through((x @ u)[None] + b), ["add round"], 0),
    "a checkpoint": (lambda x, w, u, b: jax.checkpoint(jax.nn.elu)((x @ u).ravel()), [ELU], 0),
    "heads": (
        lambda x, w, u, b: relu((x @ u + b).reshape(2, 3, 5, 2).transpose(0, 2, 1, 3) / 2),
        ["add div max"],
        1,
    ),
    "a scale for each head": (
        lambda x, w, u, b: (x @ u + b).reshape(2, 3, 5, 2) * b[:5, None],
        ["add"],
        0,
    ),
    "a transposed residual": (
        lambda x, w, u, b: ((y := x[0] @ u), y.T + jnp.tile(b[:, None], 3).cumsum(1)),
        [""],
        1,
    ),
    "split": (lambda x, w, u, b: glu(x @ u + b), ["add logistic mul add mul"], 0),
    "slices": (lambda x, w, u, b: sliced_glu(x @ w.T * 2), ["mul logistic mul mul mul"], 0),
    "split after a reshape": (
        lambda x, w, u, b: glu((x.reshape(6, 4) @ u).reshape(2, 3, 10) + b) * b[:5],
        ["add logistic mul add mul mul"],
        0,
    ),
    "halves that XLA merges into a reduction": (
        lambda x, w, u, b: glu((x.astype(BF16) @ u.astype(BF16)).astype(jnp.float32)).sum(),
        [""],
        0,
    ),
    "split under vmap": (mapped(packed), ["add logistic mul add mul"], 0),
    "slices under vmap": (
        mapped(lambda v, w, u, b: u[:, :5] @ sliced_glu(w @ v), 1),
        ["logistic mul mul", ""],
        1,
    ),
    "halves before a norm": (lambda x, w, u, b: rms_norm(glu(x @ u)), ["logistic mul mul"], 0),
    "halves on an axis of their own": (
        lambda x, w, u, b: indexed_glu((x @ u).reshape(-1, 2, 5) + b.reshape(2, 5)) * b[:5],
        ["add max add mul mul"],
        0,
    ),
    "halves on an axis of their own under vmap": (
        mapped(lambda v, w, u, b: indexed_glu((w @ v).reshape(2, 5))),
        ["max mul"],
        0,
    ),
    "a weight [K, 2, N]": (
        lambda x, w, u, b: unpacked_glu(jnp.einsum("bmk,kgn->gbmn", x, u.reshape(4, 2, 5))),
        ["logistic mul mul"],
        0,
    ),
    "a weight [2, N, K]": (
        lambda x, w, u, b: indexed_glu(jnp.einsum("bmk,gnk->bmgn", x, w.reshape(2, 5, 4))),
        ["max mul"],
        0,
    ),
    "a weight [2, K, N]": (
        lambda x, w, u, b: unpacked_glu(
            jnp.einsum("bmk,gkn->gbmn", x, u.reshape(2, 4, 5)) + b.reshape(2, 1, 1, 5)
        ),
        ["add logistic mul add mul"],
        0,
    ),
    "interleaved halves": (lambda x, w, u, b: indexed_glu((x @ u).reshape(-1, 5, 2).mT), [""], 1),
    "halves that do not meet": (
        lambda x, w, u, b: [relu(half) for half in jnp.split(x @ u + b, 2, -1)],
        ["add"],
        0,
    ),
    "halves that meet after a reduction": (
        lambda x, w, u, b: jax.nn.softmax((h := x @ u + b)[..., :5]) * h[..., 5:],
        ["add"],
        0,
    ),
    "a split product that is a result": (lambda x, w, u, b: (h := x @ u + b, glu(h)), ["add"], 0),
    "a custom rule before the split": (
        lambda x, w, u, b: glu(straight_through(x @ u)),
        ["round"],
        0,
    ),
}


@pytest.mark.parametrize(("function", "ops", "transposes"), FORMS.values(), ids=FORMS)
def test_what_is_fused(function, ops, transposes):
    plan = jao.fuse(function).plan(*ARRAYS, device="cpu")
    assert [sorted(each.split()) for each in epilogue_ops(plan)] == [sorted(x.split()) for x in ops]
    assert [name for name, _ in plan.left_to_xla].count("transpose") == transposes


@sample_product(5, name=FORMS)
def test_values_and_gradients_stay_the_same(name):
    function = FORMS[name][0]
    got, expected = (with_gradients(f)(*ARRAYS) for f in (jao.fuse(function), function))
    assert_matches(got, expected, CLOSE)


def test_a_moved_relu_keeps_its_slope_at_zero():
    fused = jao.fuse(lambda x, w: relu((x @ w).reshape(-1)))
    x = np.zeros((2, 3), np.float32)
    assert epilogue_ops(fused.plan(x, x.T, device="cpu")) == ["max"]
    _, slope = jax.jvp(lambda x: fused(x, x.T.astype(bool) + np.float32(1)), [x], [x + 1])
    assert_matches(slope, np.zeros(4, np.float32))


def test_the_plan_tells_the_ops_that_fuse_adds_from_the_users():
    plan = jao.fuse(lambda x, w, b: glu(x @ w + jnp.exp(b))).plan(ARRAYS[0], *ARRAYS[2:])
    assert [op for op, why in plan.left_to_xla if not why.startswith("added by fuse")] == ["exp"]
    assert [op for op, why in plan.left_to_xla if "split a bias" in why].count("slice") == 2


@pytest.mark.parametrize(
    ("shape", "layer", "reason"),
    [
        ((4, 2, 5), lambda x, w: indexed_glu(jnp.tensordot(x, w, 1)), None),
        ((2, 4, 5), lambda x, w: unpacked_glu(x @ w), "to copy each half of a weight [2, K, N]"),
        ((2, 4, 5), lambda x, w: silu(x @ w[0]) * (x @ w[1]), "copies a part of a gated layer's"),
    ],
)
def test_the_plan_says_if_the_halves_of_a_weight_are_copied(shape, layer, reason):
    plan = jao.fuse(layer).plan(spec((3, 4)), spec(shape))
    assert epilogue_ops(plan) in (["max mul"], ["logistic mul mul"])
    slices = [why for op, why in plan.left_to_xla if op == "slice"]
    assert [reason in why for why in slices] == ([True, True] if reason else [])


RESIDUAL_STREAMS = {
    "vmapped": lambda x, w: x + jax.vmap(lambda v: relu(w @ v))(x),
    "reshaped": lambda x, w: x + (x.reshape(2, 3, 4) @ w).reshape(6, 4),
    "transposed in each layer": lambda x, w: (y := x + x @ w) + y.T.sum(),
}


@pytest.mark.parametrize("layer", RESIDUAL_STREAMS.values(), ids=RESIDUAL_STREAMS)
def test_the_rewrites_do_no_more_for_each_layer_of_a_deeper_network(layer, monkeypatch):
    def steps_visited(depth):
        def network(x, w):
            return functools.reduce(layer, [w] * depth, x)

        program, visits = flatten(jax.make_jaxpr(network)(spec((6, 4)), spec((4, 4)))), []
        with monkeypatch.context() as patch:
            consumers = Editor.consumers
            patch.setattr(Editor, "consumers", lambda *args: visits.append(1) or consumers(*args))
            bring_epilogues_to_matmuls(program)
        return len(visits)

    assert steps_visited(48) < 2.2 * steps_visited(24)


LARGE = [spec(shape, BF16) for shape in ((2, 128, 256), (512, 256), (256, 512), (512,))]


@pytest.mark.parametrize(
    ("device", "platform", "kernel", "layer"),
    [
        ("v5e", "tpu", "pallas_tpu", mlp),
        pytest.param("h100", "cuda", "pallas_gpu", mlp, marks=needs_gpu_kernels),
        pytest.param("h100", "cuda", "pallas_gpu", packed, marks=needs_gpu_kernels),
    ],
)
@pytest.mark.parametrize("depth", [thorough(1), 2])
@pytest.mark.parametrize("order", ["fuse of vmap", "vmap of fuse"])
def test_a_mapped_layer_is_kernels_and_no_copies(device, platform, kernel, layer, depth, order):
    if order == "fuse of vmap":
        function = jao.fuse(mapped(layer, depth))
        assert all(region.bytes_saved for region in function.plan(*LARGE, device=device).regions)
    else:
        function = mapped(jao.fuse(layer), depth)
    calls = jao.explain(function, *LARGE, device=device)
    assert [call.implementation for call in calls] == [kernel] * (2 if layer is mlp else 1)
    assert all(call.tiling.strategy == "UBFuse" for call in calls)
    assert all(call.tiling.kernel_tiling.copies is None for call in calls)
    text = jax.jit(function).trace(*LARGE).lower(lowering_platforms=(platform,)).as_text()
    assert not re.search(r"stablehlo\.(transpose|dot_general|while|pad)", text)


@pytest.mark.parametrize("implementation", [None, *map(thorough, ["reference", "interpret_tpu"])])
@sample_product(2, layer=[mlp, gated, packed], depth=[1, 2])
def test_vmap_of_a_fused_layer(layer, depth, implementation):
    fused = mapped(jao.fuse(layer, implementation=implementation), depth)
    got, expected = (with_gradients(f)(*ARRAYS) for f in (fused, mapped(layer, depth)))
    assert_matches(got, expected, CLOSE)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", GPU_KERNELS)
@sample_product(1, layer=[mlp, packed], fuse_first=[False, True])
def test_a_mapped_layer_in_the_gpu_kernel(layer, fuse_first, implementation):
    arrays = [np.sign(x) for x in eighths((2, 32, 64), (128, 64), (64, 128), (128,), dtype=BF16)]
    arrays[0] /= 16
    fuse = functools.partial(jao.fuse, template="UBFuse", implementation=implementation)
    fused = mapped(fuse(layer)) if fuse_first else fuse(mapped(layer))
    expected = mapped(layer)(*map(np.float32, arrays))
    np.testing.assert_allclose(np.float32(fused(*arrays)), expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("axes", [(0, None), (0, 0), (None, 0)])
def test_vmap_of_a_mapped_layer_over_weights_too(axes):
    def layer(v, w):
        return relu(w.T @ v + 1)

    def twice(function):
        return jax.jit(jax.vmap(jax.vmap(function, (0, None)), axes))

    shapes = [
        (2,) * (axis == 0) + shape for axis, shape in zip(axes, [(3, 4), (4, 5)], strict=True)
    ]
    assert_matches(twice(jao.fuse(layer))(*eighths(*shapes)), twice(layer)(*eighths(*shapes)))


@on_cpu_only
@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["two vmaps", "a transpose in the epilogue", "split under vmap"])
def test_a_batch_split_over_devices(axis_type, name):
    mesh, function = jax.make_mesh((2,), ("x",), (axis_type,)), FORMS[name][0]
    expected = with_gradients(function)(*ARRAYS)
    x = jax.device_put(ARRAYS[0], NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        program = jax.jit(jao.fuse(function)).lower(x, *ARRAYS[1:]).compile()
        assert "all-gather" not in program.as_text()
        assert_matches(program(x, *ARRAYS[1:]), expected[0], CLOSE)
    specs = {"in_specs": (P("x"), P(), P(), P()), "out_specs": P("x")}
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    per_device = jax.shard_map(jao.fuse(function), mesh=mesh, **specs)
    assert_matches(with_gradients(per_device)(*ARRAYS), expected, CLOSE)


@on_cpu_only
def test_export_over_any_batch():
    def function(x, w, u, b):
        return mapped(packed)(x, w, u, b), relu((x @ u).reshape(-1, 10))

    batch = spec((*jax.export.symbolic_shape("m"), *SHAPES[0][1:]))
    exported = jax.export.export(jax.jit(jao.fuse(function)))(batch, *ARRAYS[1:])
    assert_matches(exported.call(*ARRAYS), jax.jit(function)(*ARRAYS), CLOSE)


def random_function(seed):
    """Random matmuls, views, splits and elementwise ops, of an input and two square weights."""
    unary = [relu, silu, jnp.tanh, jax.nn.softplus, jax.nn.elu, lambda x: x - x.mean(-1)[..., None]]
    unary += [straight_through if seed % 4 == 0 else jnp.negative, jax.checkpoint(jnp.sin)]
    binary = [jnp.add, jnp.multiply, lambda x, y: jnp.where(y > 1 / 3, x, y)]

    def layer(rng, x, w, u, b):
        def pick(options):
            return options[rng.integers(len(options))]

        def project(x):
            if x.shape[-1] != 4:
                return x
            weight = pick([w, u, w.T])
            return weight @ x if x.ndim == 1 and rng.random() < 0.8 else x @ weight

        def view(x):
            shapes = [(-1,), (2, -1), (-1, 2), (1, *x.shape), (-1, 4) if x.size % 4 == 0 else -1]
            return pick([x.T, x.transpose(rng.permutation(x.ndim)), x.reshape(pick(shapes))])

        def operand(x):
            same = [each for each in values if each.shape == x.shape] or [x]
            shape = tuple(pick([1, extent]) for extent in x.shape)
            return pick([0.5, jnp.resize(b, shape), jnp.resize(b, x.shape[-1:]), pick(same)])

        def gate(x):
            if x.shape[-1] % 4 or rng.random() < 0.4:
                return silu(project(x)) * project(x)
            if x.shape[-1] == 4 and rng.random() < 0.5:
                return gate_of_a_packed_weight(x)
            h = jnp.concatenate([w, u]) @ x if x.shape == (4,) else project(x)
            h = pick([h, h, h.reshape(1, -1, h.shape[-1])])
            split = pick([glu, sliced_glu, lambda h: indexed_glu(h.reshape(*h.shape[:-1], 2, -1))])
            y = split(h + b[0] * jnp.arange(h.shape[-1]) if seed % 2 else h)
            return rms_norm(y) if rng.random() < 0.3 else y

        def gate_of_a_packed_weight(x):
            if rng.random() < 0.25:
                return unpacked_glu([x @ half for half in jnp.split(jnp.hstack([w, u]), 2, -1)])
            axes = pick(["gkn", "kgn", "gnk"])
            result, split = pick([("...gn", indexed_glu), ("g...n", unpacked_glu)])
            h = jnp.einsum(f"...k,{axes}->{result}", x, jnp.stack([w, u], axes.index("g")))
            return split(pick([h, combine(h)]))

        def combine(x):
            return pick(binary)(x, operand(x))

        values = [x, project(x)]
        for _ in range(rng.integers(3, 8)):
            step = pick([pick(unary), pick(unary), combine, combine, view, view, project, gate])
            values.append(step(pick([values[-1]] * 4 + values[-2:])))
        return values[-1], pick([values[-1], values[-1], pick(values)])

    def function(x, *parameters):
        rng = np.random.default_rng(seed)
        one = lambda x: layer(rng, x, *parameters)  # noqa: E731
        for _ in range(rng.integers(3)):
            one = jax.vmap(one, out_axes=int(rng.integers(4) == 0))
        if seed % 5 == 0:
            return lax.map(one, jnp.stack([x, -x]))
        return one(x)

    return function


def check_random_function(seed, implementation):
    function, arrays = random_function(seed), eighths((2, 6, 4), (4, 4), (4, 4), (7,), seed=seed)
    fused = jao.fuse(function, implementation=implementation)
    assert_matches(with_gradients(fused)(*arrays), with_gradients(function)(*arrays), CLOSE)


@sample_product(2, seed=range(10))
def test_random_layouts(seed):
    check_random_function(seed, None)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "interpret_tpu"])
@sample_product(4, seed=range(10, 80))
def test_more_random_layouts(seed, implementation):
    check_random_function(seed, implementation)


@pytest.mark.thorough
@pytest.mark.needs_package("equinox")
def test_an_equinox_module():
    import equinox as eqx

    def call(model, x):
        return x + jax.vmap(jax.vmap(model))(x)

    make = functools.partial(eqx.nn.MLP, depth=1, activation=jax.nn.gelu, key=jax.random.key(0))
    plan = jao.fuse(call).plan(make(256, 256, 512, dtype=BF16), LARGE[0], device="v5e")
    assert [(region.template, region.implementation) for region in plan.regions] == [
        ("UBFuse", "pallas_tpu")
    ] * 2
    assert plan.left_to_xla == []

    def train(function):
        loss = eqx.filter_value_and_grad(lambda model: (function(model, ARRAYS[0]) ** 2).sum())
        return jax.tree.leaves(eqx.filter_jit(loss)(make(4, 4, 10)))

    assert_matches(train(jao.fuse(call)), train(call), CLOSE)


def test_a_kernel_that_must_fuse_is_not_given_a_dtype_that_it_lacks_from_behind_a_view():
    def plan(dtype):
        options = {"template": "UBFuse", "implementation": "pallas_tpu"}
        fused = jao.fuse(lambda a, b: (a @ b).T.astype(dtype), **options)
        return fused.plan(*[spec((128, 128))] * 2, device="v5e")

    assert [epilogue_ops(plan(dtype)) for dtype in (BF16, jnp.float16)] == [["Cast"], [""]]


def test_a_stacked_weight_that_a_named_kernel_cannot_multiply_is_left_to_xla():
    fused = jao.fuse(lambda x, w: unpacked_glu(x @ w), implementation="pallas_tpu")
    plan = fused.plan(spec((3, 4), jnp.float16), spec((2, 4, 5), jnp.float16), device="v5e")
    assert not plan.regions


@pytest.mark.parametrize("batch", [(), (5,)])
def test_a_vmapped_layer_with_one_input_and_one_output(batch):
    x, w, bias = eighths((*batch, 1, 64), (*batch, 1, 64), (*batch, 1))
    layer = jax.vmap(lambda v, w, bias: w @ v + bias, (0, None, None))
    fused = jao.fuse(jax.vmap(layer) if batch else layer)
    assert_matches(fused(x, w, bias), (x * w).sum(-1, keepdims=True) + bias[..., None])
