"""How much temporary memory the bag needs at real sizes. Nothing large is allocated here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.bag.support import each_thorough
from tests.sampling import sample_product
from tests.support import XLA_AND_CPU, cpu_kernels, on_cpu_only, spec

pytestmark = on_cpu_only

RAGGED = spec((131072,), jnp.int32), spec((4096,), jnp.int32)
RECTANGULAR = (spec((4096, 32), jnp.int32),)


def temporary_bytes(function, *operands):
    return jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("bags", [RAGGED, RECTANGULAR], ids=["ragged", "2-D"])
@sample_product(1, dtype=[jnp.float32, jnp.bfloat16])
def test_the_forward_pass_stores_no_gathered_rows(dtype, mode, bags, implementation):
    bag = functools.partial(jao.embedding_bag, mode=mode, implementation=implementation)
    assert temporary_bytes(bag, spec((500_000, 128), dtype), *bags) < 16e6


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_backward_pass_stores_no_gathered_rows(implementation):
    def loss(table, weights, indices, offsets):
        options = {"mode": "sum", "per_sample_weights": weights, "implementation": implementation}
        return (jao.embedding_bag(table, indices, offsets, **options) ** 2).sum()

    operands = spec((500_000, 128)), spec((131072,)), *RAGGED
    assert temporary_bytes(jax.grad(loss, (0, 1)), *operands) < 16e6


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_no_residual_has_a_row_for_each_position(mode):
    positions, width = 4096, 32

    def residuals(table, indices, offsets, weights):
        def bag(table, weights):
            weights = weights if mode == "sum" else None
            return jao.embedding_bag(table, indices, offsets, mode=mode, per_sample_weights=weights)

        return jax.tree.leaves(jax.vjp(bag, table, weights)[1])

    bags = spec((positions,), jnp.int32), spec((8,), jnp.int32), spec((positions,))
    kept = jax.eval_shape(residuals, spec((16, width)), *bags)
    assert max(x.size for x in kept) == positions


@cpu_kernels
@pytest.mark.parametrize("shapes", [[(6,), (2,)], *each_thorough([(2, 3)], [(1, 40)])], ids=str)
def test_reading_a_few_rows_of_a_computed_table_does_not_store_it(shapes):
    def bag(tables, *bags):
        return jao.embedding_bag(tables[1].astype(jnp.float32), *bags)

    operands = spec((2, 250_000, 64), jnp.float16), *(spec(x, jnp.int32) for x in shapes)
    assert temporary_bytes(bag, *operands) < 1e6


@cpu_kernels
@pytest.mark.thorough
def test_the_sparse_gradients_scratch_does_not_grow_with_the_table():
    rows, indices = 2**30 - 1, np.int32([[2**30 - 2, 5, 2**29], [5, 2**30 - 2, 0]])

    def sparse(cotangent, indices):
        table = jnp.zeros((rows, 2))  # Only its shape is used, so it is never allocated.
        return jao.embedding_bag_sparse_grad(cotangent, table, indices, mode="sum")

    operands = np.float32([[1, 2], [10, 20]]), indices
    program = jax.jit(sparse).lower(*operands).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10_000
    touched, values = jax.device_get(program(*operands))
    assert touched.tolist() == [2**30 - 2, 5, 2**29, rows, rows, 0]
    assert values[:, 0].tolist() == [11, 11, 1, 0, 0, 10]


@cpu_kernels
@pytest.mark.thorough
@sample_product(1, dtype=[jnp.float32, jnp.bfloat16])
def test_the_dense_gradients_scratch_does_not_grow_with_the_table(dtype):
    def gradient(cotangent, table, indices):
        return jax.vjp(lambda table: jao.embedding_bag(table, indices), table)[1](cotangent)

    operands = spec((4096, 16), dtype), spec((50_000_000, 16), dtype), *RECTANGULAR
    assert temporary_bytes(gradient, *operands) < 32 * 4096 * 32
