"""The bag's gradients, against float64 formulas and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.bag import reference
from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle
from tests.bag.support import (
    CLOSE,
    MODES,
    XLA_TREE,
    assert_gradients_like_oracle,
    assert_sparse_equals_dense,
    draw_gradient_call,
    each_thorough,
    pull_back,
)
from tests.support import CPU_KERNEL, assert_matches, tiled

IMPLEMENTATIONS = [
    "reference",
    pytest.param(tiled("xla", chunk=4), id="xla-small-chunks"),
    *each_thorough(pytest.param(tiled("xla", strategy="sort"), id="xla-sort"), XLA_TREE),
    CPU_KERNEL,
]
every_kind_of_call = pytest.mark.parametrize(
    ("mode", "dtype", "rows", "by_frequency"),
    [
        pytest.param("sum", np.float32, 9, False, id="weighted-sum"),
        *each_thorough(
            pytest.param("mean", jnp.bfloat16, 200, True, id="mean-by-frequency"),
            pytest.param("max", np.float16, 9, False, id="max"),
        ),
    ],
)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@every_kind_of_call
def test_dense_gradient(implementation, mode, dtype, rows, by_frequency):
    assert_gradients_like_oracle(
        *draw_gradient_call(mode, dtype, rows, by_frequency), implementation
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@every_kind_of_call
def test_sparse_gradient(implementation, mode, dtype, rows, by_frequency):
    cotangent, operands, options = draw_gradient_call(mode, dtype, rows, by_frequency)
    sparse = jao.embedding_bag_sparse_grad(
        cotangent, *operands, **options, implementation=implementation
    )
    dense, _ = oracle.gradients(cotangent, *operands, **options)
    assert_sparse_equals_dense(sparse, dense, *operands[1:])


def test_the_reference_of_the_weights_gradient():
    """Only second derivatives use it: `jax.grad` differentiates the reference forward pass."""
    cotangent, (table, indices, bounds), options = draw_gradient_call("sum", np.float32, 9, False)
    _, expected = oracle.gradients(cotangent, table, indices, bounds, **options)
    table[options["padding_idx"]] = np.nan
    gradient = jax.jit(functools.partial(reference.weights_gradient, padding_idx=2))
    assert_matches(
        gradient(table, Bags(indices, bounds, None), cotangent), np.float32(expected), CLOSE
    )


@pytest.mark.parametrize("implementation", [None, *each_thorough("reference", "xla")])
@pytest.mark.parametrize("mode", [*each_thorough("sum"), "max"])
def test_worked_example(mode, implementation):
    weight = np.float32([[1, 8], [3, 2], [3, 5], [-1, -4], [7, 0]])
    operands = np.ones((4, 2), np.float32), weight, [2, 1, 0, 4, 4, 3], [0, 3, 3, 5]
    d_table, _ = pull_back(*operands, mode=mode, padding_idx=4, implementation=implementation)
    expected = {"sum": [[1, 1]] * 4 + [[0, 0]], "max": [[0, 1], [0, 0], [1, 0], [1, 1], [0, 0]]}
    assert d_table.tolist() == expected[mode]


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
def test_where_pytorch_is_wrong(implementation):
    """On a CPU, PyTorch 2.13 gives row 3 a gradient of 0.5, and stops counting at 256."""
    options = {"mode": "sum", "implementation": implementation}
    ones = np.ones((4, 1), np.float32)
    by_frequency, _ = pull_back(ones[:1], ones, [[1, 1, 3]], scale_grad_by_freq=True, **options)
    assert by_frequency.ravel().tolist() == [0, 1, 0, 1]
    ones = np.ones((2000, 1), jnp.bfloat16)
    d_table, _ = pull_back(ones[:1], ones, np.zeros((1, 1000), int), **options)
    assert d_table[0, 0] == 1000


@pytest.mark.parametrize("implementation", [None, *each_thorough("reference", "xla")])
def test_an_invalid_traced_index_gets_no_gradient(implementation):
    ones = np.ones((3, 1), np.float32)
    d_table, d_weights = pull_back(
        ones[:2],
        ones,
        [[-1, 3], [1, 1]],
        mode="sum",
        per_sample_weights=np.ones((2, 2), np.float32),
        implementation=implementation,
    )
    assert d_table.ravel().tolist() == [0, 2, 0]
    assert d_weights.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_a_table_without_columns_still_has_touched_rows(implementation):
    cotangent, table = np.ones((1, 0), np.float32), np.ones((4, 0), np.float32)
    rows, values = jao.embedding_bag_sparse_grad(
        cotangent, table, [[3, 1, 3]], implementation=implementation
    )
    assert (rows.tolist(), values.shape) == ([3, 1, 4], (3, 0))


@pytest.mark.thorough
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("implementation", [None, "reference", "xla"])
def test_float64(implementation):
    cotangent, operands, options = draw_gradient_call("sum", np.float64, 9, True)
    got = pull_back(cotangent, *operands, **options, implementation=implementation)
    assert_matches(
        got, oracle.gradients(cotangent, *operands, **options), Tolerance(absolute=1e-13)
    )


def test_forward_mode_works_on_the_reference():
    table = np.float32([[1, 2], [3, 5]])
    bag = functools.partial(jao.embedding_bag, indices=[[0, 1, 1]], implementation="reference")
    assert_matches(jax.jvp(bag, (table,), (3 * table,))[1], np.float32([[7, 12]]), CLOSE)


def test_hessian():
    def loss(table):
        return (jao.embedding_bag(table, [[0, 1, 1]], mode="sum") ** 2).sum() / 2

    expected = np.einsum("rs,cd->rcsd", [[1, 2], [2, 4]], np.eye(2)).astype(np.float32)
    assert_matches(jax.jit(jax.hessian(loss))(np.float32([[1, 2], [3, 5]])), expected, CLOSE)


def test_mixed_second_derivative_of_a_bfloat16_table():
    def d_weights(table):
        bag = functools.partial(jao.embedding_bag, table, [[0, 1]], mode="sum")
        return jax.grad(lambda weights: bag(per_sample_weights=weights).sum())(table[:1]).sum()

    ones = np.ones((2, 2), jnp.bfloat16)
    assert_matches(jax.jit(jax.grad(d_weights))(ones), ones)


@pytest.mark.thorough
def test_frequencies_are_counted_within_each_element_of_a_vmap():
    def loss(table):
        bag = functools.partial(jao.embedding_bag, table, mode="sum", scale_grad_by_freq=True)
        return (jax.vmap(bag)(np.int32([[[0, 1]]] * 2)) ** 2).sum()

    hessian = jax.jit(jax.hessian(loss))(np.ones((2, 1), np.float32))
    assert_matches(hessian, np.full((2, 1, 2, 1), 4, np.float32))


@pytest.mark.thorough
@pytest.mark.needs_package("torch")
@pytest.mark.parametrize("mode", MODES)
def test_values_and_sgd_step_agree_with_pytorch(mode):
    import torch

    rng = np.random.default_rng(1)
    table, cotangent = (rng.standard_normal(shape, np.float32) for shape in ((50, 7), (4, 7)))
    indices, offsets = rng.integers(0, 50, 90), np.array([0, 0, 31, 88])
    options = {"mode": mode, "padding_idx": int(indices[3])}
    torch_table = torch.tensor(table, requires_grad=True)
    y = torch.nn.functional.embedding_bag(
        torch.tensor(indices), torch_table, torch.tensor(offsets), **options
    )
    y.backward(torch.tensor(cotangent))

    assert_matches(jao.embedding_bag(table, indices, offsets, **options), y.detach().numpy(), CLOSE)
    rows, values = jao.embedding_bag_sparse_grad(cotangent, table, indices, offsets, **options)
    stepped = jnp.asarray(table).at[rows].add(-0.5 * values, mode="drop")
    assert_matches(stepped, table - 0.5 * torch_table.grad.numpy(), CLOSE)
