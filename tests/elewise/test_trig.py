"""sin and cos against float64 NumPy, and the tilings of the kernels that have a shortcut."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.elewise import trig
from jax_ascend_ops.pallas.backends.cpu import host
from jax_ascend_ops.testing.comparison import Tolerance, unit_in_last_place
from tests.elewise.oracle import BF16, F16, F32
from tests.elewise.support import every_16_bit_value, with_few_blocks
from tests.sampling import sample_product
from tests.support import (
    EVERY_IMPLEMENTATION,
    GPU_KERNELS,
    TPU_KERNELS,
    XLA_AND_CPU,
    assert_matches,
    cpu_kernels,
    spec,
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
MULTIPLES_BELOW_HUGE = 127_323  # of π/2, which the fast range reduction handles
# Tests whose size does not matter use this one, so that they share one compiled function. It is
# large enough for the XLA path to check the norm before it searches for huge angles.
SHARED_SIZE = 3 * MULTIPLES_BELOW_HUGE


def worst_ulps(name, x, y):
    exact = getattr(np, name)(x.astype(np.float64))
    return (np.abs(np.asarray(y, np.float64) - exact) / unit_in_last_place(exact, x.dtype)).max()


def run(name, x, implementation=None):
    y = getattr(jao.elewise, name)(x, implementation=implementation)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    return np.asarray(y)


def tiling_of(x, implementation=None, device=None):
    sin = functools.partial(jao.elewise.sin, implementation=implementation)
    return jao.explain(sin, x, device=device)[0].tiling


def near_zeros(count):
    """The three float32 values nearest to each of `count` multiples of π/2 below `trig.HUGE`."""
    multiples = np.linspace(1, MULTIPLES_BELOW_HUGE, count).round()
    nearest = (multiples * np.pi / 2).astype(np.float32)
    return (nearest.view(np.int32)[:, None] + np.int32([-1, 0, 1])).view(np.float32).ravel()


def any_finite(count):
    bits = np.random.default_rng(0).integers(0, 0x7F800000, count, np.int32)
    return bits.view(np.float32) * np.resize(np.float32([1, -1]), count)


@both_functions
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_float32_within_4_ulp(name, implementation):
    of_any_magnitude = np.append(any_finite(SHARED_SIZE - HARDEST.size), HARDEST)
    for x in (near_zeros(MULTIPLES_BELOW_HUGE), of_any_magnitude):
        y = run(name, x, implementation)
        assert worst_ulps(name, x, y) <= 4
        assert np.abs(y).max() <= 1


@both_functions
@pytest.mark.thorough
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@sample_product(1, exponent=range(255))
def test_every_finite_float32(name, implementation, exponent):
    """All values with one biased exponent. With -s, it prints the worst error."""
    worst = 0
    for first in range(exponent << 23, (exponent + 1) << 23, 2**20):
        x = np.arange(first, first + 2**20, dtype=np.int32).view(np.float32)
        y = run(name, x, implementation)
        assert np.array_equal(run(name, -x, implementation), -y if name == "sin" else y)
        assert np.abs(y).max() <= 1
        worst = max(worst, worst_ulps(name, x, y))
    print(f"{name} {implementation}, exponent {exponent}: {worst:.2f} ULP", file=sys.stderr)
    assert worst <= 4


@both_functions
@pytest.mark.thorough
@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value(name, implementation, dtype):
    """With -s, it prints the worst error."""
    x = every_16_bit_value(dtype)
    y = run(name, x, with_few_blocks(implementation))
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(x.astype(np.float32))
        assert np.isnan(y[~finite].astype(np.float32)).all()
    worst = worst_ulps(name, x[finite], y[finite])
    print(f"{name} {dtype} {implementation}: {worst:.5f} ULP", file=sys.stderr)
    assert worst < 0.501


@pytest.mark.parametrize("name", ["sin", pytest.param("cos", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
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
    for name, angles in (("sin", [np.pi / 2, -np.pi / 2]), ("cos", [2 * np.pi, np.pi])):
        x = np.resize(np.float32(angles), SHARED_SIZE)
        assert run(name, x, implementation)[:2].tolist() == [1, -1]


@both_functions
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_a_huge_angle_does_not_change_its_neighbours(name, implementation):
    x = np.linspace(-1000, 1000, SHARED_SIZE, dtype=np.float32)
    with_huge = np.append(x[:-1], np.float32(1e30))
    assert_matches(run(name, with_huge, implementation)[:-1], run(name, x, implementation)[:-1])


@pytest.mark.parametrize("outlier", [1e5, 3e5, 1e7, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_one_large_angle_among_many_small_ones(outlier, implementation):
    x = np.full((256, 257), 0.5, np.float32)
    x[200, 3] = outlier
    with np.errstate(invalid="ignore"):
        expected = np.sin(x.astype(np.float64)).astype(np.float32)
    assert_matches(run("sin", x, implementation), expected, Tolerance(ulps=4))


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_a_lone_angle_just_past_huge_gets_the_slow_reduction(implementation):
    """The fast reduction is still nearly right there, so only the last bits show which one ran."""
    angles = np.linspace(trig.HUGE, 1.01 * trig.HUGE, 64, dtype=np.float32)
    x = np.full((256, 257), 1e30, np.float32)
    x[0, : angles.size] = angles
    among_huge = run("sin", x, implementation)[0, : angles.size]
    alone = []
    for angle in angles:
        x = np.full((256, 257), 0.5, np.float32)
        x[200, 3] = angle
        alone.append(run("sin", x, implementation)[200, 3])
    assert_matches(np.float32(alone), among_huge)


@both_functions
def test_the_branch_free_polynomial_of_the_xla_path_on_tpus(name):
    x = np.concatenate([near_zeros(1000), HARDEST])
    tiling = tiling_of(x, "xla", "v5e")
    assert (tiling.strategy, tiling.huge_angle_search) == ("polynomial", None)
    y = jax.jit(trig.sine, static_argnums=1)(x, {"sin": 0, "cos": 1}[name])
    assert worst_ulps(name, x, y) <= 4


def test_the_xla_path_calls_the_native_function_on_gpus():
    assert tiling_of(spec((64,)), "xla", "h100").strategy == "native"


@cpu_kernels
@sample_product(3, size=[1, 7, 32, 33, 199, 200, 263])
def test_the_cpu_kernel_across_tiles_and_blocks(size):
    x = np.linspace(-9, 9, size, dtype=np.float32)
    x[-1] = x[size // 3] = 1e20
    assert worst_ulps("sin", x, run("sin", x, tiled("pallas_cpu", block=100, threads=4))) <= 4


@cpu_kernels
def test_the_cpu_kernel_finds_one_huge_angle_anywhere_in_a_block():
    """There are two runs of 32 tiles, and a third with one tile that overlaps its neighbour."""
    forced, size = tiled("pallas_cpu", tile=16), 2 * 32 * 16 + 5
    for position in (0, 7, 8, 511, 512, 1012, 1013, 1023, 1024, size - 1):
        x = np.linspace(-9, 9, size, dtype=np.float32)
        x[position] = 1e20
        assert worst_ulps("sin", x, run("sin", x, forced)) <= 4


@cpu_kernels
@both_functions
@sample_product(1, dtype=[F16, BF16])
def test_the_lookup_table_gives_the_same_bits_as_computing(name, dtype):
    x = np.random.default_rng(0).permutation(np.arange(2**16 + 13).astype(np.uint16)).view(dtype)
    forced = {
        "lookup": tiled("pallas_cpu", lookup_from=1),
        "compute": tiled("pallas_cpu", lookup_from=2**31),
    }
    assert [tiling_of(x, each).strategy for each in forced.values()] == list(forced)
    assert_matches(run(name, x, forced["lookup"]), run(name, x, forced["compute"]))


@cpu_kernels
@pytest.mark.parametrize(
    ("dtype", "has_avx512", "strategy"),
    [(F16, False, "lookup"), (F16, True, "compute"), (F32, False, "compute")],
    ids=str,
)
def test_the_strategy_of_the_cpu_kernel_for_large_arrays(monkeypatch, dtype, has_avx512, strategy):
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: has_avx512)
    assert tiling_of(spec((2**20,), dtype)).strategy == strategy


@cpu_kernels
@pytest.mark.usefixtures("x64")
def test_the_cpu_kernel_declines_float64():
    (call,) = jao.explain(jao.elewise.sin, spec((999,), np.float64))
    assert "float64" in call.declined["pallas_cpu"]


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize("size", [1, 127, 128, 255, 3 * 256, 3 * 256 + 1])
def test_the_gpu_kernel_with_a_partial_last_tile(implementation, size):
    x = np.linspace(-9, 9, size, dtype=np.float32)
    x[-1] = 1e20
    assert worst_ulps("sin", x, run("sin", x, tiled(implementation, tile=256))) <= 4


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", TPU_KERNELS)
@pytest.mark.parametrize("shape", [(), (2 * 2048 + 1,), (19, 384), (2, 3, 128), (5, 7)], ids=str)
def test_the_tpu_kernel_with_a_partial_last_block(implementation, shape):
    x = np.asarray(np.random.default_rng(0).uniform(-9, 9, shape), np.float32)
    assert worst_ulps("sin", x, run("sin", x, tiled(implementation, tile=2048))) <= 4


def check_derivatives(implementation):
    x = np.float32([0, 0.5, -2, 1e10])
    sine, cosine = (f(x.astype(np.float64)).astype(np.float32) for f in (np.sin, np.cos))
    close = Tolerance(ulps=4)

    def sin(x):
        return jao.elewise.sin(x, implementation=implementation)

    def slope(x):
        return jax.grad(lambda x: sin(x).sum())(x)

    assert_matches(jax.jvp(sin, (x,), (np.full(4, 2, np.float32),)), (sine, 2 * cosine), close)
    assert_matches(jax.jvp(slope, (x,), (np.ones(4, np.float32),)), (cosine, -sine), close)


def test_first_and_second_derivatives():
    check_derivatives(None)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
def test_first_and_second_derivatives_on_each_implementation(implementation):
    check_derivatives(implementation)


@pytest.mark.usefixtures("x64")
def test_64_bit_mode():
    x = np.array([1e-310, 0.3, 1e300])
    assert worst_ulps("sin", x, run("sin", x)) <= 1
    assert worst_ulps("cos", HARDEST, run("cos", HARDEST)) <= 4


def test_python_numbers_are_accepted_and_integer_arrays_are_not():
    assert jao.elewise.cos(0.0).dtype == np.float32
    with pytest.raises(TypeError, match=r"x must be float32.*got int32"):
        jao.elewise.sin(jnp.arange(3))
