"""Tables, their state and their gradients, through pickle, `jax.export` and Orbax.

The files in tests/data were made from `everything()` when these types were first released.
"""

import pickle
import shutil

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.support import ROOT, assert_matches

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
OPTIMIZER = jao.optim.adam(0.5, b1=0.5, b2=0.75, eps=0, rowwise=True, count_per_row=True)
BATCH = np.full((1, 10), 2, np.float32), np.int32([2, 0, 1]), np.int32([0, 1, 2, 3])


def everything():
    """Every value is exact, so that it is the same on any machine."""
    tables = jao.EmbeddingTables.from_arrays([TABLE, np.float16(TABLE[:, :2]), -TABLE], (2, 1, 0))
    packed = jao.QuantizedTable.quantize(TABLE, 2)
    grad = tables.sparse_grad(*BATCH, implementation="xla")
    tables, state = OPTIMIZER.apply(tables, OPTIMIZER.init(tables), grad, implementation="xla")
    served = jao.EmbeddingTables.from_arrays([packed, TABLE])
    return {"tables": tables, "state": state, "grad": grad, "packed": packed, "served": served}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_matches(actual, expected)


@pytest.mark.thorough
def test_pickle():
    stored = (ROOT / "tests/data/tables_v1.pickle").read_bytes()
    for data in (stored, pickle.dumps(everything())):
        assert_same(pickle.loads(data), everything())


def use_everything(tree):
    trained = OPTIMIZER.apply(tree["tables"], tree["state"], tree["grad"])
    return trained, tree["served"].lookup([2, 1], [0, 1, 2]), tree["packed"].dequantize()


def export():
    return jax.export.export(jax.jit(use_everything), platforms=["cpu", "cuda", "tpu"])(
        everything()
    )


@pytest.mark.thorough
def test_export():
    for data in ((ROOT / "tests/data/tables_export_v1.bin").read_bytes(), export().serialize()):
        results = jax.export.deserialize(bytearray(data)).call(everything())
        assert_same(results, use_everything(everything()))


@pytest.mark.needs_package("orbax")
@pytest.mark.thorough
def test_orbax(tmp_path):
    import orbax.checkpoint as ocp

    tree = everything()
    without_slots = {"state": jao.optim.sgd().init(tree["tables"])}
    shutil.unpack_archive(ROOT / "tests/data/tables_v1.orbax.zip", tmp_path / "stored")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", tree)
        checkpointer.save(tmp_path / "sgd", without_slots)
        checkpointer.wait_until_finished()
        for name, expected in [("stored", tree), ("new", tree), ("sgd", without_slots)]:
            target = jax.tree.map(jax.numpy.zeros_like, expected)
            assert_same(checkpointer.restore(tmp_path / name, target), expected)


@pytest.mark.needs_package("orbax")
@pytest.mark.thorough
def test_orbax_refuses_other_tables_whose_stack_has_the_same_shape(tmp_path):
    import orbax.checkpoint as ocp

    tables, swapped = map(jao.EmbeddingTables.from_arrays, ([TABLE, TABLE[:1]], [TABLE[:1], TABLE]))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, part in (("tables", lambda x: x), ("state", OPTIMIZER.init)):
            checkpointer.save(tmp_path / name, part(tables))
            checkpointer.wait_until_finished()
            with pytest.raises(ValueError, match="of_layout_"):
                checkpointer.restore(tmp_path / name, part(swapped))
