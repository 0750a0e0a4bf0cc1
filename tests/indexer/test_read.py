"""IndexerCache, indexer_scores and lightning_indexer, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle as cache_oracle
from tests.support import assert_matches, on_cpu_only, spec, tiled

CLOSE = Tolerance(ulps=8, absolute=5e-5)
FORMATS = [(0, "e5m2"), (1, "e4m3"), (1, "hifloat8"), (2, "hifloat8"), (3, "e2m1"), (3, "e1m2")]
BLOCKS, SIZE = 9, 4
TABLE = np.int32([[7, 2, 5, 0, 8], [1, 3, -1, 99, 2**31 - 1], [-1] * 5])
LENGTHS = np.int32([18, 5, 0])


@functools.cache
def filled(mode=1, element_format="e4m3", width=64):
    """A cache with NaN beyond the lengths, where the format has one, and its keys in float64."""
    x = np.random.default_rng(0).standard_normal((BLOCKS * SIZE, width), np.float32)
    x[[8 * SIZE + 2, 3 * SIZE + 1, 4 * SIZE]] = np.nan
    options = {"quant_mode": mode, "element_format": element_format, "x_scale": 3.0}
    cache = jao.IndexerCache.empty(BLOCKS, SIZE, width, **options).write(x, np.arange(len(x)))
    stored = cache_oracle.quantise(x, mode, element_format, x_scale=3.0)
    keys = cache_oracle.dequantise(*stored, mode, element_format, x_scale=3.0)
    return cache, np.where(np.isnan(x) & (mode == 3), np.nan, keys)


def queries(dtype=np.float32):
    rng = np.random.default_rng(1)
    return rng.standard_normal((3, 7, 5, 64)).astype(dtype), rng.standard_normal(
        (3, 7, 5), np.float32
    )


def expected_scores(q, weights, keys, causal=True, compress_ratio=1, residual=(0, 0, 0)):
    scores = np.full((*q.shape[:2], TABLE.shape[1] * SIZE), -np.inf)
    for b, i, j in np.ndindex(scores.shape):
        tokens = LENGTHS[b] * compress_ratio + residual[b] - q.shape[1] + i + 1
        if j < (tokens // compress_ratio if causal else LENGTHS[b]):
            key = keys[TABLE[b, j // SIZE] * SIZE + j % SIZE]
            scores[b, i, j] = weights[b, i] @ np.maximum(q[b, i].astype(np.float64) @ key, 0)
    return scores


@pytest.mark.parametrize(("mode", "element_format"), FORMATS)
def test_read_and_scores_in_every_format(mode, element_format):
    cache, keys = filled(mode, element_format)
    slots = np.array([[35, 0, 0], [-1, 16, 7]])
    expected = np.where(slots[..., None] < 0, 0, keys[slots]).astype(np.float32)
    assert_matches(cache.read(slots), expected)
    scores = jao.indexer_scores(
        *queries(), cache, TABLE, LENGTHS, implementation=tiled("xla", blocks=2)
    )
    assert_matches(scores, expected_scores(*queries(), keys).astype(np.float32), CLOSE)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize(
    ("dtype", "rule"),
    [
        (jnp.bfloat16, {}),
        (jnp.float8_e4m3fn, {"causal": False}),
        (np.float16, {"compress_ratio": 4, "residual": np.int32([3, 0, 2])}),
    ],
)
def test_masks_and_best_positions(implementation, dtype, rule):
    (cache, keys), (q, weights) = filled(), queries(dtype)
    expected = expected_scores(q, weights, keys, **rule)
    operands, options = (
        (q, weights, cache, TABLE, LENGTHS),
        {**rule, "implementation": implementation},
    )
    assert_matches(jao.indexer_scores(*operands, **options), expected.astype(np.float32), CLOSE)
    order = np.argsort(-expected, axis=2, kind="stable")
    order = np.where(np.isinf(np.take_along_axis(expected, order, 2)), -1, order)
    padded = np.pad(order, ((0, 0), (0, 0), (0, 3)), constant_values=-1).astype(np.int32)
    for top_k in (6, 23):
        assert_matches(
            jao.lightning_indexer(*operands, top_k=top_k, **options), padded[..., :top_k]
        )


def test_ties_go_to_the_lower_position():
    """Among them the zeros of either sign that a negative weight leaves."""
    sizes = np.float32([-1, 2, 0, 2, -3, 1, 2, -1])
    cache = jao.IndexerCache.empty(2, 4, 32).write(sizes[:, None].repeat(32, 1), np.arange(8))
    q, weights = np.ones((1, 2, 1, 32), np.float32), np.float32([[[1], [-1]]])
    best = jao.lightning_indexer(q, weights, cache, [[0, 1]], [8], top_k=6, causal=False)
    assert best.tolist() == [[[1, 3, 6, 5, 0, 2], [0, 2, 4, 7, 5, 1]]]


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


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_traced_bad_values(implementation):
    score = functools.partial(jao.indexer_scores, causal=False, implementation=implementation)
    q, weights = (x[:2] for x in queries())
    scores = jax.jit(score)(q, weights, filled()[0], np.int32([[0, 9], [0, 1]]), np.int32([99, -4]))
    assert np.isfinite(scores[0, :, :4]).all()
    assert np.isnan(scores[0, :, 4:]).all()
    assert (scores[1] == -np.inf).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache": (1, 2)}, TypeError, "cache must be an IndexerCache"),
        ({"q": np.ones((3, 7, 5, 32))}, ValueError, r"q must have shape \[B, Sq, H, 64\]"),
        ({"q": np.ones((3, 7, 5, 64), np.uint8)}, TypeError, "q must have a float dtype"),
        ({"weights": np.ones((3, 7))}, ValueError, "weights must have shape"),
        ({"block_table": TABLE[:2]}, ValueError, "block_table must have shape"),
        ({"lengths": [21, 0, 0]}, ValueError, r"lengths must be in \[0, 21\); got 21"),
        ({"lengths": [0, 9, 0]}, ValueError, r"entries in use must be in \[0, 9\); got -1"),
        ({"residual": 1}, ValueError, r"residual must be in \[0, 1\)"),
        ({"compress_ratio": 0}, ValueError, "compress_ratio must be at least 1"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
    ],
)
def test_bad_reader_argument(change, error, message):
    q, weights = queries()
    good = {"q": q, "weights": weights, "block_table": TABLE, "lengths": LENGTHS, "top_k": 2}
    with pytest.raises(error, match=message):
        jao.lightning_indexer(**({**good, "cache": filled()[0]} | change))


@on_cpu_only
def test_the_reader_holds_neither_all_products_nor_all_keys():
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2048, 64, 128))
    lists = spec((4, 512), jnp.int32), spec((4,), jnp.int32)
    best = jax.jit(functools.partial(jao.lightning_indexer, top_k=2048))
    program = best.lower(spec((4, 1, 64, 128)), spec((4, 1, 64)), cache, *lists).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8e6  # they are 34 MB and 67 MB


def test_a_cache_goes_through_scan_and_donation():
    @functools.partial(jax.jit, donate_argnums=0)
    def decode(cache, keys):
        def step(cache, item):
            return cache.write(*item), None

        return jax.lax.scan(step, cache, (keys, jnp.arange(3)[:, None]))[0]

    empty = jao.IndexerCache.empty(2, 2, 32, quant_mode="mxfp8")
    cache = decode(empty, np.float32([1, 2, 4]).repeat(32).reshape(3, 1, 32))
    assert cache.read(np.arange(4))[:, 0].tolist() == [1, 2, 4, 0]
    assert repr(cache) == "IndexerCache(2 blocks of 2 x 32, mode 0 e4m3)"
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(empty))


@pytest.mark.parametrize(("mode", "element_format"), FORMATS)
def test_to_and_from_upstreams_arrays(mode, element_format):
    cache, _ = filled(mode, element_format)
    options = {"quant_mode": mode, "element_format": element_format, "x_scale": 3.0}
    arrays = [np.asarray(x) for x in cache.to_arrays()]
    assert arrays[0].shape == (BLOCKS, SIZE, 1, 32 if mode == 3 else 64)
    wider = [np.concatenate([x, x], axis=3) for x in arrays]
    again = jao.IndexerCache.from_arrays(*wider, head_dim=64, **options)
    assert jax.tree.structure(again) == jax.tree.structure(cache)
    assert_matches(again, cache)


@pytest.mark.parametrize(("mode", "element_format"), [(1, "e4m3"), (3, "e2m1")])
def test_vllm_layout(mode, element_format):
    x = np.random.default_rng(0).standard_normal((6, 128), np.float32)
    codes, scales = cache_oracle.quantise(x, mode, element_format)
    blocks = [codes[rows].tobytes() + scales[rows].tobytes() for rows in (slice(3), slice(3, 6))]
    packed = np.frombuffer(b"".join(blocks), np.uint8).reshape(2, 3, -1)
    cache = jao.IndexerCache.empty(2, 3, 128, quant_mode=mode).write(x, np.arange(6))
    assert_matches(cache.to_vllm(), packed)
    assert_matches(jao.IndexerCache.from_vllm(packed, quant_mode=mode), cache)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jao.IndexerCache.empty(0, 4, 32), "num_blocks must be at least 1"),
        (lambda: jao.IndexerCache.empty(1, 4, 40), "head_dim must be a multiple of 32"),
        (lambda: jao.IndexerCache.empty(2**25, 64, 32), "fewer than 2.31 - 1 slots"),
        (lambda: filled()[0].write(np.ones((1, 32)), [0]), r"x must have shape \[..., 64\]"),
        (lambda: filled()[0].read([36]), "slot 36, past the end"),
        (lambda: filled()[0].to_vllm(), "holds keys of 128"),
        (lambda: jao.IndexerCache.from_vllm(np.zeros((1, 4, 128), np.uint8)), "size, 132"),
    ],
)
def test_bad_cache_argument(action, message):
    with pytest.raises(ValueError, match=message):
        action()
