"""`indexer_scores` and `lightning_indexer` on the reference and XLA, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.indexer import reference, xla
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle
from tests.indexer.support import CACHE_FORMATS, cache_of
from tests.sampling import sample_product
from tests.support import (
    ALL_BUT_THE_CPU_KERNEL,
    CPU_KERNEL,
    assert_matches,
    on_cpu_only,
    spec,
    thorough,
    tiled,
)

CLOSE = Tolerance(ulps=8, absolute=5e-5)
BLOCKS, SIZE = 9, 4
TABLE = np.int32([[7, 2, 5, 0, 8], [1, 3, -1, 99, 2**31 - 1], [-1] * 5])
LENGTHS = np.int32([18, 5, 0])

on_reference_and_xla = pytest.mark.parametrize("implementation", ["reference", "xla"])


@functools.cache
def filled(mode=1, element_format="e4m3"):
    """A cache with stale NaN keys beyond `LENGTHS`, and its keys in float64."""
    x = np.random.default_rng(0).standard_normal((BLOCKS * SIZE, 64), np.float32)
    x[[8 * SIZE + 2, 3 * SIZE + 1, 4 * SIZE]] = np.nan
    return cache_of(x, SIZE, mode, element_format)


def queries(dtype=np.float32):
    rng = np.random.default_rng(1)
    q = rng.standard_normal((3, 7, 5, 64)).astype(dtype)
    return q, rng.standard_normal((3, 7, 5), np.float32)


def expected_scores(q, weights, keys, **mask):
    return oracle.scores(q, weights, keys, SIZE, TABLE, LENGTHS, **mask)


@pytest.mark.parametrize(
    "implementation", ["reference", pytest.param(tiled("xla", keys=7), id="xla in three chunks")]
)
@pytest.mark.parametrize(
    ("mode", "element_format"),
    [each if each == (3, "e2m1") else thorough(*each) for each in CACHE_FORMATS],
)
def test_scores_in_every_format(mode, element_format, implementation):
    cache, keys = filled(mode, element_format)
    scores = jao.indexer_scores(*queries(), cache, TABLE, LENGTHS, implementation=implementation)
    assert_matches(scores, expected_scores(*queries(), keys).astype(np.float32), CLOSE)


@on_reference_and_xla
@pytest.mark.parametrize(
    "mask",
    [
        thorough({}),
        thorough({"causal": False}),
        {"compress_ratio": 4, "residual": np.int32([3, 0, 2])},
    ],
    ids=["causal", "not causal", "compressed"],
)
@sample_product(1, dtype=[jnp.bfloat16, jnp.float8_e4m3fn, np.float16])
def test_masks_and_best_positions(implementation, mask, dtype):
    (cache, keys), (q, weights) = filled(), queries(dtype)
    expected = expected_scores(q, weights, keys, **mask)
    operands = q, weights, cache, TABLE, LENGTHS
    options = {**mask, "implementation": implementation}
    assert_matches(jao.indexer_scores(*operands, **options), expected.astype(np.float32), CLOSE)
    order = np.argsort(-expected, axis=2, kind="stable")
    order = np.where(np.isinf(np.take_along_axis(expected, order, 2)), -1, order)
    padded = np.pad(order, ((0, 0), (0, 0), (0, 3)), constant_values=-1).astype(np.int32)
    for top_k in (6, 23):  # Fewer and more than the 20 keys.
        best = jao.lightning_indexer(*operands, top_k=top_k, **options)
        assert_matches(best, padded[..., :top_k])


@on_reference_and_xla
def test_ties_go_to_the_lower_position(implementation):
    """The ties include zeros of both signs, which a negative weight produces."""
    cache, _ = cache_of(np.float32([-1, 2, 0, 2, -3, 1, 2, -1])[:, None].repeat(32, 1), 4)
    q, weights = np.ones((1, 2, 1, 32), np.float32), np.float32([[[1], [-1]]])
    options = {"top_k": 6, "causal": False, "implementation": implementation}
    best = jao.lightning_indexer(q, weights, cache, [[0, 1]], [8], **options)
    assert best.tolist() == [[[1, 3, 6, 5, 0, 2], [0, 2, 4, 7, 5, 1]]]


@pytest.mark.parametrize("strategy", ["reference", "top_k", "sort"])
def test_each_selection_strategy(strategy):
    scores = np.float32([[[-0.0, 3, 0, -np.inf, -0.0, -2, 3, -np.inf]]])
    select = reference.best_positions
    if strategy != "reference":
        select = functools.partial(xla.BEST_POSITIONS.run, xla.SelectionTiling(strategy))
    best = jax.jit(functools.partial(select, top_k=9))(scores, np.int32([[7]]))
    assert best.tolist() == [[[1, 6, 0, 2, 4, 5, 3, -1, -1]]]


@pytest.mark.parametrize("strategy", ["reference", "top_k", "sort"])
def test_nan_of_either_sign_ranks_as_infinity(strategy):
    nan, inf = np.nan, np.inf
    scores = np.float32([[[-inf, -nan, 2, inf, nan, -inf, -inf, -inf]]])
    select = reference.best_positions
    if strategy != "reference":
        select = functools.partial(xla.BEST_POSITIONS.run, xla.SelectionTiling(strategy))
    best = jax.jit(functools.partial(select, top_k=9))(scores, np.int32([[6]]))
    assert best.tolist() == [[[1, 3, 4, 2, 0, 5, -1, -1, -1]]]


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_padding_comes_only_after_every_visible_key(implementation):
    """Key 1 holds a NaN, which is negative in the first sequence. A score overflows to -inf."""
    codes = np.full((2, 32, 1, 128), 0x38, np.uint8)  # 1 in E4M3
    codes[:, 1, 0, 5] = 0xFF, 0x7F
    scales = np.ones((2, 32, 1, 1), np.float32)
    scales[:, :4, 0, 0] = 3e38, 1, 2, 1
    cache = jao.IndexerCache.from_arrays(codes, scales, element_format="e4m3")
    q, weights = np.ones((2, 2, 1, 128), np.float32), np.float32([[[1], [-1]]] * 2)
    options = {"top_k": 8, "causal": False, "implementation": implementation}
    best = jao.lightning_indexer(q, weights, cache, [[0], [1]], [4, 4], **options)
    assert best.tolist() == [[[0, 1, 2, 3, -1, -1, -1, -1], [1, 3, 2, 0, -1, -1, -1, -1]]] * 2


def test_the_reference_does_not_select_with_xlas_top_k():
    def program(implementation):
        best = functools.partial(jao.lightning_indexer, top_k=2, implementation=implementation)
        return jax.jit(best).lower(*queries(), filled()[0], TABLE, LENGTHS).as_text()

    assert "top_k" in program("xla")
    assert "top_k" not in program("reference")


def test_stale_nan_reaches_no_gradient():
    (cache, keys), (q, weights) = filled(), queries()

    def loss(q, weights):
        scores = jao.indexer_scores(q, weights, cache, TABLE, LENGTHS)
        return jnp.where(jnp.isinf(scores), 0, scores).sum()

    d_q, d_weights = jax.jit(jax.grad(loss, (0, 1)))(q, weights)
    one_head = [expected_scores(q, np.eye(5)[h] + 0 * weights, keys) for h in range(5)]
    expected = np.stack([np.where(np.isinf(x), 0, x).sum(2) for x in one_head], axis=2)
    assert_matches(d_weights, expected.astype(np.float32), CLOSE)
    assert np.isfinite(d_q).all()


@on_reference_and_xla
def test_traced_blocks_and_lengths_out_of_range(implementation):
    score = functools.partial(jao.indexer_scores, causal=False, implementation=implementation)
    q, weights = (x[:2] for x in queries())
    table, lengths = np.int32([[0, 9], [0, 1]]), np.int32([99, -4])
    scores = np.asarray(jax.jit(score)(q, weights, filled()[0], table, lengths))
    assert np.isfinite(scores[0, :, :4]).all()
    assert np.isnan(scores[0, :, 4:]).all()
    assert (scores[1] == -np.inf).all()


@on_cpu_only
def test_xla_holds_neither_all_products_nor_all_keys():
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2048, 64, 128))
    table_and_lengths = spec((4, 512), jnp.int32), spec((4,), jnp.int32)
    best = jax.jit(functools.partial(jao.lightning_indexer, top_k=2048))
    program = best.lower(
        spec((4, 1, 64, 128)), spec((4, 1, 64)), cache, *table_and_lengths
    ).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8e6  # Those take 34 MB and 67 MB.


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
@pytest.mark.thorough
def test_a_nan_key_scores_nan_among_many_heads(implementation):
    keys = np.ones((192, 32), np.float32)
    keys[5, 0] = np.nan
    q, weights = np.ones((1, 2, 65, 32), np.float32), np.ones((1, 2, 65), np.float32)
    cache, _ = cache_of(keys, 64, mode=0)
    scores = jao.indexer_scores(
        q, weights, cache, [[0, 1, 2]], [192], implementation=implementation
    )
    assert np.argwhere(np.isnan(scores)).tolist() == [[0, 0, 5], [0, 1, 5]]
