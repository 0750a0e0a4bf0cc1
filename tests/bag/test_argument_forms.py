"""Indices that are padded with -1 or have several axes, and weights in another dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle
from tests.bag.support import CLOSE, MODES, XLA_SCATTER, XLA_TREE, each_thorough, pull_back
from tests.core.meshes import AXIS_TYPES
from tests.sampling import sample_product
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, assert_matches

pytestmark = pytest.mark.usefixtures("no_races")

IMPLEMENTATIONS = [
    "xla",
    CPU_KERNEL,
    *each_thorough("reference", XLA_TREE, XLA_SCATTER, *ACCELERATOR_KERNELS),
]
RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((8, 128), np.float32)
PADDED = np.int32([[-1, 0, 5, -1], [-1, -1, -7, -1], [7, 2, 2, 0], [3, -(2**31), 0, -1]])
COTANGENT = RNG.standard_normal((4, 128), np.float32)


def with_a_padding_row(table, indices, padding_idx=None):
    """The oracle's form of the same call: padding names one more row."""
    is_padding = (indices < 0) | (indices == padding_idx)
    return np.pad(table, ((0, 1), (0, 0))), np.where(is_padding, len(table), indices)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("mode", ["mean", *each_thorough("sum", "max")])
@sample_product(1, is_ragged=[False, True], padding_idx=[None, 0])
def test_negative_indices_as_padding(implementation, mode, is_ragged, padding_idx):
    indices, offsets = (PADDED.ravel(), np.int32([0, 4, 8, 11])) if is_ragged else (PADDED, None)
    options = {"mode": mode, "padding_idx": padding_idx, "skip_negative": True}
    options |= {"implementation": implementation}
    plain = *with_a_padding_row(TABLE, indices, padding_idx), offsets

    y, *integers = oracle.forward(*plain, mode=mode, padding_idx=8)
    got = jao.embedding_bag_with_aux(TABLE, indices, offsets, **options)
    assert_matches(got, [np.float32(y), *map(np.int32, integers)], CLOSE)

    expected = np.float32(oracle.gradients(COTANGENT, *plain, mode=mode, padding_idx=8)[0][:8])
    assert_matches(pull_back(COTANGENT, TABLE, indices, offsets, **options)[0], expected, CLOSE)


def test_negative_indices_in_the_sparse_gradient_and_renorm():
    table, indices = np.float32([[3, 4], [6, 8]]), np.int64([[-(2**32), 1, -1]])
    rows, values = jao.embedding_bag_sparse_grad([[2.0, 4]], table, indices, skip_negative=True)
    assert (rows.tolist(), values.tolist()) == ([2, 1, 2], [[0, 0], [2, 4], [0, 0]])
    got = jao.embedding_renorm(table, indices, 2.5, skip_negative=True)
    assert_matches(got, np.float32([[3, 4], [1.5, 2]]), Tolerance(ulps=1))


@pytest.mark.parametrize("implementation", ["xla", CPU_KERNEL])
def test_an_index_past_the_end_is_still_invalid(implementation):
    pool = functools.partial(jao.embedding_bag, skip_negative=True, implementation=implementation)
    with pytest.raises(ValueError, match=r"indices\[0, 1\] is 8, .* \[0, 8\)$"):
        pool(TABLE, [[-1, 8]])
    y = jax.jit(pool)(TABLE, np.int32([[-1, 8], [-1, 3]]))
    assert_matches(y, np.stack([TABLE[3] * np.nan, TABLE[3]]))


def test_a_table_without_rows_can_serve_bags_of_padding():
    assert jao.embedding_bag(np.ones((0, 2)), [[-1]], skip_negative=True).tolist() == [[0, 0]]


