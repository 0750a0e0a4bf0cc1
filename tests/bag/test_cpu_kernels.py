"""The bag's CPU kernels across their tilings, against float64 loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.bag import operator
from jax_ascend_ops.bag.options import Options
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.pallas.backends.cpu import launch
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle
from tests.bag.support import (
    CLOSE,
    assert_like_oracle,
    assert_sparse_equals_dense,
    draw_bags,
    each_thorough,
    pull_back,
    strategies,
    weights_if_sum,
)
from tests.sampling import sample_cases
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels

F32, F16, BF16, F64 = np.float32, np.float16, jnp.bfloat16, np.float64
SMALL_FORWARD = tiled("pallas_cpu", segment=8, compensate_every=3, bags_per_block=3, threads=4)
SMALL_GRADIENT = tiled(
    "pallas_cpu",
    digit_bits=2,
    positions_per_block=7,
    rows_per_block=3,
    compensate_every=3,
    threads=4,
)
SMALL_WEIGHTS_GRADIENT = tiled("pallas_cpu", positions_per_block=7, threads=4)
LENGTHS = [0, 1, 3, 4, 7, 8, 9, 0, 0, 16, 17, 2, 41, 8, 0]
# The widths give one lane, two overlapping halves, whole tiles and overlapping tiles.
DTYPES_AND_WIDTHS = [
    (F32, 1),
    (F32, 3),
    (F32, 65),
    (F32, 1000),
    (F16, 16),
    (F16, 100),
    (F16, 128),
    (BF16, 7),
    (BF16, 129),
    (BF16, 256),
    (F64, 2),
    (F64, 70),
]


def draw_call(mode, dtype, width, rows=23):
    """Ragged bags with padding, ties, and indices after the last bag. Sums have weights."""
    table, indices, bounds = draw_bags([*LENGTHS, 5], rows, width, dtype)
    options = {"mode": mode, "padding_idx": 2, "include_last_offset": True}
    options["per_sample_weights"] = weights_if_sum(mode, indices.size, dtype)
    return (table.astype(F64).round(1).astype(dtype), indices, bounds[:-1]), options


def draw_cotangent(dtype, width):
    return np.random.default_rng(1).standard_normal((len(LENGTHS), width)).astype(dtype)


@pytest.mark.parametrize("mode", ["sum", *each_thorough("mean"), "max"])
@sample_cases(2, ("dtype", "width"), DTYPES_AND_WIDTHS)
def test_forward(mode, dtype, width):
    operands, options = draw_call(mode, dtype, width)
    absolute = 1e-13 if dtype == F64 else 2e-5
    with jax.enable_x64(dtype == F64):
        assert_like_oracle(*operands, **options, absolute=absolute, implementation=SMALL_FORWARD)


@pytest.mark.thorough
@pytest.mark.parametrize(("mode", "length"), [("sum", 3), ("mean", 7), ("max", 8), ("max", 27)])
def test_2d_bags_that_are_short_long_or_in_segments(mode, length):
    table, indices, _ = draw_bags([length] * 5, 11, 20)
    assert_like_oracle(table, indices.reshape(5, -1), mode=mode, implementation=SMALL_FORWARD)


def test_a_nan_is_kept_only_from_the_first_row_of_a_bag_in_segments():
    table = F32([[9, 9], [np.nan, 1], [3, np.nan], [4, 5]])
    bags = [[0] * 19 + [1, 3], [3] * 8 + [1] + [0] * 7 + [2, 3], [2] + [0] * 7 + [1, 3], [0] * 30]
    indices, offsets = np.concatenate(bags), np.cumsum([0, *map(len, bags[:-1])])
    options = {"mode": "max", "padding_idx": 0, "implementation": SMALL_FORWARD}
    got = assert_like_oracle(table, indices, offsets, **options)
    assert_matches(got.y, F32([[np.nan, 5], [4, 5], [4, np.nan], [0, 0]]))


def test_a_bags_result_does_not_depend_on_where_it_starts():
    table, indices, _ = draw_bags([61], 61, 8)
    results = set()
    for start in range(9):
        shifted, offsets = np.pad(indices, (start, 9 - start)), [0, start, start + 61]
        y = jao.embedding_bag(table, shifted, offsets, implementation=SMALL_FORWARD)
        results.add(np.asarray(y)[1].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("mode", "dtype"), [("sum", F32), *each_thorough(pytest.param("max", BF16))]
)
def test_a_few_rows_of_a_computed_table_are_gathered_first(mode, dtype):
    (table, indices, offsets), options = draw_call(mode, dtype, 20, rows=500)
    indices[1] = 500  # an invalid index in the third bag

    def bag(tables, indices):
        return jao.embedding_bag(tables[1], indices, offsets, **options)

    operands = np.stack([-table, table]), indices
    assert strategies(bag, *operands) == {"embedding_bag": "gathered"}
    assert strategies(jao.embedding_bag, table, indices, offsets) == {"embedding_bag": "direct"}
    with_nan_row = np.pad(table.astype(F64), ((0, 1), (0, 0)), constant_values=np.nan)
    expected = oracle.forward(with_nan_row, indices, offsets, **options)[0]
    assert_matches(jax.jit(bag)(*operands), expected.astype(dtype), CLOSE)


def run_gradient_kernels(cotangent, table, indices, offsets, weights, **options):
    """The sparse, dense and weights' gradients with small tilings, which `jax.grad` cannot set."""
    sparse = jao.embedding_bag_sparse_grad(
        cotangent,
        table,
        indices,
        offsets,
        per_sample_weights=weights,
        **options,
        implementation=SMALL_GRADIENT,
    )
    bags = operator.make_bags(indices, offsets, weights, Options(**options), Request("pallas_cpu"))
    del options["include_last_offset"]
    dense = compute(
        operator.DENSE_GRADIENT,
        SMALL_GRADIENT,
        cotangent,
        bags,
        None,
        table_rows=len(table),
        **options,
    )
    d_weights = compute(
        operator.WEIGHTS_GRADIENT,
        SMALL_WEIGHTS_GRADIENT,
        table,
        bags._replace(weights=None),
        cotangent,
        padding_idx=options["padding_idx"],
    )
    return sparse, dense, d_weights


