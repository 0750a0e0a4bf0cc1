"""Ragged batches: `query_lengths` and `slot_mapping`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.core.meshes import AXIS_TYPES, collectives, mesh_of
from tests.indexer import oracle
from tests.indexer.support import cache_of
from tests.support import ACCELERATOR_KERNELS, assert_matches, on_cpu_only, spec, thorough

CLOSE = Tolerance(ulps=8, absolute=5e-4)
SIZE = 32  # This and a width of 128 suit every kernel.
TABLE, LENGTHS = np.int32([[2, 0], [1, -1], [3, 3], [0, 1]]), np.int32([40, 2, 9, 33])
QUERY_LENGTHS = np.int32([4, 2, 0, 1])
IS_PADDING = np.arange(4) >= QUERY_LENGTHS[:, None]


@functools.cache
def ragged_batch():
    """Queries and weights whose padding is NaN, a cache, and its keys in float64."""
    rng = np.random.default_rng(0)
    q, weights = (rng.standard_normal(shape, np.float32) for shape in [(4, 4, 2, 128), (4, 4, 2)])
    q[IS_PADDING], weights[IS_PADDING] = np.nan, np.nan
    return q, weights, *cache_of(rng.standard_normal((4 * SIZE, 128), np.float32), SIZE)


def expected_scores(**mask):
    """Each sequence is scored alone, without its padding."""
    q, weights, _, keys = ragged_batch()
    scores = np.full((4, 4, 2 * SIZE), -np.inf)
    for b, n in enumerate(QUERY_LENGTHS):
        alone = q[[b], :n], weights[[b], :n], keys, SIZE, TABLE[[b]], LENGTHS[[b]]
        scores[b, :n] = oracle.scores(*alone, **mask)[0]
    return scores


def check_ragged_batch(implementation, mask):
    @jax.jit
    def run(query_lengths, *operands):
        options = {"query_lengths": query_lengths, "implementation": implementation, **mask}
        best = jao.lightning_indexer(*operands, top_k=3, **options)
        return jao.indexer_scores(*operands, **options), best

    out_of_range = np.int32([99, 2, -(2**31), 1])  # Clipped, these are QUERY_LENGTHS.
    scores, best = run(out_of_range, *ragged_batch()[:3], TABLE, LENGTHS)
    expected = expected_scores(**mask)
    assert_matches(scores, expected.astype(np.float32), CLOSE)
    assert best.tolist() == oracle.best_positions(expected, 3).tolist()


@pytest.mark.parametrize(
    "mask",
    [{}, {"causal": False}, thorough({"compress_ratio": 3, "residual": 1})],
    ids=["causal", "not causal", "compressed"],
)
@pytest.mark.parametrize("implementation", [None, thorough("xla"), thorough("reference")])
def test_a_ragged_batch_equals_its_sequences_alone(implementation, mask):
    check_ragged_batch(implementation, mask)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_nan_padding_reaches_no_other_query_in_a_kernel(implementation):
    check_ragged_batch(implementation, {})


@pytest.mark.parametrize("implementation", [None, thorough("reference")])
def test_padding_has_zero_gradients_even_with_nan_cotangents(implementation):
    q, weights, cache, keys = ragged_batch()
    options = {"query_lengths": QUERY_LENGTHS, "implementation": implementation}
    is_seen = np.isfinite(expected_scores())

    @jax.jit
    def gradients(q, weights):
        scores = functools.partial(jao.indexer_scores, **options)
        _, pull_back = jax.vjp(lambda *x: scores(*x, cache, TABLE, LENGTHS), q, weights)
        return pull_back(jnp.where(is_seen, 1.0, jnp.nan))

    by_position = keys.reshape(-1, SIZE, 128)[TABLE].reshape(4, -1, 128)
    expected = oracle.gradients(np.nan_to_num(q), np.nan_to_num(weights), by_position, is_seen)
    d_q, d_weights = map(np.asarray, gradients(q, weights))
    assert_matches((d_q, d_weights), tuple(map(np.float32, expected)), CLOSE)
    assert not d_q[IS_PADDING].any()
    assert not d_weights[IS_PADDING].any()


@pytest.mark.parametrize(
    ("query_lengths", "error", "message"),
    [
        ([4, 5, 0, 0], ValueError, r"query_lengths must be in \[0, 5\); got 5"),
        ([4, -1, 0, 0], ValueError, r"query_lengths must be in \[0, 5\); got -1"),
        ([2**32, 0, 0, 0], ValueError, "got 4294967296"),
        (2, ValueError, r"query_lengths must have shape \(4,\); got \(\)"),
        ([1.0] * 4, TypeError, "query_lengths must have an integer dtype"),
    ],
)
def test_bad_query_lengths(query_lengths, error, message):
    with pytest.raises(error, match=message):
        jao.indexer_scores(*ragged_batch()[:3], TABLE, LENGTHS, query_lengths=query_lengths)


BLOCKS = np.int32([[7, 2, -1], [0, 5, 3]])
POSITIONS, COUNTS = np.int32([[3, 4, 8, 99], [-1, 0, 11, 6]]), np.int32([2, 4])
SLOTS = np.int32([[31, 8, -1, -1], [-1, 0, 15, 22]])


def slots_of(table, positions, counts):
    return jao.slot_mapping(table, positions, 4, query_lengths=counts)


def test_slots_of_a_padded_batch():
    assert_matches(slots_of(BLOCKS, POSITIONS, COUNTS), SLOTS)
    assert_matches(slots_of(BLOCKS.tolist(), np.int64(POSITIONS), np.uint8(COUNTS)), SLOTS)
    # Concrete positions cannot be checked while it is not known which are padding.
    assert_matches(jax.jit(functools.partial(slots_of, BLOCKS, POSITIONS))(COUNTS), SLOTS)


def test_slots_of_one_token_each():
    def step(positions, _):
        return positions + 1, jao.slot_mapping(BLOCKS, positions, 4)

    _, slots = jax.lax.scan(step, np.int32([3, -1]), length=2)
    assert slots.tolist() == [[31, -1], [8, 0]]
    assert slots_of(BLOCKS, np.int8([3, 4]), [0, 1]).tolist() == [-1, 20]
    assert jao.slot_mapping(BLOCKS[:, :0], [-1, -1], 4).tolist() == [-1, -1]


def test_traced_tokens_without_a_slot_are_skipped_and_nothing_wraps():
    table = np.int32([[-1, 2**30 + 1, -(2**30), 2**29 - 2, 2**29]])
    positions = np.uint32([[0, 4, 8, 15, 16, 20, 2**31, 2**32 - 1]])
    mapping = checkify.checkify(lambda *x: jao.slot_mapping(*x, 4), checkify.all_checks)
    error, slots = jax.jit(mapping)(table, positions)
    error.throw()
    assert slots.tolist() == [[-1, -1, -1, 2**31 - 5, -1, -1, -1, -1]]


@pytest.mark.parametrize(
    ("table", "positions", "block_size", "error", "message"),
    [
        (BLOCKS, [0, 12], 4, ValueError, "holds 12, past the end .* spans 12 tokens"),
        (BLOCKS, [0, 2**32], 4, ValueError, "holds 4294967296, past the end"),
        (BLOCKS[:, :0], [0, -1], 4, ValueError, "holds 0, past the end"),
        (BLOCKS, [8, 0], 4, ValueError, "entries in use must be in .* got -1"),
        ([[2**29]], [0], 4, ValueError, "entries in use must be in .* got 536870912"),
        (BLOCKS, [0, 0], 2**30, ValueError, r"must span fewer than 2\^31"),
        (BLOCKS, [0, 0], 0, ValueError, "block_size must be at least 1"),
        (BLOCKS, [0], 4, ValueError, "batch sizes of block_table and positions must agree"),
        (BLOCKS, 0, 4, ValueError, "positions must have 1 or 2 axes"),
        (BLOCKS[0], [0], 4, ValueError, "block_table must have 2 axes"),
        (BLOCKS, [0.0, 1.0], 4, TypeError, "positions must have an integer dtype"),
    ],
)
def test_bad_arguments_of_slot_mapping(table, positions, block_size, error, message):
    with pytest.raises(error, match=message):
        jao.slot_mapping(table, positions, block_size)


def test_slot_mapping_in_an_export_with_symbolic_sizes():
    batch, blocks, tokens = jax.export.symbolic_shape("batch, blocks, tokens")
    types = [spec(shape, np.int32) for shape in [(batch, blocks), (batch, tokens), (batch,)]]
    exported = jax.export.export(jax.jit(slots_of))(*types)
    assert_matches(exported.call(BLOCKS, POSITIONS, COUNTS), SLOTS)


@on_cpu_only
@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda axis_type: axis_type.name)
def test_slot_mapping_of_a_split_batch_exchanges_nothing(axis_type):
    sharding = NamedSharding(mesh_of(axis_type, batch=2), P("batch"))
    operands = jax.device_put((BLOCKS, POSITIONS, COUNTS), sharding)
    compiled = jax.jit(slots_of).lower(*operands).compile()
    assert not collectives(compiled)
    assert_matches(compiled(*operands), SLOTS)
