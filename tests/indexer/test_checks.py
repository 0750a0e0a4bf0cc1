"""Bad arguments of the indexer's functions, and their shape rules."""

import fractions
import sys

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer.support import (
    write_arguments,
)

BYTES = np.zeros((2, 4, 1, 64), np.uint8)
OTHER_PLATFORMS_KERNEL = "pallas_gpu" if jax.default_backend() == "tpu" else "pallas_tpu"
BAD_WRITES = [
    ({"quant_mode": 4}, ValueError, r"quant_mode 4 \(hifloat4\) is not supported"),
    ({"quant_mode": "hifloat4"}, ValueError, "hifloat4. is not supported"),
    ({"quant_mode": "int8"}, ValueError, "quant_mode must be 0 to 3"),
    ({"quant_mode": 3}, TypeError, "cache must be uint8 or float4_e2m1fn in quant_mode 3"),
    ({"quant_mode": 0}, TypeError, "cache_scale must be uint8 or float8_e8m0fnu"),
    ({"quant_mode": 0, "cache_scale": BYTES[..., :1]}, ValueError, "at least 2 columns"),
    ({"quant_mode": 2, "x_scale": 0}, ValueError, "x_scale must be a finite"),
    ({"quant_mode": 2, "x_scale": np.nan}, ValueError, "x_scale must be a finite.* got nan"),
    ({"quant_mode": 2, "x_scale": 10**400}, ValueError, "x_scale must be a finite.* got inf"),
    *(
        ({"quant_mode": 2, "x_scale": bad}, TypeError, "x_scale must be a number")
        for bad in (None, "two", 1j, np.complex64(2), [2.0], [[1], [1, 2]], object())
    ),
    ({"quant_mode": None}, TypeError, "quant_mode must be an integer"),
    ({"round_scale": None}, TypeError, "round_scale must be True or False"),
    ({"ceil_scale": "yes"}, TypeError, "ceil_scale must be True or False"),
    ({"element_format": np.arange(2)}, TypeError, "element_format must be None or one of"),
    ({"cache": BYTES}, ValueError, "a uint8 cache in quant_mode 1 needs element_format"),
    ({"cache": BYTES, "element_format": "e2m1"}, ValueError, "one of e4m3, e5m2, hifloat8"),
    ({"element_format": "e5m2"}, ValueError, "but the cache is float8_e4m3fn"),
    ({"cache_scale": np.zeros((8, 1))}, ValueError, "cache_scale must have shape"),
    (
        {"cache_scale": np.zeros((4, 2, 1, 1))},
        ValueError,
        "block counts of cache and cache_scale must agree",
    ),
    ({"cache_scale": np.zeros((2, 2, 1, 1))}, ValueError, "block sizes of cache and cache_scale"),
    ({"x": np.ones((2, 96), np.float16)}, ValueError, "at least 96 elements; got 64"),
    ({"x": np.ones((2, 48), np.float16)}, ValueError, "a multiple of 32"),
    ({"x": np.ones((2, 8224), np.float16)}, ValueError, "from 32 to 8192; got 8224"),
    ({"x": np.ones(64, np.float16)}, ValueError, "x must have 2 or more axes"),
    ({"x": np.ones((2, 64), np.int8)}, TypeError, "x must be float16"),
    ({"slot_mapping": [[0, 1]]}, ValueError, r"slot_mapping must have shape \(2,\)"),
    ({"slot_mapping": [0, 8]}, ValueError, "slot 8, past the end of a cache of 8"),
    ({"slot_mapping": [0, 2**32]}, ValueError, "slot 4294967296, past the end"),
    ({"slot_mapping": [3, 3]}, ValueError, "slot 3 more than once"),
    ({"implementation": "cuda"}, ValueError, "implementation must be"),
    ({"implementation": OTHER_PLATFORMS_KERNEL}, jao.UnsupportedError, "platform"),
]


@pytest.mark.parametrize(
    ("change", "error", "message"), BAD_WRITES, ids=[case[2] for case in BAD_WRITES]
)
def test_a_bad_write_raises_before_anything_is_donated(change, error, message):
    arguments = write_arguments()
    with pytest.raises(error, match=message):
        jao.indexer_quant_cache(**(arguments | change), donate=True)
    assert not arguments["cache"].is_deleted()
    assert not arguments["cache_scale"].is_deleted()