@pytest.mark.parametrize(
    ("mode", "by_frequency"),
    [
        ("sum", True),
        *each_thorough(
            pytest.param("sum", False), pytest.param("mean", False), pytest.param("mean", True)
        ),
    ],
)
@sample_cases(1, ("dtype", "width"), [(F32, 1), (F32, 300), (F16, 100), (BF16, 129), (F64, 70)])
def test_gradients_of_sums_and_means(mode, by_frequency, dtype, width):
    (table, indices, offsets), options = draw_call(mode, dtype, width, rows=16 + width % 2)
    indices[indices % 5 == 3] = 1  # Now one row has many terms, and some have none.
    options["scale_grad_by_freq"] = by_frequency
    cotangent = draw_cotangent(dtype, width)
    expected = oracle.gradients(cotangent, table, indices, offsets, **options)
    weights = options.pop("per_sample_weights")
    with jax.enable_x64(dtype == F64):
        run = jax.jit(functools.partial(run_gradient_kernels, **options))
        sparse, dense, d_weights = jax.device_get(run(cotangent, table, indices, offsets, weights))
    close = Tolerance(absolute=1e-13) if dtype == F64 else CLOSE
    assert_sparse_equals_dense(sparse, expected[0], indices, offsets, close)
    assert_matches((dense, d_weights), tuple(x.astype(dtype) for x in expected), close)


@pytest.mark.thorough
@sample_cases(1, ("dtype", "width"), [(F32, 65), (BF16, 200), (F64, 5)])
def test_gradients_of_maxima(dtype, width):
    operands, options = draw_call("max", dtype, width)
    cotangent = draw_cotangent(dtype, width)
    expected, _ = oracle.gradients(cotangent, *operands, **options)
    options["implementation"] = "pallas_cpu"
    with jax.enable_x64(dtype == F64):
        dense, _ = pull_back(cotangent, *operands, **options)
        sparse = jax.device_get(jao.embedding_bag_sparse_grad(cotangent, *operands, **options))
    assert_matches(dense, expected.astype(dtype), CLOSE)
    assert_sparse_equals_dense(sparse, expected, *operands[1:])


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_invalid_traced_indices_and_offsets_are_never_used_as_addresses(monkeypatch, mode):
    monkeypatch.setattr(launch.settings, "checked", True)
    options = {"mode": mode, "padding_idx": 2, "include_last_offset": mode == "mean"}
    table, rng = draw_bags([], 9, 24)[0], np.random.default_rng(0)
    cotangent = rng.standard_normal((5, 24), F32)

    @jax.jit
    def run(indices, offsets):
        y = jao.embedding_bag(table, indices, offsets, **options, implementation=SMALL_FORWARD)
        operands = cotangent, table, indices, offsets, None
        return y, *run_gradient_kernels(*operands, scale_grad_by_freq=False, **options)

    def corrupt(values, fraction):
        extremes = rng.choice([-(2**31), -9, -1, 9, 10, 61, 2**30, 2**31 - 1], values.shape)
        return np.int32(np.where(rng.random(values.shape) < fraction, extremes, values))

    for _ in range(100):
        indices = corrupt(rng.integers(0, 9, 60), rng.choice([0.02, 0.5]))
        offsets = corrupt(np.sort(rng.integers(0, 60, 5 + (mode == "mean"))), 0.3)
        y, (rows, values), dense, d_weights = jax.device_get(run(indices, offsets))
        # The oracle gets clamped offsets, and an extra row of NaN for all invalid indices.
        clamped = np.maximum.accumulate(offsets.clip(0, 60))
        bags = np.where((indices < 0) | (indices > 8), 9, indices), clamped
        with_nan_row = np.pad(table, ((0, 1), (0, 0)), constant_values=np.nan)
        assert_matches(y, F32(oracle.forward(with_nan_row, *bags, **options)[0]), CLOSE)
        expected = oracle.gradients(cotangent, np.nan_to_num(with_nan_row), *bags, **options)
        assert_matches((dense, d_weights), (F32(expected[0][:9]), F32(expected[1])), CLOSE)
        scattered = np.zeros((10, 24), F32)
        scattered[rows] = values
        assert_matches(scattered[:9], dense)


def test_naming_the_cpu_kernel_also_selects_it_for_both_gradients():
    def loss(table, weights):
        options = {"mode": "sum", "per_sample_weights": weights, "implementation": "pallas_cpu"}
        return jao.embedding_bag(table, np.int32([[0, 1]]), **options).sum()

    jao.use_cpu_kernels(False)
    try:
        calls = jao.explain(jax.grad(loss, (0, 1)), spec((3, 4)), spec((1, 2)))
    finally:
        jao.use_cpu_kernels(True)
    assert [call.implementation for call in calls] == ["pallas_cpu"] * 3
