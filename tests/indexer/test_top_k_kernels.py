"""The kernels that select the best positions, against NumPy's stable sort."""

import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.indexer.operator import BEST_POSITIONS
from tests.support import (
    GPU_KERNELS,
    assert_matches,
    cpu_kernels,
    needs_gpu_kernels,
    spec,
    thorough,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")


def hard_rows(width):
    """Scores with ties at the threshold, keys that differ only in their last bit, and specials."""
    rng = np.random.default_rng(width)
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1, 3e38, -3e38]
    neighbours = (np.float32(1).view(np.int32) + rng.integers(-3, 3, width)).astype(np.int32)
    rows = [
        rng.standard_normal(width),
        -np.abs(rng.standard_normal(width)),
        rng.integers(-2, 3, width),
        rng.choice(specials, width),
        rng.choice(specials[:2], width),
        neighbours.view(np.float32),
        np.arange(width),
        *(np.full(width, x) for x in (7, -np.inf, np.nan)),
    ]
    return np.float32(rows)


def assert_selects_exactly(request, scores, limits, top_k):
    expected = np.full((*limits.shape, top_k), -1, np.int32)
    for at, limit in np.ndenumerate(limits):
        visible = np.where(np.isnan(scores[at]), np.inf, scores[at])[:limit]
        best = np.argsort(-visible, kind="stable")[:top_k]
        expected[at][: len(best)] = best
    select = functools.partial(compute, BEST_POSITIONS, request, top_k=top_k)
    assert_matches(jax.jit(select)(scores, limits), expected)


@cpu_kernels
@pytest.mark.parametrize(
    ("width", "top_k"), [(1000, 300), (7, 9), thorough(33, 1), thorough(1, 1), thorough(64, 64)]
)
def test_the_cpu_kernel_is_exact(width, top_k):
    near = [0, 1, top_k - 1, top_k, top_k + 1, width - 1, width]
    rows = hard_rows(width)
    limits = np.broadcast_to(np.int32(near).clip(0, width), (len(rows), len(near)))
    scores = np.broadcast_to(rows[:, None], (*limits.shape, width))
    assert_selects_exactly(tiled("pallas_cpu"), scores, limits, top_k)


@pytest.mark.parametrize("implementation", GPU_KERNELS)
def test_the_gpu_kernel_is_exact_over_two_rounds(implementation):
    """A row has two segments of 512. The limits leave the second whole, short or empty."""
    limits = np.int32([[901], [513], [900], [901], [600], [700], [641], [512], [127], [0]])
    assert_selects_exactly(tiled(implementation, segment=512), hard_rows(901)[:, None], limits, 128)


@needs_gpu_kernels
def test_a_named_gpu_kernel_leaves_a_very_large_top_k_to_xla():
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(200, 64, 64))
    operands = spec((1, 1, 8, 64), jax.numpy.float8_e4m3fn), spec((1, 1, 8)), cache
    lists = spec((1, 200), np.int32), spec((1,), np.int32)
    best = functools.partial(jao.lightning_indexer, top_k=8193, implementation="pallas_gpu")
    text = jax.jit(best).trace(*operands, *lists).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 1
    assert "chlo.top_k" in text
