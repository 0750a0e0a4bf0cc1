"""Each primitive of the CPU compiler against XLA, bit for bit, on edge values of every dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import elementwise, shapes
from jax_ascend_ops.pallas.backends.cpu.ir import DTYPES, is_float
from tests.pallas.cpu_support import differences, edge_values, primitives_of, run_on_rows
from tests.support import cpu_kernels

pytestmark = [cpu_kernels, pytest.mark.usefixtures("x64")]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# Which kinds of dtype an operation takes: bool, signed, unsigned and float.
BINARY = {
    "biuf": [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min],
    "iuf": [lax.add, lax.sub, lax.mul, lax.div],
    "biu": [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor],
    "iu": [lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic],
}
UNARY = {
    "iuf": [lax.neg],
    "if": [lax.abs],
    "biu": [lax.bitwise_not],
    "f": [lax.floor, lax.ceil, lax.sqrt, lax.round, jnp.rint],
}


def call_key(dtype):
    return "f" if is_float(dtype) else dtype.kind


def operations(table, dtype):
    return [f for kinds, functions in table.items() if call_key(dtype) in kinds for f in functions]


def conversions(dtype):
    return [t for t in DTYPES if not (dtype == np.float64 and is_float(t) and t.itemsize == 2)]


def elementwise_results(x, y, z, which):
    dtype = np.dtype(x.dtype)
    results = {f.__name__: f(x, y) for f in operations(BINARY, dtype)}
    results |= {f.__name__: f(x) for f in operations(UNARY, dtype)}
    results |= {f"to {target}": x.astype(target) for target in conversions(dtype)}
    results |= {"select": lax.select(which > 0, x, y), "select_n": lax.select_n(which, x, y, z)}
    if dtype != np.bool_:
        results["clamp"] = lax.clamp(z, x, y)
        for target in (t for t in DTYPES if t != np.bool_ and t.itemsize == dtype.itemsize):
            results[f"bits as {target}"] = lax.bitcast_convert_type(x, target)
    return results


def every_pair(dtype):
    x, y = (each.ravel() for each in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    return x, y, np.roll(y[::-1], 5), np.arange(x.size, dtype=np.int32) % 3


@functools.cache
def by_xla(dtype):
    return jax.tree.map(np.asarray, jax.jit(elementwise_results)(*every_pair(dtype)))


@every_dtype
@pytest.mark.parametrize(
    "shape", [pytest.param((), marks=pytest.mark.thorough), (16,)], ids=["scalar", "vector"]
)
def test_elementwise(dtype, shape):
    operands = every_pair(dtype)
    got = run_on_rows(elementwise_results, *(x.reshape(-1, *shape) for x in operands))
    wrong = {}
    for name, expected in by_xla(dtype).items():
        differs = differences(got[name].ravel(), expected)
        if dtype == jnp.bfloat16 and name in ("to bool", "max", "min", "clamp"):
            # XLA flushes subnormals here in float32. In bfloat16 it depends on its version.
            sizes = np.abs(np.float64(operands[:3]))
            differs &= (sizes != jnp.finfo(dtype).smallest_subnormal).all(0)
        if (places := np.flatnonzero(differs)).size:
            wrong[name] = [x.ravel()[places[:4]] for x in (*operands[:2], got[name], expected)]
    assert not wrong, "\n".join(f"{name}: {values}" for name, values in wrong.items())


def rearranged(x):
    """x is [4, 6]."""
    results = [
        x.T,
        x[1:3, 1:],
        lax.slice(x, (0, 1), (4, 6), (3, 2)),
        x.reshape(2, 12),
        lax.reshape(x, (8, 3), dimensions=(1, 0)),
        jnp.squeeze(x[:1]),
        x[2, 3],
        jnp.broadcast_to(x[:, None, :1], (4, 2, 3)),
        jnp.concatenate([x, x[:, :1], x[:, 2:5]], 1),
        jnp.concatenate([x[0, :1], x[1, :1]]),
        x == x[:1],
    ]
    if x.dtype != np.bool_:
        results.append(lax.broadcasted_iota(x.dtype, (3, 5), 1))
        as_bytes = lax.bitcast_convert_type(x, jnp.uint8)
        results += [as_bytes, lax.bitcast_convert_type(as_bytes, x.dtype)]
    return results


@every_dtype
def test_rearranging(dtype):
    x = np.resize(edge_values(dtype), (3, 4, 6))
    pairs = zip(run_on_rows(rearranged, x), jax.jit(jax.vmap(rearranged))(x), strict=True)
    assert [n for n, pair in enumerate(pairs) if differences(*pair).any()] == []


def reduced(x):
    functions = [lax.reduce_max, lax.reduce_min]
    functions += [] if x.dtype == np.bool_ else [lax.reduce_sum]
    functions += [] if is_float(x.dtype) else [lax.reduce_and, lax.reduce_or]
    return [f(x, axes) for f in functions for axes in ((0,), (1,), (0, 1))]


@every_dtype
def test_reductions(dtype):
    rng = np.random.default_rng(0)
    values = edge_values(dtype)
    if is_float(dtype):  # whose sums must not depend on their order
        values = np.array([*range(1, 9), *range(-8, 0), np.inf, -np.inf], dtype)
    x = rng.choice(values, (40, 3, 7))
    x[0], x[1] = values[0], values[-1]
    pairs = zip(run_on_rows(reduced, x), jax.jit(jax.vmap(reduced))(x), strict=True)
    assert [n for n, pair in enumerate(pairs) if differences(*pair).any()] == []


@pytest.mark.parametrize("dtype", [t for t in DTYPES if is_float(t)], ids=str)
def test_a_nan_anywhere_wins_every_reduction(dtype):
    """XLA's own reductions can drop a NaN on a CPU, so the expected value is a literal."""
    x = np.where(np.eye(21), np.nan, 1).astype(dtype)
    for result in run_on_rows(lambda x: [x.max(), x.min(), lax.reduce_sum(x, (0,))], x):
        assert np.isnan(result.astype(np.float32)).all()


