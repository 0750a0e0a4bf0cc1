"""The cache's number formats, on every code and every 16-bit input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops.indexer.formats import FORMATS, decode_e8m0
from tests.indexer import oracle as cache_oracle
from tests.support import assert_matches

each_format = pytest.mark.parametrize("name", FORMATS)


@each_format
def test_every_code(name):
    expected = cache_oracle.values(name)
    assert_matches(jax.jit(FORMATS[name].decode)(np.arange(expected.size)), expected)


def test_hifloat8_samples():
    codes = np.int32([0x08, 0x18, 0x40, 0x6E, 0x7E, 0x01, 0xEF])
    expected = [1, 0.5, 16, 32768, 2**-15, 2**-22, -np.inf]
    assert FORMATS["hifloat8"].decode(codes).tolist() == expected


def test_every_e8m0_code():
    codes = np.arange(256, dtype=np.uint8)
    expected = codes.view(jnp.float8_e8m0fnu).astype(np.float32)
    assert_matches(decode_e8m0(codes.astype(np.int32)), expected)


@each_format
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@np.errstate(invalid="ignore", over="ignore")
def test_every_16_bit_input_and_its_float32_neighbours(name, dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    x = np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])
    codes = jax.jit(FORMATS[name].encode)(np.abs(x), np.signbit(x).astype(np.int32))
    known = ~np.isnan(x) | (FORMATS[name].bits == 8)  # FP4 has no NaN, and is never given one
    got, expected = (
        cache_oracle.with_one_nan(each, name)[known]
        for each in (codes.astype(np.uint8), cache_oracle.encode(name, x))
    )
    assert_matches(got, expected)
