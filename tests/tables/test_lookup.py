"""`EmbeddingTables.lookup` and its gradients, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.tables import layout
from tests.support import CPU_KERNEL, XLA_AND_CPU, assert_matches, spec, thorough
from tests.tables import oracle
from tests.tables.support import ALIKE, CLOSE, MIXED, densify, weights_for


@pytest.mark.parametrize("implementation", [thorough("reference"), thorough("xla"), CPU_KERNEL])
def test_mixed_tables_give_float32_that_was_never_rounded(implementation):
    _, indices, offsets = MIXED.batch(lowest=-1)
    options = {"skip_negative": True, "implementation": implementation}
    y = MIXED.make().lookup(indices, offsets, mode="mean", **options)
    expected = oracle.lookup(MIXED.arrays(), MIXED.feature_table_map, indices, offsets, mode="mean")
    assert_matches(y, np.float32(expected), CLOSE)


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.thorough
def test_weights_and_both_gradients(implementation):
    cotangent, indices, offsets = ALIKE.batch()
    weights, arrays, features = weights_for(indices), ALIKE.arrays(), ALIKE.feature_table_map

    def lookup(tables, weights):
        options = {"per_sample_weights": weights, "implementation": implementation}
        return tables.lookup(indices, offsets, **options)

    y, pull_back = jax.vjp(lookup, ALIKE.make(), weights)
    d_tables, d_weights = pull_back(cotangent)
    expected = functools.partial(oracle.lookup, arrays, features, indices, offsets)
    assert_matches(y, np.float32(expected(per_sample_weights=weights)), CLOSE)
    by_row = ALIKE.gradients(cotangent, indices, offsets, per_sample_weights=weights)
    assert_matches(d_tables.to_arrays(), list(map(np.float32, oracle.dense(arrays, by_row))), CLOSE)
    dots = [(expected(per_sample_weights=one) * cotangent).sum() for one in np.eye(len(indices))]
    assert_matches(d_weights, np.float32(dots), CLOSE)


@pytest.mark.parametrize("implementation", [thorough("reference"), thorough("xla"), CPU_KERNEL])
def test_an_index_never_reaches_a_neighbouring_table(implementation):
    arrays = [np.full((2, 1), value, np.float32) for value in (1, 10, 100)]
    tables, optimizer = jao.EmbeddingTables.from_arrays(arrays), jao.optim.sgd(1)

    @jax.jit
    def run(indices):
        batch = {"indices": indices, "offsets": np.arange(7), "implementation": implementation}
        stepped, _ = optimizer.step(tables, optimizer.init(tables), np.ones((2, 3)), **batch)
        return tables.lookup(**batch), stepped.to_arrays()

    y, stepped = run(np.int32([2, 1, -1, 2**31 - 1, -(2**31), 0]))
    assert_matches(y, np.float32([[np.nan, np.nan, np.nan], [1, np.nan, 100]]))
    assert np.ravel(stepped).tolist() == [1, 0, 10, 10, 99, 100]


def test_a_64_bit_index_does_not_wrap_into_a_table():
    tables = jao.EmbeddingTables.from_arrays([np.ones((2, 1), np.float32)])
    y = jax.jit(lambda offsets: tables.lookup(np.int64([2**32, 1]), offsets))(np.arange(3))
    assert_matches(y, np.float32([[np.nan], [1]]))


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [(["f2", "f2"], "f2"), (["f2", jnp.bfloat16], "f4"), ([jnp.bfloat16, 8], "f4"), ([4, 8], "f4")],
)
def test_the_dtype_of_y(dtypes, expected):
    def lookup(x):
        tables = [
            jao.QuantizedTable.quantize(x, each) if each in (4, 8) else x.astype(each)
            for each in dtypes
        ]
        return jao.EmbeddingTables.from_arrays(tables).lookup([0], [0, 1, 1])

    assert jax.eval_shape(lookup, spec((3, 4))) == spec((1, 8), expected)


@pytest.mark.thorough
def test_quantised_and_float_tables_side_by_side():
    _, indices, offsets = ALIKE.batch()
    given = ALIKE.arrays()
    given[1:] = [
        jao.QuantizedTable.quantize(x, bits) for x, bits in zip(given[1:], (4, 8, 4), strict=True)
    ]
    tables = jao.EmbeddingTables.from_arrays(given, ALIKE.feature_table_map)
    floats = [given[0], *(np.asarray(x.dequantize()) for x in given[1:])]
    expected = oracle.lookup(floats, ALIKE.feature_table_map, indices, offsets)
    assert_matches(tables.lookup(indices, offsets), np.float32(expected), CLOSE)
    assert_matches(tables.to_arrays()[3].to_torch(), given[3].to_torch())


@pytest.mark.parametrize(
    ("indices", "offsets"), [([], [0] * 9), ([1], [0]), thorough([1], [0] * 5)]
)
def test_a_batch_without_indices_changes_only_the_count(indices, offsets):
    tables, optimizer = ALIKE.make(), jao.optim.adam(weight_decay=0.1)
    y = tables.lookup(indices, offsets)
    assert_matches(y, np.zeros((len(offsets) // 4, 64), np.float32))
    stepped, state = optimizer.step(tables, optimizer.init(tables), y + 1, indices, offsets)
    grad = tables.sparse_grad(y + 1, indices, offsets)
    stepped, state = optimizer.apply(stepped, state, grad)
    assert_matches(stepped, tables)
    assert (state.count, grad.norm()) == (2, 0)


def test_tables_come_back_as_they_went_in():
    tables = MIXED.make()
    assert_matches(tables.to_arrays(), MIXED.arrays())
    assert tables.shapes == tuple(x.shape for x in MIXED.arrays())
    assert tables.nbytes == sum(x.nbytes for x in MIXED.arrays())
    assert tables.feature_table_map == MIXED.feature_table_map
    assert repr(tables).startswith("EmbeddingTables(5 tables for 5 features: 9 x 6 float32, ")


@pytest.mark.thorough
def test_the_program_grows_with_the_widths_and_not_with_the_tables():
    def equations(count):
        def make():
            arrays = [jnp.zeros((3 + t, (4, 8, 12)[t % 3])) for t in range(count)]
            tables = jao.EmbeddingTables.from_arrays(arrays)
            return tables, optimizer.init(tables)

        def train(tables, state, *batch):
            return optimizer.step(tables, state, tables.lookup(*batch), *batch)

        batch = spec((50,), jnp.int32), spec((2 * count + 1,), jnp.int32)
        return len(list(equations_of(jax.make_jaxpr(train)(*jax.eval_shape(make), *batch).jaxpr)))

    optimizer = jao.optim.adam()
    assert equations(6) == equations(300)


@pytest.mark.thorough
def test_a_full_stack_starts_another(monkeypatch):
    monkeypatch.setattr(layout, "MAX_STACK_ROWS", 42)
    model = ALIKE._replace(feature_table_map=(3, 2, 1, 0))
    tables, (_, indices, offsets) = model.make(), model.batch()
    assert [len(stack) for stack in jax.tree.leaves(tables)] == [41, 7]
    expected = oracle.lookup(model.arrays(), model.feature_table_map, indices, offsets)
    assert_matches(tables.lookup(indices, offsets), np.float32(expected), CLOSE)


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.thorough
def test_the_sparse_gradient_of_mixed_tables_is_float32(implementation):
    tables, batch = MIXED.make(), MIXED.batch(lowest=-1)
    grad = tables.sparse_grad(
        *batch, mode="mean", skip_negative=True, implementation=implementation
    )
    expected = oracle.dense(MIXED.arrays(), MIXED.gradients(*batch, mode="mean"))
    assert_matches(densify(grad, tables), list(map(np.float32, expected)), CLOSE)
