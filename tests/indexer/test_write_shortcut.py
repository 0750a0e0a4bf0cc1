"""The GPU cache write's cheap arithmetic. It is elementwise jnp, so it needs no interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops.indexer.kernels.write_shortcut import WriteShortcut
from jax_ascend_ops.indexer.quantiser import Quantiser
from tests.indexer import oracle
from tests.indexer.support import keys_of_every_magnitude
from tests.support import assert_matches


def keys_near_ties(largest):
    """Every float with 5 significant bits in 24 binades, and both neighbours, beside `largest`."""
    exact = np.ldexp(np.arange(16, 32, dtype=np.float32), -np.arange(4, 28)[:, None]).ravel()
    x = np.stack([np.nextafter(exact, 0), exact, np.nextafter(exact, 9)]).reshape(-1, 16)
    x = np.hstack([x, -x[:, ::-1]])
    return np.vstack([x, np.hstack([x[:, :-1], np.full_like(x[:, :1], largest)])])


@pytest.mark.parametrize(
    ("mode", "element_format", "options", "converts_fp8"),
    [
        (0, "e4m3", {}, False),
        (0, "e5m2", {}, True),
        (1, "e4m3", {}, True),
        (1, "e5m2", {"round_scale": False}, False),
        (1, "hifloat8", {"round_scale": False}, False),
        (2, "hifloat8", {"x_scale": -0.5}, False),
        (3, "e2m1", {}, False),
        (3, "e1m2", {"ceil_scale": True}, False),
    ],
)
def test_ordinary_groups_get_the_oracles_bytes(mode, element_format, options, converts_fp8):
    fields = {"round_scale": True, "x_scale": 1.0, "source": np.dtype(np.float32)} | options
    shortcut = WriteShortcut(Quantiser(mode, element_format, **fields), converts_fp8)

    @jax.jit
    def quantise(x):
        amax = shortcut.magnitude_bits(x).max(1, keepdims=True)
        scale, factor = shortcut.scale_and_factor(amax)
        codes, table = shortcut.codes(x, factor), shortcut.table()
        codes = codes if table is None else table[codes]
        return codes.astype(jnp.uint8), scale, shortcut.needs_general(amax)[:, 0]

    ordinary = np.vstack([keys_near_ties(2), np.float32([[0, -0.0] * 16])])
    x = np.vstack([ordinary, keys_of_every_magnitude(3000, 32, np.float32)])
    codes, scales, is_rare = map(np.asarray, quantise(x))
    assert not is_rare[: len(ordinary)].any()
    codes, scales = codes[~is_rare], scales[~is_rare]
    expected_codes, expected_scales = oracle.quantise(x[~is_rare], mode, element_format, **options)
    assert_matches(codes[:, ::2] + 16 * codes[:, 1::2] if mode == 3 else codes, expected_codes)
    if mode != 2:
        expected_bits = expected_scales.view(np.int32) if mode == 1 else expected_scales
        assert_matches(scales, expected_bits.astype(np.int32))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_e2m1_of_every_16_bit_float_below_8(dtype):
    """Such keys have arithmetic of their own. Each group ends in a 4, so its scale is 1."""
    values = np.arange(np.array(8, dtype).view(np.uint16), dtype=np.uint16).view(dtype)
    x = np.hstack([values.reshape(-1, 16), np.full((values.size // 16, 16), 4, dtype)])
    shortcut = WriteShortcut(Quantiser(3, "e2m1", True, 1.0, np.dtype(dtype)), converts_fp8=False)
    one = np.float32(1).view(np.int32)
    codes = np.asarray(jax.jit(shortcut.codes)(x.astype(np.float32), one)).astype(np.uint8)
    assert_matches(codes[:, ::2] + 16 * codes[:, 1::2], oracle.quantise(x, 3, "e2m1")[0])
