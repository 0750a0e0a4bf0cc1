"""Bad input raises an error that names the cause, before anything is donated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.core.meshes import AXIS_TYPES, mesh_of
from tests.support import assert_matches, on_cpu_only

ARRAYS = [np.ones((3, 2), np.float32), np.ones((5, 2), np.float32)]
BATCH = {"cotangent": np.ones((2, 4), "f4"), "indices": [2, 0, 4], "offsets": [0, 1, 2, 2, 3]}


def make(arrays=ARRAYS, **options):
    return jao.EmbeddingTables.from_arrays(arrays, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arrays": []}, "tables must have from 1 to"),
        ({"arrays": {"users": ARRAYS[0]}}, "tables must be a list or tuple; got dict"),
        ({"arrays": ARRAYS[0]}, r"tables\[0\] must have 2 axes"),
        ({"arrays": [ARRAYS[0], np.ones((3, 2), int)]}, r"tables\[1\] must be float32"),
        ({"arrays": [np.ones((0, 2))]}, r"tables\[0\] must have from 1 to"),
        ({"arrays": [np.ones((2, 0))]}, "at least one column"),
        ({"feature_table_map": [0, 2]}, r"feature_table_map\[1\] must name a table in \[0, 2\)"),
        ({"feature_table_map": [-1]}, "must name a table"),
        ({"feature_table_map": [0.0]}, "must be an integer"),
        ({"axis_name": "rows"}, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_tables(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**change)


@on_cpu_only
def test_a_mesh_needs_an_axis():
    with pytest.raises(ValueError, match="axis_name must be among"):
        make(mesh=mesh_of(AXIS_TYPES[0], rows=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"indices": [2, 3, 4]},
            r"indices\[1\] is 3, outside table 0, which feature 0 .* sample 1",
        ),
        ({"indices": [2, 0, 5]}, r"indices\[2\] is 5, outside table 1, .* sample 1: .* \[0, 5\)$"),
        ({"indices": [-1, 0, 4]}, "pass skip_negative=True"),
        ({"indices": [-1, 3, 4], "skip_negative": True}, r"indices\[1\] is 3"),
        ({"indices": np.uint64([0, 0, 2**63])}, r"indices\[2\] is 9223372036854775808"),
        ({"indices": [[2, 0, 4]]}, "indices must have 1 axes"),
        ({"indices": [2.0, 0, 4]}, "indices must have an integer dtype"),
        ({"offsets": [0, 1, 2, 2]}, r"offsets must have 2 \* B \+ 1 entries"),
        ({"offsets": [0, 2, 1, 2, 3]}, "offsets must not decrease"),
        ({"offsets": [0, 1, 2, 2, 4]}, "must not exceed the number of indices"),
        ({"offsets": [1, 1, 2, 2, 3]}, r"offsets\[0\] must be 0"),
        ({"cotangent": np.ones((4, 2))}, r"the shape of y, \(2, 4\)"),
        ({"mode": "max"}, "mode must be 'sum' or 'mean'"),
        ({"mode": "mean", "per_sample_weights": np.ones(3)}, "needs mode='sum'"),
        ({"per_sample_weights": np.ones(2)}, "the shape of indices"),
        ({"key": 7}, "key must be None or one key"),
        ({"key": lambda: jax.random.split(jax.random.key(0))}, "key must be None or one key"),
        ({"implementation": "fast"}, "implementation must be"),
        ({"implementation": "pallas_tpu"}, "pallas_tpu"),
        ({"state": None}, "state must come from the optimiser's init"),
        ({"state": lambda: jao.optim.adagrad().init(make())}, "this optimiser needs accumulator"),
        ({"state": lambda: jao.optim.sgd().init(make(ARRAYS[::-1]))}, "its table 0 is 5 x 2"),
        ({"tables": ARRAYS}, "tables must be EmbeddingTables"),
        ({"tables": lambda: jax.tree.map(lambda x: x[:4], make())}, "must be 8 x 2 float32"),
        ({"tables": lambda: jax.tree.map(np.float16, make())}, "must be float32; got float16"),
        ({"tables": lambda: make([jao.QuantizedTable.quantize(ARRAYS[0])])}, "only for serving"),
    ],
)
def test_a_bad_step_donates_nothing(change, message):
    tables, optimizer = make(), jao.optim.rowwise_adagrad()
    good = {"tables": tables, "state": optimizer.init(tables)}
    change = {name: value() if callable(value) else value for name, value in change.items()}
    with pytest.raises((TypeError, ValueError, jao.UnsupportedError), match=message):
        optimizer.step(**good | BATCH | change, donate=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves(good))


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (lambda: jao.optim.sgd(-1), r"learning_rate must be in \[0, inf\)"),
        (lambda: jao.optim.sgd("0.1"), "learning_rate must be an array of numbers"),
        (lambda: jao.optim.sgd(lambda steps: np.nan), "the result of learning_rate must be in"),
        (lambda: jao.optim.sgd(lambda steps: [1, 2]), "must be a real scalar"),
        (lambda: jao.optim.adam(b2=1), r"b2 must be in \[0, 1\)"),
        (lambda: jao.optim.adagrad(eps=np.inf), "eps must be in"),
        (lambda: jao.optim.rowwise_adagrad(decoupled="yes"), "decoupled must be True or False"),
        (lambda: jax.jit(lambda eps: jao.optim.adam(eps=eps))(0.1), "only learning_rate can be"),
    ],
)
def test_bad_hyperparameters(make_optimizer, message):
    tables = make()
    with pytest.raises((TypeError, ValueError), match=message):
        make_optimizer().step(tables, jao.optim.sgd().init(tables), **BATCH, donate=True)
    assert_matches(tables.to_arrays(), ARRAYS)


@pytest.mark.parametrize(
    "operation", [lambda x: x + x, lambda x: x * 2, lambda x: jax.numpy.clip(x, -1, 1)]
)
def test_arithmetic_on_a_gradients_leaves_cannot_change_its_rows(operation):
    grad = make().sparse_grad(**BATCH)
    for transform in (lambda f: f, jax.jit):
        with pytest.raises((TypeError, ValueError), match="key<fry>"):
            transform(lambda grad: jax.tree.map(operation, grad))(grad)


def test_bad_gradients():
    tables, optimizer = make(), jao.optim.sgd()
    grad, other = tables.sparse_grad(**BATCH), make(feature_table_map=(1, 1)).sparse_grad(**BATCH)
    for bad, message in [
        (tables, "grad must come from tables.sparse_grad"),
        (other, r"its feature_table_map is \(1, 1\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.apply(tables, optimizer.init(tables), bad, donate=True)
    with pytest.raises(ValueError, match="for other tables"):
        grad + other
    with pytest.raises(ValueError, match="must be a real scalar"):
        grad * np.ones(2)
    with pytest.raises(ValueError, match=r"table must be in \[0, 2\)"):
        grad.of_table(2)


def test_donation_deletes_the_old_tables_and_none_of_the_users_arrays():
    given, optimizer = jnp.ones((5, 2)), jao.optim.adam()
    tables = make([given], feature_table_map=(0, 0))
    state = optimizer.init(tables)
    copies = [given, *tables.to_arrays(), *state.of_table(0).values()]
    optimizer.step(tables, state, **BATCH, donate=True)
    assert all(x.is_deleted() for x in jax.tree.leaves((tables, state)))
    assert not any(x.is_deleted() for x in copies)
    assert_matches(copies[:2], [np.ones((5, 2), np.float32)] * 2)
