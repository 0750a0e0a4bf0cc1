"""Tables whose rows are split over devices give the results of one device, and stay split."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_ascend_ops as jao
from tests.core.meshes import AXIS_TYPES, collectives, mesh_of, run_two_processes
from tests.support import assert_matches, on_cpu_only, thorough
from tests.tables import oracle
from tests.tables.support import CLOSE, Model

pytestmark = on_cpu_only

# Neither stack has a multiple of four rows, and the second has fewer.
MODEL = Model(((11, 6, "f4"), (3, 4, jnp.bfloat16), (26, 6, "f4")), (2, 1, 0, 2))
OPTIMIZER = jao.optim.adam(0.25, rowwise=True, weight_decay=0.1)


def train(tables, state, cotangent, *batch):
    """A lookup, a fused step with stochastic rounding, and a step from a gradient."""
    options, key = {"mode": "mean", "skip_negative": True}, jax.random.key(0)
    y = tables.lookup(*batch, **options)
    tables, state = OPTIMIZER.step(tables, state, cotangent + 0 * y, *batch, **options, key=key)
    grad = tables.sparse_grad(cotangent, *batch, **options)
    return y, *OPTIMIZER.apply(tables, state, grad, key=key)


def gathered(y, tables, state):
    return y, tables.to_arrays(), [state.of_table(t) for t in range(3)], state.count


@pytest.fixture(scope="module")
def on_one_device():
    tables = MODEL.make()
    return gathered(*jax.jit(train)(tables, OPTIMIZER.init(tables), *MODEL.batch(lowest=-1)))


@pytest.mark.parametrize(
    ("axis_type", "sizes", "axis_name"),
    [
        (AxisType.Auto, {"rows": 4}, "rows"),
        (AxisType.Explicit, {"x": 2, "y": 2}, ("y", "x")),
        (AxisType.Explicit, {"data": 2, "rows": 2}, "rows"),
    ],
)
@pytest.mark.thorough
def test_four_devices_exchange_only_partial_sums_of_y(axis_type, sizes, axis_name, on_one_device):
    tables = MODEL.make(mesh=mesh_of(axis_type, **sizes), axis_name=axis_name)
    state, batch = OPTIMIZER.init(tables), MODEL.batch(lowest=-1)
    shardings = [x.sharding for x in jax.tree.leaves((tables, state))]
    compiled = jax.jit(train, donate_argnums=(0, 1)).lower(tables, state, *batch).compile()
    y, tables, state = compiled(tables, state, *batch)
    assert_matches(gathered(y, tables, state), on_one_device, CLOSE)
    partial_sums_and_sizes = [(12, 6), (12,), (4, 4), (4,)]
    assert set(collectives(compiled)) == {("all-reduce", x) for x in partial_sums_and_sizes}
    for x, before in zip(jax.tree.leaves((tables, state)), shardings, strict=True):
        assert x.sharding.is_equivalent_to(before, x.ndim)
        assert x.ndim == 0 or not x.sharding.is_fully_replicated


@pytest.mark.parametrize("axis_type", [AXIS_TYPES[0], thorough(AXIS_TYPES[1])])
def test_the_padding_rows_cannot_be_reached(axis_type):
    mesh, optimizer = mesh_of(axis_type, rows=4), jao.optim.sgd(1)
    tables = jao.EmbeddingTables.from_arrays([np.ones((5, 1), "f4")], mesh=mesh, axis_name="rows")

    @jax.jit
    def run(tables, *batch):
        grad = tables.sparse_grad(np.ones((3, 1)), *batch) * np.inf
        return tables.lookup(*batch), optimizer.apply(tables, optimizer.init(tables), grad)[0]

    y, stepped = run(tables, np.int32([4, 5, -1]), np.arange(4))
    assert_matches(y, np.float32([[1], [np.nan], [np.nan]]))
    assert np.ravel(jax.tree.leaves(stepped)).tolist() == [1, 1, 1, 1, -np.inf, 0, 0, 0]


@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda axis_type: axis_type.name)
@pytest.mark.thorough
def test_tables_that_are_made_under_jit_and_their_dense_gradient(axis_type):
    model, mesh = Model(MODEL.tables[::2], (1, 0)), mesh_of(axis_type, rows=4)
    cotangent, *batch = model.batch()

    def make(arrays):
        return jao.EmbeddingTables.from_arrays(arrays, (1, 0), mesh=mesh, axis_name="rows")

    with jax.set_mesh(mesh):
        tables = jax.jit(make)(model.arrays())
        grad = jax.grad(lambda tables: (tables.lookup(*batch) * cotangent).sum())(tables)
    for (stack,) in map(jax.tree.leaves, (tables, grad)):
        assert stack.addressable_data(0).shape == (10, 6)
    expected = oracle.dense(model.arrays(), model.gradients(cotangent, *batch))
    assert_matches(grad.to_arrays(), list(map(np.float32, expected)), CLOSE)


@pytest.mark.thorough
def test_a_pickle_of_split_tables_trains_on_one_device(on_one_device):
    tables = MODEL.make(mesh=mesh_of(AxisType.Auto, rows=4), axis_name="rows")
    loaded = pickle.loads(pickle.dumps((tables, OPTIMIZER.init(tables))))
    results = jax.jit(train)(*loaded, *MODEL.batch(lowest=-1))
    assert_matches(gathered(*results), on_one_device, CLOSE)


@pytest.mark.thorough
def test_two_processes():
    for output in run_two_processes("tests.tables.two_processes"):
        assert "2 steps agree" in output


@pytest.mark.thorough
def test_split_tables_that_a_jit_closes_over_or_makes_from_numpy():
    mesh, table = mesh_of(AxisType.Auto, rows=4), np.arange(8, dtype="f4")[:, None]
    optimizer, batch = jao.optim.sgd(1), (np.int32([7, 1]), np.int32([0, 1, 2]))

    def make():
        return jao.EmbeddingTables.from_arrays([table], mesh=mesh, axis_name="rows")

    tables = make()
    assert jax.jit(tables.lookup)(*batch).tolist() == [[7], [1]]
    step = jax.jit(lambda *batch: optimizer.step(tables, optimizer.init(tables), *batch)[0])
    (trained,) = step(np.ones((2, 1), "f4"), *batch).to_arrays()
    assert trained.is_fully_replicated and trained[:, 0].tolist() == [0, 0, 2, 3, 4, 5, 6, 6]
    tables = jax.jit(make)()  # From jax 0.11, an array that a jit closed over cannot be donated.
    (stack,) = jax.tree.leaves(tables)
    assert stack.addressable_shards[0].data.shape == (2, 1)
    optimizer.step(tables, optimizer.init(tables), np.ones((2, 1), "f4"), *batch, donate=True)
    assert stack.is_deleted()


@pytest.mark.thorough
def test_gradients_of_a_split_batch_are_gathered_and_merged():
    mesh, optimizer = mesh_of(AxisType.Auto, data=4), jao.optim.sgd(1)
    tables = jao.EmbeddingTables.from_arrays([np.zeros((5, 1), "f4")])

    def gradient(combine):
        def of_shard(indices):
            return combine(tables.sparse_grad(jnp.ones((1, 1)), indices, jnp.array([0, 1])))

        options = {"in_specs": jax.P("data"), "out_specs": jax.P(), "check_vma": False}
        return jax.jit(jax.shard_map(of_shard, mesh=mesh, **options))(np.int32([1, 1, 0, 1]))

    grad = gradient(lambda grad: jax.lax.all_gather(grad, "data").sum())
    trained, _ = optimizer.apply(tables, optimizer.init(tables), grad)
    assert trained.to_arrays()[0][:, 0].tolist() == [-1, -3, 0, 0, 0]
    with pytest.raises(TypeError, match="key<fry>"):
        gradient(lambda grad: jax.lax.psum(grad, "data"))


def test_tables_stay_on_the_device_of_their_arrays():
    device = jax.devices()[2]
    table = jax.device_put(np.ones((3, 4), "f4"), device)
    tables = jao.EmbeddingTables.from_arrays([table, jao.QuantizedTable.quantize(table)])
    assert [stack.devices() for stack in jax.tree.leaves(tables)] == [{device}] * 2
