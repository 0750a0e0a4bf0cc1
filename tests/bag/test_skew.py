"""One bag that holds nearly everything, and one row that nearly everything names."""

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle as bag_oracle
from tests.bag.test_gradients import CLOSE, assert_gradients_like_oracle, draw, pull_back
from tests.support import CPU_KERNEL, GPU_KERNELS, KERNELS, assert_matches, tiled

pytestmark = pytest.mark.usefixtures("no_races")

MILLION = 2**20
# Added one after the other in float32, a million tenths are 1% off: 100,000 ULP.
TENTH, AS_THE_EVEN_CASE = np.float32(0.1), Tolerance(ulps=128)
FORMS = ["xla", pytest.param(tiled("xla", strategy="tree"), id="xla-tree"), CPU_KERNEL]


@pytest.mark.parametrize("implementation", FORMS)
def test_a_million_indices_in_one_bag_beside_thousands_of_empty_ones(implementation):
    offsets = np.int32([0] * 2000 + [MILLION - 3] * 2000)
    indices = np.arange(MILLION, dtype=np.int32) % 5
    y = jao.embedding_bag(
        np.full((5, 4), TENTH), indices, offsets, mode="sum", implementation=implementation
    )
    expected = np.diff(offsets, append=MILLION)[:, None] * np.full(4, TENTH, np.float64)
    assert_matches(y, np.float32(expected), AS_THE_EVEN_CASE)


@pytest.mark.parametrize("implementation", FORMS)
@pytest.mark.parametrize("sparse", [False, True])
def test_one_row_hit_a_million_times(implementation, sparse):
    indices = np.full(MILLION, 7, np.int32)
    indices[::4096], indices[5::1024], indices[-2:] = 3, 9, 0  # warm, hot and cold rows
    operands = np.full((4096, 4), TENTH), np.zeros((12, 4), np.float32), indices.reshape(4096, -1)
    options = {"mode": "sum", "implementation": implementation}
    if sparse:
        rows, values = jao.embedding_bag_sparse_grad(*operands, **options)
        gradient = jax.numpy.zeros((12, 4)).at[rows].set(values, mode="drop")
    else:
        gradient, _ = pull_back(*operands, **options)
    expected = np.bincount(indices, minlength=12)[:, None] * np.full(4, TENTH, np.float64)
    assert_matches(gradient, np.float32(expected), AS_THE_EVEN_CASE)


@pytest.mark.parametrize("implementation", [*KERNELS, CPU_KERNEL])
def test_a_kernel_keeps_what_rounding_loses(implementation):
    table = np.float32([[2**24], [0.25], [np.inf]]).repeat(128, 1)
    forced = tiled(
        implementation, **{"settle_rows" if implementation == "pallas_cpu" else "rows_in_flight": 2}
    )
    indices = [0, 0, *[1] * 16, 2, 1, 1, 1]
    y = jao.embedding_bag(table, indices, [0, 18], mode="sum", implementation=forced)
    assert y[:, 0].tolist() == [2**25 + 4, np.inf]


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize(
    ("mode", "dtype", "width"), [("sum", np.float32, 16), ("mean", np.float16, 96)]
)
def test_the_gradient_kernel_across_spans_and_passes(implementation, mode, dtype, width):
    """Runs end inside a span and at its edge, and row 1 covers several."""
    cotangent, operands, options = draw(mode, dtype, 9, mode == "mean", width)
    forced = tiled(implementation, span=6, rows_in_flight=2)
    rows, values = jao.embedding_bag_sparse_grad(
        cotangent, *operands, **options, implementation=forced
    )
    dense = bag_oracle.gradients(cotangent, *operands, **options)[0]
    assert sorted(rows.tolist()) == [0, 1, 5, 8] + [9] * 41
    assert_matches(values, np.vstack([dense, np.zeros(width)])[rows].astype(dtype), CLOSE)


@pytest.mark.parametrize("implementation", GPU_KERNELS)
def test_the_dense_gradient_by_the_kernel(implementation):
    assert_gradients_like_oracle(*draw("sum", jax.numpy.bfloat16, 9, False, 32), implementation)
