"""The bag's CPU kernels across their tilings, against float64 loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.gradients import DENSE_GRADIENT
from jax_ascend_ops.bag.row_wise import SCALES_GRADIENT
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.pallas.backends.cpu import launch
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle as bag_oracle
from tests.bag.test_forward import assert_like_oracle, draw
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels

F32, F16, BF16, F64 = np.float32, np.float16, jnp.bfloat16, np.float64
CLOSE = Tolerance(ulps=1, absolute=2e-5)
SMALL_FORWARD = tiled("pallas_cpu", segment=8, settle_rows=3, bags_per_block=3, threads=4)
SMALL_GRADIENT = tiled(
    "pallas_cpu", digit_bits=2, positions_per_block=7, rows_per_block=3, settle_rows=3, threads=4
)
LENGTHS = [0, 1, 3, 4, 7, 8, 9, 0, 0, 16, 17, 2, 41, 8, 0]
# Widths of one lane, of two overlapping halves, of whole tiles and of overlapping tiles.
SETTINGS = [
    ("sum", F32, 1),
    ("mean", F32, 3),
    ("max", F32, 65),
    ("sum", F16, 100),
    ("mean", BF16, 129),
    ("max", F16, 16),
    ("sum", BF16, 256),
    ("mean", F16, 128),
    ("max", BF16, 7),
    ("sum", F64, 70),
    ("mean", F64, 2),
    ("max", F64, 33),
    ("sum", F32, 1000),
]
every_setting = pytest.mark.parametrize(
    ("mode", "dtype", "width"), SETTINGS, ids=lambda x: getattr(x, "__name__", None)
)


def draw_case(mode, dtype, width, rows=23):
    """Ragged bags with padding, ties and a tail after the last; weighted if they are summed."""
    table, indices, bounds = draw([*LENGTHS, 5], rows, width, dtype)
    scales = np.linspace(-1, 1, indices.size).astype(dtype) if mode == "sum" else None
    options = {"mode": mode, "padding_idx": 2, "include_last_offset": True}
    table = table.astype(F64).round(1).astype(dtype)
    return (table, indices, bounds[:-1]), options | {"per_sample_weights": scales}


@every_setting
def test_forward(mode, dtype, width):
    operands, options = draw_case(mode, dtype, width)
    absolute = 1e-13 if dtype == F64 else 2e-5
    with jax.enable_x64(dtype == F64):
        assert_like_oracle(*operands, **options, absolute=absolute, implementation=SMALL_FORWARD)


@pytest.mark.parametrize(("mode", "length"), [("sum", 3), ("mean", 7), ("max", 8), ("max", 27)])
def test_2d_bags_that_are_short_long_and_in_segments(mode, length):
    table, indices, _ = draw([length] * 5, 11, 20)
    assert_like_oracle(table, indices.reshape(5, -1), mode=mode, implementation=SMALL_FORWARD)


def test_a_nan_wins_only_in_the_first_kept_row_of_a_bag_in_segments():
    table = F32([[9, 9], [np.nan, 1], [3, np.nan], [4, 5]])
    bags = [[0] * 19 + [1, 3], [3] * 8 + [1] + [0] * 7 + [2, 3], [2] + [0] * 7 + [1, 3], [0] * 30]
    indices, offsets = np.concatenate(bags), np.cumsum([0, *map(len, bags[:-1])])
    options = {"mode": "max", "padding_idx": 0, "implementation": SMALL_FORWARD}
    got = assert_like_oracle(table, indices, offsets, **options)
    assert_matches(got.y, F32([[np.nan, 5], [4, 5], [4, np.nan], [0, 0]]))


def test_a_bags_sum_does_not_depend_on_where_it_stands():
    table, indices, _ = draw([61], 61, 8)
    sums = [
        jao.embedding_bag(
            table, np.roll(np.pad(indices, (0, 9)), n), [0, n, n + 61], implementation=SMALL_FORWARD
        )[1]
        for n in range(9)
    ]
    assert len({np.asarray(each).tobytes() for each in sums}) == 1


@pytest.mark.parametrize(("mode", "dtype"), [("sum", F32), ("max", BF16)])
def test_a_few_rows_of_a_computed_table_are_gathered_first(mode, dtype):
    (table, indices, offsets), options = draw_case(mode, dtype, 20, rows=500)
    indices[1] = 500  # in the third bag

    def bag(tables, indices):
        return jao.embedding_bag(tables[1], indices, offsets, **options)

    operands = np.stack([-table, table]), indices
    assert jao.explain(bag, *operands)[0].tiling.strategy == "gathered"
    assert jao.explain(jao.embedding_bag, table, indices, offsets)[0].tiling.strategy != "gathered"
    spoiled = np.pad(table.astype(F64), ((0, 1), (0, 0)), constant_values=np.nan)
    expected = bag_oracle.forward(spoiled, indices, offsets, **options)[0]
    assert_matches(jax.jit(bag)(*operands), expected.astype(dtype), CLOSE)


def gradients(cotangent, table, indices, offsets, scales, *, request, **options):
    """The three gradient kernels, with a tiling that `jax.grad` would not pass on."""
    sparse = jao.embedding_bag_sparse_grad(
        cotangent,
        table,
        indices,
        offsets,
        per_sample_weights=scales,
        **options,
        implementation=request,
    )
    last, kernel = options.pop("include_last_offset"), Request("pallas_cpu")
    bags = Bags.of(indices, offsets, scales, include_last_offset=last, request=kernel)
    dense = compute(
        DENSE_GRADIENT, request, cotangent, *bags, None, table_rows=len(table), **options
    )
    dots = tiled("pallas_cpu", positions_per_block=7, threads=4)
    operands = table, bags.indices, bags.bounds, cotangent
    return (
        sparse,
        dense,
        compute(SCALES_GRADIENT, dots, *operands, padding_idx=options["padding_idx"]),
    )


def assert_sparse_is(sparse, dense, indices, adds, tolerance):
    """`adds` marks the positions that are in a bag and name a row."""
    firsts = np.flatnonzero(adds)[np.unique(indices[adds], return_index=True)[1]]
    rows = np.full(indices.size, len(dense), np.int32)
    rows[firsts] = indices[firsts]
    assert_matches(sparse[0], rows)
    assert_matches(
        sparse[1], np.pad(dense, ((0, 1), (0, 0)))[rows].astype(sparse[1].dtype), tolerance
    )


@pytest.mark.parametrize(
    ("mode", "dtype", "width"),
    [each for each in SETTINGS if each[0] != "max"],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_gradients_of_sums_and_means(mode, dtype, width):
    (table, indices, offsets), options = draw_case(mode, dtype, width, rows=16 + width % 2)
    indices[indices % 5 == 3] = 1  # a row with many terms, and some with none
    options["scale_grad_by_freq"] = width % 3 == 1
    cotangent = np.random.default_rng(1).standard_normal((len(LENGTHS), width)).astype(dtype)
    expected = bag_oracle.gradients(cotangent, table, indices, offsets, **options)
    scales = options.pop("per_sample_weights")
    with jax.enable_x64(dtype == F64):
        run = jax.jit(functools.partial(gradients, request=SMALL_GRADIENT, **options))
        sparse, dense, dots = jax.device_get(run(cotangent, table, indices, offsets, scales))
    close = Tolerance(absolute=1e-13) if dtype == F64 else CLOSE
    adds = (indices != 2) & (np.arange(indices.size) < offsets[-1])
    assert_sparse_is(sparse, expected[0], indices, adds, close)
    assert_matches((dense, dots), tuple(x.astype(dtype) for x in expected), close)


@pytest.mark.parametrize(("dtype", "width"), [(F32, 65), (BF16, 200), (F64, 5)])
def test_gradients_of_maxima(dtype, width):
    (table, indices, offsets), options = draw_case("max", dtype, width)
    cotangent = np.random.default_rng(1).standard_normal((len(LENGTHS), width)).astype(dtype)
    expected = bag_oracle.gradients(cotangent, table, indices, offsets, **options)[0]
    options |= {"indices": indices, "offsets": offsets, "implementation": "pallas_cpu"}
    with jax.enable_x64(dtype == F64):
        (dense,) = jax.vjp(functools.partial(jao.embedding_bag, **options), table)[1](cotangent)
        sparse = jao.embedding_bag_sparse_grad(cotangent, table, **options)
    assert_matches(dense, expected.astype(dtype), CLOSE)
    adds = (indices != 2) & (np.arange(indices.size) < offsets[-1])
    assert_sparse_is(sparse, expected, indices, adds, CLOSE)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_wild_traced_indices_and_offsets_never_reach_memory(monkeypatch, mode):
    monkeypatch.setattr(launch.settings, "checked", True)
    options = {"mode": mode, "padding_idx": 2, "include_last_offset": mode == "mean"}
    table, rng = draw([], 9, 24)[0], np.random.default_rng(0)
    cotangent = rng.standard_normal((5, 24), F32)

    @jax.jit
    def run(indices, offsets):
        y = jao.embedding_bag(table, indices, offsets, **options, implementation=SMALL_FORWARD)
        operands = cotangent, table, indices, offsets, None
        return y, *gradients(*operands, request=SMALL_GRADIENT, scale_grad_by_freq=False, **options)

    def some_wild(values, share):
        wild = rng.choice([-(2**31), -9, -1, 9, 10, 61, 2**30, 2**31 - 1], values.shape)
        return np.int32(np.where(rng.random(values.shape) < share, wild, values))

    for _ in range(100):
        indices = some_wild(rng.integers(0, 9, 60), rng.choice([0.02, 0.5]))
        offsets = some_wild(np.sort(rng.integers(0, 60, 5 + (mode == "mean"))), 0.3)
        y, sparse, dense, dots = run(indices, offsets)
        # As the oracle sees them: clamped offsets, and a tenth row of NaN for all bad indices.
        clamped = np.maximum.accumulate(offsets.clip(0, 60))
        lists = np.where((indices < 0) | (indices > 8), 9, indices), clamped
        spoiled = np.pad(table, ((0, 1), (0, 0)), constant_values=np.nan)
        assert_matches(y, F32(bag_oracle.forward(spoiled, *lists, **options)[0]), CLOSE)
        expected = bag_oracle.gradients(cotangent, np.nan_to_num(spoiled), *lists, **options)
        assert_matches((dense, dots), (F32(expected[0][:9]), F32(expected[1])), CLOSE)
        assert_matches(jnp.zeros((9, 24)).at[sparse[0]].set(sparse[1], mode="drop"), dense)


def test_a_table_of_nearly_2_to_the_30_rows_needs_no_scratch_of_its_size():
    rows, indices = 2**30 - 1, np.int32([[2**30 - 2, 5, 2**29], [5, 2**30 - 2, 0]])

    def sparse(cotangent, indices):
        table = jnp.zeros((rows, 2))  # only its shape is used
        return jao.embedding_bag_sparse_grad(cotangent, table, indices, mode="sum")

    operands = F32([[1, 2], [10, 20]]), indices
    program = jax.jit(sparse).lower(*operands).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10_000
    touched, values = program(*operands)
    assert touched.tolist() == [2**30 - 2, 5, 2**29, rows, rows, 0]
    assert values[:, 0].tolist() == [11, 11, 1, 0, 0, 10]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_dense_gradients_scratch_follows_the_indices(dtype):
    def gradient(cotangent, table, indices):
        return jax.vjp(lambda table: jao.embedding_bag(table, indices), table)[1](cotangent)

    operands = spec((4096, 16), dtype), spec((50_000_000, 16), dtype), spec((4096, 32), jnp.int32)
    memory = jax.jit(gradient).lower(*operands).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * 4096 * 32


def test_a_named_kernel_serves_all_gradients():
    def loss(table, scales):
        options = {"mode": "sum", "per_sample_weights": scales, "implementation": "pallas_cpu"}
        return jao.embedding_bag(table, np.int32([[0, 1]]), **options).sum()

    jao.use_cpu_kernels(False)
    try:
        calls = jao.explain(jax.grad(loss, (0, 1)), spec((3, 4)), spec((1, 2)))
    finally:
        jao.use_cpu_kernels(True)
    assert [call.implementation for call in calls] == ["pallas_cpu"] * 3
