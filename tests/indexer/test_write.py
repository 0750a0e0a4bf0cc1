"""The bytes that the cache write stores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.cache_write.tiling import GPU_SWEEP
from tests.indexer import oracle
from tests.indexer.support import (
    assert_writes_like_oracle,
    keys_of_every_magnitude,
    write_arguments,
)
from tests.sampling import sample_product
from tests.support import (
    ACCELERATOR_KERNELS,
    EVERY_IMPLEMENTATION,
    GPU_KERNELS,
    TPU_KERNELS,
    XLA_AND_CPU,
    assert_matches,
    thorough,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")

NOT_INTERPRETED = ["reference", *XLA_AND_CPU]


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
@pytest.mark.parametrize(
    ("round_scale", "codes", "scale"),
    [(True, [0x78, 0xF0], 0x3B800000), thorough(False, [0x7E, 0xF6], 0x3B124925)],
)
def test_the_literals_of_canns_own_test(implementation, round_scale, codes, scale):
    cache, scales = jao.indexer_quant_cache(
        np.full((4, 1, 1, 64), 0xFF, np.uint8).view(jnp.float8_e4m3fn),
        np.full((4, 1, 1, 1), 7, np.float32),
        np.tile(np.float16([1.0, -0.5]), (4, 32)),
        [0, -1, 2, 3],
        round_scale=round_scale,
        implementation=implementation,
    )
    assert cache.dtype == jnp.float8_e4m3fn
    new, old = codes * 32, [0xFF] * 64
    assert np.asarray(cache).view(np.uint8)[:, 0, 0].tolist() == [new, old, new, new]
    assert np.asarray(scales).view(np.uint32).ravel().tolist() == [scale, 0x40E00000, scale, scale]


@pytest.mark.parametrize("implementation", NOT_INTERPRETED)
@pytest.mark.parametrize(
    ("mode", "element_format", "dtype", "options"),
    [
        (0, "e4m3", np.float32, {}),
        thorough(0, "e5m2", np.float16, {}),
        thorough(1, "e4m3", np.float32, {}),
        thorough(1, "e5m2", jnp.bfloat16, {}),
        thorough(1, "e4m3", np.float16, {"round_scale": False}),
        (1, "hifloat8", np.float32, {"round_scale": False}),
        (2, "hifloat8", np.float32, {"x_scale": -3e30}),
        thorough(3, "e2m1", np.float32, {}),
        (3, "e1m2", jnp.bfloat16, {}),
    ],
)
def test_every_magnitude(mode, element_format, dtype, options, implementation):
    x = keys_of_every_magnitude(3000, 64, dtype)
    slots = np.random.default_rng(2).permutation(3200)[:3000] - 100
    assert_writes_like_oracle(x, slots, 3000, mode, element_format, implementation, **options)


@pytest.mark.parametrize(
    ("strategy", "device", "mode", "element_format", "width"),
    [
        thorough("short_rows", "cpu", 1, "e4m3", 256),
        ("long_rows", "cpu", 1, "e4m3", 288),
        thorough("groups", "cpu", 0, "e4m3", 96),
        thorough("groups", "h100", 3, "e2m1", 96),
        thorough("groups_then_pack", "cpu", 3, "e2m1", 96),
    ],
)
def test_each_strategy_of_xla(strategy, device, mode, element_format, width):
    """Each column holds the largest element of one key, so no part of a row can be overlooked."""
    x = np.random.default_rng(0).standard_normal((width, width), np.float32)
    np.fill_diagonal(x, 100)
    slots = np.arange(width)
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(width // 4, 4, width, quant_mode=mode))
    write = functools.partial(jao.IndexerCache.write, implementation="xla")
    assert jao.explain(write, cache, x, slots, device=device)[0].tiling.strategy == strategy
    forced = tiled("xla", strategy=strategy)
    assert_writes_like_oracle(x, slots, width, mode, element_format, forced)


@pytest.mark.parametrize("implementation", NOT_INTERPRETED)
@pytest.mark.thorough
def test_an_unrounded_subnormal_scale_is_within_one_step(implementation):
    """Such a scale is rounded twice, where CANN rounds once. docs/indexer.md states this limit."""
    x = np.ldexp(np.random.default_rng(0).uniform(1, 2, (64, 1)), -119).astype(np.float32)
    x, cache = x.repeat(32, 1), jao.IndexerCache.empty(1, 64, 32, round_scale=False)
    codes, scales = jax.tree.leaves(cache.write(x, np.arange(64), implementation=implementation))
    exact_codes, exact_scales = oracle.quantise(x, 1, "e4m3", round_scale=False)
    assert_matches(codes, exact_codes)
    steps = np.asarray(scales).view(np.int32) - exact_scales.view(np.int32)
    assert np.abs(steps).max() <= 1


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@sample_product(
    3,
    knobs=GPU_SWEEP,
    case=[(1, "e4m3", 1, 32), (1, "hifloat8", 19, 192), (0, "e5m2", 67, 96), (3, "e2m1", 67, 64)],
)
def test_each_tiling_of_the_gpu_kernel(implementation, knobs, case):
    """The odd shapes end in a partial block, and have keys that need the general arithmetic."""
    mode, element_format, tokens, width = case
    x = keys_of_every_magnitude(tokens + 6, width, jnp.bfloat16)[3:-3]
    slots = np.random.default_rng(3).permutation(51 + tokens // 9 - np.arange(tokens))
    forced = tiled(implementation, **knobs)
    assert_writes_like_oracle(x, slots, 52, mode, element_format, forced)


@pytest.mark.parametrize("implementation", TPU_KERNELS)
@pytest.mark.parametrize(
    ("mode", "element_format", "dtype", "width"),
    [
        (0, "e4m3", jnp.bfloat16, 64),
        thorough(1, "e5m2", np.float16, 32),
        thorough(3, "e2m1", np.float32, 64),
    ],
)
def test_the_tpu_kernel_loses_no_write_when_tokens_share_a_tile(
    implementation, mode, element_format, dtype, width
):
    """Two blocks, the last one partial, both write to the same tiles."""
    slots = np.random.default_rng(3).permutation(np.arange(-8, 148))[:70]
    x = keys_of_every_magnitude(70, width, dtype)
    assert_writes_like_oracle(x, slots, 140, mode, element_format, implementation)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_kernels_on_an_indexer_cache(implementation):
    x, slots = (
        keys_of_every_magnitude(9, 128, jnp.bfloat16),
        np.int32([255, 0, 1, 31, 32, 127, 128, 2, 200]),
    )
    cache = jao.IndexerCache.empty(4, 64, 128).write(x, slots, implementation=implementation)
    codes, scales = (np.asarray(each).reshape(256, -1) for each in cache.to_arrays())
    expected = oracle.quantise(x, 1, "e4m3")
    assert_matches(codes[slots], expected[0].view(codes.dtype))
    assert_matches(scales[slots], expected[1])
    assert not np.delete(codes.view(np.uint8), slots, 0).any()


def test_a_traced_slot_given_twice_harms_no_other():
    cache = jax.jit(jao.IndexerCache.write)(
        jao.IndexerCache.empty(1, 4, 32),
        np.float32([[1], [2], [4]]).repeat(32, 1),
        np.int32([1, 3, 1]),
    )
    assert cache.read([0, 2, 3])[:, 0].tolist() == [0, 0, 2]


@pytest.mark.parametrize("implementation", [thorough("reference"), *XLA_AND_CPU])
@pytest.mark.parametrize(
    ("mode", "dtype", "scale_dtype", "code"),
    [
        (" MXFP8", jnp.float8_e5m2, jnp.float8_e8m0fnu, 0x78),
        ("mxfp4", jnp.float4_e2m1fn, jnp.float8_e8m0fnu, 6),
        ("HiFloat8", jnp.float8_e4m3fn, np.float32, 8),
    ],
)
def test_typed_caches_and_mode_names(mode, dtype, scale_dtype, code, implementation):
    old = np.zeros((1, 2, 1, 34), dtype), np.ones((1, 2, 1, 1), scale_dtype)
    new = jao.indexer_quant_cache(
        *old, np.ones((1, 32), np.float16), [1], quant_mode=mode, implementation=implementation
    )
    assert [(x.shape, x.dtype) for x in new] == [(x.shape, x.dtype) for x in old]
    assert np.asarray(new[0]).view(np.uint8)[0, :, 0].tolist() == [[0] * 34, [code] * 32 + [0, 0]]


def test_no_tokens_and_hugely_negative_slots_write_nothing():
    no_tokens = {"x": np.ones((0, 64)), "slot_mapping": [], "implementation": "interpret_tpu"}
    for change in (no_tokens, {"slot_mapping": [-(2**32), -1]}):
        written = jao.indexer_quant_cache(**(write_arguments() | change))
        assert_matches(written, (write_arguments()["cache"], write_arguments()["cache_scale"]))


def test_there_is_no_gradient():
    def loss(x, stop):
        return (jao.indexer_quant_cache(**(write_arguments() | {"x": stop(x)}))[1].sum() * x).sum()

    x = jnp.full((2, 64), 448.0)
    with pytest.raises(TypeError, match="indexer_quant_cache has no gradient"):
        jax.grad(loss)(x, lambda x: x)
    assert (jax.grad(loss)(x, jax.lax.stop_gradient) == 2).all()
