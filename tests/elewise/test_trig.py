"""sin and cos, against float64 NumPy."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.elewise import trig
from jax_ascend_ops.testing.comparison import Tolerance, unit_in_last_place
from tests.support import (
    EVERY_AND_CPU,
    GPU_KERNELS,
    TPU_KERNELS,
    XLA_AND_CPU,
    assert_matches,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")

both_functions = pytest.mark.parametrize("name", ["sin", "cos"])

# For several exponents, the float32 that lies closest to a multiple of π/2.
HARDEST = np.float32([
    252.89821, 52516.434, 105032.87, 210065.73, 2.7096755e+06, 1.0838702e+07, 1.7167929e+10,
    2.1999385e+10, 1.2182312e+13, 9.780921e+18, 1.2841009e+22, 7.729179e+28, 1.5182283e+31,
    2.5229176e+38,
])  # fmt: skip


def worst_ulps(name, x, y):
    exact = getattr(np, name)(x.astype(np.float64))
    return (np.abs(np.asarray(y, np.float64) - exact) / unit_in_last_place(exact, x.dtype)).max()


def run(name, x, implementation=None):
    y = getattr(jao.elewise, name)(x, implementation=implementation)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    return np.asarray(y)


def near_zeros(count):
    """The float32 values around multiples of π/2, up to where the short reduction ends."""
    nearest = (np.linspace(1, 127_323, count).round() * np.pi / 2).astype(np.float32)
    return (nearest.view(np.int32)[:, None] + np.int32([-1, 0, 1])).view(np.float32).ravel()


def any_finite(count):
    bits = np.random.default_rng(0).integers(0, 0x7F800000, count, np.int32)
    return bits.view(np.float32) * np.resize(np.float32([1, -1]), count)


@both_functions
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_float32_within_4_ulp(name, implementation):
    for x in (near_zeros(127_323), np.append(any_finite(3 * 127_323 - HARDEST.size), HARDEST)):
        y = run(name, x, implementation)
        assert worst_ulps(name, x, y) <= 4
        assert np.abs(y).max() <= 1


@both_functions
@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
def test_hard_and_special_values(name, implementation):
    tiny = np.float32([0.0, -0.0, 1e-45, -1e-40, 1.2e-38, -1e-10])
    not_finite = np.float32([np.inf, -np.inf, np.nan])
    hard = np.concatenate([near_zeros(1400), HARDEST, -HARDEST, any_finite(2000)])
    y = run(name, np.concatenate([hard, tiny, not_finite]), implementation)
    assert worst_ulps(name, hard, y[: hard.size]) <= 4
    assert_matches(y[hard.size : -3], tiny if name == "sin" else np.ones_like(tiny))
    assert np.isnan(y[-3:]).all()


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_peaks_are_exactly_one(implementation):
    assert run("sin", np.float32([np.pi / 2, -np.pi / 2]), implementation).tolist() == [1, -1]
    assert run("cos", np.float32([np.pi, 2 * np.pi]), implementation).tolist() == [-1, 1]


@both_functions
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_a_huge_neighbour_changes_nothing(name, implementation):
    x = np.linspace(-1000, 1000, 4099, dtype=np.float32)
    beside_huge = np.append(x[:-1], np.float32(1e30))
    assert_matches(run(name, beside_huge, implementation)[:-1], run(name, x, implementation)[:-1])


@pytest.mark.parametrize("odd_one", [1e5, 3e5, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_one_large_argument_among_many_small_ones(odd_one, implementation):
    x = np.full((256, 257), 0.5, np.float32)
    x[200, 3] = odd_one
    with np.errstate(invalid="ignore"):
        expected = np.sin(x.astype(np.float64)).astype(np.float32)
    assert_matches(run("sin", x, implementation), expected, Tolerance(ulps=4))


@both_functions
def test_the_branch_free_form_of_tpus(name):
    x = np.concatenate([near_zeros(1000), HARDEST])
    assert worst_ulps(name, x, jax.jit(trig.sine, static_argnums=1)(x, int(name == "cos"))) <= 4


@both_functions
@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_value(name, implementation, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    if implementation == "interpret_gpu":
        implementation = tiled(implementation, tile=2**14)  # fewer blocks to interpret
    y = run(name, x, implementation)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(x.astype(np.float32))
        assert np.isnan(y[~finite].astype(np.float32)).all()
    worst = worst_ulps(name, x[finite], y[finite])
    print(f"{name} {x.dtype} {implementation}: {worst:.5f} ULP", file=sys.stderr)
    assert worst < 0.501


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize("size", [1, 127, 128, 255, 3 * 256, 3 * 256 + 1])
def test_gpu_tails(implementation, size):
    x = np.linspace(-9, 9, size, dtype=np.float32)
    x[-1] = 1e20
    assert worst_ulps("sin", x, run("sin", x, tiled(implementation, tile=256))) <= 4


@pytest.mark.parametrize("implementation", TPU_KERNELS)
@pytest.mark.parametrize("shape", [(), (2 * 2048 + 1,), (19, 384), (2, 3, 128), (5, 7)])
def test_tpu_tails(implementation, shape):
    x = np.asarray(np.random.default_rng(0).uniform(-9, 9, shape), np.float32)
    assert worst_ulps("sin", x, run("sin", x, tiled(implementation, tile=2048))) <= 4


@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
def test_derivatives_in_both_modes(implementation):
    x = np.float32([0, 0.5, -2, 1e10])
    sine, cosine = (f(x.astype(np.float64)).astype(np.float32) for f in (np.sin, np.cos))
    close = Tolerance(ulps=4)

    def sin(x):
        return jao.elewise.sin(x, implementation=implementation)

    def slope(x):
        return jax.grad(lambda x: sin(x).sum())(x)

    assert_matches(jax.jvp(sin, (x,), (np.full(4, 2, np.float32),)), (sine, 2 * cosine), close)
    assert_matches(jax.jvp(slope, (x,), (np.ones(4, np.float32),)), (cosine, -sine), close)


@pytest.mark.usefixtures("x64")
def test_64_bit_mode():
    x = np.array([1e-310, 0.3, 1e300])
    assert worst_ulps("sin", x, run("sin", x)) <= 1
    assert worst_ulps("cos", HARDEST, run("cos", HARDEST)) <= 4


def test_other_input():
    assert jao.elewise.cos(0.0).dtype == np.float32
    with pytest.raises(TypeError, match=r"x must be float32.*got int32"):
        jao.elewise.sin(jnp.arange(3))


@both_functions
@pytest.mark.thorough
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_every_finite_float32(name, implementation):
    worst = 0
    for first in range(0, 0x7F800000, 2**20):
        x = np.arange(first, first + 2**20, dtype=np.int32).view(np.float32)
        y = run(name, x, implementation)
        assert np.array_equal(run(name, -x, implementation), -y if name == "sin" else y)
        assert np.abs(y).max() <= 1
        worst = max(worst, worst_ulps(name, x, y))
    print(f"{name}: at most {worst:.2f} ULP", file=sys.stderr)
    assert worst <= 4
