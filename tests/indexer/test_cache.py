"""Reading an `IndexerCache`, and converting it to and from other layouts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.indexer.support import (
    CACHE_FORMATS,
    X_SCALE,
    cache_of,
)
from tests.support import (
    assert_matches,
)


@functools.cache
def filled(mode, element_format):
    """A cache of 9 blocks of 4 with a NaN key in slot 16, and its keys in float64."""
    x = np.random.default_rng(0).standard_normal((36, 64), np.float32)
    x[16] = np.nan
    return cache_of(x, 4, mode, element_format)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize(("mode", "element_format"), CACHE_FORMATS)
def test_read(mode, element_format, implementation):
    """Under jit, where a slot past the end reads as zeros, as a negative one does."""
    cache, keys = filled(mode, element_format)
    slots = np.int32([[35, 0, 0, 36], [-1, 16, 7, 2**31 - 1]])
    is_inside = (slots >= 0) & (slots < 36)
    expected = np.where(is_inside[..., None], keys[slots % 36], 0).astype(np.float32)
    read = jax.jit(functools.partial(jao.IndexerCache.read, implementation=implementation))
    assert_matches(read(cache, slots), expected)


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


@pytest.mark.thorough
@pytest.mark.parametrize(("mode", "element_format"), CACHE_FORMATS)
def test_from_arrays_drops_the_columns_beyond_head_dim(mode, element_format):
    cache, _ = filled(mode, element_format)
    options = {"quant_mode": mode, "element_format": element_format, "x_scale": X_SCALE}
    arrays = [np.asarray(x) for x in cache.to_arrays()]
    assert arrays[0].shape == (9, 4, 1, 32 if mode == 3 else 64)
    wider = [np.concatenate([x, x], axis=3) for x in arrays]
    again = jao.IndexerCache.from_arrays(*wider, head_dim=64, **options)
    assert jax.tree.structure(again) == jax.tree.structure(cache)
    assert_matches(again, cache)


@pytest.mark.thorough
@pytest.mark.parametrize(("mode", "element_format"), [(1, "e4m3"), (3, "e2m1")])
def test_vllm_layout(mode, element_format):
    x = np.random.default_rng(0).standard_normal((6, 128), np.float32)
    codes, scales = oracle.quantise(x, mode, element_format)
    blocks = [codes[rows].tobytes() + scales[rows].tobytes() for rows in (slice(3), slice(3, 6))]
    packed = np.frombuffer(b"".join(blocks), np.uint8).reshape(2, 3, -1)
    cache = jao.IndexerCache.empty(2, 3, 128, quant_mode=mode).write(x, np.arange(6))
    assert_matches(cache.to_vllm(), packed)
    assert_matches(jao.IndexerCache.from_vllm(packed, quant_mode=mode), cache)
    assert_matches(
        jao.IndexerCache.from_vllm(packed[:, :, None], quant_mode=mode), cache
    )  # DeepGEMM
