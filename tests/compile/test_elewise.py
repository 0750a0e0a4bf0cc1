"""Compiles the Elewise kernels with each accelerator's real compiler, without running them."""

import functools
import math
import re

import jax.numpy as jnp
import pytest

from jax_ascend_ops import elewise
from tests.compile.support import MB, assert_in_flight, compile_kernel, wide_loads
from tests.elewise.oracle import CALLS
from tests.support import spec


def assert_no_fma_for_each_element(program, tiling):
    """It would skip a rounding, and so move codes. Only a row's parameters may have a few."""
    assert len(program.sass_of("rows")[0].matching("FFMA")) < math.prod(tiling.tile) // 128


@pytest.mark.parametrize("name", [name for name in elewise.__all__ if name not in ("sin", "cos")])
def test_every_dtype(target, name):
    for _, dtypes, options in (call for call in CALLS if call[0] == name):
        operands = map(spec, ((4096, 4096), (4096,), (4096,)), dtypes)
        function = functools.partial(getattr(elewise, name), **options)
        program, tiling = compile_kernel(target, function, *operands)
        assert tiling.copies or program.temporary_bytes < 8 * MB
        if target.is_gpu and tiling.vector * dtypes[0].itemsize == 16:
            assert wide_loads(program)
        if target.is_gpu:
            assert not re.search(r"div\.(full|approx)\.f32", program.ptx[0]) or name == "tanh"
        if target.is_gpu and name == "dynamic_quant":
            assert_no_fma_for_each_element(program, tiling)
            assert_in_flight(program, tiling.tile[0] * tiling.tile[1] * dtypes[0].itemsize)


@pytest.mark.parametrize(
    "shapes",
    [
        ((8192, 8192), (8192, 8192)),
        ((8192, 1), (1, 8192)),
        ((64, 1024, 1152), (64, 1, 1)),
        ((8, 1001, 1, 70), (1001, 5, 1)),
        ((2**26 + 5,), ()),
        ((), ()),
    ],
)
def test_broadcasts(target, shapes):
    program, tiling = compile_kernel(
        target, elewise.less, *(spec(each, jnp.bfloat16) for each in shapes)
    )
    assert tiling.copies or program.temporary_bytes < 8 * MB


@pytest.mark.parametrize("shape", [(4099, 128), (3, 7), (77, 5001), (4096, 2**14)])
def test_dynamic_quant_of_other_widths(target, shape):
    function = functools.partial(elewise.dynamic_quant, asymmetric=True)
    registers = 128 if shape[1] <= 8192 else 255  # A block holds a whole row.
    compile_kernel(target, function, spec(shape, jnp.bfloat16), registers=registers)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("sin", (2**26 + 5,), jnp.float32),
        ("cos", (8192, 8192), jnp.bfloat16),
        ("sin", (4099, 384), jnp.float16),
        ("cos", (5, 8), jnp.float32),
        ("sin", (4096, 128), jnp.bfloat16),
        ("cos", (4096, 128), jnp.float16),
    ],
)
def test_sin_and_cos(target, name, shape, dtype):
    program, tiling = compile_kernel(target, getattr(elewise, name), spec(shape, dtype))
    assert tiling.copies or program.temporary_bytes < MB
    if target.is_gpu and shape[0] > 5:
        assert wide_loads(program) >= 2
