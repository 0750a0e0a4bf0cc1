"""The CPU kernels of dynamic_quant, sin and cos across their tilings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.backends.cpu import host
from tests.elewise import test_elewise, test_trig
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels

F32, F16, BF16 = map(np.dtype, (np.float32, np.float16, jnp.bfloat16))


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(F32, (7, 1)), (F16, (2, 5, 31)), (BF16, (7, 32)), (F32, (7, 1025))],
    ids=str,
)
def test_dynamic_quant_across_tiles_and_blocks(dtype, shape, asymmetric):
    x = test_elewise.draw(shape, dtype, special=False)
    x[x == 0] = 1  # as the offset of a row of zeros is 0 of either sign
    x[..., 0, -1], x[..., 1, 0], x[..., 2, :] = 4000, -4000, 2**-14
    forced = tiled("pallas_cpu", rows_per_block=3, threads=4)
    test_elewise.check("dynamic_quant", x, asymmetric=asymmetric, implementation=forced)


@pytest.mark.parametrize("size", [1, 7, 32, 33, 199, 200, 263])
def test_sin_across_tiles_and_blocks(size):
    x = np.linspace(-9, 9, size, dtype=np.float32)
    x[-1] = x[size // 3] = 1e20
    y = test_trig.run("sin", x, tiled("pallas_cpu", block=100, threads=4))
    assert test_trig.worst_ulps("sin", x, y) <= 4


def test_one_huge_angle_is_found_anywhere_in_a_block():
    """The last tile overlaps the one before, and lies in a run of its own."""
    forced, size = tiled("pallas_cpu", tile=16), 2 * 32 * 16 + 5
    for position in (0, 7, 8, 511, 512, 1012, 1013, 1023, 1024, size - 1):
        x = np.linspace(-9, 9, size, dtype=np.float32)
        x[position] = 1e20
        assert test_trig.worst_ulps("sin", x, test_trig.run("sin", x, forced)) <= 4


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_looking_up_gives_the_bits_of_computing(name, dtype):
    x = np.random.default_rng(0).permutation(np.arange(2**16 + 13).astype(np.uint16)).view(dtype)
    results = [test_trig.run(name, x, tiled("pallas_cpu", lookup_from=each)) for each in (1, 2**31)]
    assert_matches(*results)


@pytest.mark.parametrize("is_wide", [False, True])
def test_large_16_bit_arrays_are_looked_up_and_64_bit_ones_are_declined(monkeypatch, is_wide):
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
    explain = functools.partial(jao.explain, jao.elewise.sin)
    assert explain(spec((2**20,), F16))[0].tiling.strategy == ("compute" if is_wide else "lookup")
    assert explain(spec((2**20,)))[0].tiling.strategy == "compute"
    with jax.enable_x64():
        assert "no float64 arithmetic" in explain(spec((999,), "f8"))[0].declined["pallas_cpu"]
