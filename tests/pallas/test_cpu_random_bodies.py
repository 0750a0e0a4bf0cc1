"""Seeded random kernel bodies against XLA, which runs the same steps one operation at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jax_ascend_ops.pallas.backends.cpu.ir import DTYPES, is_float
from tests.pallas.cpu_support import differences, edge_values, run_body
from tests.pallas.test_cpu_primitives import BINARY, UNARY, conversions, operations
from tests.support import cpu_kernels

pytestmark = [cpu_kernels, pytest.mark.usefixtures("x64")]

LANES, VARIABLES, ROWS = 8, 3, 6
COMPARISONS = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)


class InKernel:
    """Control flow and memory as a kernel body has them."""

    def __init__(self, refs):
        self.refs = refs

    def branch(self, flag, if_true, if_false, state):
        return lax.cond(flag, if_true, if_false, state)

    def repeat(self, count, body, state):
        return lax.fori_loop(np.int32(0), count, lambda _, state: body(state), state)

    def exchange(self, number, start, x):
        return self.refs[number].swap(x, pl.ds(start, LANES))


class InPython:
    def __init__(self, arrays):
        self.arrays = [x.copy() for x in arrays]

    def branch(self, flag, if_true, if_false, state):
        return if_true(state) if flag else if_false(state)

    def repeat(self, count, body, state):
        for _ in range(int(count)):
            state = body(state)
        return state

    def exchange(self, number, start, x):
        window = self.arrays[number][int(start) : int(start) + LANES]
        old, window[:] = window.copy(), x
        return jnp.asarray(old)


def draw_steps(rng, dtypes, count, depth=0):
    """A function `(machine, variables) -> variables`. Each variable keeps its dtype."""

    def pick(options):
        return options[rng.integers(len(options))]

    def operand(dtype):
        number = pick([n for n, each in enumerate(dtypes) if dtype in conversions(each)])
        return lambda state: state[number].astype(dtype)

    def small_number():
        x, lane = operand(np.dtype(np.uint8)), rng.integers(LANES)
        return lambda state: (np.uint8(3) & x(state)[lane]).astype(jnp.int32)

    def draw_step():
        kind = pick(["binary"] * 4 + ["unary", "shuffle", "memory"] + ["if", "for"] * (depth < 2))
        if kind in ("if", "for"):
            number, first, second = (
                small_number(),
                *(draw_steps(rng, dtypes, 3, depth + 1) for _ in "12"),
            )
            if kind == "if":
                return lambda m, state: m.branch(
                    number(state) > 0, lambda s: first(m, s), lambda s: second(m, s), state
                )
            count = pick([number, lambda state: np.int32(2)])
            return lambda m, state: m.repeat(count(state), lambda s: first(m, s), state)

        target = rng.integers(len(dtypes))
        x, y, z = (operand(dtypes[target]) for _ in "xyz")
        binary, unary = (pick(operations(table, dtypes[target])) for table in (BINARY, UNARY))
        cut, start = int(rng.integers(1, LANES)), small_number()

        def value(machine, state):
            if kind == "unary":
                return unary(x(state))
            if kind == "shuffle":
                return jnp.concatenate([x(state)[cut:], y(state)[:cut]])
            if kind == "memory":
                return machine.exchange(target, start(state), x(state))
            result = binary(state[target], x(state))
            return lax.select(result, y(state), z(state)) if binary in COMPARISONS else result

        return lambda m, state: [value(m, state) if n == target else v for n, v in enumerate(state)]

    steps = [draw_step() for _ in range(count)]

    def run(machine, state):
        for step in steps:
            state = step(machine, state)
        return state

    return run


def draw_values(rng, dtype, shape):
    """Edge values among ordinary ones.

    Subnormals are left to the tests of single primitives: both compilers may skip an operation that
    would only flush them.
    """
    edges = edge_values(dtype)
    if is_float(dtype):
        edges = np.delete(edges, [2, 3])
    ordinary = (rng.standard_normal(shape) * 20).astype(np.float64 if is_float(dtype) else np.int64)
    return np.where(rng.random(shape) < 0.3, rng.choice(edges, shape), ordinary.astype(dtype))


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(6, 24))]
)
def test_a_random_body(seed):
    rng = np.random.default_rng(seed)
    dtypes = [DTYPES[n] for n in rng.choice(len(DTYPES), VARIABLES)]
    steps = draw_steps(rng, dtypes, count=10)
    inputs = [draw_values(rng, dtype, (ROWS, 2 * LANES)) for dtype in dtypes]

    def body(row, input_refs, memory_refs, result_refs):
        for source, memory in zip(input_refs, memory_refs, strict=True):
            memory[row] = source[row]
        machine = InKernel([ref.at[row] for ref in memory_refs])
        results = steps(machine, [ref[row, LANES:] for ref in input_refs])
        for ref, result in zip(result_refs, results, strict=True):
            ref[row] = result

    outputs = [[jax.ShapeDtypeStruct((ROWS, n), t) for t in dtypes] for n in (2 * LANES, LANES)]
    got = jax.tree.leaves(run_body(body, [inputs], outputs, blocks=ROWS))
    for row in range(ROWS):
        machine = InPython([x[row] for x in inputs])
        results = steps(machine, [jnp.asarray(x[row, LANES:]) for x in inputs])
        for ours, expected in zip(got, machine.arrays + results, strict=True):
            assert not differences(ours[row], expected).any(), (row, ours[row], expected)
