"""The top-k in pieces of queries, and the scores' derivatives in chunks of keys."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.indexer import operator
from jax_ascend_ops.testing.comparison import Tolerance
from tests.core.meshes import AXIS_TYPES, collectives, mesh_of
from tests.indexer import oracle
from tests.indexer.support import cache_of
from tests.support import (
    ACCELERATOR_KERNELS,
    CPU_KERNEL,
    assert_matches,
    on_cpu_only,
    spec,
    thorough,
    tiled,
)

MIB = 2**20
CLOSE = Tolerance(ulps=8, absolute=2e-3)
SIZE, WIDTH = 32, 128  # These suit every kernel.
RNG = np.random.default_rng(0)
X = RNG.standard_normal((4 * SIZE, WIDTH), np.float32)
Q, WEIGHTS = (RNG.standard_normal(shape, np.float32) for shape in [(6, 5, 2, WIDTH), (6, 5, 2)])
TABLE = RNG.integers(0, 4, (6, 3), np.int32)
TABLE[:, 1], TABLE[1, 1:] = (TABLE[:, 0] + 1) % 4, -1  # No key comes twice, so no scores tie.
LENGTHS = np.int32([64, 3, 0, 41, 50, 17])
COTANGENT = RNG.standard_normal((6, 5, 3 * SIZE), np.float32)
# The last chunk overlaps the one before it. Both are skipped unless a sequence is longer than 56.
IN_CHUNKS = tiled("xla", keys=28)


@functools.cache
def filled():
    with jax.ensure_compile_time_eval():  # The first call may come while a function is traced.
        return cache_of(X, SIZE)


@functools.cache
def expected_scores():
    return oracle.scores(Q, WEIGHTS, filled()[1], SIZE, TABLE, LENGTHS)


def real_size(batch, queries, block_size):
    """64 heads of 128 over 131072 keys."""
    blocks = 2**17 // block_size
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2 * blocks, block_size, 128))
    lists = spec((batch, blocks), jnp.int32), spec((batch,), jnp.int32)
    return spec((batch, queries, 64, 128)), spec((batch, queries, 64)), cache, *lists


def temporary_bytes(function, operands):
    return jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes


def split_by_sequence(axis_type, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh_of(axis_type, batch=2), P("batch")))


def in_shard_map(function):
    mesh = mesh_of(AxisType.Auto, batch=2)
    return jax.shard_map(function, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))


def exported_with_symbolic_sizes(function):
    b, s, n = jax.export.symbolic_shape("batch, queries, blocks")
    lists = spec((b, n), np.int32), spec((b,), np.int32)
    return jax.export.export(jax.jit(function))(spec((b, s, 2, WIDTH)), spec((b, s, 2)), *lists)


# The top-k.


@pytest.fixture
def small_pieces(monkeypatch):
    """A piece has three queries of one sequence, or one query of each of two."""
    monkeypatch.setattr(operator, "_PIECE", 1000)
    monkeypatch.setattr(operator, "_REFERENCE_PIECE", 3 * SIZE * WIDTH + 1000)
    operator.select.clear_cache()
    yield
    operator.select.clear_cache()


def top_4(q, weights, table, lengths, implementation=None):
    operands = q, weights, filled()[0], table, lengths
    return jao.lightning_indexer(*operands, top_k=4, implementation=implementation)


def assert_is_top_4(best):
    assert best.tolist() == oracle.best_positions(expected_scores(), 4).tolist()


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("implementation", "piece"), [(None, "[2, 1, 2, 128]"), ("reference", "[1, 3, 2, 128]")]
)
def test_the_top_k_in_pieces(implementation, piece):
    best = functools.partial(top_4, implementation=implementation)
    assert piece in jao.explain(best, Q, WEIGHTS, TABLE, LENGTHS)[0].signature
    assert_is_top_4(best(Q, WEIGHTS, TABLE, LENGTHS))


@pytest.mark.thorough
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_a_kernel_in_pieces_under_a_gradient(implementation):
    def loss(q):
        return q.sum(), top_4(q, WEIGHTS[5:], TABLE[5:], LENGTHS[5:], implementation)

    _, best = jax.grad(loss, has_aux=True)(Q[5:])
    assert best.tolist() == oracle.best_positions(expected_scores()[5:], 4).tolist()


@on_cpu_only
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, thorough(AxisType.Explicit)], ids=str)
def test_pieces_of_a_split_batch_gather_nothing(monkeypatch, axis_type):
    """On one device a piece would have three sequences, which two devices cannot share."""
    monkeypatch.setattr(operator, "_PIECE", 1100)
    operands = split_by_sequence(axis_type, Q, WEIGHTS, TABLE, LENGTHS)
    compiled = jax.jit(lambda *x: top_4(*x)).lower(*operands).compile()
    assert set(collectives(compiled)) <= {("all-reduce", ())}
    assert_is_top_4(compiled(*operands))


@on_cpu_only
@pytest.mark.thorough
@pytest.mark.usefixtures("small_pieces")
def test_pieces_in_shard_map_and_in_an_export():
    operands = Q, WEIGHTS, TABLE, LENGTHS
    assert_is_top_4(jax.jit(in_shard_map(top_4))(*operands))
    assert_is_top_4(exported_with_symbolic_sizes(top_4).call(*operands))


@on_cpu_only
@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
@pytest.mark.parametrize(
    ("batch", "queries", "block_size"),
    [(64, 64, 64), thorough(1, 4096, 2**17), thorough(4096, 1, 64)],
)
def test_the_top_k_never_holds_all_scores(implementation, batch, queries, block_size):
    best = functools.partial(jao.lightning_indexer, top_k=2048, implementation=implementation)
    # The scores would take 2048 MiB.
    assert temporary_bytes(best, real_size(batch, queries, block_size)) < 512 * MIB


@on_cpu_only
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn], ids=["bfloat16", "FP8"])
def test_narrow_queries_are_widened_a_piece_at_a_time(dtype):
    q, *others = real_size(1, 32768, 64)
    best = functools.partial(jao.lightning_indexer, top_k=2048)
    assert temporary_bytes(best, [spec(q.shape, dtype), *others]) < 70 * MIB  # As float32, 1024.


# The derivatives.


def scores(q, weights, table=TABLE, lengths=LENGTHS, implementation=IN_CHUNKS):
    y = jao.indexer_scores(q, weights, filled()[0], table, lengths, implementation=implementation)
    return jnp.where(jnp.isinf(y), 0, y)


def gradients(q, weights, table, lengths, cotangent):
    return jax.vjp(lambda *x: scores(*x, table, lengths), q, weights)[1](cotangent)


def keys_by_position(table=TABLE):
    return filled()[1].reshape(-1, SIZE, WIDTH)[table].reshape(len(table), -1, WIDTH)


def is_seen(lengths=LENGTHS):
    return np.arange(3 * SIZE) < (lengths[:, None] - np.arange(5)[::-1])[..., None]


def assert_are_gradients(actual, lengths=LENGTHS):
    expected = oracle.gradients(Q, WEIGHTS, keys_by_position(), COTANGENT * is_seen(lengths))
    assert_matches(actual, tuple(map(np.float32, expected)), CLOSE)


def test_the_gradient_in_chunks():
    for longest in 50, 96:
        lengths = np.int32([longest, *LENGTHS[1:]])
        assert_are_gradients(jax.jit(gradients)(Q, WEIGHTS, TABLE, lengths, COTANGENT), lengths)


@pytest.mark.thorough
def test_forward_mode_and_a_second_derivative_under_vmap():
    """The scores are linear in the weights, so a tangent of those can stand in for them."""

    def d_q(weights):
        return gradients(Q, weights, TABLE, LENGTHS, COTANGENT)[0]

    def derivatives(direction):
        _, tangent = jax.jvp(lambda weights: scores(Q, weights), [WEIGHTS], [direction])
        return tangent, jax.jvp(d_q, [WEIGHTS], [direction])[1]

    directions = np.stack([WEIGHTS[::-1], WEIGHTS**2])
    results = jax.jit(jax.vmap(derivatives))(directions)
    for direction, *actual in zip(directions, *results, strict=True):
        logits = np.maximum(np.einsum("bqhd,bkd->bqhk", Q, keys_by_position()), 0)
        tangent = np.einsum("bqh,bqhk->bqk", direction, logits) * is_seen()
        second, _ = oracle.gradients(Q, direction, keys_by_position(), COTANGENT * is_seen())
        assert_matches(actual, [np.float32(tangent), np.float32(second)], CLOSE)


@on_cpu_only
@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda axis_type: axis_type.name)
def test_the_gradient_of_a_split_batch_gathers_nothing(axis_type):
    operands = split_by_sequence(axis_type, Q, WEIGHTS, TABLE, LENGTHS, COTANGENT)
    compiled = jax.jit(gradients).lower(*operands).compile()
    assert set(collectives(compiled)) <= {("all-reduce", ())}
    assert_are_gradients(compiled(*operands))


@on_cpu_only
@pytest.mark.thorough
def test_the_gradient_in_shard_map_and_in_an_export():
    """One device skips a chunk that the other needs."""

    def loss(*operands):
        return jnp.square(scores(*operands)).sum() / 2

    assert_are_gradients(jax.jit(in_shard_map(gradients))(Q, WEIGHTS, TABLE, LENGTHS, COTANGENT))
    actual = exported_with_symbolic_sizes(jax.grad(loss, 1)).call(Q, WEIGHTS, TABLE, LENGTHS)
    cotangent = np.where(is_seen(), expected_scores(), 0)
    _, expected = oracle.gradients(Q, WEIGHTS, keys_by_position(), cotangent)
    assert_matches(actual, np.float32(expected), Tolerance(ulps=64, absolute=2e-2))


@on_cpu_only
def test_the_gradient_holds_little_more_than_the_scores_and_their_cotangent():
    def loss(*operands):
        y = jao.indexer_scores(*operands)
        return jnp.square(jnp.where(jnp.isinf(y), 0, y)).sum()

    # The scores take 1024 MiB, and every head's products 64 times as much.
    assert temporary_bytes(jax.grad(loss, (0, 1)), real_size(1, 2048, 64)) < 2400 * MIB
