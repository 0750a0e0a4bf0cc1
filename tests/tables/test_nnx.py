"""`jao.nnx.EmbeddingTables` in a training step."""

import re

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.support import ROOT, assert_matches
from tests.tables import oracle
from tests.tables.support import ALIKE, CLOSE, assert_trained_like

pytestmark = [pytest.mark.needs_package("flax"), pytest.mark.thorough]

PAGE = ROOT / "docs/embedding_tables.md"


def test_the_manuals_step_trains_and_leaves_the_tables_in_their_buffers():
    (example,) = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {"jao": jao, "tables": ALIKE.make()}
    exec(example, names)
    model, trainer = names["model"], oracle.Trainer(ALIKE.arrays(), "rowwise_adagrad", 0.25)

    def sparse():
        return model.embeddings.tables.get_value(), model.embeddings.state.get_value()

    def addresses():
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(sparse()) if x.ndim]

    before, kernel, bias = addresses(), np.array(model.head.kernel[...], np.float64), 0
    for seed in range(3):
        _, *batch = ALIKE.batch(seed)
        names["train"](model, names["optimizer"], *batch, np.ones((4, 1), np.float32))
        y = oracle.lookup(trainer.tables, ALIKE.feature_table_map, *batch)
        errors = (y @ kernel + bias - 1) / 4
        trainer.apply(ALIKE.gradients(errors @ kernel.T, *batch))
        kernel, bias = kernel - 0.1 * y.T @ errors, bias - 0.1 * errors.sum()
    assert len(before) == 2 and addresses() == before
    assert_trained_like(*sparse(), trainer)
    assert_matches(model.head.kernel[...], np.float32(kernel), CLOSE)


def test_apply_and_serving():
    module, batch = jao.nnx.EmbeddingTables(ALIKE.make(), jao.optim.sgd(0.5)), ALIKE.batch()
    module.apply(module.sparse_grad(*batch))
    trainer = oracle.Trainer(ALIKE.arrays(), "sgd", 0.5)
    trainer.apply(ALIKE.gradients(*batch))
    served = jao.nnx.EmbeddingTables(module.tables.get_value())
    expected = oracle.lookup(trainer.tables, ALIKE.feature_table_map, *batch[1:])
    assert_matches(served(*batch[1:]), np.float32(expected), CLOSE)
    with pytest.raises(ValueError, match="step needs an optimizer"):
        served.step(*batch)
