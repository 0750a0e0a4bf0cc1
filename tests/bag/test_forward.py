"""The rules of the forward pass on every implementation, against float64 loops and literals."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.bag.support import (
    MODES,
    XLA_TREE,
    assert_like_oracle,
    draw_bags,
    each_thorough,
    repeat_columns,
)
from tests.sampling import sample_product
from tests.support import ACCELERATOR_KERNELS, GPU_KERNELS, XLA_AND_CPU, assert_matches

pytestmark = pytest.mark.usefixtures("no_races")

# The interpreters are slow, so outside CI only the worked example runs on them.
IMPLEMENTATIONS = ["reference", *XLA_AND_CPU, *each_thorough(*ACCELERATOR_KERNELS)]
WITH_XLA_TREE = [*IMPLEMENTATIONS, *each_thorough(XLA_TREE)]


@pytest.mark.parametrize("implementation", ["reference", *XLA_AND_CPU, *ACCELERATOR_KERNELS])
@pytest.mark.parametrize("mode", [*each_thorough("sum"), "mean", "max"])
def test_worked_example(implementation, mode):
    weight = repeat_columns(np.float32([[1, 8], [3, 2], [3, 5], [-1, -4], [7, 0]]))
    y, offset2bag, bag_size, max_indices = jao.embedding_bag_with_aux(
        weight,
        [2, 1, 0, 4, 4, 3],
        [0, 3, 3, 5],
        mode=mode,
        padding_idx=4,
        implementation=implementation,
    )
    first_bag = {"sum": [7, 15], "mean": [np.float32(7) / 3, 5], "max": [3, 8]}[mode]
    assert_matches(y, repeat_columns(np.float32([first_bag, [0, 0], [0, 0], [-1, -4]])))
    assert offset2bag.tolist() == [0, 0, 0, 2, 2, 3]
    assert bag_size.tolist() == [3, 0, 0, 1]
    if mode == "max":
        assert_matches(max_indices, repeat_columns(np.int32([[2, 0], [-1, -1], [-1, -1], [3, 3]])))
    else:
        assert max_indices.shape == (0,)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@sample_product(1, include_last_offset=[False, True], padding_idx=[None, 0, 1, -1])
def test_padding_and_last_offset_are_independent(implementation, include_last_offset, padding_idx):
    """CANN once read one attribute in place of the other, which dropped row 0 or row 1."""
    table, indices, bounds = draw_bags([4, 0, 5], rows=3, width=128)
    assert_like_oracle(
        table,
        indices,
        bounds if include_last_offset else bounds[:-1],
        mode="mean",
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        implementation=implementation,
    )


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("mode", MODES)
def test_wide_rows_with_last_offset(implementation, mode):
    """CANN once crashed on this, and later wrote a wrong value for the extra bag size."""
    table, indices, bounds = draw_bags([0, 6, 1, 0], rows=5, width=1280)
    got = assert_like_oracle(
        table, indices, bounds, mode=mode, include_last_offset=True, implementation=implementation
    )
    assert got.bag_size.tolist() == [0, 6, 1, 0, 0]


@pytest.mark.parametrize("implementation", WITH_XLA_TREE)
@pytest.mark.parametrize("mode", ["sum", *each_thorough("mean", "max")])
def test_padding_contributes_nothing_even_if_not_finite(implementation, mode):
    table = repeat_columns(np.float32([[np.nan, np.inf], [-2, -3]]), 256)
    indices = np.int32([[0, 0], [0, 1], [1, 0]])
    weights = np.where(indices == 0, np.inf, 1).astype(np.float32) if mode == "sum" else None
    y = jao.embedding_bag(
        table,
        indices,
        mode=mode,
        padding_idx=0,
        per_sample_weights=weights,
        implementation=implementation,
    )
    assert_matches(y, repeat_columns(np.float32([[0, 0], [-2, -3], [-2, -3]]), 256))


def special_values(dtype):
    """A table with every triple of special values as a column, and two bags that reorder them."""
    values = [np.nan, -np.inf, -1e-39, -0.0, 0.0, 1e-39, 2e-39, np.inf]
    table = np.array(list(itertools.product(values, repeat=3))).T.astype(dtype)
    return table, np.int32([0, 1, 2, 2, 2, 2, 1, 1, 1, 1, 0, 2]), np.int32([0, 3])


@pytest.mark.parametrize("implementation", WITH_XLA_TREE)
@sample_product(1, dtype=[np.float32, jnp.bfloat16])
def test_max_is_exact_for_every_order_of_special_values(implementation, dtype):
    """Ties go to the earliest position, only a first NaN is kept, and subnormals are not zero."""
    operands = special_values(dtype)
    got = assert_like_oracle(*operands, mode="max", implementation=implementation)
    if implementation in ("xla", "pallas_cpu"):
        # Without max_indices, these find the sign of a zero with different code.
        assert_matches(
            jao.embedding_bag(*operands, mode="max", implementation=implementation), got.y
        )


@pytest.mark.parametrize(
    "implementation", ["reference", *XLA_AND_CPU, *each_thorough(XLA_TREE, *GPU_KERNELS)]
)
def test_sums_run_in_float32(implementation):
    bag = functools.partial(jao.embedding_bag, implementation=implementation)
    big = np.full((1, 64), 60000, np.float16)
    assert_matches(bag(big, [[0, 0]], mode="mean"), big)
    ones = np.ones((1, 64), jnp.bfloat16)  # In bfloat16, 256 + 1 is 256.
    assert_matches(bag(ones, np.zeros(260, int), [0], mode="sum"), np.full_like(ones, 260))


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.parametrize("shape", [(1, 1), *each_thorough((1, 8), (8,))], ids=str)
def test_sums_start_at_plus_zero(shape, implementation):
    y = jao.embedding_bag(
        np.float32([[-0.0]]), np.zeros(shape, int), [0], mode="sum", implementation=implementation
    )
    assert_matches(y, np.float32([[0.0]]))


@pytest.mark.parametrize(
    "implementation", ["reference", *XLA_AND_CPU, *each_thorough(*GPU_KERNELS)]
)
def test_mean_divides_and_does_not_multiply_by_a_reciprocal(implementation):
    table = np.arange(256, dtype=np.float32).reshape(2, 128)
    y = jao.embedding_bag(table, [0, 1, 1, 0, 1, 1, 1], [0, 7], implementation=implementation)
    assert_matches(np.asarray(y)[0], (2 * table[0] + 5 * table[1]) / np.float32(7))


@pytest.mark.parametrize("implementation", [None, *each_thorough("reference", "xla")])
@pytest.mark.parametrize(
    ("table", "indices", "offsets", "include_last_offset"),
    [
        pytest.param((3, 2), (0,), [0, 0], False, id="no indices"),
        pytest.param((3, 2), (2, 0), None, False, id="2-D, no indices"),
        pytest.param((3, 2), (0, 4), None, False, id="2-D, no bags"),
        pytest.param((3, 2), (4,), [], False, id="no offsets"),
        pytest.param((3, 2), (4,), [0], True, id="only the last offset"),
        pytest.param((3, 0), (4,), [0, 1], False, id="no columns"),
        pytest.param((0, 2), (0,), [0], False, id="no rows"),
    ],
)
def test_empty_extents(implementation, table, indices, offsets, include_last_offset):
    assert_like_oracle(
        np.ones(table, np.float32),
        np.zeros(indices, np.int32),
        offsets,
        mode="max",
        include_last_offset=include_last_offset,
        implementation=implementation,
    )


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_every_traced_index_into_an_empty_table_is_invalid(implementation):
    bag = jax.jit(functools.partial(jao.embedding_bag, implementation=implementation))
    y = bag(np.ones((0, 1), np.float32), np.int32([0]), np.int32([0, 1]))
    assert_matches(y, np.float32([[np.nan], [0]]))


@pytest.mark.parametrize("implementation", WITH_XLA_TREE)
@pytest.mark.parametrize("mode", ["mean", *each_thorough("max")])
def test_invalid_traced_values_affect_only_their_own_bag(implementation, mode):
    table, _, _ = draw_bags([], 4, 128)
    options = {"mode": mode, "implementation": implementation}
    bag = jax.jit(functools.partial(jao.embedding_bag_with_aux, **options))
    got = jax.device_get(
        bag(table, np.int32([1, 4, 2, -1, 3, 2**31 - 1]), np.int32([0, 2, 3, 4, 5]))
    )
    nan = np.full(128, np.nan, np.float32)
    assert_matches(got.y, np.stack([nan, table[2], nan, table[3], nan]))
    assert (got.max_indices[::2] == -1).all()

    # The only invalid index is the smallest that there can be.
    got = jax.device_get(bag(table, np.int32([1, 4, 2, 0, 3, 1]), np.int32([0, 2, 3, 4, 5])))
    assert_matches(got.y, np.stack([nan, *table[[2, 0, 3, 1]]]))

    got = jax.device_get(bag(table, np.int32([0, 1, 2, 3, 0, 1]), np.int32([-5, 1, 0, 2, 99])))
    assert got.bag_size.tolist() == [1, 0, 1, 4, 0]
    assert_matches(got.y[:3], np.stack([table[0], np.zeros_like(table[0]), table[1]]))


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.parametrize("mode", MODES)
def test_the_last_rows_of_a_bfloat16_table(mode, implementation):
    table, indices, bounds = draw_bags([3, 0, 11, 1], 5000, 8, jnp.bfloat16)
    options = {"mode": mode, "padding_idx": 4998, "implementation": implementation}
    assert_like_oracle(table, 4999 - indices % 4, bounds[:-1], **options)
    y = jax.jit(functools.partial(jao.embedding_bag, **options))(table, np.int32([[5000], [7]]))
    assert_matches(y, np.stack([np.full(8, np.nan, table.dtype), table[7]]))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.parametrize("mode", ["sum", *each_thorough("mean", "max")])
def test_float64_with_int64_offsets(mode, implementation):
    table, indices, bounds = draw_bags([3, 0, 11], 5, 3, np.float64)
    offsets = bounds[:-1].astype(np.int64)
    got = assert_like_oracle(
        table, indices, offsets, mode=mode, absolute=1e-14, implementation=implementation
    )
    assert [x.dtype for x in got] == [np.float64, np.int64, np.int64, np.int64]


@pytest.mark.usefixtures("x64")
def test_indices_in_64_bit_mode():
    table, indices, bounds = draw_bags([3, 0, 11], 5, 3, np.float64)
    assert (
        jax.eval_shape(jao.embedding_bag_with_aux, table, indices, bounds).bag_size.dtype
        == np.int32
    )
    y = jax.jit(jao.embedding_bag)(table, np.int64([[2**32], [0]]))  # 2^32 must not wrap to 0.
    assert_matches(y, np.stack([table[0] * np.nan, table[0]]))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_rows_past_2_to_the_31_elements(implementation):
    rows, last_rows = 2**24 + 8, np.float16([[1], [2], [3]])
    table = jax.jit(lambda: jnp.zeros((rows, 128), jnp.float16).at[-3:].set(last_rows))()
    y = jao.embedding_bag(
        table, [rows - 1, 0, rows - 2, rows - 3], [0, 3], mode="sum", implementation=implementation
    )
    assert_matches(y, np.float16([[5] * 128, [1] * 128]))
