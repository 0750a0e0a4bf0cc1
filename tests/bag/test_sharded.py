"""`jao.sharded.embedding_bag`: a table that is sharded by rows over several devices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.bag import oracle
from tests.bag.support import MODES, draw_sharded_call, each_thorough
from tests.core.meshes import AXIS_TYPES, collectives, mesh_of, run_two_processes
from tests.core.programs import CLOSE, with_gradients
from tests.sampling import sample_product
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, assert_matches, on_cpu_only, spec

pytestmark = on_cpu_only


def rows_mesh(implementation):
    """An interpreter waits for all devices at once, so it needs a core for each."""
    return mesh_of(AxisType.Auto, rows=2 if IMPLEMENTATIONS[implementation].interpreted else 4)


def shard_first_axis(table, mesh, axis_name="rows"):
    return jax.device_put(table, NamedSharding(mesh, P(axis_name)))


# Two dtypes and sets of options for each mode.
VARIANTS = {
    "sum": [(np.float32, {"scale_grad_by_freq": True, "padding_idx": 0}), (np.float32, {})],
    "mean": [(jnp.bfloat16, {"padding_idx": 7}), (np.float32, {})],
    "max": [(np.float32, {"padding_idx": -1}), (np.float16, {"include_last_offset": True})],
}


@pytest.mark.parametrize("implementation", [None, *each_thorough("reference", "xla")])
@pytest.mark.parametrize("mode", MODES)
@sample_product(1, variant=[0, 1], axis_type=AXIS_TYPES)
def test_a_table_sharded_by_rows(mode, variant, axis_type, implementation):
    dtype, options = VARIANTS[mode][variant]
    options = {"mode": mode, **options}
    mesh = mesh_of(axis_type, rows=4)
    cotangent, table, indices, offsets = draw_sharded_call(dtype)
    if "include_last_offset" in options:  # The last two indices are then in no bag.
        offsets = np.append(offsets[:-1], [33, 33])
    weights = np.linspace(-2, 2, len(indices), dtype=dtype) if mode == "sum" else None

    def bag(table, weights):
        keywords = {"per_sample_weights": weights, "implementation": implementation, **options}
        return jao.sharded.embedding_bag(
            table, indices, offsets, mesh=mesh, axis_name="rows", **keywords
        )

    with jax.set_mesh(mesh):
        placed = shard_first_axis(table, mesh), weights
        compiled = (
            jax.jit(functools.partial(with_gradients, bag, cotangent)).lower(*placed).compile()
        )
        y, (d_table, d_weights) = compiled(*placed)

    options = {**options, "per_sample_weights": weights}
    gradients = oracle.gradients(cotangent, table, indices, offsets, **options)
    options.pop("scale_grad_by_freq", None)
    # Half an ULP means that a 16-bit result is rounded only once.
    tolerance = CLOSE if dtype == np.float32 else Tolerance(ulps=0.5)
    expected = oracle.forward(table, indices, offsets, **options)[0]
    assert_matches(y, expected.astype(dtype), EXACT if mode == "max" else tolerance)
    assert_matches(d_table, gradients[0].astype(dtype), tolerance)
    if weights is not None:
        assert_matches(d_weights, gradients[1].astype(dtype), tolerance)
    assert {shard.data.shape for shard in d_table.addressable_shards} == {(len(table) // 4, 6)}
    small_shapes = y.shape, y.shape[:1], indices.shape
    assert set(collectives(compiled)) <= {("all-reduce", shape) for shape in small_shapes}


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["reference", "xla", *ACCELERATOR_KERNELS, CPU_KERNEL])
def test_the_maximum_is_exact_across_devices(implementation):
    """Each column's candidates are on different devices."""
    nan, tiny = np.nan, 1e-45
    columns = [[nan, 1, 2, 3], [1, nan, nan, 0], [-0.0, 0, -1, -1], [0, -tiny, tiny, 0], [5] * 4]
    table = np.zeros((8, 128), np.float32)
    table[::2, :5], table[1::2, :5] = np.float32(columns).T, [[9, 7, -3, -1, 5]]
    indices, offsets = np.int32([0, 2, 4, 6, 6, 0, 1, 2, 3]), np.int32([0, 4, 4, 7])
    bag = functools.partial(
        jao.sharded.embedding_bag,
        indices=indices,
        offsets=offsets,
        mesh=rows_mesh(implementation),
        axis_name="rows",
        mode="max",
        implementation=implementation,
    )
    y, (gradient,) = jax.jit(functools.partial(with_gradients, bag))(
        np.ones((4, 128), np.float32), table
    )
    assert_matches(y, np.float32(oracle.forward(table, indices, offsets, mode="max")[0]))
    expected = oracle.gradients(np.ones((4, 128)), table, indices, offsets, mode="max")[0]
    assert_matches(gradient, np.float32(expected))


