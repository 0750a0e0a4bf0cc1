"""Small calls, which a CPU runs as one kernel, in the programs that XLA rewrites the most."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ascend_ops as jao
from jax_ascend_ops.harness.compare import Tolerance
from tests.support import assert_matches, on_cpu_only

pytestmark = on_cpu_only


def write(cache, x, slots, implementation):
    scales = jnp.zeros((2, 4, 1, 1))
    return jao.indexer_quant_cache(
        cache, scales, x, slots, element_format="e4m3", implementation=implementation
    )


def bag(table, indices, offsets, implementation):
    return jao.embedding_bag(table, indices, offsets, mode="max", implementation=implementation)


CALLS = {
    "equal": (jao.tensor_equal, [np.float32([np.nan]), np.float32([np.nan])]),
    "sin": (jao.elewise.sin, [np.full(2**16, 3e5, np.float32)]),
    "write": (write, [np.ones((2, 4, 1, 32), np.uint8), np.eye(2, 32, 0, "f"), np.int32([5, -1])]),
    "bag": (bag, [np.float32([[1, -0.0], [2, -3]]), np.int32([1, 0, 1]), np.int32([0, 1, 3])]),
}
SURROUNDINGS = {
    "alone": lambda f: f(),
    "twice": lambda f: (f(), f()),
    "in a loop": lambda f: lax.scan(lambda n, _: (n + 1, f()), 0, length=3)[1],
    "in a branch": lambda f: lax.cond(lax.optimization_barrier(1) > 0, f, f),
    "in part": lambda f: jax.tree.leaves(f())[-1].ravel()[:1],
}


@pytest.mark.parametrize(
    ("name", "constant"),
    [
        (name, constant)
        for name, (_, arrays) in CALLS.items()
        for constant in itertools.product((True, False), repeat=len(arrays))
    ],
    ids=str,
)
@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@pytest.mark.sampled(everyday=21, ci=7)
def test_with_constant_operands(name, constant, surroundings):
    function, arrays = CALLS[name]

    def program(implementation, *traced):
        operands = [a if known else x for a, x, known in zip(arrays, traced, constant, strict=True)]
        return SURROUNDINGS[surroundings](
            lambda: function(*operands, implementation=implementation)
        )

    run = jax.jit(program, static_argnums=0)
    assert_matches(run(None, *arrays), run("reference", *arrays), Tolerance(ulps=5))


@pytest.mark.parametrize("name", CALLS)
def test_an_export_does_not_rely_on_it(name):
    function, arrays = CALLS[name]
    program = jax.jit(lambda *operands: function(*operands, implementation=None))
    attribute = 'xla_cpu_small_call = "true"'
    until = (0, 12, 1) if name == "sin" else (0, 13)
    assert (attribute in program.lower(*arrays).as_text()) == (jax.__version_info__ < until)
    assert attribute not in jax.export.export(program)(*arrays).mlir_module()
