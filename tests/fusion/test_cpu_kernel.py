"""The CPU's matmul kernel at the boundaries of its tiling, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.backends.cpu import host
from tests.fusion.support import BF16
from tests.sampling import sample_product
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels

SMALL = tiled("pallas_cpu", rows=12, columns=32, depth=16)


def gated(transposes, dtype):
    """Two products of one packed weight, with a matrix, a row, a column and a scalar after them."""

    def layer(x, w, matrix, row, column, scalar):
        x, w = (each.mT if flag else each for each, flag in zip((x, w), transposes, strict=True))
        sums = jnp.matmul(x, w, preferred_element_type=jnp.int32 if dtype == np.int8 else "f4")
        gate, up = jnp.split(sums.astype(jnp.float32), 2, axis=-1)
        y = gate - 2 * up + matrix * row[None, None] + column * scalar
        return y, y > 0

    return layer


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16, np.int8])
@sample_product(
    1,
    extents=[(1, 1, 1), (13, 37, 71), (25, 16, 32), (5, 70, 7)],
    transposes=[(False, False), (False, True), (True, False), (True, True)],
)
def test_any_extents_and_layouts(dtype, extents, transposes):
    """The operands are integers over all of int8's range, so every sum is exact."""
    (m, n, k), rng = extents, np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, shape).astype(dtype) for shape in ((2, m, k), (k, 2 * n)))
    others = [rng.integers(-9, 9, shape).astype("f4") for shape in ((2, m, n), n, (1, m, 1), ())]
    stored = [
        each.swapaxes(-1, -2).copy() if flag else each
        for each, flag in zip((x, w), transposes, strict=True)
    ]
    fused = jao.fuse(gated(transposes, dtype), implementation=SMALL)
    (region,) = fused.plan(*stored, *others).regions
    assert region.template == "UBFuse"
    gate, up = np.split(np.float64(x) @ np.float64(w), 2, axis=-1)
    expected = np.float32(gate - 2 * up + others[0] * others[1] + others[2] * others[3])
    assert_matches(fused(*stored, *others), (expected, expected > 0))


def test_the_overlap_of_the_last_part_of_k_is_summed_once_even_if_it_is_infinite():
    x, w = np.ones((2, 17), np.float32), np.ones((17, 3), np.float32)
    x[0, 8], w[8, 1] = np.inf, -1
    got = jao.matmul(x, w, implementation=SMALL)
    assert got.tolist() == [[np.inf, -np.inf, np.inf], [17, 15, 17]]


def test_fewer_terms_than_panels():
    x, w = np.ones((5, 2), np.float32), np.ones((2, 531), np.float32)
    assert_matches(jao.matmul(x, w, implementation="pallas_cpu"), np.full((5, 531), 2, np.float32))


def test_int8_sums_at_the_extremes_are_exact():
    """A product of bytes that saturates in 16 bits, as x86's pmaddubsw does, would fail here."""
    x = np.int8([[-128], [127]]).repeat(4097, 1)
    got = jao.matmul(x, x, transpose_x2=True, implementation="pallas_cpu")
    assert_matches(got, np.int32(x) @ np.int32(x).T)


@pytest.mark.parametrize(
    ("is_wide", "extents", "transpose_x1", "reason"),
    [
        (False, (32, 64, 128), False, None),
        (True, (512, 512, 512), False, "only on processors without AVX-512"),
        (False, (31, 512, 512), False, "M is at least 32"),
        (False, (512, 63, 512), False, "N 64"),
        (False, (512, 512, 15), False, "K 16"),
        (False, (32, 64, 127), False, "fewer than 262144 multiply-adds"),
        (False, (512, 512, 512), True, "stored as [K, M]"),
    ],
)
def test_it_is_chosen_only_where_it_was_measured_faster(
    monkeypatch, is_wide, extents, transpose_x1, reason
):
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
    m, n, k = extents
    matmul = functools.partial(jao.matmul, transpose_x1=transpose_x1)
    (call,) = jao.explain(matmul, spec((k, m) if transpose_x1 else (m, k)), spec((k, n)))
    assert call.implementation == ("xla" if reason else "pallas_cpu")
    assert reason is None or reason in call.declined["pallas_cpu"]


def test_sums_depend_on_neither_the_registers_nor_the_threads(monkeypatch):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((29, 50), (50, 75)))

    def run(is_wide, **knobs):
        monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
        request = tiled("pallas_cpu", depth=16, **knobs)
        return jao.fuse(lambda x, w: jax.nn.relu(x @ w), implementation=request)(x, w)

    assert_matches(run(False, rows=6, columns=16, threads=8), run(True, threads=1))
