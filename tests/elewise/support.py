"""What the tests of the Elewise functions share."""

import functools

import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops import elewise
from jax_ascend_ops.testing.comparison import EXACT
from tests.elewise.oracle import expected
from tests.support import assert_matches, tiled

MATRIX = np.float32([[0.5, -2, 3], [1, 4, -0.25]])
ROW = np.float32([2, -1, 0.5])


def check(name, *arrays, implementation=None, tolerance=EXACT, **options):
    """Compares one call with the NumPy oracle."""
    got = getattr(elewise, name)(*arrays, **options, implementation=implementation)
    assert_matches(got, expected(name, *arrays, **options), tolerance)


def draw(shape, dtype, seed=0, special=True):
    """Values of many magnitudes, with many repeats and ties.

    With `special`, larger float arrays also get zeros, infinities, NaN and values that overflow
    int32 or float16.
    """
    rng = np.random.default_rng(seed)
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        wide = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.where(rng.random(shape) < 0.5, wide, wide % 3).astype(dtype)
    x = np.asarray(rng.standard_normal(shape) * 10 ** rng.uniform(-1, 2.5, shape))
    x = np.where(rng.random(shape) < 0.3, x.round() / 2, x)
    if special and x.size > 16:
        x.flat[seed : seed + 8] = 0, -0.0, np.inf, -np.inf, np.nan, 3e9, -3e9, 65520
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def every_16_bit_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def with_few_blocks(implementation):
    """Large tiles for the GPU interpreter, whose cost grows with the number of blocks."""
    return (
        tiled(implementation, tile=2**15) if implementation == "interpret_gpu" else implementation
    )


def distinct_tilings(implementation, sweep, function, *arrays):
    """An `implementation=` for each tiling that the sweep gives for these operands."""
    by_tiling = {}
    for forced in (tiled(implementation, **knobs) for knobs in sweep):
        (call,) = jao.explain(functools.partial(function, implementation=forced), *arrays)
        by_tiling[call.tiling] = forced
    return by_tiling.values()
