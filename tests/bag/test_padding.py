"""`pad_bags`."""

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.support import assert_matches

BAGS = [[], [3, 1], [2], [], [0, 0, 4], [1]]
WEIGHTS = [[], [1, 2], [0.5], [], [1, 1, 3], [4]]
VALUES, OFFSETS = [3, 1, 2, 0, 0, 4, 1], [0, 0, 2, 3, 3, 6, 7]
EXPECTED = np.int32(VALUES + [0] * 9), np.int32(OFFSETS)


@pytest.mark.parametrize(
    "arguments",
    [
        [BAGS],
        [[BAGS[:3], BAGS[3:]]],
        [[np.array(bag) for bag in BAGS]],
        [tuple(map(tuple, BAGS))],
        [VALUES, OFFSETS],
        [np.uint64([9, 9, *VALUES, 9]), np.uint64(OFFSETS) + 2],
    ],
)
def test_every_form_gives_the_same_arrays(arguments):
    assert_matches(jao.pad_bags(*arguments), EXPECTED)


def test_rectangular_and_empty_batches():
    assert jao.pad_bags(np.ones((2, 3, 4), int))[1].tolist() == list(range(0, 25, 4))
    for bags, count in [([], 0), ([[], []], 2), ([[[], []], [[], []]], 4)]:
        assert_matches(jao.pad_bags(bags), (np.zeros(16, np.int32), np.zeros(count + 1, np.int32)))


@pytest.mark.needs_package("pyarrow")
def test_arrow_columns():
    import pyarrow as pa

    whole = pa.array([[7], None, *BAGS[1:], [8]])
    for bags in (whole[1:7], pa.chunked_array([whole[1:3], whole[3:7]]), [whole[1:4], BAGS[3:]]):
        assert_matches(jao.pad_bags(bags), EXPECTED)
    assert_matches(jao.pad_bags(whole.values, whole[1:7].offsets), EXPECTED)
    with pytest.raises(ValueError, match="null inside a bag"):
        jao.pad_bags(pa.array([[1, None]]))


def test_the_padding_changes_no_result():
    table = np.float32([[1], [10], [100], [1000], [10000]])
    indices, offsets, weights = jao.pad_bags(BAGS, per_sample_weights=WEIGHTS)
    tables = jao.EmbeddingTables.from_arrays([table], (0, 0))
    y = tables.lookup(indices, offsets, per_sample_weights=weights)
    assert y.T.tolist() == [[0, 1020, 50], [0, 30002, 40]]


def test_lengths_within_a_factor_of_two_have_at_most_three_sizes():
    sizes = [len(jao.pad_bags(np.zeros(n, np.int32), [0, n])[0]) for n in range(1100)]
    assert all(n <= size <= max(1.5 * n, 16) for n, size in enumerate(sizes))
    assert max(len(set(sizes[n : 2 * n + 1])) for n in range(550)) == 3


def test_a_hundred_batches_are_traced_three_times():
    tables, traces = jao.EmbeddingTables.from_arrays([np.ones((5, 2), np.float32)]), []
    lookup = jax.jit(lambda *batch: traces.append(1) or tables.lookup(*batch))
    for length in np.random.default_rng(0).integers(700, 1401, 100):
        lookup.trace(*jao.pad_bags([[0] * 100, [1] * (length - 100)]))
    assert len(traces) == 3


@pytest.mark.parametrize(
    ("arguments", "weights", "message"),
    [
        ([VALUES], None, "must be a list of bags"),
        ([[[1], 2]], None, "must be a list of bags"),
        ([[[0.5]]], None, "integer dtype"),
        ([[[2**31]]], None, "must fit in int32"),
        ([[BAGS[:2], BAGS[2:]]], None, r"indices\[0\] has 2, and indices\[1\] has 4"),
        ([VALUES, [0, 8]], None, "must not exceed"),
        ([VALUES, [2, 1]], None, "must not decrease"),
        ([VALUES, [-1, 1]], None, "must start at 0 or more"),
        ([[1, 2, 3], [0, 3]], [1.0] * 4, r"the shape of indices, \(3,\); got \(4,\)"),
        ([BAGS], WEIGHTS[::-1], "as many bags as indices, each as long"),
    ],
)
def test_bad_input(arguments, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jao.pad_bags(*arguments, per_sample_weights=weights)


def test_it_refuses_tracers():
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(jao.pad_bags)(np.arange(3), np.arange(2))
