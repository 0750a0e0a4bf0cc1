"""The GPU kernels across their tilings, against float64 loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.bag import gpu_tiling
from jax_ascend_ops.pallas.bag_gradient import tiling as gradient_tiling
from tests.bag import oracle
from tests.bag.support import (
    CLOSE,
    assert_gradients_like_oracle,
    assert_like_oracle,
    assert_sparse_equals_dense,
    draw_bags,
    draw_gradient_call,
    strategies,
    weights_if_sum,
)
from tests.sampling import sample_product
from tests.support import GPU_KERNELS, assert_matches, thorough, tiled

pytestmark = [
    pytest.mark.usefixtures("no_races"),
    pytest.mark.parametrize("implementation", GPU_KERNELS),
]

_SMALL = {"rows_in_flight": 2, "segment": 3}


@pytest.mark.parametrize(
    ("mode", "width", "dtype"),
    [
        ("mean", 12, np.float32),  # Three threads, each of which screens its own indices.
        thorough("sum", 64, np.float32),
        thorough("max", 192, np.float16),
        # Each thread has two vectors, and a bag's five warps are in two blocks.
        thorough("sum", 2560, jnp.bfloat16),
    ],
)
def test_lengths_around_the_rows_in_flight_and_the_segments(implementation, mode, width, dtype):
    """Bags of over 6 are long. They start at each offset from a multiple of 3, and end anywhere."""
    table, indices, bounds = draw_bags([7, 0, 9, 1, 8, 2, 6, 3, 12, 4, 5, 0], 10, width, dtype)
    operands, forced = (table, indices, bounds[:-1]), tiled(implementation, **_SMALL)
    options = {"mode": mode, "padding_idx": 2, "implementation": forced}
    options["per_sample_weights"] = weights_if_sum(mode, indices.size, dtype)
    bag = functools.partial(jao.embedding_bag_with_aux, **options)
    assert strategies(bag, *operands) == {"embedding_bag": "split"}
    assert_like_oracle(*operands, **options)


@pytest.mark.thorough
def test_the_maximum_of_long_2d_bags_keeps_ties_and_only_a_first_nan(implementation):
    rng = np.random.default_rng(0)
    table = rng.choice(np.float32([np.nan, -np.inf, -0.0, 0.0, -1e-45, 1e-45]), (5, 32))
    indices = rng.integers(0, 5, (6, 10), np.int32)
    indices[0], indices[1, :4] = 2, 2  # The padding fills a bag, and a segment.
    forced = tiled(implementation, **_SMALL)
    assert_like_oracle(table, indices, mode="max", padding_idx=2, implementation=forced)


@pytest.mark.thorough
def test_a_bad_index_in_a_segment_spoils_only_its_bag(implementation):
    table, indices, bounds = draw_bags([8, 8, 8], 10, 16)
    weights = np.where(indices == 2, np.float32(np.nan), np.float32(1))  # Those of the padding.
    options = {"mode": "sum", "padding_idx": 2, "per_sample_weights": weights}
    expected = oracle.forward(table, indices, bounds[:-1], **options)[0].astype(np.float32)
    indices[12], expected[1] = 10, np.nan
    bag = functools.partial(jao.embedding_bag, implementation=tiled(implementation, **_SMALL))
    y = jax.jit(functools.partial(bag, **options))(table, indices, bounds[:-1])
    assert_matches(y, expected, CLOSE)


@pytest.mark.thorough
@sample_product(1, knobs=gpu_tiling.GPU_SWEEP, lengths=[(1,), (0, 131, 3)])
def test_the_sweep_on_the_smallest_table(implementation, knobs, lengths):
    table, indices, bounds = draw_bags(lengths, 1, 4 * knobs.get("vectors", 1))
    forced = tiled(implementation, **knobs)
    assert_like_oracle(table, indices, bounds[:-1], mode="mean", implementation=forced)


@pytest.mark.thorough
@sample_product(1, knobs=gradient_tiling.GPU_SWEEP, count=[1, 131])
def test_the_gradients_sweep_on_the_smallest_table(implementation, knobs, count):
    cotangent, table = np.float32([[1, 2, 3, 4]]), np.zeros((1, 4), np.float32)
    rows, values = jao.embedding_bag_sparse_grad(
        *(cotangent, table, np.zeros((1, count), np.int32)),
        mode="sum",
        implementation=tiled(implementation, **knobs),
    )
    assert_matches(rows, np.int32([0] + [1] * (count - 1)))
    assert_matches(values, np.pad(count * cotangent, ((0, count - 1), (0, 0))))


@pytest.mark.thorough
def test_the_dense_gradient_with_weights(implementation):
    call = draw_gradient_call("sum", jnp.bfloat16, rows=9, by_frequency=False, width=32)
    assert_gradients_like_oracle(*call, implementation)


@pytest.mark.parametrize(
    ("mode", "dtype", "width"), [("sum", np.float32, 16), thorough("mean", np.float16, 100)]
)
def test_the_sparse_gradient_across_spans_and_passes(implementation, mode, dtype, width):
    """Runs end both inside a span and at its edge, and the run of row 1 covers several spans."""
    cotangent, operands, options = draw_gradient_call(mode, dtype, 9, mode == "mean", width)
    forced = tiled(implementation, span=6, rows_in_flight=2)
    sparse = jao.embedding_bag_sparse_grad(cotangent, *operands, **options, implementation=forced)
    dense, _ = oracle.gradients(cotangent, *operands, **options)
    assert_sparse_equals_dense(sparse, dense, *operands[1:])
