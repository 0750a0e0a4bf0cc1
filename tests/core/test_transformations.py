"""Every operator's cases: the differential check, and JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check_case
from tests.support import KERNELS, assert_matches, cpu_kernels, on_cpu_only

pytestmark = pytest.mark.usefixtures("no_races")

# Their first cases get no kernel. Those that have one are tested in modules of their own.
WITHOUT_KERNELS = (
    "embedding_bag_sparse_grad",
    "embedding_renorm",
    "indexer_scores",
    "lightning_indexer",
)
WITH_CPU_KERNELS = (
    "embedding_bag",
    "embedding_bag_sparse_grad",
    "indexer_quant_cache",
    "tensor_equal",
    "dynamic_quant",
    "sin",
    "cos",
)
BATCH = 2


def cases(keep):
    return [
        pytest.param(case, id=f"{suite.operator}: {case.name}")
        for suite in all_suites()
        for case in suite.cases
        if keep(suite, case)
    ]


TRANSFORMED = cases(lambda suite, case: case.transformed)
FIRST = cases(lambda suite, case: case is suite.cases[0] and case.transformed)
FIRST_WITH_KERNELS = cases(
    lambda suite, case: (
        case is suite.cases[0]
        and case.transformed
        and suite.operator not in (*WITHOUT_KERNELS, "cos")
    )
)


@pytest.mark.parametrize("case", cases(lambda suite, case: True))
def test_xla_agrees_with_the_reference(case):
    outcome = check_case(case, "xla")
    assert outcome.status == "passed", outcome.detail


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("case", cases(lambda suite, case: suite.operator not in WITHOUT_KERNELS))
def test_kernel_agrees_with_the_reference(case, implementation):
    outcome = check_case(case, implementation)
    if outcome.status == "declined":
        table = case.arrays()[0]
        odd_table = "table" in outcome.detail and (
            table.shape[-1] % 128 or table.dtype == np.float16
        )
        lacks_dtype = table.dtype == (np.float32 if "gpu" in implementation else np.float16)
        assert (
            odd_table
            or (lacks_dtype and "float16" in outcome.detail)
            or "nothing to launch" in outcome.detail
        ), outcome.detail
    else:
        assert outcome.status == "passed", outcome.detail


@cpu_kernels
@pytest.mark.parametrize("case", cases(lambda suite, case: suite.operator in WITH_CPU_KERNELS))
def test_cpu_kernel_agrees_with_the_reference(case):
    outcome = check_case(case, "pallas_cpu")
    has_no_work = outcome.status == "declined" and "nothing to launch" in outcome.detail
    assert outcome.status == "passed" or has_no_work, outcome.detail


@cpu_kernels
@pytest.mark.parametrize(
    "case", cases(lambda suite, case: case is suite.cases[0] and suite.operator in WITH_CPU_KERNELS)
)
@pytest.mark.thorough
def test_cpu_kernel_at_compile_time(case):
    jax.clear_caches()
    with jax.ensure_compile_time_eval():
        got = case.function(*case.arrays(), implementation="pallas_cpu")
    assert_matches(got, case.function(*case.arrays(), implementation="reference"), case.tolerance)


def with_gradients(case, implementation):
    """The case as a function of its arrays, to flat results and flat gradients."""

    def function(*arrays):
        values = jax.tree.leaves(case.function(*arrays, implementation=implementation))
        if not case.differentiable:
            return values, []
        return values, list(case.gradient(*arrays, implementation=implementation))

    return function


@functools.cache
def reference(case):
    return jax.jit(with_gradients(case, "reference"))


def stacked(elements):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *elements)


def assert_like_reference(case, got, inputs):
    """`got` is stacked over the sets of arrays in `inputs`."""
    values, gradients = stacked([reference(case)(*arrays) for arrays in inputs])
    assert_matches(got[0], values, case.tolerance)
    assert_matches(got[1], gradients, case.gradient_tolerance)


def mesh_of(axis_type):
    return jax.make_mesh((BATCH,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:BATCH])


def by_vmap(function):
    return jax.vmap(function)


def by_scan(function):
    return lambda *arrays: jax.lax.scan(lambda _, x: (None, function(*x)), None, arrays)[1]


def by_shard_map(function):
    def mapped(*arrays):
        # jax 0.11.2 crashes on any shard_map with an empty operand, so those are made inside.
        def one(*blocks):
            elements = [
                jnp.zeros(x.shape[1:], x.dtype) if block is None else block[0]
                for x, block in zip(arrays, blocks, strict=True)
            ]
            return jax.tree.map(lambda x: x[None], function(*elements))

        specs = {"in_specs": P("batch"), "out_specs": P("batch")}
        operands = [x if x.size else None for x in arrays]
        return jax.shard_map(one, mesh=mesh_of(AxisType.Auto), **specs)(*operands)

    return mapped


def assert_maps(case, implementation, *maps):
    """`maps` are applied innermost first, each over an axis of its own."""
    function = with_gradients(case, implementation)
    for mapped in maps:
        function = mapped(function)
    inputs = [case.arrays(seed) for seed in range(BATCH ** len(maps))]
    operands = [x.reshape(*[BATCH] * len(maps), *x.shape[1:]) for x in stacked(inputs)]
    got = jax.jit(function)(*operands)
    merged = jax.tree.map(
        lambda x: np.reshape(np.asarray(x), (len(inputs), *x.shape[len(maps) :])), got
    )
    assert_like_reference(case, merged, inputs)


@pytest.mark.parametrize("case", TRANSFORMED)
def test_vmap_in_scan_in_shard_map(case):
    assert_maps(case, None, by_vmap, by_scan, by_shard_map)


@pytest.mark.parametrize("case", FIRST)
@pytest.mark.thorough
def test_scan_in_shard_map(case):
    assert_maps(case, None, by_scan, by_shard_map)


@pytest.mark.parametrize("case", FIRST)
@pytest.mark.thorough
def test_reference_under_every_map(case):
    assert_maps(case, "reference", by_vmap, by_scan, by_shard_map)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("case", FIRST_WITH_KERNELS)
@pytest.mark.thorough
def test_kernel_under_every_map(request, case, implementation):
    if implementation == "interpret_gpu" and request.node.callspec.id.startswith(
        ("fuse", "matmul")
    ):
        with pytest.raises(NotImplementedError, match="barriers on several devices"):
            assert_maps(case, implementation, by_shard_map)
        assert_maps(case, implementation, by_vmap, by_scan)
        return
    assert_maps(case, implementation, by_vmap, by_scan, by_shard_map)


@cpu_kernels
@pytest.mark.parametrize(
    "case",
    cases(
        lambda suite, case: (
            case.transformed
            and suite.operator in WITH_CPU_KERNELS
            and all(x.size for x in case.arrays())
        )
    ),
)
@pytest.mark.thorough
def test_cpu_kernel_under_every_map_and_checkpoint(case):
    def checkpointed(*arrays, implementation):
        return jax.checkpoint(functools.partial(case.function, implementation=implementation))(
            *arrays
        )

    assert_maps(
        dataclasses.replace(case, function=checkpointed),
        "pallas_cpu",
        by_vmap,
        by_scan,
        by_shard_map,
    )


@pytest.mark.parametrize("case", [each for each in TRANSFORMED if len(each.values[0].arrays()) > 1])
@pytest.mark.thorough
def test_nested_vmap_with_a_shared_first_operand(case):
    first = case.arrays()[0]
    inputs = [[first, *case.arrays(seed)[1:]] for seed in range(2 * BATCH)]
    rest = [x.reshape(2, BATCH, *x.shape[1:]) for x in stacked(inputs)[1:]]
    function = functools.partial(with_gradients(case, None), first)
    got = jax.jit(jax.vmap(jax.vmap(function), in_axes=1, out_axes=1))(*rest)
    merged = jax.tree.map(lambda x: np.reshape(x, (2 * BATCH, *x.shape[2:])), got)
    assert_like_reference(case, merged, inputs)


@pytest.mark.parametrize("case", TRANSFORMED)
def test_checkpoint_and_export(case):
    def checkpointed(*arrays, implementation):
        function = functools.partial(case.function, implementation=implementation)
        return jax.checkpoint(function)(*arrays)

    function = with_gradients(dataclasses.replace(case, function=checkpointed), None)
    arrays = case.arrays()
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(*arrays)
    loaded = jax.export.deserialize(exported.serialize())
    assert_like_reference(case, stacked([loaded.call(*arrays)]), [arrays])


@on_cpu_only
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("case", FIRST)
def test_operands_on_a_mesh(case, axis_type):
    """Each operand is split along its first even axis."""
    mesh, arrays = mesh_of(axis_type), case.arrays()

    def split(x):
        axis = next((axis for axis, n in enumerate(x.shape) if n % BATCH == 0), None)
        return P() if axis is None else P(*[None] * axis, "batch")

    placed = [jax.device_put(x, NamedSharding(mesh, split(x))) for x in arrays]
    with jax.set_mesh(mesh):
        got = jax.jit(with_gradients(case, None))(*placed)
    assert_like_reference(case, stacked([got]), [arrays])


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize("case", cases(lambda suite, case: True))
@pytest.mark.thorough
def test_traces_under_strict_promotion(case, implementation):
    operands = case.arrays()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        program = jax.jit(with_gradients(case, implementation)).lower(*operands)
    assert program.out_info[0]
