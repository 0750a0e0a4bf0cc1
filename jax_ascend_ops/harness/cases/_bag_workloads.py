"""EmbeddingBag's benchmarks. Each name says how it differs from the defaults of `_Inputs`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.bag.options import Mode
from jax_ascend_ops.bag.packing import Packing
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.harness.suite import Workload, Yardstick, normal, on_accelerator, rotating
from jax_ascend_ops.testing.comparison import EXACT, Tolerance

if TYPE_CHECKING:
    from torch import Tensor

_ResultAndGradient = tuple[jax.Array, tuple[jax.Array, ...]]


def zipf_rows(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """int32 [count], by Zipf's law with exponent 1. The popular rows are scattered."""
    ranks = (rows ** rng.random(count)).astype(np.int64)
    return (ranks * 2_654_435_761 % rows).astype(np.int32)


def packed_table(rng: np.random.Generator, rows: int, width: int, bits: int) -> np.ndarray:
    """The bytes of a quantised table of normal values. Its rows repeat after some thousands."""
    values = rng.standard_normal((min(rows, 4099), width), np.float32)
    packed, _ = Packing(bits).pack(np, values)
    return np.resize(packed, (rows, packed.shape[1]))


@dataclasses.dataclass(frozen=True)
class _Inputs:
    """The inputs of one workload.

    Attributes:
        length: The mean length of a bag.
        lengths: How the lengths vary. "ragged" cuts the indices at uniformly random positions.
            "2-D" makes all bags equal. "uneven" is log-normal with a sigma of 2. "one" gives one
            bag all but a thousandth of the indices.
        rows: How the indices are distributed: "uniform"; "Zipf"; or "one", where all name the same
            row.
        bits: Of a quantised table, whose bytes are then the first array.
        gradient: Which gradient of the table is timed with the forward pass, if any.
    """

    mode: Mode = "sum"
    width: int = 128
    dtype: DTypeLike = np.float32
    bags: int = 4096
    length: int = 32
    lengths: Literal["ragged", "2-D", "uneven", "one"] = "ragged"
    rows: Literal["uniform", "Zipf", "one"] = "uniform"
    weighted: bool = False
    bits: int | None = None
    gradient: Literal["dense", "sparse"] | None = None

    @property
    def table_rows(self) -> int:
        """256 MB of float32. Accelerators get four times as much, to exceed their larger caches."""
        is_larger = on_accelerator() and self.gradient != "dense"
        return 64_000_000 // self.width * (4 if is_larger else 1)

    @property
    def bytes_moved(self) -> int | None:
        if self.rows != "uniform":
            return None  # Caches serve the frequent rows, so the memory traffic is unknown.
        row, positions = self.width * np.dtype(self.dtype).itemsize, self.bags * self.length
        if self.bits is not None:
            return (Packing(self.bits).row_bytes(self.width) + 4) * positions + row * self.bags
        written = {"dense": self.table_rows + self.bags, "sparse": positions + self.bags}
        return (row + 4) * (positions + self.bags) + row * written.get(self.gradient or "", 0)

    def draw(self, rng: np.random.Generator, scale: int) -> Sequence[Sequence[jax.Array]]:
        rows, bags = self.table_rows * scale, self.bags * scale
        positions = bags * self.length
        if self.bits is None:
            table = normal(rng, (rows, self.width), self.dtype)
        else:
            table = jnp.array(packed_table(rng, rows, self.width, self.bits))

        def one_set() -> list[Array]:
            indices = self._indices(rng, rows, positions)
            arrays: list[Array] = [indices.reshape(bags, -1)]
            if self.lengths != "2-D":
                arrays = [indices, self._offsets(rng, bags, positions)]
            if self.weighted:
                arrays.append(normal(rng, (positions,), self.dtype))
            if self.gradient:
                arrays.append(normal(rng, (bags, self.width), self.dtype))
            return [table, *arrays]

        return rotating(one_set, positions * table.shape[1] * table.dtype.itemsize, at_least=3)

    def _indices(self, rng: np.random.Generator, rows: int, positions: int) -> np.ndarray:
        if self.rows == "Zipf":
            return zipf_rows(rng, rows, positions)
        drawn = rng.integers(0, rows, 1 if self.rows == "one" else positions, np.int32)
        return np.resize(drawn, positions)

    def _offsets(self, rng: np.random.Generator, bags: int, positions: int) -> np.ndarray:
        cuts = rng.integers(0, positions, bags - 1)
        if self.lengths == "uneven":
            ends = np.cumsum(rng.lognormal(0, 2, bags))
            cuts = ends[:-1] / ends[-1] * positions
        elif self.lengths == "one":
            cuts = cuts // 1000 + (np.arange(bags - 1) % 2) * (positions - positions // 1000)
        return np.sort(np.append(cuts, 0)).astype(np.int32)


