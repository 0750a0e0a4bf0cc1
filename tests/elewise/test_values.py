"""Every Elewise function against NumPy. test_trig.py and test_quantisers.py add to this."""

import functools
import re
import sys

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops import elewise
from jax_ascend_ops.pallas.map.tiling import GPU_SWEEP
from jax_ascend_ops.testing.comparison import Tolerance, unit_in_last_place
from tests.elewise.oracle import BF16, CALLS, F16, F32, I32, expected
from tests.elewise.support import check, distinct_tilings, draw, every_16_bit_value, with_few_blocks
from tests.sampling import sample_product
from tests.support import (
    ACCELERATOR_KERNELS,
    ALL_BUT_THE_CPU_KERNEL,
    GPU_KERNELS,
    assert_matches,
    cpu_kernels,
    needs_gpu_kernels,
    spec,
    thorough,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")


def check_every_dtype(name, implementation):
    for _, dtypes, options in (call for call in CALLS if call[0] == name):
        arrays = list(map(draw, [(12, 128), (128,), (128,)], dtypes, range(3)))
        if dtypes[0] == F32:
            ulps = {"sin": 4, "cos": 4, "tanh": 5}.get(name, 0)
        else:  # These are computed in float32, and so are rounded twice.
            ulps = 1 if name in ("sin", "cos", "tanh", "muls") else 0
        check(name, *arrays, **options, implementation=implementation, tolerance=Tolerance(ulps))


@pytest.mark.parametrize("name", elewise.__all__)
def test_every_dtype_on_xla(name):
    check_every_dtype(name, "xla")


@cpu_kernels
@pytest.mark.parametrize("name", ["sin", "cos", "dynamic_quant"])
def test_every_dtype_on_the_cpu_kernels(name):
    check_every_dtype(name, "pallas_cpu")


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["reference", *ACCELERATOR_KERNELS])
@pytest.mark.parametrize("name", elewise.__all__)
def test_every_dtype_on_the_other_implementations(name, implementation):
    check_every_dtype(name, implementation)


@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@sample_product(
    2,
    shapes=[
        ((19, 300), (300,)),
        ((41, 1), (1, 136)),
        ((3, 1, 9, 7), (2, 9, 1)),
        ((2, 20, 128), (2, 1, 1)),
        ((), (1031,)),
        ((1,), ()),
    ],
)
def test_broadcasts_and_partial_tiles(implementation, shapes):
    arrays = [draw(shape, F32, seed) for seed, shape in enumerate(shapes)]
    check("sub", *arrays, implementation=tiled(implementation, tile=1024))


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize("shapes", [((1,), ()), thorough(((35, 259), (259,)))], ids=str)
def test_each_tiling_of_the_gpu_kernel(implementation, shapes):
    arrays = [draw(shape, F32, seed) for seed, shape in enumerate(shapes)]
    for forced in distinct_tilings(implementation, GPU_SWEEP, elewise.realdiv, *arrays):
        check("realdiv", *arrays, implementation=forced)


@pytest.mark.parametrize(
    ("platform", "kernel"),
    [pytest.param("cuda", "pallas_gpu", marks=needs_gpu_kernels), ("tpu", "pallas_tpu")],
)
@sample_product(2, shape=[(384,), (256, 1), (2, 1, 1), ()])
def test_a_broadcast_operand_is_not_expanded_for_the_kernel(platform, kernel, shape):
    function = functools.partial(elewise.add, implementation=kernel)
    traced = jax.jit(function).trace(spec((2, 256, 384), BF16), spec(shape, BF16))
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    (call,) = (line for line in lines if "stablehlo.custom_call" in line)
    operand_types = call.rpartition(" : (")[2].partition(") ->")[0].split(", ")
    extents = [each.removeprefix("tensor<").split("x")[:-1] for each in operand_types]
    sizes = [np.prod(list(map(int, each))) for each in extents]
    assert sizes[0] == 2 * 256 * 384
    assert sizes[1] <= 2 * 384


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@np.errstate(invalid="ignore")
def test_every_16_bit_value(implementation, dtype):
    """With -s, it prints the worst errors."""
    x, forced = every_16_bit_value(dtype), with_few_blocks(implementation)
    wide = np.float64(x)
    for name, options, exact, max_ulps in [
        ("neg", {}, -wide, 0),
        ("tanh", {}, np.tanh(wide), 0.502),
        ("muls", {"var_attr": 0.3}, wide * np.float64(np.float32(0.3)), 0.501),
    ]:
        got = np.float64(getattr(elewise, name)(x, **options, implementation=forced))
        counted = np.isfinite(exact)
        np.testing.assert_array_equal(got[~counted], exact[~counted])
        if name == "muls":  # XLA flushes results that are subnormal in float32.
            counted &= (got != 0) | (abs(exact) >= np.finfo(np.float32).tiny)
        errors = abs(got[counted] - exact[counted]) / unit_in_last_place(exact[counted], dtype)
        print(f"{name} {dtype} {implementation}: {errors.max():.5f} ULP", file=sys.stderr)
        assert errors.max() <= max_ulps
    for target in (F32, I32):
        check("cast", x, out_tensor_type=target, implementation=forced)
    check("quant", x, input_scale=0.37, input_offset=5, implementation=forced)


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_comparisons_are_exact_for_subnormals(implementation):
    x = np.float32([1e-45, -1e-45, 0.0, -0.0, 3e-45, 1.2e-38, np.nan, -np.inf])
    for name in ("less", "greater", "equal"):
        check(name, x[:, None], x, implementation=implementation)


def test_division_by_a_constant_is_a_true_division():
    x = draw((4096,), F32)
    got = jax.jit(lambda x: elewise.realdiv(x, 3))(x)
    assert_matches(got, expected("realdiv", x, np.float32(3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: elewise.realdiv(x, x[0]),
        lambda x: elewise.realdiv(x, 3.0, implementation="reference"),
        lambda x: elewise.quant_per_channel(x, x[0]),
        lambda x: elewise.quant_per_channel(x, x[0, :1]),
        lambda x: elewise.dynamic_quant(x, asymmetric=True, implementation="xla"),
    ],
)
def test_every_quotient_is_corrected_on_a_gpu(function):
    """Each correction converts one integer remainder to a float."""
    text = jax.jit(function).trace(spec((4, 8))).lower(lowering_platforms=("cuda",)).as_text()
    corrections = re.findall(r"stablehlo.convert %\d.*i32>\) -> \S*f32>", text)
    assert len(corrections) == text.count("stablehlo.divide") > 0


def test_no_tpu_kernel_is_chosen_automatically():
    def function(x):
        return elewise.dynamic_quant(elewise.add(x, x))

    calls = jao.explain(function, spec((256, 256), BF16), device="v5e")
    assert [call.implementation for call in calls] == ["xla", "xla"]
    assert "has not been compiled for a TPU" in calls[1].declined["pallas_tpu"]