@pytest.fixture(scope="module")
def cache():
    return jao.IndexerCache.empty(9, 4, 64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache": (1, 2)}, TypeError, "cache must be an IndexerCache"),
        ({"q": np.ones((3, 7, 5, 32))}, ValueError, "head_dim must agree; got 32 and 64"),
        ({"q": np.ones((3, 7, 5, 64), np.uint8)}, TypeError, "q must have a float dtype"),
        ({"weights": np.ones((3, 7))}, ValueError, "weights must have 3 axes"),
        ({"weights": np.ones((3, 6, 5))}, ValueError, "numbers of queries in q and weights"),
        ({"weights": np.ones((3, 7, 1))}, ValueError, "numbers of heads in q and weights"),
        ({"block_table": [[0] * 5] * 2}, ValueError, "batch sizes .* got 3 and 3 and 2 and 3"),
        ({"lengths": [0]}, ValueError, "batch sizes .* got 3 and 3 and 3 and 1"),
        ({"lengths": [21, 0, 0]}, ValueError, r"lengths must be in \[0, 21\); got 21"),
        ({"lengths": [0, 9, 0]}, ValueError, r"entries in use must be in \[0, 9\); got -1"),
        ({"residual": 1}, ValueError, r"residual must be in \[0, 1\)"),
        ({"residual": [0, 0]}, ValueError, r"residual must be a scalar or have shape \(3,\)"),
        ({"compress_ratio": 0}, ValueError, "compress_ratio must be at least 1"),
        ({"compress_ratio": 2**31}, ValueError, "compress_ratio must be at most 2147483647"),
        ({"compress_ratio": np.nan}, TypeError, "compress_ratio must be an integer"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 2**24 + 1}, ValueError, "top_k must be at most 16777216; got 16777217"),
        ({"top_k": sys.maxsize}, ValueError, "top_k must be at most 16777216"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"causal": None}, TypeError, "causal must be True or False"),
        (
            {"block_table": np.broadcast_to(np.int8(0), (3, 2**29))},
            ValueError,
            "block_table must span fewer than 2.31 keys; got 536870912 blocks of 4",
        ),
    ],
)
def test_a_bad_argument_of_the_lightning_indexer(cache, change, error, message):
    good = {
        "q": np.ones((3, 7, 5, 64)),
        "weights": np.ones((3, 7, 5)),
        "cache": cache,
        "block_table": [[0, 1, -1, -1, -1]] * 3,
        "lengths": [8, 5, 0],
        "top_k": 2,
    }
    with pytest.raises(error, match=message):
        jao.lightning_indexer(**(good | change))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda cache: jao.IndexerCache.empty(0, 4, 32), "num_blocks must be at least 1"),
        (lambda cache: jao.IndexerCache.empty(1, 4, 40), "head_dim must be a multiple of 32"),
        (lambda cache: jao.IndexerCache.empty(2**25, 64, 32), "fewer than 2.31 - 1 slots"),
        (lambda cache: jao.IndexerCache.empty(np.int32(2**26 + 1), 64, 32), "num_blocks 67108865"),
        (lambda cache: jao.IndexerCache.empty(1, sys.maxsize, 32), "block_size must be at most"),
        (lambda cache: cache.write(np.ones((1, 32)), [0]), r"x must have shape \[..., 64\]"),
        (lambda cache: cache.read([36]), "slot 36, past the end"),
        (lambda cache: cache.to_vllm(), "needs a head_dim of 128"),
        (lambda cache: jao.IndexerCache.from_vllm(np.zeros((1, 4, 128), np.uint8)), "size, 132"),
    ],
)
def test_a_bad_argument_of_a_cache_method(cache, action, message):
    with pytest.raises(ValueError, match=message):
        action(cache)


def test_narrow_numpy_integers_are_taken_at_their_value():
    """In their own dtypes, the products of these sizes would wrap around."""
    cache = jax.eval_shape(
        lambda: jao.IndexerCache.empty(np.int16(1025), np.int8(64), np.uint8(32))
    )
    sizes = cache.num_blocks, cache.block_size, cache.head_dim
    assert sizes == (1025, 64, 32)
    assert {type(size) for size in sizes} == {int}

    arrays = np.zeros((2, 200, 1, 256), np.uint8), np.zeros((2, 200, 1, 8), np.uint8)
    cache = jao.IndexerCache.from_arrays(*arrays, quant_mode=np.int8(0), head_dim=np.int8(96))
    assert (cache.num_blocks, cache.block_size, cache.head_dim) == (2, 200, 96)

    q, weights = np.ones((1, 3, 1, 96), np.float32), np.ones((1, 3, 1), np.float32)
    lists = np.int8([[1, 0]]), np.int8([127])
    options = {"top_k": np.uint8(255), "compress_ratio": np.int8(127), "residual": np.int8(1)}
    best = jao.lightning_indexer(q, weights, cache, *lists, **options)
    assert (np.asarray(best) >= 0).sum(2).tolist() == [[126, 127, 127]]


def test_the_largest_compress_ratio(cache):
    q, weights = np.ones((2, 2, 1, 64), np.float32), np.ones((2, 2, 1), np.float32)
    options = {"compress_ratio": 2**31 - 1, "residual": [0, 2**31 - 2]}
    scores = jao.indexer_scores(q, weights, cache, [[0], [1]], [3, 3], **options)
    assert np.isfinite(scores).sum(2).tolist() == [[2, 3], [3, 3]]


@pytest.mark.parametrize("value", [np.float16(0.5), np.array(0.5), fractions.Fraction(1, 2), ".5"])
def test_x_scale_may_be_any_real_number(value):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(1, 1, 32, quant_mode=2, x_scale=value))
    assert cache.x_scale == 0.5


def test_a_traced_x_scale_is_refused():
    with pytest.raises(TypeError, match="x_scale must be a number that is known at trace time"):
        jax.eval_shape(lambda s: jao.IndexerCache.empty(1, 1, 32, quant_mode=2, x_scale=s), 2.0)


CACHE_SHAPES = {"cache": (-1, 4, 1, 64), "cache_scale": (2, -1, -1, 1)}
QUERY_SHAPES = {"q": (-1, 7, 5, 64), "cache": (9, 4, 1, 64), "block_table": (3, 5)}


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        ("indexer_quant_cache", CACHE_SHAPES | {"cache": (2, 4, 64)}, "cache must have 4 axes"),
        ("indexer_scores", QUERY_SHAPES | {"weights": (-1, 8, -1)}, "numbers of queries"),
        ("lightning_indexer", QUERY_SHAPES | {"lengths": (2,), "top_k": 1}, "batch sizes"),
    ],
)
def test_infer_shapes_applies_the_same_checks(operator, arguments, message):
    with pytest.raises(ValueError, match=message):
        jao.infer_shapes(operator, **arguments)
