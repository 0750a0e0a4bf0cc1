"""The choice of implementation, `explain`, and several devices."""

import ast
import dataclasses
import functools
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.device import local_device, lowering_device
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS, ImplementationName
from jax_ascend_ops.equality.operator import TENSOR_EQUAL
from jax_ascend_ops.harness import tune
from jax_ascend_ops.harness.suite import Workload
from jax_ascend_ops.pallas.backends.cpu import native
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle as bag_oracle
from tests.support import (
    GPU_UNSUPPORTED_REASON,
    ROOT,
    assert_matches,
    cpu_kernels,
    needs_gpu_kernels,
    on_cpu_only,
    spec,
)

BAG = spec((1000, 128)), spec((16, 4), jnp.int32)
CLOSE = Tolerance(absolute=1e-5)
KERNEL_TARGETS = [
    pytest.param("h100", "cuda", "pallas_gpu", "mosaic_gpu", marks=needs_gpu_kernels),
    ("v5e", "tpu", "pallas_tpu", "tpu_custom_call"),
]
each_kernel_target = pytest.mark.parametrize(
    ("device", "platform", "kernel", "custom_call"), KERNEL_TARGETS
)


def lowered(function, platform, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,)).as_text()


def mesh_of(shape, names, axis_type):
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


@each_kernel_target
@pytest.mark.parametrize(
    ("function", "operands", "why_not"),
    [
        (jao.tensor_equal, BAG[:1] * 2, None),
        (jao.embedding_bag, (spec((1000, 101)), BAG[1]), "101"),
        (jao.elewise.sin, BAG[:1], "XLA can fuse"),
        (jax.vmap(jao.tensor_equal), BAG[:1] * 2, "once for each element"),
        (jao.tensor_equal, (spec((4096,), bool),) * 2, "bool"),
    ],
)
def test_explain_says_what_is_lowered(
    device, platform, kernel, custom_call, function, operands, why_not
):
    (call,) = jao.explain(function, *operands, device=device)
    assert call.implementation == ("xla" if why_not else kernel)
    assert why_not is None or why_not in call.declined[kernel]
    assert (custom_call in lowered(function, platform, *operands)) == (why_not is None)


@each_kernel_target
@pytest.mark.parametrize("is_vmapped", [False, True])
def test_the_bag_gets_its_gpu_kernel_but_not_its_uncompiled_tpu_kernel(
    device, platform, kernel, custom_call, is_vmapped
):
    function, operands = jao.embedding_bag, BAG
    if is_vmapped:
        function, operands = jax.vmap(function, (None, 0)), (BAG[0], spec((3, 16, 4), jnp.int32))
    (call,) = jao.explain(function, *operands, device=device)
    assert call.implementation == {"cuda": kernel, "tpu": "xla"}[platform]
    assert (custom_call in lowered(function, platform, *operands)) == (platform == "cuda")
    assert platform == "cuda" or "not been compiled" in call.declined[kernel]


@each_kernel_target
def test_a_named_kernel_is_lowered_or_raises(device, platform, kernel, custom_call):
    sin = functools.partial(jao.elewise.sin, implementation=kernel)
    equal = jax.vmap(functools.partial(jao.tensor_equal, implementation=kernel))
    assert custom_call in lowered(sin, platform, BAG[0])
    assert custom_call in lowered(equal, platform, BAG[0], BAG[0])

    bag = functools.partial(jao.embedding_bag, implementation=kernel)
    with pytest.raises(jao.UnsupportedError, match=rf"{kernel} cannot run embedding_bag.*101"):
        lowered(bag, platform, spec((1000, 101)), BAG[1])
    with pytest.raises(jao.UnsupportedError, match="counts elements in 32 bits"):
        jao.explain(sin, spec((2**16, 2**15)), device=device)
    with pytest.raises(NotImplementedError, match=f"needs platform {platform}.*is for cpu"):
        lowered(sin, "cpu", BAG[0])
    with pytest.raises(jao.UnsupportedError, match="embedding_renorm has no such kernel"):
        jao.embedding_renorm(np.ones((2, 2)), [0], 1, implementation=kernel)


@pytest.mark.skipif(GPU_UNSUPPORTED_REASON is None, reason="about older versions of jax")
def test_gpu_kernels_decline_on_an_older_jax():
    (call,) = jao.explain(jao.embedding_bag, *BAG, device="h100")
    assert call.implementation == "xla"
    assert "need jax 0.11.2 or later" in call.declined["pallas_gpu"]
    with pytest.raises(jao.UnsupportedError, match=r"need jax 0\.11\.2"):
        jao.elewise.sin(1.0, implementation="interpret_gpu")


