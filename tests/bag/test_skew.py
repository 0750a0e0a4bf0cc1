"""Accuracy when one bag holds nearly all the indices, or nearly all of them name one row."""

import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag.support import each_thorough, pull_back
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, assert_matches, tiled

pytestmark = pytest.mark.usefixtures("no_races")

MILLION, TENTH = 2**20, np.float32(0.1)
# Added one after another in float32, a million tenths come out 1% off, which is 100,000 ULP.
LIKE_A_SHORT_SUM = Tolerance(ulps=128)
IMPLEMENTATIONS = ["xla", pytest.param(tiled("xla", strategy="tree"), id="xla-tree"), CPU_KERNEL]


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_million_indices_in_one_bag_among_thousands_of_empty_ones(implementation):
    offsets = np.int32([0] * 2000 + [MILLION - 3] * 2000)
    indices = np.arange(MILLION, dtype=np.int32) % 5
    y = jao.embedding_bag(
        np.full((5, 4), TENTH), indices, offsets, mode="sum", implementation=implementation
    )
    expected = np.diff(offsets, append=MILLION)[:, None] * np.full(4, TENTH, np.float64)
    assert_matches(y, np.float32(expected), LIKE_A_SHORT_SUM)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_of_a_row_that_occurs_a_million_times(implementation, sparse):
    indices = np.full(MILLION, 7, np.int32)
    indices[::4096], indices[5::1024], indices[-2:] = 3, 9, 0  # 256, 1024 and 2 times
    operands = np.full((4096, 4), TENTH), np.zeros((12, 4), np.float32), indices.reshape(4096, -1)
    options = {"mode": "sum", "implementation": implementation}
    if sparse:
        rows, values = map(np.asarray, jao.embedding_bag_sparse_grad(*operands, **options))
        gradient = np.zeros((12, 4), np.float32)
        gradient[rows[rows < 12]] = values[rows < 12]
    else:
        gradient, _ = pull_back(*operands, **options)
    expected = np.bincount(indices, minlength=12)[:, None] * np.full(4, TENTH, np.float64)
    assert_matches(gradient, np.float32(expected), LIKE_A_SHORT_SUM)


@pytest.mark.parametrize("implementation", [*each_thorough(*ACCELERATOR_KERNELS), CPU_KERNEL])
def test_kernels_compensate_for_rounding(implementation):
    table = np.float32([[2**24], [0.25], [np.inf]]).repeat(128, 1)
    knob = "compensate_every" if implementation == "pallas_cpu" else "rows_in_flight"
    indices, forced = [0, 0, *[1] * 16, 2, 1, 1, 1], tiled(implementation, **{knob: 2})
    y = jao.embedding_bag(table, indices, [0, 18], mode="sum", implementation=forced)
    assert np.asarray(y)[:, 0].tolist() == [2**25 + 4, np.inf]
