"""Caches that are stacked, as a scan over layers holds them."""

import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.support import assert_matches, thorough

STACK, BLOCKS, SIZE = (2, 3), 4, 5
VLLM_FORMATS = [(1, "e4m3"), thorough(3, "e2m1")]


@functools.cache
def stacked(mode=1, element_format="e4m3"):
    """A stack that `vmap` made, and its codes and scales as [*STACK, BLOCKS, SIZE, 1, width]."""
    x = np.random.default_rng(0).standard_normal((np.prod(STACK) * BLOCKS * SIZE, 128), np.float32)
    arrays = [
        y.reshape(*STACK, BLOCKS, SIZE, 1, -1) for y in oracle.quantise(x, mode, element_format)
    ]
    one = functools.partial(
        jao.IndexerCache.from_arrays, quant_mode=mode, element_format=element_format
    )
    return jax.jit(jax.vmap(jax.vmap(one)))(*arrays), arrays


def test_the_attributes_describe_each_cache():
    cache, _ = stacked()
    assert (cache.num_blocks, cache.block_size, cache.head_dim) == (BLOCKS, SIZE, 128)
    assert repr(cache) == "IndexerCache(2 x 3 x 4 blocks of 5 x 128, mode 1 e4m3)"


@pytest.mark.parametrize(("mode", "element_format"), VLLM_FORMATS)
def test_canns_arrays_keep_the_leading_axes(mode, element_format):
    cache, expected = stacked(mode, element_format)
    arrays = cache.to_arrays()
    for array, wanted in zip(arrays, expected, strict=True):
        assert_matches(np.asarray(array).view(wanted.dtype), wanted)
    assert_matches(jao.IndexerCache.from_arrays(*arrays, quant_mode=mode), cache)


@pytest.mark.parametrize(("mode", "element_format"), VLLM_FORMATS)
def test_vllms_layout_keeps_the_leading_axes(mode, element_format):
    cache, arrays = stacked(mode, element_format)
    blocks = np.concatenate([x.view(np.uint8).reshape(*STACK, BLOCKS, -1) for x in arrays], -1)
    packed = blocks.reshape(*STACK, BLOCKS, SIZE, -1)
    assert_matches(cache.to_vllm(), packed)
    for layout in (packed, packed[..., None, :]):  # vLLM's and DeepGEMM's
        assert_matches(jao.IndexerCache.from_vllm(layout, quant_mode=mode), cache)


def test_a_file_keeps_the_leading_axes(tmp_path):
    cache, _ = stacked()
    cache.save(tmp_path / "layers.npz")
    assert_matches(jao.IndexerCache.load(tmp_path / "layers.npz"), cache)


def test_a_stack_that_would_pass_for_deepgemms_layout_is_refused():
    make = jax.vmap(lambda: jao.IndexerCache.empty(4, 1, 128), axis_size=3)
    with pytest.raises(ValueError, match="a stack with a block_size of 1"):
        jax.eval_shape(lambda: make().to_vllm())


def test_codes_and_scales_must_have_the_same_leading_axes():
    codes, scales = stacked()[1]
    with pytest.raises(ValueError, match="cache and cache_scale must have the same axes ahead of"):
        jao.IndexerCache.from_arrays(codes, scales[0], element_format="e4m3")


Q, WEIGHTS = np.ones((1, 1, 1, 128)), np.ones((1, 1, 1))


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: cache.write(np.ones((1, 128)), [0], donate=True),
        lambda cache: cache.read([0]),
        lambda cache: jao.indexer_scores(Q, WEIGHTS, cache, [[0]], [1]),
        lambda cache: jao.lightning_indexer(Q, WEIGHTS, cache, [[0]], [1], top_k=1),
    ],
    ids=["write", "read", "scores", "top-k"],
)
def test_the_slots_of_a_stack_cannot_be_used(use):
    with pytest.raises(ValueError, match=r"cache must be a single cache; got a stack .*\(2, 3\)"):
        use(stacked()[0])
