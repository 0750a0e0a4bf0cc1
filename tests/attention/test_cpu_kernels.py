"""The CPU kernels of sparse attention at the boundaries of their tilings, against float64 NumPy."""

import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.attention.operands import AttentionInputs, AttentionResults
from jax_ascend_ops.attention.operator import ATTENTION, GRADIENT
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.testing.comparison import Tolerance
from tests.attention import oracle
from tests.support import assert_matches, cpu_kernels, spec, thorough, tiled

pytestmark = cpu_kernels

SCALE, KEYS, ENTRIES = 0.2, 30, 41
CLOSE = Tolerance(ulps=8, absolute=3e-5)


def draw(groups, heads, key_width, value_width, *, is_mla):
    """Lists that keep from no key to all 41, so some several times. Key 0 is a stale NaN."""
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    slots = rng.integers(1, KEYS, (2, 4, ENTRIES), np.int32)
    for row, kept in zip(slots.reshape(8, -1), [41, 0, 1, 11, 12, 13, 24, 37], strict=True):
        row[rng.permutation(ENTRIES)[kept:]] = -1
    keys, values = (normal((2, KEYS, groups, width)) for width in (key_width, value_width))
    keys[:, 0] = values[:, 0] = np.nan
    shape = 2, 4, groups * heads
    inputs = AttentionInputs(
        normal((*shape, key_width)), keys, None if is_mla else values, slots, normal(shape[2])
    )
    return inputs, AttentionResults(normal((*shape, value_width)), normal(shape))


def both_passes(inputs, cotangents, *, queries, **knobs):
    attributes = {"scale": SCALE, "value_dim": cotangents.out.shape[3]}

    def run(inputs, cotangents):
        results = compute(ATTENTION, tiled("pallas_cpu", **knobs), inputs, **attributes)
        request = tiled("pallas_cpu", queries=queries, **knobs)
        operands = inputs, results, cotangents
        return results, compute(GRADIENT, request, *operands, for_keys=True, **attributes)

    return jax.tree.leaves(jax.jit(run)(inputs, cotangents))


@pytest.mark.parametrize(
    ("groups", "heads", "key_width", "value_width", "is_mla"),
    [
        (1, 37, 70, 33, True),
        (3, 5, 20, 45, False),
        thorough(2, 1, 1, 1, False),
        thorough(2, 16, 64, 64, True),
    ],
)
def test_chunks_waves_and_tiles_of_heads_that_do_not_come_out_even(
    groups, heads, key_width, value_width, is_mla
):
    inputs, cotangents = draw(groups, heads, key_width, value_width, is_mla=is_mla)
    options = {"scale": SCALE, "value_dim": value_width, "sinks": inputs.sinks}
    expected = (
        oracle.attend(*inputs[:4], **options),
        oracle.gradients(*inputs[:4], *cotangents, **options),
    )
    got = both_passes(inputs, cotangents, queries=3, keys=12, heads=16)
    assert_matches(got, list(map(np.float32, jax.tree.leaves(expected))), CLOSE)


def test_the_threads_change_no_bit_and_the_registers_at_most_a_rounding(monkeypatch):
    """LLVM is free to fuse a multiply and an add for one width of vector and not for another."""
    inputs, cotangents = draw(1, 37, 70, 33, is_mla=True)
    run = functools.partial(both_passes, inputs, cotangents, keys=12)
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: False)
    narrow = run(queries=3, heads=16, threads=8)
    assert_matches(run(queries=3, heads=16, threads=1), narrow)
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: True)
    assert_matches(run(queries=8, heads=64), narrow, CLOSE)


def test_scores_that_rise_or_fall_steeply_from_chunk_to_chunk():
    """The first chunk's scores overflow to -inf, and the others span more than exp can hold."""
    keys = np.concatenate([np.full(12, -3e38), np.linspace(-400, 400, 36)]).astype(np.float32)
    k, v = keys.reshape(1, -1, 1, 1), np.arange(48, dtype=np.float32).reshape(1, -1, 1, 1)
    q = np.full((1, 2, 1, 1), 2, np.float32)
    indices = np.int32([[np.arange(48), np.arange(48)[::-1]]])
    attend = functools.partial(jao.sparse_attention, scale=1.0, return_lse=True)
    got = attend(q, k, v, indices, implementation=tiled("pallas_cpu", keys=12))
    assert_matches(got, tuple(map(np.float32, oracle.attend(q, k, v, indices, scale=1))), CLOSE)


def test_both_passes_are_the_automatic_choice():
    def loss(q, k, indices):
        return jao.sparse_attention(q, k, None, indices, scale=SCALE, value_dim=512).sum()

    types = spec((1, 512, 16, 576)), spec((1, 4096, 1, 576)), spec((1, 512, 512), np.int32)
    calls = jao.explain(jax.grad(loss, (0, 1)), *types, device="cpu")
    assert [call.implementation for call in calls] == ["pallas_cpu"] * 2
