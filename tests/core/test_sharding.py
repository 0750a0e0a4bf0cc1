"""Operands that are split over devices, and what the compiled programs exchange."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from tests.core.meshes import AXIS_TYPES, collectives, mesh_of
from tests.core.programs import PROGRAMS
from tests.support import on_cpu_only, spec

pytestmark = on_cpu_only

MAY_GATHER = "ragged|last offset|sparse gradient|renorm|write"


def test_a_gathered_batch_would_be_seen():
    x = jax.ShapeDtypeStruct(
        (8, 3), "f4", sharding=NamedSharding(mesh_of(AxisType.Auto, x=4), P("x"))
    )
    gathering = jax.jit(lambda x: x + 1, out_shardings=x.sharding.update(spec=P()))
    assert collectives(gathering.lower(x).compile()) == [("all-gather", (8, 3))]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_split_batch(name, axis_type):
    """The only exchanges are sums: of single flags, and of the gradients of shared operands."""
    program, mesh = PROGRAMS[name], mesh_of(axis_type, batch=4)
    arrays = program.draw(v=13, n=9000 if "sin" in name else 44, b=8, t=11, k=7)
    placed, shared = [], {()}
    for (shape, _), x in zip(program.arrays, arrays, strict=True):
        is_split = shape[0] in "bn" and len(x) % 4 == 0
        placed.append(jax.device_put(x, NamedSharding(mesh, P("batch") if is_split else P())))
        shared |= set() if is_split else {x.shape, x.shape[:1]}
    with jax.set_mesh(mesh):
        compiled = jax.jit(program.function).lower(*placed).compile()
        program.assert_right(compiled(*placed), arrays)
    if not re.search(MAY_GATHER, name):
        assert set(collectives(compiled)) <= {("all-reduce", shape) for shape in shared}


def test_long_2d_bags_stay_split():
    sharding = NamedSharding(mesh_of(AxisType.Auto, batch=4), P("batch"))
    indices = jax.ShapeDtypeStruct((8, 3000), jnp.int32, sharding=sharding)
    assert not collectives(jax.jit(jao.embedding_bag).lower(spec((9, 4)), indices).compile())


def test_a_split_reader_breaks_ties_by_position():
    cache = jao.IndexerCache.empty(2, 4, 32)
    cache = cache.write(np.float32([[1], [0], [2], [1], [2], [0]]).repeat(32, 1), np.arange(6))
    sharding = NamedSharding(mesh_of(AxisType.Auto, batch=4), P("batch"))
    q = jax.device_put(np.ones((4, 1, 1, 32), np.float32), sharding)
    weights, table = np.float32([1, -1, 0, 1]).reshape(4, 1, 1), np.int32([[0, 1]] * 4)
    best = jao.lightning_indexer(q, weights, cache, table, [6, 6, 6, 2], top_k=5)
    wanted = [[2, 4, 0, 3, 1], [1, 5, 0, 3, 2], [0, 1, 2, 3, 4], [0, 1, -1, -1, -1]]
    assert best[:, 0].tolist() == wanted
