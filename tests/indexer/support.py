"""Inputs and assertions that the indexer's test modules share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.support import assert_matches

CACHE_FORMATS = [
    (0, "e4m3"),
    (0, "e5m2"),
    (1, "e4m3"),
    (1, "e5m2"),
    (1, "hifloat8"),
    (2, "hifloat8"),
    (3, "e2m1"),
    (3, "e1m2"),
]
X_SCALE = 3.0


def keys_of_every_magnitude(tokens, width, dtype):
    """Rows that span the dtype's range, with zeros, infinities and NaN among them."""
    rng, limits = np.random.default_rng(0), jnp.finfo(dtype)
    exponents = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1, tokens)[:, None]
    with np.errstate(over="ignore"):
        x = (rng.standard_normal((tokens, width)) * 2**exponents).astype(dtype)
    x[1], x[2, ::2], x[5::7, 3], x[6::9, -1] = 0, -0.0, -np.inf, np.nan
    return x


def assert_writes_like_oracle(x, slots, count, mode, element_format, implementation, **options):
    """Writes into a cache of `count` slots that has old contents, and wider rows than needed."""
    new_codes, new_scales = oracle.quantise(x, mode, element_format, **options)
    rng = np.random.default_rng(1)
    cache = rng.integers(0, 0x70, (count // 4, 4, 1, new_codes.shape[1] + 2), np.uint8)
    scales = rng.integers(0, 99, (count // 4, 4, 1, x.shape[1] // 32 + 1))
    scales = scales.astype(np.uint8 if mode in (0, 3) else np.float32)
    write = functools.partial(
        jao.indexer_quant_cache,
        quant_mode=mode,
        element_format=element_format,
        implementation=implementation,
        **options,
    )
    got_cache, got_scales = jax.block_until_ready(jax.jit(write)(cache, scales, x, slots))
    cache, scales, used = cache.copy(), scales.copy(), (slots >= 0) & (slots < count)
    cache.reshape(count, -1)[slots[used], :-2] = new_codes[used]
    if new_scales is not None:
        scales.reshape(count, -1)[slots[used], : new_scales.shape[1]] = new_scales[used]
    assert_matches(*(oracle.with_one_nan(each, element_format) for each in (got_cache, cache)))
    assert_matches(got_scales, scales)


def cache_of(x, block_size, mode=1, element_format="e4m3"):
    """A cache that holds keys `x` as the oracle quantises them, and those keys in float64."""
    codes, scales = oracle.quantise(x, mode, element_format, x_scale=X_SCALE)
    scales = np.zeros((len(x), 1), np.float32) if scales is None else scales
    convert = functools.partial(
        jao.IndexerCache.from_arrays,
        quant_mode=mode,
        element_format=element_format,
        x_scale=X_SCALE,
    )
    arrays = (each.reshape(-1, block_size, 1, each.shape[1]) for each in (codes, scales))
    keys = oracle.dequantise(codes, scales, mode, element_format, X_SCALE)
    if mode == 3:  # The oracle does not decode the scale 255 as NaN.
        keys[scales.repeat(32, axis=1) == 255] = np.nan
    return jax.jit(convert)(*arrays), keys


def write_arguments():
    """A valid call of `indexer_quant_cache`, with new arrays that it may donate."""
    return {
        "cache": jax.device_put(np.zeros((2, 4, 1, 64), jnp.float8_e4m3fn)),
        "cache_scale": jax.device_put(np.zeros((2, 4, 1, 1), np.float32)),
        "x": np.ones((2, 64), np.float16),
        "slot_mapping": np.array([0, 7]),
    }
