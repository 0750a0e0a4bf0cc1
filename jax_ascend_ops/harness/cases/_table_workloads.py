"""The benchmarks of `EmbeddingTables`.

A step includes its lookup, and its cotangent is y itself, as for the loss |y|² / 2. With
`bench --scale`, the tables grow and the batch does not.
"""

import dataclasses
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.types import Array, PyTree
from jax_ascend_ops.harness.cases._bag_workloads import (
    POOLING_TARGETS,
    plain_segment_ids,
    zipf_rows,
)
from jax_ascend_ops.harness.suite import (
    InputSets,
    Peer,
    Timed,
    Workload,
    normal,
    on_accelerator,
    rotating,
)
from jax_ascend_ops.testing.comparison import Tolerance

if TYPE_CHECKING:
    from torch import Tensor

_Rule = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]
_EPS, _B1, _B2 = 1e-8, 0.9, 0.999
_TOLERANCE = Tolerance(ulps=4, absolute=1e-4, of_largest=1e-5)


@dataclasses.dataclass(frozen=True)
class _Model:
    """Equal float32 tables, each read by one feature, with ragged bags of a mean `length`.

    A workload's arrays are the leaves of the tables, then for a step those of the optimiser's
    state, and last the indices and offsets.
    """

    tables: int = 26
    rows: int = 100_000
    width: int = 64
    samples: int = 2048
    length: int = 8
    zipf: bool = False

    @property
    def positions(self) -> int:
        return self.tables * self.samples * self.length

    def bytes_moved(self, rule: _Rule | None) -> int | None:
        if self.zipf or self.samples * self.length > self.rows:
            return None  # Caches serve the frequent rows, so the memory traffic is unknown.
        lookup = (self.width * 4 + 4) * (self.positions + self.tables * self.samples)
        if rule is None:
            return lookup
        touched = -self.tables * self.rows * np.expm1(-self.samples * self.length / self.rows)
        arrays = {"adagrad": 2, "adam": 3}.get(rule, 1)
        return lookup + int(touched * 2 * arrays + self.tables * self.samples) * self.width * 4

    def pytree(self, rule: _Rule | None, rows: int) -> PyTree:
        """The tables and any state, with types in place of arrays."""

        def make() -> PyTree:
            tables = jao.EmbeddingTables.from_arrays([jnp.zeros((rows, self.width))] * self.tables)
            return (tables,) if rule is None else (tables, _optimizer(rule).init(tables))

        return jax.eval_shape(make)

    def draw(self, rule: _Rule | None, rng: np.random.Generator, scale: int) -> InputSets:
        rows, per_table = self.rows * scale, self.samples * self.length
        stack, *state = jax.tree.leaves(self.pytree(rule, rows))
        kept = [normal(rng, stack.shape), *(jnp.zeros(x.shape, x.dtype) for x in state)]

        def one_set() -> list[Array]:
            size = self.positions
            indices = zipf_rows(rng, rows, size) if self.zipf else rng.integers(0, rows, size)
            cuts = np.sort(rng.integers(0, per_table, (self.tables, self.samples)), axis=1)
            cuts[:, 0] = 0
            offsets = np.append(cuts + per_table * np.arange(self.tables)[:, None], size)
            return [*kept, indices.astype(np.int32), offsets.astype(np.int32)]

        return rotating(one_set, self.positions * self.width * 4, at_least=3)


def _rate(rule: _Rule | None) -> float:
    return 1e-5 if rule == "sgd" else 0.01  # With more, SGD would diverge on the frequent rows.


def _optimizer(rule: _Rule) -> jao.optim.Optimizer:
    return getattr(jao.optim, rule)(_rate(rule))


