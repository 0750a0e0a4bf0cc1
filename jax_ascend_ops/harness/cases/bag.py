"""The cases that `check` runs for EmbeddingBag, its sparse gradient and `embedding_renorm`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.bag.options import Mode
from jax_ascend_ops.bag.packing import Packing
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.harness.cases._bag_workloads import WORKLOADS, packed_table
from jax_ascend_ops.harness.suite import Case, Suite, eager_call
from jax_ascend_ops.testing.comparison import EXACT, Tolerance

# For a float32 sum of a few dozen terms near 1, added in any order and then rounded once.
_SUM_TOLERANCE = Tolerance(ulps=1, absolute=2e-5)
# The reference adds one term after another, so its own error grows with thousands of terms.
_LONG_SUM_TOLERANCE = Tolerance(ulps=1, absolute=5e-4)


@dataclasses.dataclass(frozen=True)
class _BagCall:
    """The shapes and options of one case.

    Attributes:
        lengths: The length of each bag, for 1-D indices.
        shape_2d: [B, L], for 2-D indices. It overrides `lengths`.
        tail: Turns on `include_last_offset`, with this many indices after the final offset.
        computed_table: Whether the table is computed in the same program as the bag.
        bits: Of a quantised table, whose bytes are then the first array.
        sparse: Whether to call `embedding_bag_sparse_grad` instead of the forward pass.
    """

    mode: Mode
    table_shape: tuple[int, int]
    dtype: DTypeLike = np.float32
    lengths: Sequence[int] = (0, 3, 1, 0, 19, 8, 2, 0)
    shape_2d: tuple[int, int] | None = None
    weighted: bool = False
    tail: int | None = None
    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    computed_table: bool = False
    bits: int | None = None
    sparse: bool = False

    def draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        """The table and the indices, then the offsets and per-sample weights if there are any."""
        shape = self.shape_2d or (sum(self.lengths) + (self.tail or 0),)
        if self.bits is None:
            table = rng.standard_normal(self.table_shape).astype(self.dtype)
        else:
            table = packed_table(rng, *self.table_shape, self.bits)
        arrays = [table, rng.integers(0, self.table_shape[0], shape, np.int32)]
        if self.shape_2d is None:
            bounds = np.cumsum([0, *self.lengths], dtype=np.int32)
            arrays.append(bounds[:-1] if self.tail is None else bounds)
        if self.weighted:
            arrays.append(rng.standard_normal(shape).astype(self.dtype))
        return arrays

    def run(
        self,
        table: jax.Array,
        indices: jax.Array,
        offsets: jax.Array | None = None,
        weights: jax.Array | None = None,
        *,
        implementation: ImplementationName | None,
    ) -> tuple[jax.Array, ...]:
        """Takes the arrays in the order of `draw`."""
        if self.shape_2d is not None:  # There are no offsets, so any third array is the weights.
            offsets, weights = None, offsets
        if self.computed_table:
            table = -table
        options: dict[str, Any] = {
            "mode": self.mode,
            "per_sample_weights": weights,
            "include_last_offset": self.tail is not None,
            "padding_idx": self.padding_idx,
            "scale_grad_by_freq": self.scale_grad_by_freq,
            "implementation": implementation,
        }
        if not self.sparse:
            weight = jao.QuantizedTable.from_torch(table, self.bits) if self.bits else table
            return jao.embedding_bag_with_aux(weight, indices, offsets, **options)
        shape = (self.shape_2d[0] if self.shape_2d else len(self.lengths), self.table_shape[1])
        cotangent = np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)
        return jao.embedding_bag_sparse_grad(cotangent, table, indices, offsets, **options)

    def case(
        self, name: str, *, transformed: bool = False, tolerance: Tolerance = _SUM_TOLERANCE
    ) -> Case:
        differentiable = (0,) * (self.bits is None) + (2 if self.shape_2d else 3,) * self.weighted
        return Case(
            f"{self.mode}, {Packing(self.bits) if self.bits else np.dtype(self.dtype)}, {name}",
            self.run,
            self.draw,
            tolerance=EXACT if self.mode == "max" and not self.sparse else tolerance,
            differentiable=() if self.sparse else differentiable,
            gradient_tolerance=tolerance,
            transformed=transformed,
        )


_BAG_CASES = [
    _BagCall("sum", (11, 128), weighted=True, padding_idx=1).case(
        "weights, padding", transformed=True
    ),
    _BagCall("max", (13, 128), tail=3, padding_idx=0).case("tail, padding", transformed=True),
    _BagCall("mean", (7, 5), shape_2d=(3, 11), padding_idx=-1).case("2-D, odd", transformed=True),
    _BagCall("sum", (1, 1), lengths=(1,)).case("one element", transformed=True),
    _BagCall("max", (4, 3), lengths=(0, 0)).case("no indices", transformed=True),
    _BagCall("mean", (9, 1536), tail=0, padding_idx=2, scale_grad_by_freq=True).case("wide rows"),
    _BagCall("max", (21, 384), jnp.bfloat16, tail=0).case("wide rows"),
    _BagCall("sum", (16, 128), jnp.bfloat16, shape_2d=(5, 9), weighted=True).case("2-D, weights"),
    _BagCall("mean", (200, 64), np.float16, padding_idx=3).case("width 64"),
    _BagCall("sum", (30, 16), weighted=True).case("width 16"),
    _BagCall("max", (30, 32), jnp.bfloat16, lengths=(9, 0, 40, 25)).case("width 32"),
    # Long enough for the GPU kernel to split a bag among blocks.
    _BagCall("mean", (30, 16), lengths=(150, 0, 3)).case("width 16, long bag"),
    _BagCall("sum", (30, 128), jnp.bfloat16, lengths=(3, 140)).case("long bag"),
    _BagCall("sum", (9, 128), bits=8, weighted=True, padding_idx=1).case("weights, padding"),
    _BagCall("mean", (9, 64), bits=4).case("width 64"),
    _BagCall("mean", (9, 16), bits=2).case("width 16"),
    _BagCall("sum", (9, 300), bits=2, shape_2d=(3, 4)).case("2-D, wide rows"),
    _BagCall("mean", (4, 128), lengths=(), tail=2).case("no bags"),
    _BagCall("mean", (4, 128), shape_2d=(3, 0)).case("2-D, no indices"),
    _BagCall("max", (4, 0)).case("no columns"),
    # The rest reach the code that real sizes get. Their widths are odd, so that the GPU and TPU
    # kernels decline them: the interpreters would be slow on so many indices.
    # Several steps of XLA's scatter, segments in the CPU kernel, and frequent rows in the gradient.
    _BagCall("mean", (12, 1031), lengths=(4200, 0, 130, 3)).case(
        "long bag", tolerance=_LONG_SUM_TOLERANCE
    ),
    # 2-D bags that XLA pools as ragged ones, and the weights' gradient in chunks.
    _BagCall("sum", (300, 3), shape_2d=(2, 1025), weighted=True).case(
        "2-D, long bags", tolerance=_LONG_SUM_TOLERANCE
    ),
    # The CPU kernel on gathered rows, and XLA's dense gradient by sorting.
    _BagCall("sum", (5000, 3), jnp.bfloat16, computed_table=True).case("large computed table"),
]

_sparse_call = functools.partial(_BagCall, sparse=True)
_SPARSE_CASES = [
    _sparse_call("sum", (11, 7), weighted=True, tail=2).case("weights", transformed=True),
    _sparse_call("mean", (9, 64), jnp.bfloat16, scale_grad_by_freq=True).case("by frequency"),
    _sparse_call("max", (2000, 3), shape_2d=(2, 5), padding_idx=1).case("2-D, padding"),
    _sparse_call("sum", (4, 3), lengths=(0,)).case("no indices"),
    _sparse_call("mean", (2, 128), lengths=(300, 1, 299)).case("hot rows"),
]


def _renorm_case(
    count: int, dtype: DTypeLike, norm_type: float, *, transformed: bool = False
) -> Case:
    return Case(
        f"{np.dtype(dtype)}, {count} indices, norm {norm_type}",
        functools.partial(jao.embedding_renorm, max_norm=1.5, norm_type=norm_type),
        lambda rng: [
            rng.standard_normal((41, 5)).astype(dtype),
            rng.integers(0, 30, count, np.int32),
        ],
        tolerance=Tolerance(ulps=4),
        differentiable=(0,),
        gradient_tolerance=Tolerance(ulps=4),
        transformed=transformed,
    )


_RENORM_CASES = [
    _renorm_case(7, np.float32, 2.0, transformed=True),
    _renorm_case(1500, jnp.bfloat16, 1.0),
    _renorm_case(0, np.float16, float("inf")),
]

_EAGER = eager_call(
    jao.embedding_bag, np.ones((100, 16), np.float32), np.arange(40), np.arange(0, 40, 5)
)

SUITES = [
    Suite("embedding_bag", _BAG_CASES, WORKLOADS, {"eager embedding_bag, 40 indices": _EAGER}),
    Suite("embedding_bag_sparse_grad", _SPARSE_CASES),
    Suite("embedding_renorm", _RENORM_CASES),
]
