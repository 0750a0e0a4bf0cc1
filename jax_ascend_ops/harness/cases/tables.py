"""The cases that `check` runs for `EmbeddingTables` and its optimisers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.harness.cases import _table_workloads
from jax_ascend_ops.harness.cases._bag_workloads import packed_table
from jax_ascend_ops.harness.suite import Case, Suite
from jax_ascend_ops.tables.update import APPLY
from jax_ascend_ops.testing.comparison import Tolerance

_TOLERANCE = Tolerance(ulps=2, absolute=2e-5)
# With the usual ε, a gradient that nearly cancels would magnify the rounding of its sum.
_EPS = 0.01


class _Table(NamedTuple):
    rows: int
    width: int
    dtype: DTypeLike = np.float32
    bits: int | None = None

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if self.bits is not None:
            return packed_table(rng, self.rows, self.width, self.bits)
        return rng.standard_normal((self.rows, self.width)).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class _Model:
    """The shapes and options of one case.

    Attributes:
        length: The mean length of a bag.
        skip_negative: If so, some indices are -1.
    """

    tables: Sequence[_Table]
    feature_table_map: Sequence[int]
    mode: Literal["sum", "mean"] = "sum"
    samples: int = 3
    length: int = 3
    weighted: bool = False
    skip_negative: bool = False

    def draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        """The tables, the indices with two that are in no bag, the offsets and any weights."""
        bags = len(self.feature_table_map) * self.samples
        size = bags * self.length
        offsets = np.sort(np.append(rng.integers(0, size + 1, bags - 1), [0, size]))
        rows = [self.tables[t].rows for t in self.feature_table_map]
        limits = np.repeat(rows, np.diff(offsets[:: self.samples]))
        indices = rng.integers(-int(self.skip_negative), np.append(limits, [99, 99]))
        arrays = [table.draw(rng) for table in self.tables]
        arrays += [indices.astype(np.int32), offsets.astype(np.int32)]
        return arrays + [rng.standard_normal(len(indices), np.float32)] * self.weighted

    def _arguments(
        self, arrays: Sequence[jax.Array], implementation: ImplementationName | None
    ) -> tuple[jao.EmbeddingTables, dict[str, Any]]:
        tables = [
            x if table.bits is None else jao.QuantizedTable.from_torch(x, table.bits)
            for table, x in zip(self.tables, arrays, strict=False)
        ]
        names = "indices", "offsets", "per_sample_weights"
        options: dict[str, Any] = dict(zip(names, arrays[len(tables) :], strict=False))
        options.update(
            mode=self.mode, skip_negative=self.skip_negative, implementation=implementation
        )
        return jao.EmbeddingTables.from_arrays(tables, self.feature_table_map), options

    def lookup_case(self, name: str, *, transformed: bool = False) -> Case:
        def lookup(*arrays: jax.Array, implementation: ImplementationName | None) -> jax.Array:
            tables, options = self._arguments(arrays, implementation)
            return tables.lookup(**options)

        floats = [t for t, table in enumerate(self.tables) if table.bits is None]
        return Case(
            f"{self.mode}, {name}",
            lookup,
            self.draw,
            _TOLERANCE,
            differentiable=(*floats, *[len(self.tables) + 2] * self.weighted),
            gradient_tolerance=_TOLERANCE,
            transformed=transformed,
        )

    def step_case(
        self,
        name: str,
        optimizer: jao.optim.Optimizer,
        *,
        fused: bool = True,
        stochastic: bool = False,
        transformed: bool = False,
    ) -> Case:
        def step(*arrays: jax.Array, implementation: ImplementationName | None) -> object:
            tables, options = self._arguments(arrays, implementation)
            width = sum(self.tables[t].width for t in self.feature_table_map)
            cotangent = np.cos(np.arange(self.samples * width, dtype="f4")).reshape(-1, width)
            state, key = optimizer.init(tables), jax.random.key(0) if stochastic else None
            if fused:
                tables, state = optimizer.step(tables, state, cotangent, key=key, **options)
            else:
                grad = tables.sparse_grad(cotangent, **options)
                request: Any = Request.of(implementation).for_step(APPLY)  # It has no GPU kernel.
                tables, state = optimizer.apply(tables, state, grad, implementation=request)
            return tables.to_arrays(), [state.of_table(t) for t in range(len(self.tables))]

        return Case(f"{name}, {self.mode}", step, self.draw, _TOLERANCE, transformed=transformed)


_SHARED = _Model([_Table(6, 128), _Table(4, 128)], (1, 0, 1), weighted=True)
_MIXED = _Model(
    [_Table(5, 3), _Table(7, 20, jnp.bfloat16), _Table(1, 3), _Table(2, 9)],
    (2, 1, 0, 1),
    "mean",
    skip_negative=True,
)
_LOOKUP_CASES = [
    _SHARED.lookup_case("a shared table, weights", transformed=True),
    _MIXED.lookup_case("mixed widths and dtypes"),
    _Model(
        [_Table(5, 64, bits=8), _Table(6, 64, bits=4), _Table(3, 64, bits=8)], (0, 1, 2)
    ).lookup_case("quantised"),
]
_STEP_CASES = [
    _SHARED.step_case(
        "row-wise Adagrad", jao.optim.rowwise_adagrad(0.5, eps=_EPS), transformed=True
    ),
    _MIXED.step_case("Adam, mixed", jao.optim.adam(0.5, eps=_EPS, weight_decay=0.1)),
    _Model([_Table(9, 16, np.float16)], (0, 0)).step_case(
        "SGD, stochastic float16", jao.optim.sgd(0.01), stochastic=True
    ),
    _Model([_Table(9, 32), _Table(3, 32)], (0, 1)).step_case(
        "Adagrad, apply", jao.optim.adagrad(0.5, eps=_EPS), fused=False
    ),
    # The CPU kernel sums these rows twice, and their last tile overlaps the one before.
    _Model([_Table(3, 301)], (0,), length=40).step_case(
        "row-wise Adam, wide", jao.optim.adam(0.5, eps=_EPS, rowwise=True, count_per_row=True)
    ),
]

SUITES = [
    Suite("embedding_tables", _LOOKUP_CASES, _table_workloads.LOOKUPS),
    Suite("embedding_tables_step", _STEP_CASES, _table_workloads.STEPS),
]