@pytest.mark.parametrize("implementation", [*ACCELERATOR_KERNELS, CPU_KERNEL])
@pytest.mark.thorough
def test_a_kernel_on_each_device(implementation):
    _, table, indices, offsets = draw_sharded_call(jnp.bfloat16, width=128)
    sharding = {"mesh": rows_mesh(implementation), "axis_name": "rows"}
    y = jao.sharded.embedding_bag(
        table, indices, offsets, padding_idx=7, implementation=implementation, **sharding
    )
    expected = oracle.forward(table, indices, offsets, mode="mean", padding_idx=7)[0]
    assert_matches(y, expected.astype(table.dtype), Tolerance(ulps=0.5, absolute=1e-6))


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_rows_and_batch_on_different_axes(mode, axis_type):
    mesh, (cotangent, table, indices, _) = mesh_of(axis_type, batch=2, rows=2), draw_sharded_call()
    indices = indices[:32].reshape(8, 4)

    def step(cotangent, table, indices):
        sharding = {"mesh": mesh, "axis_name": "rows", "mode": mode}
        return with_gradients(
            lambda w: jao.sharded.embedding_bag(w, indices, **sharding), cotangent, table
        )

    placed = (
        shard_first_axis(cotangent, mesh, "batch"),
        shard_first_axis(table, mesh),
        shard_first_axis(indices, mesh, "batch"),
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*placed).compile()
        y, (gradient,) = compiled(*placed)
    assert_matches(y, np.float32(oracle.forward(table, indices, mode=mode)[0]), CLOSE)
    expected = oracle.gradients(cotangent, table, indices, mode=mode)[0]
    assert_matches(gradient, np.float32(expected), CLOSE)
    for kind, shape in collectives(compiled):
        assert kind == "all-reduce"
        assert math.prod(shape) <= table.size // 2


@pytest.mark.parametrize("mode", ["sum", *each_thorough("max")])
def test_an_invalid_index_makes_only_its_own_bag_nan(mode):
    sharding = {"mesh": mesh_of(AxisType.Explicit, x=2, y=2), "axis_name": ("x", "y"), "mode": mode}
    bag = functools.partial(jao.sharded.embedding_bag, np.arange(8.0)[:, None], **sharding)
    indices = np.int32([[7, 8], [2, 5], [-1, 0], [-(2**31), 3]])
    expected = np.float32([[np.nan], [7 if mode == "sum" else 5], [np.nan], [np.nan]])
    assert_matches(jax.jit(bag)(indices), expected)
    with pytest.raises(ValueError, match=r"indices\[0, 1\] is 8"):
        bag(indices)


@pytest.mark.parametrize(
    ("rows", "change", "message"),
    [
        (6, {}, "pad it to a multiple of 4"),
        (8, {"axis_name": "model"}, r"among the mesh's \('rows',\)"),
        (8, {"mesh": None}, "must be a jax.sharding.Mesh"),
    ],
)
def test_a_wrong_mesh(rows, change, message):
    sharding = {"mesh": mesh_of(AxisType.Auto, rows=4), "axis_name": "rows"} | change
    with pytest.raises((TypeError, ValueError), match=message):
        jao.sharded.embedding_bag(np.ones((rows, 2)), [[0]], **sharding)


@pytest.mark.thorough
def test_two_processes():
    for output in run_two_processes("tests.bag.two_processes"):
        assert "3 modes agree" in output


def test_symbolic_shapes_are_refused():
    sharding = {"mesh": mesh_of(AxisType.Auto, rows=4), "axis_name": "rows"}
    indices = spec(jax.export.symbolic_shape("b, 3"), jnp.int32)
    with pytest.raises(ValueError, match="needs static shapes"):
        jax.eval_shape(
            functools.partial(jao.sharded.embedding_bag, **sharding), spec((8, 2)), indices
        )