def test_the_tests_above_reach_every_rule():
    reached = set()
    for dtype in DTYPES:
        x = np.zeros((4, 6), dtype)
        reached |= primitives_of(jax.make_jaxpr(elementwise_results)(*every_pair(dtype)).jaxpr)
        reached |= primitives_of(jax.make_jaxpr(lambda x: (rearranged(x), reduced(x)))(x).jaxpr)
    assert reached >= elementwise.RULES.keys() | shapes.RULES.keys()


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_float_widens_and_every_tie_rounds_as_in_numpy(dtype):
    narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        ties = (wide[:-1].astype(np.float64) + wide[1:]).astype(np.float64) / 2
        ties = np.append(ties, 0).astype(np.float32)
        around = np.stack([(ties.view(np.int32) + step).view(np.float32) for step in (-1, 0, 1)], 1)
        expected = around.astype(dtype)
    got = run_on_rows(
        lambda x, y: (x.astype(jnp.float32), y.astype(dtype)),
        narrow.reshape(-1, 8),
        around.reshape(-1, 8, 3),
    )
    assert not differences(got[0].ravel(), wide).any()
    assert not differences(got[1].reshape(-1, 3), expected).any()


def test_a_product_is_rounded_before_it_is_added_to():
    x = np.full((1, 8), 1 + 2**-12, np.float32)
    assert (run_on_rows(lambda x: x * x - 1, x) == 2**-11).all()  # fused, it is 2^-24 more


def test_the_bits_of_a_subnormal_are_not_taken_for_zero():
    def is_zero(x):
        return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF == 0

    x = np.float32([[0, -0.0, 1e-45, -1e-40] * 2])
    assert run_on_rows(is_zero, x).tolist() == [[True, True, False, False] * 2]
