"""Inputs and assertions that the bag's test modules share."""

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.bag import oracle
from tests.support import assert_matches, tiled

MODES = ["sum", "mean", "max"]
CLOSE = Tolerance(ulps=1, absolute=2e-5)

# XLA's strategy on accelerators, and its strategy on a CPU with steps small enough to need many.
XLA_TREE = pytest.param(tiled("xla", strategy="tree", group=2), id="xla-tree")
XLA_SCATTER = pytest.param(tiled("xla", strategy="scatter", group=2, chunk=3), id="xla-scatter")


def each_thorough(*values):
    """The values of one parameter, marked to run only in CI. They keep any marks and ids."""
    params = [x if isinstance(x, type(pytest.param())) else pytest.param(x) for x in values]
    return [
        pytest.param(*x.values, marks=[*x.marks, pytest.mark.thorough], id=x.id) for x in params
    ]


def strategies(function, *arguments, device=None):
    """The strategy of each operator call in `function`, by the operator's name."""
    calls = jao.explain(function, *arguments, device=device)
    return {call.operator: call.tiling.strategy for call in calls}


def repeat_columns(columns, width=128):
    """Repeats the columns up to a width that every kernel supports."""
    return np.tile(columns, (1, width))[:, :width]


def draw_bags(lengths, rows, width, dtype=np.float32):
    """A table, indices that name every row if there are enough of them, and B + 1 offsets."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.arange(sum(lengths), dtype=np.int32) % rows)
    table = rng.standard_normal((rows, width)).astype(dtype)
    return table, indices, np.cumsum([0, *lengths], dtype=np.int32)


def weights_if_sum(mode, count, dtype):
    return np.linspace(-1, 1, count).astype(dtype) if mode == "sum" else None


def assert_like_oracle(weight, indices, offsets=None, *, implementation, absolute=2e-5, **options):
    """Checks all four outputs of the forward pass, and returns them."""
    got = jao.embedding_bag_with_aux(
        weight, indices, offsets, implementation=implementation, **options
    )
    got = jax.device_get(got)
    options.pop("scale_grad_by_freq", None)
    with np.errstate(invalid="ignore", over="ignore"):
        y, *integers = oracle.forward(weight, indices, offsets, **options)
        y = y.astype(weight.dtype)
    assert_matches(got.y, y, EXACT if options["mode"] == "max" else Tolerance(1, absolute))
    assert_matches(got[1:], [x.astype(got.bag_size.dtype) for x in integers])
    return got


def draw_gradient_call(mode, dtype, rows, by_frequency, width=5):
    """A cotangent, the operands and the options, with frequent rows, ties, padding and a tail."""
    rng = np.random.default_rng(0)
    table = (rng.standard_normal((rows, width)) * 2).round().astype(dtype)
    indices = rng.choice([0, 1, 1, 1, 1, 2, 5, rows - 1], 45).astype(np.int32)
    offsets = np.int32([0, 0, 20, 21, 41, 41])
    options = {
        "mode": mode,
        "include_last_offset": True,
        "padding_idx": 2,
        "scale_grad_by_freq": by_frequency,
        "per_sample_weights": rng.standard_normal(45).astype(dtype) if mode == "sum" else None,
    }
    return rng.standard_normal((5, width)).astype(dtype), (table, indices, offsets), options


def pull_back(cotangent, table, indices, offsets=None, *, per_sample_weights=None, **options):
    """The gradients of the table and the weights. Every array is traced, so none is checked."""

    def gradients(cotangent, table, indices, offsets, weights):
        def bag(table, weights):
            return jao.embedding_bag(table, indices, offsets, per_sample_weights=weights, **options)

        return jax.vjp(bag, table, weights)[1](cotangent)

    offsets = None if offsets is None else np.int32(offsets)
    arrays = cotangent, table, np.int32(indices), offsets, per_sample_weights
    return jax.device_get(jax.jit(gradients)(*arrays))


def assert_gradients_like_oracle(cotangent, operands, options, implementation):
    d_table, d_weights = pull_back(cotangent, *operands, **options, implementation=implementation)
    expected = oracle.gradients(cotangent, *operands, **options)
    assert_matches(d_table, expected[0].astype(cotangent.dtype), CLOSE)
    if options["mode"] == "sum":
        assert_matches(d_weights, expected[1].astype(cotangent.dtype), CLOSE)


def assert_sparse_equals_dense(sparse, dense, indices, offsets, tolerance=CLOSE):
    """Checks `(rows, values)` for a call with `include_last_offset` and a `padding_idx` of 2."""
    pooled = (indices != 2) & (np.arange(indices.size) < offsets[-1])
    firsts = np.flatnonzero(pooled)[np.unique(indices[pooled], return_index=True)[1]]
    rows = np.full(indices.size, len(dense), np.int32)
    rows[firsts] = indices[firsts]
    values = np.pad(dense, ((0, 1), (0, 0)))[rows]
    assert_matches(sparse[0], rows)
    assert_matches(sparse[1], values.astype(sparse[1].dtype), tolerance)


def draw_sharded_call(dtype=np.float32, width=6):
    """A cotangent, a table of 20 rows, 35 indices, and the offsets of 8 bags."""
    rng, rows, lengths = np.random.default_rng(0), 20, (0, 3, 1, 0, 21, 8, 2, 0)
    table, cotangent = (rng.standard_normal((n, width)).astype(dtype) for n in (rows, len(lengths)))
    indices = rng.integers(0, rows, sum(lengths), np.int32)
    return cotangent, table, indices, np.cumsum([0, *lengths[:-1]], dtype=np.int32)
