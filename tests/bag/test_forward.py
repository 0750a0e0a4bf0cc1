"""The bag's forward pass, against float64 loops and the literals of CANN's rules."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.bag import oracle as bag_oracle
from tests.support import (
    CPU_KERNEL,
    EVERY_AND_CPU,
    GPU_KERNELS,
    TPU_KERNELS,
    XLA_AND_CPU,
    assert_matches,
    cpu_kernels,
    on_cpu_only,
    spec,
    tiled,
    upstream_cases,
)

pytestmark = pytest.mark.usefixtures("no_races")

MODES = ["sum", "mean", "max"]
TREE = pytest.param(tiled("xla", strategy="tree", group=2), id="xla-tree")  # what accelerators get
SCATTER = pytest.param(tiled("xla", strategy="scatter", group=2, chunk=3), id="xla-small-chunks")
EVERY_FORM = [*EVERY_AND_CPU, TREE]


def assert_like_oracle(weight, indices, offsets=None, *, implementation, absolute=2e-5, **options):
    got = jao.embedding_bag_with_aux(
        weight, indices, offsets, implementation=implementation, **options
    )
    options.pop("scale_grad_by_freq", None)
    with np.errstate(invalid="ignore", over="ignore"):
        y, *integers = bag_oracle.forward(weight, indices, offsets, **options)
        y = y.astype(weight.dtype)
    assert_matches(got.y, y, EXACT if options["mode"] == "max" else Tolerance(1, absolute))
    assert_matches(got[1:], [x.astype(got.bag_size.dtype) for x in integers])
    return got


def widen(columns, width=128):
    """The columns repeated to a width that the kernels take."""
    return np.tile(columns, (1, width))[:, :width]


def draw(lengths, rows, width, dtype=np.float32, seed=0):
    """A table, indices that use every row if there are enough, and B + 1 bounds."""
    rng = np.random.default_rng(seed)
    indices = rng.permutation(np.arange(sum(lengths), dtype=np.int32) % rows)
    table = rng.standard_normal((rows, width)).astype(dtype)
    return table, indices, np.cumsum([0, *lengths], dtype=np.int32)


@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("sum", [7, 15]), ("mean", [np.float32(7) / 3, 5]), ("max", [3, 8])],
)
def test_worked_example(implementation, mode, expected):
    weight = widen(np.float32([[1, 8], [3, 2], [3, 5], [-1, -4], [7, 0]]))
    y, offset2bag, bag_size, max_indices = jao.embedding_bag_with_aux(
        weight,
        [2, 1, 0, 4, 4, 3],
        [0, 3, 3, 5],
        mode=mode,
        padding_idx=4,
        implementation=implementation,
    )
    assert_matches(y, widen(np.float32([expected, [0, 0], [0, 0], [-1, -4]])))
    assert offset2bag.tolist() == [0, 0, 0, 2, 2, 3]
    assert bag_size.tolist() == [3, 0, 0, 1]
    if mode == "max":
        assert_matches(max_indices, widen(np.int32([[2, 0], [-1, -1], [-1, -1], [3, 3]])))
    else:
        assert max_indices.shape == (0,)


@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 0, 1, -1])
def test_padding_and_last_offset_are_independent(implementation, include_last_offset, padding_idx):
    """Upstream once read one attribute for the other, which dropped row 0 or row 1."""
    table, indices, bounds = draw([4, 0, 5], rows=3, width=128)
    assert_like_oracle(
        table,
        indices,
        bounds if include_last_offset else bounds[:-1],
        mode="mean",
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        implementation=implementation,
    )


@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
@pytest.mark.parametrize("mode", MODES)
def test_wide_rows_with_last_offset(implementation, mode):
    """Upstream crashed here, and later wrote the extra bag size wrongly."""
    table, indices, bounds = draw([0, 6, 1, 0], rows=5, width=1280)
    got = assert_like_oracle(
        table, indices, bounds, mode=mode, include_last_offset=True, implementation=implementation
    )
    assert got.bag_size.tolist() == [0, 6, 1, 0, 0]


@pytest.mark.parametrize("implementation", EVERY_FORM)
@pytest.mark.parametrize("mode", MODES)
def test_padding_contributes_nothing_even_if_not_finite(implementation, mode):
    table = widen(np.float32([[np.nan, np.inf], [-2, -3]]), 256)
    indices = np.int32([[0, 0], [0, 1], [1, 0]])
    scales = np.where(indices == 0, np.inf, 1).astype(np.float32) if mode == "sum" else None
    y = jao.embedding_bag(
        table,
        indices,
        mode=mode,
        padding_idx=0,
        per_sample_weights=scales,
        implementation=implementation,
    )
    assert_matches(y, widen(np.float32([[0, 0], [-2, -3], [-2, -3]]), 256))


@pytest.mark.parametrize("implementation", EVERY_FORM)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_max_is_exact_for_every_order_of_special_values(implementation, dtype):
    """Ties go to the earliest, only a first NaN stays, and subnormals are not zero."""
    values = [np.nan, -np.inf, -1e-39, -0.0, 0.0, 1e-39, 2e-39, np.inf]
    table = np.array(list(itertools.product(values, repeat=3))).T.astype(dtype)
    indices, offsets = np.int32([0, 1, 2, 2, 2, 2, 1, 1, 1, 1, 0, 2]), np.int32([0, 3])
    got = assert_like_oracle(table, indices, offsets, mode="max", implementation=implementation)
    if implementation in ("xla", "pallas_cpu"):
        # With no max_indices to find, a zero's sign takes another route.
        y = jao.embedding_bag(table, indices, offsets, mode="max", implementation=implementation)
        assert_matches(y, got.y)


@pytest.mark.parametrize("implementation", ["reference", "xla", TREE, *GPU_KERNELS, CPU_KERNEL])
def test_sums_run_in_float32(implementation):
    bag = functools.partial(jao.embedding_bag, implementation=implementation)
    big = np.full((1, 64), 60000, np.float16)
    assert_matches(bag(big, [[0, 0]], mode="mean"), big)
    ones = np.ones((1, 64), jnp.bfloat16)
    assert_matches(bag(ones, np.zeros(300, int), [0], mode="sum"), np.full_like(ones, 300))


@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (8,)])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_sums_start_at_plus_zero(shape, implementation):
    y = jao.embedding_bag(
        np.float32([[-0.0]]), np.zeros(shape, int), [0], mode="sum", implementation=implementation
    )
    assert_matches(y, np.float32([[0.0]]))


@pytest.mark.parametrize("implementation", ["reference", "xla", *GPU_KERNELS, CPU_KERNEL])
def test_mean_divides_and_does_not_multiply_by_a_reciprocal(implementation):
    table = np.arange(256, dtype=np.float32).reshape(2, 128)
    y = jao.embedding_bag(table, [0, 1, 1, 0, 1, 1, 1], [0, 7], implementation=implementation)
    assert_matches(y[0], (2 * table[0] + 5 * table[1]) / np.float32(7))


@pytest.mark.parametrize("implementation", ["xla", TREE, SCATTER, CPU_KERNEL])
@pytest.mark.parametrize("mode", MODES)
def test_long_and_uneven_bags(implementation, mode):
    table, indices, bounds = draw([0, 513, 7, 8, 9, 0, 1025, 16, 17, 128, 129, 0], 300, 33)
    assert_like_oracle(
        table,
        indices,
        bounds[:-1],
        mode=mode,
        padding_idx=7,
        absolute=3e-4,
        implementation=implementation,
    )


@pytest.mark.parametrize(("length", "mode"), [(8, "max"), (9, "sum"), (24, "max"), (1025, "mean")])
def test_2d_lengths_around_the_group_size(length, mode):
    table, indices, _ = draw([length] * 3, 50, 65)
    assert_like_oracle(table, indices.reshape(3, -1), mode=mode, implementation="xla")


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize(
    ("mode", "width", "dtype"),
    [
        ("sum", 64, np.float32),
        ("max", 192, np.float16),
        ("mean", 2048, jnp.bfloat16),
        ("max", 16, np.float32),
        ("sum", 32, jnp.bfloat16),
    ],
)
def test_gpu_kernel_around_its_rows_in_flight(implementation, mode, width, dtype):
    table, indices, bounds = draw([0, 1, 2, 3, 4, 6, 7, 0], 10, width, dtype)
    scales = np.linspace(-1, 1, indices.size).astype(dtype) if mode == "sum" else None
    assert_like_oracle(
        table,
        indices,
        bounds[:-1],
        mode=mode,
        padding_idx=2,
        per_sample_weights=scales,
        implementation=tiled(implementation, rows_in_flight=3),
    )


@pytest.mark.parametrize(
    ("mode", "rows", "dtype"),
    [("sum", 10, np.float32), ("max", 19, jnp.bfloat16), ("mean", 16, jnp.bfloat16)],
)
@pytest.mark.parametrize("implementation", TPU_KERNELS)
def test_tpu_kernel_across_blocks_windows_and_its_ring(implementation, mode, rows, dtype):
    lengths = [0, 1, 3, 4, 5, 0, 9, 1, *[0] * 8, 2, 17, 0]
    table, indices, bounds = draw(lengths, rows, 128, dtype)
    scales = np.linspace(-1, 1, indices.size).astype(dtype) if mode == "sum" else None
    small = {"bags_per_block": 8, "window": 4} if implementation == "interpret_tpu" else {}
    assert_like_oracle(
        table,
        indices,
        bounds[:-1],
        mode=mode,
        padding_idx=2,
        per_sample_weights=scales,
        implementation=tiled(implementation, rows_in_flight=4, **small),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("implementation", ["xla", SCATTER, CPU_KERNEL])
@hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    cuts=st.lists(st.integers(0, 40), min_size=5, max_size=5),
    indices=st.lists(st.integers(0, 5), min_size=40, max_size=40),
)
def test_any_offsets_and_tail(implementation, mode, cuts, indices):
    table = draw([], 6, 3)[0].round()  # with many ties
    assert_like_oracle(
        table,
        np.int32(indices),
        np.int32([0, *sorted(cuts)]),
        mode=mode,
        include_last_offset=True,
        padding_idx=1,
        implementation=implementation,
    )


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize(
    ("table", "indices", "offsets", "last"),
    [
        ((3, 2), (0,), [0, 0], False),
        ((3, 2), (2, 0), None, False),
        ((3, 2), (0, 4), None, False),
        ((3, 2), (4,), [], False),
        ((3, 2), (4,), [0], True),
        ((3, 0), (4,), [0, 1], False),
        ((0, 2), (0,), [0], False),
    ],
)
def test_empty_extents(implementation, table, indices, offsets, last):
    assert_like_oracle(
        np.ones(table, np.float32),
        np.zeros(indices, np.int32),
        offsets,
        mode="max",
        include_last_offset=last,
        implementation=implementation,
    )


@pytest.mark.parametrize("implementation", EVERY_FORM)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_traced_bad_values_spoil_only_their_bag(implementation, mode):
    table = draw([], 4, 128)[0]
    options = {"mode": mode, "implementation": implementation}
    bag = jax.jit(functools.partial(jao.embedding_bag_with_aux, **options))
    got = bag(table, np.int32([1, 4, 2, -1, 3, 2**31 - 1]), np.int32([0, 2, 3, 4, 5]))
    nan = np.full(128, np.nan, np.float32)
    assert_matches(got.y, np.stack([nan, table[2], nan, table[3], nan]))
    assert (got.max_indices[::2] == -1).all()

    got = bag(table, np.int32([0, 1, 2, 3, 0, 1]), np.int32([-5, 1, 0, 2, 99]))
    assert got.bag_size.tolist() == [1, 0, 1, 4, 0]
    assert_matches(got.y[:3], np.stack([table[0], 0 * table[0] + 0.0, table[1]]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_64_bit_mode(mode, implementation):
    table, indices, bounds = draw([3, 0, 11], 5, 3, np.float64)
    got = assert_like_oracle(
        table,
        indices,
        bounds[:-1].astype(np.int64),
        mode=mode,
        absolute=1e-14,
        implementation=implementation,
    )
    assert [x.dtype for x in got] == [np.float64, np.int64, np.int64, np.int64]
    assert jao.embedding_bag_with_aux(table, indices, bounds[:-1]).bag_size.dtype == np.int32
    wrapping = jax.jit(jao.embedding_bag)(table, np.int64([[2**32], [0]]))
    assert_matches(wrapping, np.stack([table[0] * np.nan, table[0]]))


@pytest.mark.parametrize("implementation", [*GPU_KERNELS, *TPU_KERNELS])
@pytest.mark.usefixtures("x64")
def test_kernels_in_64_bit_mode(implementation):
    table, indices, bounds = draw([3, 0, 2], 5, 128)
    assert_like_oracle(table, indices, bounds[:-1], mode="max", implementation=implementation)
    with pytest.raises(jao.UnsupportedError, match="no float64 arithmetic"):
        jao.embedding_bag(table.astype(np.float64), [[0]], implementation=implementation)


@on_cpu_only
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("lists", [[(131072,), (4096,)], [(4096, 32)]], ids=["ragged", "2-D"])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_temporaries_stay_small_at_a_real_size(dtype, mode, lists, implementation):
    bag = jax.jit(functools.partial(jao.embedding_bag, mode=mode, implementation=implementation))
    program = bag.lower(spec((500_000, 128), dtype), *(spec(x, jnp.int32) for x in lists)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16e6


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_a_few_rows_of_a_large_table(mode, implementation):
    table, indices, bounds = draw([3, 0, 11, 1], 5000, 128, jnp.bfloat16)
    indices, options = 4999 - indices % 4, {"mode": mode, "padding_idx": 4998}
    options["implementation"] = implementation
    assert_like_oracle(table, indices, bounds[:-1], **options)
    y = jax.jit(functools.partial(jao.embedding_bag, **options))(table, np.int32([[5000], [7]]))
    assert_matches(y, np.stack([np.full(128, np.nan, table.dtype), table[7]]))


@on_cpu_only
@pytest.mark.parametrize("lists", [[(6,), (2,)], [(2, 3)], [(1, 40)]], ids=str)
@cpu_kernels
def test_a_few_rows_of_a_computed_table_do_not_store_it(lists):
    bag = jax.jit(lambda tables, *lists: jao.embedding_bag(tables[1].astype(jnp.float32), *lists))
    operands = spec((2, 250_000, 64), jnp.float16), *(spec(x, jnp.int32) for x in lists)
    assert bag.lower(*operands).compile().memory_analysis().temp_size_in_bytes < 1e6


@pytest.mark.slow
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_rows_past_2_to_the_31_elements(implementation):
    rows = 2**24 + 8
    table = jax.jit(
        lambda: (
            jnp.zeros((rows, 128), jnp.float16)
            .at[-3:]
            .set(jnp.arange(3.0)[:, None].astype(jnp.float16) + 1)
        )
    )()
    y = jao.embedding_bag(
        table, [rows - 1, 0, rows - 2, rows - 3], [0, 3], mode="sum", implementation=implementation
    )
    assert_matches(y, np.float16([[5] * 128, [1] * 128]))


def _upstream_array(rng, described):
    dtype = jnp.dtype(described["dtype"])
    low, high = map(float, described["range"])
    if jnp.issubdtype(dtype, jnp.integer):
        high = min(high, np.iinfo(dtype).max)
        return rng.integers(low, high, described["shape"], endpoint=True).astype(dtype)
    if low == high:
        return np.full(described["shape"], low, dtype)
    return rng.uniform(low, high, described["shape"]).astype(dtype)


@pytest.mark.parametrize("case", upstream_cases("embedding_bag_cases.json"))
@pytest.mark.thorough
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_upstream_case(case, implementation):
    rng = np.random.default_rng(0)
    weight, indices, offsets, scales = (
        case[name] and _upstream_array(rng, case[name])
        for name in ("weight", "indices", "offsets", "per_sample_weights")
    )
    include_last_offset = case["include_last_offset"] and offsets.size > 1
    if indices.ndim == 1:
        offsets.sort()
        offsets[0] = 0
        if include_last_offset:
            if indices.size > np.iinfo(offsets.dtype).max:
                offsets = offsets.astype(np.int32)
            offsets[-1] = indices.size
    longest = np.diff([*offsets, indices.size]).max() if indices.ndim == 1 else indices.shape[1]
    if implementation == "pallas_cpu" and 0 in (weight.size, indices.size, offsets.size):
        implementation = None  # the kernel declines empty work
    assert_like_oracle(
        weight,
        indices,
        offsets,
        mode=case["mode"],
        per_sample_weights=scales,
        include_last_offset=include_last_offset,
        padding_idx=case["padding_idx"],
        scale_grad_by_freq=case["scale_grad_by_freq"],
        absolute=1e-6 * longest * float(np.abs(weight.astype(np.float32)).max()),
        implementation=implementation,
    )