def test_an_old_chip_gets_xla():
    assert "tpu_custom_call" in lowered(jao.tensor_equal, "tpu", BAG[0], BAG[0])
    chip = jax.sharding.AbstractDevice(device_kind="TPU v3", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        assert "tpu_custom_call" not in lowered(jao.tensor_equal, "tpu", BAG[0], BAG[0])


@pytest.mark.parametrize(
    ("kind", "capability", "is_refused", "is_hopper"),
    [
        ("NVIDIA GeForce GTX 1080 Ti", "6.1", True, False),
        ("NVIDIA TITAN V", "7.0", True, False),
        ("Quadro GV100", "7.0", True, False),
        ("Tesla T4", "7.5", False, False),
        ("NVIDIA H100 80GB HBM3", "9.0", False, True),
        ("NVIDIA B200", "10.0", False, False),
    ],
)
def test_gpus_are_told_apart_by_compute_capability(
    monkeypatch, kind, capability, is_refused, is_hopper
):
    chip = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        by_name = lowering_device("cuda")
    # A chip that is present is judged by what it reports, whatever its name.
    present = types.SimpleNamespace(
        platform="gpu",
        device_kind="NVIDIA Graphics Device",
        compute_capability=capability,
        client=types.SimpleNamespace(platform_version="cuda 13000"),
    )
    monkeypatch.setattr(jax, "local_devices", lambda backend: [present])
    for device in (by_name, lowering_device("cuda")):
        reason = IMPLEMENTATIONS["pallas_gpu"].unsupported_reason(device) or ""
        assert (reason.endswith(f"has {capability}"), device.is_hopper) == (is_refused, is_hopper)


@on_cpu_only
@pytest.mark.parametrize("mode", ["mean", pytest.param("max", marks=pytest.mark.thorough)])
def test_symbolic_shapes_get_xla(mode):
    rows, positions, bags = jax.export.symbolic_shape("v, n, b")

    def function(table, indices, offsets):
        y = jao.embedding_bag(table, indices, offsets, mode=mode)
        return y, jao.tensor_equal(jao.elewise.sin(y), y)

    operands = spec((rows, 128)), spec((positions,), jnp.int32), spec((bags,), jnp.int32)
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(*operands)
    assert "tpu_custom_call" not in exported.mlir_module()
    table = np.random.default_rng(0).standard_normal((9, 128), np.float32)
    lists = np.int32([1, 8, 3] * 7), np.int32([0, 0, 19])
    y, equal = exported.call(table, *lists)
    assert_matches(y, bag_oracle.forward(table, *lists, mode=mode)[0].astype(np.float32), CLOSE)
    assert not equal


@on_cpu_only
def test_explain_finds_every_call():
    def step(table, indices, label):
        def loss(table):
            return jao.embedding_bag(table, indices, mode=label).sum()

        waves = jax.lax.map(jao.elewise.sin, jax.grad(loss)(table))
        waves = jao.elewise.cos(waves, implementation="reference")
        return jao.tensor_equal(waves, table, implementation="interpret_tpu")

    explanation = jao.explain(step, *BAG, "sum")
    assert [(call.operator, call.implementation) for call in explanation] == [
        ("embedding_bag", "pallas_cpu"),
        ("embedding_bag_grad", "pallas_cpu"),
        ("sin", "pallas_cpu"),
        ("cos", "reference"),
        ("tensor_equal", "interpret_tpu"),
    ]
    assert "embedding_bag(float32[1000, 128], int32[16, 4]" in str(explanation)
    assert "tiling: threads=1, strategy=direct" in str(explanation)
    assert "why not pallas_cpu: it needs platform cpu" in str(
        jao.explain(step, *BAG, "sum", device="v5e")
    )
    assert str(jao.explain(jnp.sin, 1.0)) == "no operator calls"
    with pytest.raises(ValueError, match=r"device must be None or one of cpu, t4.*got 'b200'"):
        jao.explain(jnp.sin, 1.0, device="b200")


def test_a_kernel_for_a_platform_that_no_implementation_has_is_refused():
    with pytest.raises(ValueError, match=r"no implementation runs .*\['metal'\]"):
        dataclasses.replace(TENSOR_EQUAL, kernels={"metal": TENSOR_EQUAL.xla})


def test_the_type_of_implementation_lists_the_names_in_the_table():
    assert typing.get_args(ImplementationName) == tuple(IMPLEMENTATIONS)


def test_only_the_table_lists_the_names_of_implementations():
    def kernel_names_in(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
        return constants & {name for name, each in IMPLEMENTATIONS.items() if each.is_kernel}

    sources = [*ROOT.glob("jax_ascend_ops/**/*.py"), *ROOT.glob("pallas/**/*.py")]
    listing = {path.name for path in sources if kernel_names_in(path)}
    assert listing == {"implementations.py"}


CPU_CALLS = {
    "bag": (jao.embedding_bag, (BAG[0], spec((64,), jnp.int32), spec((8,), jnp.int32))),
    "sparse gradient": (jao.embedding_bag_sparse_grad, (spec((16, 128)), *BAG)),
    "tensor_equal": (jao.tensor_equal, BAG[:1] * 2),
    "sin": (jao.elewise.sin, BAG[:1]),
    "dynamic_quant": (jao.elewise.dynamic_quant, BAG[:1]),
    "write": (
        functools.partial(jao.indexer_quant_cache, element_format="e4m3"),
        (spec((2, 4, 1, 32), jnp.uint8), spec((2, 4, 1, 1)), spec((3, 32)), spec((3,), jnp.int32)),
    ),
}
CPU_KERNEL_CALL = "custom_call @jax_ascend_ops_"


@cpu_kernels
@pytest.mark.parametrize("name", CPU_CALLS)
def test_a_cpu_kernel_is_chosen_but_never_for_an_export_or_for_xla_by_name(name):
    function, operands = CPU_CALLS[name]
    assert jao.explain(function, *operands)[0].implementation == "pallas_cpu"
    assert CPU_KERNEL_CALL in lowered(function, "cpu", *operands)
    assert "custom_call @jax" not in jax.export.export(jax.jit(function))(*operands).mlir_module()
    for other in ("xla", "reference"):
        named = functools.partial(function, implementation=other)
        assert CPU_KERNEL_CALL not in lowered(named, "cpu", *operands)
    named = jax.jit(functools.partial(function, implementation="pallas_cpu"))
    named.lower(*operands)
    with pytest.raises(jao.UnsupportedError, match="an export cannot hold a CPU kernel"):
        jax.export.export(named)(*operands)


@cpu_kernels
@pytest.mark.parametrize("name", ["sin", "dynamic_quant", "tensor_equal"])
def test_a_few_elements_are_left_to_xla(name):
    function, operands = CPU_CALLS[name]
    (call,) = jao.explain(function, *[spec((2, 8))] * len(operands))
    assert call.implementation == "xla"
    assert "XLA was measured faster" in call.declined["pallas_cpu"]


@cpu_kernels
@pytest.mark.thorough
def test_the_switch_overrules_compiled_functions_and_tunings():
    function, operands = CPU_CALLS["bag"]
    program = jax.jit(function)
    (call,) = tune.calls_in(Workload("", None, function, None, None, None), operands)
    with tuning.using([tuning.Entry.of(call, local_device(), "pallas_cpu", {})]):
        assert CPU_KERNEL_CALL in program.lower(*operands).as_text()
        jao.use_cpu_kernels(False)
        try:
            assert CPU_KERNEL_CALL not in program.lower(*operands).as_text()
            assert "use_cpu_kernels(False)" in str(jao.explain(function, *operands))
        finally:
            jao.use_cpu_kernels(True)
        assert CPU_KERNEL_CALL in program.lower(*operands).as_text()
    with pytest.raises(TypeError, match="enabled must be True or False"):
        jao.use_cpu_kernels("no")


@cpu_kernels
def test_a_process_that_has_loaded_very_many_kernels_takes_xla(monkeypatch):
    function, operands = CPU_CALLS["bag"]
    assert jao.explain(function, *operands)[-1].implementation == "pallas_cpu"
    monkeypatch.setattr(native, "_libraries", dict.fromkeys(range(4096)))
    call = jao.explain(function, *operands)[-1]
    assert call.implementation == "xla" and "pad batches" in call.declined["pallas_cpu"]


def test_with_jit_disabled():
    with jax.disable_jit():
        assert jao.embedding_bag(np.float32([[1], [2]]), [1, 0, 1], [0], mode="sum").item() == 5


@each_kernel_target
def test_kernels_need_shard_map_on_several_devices(device, platform, kernel, custom_call):
    mesh = mesh_of((4,), ("x",), AxisType.Auto)
    x = jax.ShapeDtypeStruct((1024, 128), jnp.float32, sharding=NamedSharding(mesh, P("x")))

    def is_symmetric(x):
        return jao.tensor_equal(x, x[::-1])[None]

    mapped = jax.shard_map(is_symmetric, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert custom_call in lowered(mapped, platform, x)
    assert jao.explain(mapped, x, device=device)[0].implementation == kernel
    assert custom_call not in lowered(is_symmetric, platform, x)
    assert "shard_map" in jao.explain(is_symmetric, x, device=device)[0].declined[kernel]


@on_cpu_only
@pytest.mark.parametrize("implementation", [None, "reference"])
def test_a_replicated_table_gets_the_sum_of_all_gradients(implementation):
    rng = np.random.default_rng(0)
    table, indices = rng.standard_normal((6, 3), np.float32), rng.integers(0, 6, (8, 3), np.int32)
    bag = jax.shard_map(
        functools.partial(jao.embedding_bag, implementation=implementation),
        mesh=mesh_of((4,), ("x",), AxisType.Auto),
        in_specs=(P(), P("x")),
        out_specs=P("x"),
    )
    d_table = jax.jit(jax.grad(lambda table: bag(table, indices).sum()))(table)
    expected = bag_oracle.gradients(np.ones((8, 3)), table, indices, mode="mean")[0]
    assert_matches(d_table, expected.astype(np.float32), CLOSE)


@on_cpu_only
def test_results_on_an_explicit_mesh_are_split_as_their_operands():
    mesh = mesh_of((2, 2), ("bags", "columns"), AxisType.Explicit)
    table, indices = np.arange(24, dtype=np.float32).reshape(6, 4), np.int32([[0, 5], [2, 3]])
    y = jao.embedding_bag(
        jax.device_put(table, NamedSharding(mesh, P(None, "columns"))),
        jax.device_put(indices, NamedSharding(mesh, P("bags"))),
        mode="sum",
    )
    assert_matches(y, table[indices].sum(1))
    assert y.sharding.spec == jao.elewise.sin(y).sharding.spec == P("bags", "columns")
    assert jao.tensor_equal(y, table[indices].sum(1))


@on_cpu_only
def test_gradient_through_a_shard_map_over_some_explicit_axes():
    def rows(table):
        return jao.elewise.sin(jao.embedding_bag(table, [[0, 1]], mode="sum"))

    with jax.set_mesh(mesh_of((2, 2), ("a", "b"), AxisType.Explicit)):
        mapped = jax.shard_map(rows, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
        gradient = jax.jit(jax.grad(lambda x: mapped(x).sum()))(
            jax.device_put(jnp.ones((4, 4)), P("a"))
        )
    assert_matches(gradient, np.full((4, 4), np.cos(2), np.float32), CLOSE)


def test_explain_sees_shardings_that_the_function_declares():
    split = NamedSharding(mesh_of((4,), ("x",), AxisType.Auto), P("x"))

    def constrained(table, indices):
        return jao.embedding_bag(table, jax.lax.with_sharding_constraint(indices, split))

    for function in (constrained, jax.jit(jao.embedding_bag, in_shardings=(None, split))):
        (call,) = jao.explain(function, *BAG, device="v5e")
        assert "cannot split a kernel" in call.declined["pallas_tpu"]


def test_symbolic_shapes_that_leave_the_answer_open():
    a, b = (spec((n,), jnp.int32) for n in jax.export.symbolic_shape("a, b"))
    with pytest.raises(ValueError, match="may or may not be equal"):
        jax.eval_shape(jao.tensor_equal, a, b)
    with pytest.raises(ValueError, match="number of bags plus one"):
        jax.eval_shape(functools.partial(jao.embedding_bag, include_last_offset=True), BAG[0], a, b)


@each_kernel_target
def test_the_cache_kernels_lower_under_shard_map(device, platform, kernel, custom_call):
    mesh = mesh_of((4,), ("x",), AxisType.Auto)
    write = jax.shard_map(jao.IndexerCache.write, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(16, 64, 128))
    assert custom_call in lowered(write, platform, cache, spec((8, 128)), spec((8,), jnp.int32))


def _cache(width, **options):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(16, 64, width, **options))
    return cache, spec((40, width), jnp.bfloat16), spec((40,), jnp.int32)


@each_kernel_target
@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (functools.partial(jao.embedding_bag_with_aux, mode="max"), (spec((9, 384)), BAG[1])),
        (jao.embedding_bag, (spec((9, 64), jnp.bfloat16), BAG[1])),
        (jao.tensor_equal, (spec((5001,), jnp.int8),) * 2),
        (jao.elewise.cos, (spec((301,), jnp.bfloat16),)),
        (jao.IndexerCache.write, _cache(96, quant_mode=0)),
        (jao.IndexerCache.write, _cache(128, quant_mode=3)),
    ],
)
def test_every_register_layout_lowers_on_this_jax(
    device, platform, kernel, custom_call, function, operands
):
    """The real compilers see one version of jax, and layouts are what changes between versions."""
    function = functools.partial(function, implementation=kernel)
    if platform == "tpu" and getattr(operands[0], "shape", ()) == (9, 64):
        with pytest.raises(jao.UnsupportedError, match="width must be a multiple of 128"):
            lowered(function, platform, *operands)
    else:
        assert custom_call in lowered(function, platform, *operands)


def test_debugging_nans():
    with jax.debug_nans(True):
        assert jao.elewise.sin(0.0) == 0
        with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in sin"):
            jao.elewise.sin(np.inf)
