"""The default tolerance must fail wrong results that hide beside large ones, and pass right ones.

Expected values are computed in float64 NumPy, and rounded once.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops import testing

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])


def report(actual, expected, dtype):
    actual, expected = (np.asarray(x).astype(dtype) for x in (actual, expected))
    return testing.compare(lambda: actual, against=lambda: expected)


def normal(*shape, dtype=np.float64, seed=0):
    """Values that `dtype` holds exactly, as float64."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype).astype(float)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


POSITIONS = np.arange(64 * 64).reshape(64, 64)
KEPT = {
    "all but one": POSITIONS != 70,
    "a tenth": POSITIONS % 10 == 0,
    "a thousandth": POSITIONS % 1000 == 0,
    "causal": np.tri(64, dtype=bool),
    "unpadded": POSITIONS % 64 < 6,
    "three of four": np.array([True, True, False, True]),
    "one of three": np.array([False, True, False]),
}


@each_dtype
@pytest.mark.parametrize("pattern", KEPT)
def test_masks_do_not_widen_the_tolerance_of_logits(dtype, pattern):
    kept, lowest = KEPT[pattern], float(jnp.finfo(dtype).min)
    for size in (1, 1e-3):
        logits = size * normal(*kept.shape)
        for mask in (max(-1e9, lowest), lowest, logits - 1e4, -np.inf):
            for factor, is_right in ((-100, False), (1.1, False), (1 + 1e-6, True)):
                actual, expected = (np.where(kept, x, mask) for x in (logits * factor, logits))
                assert report(actual, expected, dtype).ok == is_right, (size, factor)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_nor_do_outliers_of_many_sizes(dtype):
    x, other = normal(64, 64), normal(64, 64, seed=1)
    many, without_a_gap = 1e9 * other, other * 10.0 ** (1 + POSITIONS % 7)
    for kept, outliers in ((KEPT["a tenth"], many), (~KEPT["a tenth"], without_a_gap)):
        assert not report(np.where(kept, 0, outliers), np.where(kept, x, outliers), dtype)


@each_dtype
@pytest.mark.parametrize("threshold", [2e-3, 1e-6])
def test_small_probabilities_must_not_be_zeroed(dtype, threshold):
    logits = 3 * normal(4, 4096)
    logits[:, 0] = 14
    causal = np.where(KEPT["causal"], 4 * normal(64, 64), -np.inf)
    for p in (softmax(logits), softmax(logits[0]), softmax(logits).T, softmax(causal)):
        assert not report(np.where(p < threshold, 0, p), p, dtype)
    unnormalised = np.exp(logits - 14)
    assert not report(np.where(unnormalised < 2e-3, 0, unnormalised), unnormalised, dtype)


@each_dtype
def test_large_rows_do_not_hide_a_wrong_small_one(dtype):
    expected = normal(64, 64) * np.where(np.arange(64) % 4, 1, 1e4)[:, None]
    actual = expected.copy()
    actual[1] *= -1
    assert not report(actual, expected, dtype)
    assert not report(actual.T, expected.T, dtype)


@each_dtype
def test_the_zeros_of_an_additive_mask_must_stay_zeros(dtype):
    expected = np.where(KEPT["unpadded"], 0, -1e4)
    assert not report(np.where(KEPT["unpadded"], -0.01, expected), expected, dtype)


def test_the_small_entries_of_a_cross_entropy_gradient_must_not_be_zeroed():
    gradient = softmax(3 * normal(8, 4096)) - np.eye(8, 4096)
    assert not report(np.where(abs(gradient) < 2e-3, 0, gradient), gradient, jnp.bfloat16)


@each_dtype
def test_an_attention_gradient_passes_though_whole_rows_cancel(dtype):
    def query_gradient(q, k, v, cotangent):
        p = softmax(np.where(np.tri(len(q)), q @ k.T, -1e9).astype(q.dtype))
        return p * (cotangent @ v.T - (cotangent * (p @ v)).sum(-1, keepdims=True)) @ k

    operands = normal(4, 128, 64, dtype=np.float32)
    assert report(query_gradient(*np.float32(operands)), query_gradient(*operands), dtype)


def products(a, b, rounded_to):
    """`a @ b` as a kernel might compute it, in two rounded halves, and in float64."""
    halves = (np.float32(a[:, k::2]) @ np.float32(b[k::2]) for k in range(2))
    return sum(np.float32(half.astype(rounded_to)) for half in halves), a @ b


@each_dtype
@pytest.mark.parametrize("rounds_intermediates", [False, True])
@pytest.mark.parametrize(("m", "n"), [(1, 512), (2, 2), (96, 96), (1000, 3)])
def test_right_products_pass_though_they_cancel(dtype, rounds_intermediates, m, n):
    a, b = normal(m, 256, dtype=dtype), normal(256, n, dtype=dtype)
    actual, expected = products(a, b, dtype if rounds_intermediates else np.float32)
    erfc = np.vectorize(math.erfc)
    gelu = actual * np.float32(1 + np.vectorize(math.erf)(actual / 2**0.5)) / 2
    assert report(gelu, expected * erfc(-expected / 2**0.5) / 2, dtype)
    for then in (
        lambda y: y,
        lambda y: np.maximum(y, 0),
        lambda y: y * y,
        lambda y: softmax(y / 8),
        lambda y: np.where(np.tri(m, n), y, -1e4),
        lambda y: y * np.geomspace(1e-2, 1e2, m)[:, None],
        lambda y: y * np.geomspace(1e-2, 1e2, n),
    ):
        assert report(then(actual), then(expected), dtype)


@each_dtype
def test_the_noise_in_an_identity_matrix_passes(dtype):
    q = np.linalg.qr(normal(48, 48))[0].astype(np.float32).astype(float)
    assert report(*products(q.T, q, np.float32), dtype)


@each_dtype
def test_long_sums_pass_in_any_order(dtype):
    terms = normal(100, 4096, dtype=dtype)
    assert report(np.cumsum(np.float32(terms), 1)[:, -1], terms.sum(1), dtype)


@each_dtype
def test_a_softmax_that_rounds_every_step_and_flushes_to_zero_passes(dtype):
    logits = (normal(4, 4096) * [[1], [4], [8], [30]]).astype(dtype)
    assert report(jax.nn.softmax(logits), softmax(logits.astype(float)), dtype)


def test_arrays_with_nothing_to_measure_by():
    assert not report([0, 1e-20], [0, 0], np.float32)
    assert not report([1, 1], [np.nan, np.inf], np.float32)
    assert report(3 + 1e-5, 3, np.float32)
    assert not report(3 + 1e-4, 3, np.float32)
    assert not report([2, -1e308, -1e308], [1, -1e308, -1e308], np.float64)
