"""`embedding_renorm`, against float64 NumPy and PyTorch."""

import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag.support import each_thorough, strategies
from tests.support import assert_matches, on_cpu_only, tiled

CHUNKED = tiled("xla", chunk=2)
TABLE = np.float32([[3, -4], [0.1, 0.2], [30, 40], [0, 0], [1e30, 1e30], [-0.0, 1e-40]])
INDICES = np.int32([[0, 0, 1], [3, 4, 5]])  # all rows but row 2


@pytest.mark.parametrize("implementation", [None, "reference", pytest.param(CHUNKED, id="chunked")])
@pytest.mark.parametrize("norm_type", [2.0, *each_thorough(0.5, 1, 3.0, np.inf)])
def test_only_indexed_rows_above_the_limit_change(implementation, norm_type):
    norms = np.linalg.norm(TABLE.astype(np.float64), norm_type, axis=1, keepdims=True)
    shrinks = (norms > 2) & (np.arange(6) != 2)[:, None]
    expected = np.where(shrinks, TABLE * (2 / (norms + 1e-7)), TABLE).astype(np.float32)
    got = jao.embedding_renorm(
        TABLE, INDICES, 2.0, norm_type=norm_type, implementation=implementation
    )
    assert_matches(got, expected, Tolerance(ulps=4))
    assert_matches(np.asarray(got)[~shrinks[:, 0]], TABLE[~shrinks[:, 0]])


@pytest.mark.parametrize("implementation", [None, "reference", pytest.param(CHUNKED, id="chunked")])
@pytest.mark.parametrize("norm_type", [2.0, *each_thorough(1, np.inf)])
@pytest.mark.parametrize("rows", [1, *each_thorough(3)])
def test_rows_whose_norm_or_factor_is_out_of_range(implementation, norm_type, rows):
    table = np.float32([[6e37, 9e37], [3e38, -3e38], [1e20, 2e20]])[:rows]
    norms = np.linalg.norm(np.float64(table), norm_type, axis=1, keepdims=True)
    options = {"norm_type": norm_type, "implementation": implementation}
    for max_norm in (1.0, 1e-30):
        got = jao.embedding_renorm(table, np.arange(rows), max_norm, **options)
        assert_matches(got, np.float32(table / norms * max_norm), Tolerance(ulps=4))


@on_cpu_only
@pytest.mark.parametrize(("implementation", "expected"), [(None, "whole"), (CHUNKED, "chunked")])
def test_both_strategies_are_tested(implementation, expected):
    renorm = functools.partial(jao.embedding_renorm, implementation=implementation)
    assert strategies(renorm, TABLE, INDICES, 2.0) == {"embedding_renorm": expected}


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_invalid_traced_indices_are_skipped_and_max_norm_may_be_traced(implementation):
    table = np.float32([[6, 8], [6, 8], [9, 12]])
    renorm = jax.jit(functools.partial(jao.embedding_renorm, implementation=implementation))
    got = renorm(table, np.int32([-1, 1, 3]), 5)
    assert_matches(got, np.float32([[6, 8], [3, 4], [9, 12]]), Tolerance(ulps=1))


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_the_factor_is_a_constant_for_derivatives(implementation):
    def total(table):
        return jao.embedding_renorm(table, [0, 0, 1], 5, implementation=implementation).sum()

    gradient = jax.jit(jax.grad(total))(np.float32([[6, 8], [0, 0], [9, 12]]))
    assert_matches(gradient, np.float32([[0.5, 0.5], [1, 1], [1, 1]]), Tolerance(ulps=1))


@pytest.mark.thorough
@pytest.mark.needs_package("torch")
@pytest.mark.parametrize("implementation", [None, "reference"])
def test_agrees_with_pytorch_where_the_epsilon_matters(implementation):
    import torch

    table = np.random.default_rng(0).standard_normal((6, 2), np.float32) * np.float32(1e-6)
    expected = torch.embedding_renorm_(torch.tensor(table), torch.tensor(INDICES), 5e-7, 2.0)
    got = jao.embedding_renorm(table, INDICES, 5e-7, implementation=implementation)
    assert_matches(got, expected.numpy(), Tolerance(ulps=4))
