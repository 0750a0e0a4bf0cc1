"""Fifty steps beside FBGEMM and PyTorch's sparse optimisers."""

import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import assert_matches
from tests.tables.support import Model, weights_for

pytestmark = [pytest.mark.needs_package("torch"), pytest.mark.thorough]

# Two features read each table, since FBGEMM's row-wise Adagrad drops weight decay otherwise.
MODEL = Model(((60, 8, "f4"), (500, 8, "f4")), (0, 0, 1, 1))
AFTER_50_STEPS = Tolerance(absolute=2e-5)


def assert_trains_alike(optimizer, peer_step, peer_tables, mode="sum"):
    """`peer_step(cotangent, indices, offsets, weights)` takes tensors, trains, and returns y."""
    import torch

    tables = MODEL.make()
    state = optimizer.init(tables)
    for seed in range(50):
        cotangent, indices, offsets = MODEL.batch(seed, samples=8)
        indices = indices[: offsets[-1]]
        weights = weights_for(indices) if mode == "sum" else None
        batch = {"indices": indices, "offsets": offsets, "per_sample_weights": weights}
        tensors = (
            torch.tensor(cotangent),
            torch.tensor(indices).long(),
            torch.tensor(offsets).long(),
        )
        y = peer_step(*tensors, None if weights is None else torch.tensor(weights))
        assert_matches(tables.lookup(**batch, mode=mode), y.detach().numpy(), AFTER_50_STEPS)
        tables, state = optimizer.step(tables, state, cotangent, **batch, mode=mode, donate=True)
    assert_matches(tables.to_arrays(), [x.detach().numpy() for x in peer_tables], AFTER_50_STEPS)


@pytest.mark.parametrize(
    ("rule", "mode", "decay"),
    [
        ("sgd", "mean", None),
        ("adagrad", "sum", None),
        ("rowwise_adagrad", "sum", None),
        ("rowwise_adagrad", "sum", "L2"),
        ("rowwise_adagrad", "mean", "DECOUPLE"),
    ],
)
@pytest.mark.needs_package("fbgemm_gpu")
def test_fbgemm(rule, mode, decay):
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    peer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *place) for rows, width, _ in MODEL.tables],
        list(MODEL.feature_table_map),
        optimizer=tbe.OptimType[f"EXACT_{rule.upper()}"],
        pooling_mode=tbe.PoolingMode[mode.upper()],
        learning_rate=0.05,
        weight_decay=0.1 if decay else 0,
        weight_decay_mode=tbe.WeightDecayMode[decay or "NONE"],
    )
    for table, values in zip(peer.split_embedding_weights(), MODEL.arrays(), strict=True):
        table.copy_(torch.tensor(values))

    def step(cotangent, *batch):
        y = peer(*batch)
        y.backward(cotangent)
        return y

    options = {"weight_decay": 0.1, "decoupled": decay == "DECOUPLE"} if decay else {}
    optimizer = getattr(jao.optim, rule)(0.05, **options)
    assert_trains_alike(optimizer, step, peer.split_embedding_weights(), mode)


# SparseAdam adds ε before it corrects v for its bias, so the rules agree only for a tiny one.
@pytest.mark.parametrize(
    ("rule", "name", "options"),
    [
        ("sgd", "SGD", {}),
        ("adagrad", "Adagrad", {"eps": 1e-8}),
        ("adam", "SparseAdam", {"eps": 1e-20}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_pytorch(rule, name, options):
    import torch

    tables = [torch.tensor(x, requires_grad=True) for x in MODEL.arrays()]
    peer = getattr(torch.optim, name)(tables, lr=0.05, **options)

    def step(cotangent, indices, offsets, weights):
        parts = []
        for feature, table in enumerate(MODEL.feature_table_map):
            bounds = offsets[feature * 8 : feature * 8 + 9]
            own = slice(bounds[0], bounds[-1])
            bag = indices[own], tables[table], bounds[:-1] - bounds[0]
            named = {"mode": "sum", "sparse": True, "per_sample_weights": weights[own]}
            parts.append(torch.nn.functional.embedding_bag(*bag, **named))
        y = torch.cat(parts, 1)
        y.backward(cotangent)
        peer.step()
        peer.zero_grad()
        return y

    assert_trains_alike(getattr(jao.optim, rule)(0.05, **options), step, tables)
    assert not np.allclose(tables[0].detach(), MODEL.arrays()[0], atol=0.1)
