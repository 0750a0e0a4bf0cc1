"""JAX's debugging modes have no objection to valid input, and still find a real NaN."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.indexer import oracle
from tests.indexer.support import X_SCALE, cache_of
from tests.support import assert_matches, thorough

CLOSE = Tolerance(ulps=8, absolute=5e-5)
SIZE = 2
# The first sequence leaves slot 0 and a table entry unused, and the second has no keys.
TABLE, LENGTHS = np.int32([[2, 1, -1], [99, 0, 0]]), np.int32([3, 0])
KEYS = np.random.default_rng(0).standard_normal((6, 32), np.float32)
Q = np.random.default_rng(1).standard_normal((2, 2, 1, 32), np.float32)
WEIGHTS = np.float32([[[2], [-1]], [[1], [1]]])


def checked(function, *arguments):
    error, result = jax.jit(checkify.checkify(function, checkify.all_checks))(*arguments)
    error.throw()
    return result


def op_by_op(function, *arguments, debug_infs=False):
    with jax.debug_nans(True), jax.debug_infs(debug_infs), jax.disable_jit():
        return function(*arguments)


def with_debug_infs(function, *arguments):
    with jax.debug_nans(True), jax.debug_infs(True):
        return function(*arguments)


def with_a_stale_nan(mode=1, element_format="e4m3"):
    keys = KEYS.copy()
    keys[[0, 3]] = np.nan
    return cache_of(keys, SIZE, mode, element_format)


@pytest.mark.parametrize("debugged", [checked, thorough(op_by_op)])
@pytest.mark.parametrize("implementation", [None, thorough("reference")])
@pytest.mark.parametrize(("mode", "element_format"), [(1, "e4m3"), thorough(3, "e2m1")])
def test_the_gradient_of_the_scores(mode, element_format, implementation, debugged):
    cache, keys = with_a_stale_nan(mode, element_format)

    def loss(weights, q):
        scores = jao.indexer_scores(
            q, weights, cache, TABLE, LENGTHS, implementation=implementation
        )
        return jnp.where(jnp.isinf(scores), 0, scores).sum()

    d_weights, _ = debugged(jax.grad(loss, (0, 1)), WEIGHTS, Q)
    unweighted = oracle.scores(Q, np.ones_like(WEIGHTS), keys, SIZE, TABLE, LENGTHS)
    expected = np.where(np.isinf(unweighted), 0, unweighted).sum(2, keepdims=True)
    assert_matches(d_weights, expected.astype(np.float32), CLOSE)


@pytest.mark.thorough
@pytest.mark.parametrize("debugged", [checked, functools.partial(op_by_op, debug_infs=True)])
@pytest.mark.parametrize("implementation", [None, "reference"])
def test_the_lightning_indexer(implementation, debugged):
    cache, keys = with_a_stale_nan()
    select = functools.partial(jao.lightning_indexer, top_k=4, implementation=implementation)
    best = debugged(select, Q, WEIGHTS, cache, TABLE, LENGTHS)
    scores = oracle.scores(Q, WEIGHTS, keys, SIZE, TABLE, LENGTHS)
    order = np.argsort(-scores, kind="stable")[..., :4]
    expected = np.where(np.isinf(np.take_along_axis(scores, order, 2)), -1, order)
    assert best.tolist() == expected.tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("implementation", "debugged"),
    [
        (None, checked),
        (None, op_by_op),
        (None, with_debug_infs),
        ("reference", checked),
        ("reference", functools.partial(op_by_op, debug_infs=True)),
    ],
)
@pytest.mark.parametrize(
    ("mode", "element_format", "options"),
    [
        (1, "e4m3", {}),
        (0, "e5m2", {}),
        (2, "hifloat8", {"x_scale": X_SCALE}),
        (3, "e2m1", {}),
        (3, "e1m2", {"ceil_scale": True}),
    ],
)
def test_writing_converting_and_reading(mode, element_format, options, implementation, debugged):
    """One token is skipped, one key is all zeros, and one of the slots read is negative."""
    x = KEYS[:3] * np.float32([[1], [1], [0]])
    options = {"element_format": element_format, **options}

    def write_and_read(x, slots):
        cache = jao.IndexerCache.empty(3, SIZE, 32, quant_mode=mode, **options)
        arrays = cache.write(x, slots, implementation=implementation).to_arrays()
        cache = jao.IndexerCache.from_arrays(*arrays, quant_mode=mode, **options)
        return cache.read(slots, implementation=implementation)

    keys = debugged(write_and_read, x, np.int32([5, -1, 0]))
    stored = oracle.quantise(x, mode, **options)
    expected = oracle.dequantise(*stored, mode, element_format, X_SCALE) * [[1], [0], [1]]
    assert_matches(keys + 0, expected.astype(np.float32) + 0, CLOSE)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", [contextlib.nullcontext, jax.disable_jit])
def test_debug_nans_still_finds_a_visible_nan(mode):
    cache, _ = with_a_stale_nan()
    with jax.debug_nans(True), mode(), pytest.raises(FloatingPointError):
        jao.indexer_scores(Q, WEIGHTS, cache, TABLE, np.int32([4, 0]))
