"""`EmbeddingTables` and its optimisers, described for the tests that cover every operator."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.core.programs import (
    EXTENTS,
    FLOATS,
    Operand,
    OperatorUnderTest,
    Probe,
    Program,
    ShapeCall,
    every_case,
    exact_values,
    integers,
    normal,
    with_gradients,
)
from tests.support import spec
from tests.tables import oracle

SHAPES, FEATURE_TABLE_MAP, WIDTH = ((5, 3), (7, 2), (6, 3)), (2, 1, 0, 1), 10


def gpu_supports(*arrays):
    return all(
        x.dtype == np.uint8 or x.shape[1] * x.itemsize % 16 == 0 for x in arrays if x.ndim == 2
    )


def tpu_supports(*arrays):
    return all(x.shape[1] % 128 == 0 for x in arrays if x.ndim == 2)


# Programs for export and sharding. A batch may have a symbolic size, but a table may not.


def operands(sizes):
    bags = len(FEATURE_TABLE_MAP) * sizes.batch

    def draw_offsets(rng):
        return np.sort(np.append(rng.integers(0, sizes.count + 1, bags), 0))

    return [
        normal((sizes.batch, WIDTH), split=True),
        integers((sizes.count,), 5, split=True),
        Operand((bags + 1,), np.int32, draw_offsets),
        *map(normal, SHAPES),
    ]


def lookup(cotangent, indices, offsets, *arrays):
    def of_arrays(*arrays):
        tables = jao.EmbeddingTables.from_arrays(arrays, FEATURE_TABLE_MAP)
        return tables.lookup(indices, offsets, mode="mean")

    return with_gradients(of_arrays, cotangent, *arrays)


def expected_lookup(cotangent, indices, offsets, *arrays):
    by_row = oracle.gradients(arrays, FEATURE_TABLE_MAP, cotangent, indices, offsets, mode="mean")
    y = oracle.lookup(arrays, FEATURE_TABLE_MAP, indices, offsets, mode="mean")
    return y, oracle.dense(arrays, by_row)


def two_steps(cotangent, indices, offsets, *arrays):
    """A fused step, and then one with twice the gradient."""
    tables = jao.EmbeddingTables.from_arrays(arrays, FEATURE_TABLE_MAP)
    optimizer = jao.optim.rowwise_adagrad(0.5, eps=0.1)
    trained = optimizer.step(tables, optimizer.init(tables), cotangent, indices, offsets)
    grad = tables.sparse_grad(cotangent, indices, offsets)
    return optimizer.apply(*trained, grad + grad)[0].to_arrays()


def expected_two_steps(cotangent, indices, offsets, *arrays):
    trainer = oracle.Trainer(arrays, "rowwise_adagrad", 0.5, eps=0.1)
    for scaled in (cotangent, 2 * cotangent):
        trainer.apply(oracle.gradients(arrays, FEATURE_TABLE_MAP, scaled, indices, offsets))
    return trainer.tables


# Rows of the support table.

PROBE_BATCH = [np.int32([0, 5, 5, 7]), np.int32([0, 1, 4])]


def probe_lookup(table, indices, offsets, implementation):
    tables = jao.EmbeddingTables.from_arrays([table, table])
    return tables.lookup(indices, offsets, implementation=implementation)


def probe_step(table, indices, offsets, implementation):
    tables, optimizer = jao.EmbeddingTables.from_arrays([table, table]), jao.optim.sgd(0.5)
    batch = table[:2].reshape(1, -1), indices, offsets
    return optimizer.step(tables, optimizer.init(tables), *batch, implementation=implementation)


def probes(row, function):
    return lambda: [
        Probe(row, dtype, function, [exact_values(dtype, 8, 128), *PROBE_BATCH]) for dtype in FLOATS
    ]


def draw_lookup_call(draw):
    shapes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=3))
    feature_table_map = draw(st.lists(st.integers(0, len(shapes) - 1), min_size=1, max_size=3))

    def function(tables, feature_table_map, **batch):
        arrays = list(map(jnp.zeros, tables))
        return jao.EmbeddingTables.from_arrays(arrays, feature_table_map).lookup(**batch)

    arrays = {
        "indices": spec((draw(EXTENTS),), jnp.int32),
        "offsets": spec((len(feature_table_map) * draw(EXTENTS) + 1,), jnp.int32),
    }
    return ShapeCall(function, arrays, {"tables": shapes, "feature_table_map": feature_table_map})


OPERATORS = [
    OperatorUnderTest(
        "embedding_tables",
        method=jao.EmbeddingTables.lookup,
        kernels={"cpu": every_case, "cuda": gpu_supports, "tpu": tpu_supports},
        programs=[Program("tables, lookup", lookup, expected_lookup, operands, may_gather=True)],
        probes=probes("EmbeddingTables.lookup", probe_lookup),
        draw_shape_call=draw_lookup_call,
        shape_examples=[
            ({"tables": [(-1, 8), (5, 4)], "offsets": (7,)}, {"y": (3, 12)}),
            ({"tables": [(9, 8), (-2,)], "offsets": (-1,)}, {"y": (-1, -1)}),
            ({"tables": [(9, 8), (-2,)], "feature_table_map": [0], "offsets": (3,)}, {"y": (2, 8)}),
        ],
        shape_errors=[({"tables": [(9, 8), (5, 4)], "offsets": (6,)}, r"2 \* B \+ 1 entries")],
    ),
    OperatorUnderTest(
        "embedding_tables_step",
        method=jao.optim.Optimizer.step,
        kernels={"cpu": every_case, "cuda": gpu_supports},
        programs=[
            Program("tables, steps", two_steps, expected_two_steps, operands, may_gather=True)
        ],
        probes=probes("Optimizer.step", probe_step),
        draw_shape_call=None,
    ),
]
