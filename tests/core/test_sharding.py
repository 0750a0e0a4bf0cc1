"""Operands that are split over devices, and what the compiled programs exchange."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from tests.core.meshes import AXIS_TYPES, collectives, mesh_of
from tests.core.operators import program_parameters
from tests.support import on_cpu_only, spec

pytestmark = on_cpu_only


def test_collectives_reports_a_gather():
    x = jax.ShapeDtypeStruct(
        (8, 3), "f4", sharding=NamedSharding(mesh_of(AxisType.Auto, x=4), P("x"))
    )
    gathering = jax.jit(lambda x: x + 1, out_shardings=x.sharding.update(spec=P()))
    assert collectives(gathering.lower(x).compile()) == [("all-gather", (8, 3))]


@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda axis_type: axis_type.name)
@pytest.mark.parametrize("program", program_parameters())
def test_a_batch_that_is_split_over_devices(program, axis_type):
    """The devices exchange only sums: of scalar flags, and of replicated operands' gradients."""
    mesh, sizes = mesh_of(axis_type, batch=4), program.sharding_sizes
    operands, arrays = program.operands(sizes), program.arrays(sizes)
    placed = [
        jax.device_put(x, NamedSharding(mesh, P("batch") if operand.split else P()))
        for operand, x in zip(operands, arrays, strict=True)
    ]
    with jax.set_mesh(mesh):
        compiled = jax.jit(program.function).lower(*placed).compile()
        program.assert_correct(compiled(*placed), arrays)
    if not program.may_gather:
        replicated = [operand.shape for operand in operands if not operand.split]
        # A gradient that is scaled by frequency also sums a count for each row.
        summed = {(), *replicated, *(shape[:1] for shape in replicated)}
        assert set(collectives(compiled)) <= {("all-reduce", shape) for shape in summed}


def test_long_2d_bags_stay_split():
    sharding = NamedSharding(mesh_of(AxisType.Auto, batch=4), P("batch"))
    indices = jax.ShapeDtypeStruct((8, 3000), jnp.int32, sharding=sharding)
    assert not collectives(jax.jit(jao.embedding_bag).lower(spec((9, 4)), indices).compile())


def test_a_sharded_top_k_breaks_ties_by_position():
    cache = jao.IndexerCache.empty(2, 4, 32)
    cache = cache.write(np.float32([[1], [0], [2], [1], [2], [0]]).repeat(32, 1), np.arange(6))
    sharding = NamedSharding(mesh_of(AxisType.Auto, batch=4), P("batch"))
    q = jax.device_put(np.ones((4, 1, 1, 32), np.float32), sharding)
    weights, table = np.float32([1, -1, 0, 1]).reshape(4, 1, 1), np.int32([[0, 1]] * 4)
    best = jao.lightning_indexer(q, weights, cache, table, [6, 6, 6, 2], top_k=5)
    expected = [[2, 4, 0, 3, 1], [1, 5, 0, 3, 2], [0, 1, 2, 3, 4], [0, 1, -1, -1, -1]]
    assert best[:, 0].tolist() == expected
