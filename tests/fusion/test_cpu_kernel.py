"""The CPU's matmul kernel at the boundaries of its tiling, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.testing.comparison import Tolerance
from tests.fusion.support import BF16
from tests.sampling import sample_product
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels

SMALL_KNOBS = {"rows": 12, "columns": 32, "depth": 16}
SMALL = tiled("pallas_cpu", **SMALL_KNOBS)


def gated(transposes, dtype):
    """Two products of one packed weight, with a matrix, a row, a column and a scalar after them."""

    def layer(x, w, matrix, row, column, scalar):
        x, w = (each.mT if flag else each for each, flag in zip((x, w), transposes, strict=True))
        sums = jnp.matmul(x, w, preferred_element_type=jnp.int32 if dtype == np.int8 else "f4")
        gate, up = jnp.split(sums.astype(jnp.float32), 2, axis=-1)
        y = gate - 2 * up + matrix * row[None, None] + column * scalar
        return y, y > 0

    return layer


@pytest.mark.parametrize(
    ("dtype", "terms"),
    [(np.float32, None), (BF16, None), (np.float16, None), (np.int8, 2), (np.int8, 4)],
)
@sample_product(
    1,
    extents=[(1, 1, 1), (13, 37, 71), (25, 16, 32), (5, 70, 7)],
    transposes=[(False, False), (False, True), (True, False), (True, True)],
)
def test_any_extents_and_layouts(dtype, terms, extents, transposes):
    """The operands are integers over all of int8's range, so every sum is exact."""
    (m, n, k), rng = extents, np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, shape).astype(dtype) for shape in ((2, m, k), (k, 2 * n)))
    others = [rng.integers(-9, 9, shape).astype("f4") for shape in ((2, m, n), n, (1, m, 1), ())]
    stored = [
        each.swapaxes(-1, -2).copy() if flag else each
        for each, flag in zip((x, w), transposes, strict=True)
    ]
    request = tiled("pallas_cpu", int8_terms=terms, **SMALL_KNOBS)
    fused = jao.fuse(gated(transposes, dtype), implementation=request)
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


@pytest.mark.parametrize("terms", [2, 4])
def test_int8_sums_at_the_extremes_are_exact(terms):
    """A product of bytes that saturates in 16 bits, as x86's pmaddubsw does, would fail here.

    K is the largest whose sums fit int32. Its last part overlaps the one before.
    """
    x = np.int8([[-128], [127]]).repeat(2**17 - 1, 1)
    request = tiled("pallas_cpu", int8_terms=terms, depth=250)
    got = jao.matmul(x, x, transpose_x2=True, implementation=request)
    assert_matches(got, np.int32(np.float64(x) @ np.float64(x).T))


@pytest.mark.parametrize(
    ("is_wide", "has_vnni", "k", "terms"),
    [(True, False, 128, 2), (True, True, 128, 4), (True, True, 130, 2), (False, True, 128, 2)],
)
def test_int8_uses_vnni_with_512_bit_vectors(monkeypatch, is_wide, has_vnni, k, terms):
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
    monkeypatch.setattr(host, "has_vnni", lambda: has_vnni)
    operands = spec((64, k), np.int8), spec((k, 64), np.int8)
    (named,) = jao.explain(functools.partial(jao.matmul, implementation="pallas_cpu"), *operands)
    assert named.tiling.kernel_tiling.terms == terms


def test_pow_is_within_six_ulp_and_has_the_special_cases_of_c():
    rng, edges = (
        np.random.default_rng(0),
        [0, 0.3, 0.5, 1, 1.5, 2, 3, 5, 2**24, 3e38, np.inf, np.nan],
    )
    # The error is largest for a result near either end of the range, and a base near √2.
    x = np.float32([*np.exp(rng.uniform(-87, 88, 2**13)), *rng.uniform(0.5, 2, 2**13)])
    y = rng.uniform(-87, 88.7, x.size) / np.log(np.float64(x))
    pairs = np.meshgrid(*[np.append(edges, np.negative(edges))] * 2)
    x, y = (
        np.float32(np.append(*each)).reshape(-1, 64) for each in zip((x, y), pairs, strict=True)
    )
    fused = jao.fuse(
        lambda a, b, x, y: (a @ b * x) ** y, template="UBFuse", implementation="pallas_cpu"
    )
    got = fused(np.ones((len(x), 1), np.float32), np.ones((1, 64), np.float32), x, y)
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(x) ** np.float64(y))
    assert_matches(got, expected, Tolerance(ulps=6, absolute=1.2e-38))
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    ("extents", "transpose_x1", "reason"),
    [
        ((32, 64, 128), False, None),
        ((31, 512, 512), False, "M is at least 32"),
        ((512, 63, 512), False, "N 64"),
        ((512, 512, 15), False, "K 16"),
        ((32, 64, 127), False, "fewer than 262144 multiply-adds"),
        ((512, 512, 512), True, "stored as [K, M]"),
    ],
)
def test_it_is_chosen_only_where_it_was_measured_faster(extents, transpose_x1, reason):
    m, n, k = extents
    matmul = functools.partial(jao.matmul, transpose_x1=transpose_x1)
    (call,) = jao.explain(matmul, spec((k, m) if transpose_x1 else (m, k)), spec((k, n)))
    assert call.implementation == ("xla" if reason else "pallas_cpu")
    assert reason is None or reason in call.declined["pallas_cpu"]


@pytest.mark.parametrize(
    ("features", "left_to_xla"),
    [
        ({"avx512f"}, []),
        ({"avx512f", "avx512bf16"}, ["bfloat16"]),
        ({"avx512f", "avx512bf16", "amx-int8"}, ["bfloat16", "int8"]),
    ],
)
def test_dtypes_with_faster_instructions_are_left_to_xla(monkeypatch, features, left_to_xla):
    monkeypatch.setattr(host, "has_feature", features.__contains__)
    for dtype in ("float32", "float16", "bfloat16", "int8"):
        operand = spec((128, 128), jnp.dtype(dtype))
        (call,) = jao.explain(functools.partial(jao.matmul), operand, operand)
        assert call.implementation == ("xla" if dtype in left_to_xla else "pallas_cpu")


def test_sums_depend_on_neither_the_registers_nor_the_threads(monkeypatch):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((29, 50), (50, 75)))

    def run(is_wide, **knobs):
        monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
        request = tiled("pallas_cpu", depth=16, **knobs)
        return jao.fuse(lambda x, w: jax.nn.relu(x @ w), implementation=request)(x, w)

    assert_matches(run(False, rows=6, columns=16, threads=8), run(True, threads=1))