@pytest.mark.parametrize("mode", ["max", *each_thorough("sum", "mean")])
def test_indices_of_four_axes_are_pooled_over_the_last(mode):
    flat = np.random.default_rng(0).integers(0, 8, (4, 3), np.int32)
    indices, cotangent = flat.reshape(2, 1, 2, 3), COTANGENT.reshape(2, 1, 2, 128)
    weights = np.float32(flat) / 4 if mode == "sum" else None
    y, offset2bag, sizes, argmax = oracle.forward(
        TABLE, flat, mode=mode, per_sample_weights=weights
    )
    gradients = oracle.gradients(COTANGENT, TABLE, flat, mode=mode, per_sample_weights=weights)
    options = {
        "mode": mode,
        "per_sample_weights": np.float32(indices) / 4 if mode == "sum" else None,
    }

    got = jao.embedding_bag_with_aux(TABLE, indices, **options)
    argmax = argmax.reshape(cotangent.shape) if mode == "max" else argmax
    integers = map(np.int32, (offset2bag, sizes.reshape(2, 1, 2), argmax))
    assert_matches(got, [np.float32(y).reshape(cotangent.shape), *integers], CLOSE)
    inferred = jao.infer_shapes("embedding_bag", weight=(8, 128), indices=(2, 1, 2, 3), mode=mode)
    assert list(inferred.values()) == [x.shape for x in got]

    d_table, d_weights = pull_back(cotangent, TABLE, indices, **options)
    assert_matches(d_table, np.float32(gradients[0]), CLOSE)
    if mode == "sum":
        assert_matches(d_weights, np.float32(gradients[1]).reshape(indices.shape), CLOSE)
    rows, values = jao.embedding_bag_sparse_grad(cotangent, TABLE, indices, **options)
    assert_matches(jnp.zeros_like(TABLE).at[rows].add(values, mode="drop"), d_table, CLOSE)


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("mode", MODES)
def test_both_forms_on_a_mesh(axis_type, mode):
    mesh = jax.make_mesh((2, 2), ("rows", "batch"), (axis_type, axis_type))
    indices = jax.device_put(PADDED.reshape(2, 2, 4), NamedSharding(mesh, P("batch")))
    y = oracle.forward(*with_a_padding_row(TABLE, PADDED), mode=mode, padding_idx=8)[0]
    options = {"mode": mode, "skip_negative": True}
    for got in (
        jao.sharded.embedding_bag(TABLE, indices, mesh=mesh, axis_name="rows", **options),
        jao.embedding_bag_with_aux(TABLE, indices, **options).y,
    ):
        assert_matches(got, np.float32(y).reshape(2, 2, 128), CLOSE)
        assert got.sharding.spec[0] == "batch"


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_float32_weights_are_not_rounded_to_the_tables_dtype(implementation):
    """In bfloat16 the first two weights would cancel."""
    table, cotangent = (x.astype(jnp.bfloat16) for x in (TABLE, COTANGENT[:1]))
    indices, weights = np.int32([[1, 1, 2]]), np.float32([[1025, -1024, 0.3]])
    options = {"mode": "sum", "per_sample_weights": weights}
    y = jao.embedding_bag(table, indices, **options, implementation=implementation)
    close = Tolerance(ulps=1, absolute=2e-4)
    assert_matches(y, oracle.forward(table, indices, **options)[0].astype(table.dtype), close)

    d_table, d_weights = oracle.gradients(cotangent, table, indices, **options)
    got = pull_back(cotangent, table, indices, **options, implementation=implementation)
    assert_matches(got, [d_table.astype(table.dtype), np.float32(d_weights)], close)


def test_weights_of_any_float_dtype_get_a_gradient_of_that_dtype():
    table, weights = np.float32([[1, 2]]), np.float16([[3]])
    got = pull_back(np.float32([[1, 4]]), table, [[0]], mode="sum", per_sample_weights=weights)
    assert_matches(got, [np.float32([[3, 12]]), np.float16([[9]])])
    y = jao.embedding_bag(
        np.float16(table) / 1024, [[0]], mode="sum", per_sample_weights=[[2.0**17]]
    )
    assert_matches(y, np.float16([[128, 256]]))


@pytest.mark.parametrize("implementation", [None, *each_thorough("reference")])
@pytest.mark.parametrize(
    ("indices", "offsets"), [([1, 0], [0, 2]), ([[1, 0], [-1, -1]], None)], ids=["ragged", "2-D"]
)
def test_checkify_accepts_the_max_indices_of_an_empty_bag(indices, offsets, implementation):
    def max_indices(*arrays):
        options = {"mode": "max", "skip_negative": True, "implementation": implementation}
        return jao.embedding_bag_with_aux(*arrays, **options).max_indices

    arrays = np.float32([[1, 4], [3, 2]]), np.int32(indices), offsets and np.int32(offsets)
    error, got = jax.jit(checkify.checkify(max_indices, checkify.all_checks))(*arrays)
    assert error.get() is None
    assert got.tolist() == [[1, 0], [-1, -1]]


def test_a_cotangent_outside_float16_keeps_its_value():
    table, cotangent = np.ones((2, 1), np.float16), np.float32([[1e5]])
    _, means = jao.embedding_bag_sparse_grad(cotangent, table, [[0, 1]])
    _, weighted = jao.embedding_bag_sparse_grad(
        cotangent, table, [[0]], mode="sum", per_sample_weights=np.float16([[2**-10]])
    )
    assert_matches([means, weighted], [np.float16([[5e4]] * 2), np.float16([[1e5 / 1024]])])


@pytest.mark.parametrize("max_norm", [2**31, 2**32 + 1, 2**63 - 1])
def test_a_large_integer_max_norm_changes_nothing(max_norm):
    table = np.float32([[2, 3]])
    assert_matches(jao.embedding_renorm(table, [0], max_norm), table)