def plain_segment_ids(indices: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bag of each position [N], and the length of each bag [B, 1]."""
    lengths = jnp.diff(offsets, append=len(indices))
    segment_ids = jnp.repeat(jnp.arange(len(offsets)), lengths, total_repeat_length=len(indices))
    return segment_ids, lengths[:, None]


def _plain_bag(
    mode: Mode,
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array | None = None,
    weights: jax.Array | None = None,
) -> jax.Array:
    rows = table[indices].astype(jnp.float32)
    if offsets is None:
        return getattr(rows, mode)(1).astype(table.dtype)
    segment_ids, lengths = plain_segment_ids(indices, offsets)
    if mode == "max":
        y = jax.ops.segment_max(rows, segment_ids, len(offsets), indices_are_sorted=True)
        return jnp.where(lengths > 0, y, 0).astype(table.dtype)
    rows = rows if weights is None else rows * weights[:, None]
    y = jax.ops.segment_sum(rows, segment_ids, len(offsets), indices_are_sorted=True)
    return (y / jnp.maximum(lengths, 1) if mode == "mean" else y).astype(table.dtype)


def _our_bag(
    mode: Mode,
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array | None = None,
    weights: jax.Array | None = None,
    *,
    implementation: ImplementationName | None,
) -> jax.Array:
    return jao.embedding_bag(
        table,
        indices,
        offsets,
        mode=mode,
        per_sample_weights=weights,
        implementation=implementation,
    )


def _torch_bag(
    mode: Mode,
    torch: ModuleType,
    table: "Tensor",
    indices: "Tensor",
    offsets: "Tensor | None" = None,
    weights: "Tensor | None" = None,
) -> "Tensor":
    return torch.nn.functional.embedding_bag(
        indices, table, offsets, mode=mode, per_sample_weights=weights
    )


def _our_packed_bag(
    bits: int,
    data: jax.Array,
    indices: jax.Array,
    offsets: jax.Array,
    *,
    implementation: ImplementationName | None,
) -> jax.Array:
    table = jao.QuantizedTable.from_torch(data, bits)
    return jao.embedding_bag(table, indices, offsets, mode="sum", implementation=implementation)


def _plain_packed_bag(
    bits: int, data: jax.Array, indices: jax.Array, offsets: jax.Array
) -> jax.Array:
    rows, (segment_ids, _) = (
        Packing(bits).unpack(data[indices]),
        plain_segment_ids(indices, offsets),
    )
    return jax.ops.segment_sum(rows, segment_ids, len(offsets), indices_are_sorted=True)


def _torch_packed_bag(
    bits: int, torch: ModuleType, data: "Tensor", indices: "Tensor", offsets: "Tensor"
) -> "Tensor":
    name = f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_rowwise_offsets"
    return getattr(torch.ops.quantized, name)(data, indices, offsets)


def _with_dense_gradient(
    bag: Callable[..., jax.Array],
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array,
    cotangent: jax.Array,
    **options: object,
) -> _ResultAndGradient:
    y, pull_back = jax.vjp(lambda table: bag(table, indices, offsets, **options), table)
    return y, pull_back(cotangent)


def _our_sparse_gradient(
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array,
    cotangent: jax.Array,
    *,
    implementation: ImplementationName | None,
) -> _ResultAndGradient:
    gradient = jao.embedding_bag_sparse_grad(
        cotangent, table, indices, offsets, mode="sum", implementation=implementation
    )
    return _our_bag("sum", table, indices, offsets, implementation=implementation), gradient


def _plain_sparse_gradient(
    table: jax.Array, indices: jax.Array, offsets: jax.Array, cotangent: jax.Array
) -> _ResultAndGradient:
    size = len(indices)
    rows, inverse = jnp.unique(indices, return_inverse=True, size=size, fill_value=len(table))
    segment_ids, _ = plain_segment_ids(indices, offsets)
    values = jax.ops.segment_sum(cotangent[segment_ids], inverse, size)
    return _plain_bag("sum", table, indices, offsets), (rows, values)


def _torch_gradient(
    torch: ModuleType,
    table: "Tensor",
    indices: "Tensor",
    offsets: "Tensor",
    cotangent: "Tensor",
    *,
    sparse: bool,
) -> tuple["Tensor", "Tensor"]:
    table.requires_grad_()
    y = torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum", sparse=sparse)
    (gradient,) = torch.autograd.grad(y, table, cotangent)
    return y, gradient.coalesce() if sparse else gradient


def _workload(
    name: str,
    *,
    headline: bool = False,
    tuned: bool = False,
    targets: Mapping[Yardstick, float] | None = None,
    **fields: Any,
) -> Workload:
    inputs = _Inputs(**fields)
    ours: Callable[..., Any] = functools.partial(_our_bag, inputs.mode)
    plain: Callable[..., Any] = functools.partial(_plain_bag, inputs.mode)
    in_torch: Callable[..., Any] = functools.partial(_torch_bag, inputs.mode)
    if inputs.bits is not None:
        packed = _our_packed_bag, _plain_packed_bag, _torch_packed_bag
        ours, plain, in_torch = (functools.partial(each, inputs.bits) for each in packed)
    elif inputs.gradient == "dense":
        ours = functools.partial(_with_dense_gradient, ours)
        plain = functools.partial(_with_dense_gradient, plain)
    elif inputs.gradient == "sparse":
        ours, plain = _our_sparse_gradient, _plain_sparse_gradient
    if inputs.gradient:
        in_torch = functools.partial(_torch_gradient, sparse=inputs.gradient == "sparse")
    tolerance = EXACT if inputs.mode == "max" else Tolerance(ulps=4, absolute=1e-4, of_largest=1e-5)
    if inputs.length > 2**10:
        # The reference adds one term after another, so its own error grows with the bag.
        tolerance = Tolerance(of_largest=1e-4)
    return Workload(
        f"embedding_bag {inputs.mode}{name}",
        inputs.draw,
        ours,
        plain,
        in_torch,
        inputs.bytes_moved,
        tolerance,
        headline=headline,
        tuned=tuned or headline,
        targets=targets or {},
    )


_MILLION_INDICES: dict[str, Any] = {"length": 256}
POOLING_TARGETS: dict[Yardstick, float] = {"copy": 0.8, "torch": 1.5}
_GRADIENT_TARGETS: dict[Yardstick, float] = {"torch": 2}
WORKLOADS = [
    _workload(", ragged", headline=True),
    _workload(", ragged", mode="mean"),
    _workload(", ragged", mode="max", tuned=True),
    *(_workload(", 2-D", mode=mode, lengths="2-D") for mode in ("sum", "mean", "max")),
    _workload(", weights", weighted=True),
    *(_workload(f", width {width}", width=width, tuned=True) for width in (16, 64, 100, 512)),
    _workload(", float16", dtype=np.float16),
    _workload(", bfloat16", dtype=jnp.bfloat16, tuned=True),
    _workload(", Zipf", rows="Zipf"),
    _workload(", Zipf, bfloat16, width 64", rows="Zipf", dtype=jnp.bfloat16, width=64),
    *(_workload(f", {bits}-bit", bits=bits, tuned=bits > 2) for bits in (8, 4, 2)),
    *(
        _workload(f", {bits}-bit, Zipf, width 64", bits=bits, rows="Zipf", width=64)
        for bits in (8, 4)
    ),
    _workload(", short bags", bags=16384, length=2),
    _workload(", long bags", bags=128, length=1024),
    _workload(", very uneven bags", lengths="uneven"),
    *(_workload(f", batch {bags}", bags=bags, tuned=bags > 64) for bags in (1, 64, 16384)),
    _workload(", 2^20 even", **_MILLION_INDICES),
    _workload(", 2^20 in one bag", lengths="one", **_MILLION_INDICES),
    _workload(" + dense gradient", gradient="dense", tuned=True, targets=_GRADIENT_TARGETS),
    _workload(" + sparse gradient", gradient="sparse", headline=True, targets=_GRADIENT_TARGETS),
    _workload(" + sparse gradient, Zipf", gradient="sparse", rows="Zipf"),
    _workload(" + dense, 2^20 even", gradient="dense", **_MILLION_INDICES),
    _workload(" + dense, 2^20 on one row", gradient="dense", rows="one", **_MILLION_INDICES),
]
if on_accelerator():
    _large = functools.partial(_workload, tuned=True, targets=POOLING_TARGETS)
    WORKLOADS += [
        _large(", batch 32768", bags=32768),
        _large(", batch 32768, bfloat16", bags=32768, dtype=jnp.bfloat16),
        _large(", batch 65536, 8-bit", bags=65536, bits=8),
        _large(", batch 131072, width 16", bags=131072, width=16),
        _large(", 8 bags of 2^17", bags=8, length=2**17),
    ]
