"""What the kernels with matrix products share: the register tile, functions, and heap scratch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import functions, host, launch, loops, product
from jax_ascend_ops.pallas.backends.cpu.product import RegisterTile
from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.testing.comparison import Tolerance
from tests.pallas.cpu_support import run_body, run_on_rows
from tests.support import assert_matches, cpu_kernels, spec

pytestmark = cpu_kernels


def products(tile, a, b, depths, transpose_a=False):
    """`a[:, :depth] @ b[:depth]` for each depth."""
    rows, columns = len(a), b.shape[1]

    def body(block, a, b, depths, out):
        @loops.each(0, columns // tile.columns)
        def _(number):
            strip = pl.ds(number * tile.columns, tile.columns)

            def store(first, size, _):
                left = a.at[:, pl.ds(first, size)] if transpose_a else a.at[pl.ds(first, size)]
                sums = product.multiply(
                    left, b.at[:, strip], depths[block], transpose_a=transpose_a
                )
                for k, row in enumerate(sums):
                    out[block, first + k, strip] = row

            product.fold_row_tiles(tile, rows, store, None)

    inputs = a.T.copy() if transpose_a else a, b, np.int32(depths)
    return run_body(body, inputs, [spec((len(depths), rows, columns))], blocks=len(depths))[0]


def test_the_product_is_right_at_every_depth_and_the_same_for_every_tile():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((17, 11), np.float32), rng.standard_normal((11, 32), np.float32)
    depths = [0, 1, 4, 7, 11, 99]
    expected = [a[:, :depth].astype(np.float64) @ b[:depth] for depth in depths]
    narrow = products(RegisterTile(6, 16), a, b, depths)
    assert_matches(narrow, np.float32(expected), Tolerance(absolute=2e-6))
    assert_matches(products(RegisterTile(12, 32), a, b, depths, transpose_a=True), narrow)
    assert_matches(products(RegisterTile(12, 1), a, b, depths), narrow)


def test_a_product_out_of_bounds_is_caught(monkeypatch):
    monkeypatch.setattr(launch.settings, "checked", True)

    def body(block, a, out):
        out[...] = product.multiply(a.at[pl.ds(block + 3, 2)], a.at[:])[0]

    with pytest.raises(jax.errors.JaxRuntimeError, match="out-of-bounds access to operand 0"):
        run_body(body, [np.ones((4, 4), np.float32)], [spec((4,))])


@pytest.mark.parametrize(
    ("is_wide", "tiles"),
    [(False, [(12, 1), (12, 8), (6, 16), (6, 16)]), (True, [(12, 1), (12, 8), (12, 16), (12, 32)])],
)
def test_a_tile_fits_the_registers(monkeypatch, is_wide, tiles):
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
    assert [RegisterTile.for_columns(columns) for columns in (1, 5, 9, 512)] == tiles


def test_pairs_of_int16_are_multiplied_exactly_from_any_start():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**12), 2**12, shape, np.int16) for shape in ((6, 9, 2), (9, 16, 2)))

    def body(block, a, b, out):
        for k, row in enumerate(product.multiply(a.at[:], b.at[:], start=block * 4)):
            out[block, k] = row

    words = [x.view(np.int32)[..., 0] for x in (a, b)]
    (sums,) = run_body(body, words, [spec((4, 6, 16), np.int32)], blocks=4)
    expected = [np.einsum("mkp,knp->mn", a[:, k:], b[k:], dtype="i4") for k in (0, 4, 8, 12)]
    assert_matches(sums, np.stack(expected))


def test_unsigned_bytes_are_multiplied_by_signed_ones():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (6, 9, 4), np.uint8), rng.integers(-128, 128, (9, 32, 4), np.int8)
    widths = 1, 2, 4, 8, 16, 32

    def body(block, a, b, *outs):
        for width, out in zip(widths, outs, strict=True):
            for k, row in enumerate(product.multiply(a.at[:], b.at[:, :width], of_bytes=True)):
                out[k] = row

    words = [x.view(np.int32)[..., 0] for x in (a, b)]
    sums = run_body(body, words, [spec((6, width), np.int32) for width in widths])
    expected = np.einsum("mkp,knp->mn", np.int32(a), np.int32(b))
    assert_matches(sums, [expected[:, :width] for width in widths])


IN_NUMPY = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
}


@pytest.mark.parametrize("name", functions.BY_PRIMITIVE)
def test_each_function_is_within_four_ulp(name):
    sizes = [np.geomspace(2e-38, 3e38, 2**14), np.linspace(0, 2, 2**13), np.linspace(0, 131, 2**13)]
    sizes = np.concatenate([*sizes, [88.72, 88.73, 87.33, 87.34, 127.99, 128, np.inf, np.nan] * 2])
    x = np.float32([sizes, -sizes]).ravel()
    with np.errstate(all="ignore"):
        expected = IN_NUMPY[name](x.astype(np.float64)).astype(np.float32)
    got = run_on_rows(getattr(lax, name), x.reshape(-1, 32))
    # The absolute term allows for subnormals, which are flushed to zero.
    assert_matches(got.ravel(), expected, Tolerance(ulps=4, absolute=1.2e-38))


def test_each_block_has_its_own_scratch_beyond_the_stack():
    size = 2**15

    def body(block, out):
        arrays = [jax.empty_ref(spec((size,), jnp.int32)) for _ in range(2)]
        for number, array in enumerate(arrays):
            loops.each(0, size)(lambda i, n=number, array=array: array.set(block + n, i))
        for number, array in enumerate(arrays):
            out[block, number] = loops.fold(0, size, lambda i, s, x=array: s + x[i], jnp.int32(0))

    (sums,) = run_body(body, [], [spec((64, 2), jnp.int32)], blocks=64)
    assert sums.tolist() == (size * (np.arange(64)[:, None] + [0, 1])).tolist()
