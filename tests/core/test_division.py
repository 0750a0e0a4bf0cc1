"""Division for GPUs. Its arithmetic is plain jnp, so a CPU can run it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops.core import division
from jax_ascend_ops.pallas.backends.gpu import arithmetic

TINY = np.finfo(np.float32).tiny


def flushed_quotient(a, b):
    a, b = (np.where(abs(x) < TINY, np.copysign(0, x), x).astype(np.float64) for x in (a, b))
    exact = a / b
    return np.where(abs(exact) < TINY, np.copysign(0, exact), exact).astype(np.float32)


def test_a_gpus_quotient_has_the_bits_of_a_cpus():
    fractions = np.array([0, 1, 2**22, 2**23 - 2, 2**23 - 1])
    exponents = np.array([0, 1, 2, 126, 127, 128, 253, 254, 255, 256, 257, 383, 511])
    edges = (exponents[:, None] << 23 | fractions).ravel()
    pairs = np.reshape(np.meshgrid(edges, edges), (2, -1))
    random = np.random.default_rng(0).integers(2**32, size=(2, 2**18))
    a, b = np.hstack([pairs, random]).astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        expected = flushed_quotient(a, b)
    actual, is_number = np.asarray(jax.jit(arithmetic.divide)(a, b)), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~is_number)
    np.testing.assert_array_equal(actual[is_number].view("i4"), expected[is_number].view("i4"))


@pytest.mark.parametrize("error", [-16, -2, 1, 16])
def test_an_inexact_reciprocal_is_corrected_even_next_to_a_tie(error):
    b = np.random.default_rng(0).integers(2**23, 2**24, 2**12) | 1
    # These dividends leave a remainder as near to half of the divisor as there is.
    near = [
        [(each + side) // 2 * pow(2**shift, -1, each) % each for each in b.tolist()]
        for shift in (23, 24)
        for side in (-1, 1)
    ]
    a = np.array([*near, b, b - 1, b + 1, np.full_like(b, 2**23)])
    a = np.where(a < 2**23, a + b, a).clip(max=2**24 - 1)
    reciprocal = ((2**23 / b).astype(np.float32).view(np.int32) + error).view(np.float32)
    fraction, borrow = jax.jit(arithmetic.divide_fractions)(a - 2**23, b - 2**23, reciprocal)
    expected = (a.astype(np.float32) / b.astype(np.float32)).view(np.int32)
    np.testing.assert_array_equal((127 - borrow << 23) + fraction, expected)


def test_only_a_gpus_program_corrects_the_quotient():
    traced = jax.jit(division.divide).trace(np.ones(3, np.float32), np.float32(3))
    for platform in ("cpu", "tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("bitcast_convert" in text) == (platform == "cuda")


def test_transformations():
    a, b = np.arange(1, 7, dtype=np.float32).reshape(2, 3), np.float32([3, 7, 41])
    np.testing.assert_array_equal(jax.vmap(division.divide, (None, 0))(a, b), a / b[:, None, None])
    np.testing.assert_array_equal(jax.vmap(division.divide, (1, 0), 1)(a, b), a / b)

    by_a, by_b = jax.grad(lambda a, b: division.divide(a, b).sum(), (0, 1))(a, b)
    np.testing.assert_allclose(by_a, np.broadcast_to(1 / b, a.shape), rtol=1e-6)
    np.testing.assert_allclose(by_b, -a.sum(0) / b**2, rtol=1e-6)
    assert jax.jvp(lambda a: division.divide(a, np.int32(4)), (a * np.inf,), (a,))[1][0, 0] == 0.25

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(division.divide), platforms=("cpu", "cuda"))(rows, b)
    np.testing.assert_array_equal(exported.call(a, b), a / b)
