"""The number formats on every code and every 16-bit input, and the reference's arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops.indexer import ieee, reference
from jax_ascend_ops.indexer.formats import FORMATS, decode_e8m0
from tests.indexer import oracle
from tests.support import assert_matches

each_format = pytest.mark.parametrize("name", FORMATS)


@each_format
def test_every_code(name):
    expected = oracle.values(name)
    assert_matches(jax.jit(FORMATS[name].decode)(np.arange(expected.size)), expected)


def test_hifloat8_samples():
    codes = np.int32([0x08, 0x18, 0x40, 0x6E, 0x7E, 0x01, 0xEF])
    expected = [1, 0.5, 16, 32768, 2**-15, 2**-22, -np.inf]
    assert jax.jit(FORMATS["hifloat8"].decode)(codes).tolist() == expected


def test_every_e8m0_code():
    codes = np.arange(256, dtype=np.uint8)
    expected = codes.view(jnp.float8_e8m0fnu).astype(np.float32)
    assert_matches(jax.jit(decode_e8m0)(codes.astype(np.int32)), expected)


def encode_like_xla_and_the_kernels(x, name):
    return FORMATS[name].encode(jnp.abs(x), jnp.signbit(x).astype(jnp.int32)).astype(jnp.uint8)


@each_format
@pytest.mark.parametrize("encode", [encode_like_xla_and_the_kernels, reference.encode])
@np.errstate(invalid="ignore", over="ignore")
def test_every_16_bit_input_and_its_float32_neighbours(name, encode):
    bits = np.arange(2**16, dtype=np.uint16)
    exact = np.concatenate([bits.view(t).astype(np.float32) for t in (np.float16, jnp.bfloat16)])
    x = np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])
    codes = jax.jit(encode, static_argnums=1)(x, name)
    is_defined = ~np.isnan(x) | (FORMATS[name].bits == 8)  # FP4 has no NaN, and is never given one.
    got, expected = (
        oracle.with_one_nan(each, name)[is_defined] for each in (codes, oracle.encode(name, x))
    )
    assert_matches(got, expected)


def random_floats(seed, stop=2**32):
    """float32 with uniformly random bits below `stop`, after zero and some subnormals."""
    bits = np.random.default_rng(seed).integers(0, stop, 2**16, np.uint32)
    bits[:2400] >>= np.arange(9, 33, dtype=np.uint32).repeat(100)
    return bits.view(np.float32)


@np.errstate(all="ignore")
def test_the_references_product_keeps_subnormals():
    a, b = random_floats(0), random_floats(1)[::-1]
    got, exact = np.asarray(jax.jit(ieee.multiply)(a, b)), a * b
    is_subnormal = np.abs(exact) <= np.finfo(np.float32).tiny
    assert_matches(got[~is_subnormal], exact[~is_subnormal])
    steps = got.view(np.int32)[is_subnormal] - exact.view(np.int32)[is_subnormal]
    assert np.abs(steps).max() <= 1  # These are rounded twice.


@np.errstate(all="ignore")
def test_the_references_reciprocal_is_correctly_rounded():
    x = random_floats(2, stop=253 << 23)
    assert_matches(jax.jit(ieee.reciprocal)(x), 1 / x)
