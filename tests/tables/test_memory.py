"""A donated step works in the tables' buffers, with memory that does not grow with them."""

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.support import CPU_KERNEL, on_cpu_only, spec, thorough

pytestmark = on_cpu_only

OPTIMIZER = jao.optim.adam(rowwise=True)


def memory(rows, dtype, fused, implementation):
    """Of a training step on three tables, compiled and not run."""

    def make():
        tables = jao.EmbeddingTables.from_arrays([jnp.zeros((rows, 32), dtype)] * 3)
        return tables, OPTIMIZER.init(tables)

    def train(tables, state, *batch):
        named = {"implementation": implementation}
        cotangent = jnp.tanh(tables.lookup(*batch, **named))
        if fused:
            return OPTIMIZER.step(tables, state, cotangent, *batch, **named)
        grad = tables.sparse_grad(cotangent, *batch, **named)
        return OPTIMIZER.apply(tables, state, grad, **named)

    batch = spec((3000,), jnp.int32), spec((301,), jnp.int32)
    lowered = jax.jit(train, donate_argnums=(0, 1)).lower(*jax.eval_shape(make), *batch)
    return lowered.compile().memory_analysis()


@pytest.mark.parametrize("implementation", [thorough("xla"), CPU_KERNEL])
@pytest.mark.parametrize(
    ("dtype", "fused"),
    [thorough(jnp.float32, False), thorough(jnp.float16, True), (jnp.bfloat16, True)],
)
def test_a_step_needs_no_memory_like_a_tables(dtype, fused, implementation):
    if (dtype, implementation) == (jnp.bfloat16, "xla") and jax.__version_info__ < (0, 12):
        pytest.skip("this XLA converts the whole operand of a bfloat16 scatter")
    analysis = memory(10**7, dtype, fused, implementation)
    assert analysis.temp_size_in_bytes < 3e6  # One bit for each row would take more.
    assert analysis.alias_size_in_bytes > 0.999 * analysis.output_size_in_bytes


@pytest.mark.parametrize("implementation", [thorough("xla"), CPU_KERNEL])
def test_a_quantised_table_is_never_unpacked(implementation):
    def bag(data, *batch):
        table = jao.QuantizedTable.from_torch(data, 4)
        return jao.embedding_bag(table, *batch, implementation=implementation)

    types = spec((10**7, 36), jnp.uint8), spec((3000,), jnp.int32), spec((300,), jnp.int32)
    assert jax.jit(bag).lower(*types).compile().memory_analysis().temp_size_in_bytes < 3e6
