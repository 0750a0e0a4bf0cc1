"""quant, quant_per_channel, dequant_per_channel and dynamic_quant: rounding, limits and tilings."""

import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops import elewise
from jax_ascend_ops.pallas.row_quantise.tiling import GPU_SWEEP
from tests.elewise.oracle import BF16, F16, F32, FLOATS, expected
from tests.elewise.support import check, distinct_tilings, draw, every_16_bit_value
from tests.sampling import sample_cases, sample_product
from tests.support import (
    ALL_BUT_THE_CPU_KERNEL,
    CPU_KERNEL,
    EVERY_IMPLEMENTATION,
    GPU_KERNELS,
    assert_matches,
    cpu_kernels,
    on_cpu_only,
    spec,
    thorough,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_static_scales_round_ties_to_even_and_saturate(implementation):
    x = np.float16(
        [0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 127.5, 200, np.inf, -127.5, -128.5, -np.inf, np.nan]
    )
    codes = np.int8([0, 2, 2, 0, -2, 126, 127, 127, 127, -128, -128, -128, 0])
    assert_matches(elewise.quant(x, implementation=implementation), codes)
    two = np.full(x.shape, 2, F16)
    got = elewise.quant_per_channel(2 * x, two, min_neg_127=True, implementation=implementation)
    assert_matches(got, codes.clip(-127))


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_dequantising_does_not_wrap_and_saturates(implementation):
    q, offset = np.int8([127, -128, 127, -128]), np.int8([-128, 127, 0, 0])
    scale = np.float16([1, 1, 1000, 1000])
    got = elewise.dequant_per_channel(q, scale, offset, implementation=implementation)
    assert_matches(got, np.float16([255, -255, 65504, -65504]))


@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
def test_dynamic_quant_rounds_ties_away_from_zero(implementation):
    x = np.float16([[0.5, 1.5, 2.5, -0.5, -126.5, 127], [-127, 0, 0, 0, 0, 0.4998], [0] * 6])
    codes = np.int8([[1, 2, 3, -1, -127, 127], [-127, 0, 0, 0, 0, 0], [0] * 6])
    got = elewise.dynamic_quant(x, implementation=implementation)
    assert_matches(got, (codes, np.float32([1, 1, 0])))

    x = np.float16([[0, 127, 128, 255], [3, 3, 3, 3]])
    codes = np.int8([[-128, -1, 1, 127], [0] * 4])
    got = elewise.dynamic_quant(x, asymmetric=True, implementation=implementation)
    assert_matches(got, (codes, np.float32([1, 1]), np.float32([-127.5, -3])))


def test_the_offset_is_added_before_the_code_is_rounded():
    """In float16, 0.51 + 100 is 100.5, which rounds to 100. In float32 the code is 101."""
    x = np.float16([0.51, 0.5])
    assert elewise.quant(x, 1, 100).tolist() == [100, 100]
    assert elewise.quant(x, 1, 1).tolist() == [2, 2]
    assert elewise.quant(np.float32(x), 1, 100).tolist() == [101, 100]
    # These sums lie halfway between two float16 numbers, of which the even one is n + 0.5.
    assert elewise.quant(np.float16([0.53125, 1.46875]), 1, 100).tolist() == [100, 102]


@pytest.mark.parametrize("implementation", ALL_BUT_THE_CPU_KERNEL)
def test_the_product_is_rounded_before_the_offset_is_added(implementation):
    """These products round to exactly n + 0.5, so a fused multiply-add would give other codes."""
    scale, offset = np.float32(0.3), -1000
    x = np.float32((np.arange(900, 1100) + 0.5) / np.float64(scale))
    options = {"input_scale": scale, "input_offset": offset}
    fused = np.rint(np.float32(np.float64(x) * np.float64(scale) + offset))
    assert (fused != expected("quant", x, **options)).any()
    check("quant", x, **options, implementation=implementation)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@np.errstate(invalid="ignore")
def test_a_scale_of_one_element_is_applied_as_its_reciprocal(dtype):
    x = every_16_bit_value(F16).astype(dtype)
    for scale in (0.37, 1e-5, 30000):
        check("quant_per_channel", x, np.full((1, 1), scale, dtype))
    divisors = np.full(x.shape, 0.37, dtype)
    check("quant_per_channel", x, divisors)
    if dtype == F16:
        divided, multiplied = (elewise.quant_per_channel(x, each) for each in (divisors, 0.37))
        assert not np.array_equal(divided, multiplied)


def test_an_empty_offset_means_zero():
    x, scale = draw((4, 3, 5), F16), np.full((3, 5), 0.5, F16)
    got = elewise.quant_per_channel(x, scale, np.zeros(0, F16))
    assert_matches(got, expected("quant_per_channel", x, scale))


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", EVERY_IMPLEMENTATION)
@pytest.mark.parametrize(
    ("shape", "asymmetric"), [((2, 35, 100), False), ((3, 1162), True), ((5, 3), True)], ids=str
)
def test_dynamic_quant_of_widths_that_are_not_whole_tiles(implementation, shape, asymmetric):
    x = draw(shape, BF16, special=False)
    x[..., 0, -1] = 4000  # The maximum lies in the last, partial tile.
    x[..., 1, :] = -abs(x[..., 1, :]) - 1
    x[..., 2, :] *= BF16.type(1e-16)
    if implementation == "interpret_tpu":
        implementation = tiled(implementation, tile=1024)
    check("dynamic_quant", x, asymmetric=asymmetric, implementation=implementation)


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize("shape", [(1, 2), thorough((67, 101))], ids=str)
def test_each_tiling_of_the_gpu_kernel(implementation, shape):
    x = draw(shape, BF16, special=False)
    x[0, -1] = 4000
    for forced in distinct_tilings(implementation, GPU_SWEEP, elewise.dynamic_quant, x):
        check("dynamic_quant", x, implementation=forced)


@cpu_kernels
@pytest.mark.parametrize("asymmetric", [False, True])
@sample_cases(
    2, ("dtype", "shape"), [(F32, (7, 1)), (F16, (2, 5, 31)), (BF16, (7, 32)), (F32, (7, 1025))]
)
def test_the_cpu_kernel_across_tiles_and_blocks(dtype, shape, asymmetric):
    x = draw(shape, dtype, special=False)
    x[x == 0] = 1  # A row of zeros has an offset of 0, whose sign is not specified.
    x[..., 0, -1], x[..., 1, 0], x[..., 2, :] = 4000, -4000, 2**-14
    forced = tiled("pallas_cpu", rows_per_block=3, threads=4)
    check("dynamic_quant", x, asymmetric=asymmetric, implementation=forced)


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_a_nan_anywhere_in_a_long_row_shows_in_its_scale(dtype, implementation):
    x = np.ones((64, 1024), dtype)
    x[np.arange(64), np.arange(64) * 16] = np.resize([np.nan, -np.nan], 64)
    for asymmetric in (False, True):
        q, scale, *_ = elewise.dynamic_quant(
            x, asymmetric=asymmetric, implementation=implementation
        )
        assert np.isnan(scale).all()
        assert not np.any(np.asarray(q))


@pytest.mark.parametrize(
    ("device", "dtype", "strategy"),
    [("cpu", F16, "integer_max"), ("cpu", F32, "float_max"), ("h100", F16, "float_max")],
    ids=str,
)
def test_the_strategy_of_the_xla_path(device, dtype, strategy):
    function = functools.partial(elewise.dynamic_quant, implementation="xla")
    (call,) = jao.explain(function, spec((64, 1024), dtype), device=device)
    assert call.tiling.strategy == strategy


@on_cpu_only
@pytest.mark.parametrize("implementation", [None, "xla"])
@sample_product(2, dtype=FLOATS)
def test_no_large_temporaries(implementation, dtype):
    x, scale = spec((4096, 4096), dtype), spec((4096,), dtype)
    for function, operands in (
        (elewise.dynamic_quant, [x]),
        (elewise.quant_per_channel, [x, scale]),
    ):
        jitted = jax.jit(functools.partial(function, implementation=implementation))
        assert jitted.lower(*operands).compile().memory_analysis().temp_size_in_bytes < 2**22


@pytest.mark.parametrize("implementation", GPU_KERNELS)
def test_widths_that_the_gpu_kernel_declines(implementation):
    for width, reason in ((1, "at least 2 elements"), (2**14 + 1, "must fit in registers")):
        with pytest.raises(jao.UnsupportedError, match=reason):
            elewise.dynamic_quant(np.ones((2, width), F16), implementation=implementation)