def _ours(
    model: _Model, rule: _Rule | None, *arrays: jax.Array, implementation: ImplementationName | None
) -> PyTree:
    leaves, structure = jax.tree.flatten(model.pytree(rule, len(arrays[0]) // model.tables))
    tables, *state = jax.tree.unflatten(structure, arrays[: len(leaves)])
    batch = arrays[-2], arrays[-1]
    y = tables.lookup(*batch, implementation=implementation)
    if rule is None:
        return y
    trained = _optimizer(rule).step(tables, state[0], y, *batch, implementation=implementation)
    return jax.tree.leaves(trained)


def _plain(model: _Model, rule: _Rule | None, stack: jax.Array, *arrays: jax.Array) -> PyTree:
    """The tables are stacked here too. A loop over them takes far longer to compile."""
    *state, indices, offsets = arrays
    bags, _ = plain_segment_ids(indices, offsets[:-1])
    rows = indices + bags // model.samples * (len(stack) // model.tables)
    y = jax.ops.segment_sum(stack[rows], bags, len(offsets) - 1, indices_are_sorted=True)
    if rule is None:
        return y.reshape(model.tables, model.samples, -1).swapaxes(0, 1).reshape(model.samples, -1)
    (count, *slots), g = state, y[bags]
    if rule != "sgd":
        rows, inverse = jnp.unique(rows, return_inverse=True, size=len(rows), fill_value=len(stack))
        g = jax.ops.segment_sum(g, inverse, len(rows))
    direction, new = _plain_rule(rule, g, [slot[rows] for slot in slots], count + 1)
    slots = [slot.at[rows].set(x, mode="drop") for slot, x in zip(slots, new, strict=True)]
    return stack.at[rows].add(-_rate(rule) * direction, mode="drop"), count + 1, *slots


def _plain_rule(
    rule: _Rule, g: jax.Array, slots: Sequence[jax.Array], step: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    if rule == "sgd":
        return g, []
    if rule == "adam":
        m, v = _B1 * slots[0] + (1 - _B1) * g, _B2 * slots[1] + (1 - _B2) * g**2
        return m / (1 - _B1**step) / (jnp.sqrt(v / (1 - _B2**step)) + _EPS), [m, v]
    a = slots[0] + (g**2 if rule == "adagrad" else (g**2).mean(1))
    return g / (jnp.sqrt(a).reshape(len(g), -1) + _EPS), [a]


def _fbgemm(
    model: _Model, rule: _Rule | None, torch: ModuleType, sets: Sequence[Sequence["Tensor"]]
) -> Timed | None:
    """FBGEMM's table batched embeddings, which update the tables inside their backward pass."""
    stack = sets[0][0]
    if importlib.util.find_spec("fbgemm_gpu") is None or (rule == "adam" and not stack.is_cuda):
        return None
    tbe = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    if stack.is_cuda:
        place = tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(model.rows, model.width, *place)] * model.tables,
        optimizer=tbe.OptimType["ADAM" if rule == "adam" else f"EXACT_{(rule or 'sgd').upper()}"],
        learning_rate=_rate(rule),
        bounds_check_mode=tbe.BoundsCheckMode.NONE,  # Its fastest setting, though ours checks.
    )
    for table, values in zip(
        module.split_embedding_weights(), stack.split(model.rows), strict=True
    ):
        table.copy_(values)
    batches = itertools.cycle([(x[-2].long(), x[-1].long()) for x in sets])

    def run() -> "Tensor":
        with torch.set_grad_enabled(rule is not None):
            y = module(*next(batches))
        if rule is not None:
            y.backward(y.detach())
        return y

    return run


def _pytorch(
    model: _Model, rule: _Rule | None, torch: ModuleType, sets: Sequence[Sequence["Tensor"]]
) -> Timed | None:
    """A bag for each table, and PyTorch's sparse optimiser. It has no row-wise Adagrad."""
    if rule == "rowwise_adagrad":
        return None
    tables = list(sets[0][0].split(model.rows))
    if rule is not None:
        tables = [table.clone().requires_grad_() for table in tables]
        name = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "SparseAdam"}[rule]
        optimizer = getattr(torch.optim, name)(tables, lr=_rate(rule))

    def by_table(indices: "Tensor", offsets: "Tensor") -> list[tuple["Tensor", "Tensor"]]:
        starts = offsets[:-1].reshape(model.tables, -1)
        return list(zip(indices.reshape(model.tables, -1), starts - starts[:, :1], strict=True))

    batches = itertools.cycle([by_table(x[-2], x[-1]) for x in sets])
    bag = functools.partial(torch.nn.functional.embedding_bag, mode="sum", sparse=True)

    def run() -> "Tensor":
        pairs = zip(tables, next(batches), strict=True)
        y = torch.cat([bag(indices, table, offsets) for table, (indices, offsets) in pairs], 1)
        if rule is not None:
            y.backward(y.detach())
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
            optimizer.zero_grad()
        return y

    return run


def _workload(rule: _Rule | None, name: str, model: _Model, *, headline: bool = False) -> Workload:
    peers: dict[str, Peer] = {
        "torch": functools.partial(_pytorch, model, rule),
        "FBGEMM": functools.partial(_fbgemm, model, rule),
    }
    slots = {"sgd": 0, "adam": 2}.get(rule or "", 1)
    return Workload(
        f"tables {rule or 'lookup'}, {name}",
        functools.partial(model.draw, rule),
        functools.partial(_ours, model, rule),
        functools.partial(_plain, model, rule),
        None,
        model.bytes_moved(rule),
        _TOLERANCE,
        headline=headline,
        donated=0 if rule is None else 2 + slots,
        tuned=headline,
        peers=peers,
    )


_MODELS = {"26 x 100k": _Model(), "26 x 100k, Zipf": _Model(zipf=True)}
_EXTREMES = {
    "3 x 1M": _Model(tables=3, rows=1_000_000, length=64),
    "200 x 1000": _Model(tables=200, rows=1000, samples=512, length=4),
}
_OTHER_RULES: tuple[_Rule, ...] = ("sgd", "adagrad", "adam")
LOOKUPS = [_workload(None, *each) for each in (_MODELS | _EXTREMES).items()]
if on_accelerator():
    _large = _workload(None, "26 x 100k, batch 8192", _Model(samples=8192))
    LOOKUPS.append(dataclasses.replace(_large, tuned=True, targets=POOLING_TARGETS))
STEPS = [
    *(
        _workload("rowwise_adagrad", name, model, headline=name == "200 x 1000")
        for name, model in (_MODELS | _EXTREMES).items()
    ),
    *(_workload(rule, *each) for rule in _OTHER_RULES for each in _MODELS.items()),
]
