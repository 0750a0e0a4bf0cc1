"""Bad arguments of the indexer's functions, and their shape rules."""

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
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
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
        (lambda cache: cache.write(np.ones((1, 32)), [0]), r"x must have shape \[..., 64\]"),
        (lambda cache: cache.read([36]), "slot 36, past the end"),
        (lambda cache: cache.to_vllm(), "needs a head_dim of 128"),
        (lambda cache: jao.IndexerCache.from_vllm(np.zeros((1, 4, 128), np.uint8)), "size, 132"),
    ],
)
def test_a_bad_argument_of_a_cache_method(cache, action, message):
    with pytest.raises(ValueError, match=message):
        action(cache)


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
