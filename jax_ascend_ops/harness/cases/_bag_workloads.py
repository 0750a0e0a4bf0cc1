"""Workloads of the bag: each differs from the headline one in what its name says."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.harness.suite import Workload, normal, rotating
from jax_ascend_ops.testing.comparison import EXACT, Tolerance


@dataclasses.dataclass(frozen=True)
class _Load:
    """The inputs of one workload.

    Attributes:
        length: Positions for each bag, on average.
        lengths: "ragged" bags are cut at uniform positions; "2-D" ones are alike; "uneven" ones are
            log-normal with a sigma of 2; with "one", one bag has all but a thousandth.
        rows: "uniform"; "Zipf", with exponent 1 and the ranks scattered over the table; or "one".
    """

    mode: str = "sum"
    width: int = 128
    dtype: Any = np.float32
    bags: int = 4096
    length: int = 32
    lengths: str = "ragged"
    rows: str = "uniform"
    weighted: bool = False
    gradient: str | None = None

    @property
    def table_rows(self) -> int:
        """256 MB of float32, and four times that beside a GPU's larger cache."""
        is_larger = local_device().platform != "cpu" and self.gradient != "dense"
        return 64_000_000 // self.width * (4 if is_larger else 1)

    @property
    def bytes_moved(self) -> int | None:
        if self.rows != "uniform":
            return None  # caches serve the hot rows
        row, positions = self.width * np.dtype(self.dtype).itemsize, self.bags * self.length
        written = {"dense": self.table_rows + self.bags, "sparse": positions + self.bags}
        return (row + 4) * (positions + self.bags) + row * written.get(self.gradient or "", 0)

    def draw(self, rng: np.random.Generator, scale: int) -> list[Any]:
        rows, bags = self.table_rows * scale, self.bags * scale
        table, positions = normal(rng, (rows, self.width), self.dtype), bags * self.length

        def one_set() -> list[Any]:
            indices = self._indices(rng, rows, positions)
            arrays: list[Any] = [indices.reshape(bags, -1)]
            if self.lengths != "2-D":
                arrays = [indices, self._offsets(rng, bags, positions)]
            if self.weighted:
                arrays.append(normal(rng, (positions,), self.dtype))
            if self.gradient:
                arrays.append(normal(rng, (bags, self.width), self.dtype))
            return [table, *arrays]

        return rotating(one_set, positions * self.width * table.dtype.itemsize, at_least=3)

    def _indices(self, rng: np.random.Generator, rows: int, positions: int) -> np.ndarray:
        if self.rows == "Zipf":
            ranks = (rows ** rng.random(positions)).astype(np.int64)
            return (ranks * 2_654_435_761 % rows).astype(np.int32)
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


def _plain_owners(indices: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    lengths = jnp.diff(offsets, append=len(indices))
    owners = jnp.repeat(jnp.arange(len(offsets)), lengths, total_repeat_length=len(indices))
    return owners, lengths[:, None]


def _plain_bag(mode: str, table: Any, indices: Any, offsets: Any = None, scales: Any = None) -> Any:
    rows = table[indices].astype(jnp.float32)
    if offsets is None:
        return getattr(rows, mode)(1).astype(table.dtype)
    owners, lengths = _plain_owners(indices, offsets)
    if mode == "max":
        y = jax.ops.segment_max(rows, owners, len(offsets), indices_are_sorted=True)
        return jnp.where(lengths > 0, y, 0).astype(table.dtype)
    rows = rows if scales is None else rows * scales[:, None]
    y = jax.ops.segment_sum(rows, owners, len(offsets), indices_are_sorted=True)
    return (y / jnp.maximum(lengths, 1) if mode == "mean" else y).astype(table.dtype)


def _our_bag(mode: str, table: Any, indices: Any, *lists: Any, implementation: Any) -> Any:
    offsets, scales = (*lists, None, None)[:2]
    return jao.embedding_bag(
        table, indices, offsets, mode=mode, per_sample_weights=scales, implementation=implementation
    )


def _torch_bag(mode: str) -> Callable[..., Any]:
    def bag(torch: Any, table: Any, indices: Any, offsets: Any = None, scales: Any = None) -> Any:
        return torch.nn.functional.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=scales
        )

    return bag


def _with_dense_gradient(bag: Callable[..., Any]) -> Callable[..., Any]:
    def run(table: Any, indices: Any, offsets: Any, cotangent: Any, **options: Any) -> Any:
        y, pull_back = jax.vjp(lambda table: bag(table, indices, offsets, **options), table)
        return y, pull_back(cotangent)

    return run


def _with_sparse_gradient(*arrays: Any, implementation: Any) -> Any:
    *operands, cotangent = arrays
    options: dict[str, Any] = {"mode": "sum", "implementation": implementation}
    gradient = jao.embedding_bag_sparse_grad(cotangent, *operands, **options)
    return jao.embedding_bag(*operands, **options), gradient


def _plain_with_sparse_gradient(table: Any, indices: Any, offsets: Any, cotangent: Any) -> Any:
    size = len(indices)
    rows, places = jnp.unique(indices, return_inverse=True, size=size, fill_value=len(table))
    values = jax.ops.segment_sum(cotangent[_plain_owners(indices, offsets)[0]], places, size)
    return _plain_bag("sum", table, indices, offsets), (rows, values)


def _torch_with_gradient(*, sparse: bool) -> Callable[..., Any]:
    def step(torch: Any, table: Any, indices: Any, offsets: Any, cotangent: Any) -> Any:
        table.requires_grad_()
        y = torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum", sparse=sparse)
        (gradient,) = torch.autograd.grad(y, table, cotangent)
        return y, gradient.coalesce() if sparse else gradient

    return step


def _workload(name: str, *, headline: bool = False, tuned: bool = False, **fields: Any) -> Workload:
    load = _Load(**fields)
    ours: Callable[..., Any] = functools.partial(_our_bag, load.mode)
    plain: Callable[..., Any] = functools.partial(_plain_bag, load.mode)
    in_torch = _torch_bag(load.mode)
    if load.gradient == "dense":
        ours, plain = _with_dense_gradient(ours), _with_dense_gradient(plain)
    elif load.gradient == "sparse":
        ours, plain = _with_sparse_gradient, _plain_with_sparse_gradient
    if load.gradient:
        in_torch = _torch_with_gradient(sparse=load.gradient == "sparse")
    tolerance = EXACT if load.mode == "max" else Tolerance(ulps=4, absolute=1e-4, of_largest=1e-5)
    return Workload(
        f"embedding_bag {load.mode}{name}",
        load.draw,
        ours,
        plain,
        in_torch,
        load.bytes_moved,
        tolerance,
        headline=headline,
        tuned=tuned or headline,
    )


_MILLION: dict[str, Any] = {"length": 256}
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
    _workload(", short bags", bags=16384, length=2),
    _workload(", long bags", bags=128, length=1024),
    _workload(", very uneven bags", lengths="uneven"),
    *(_workload(f", batch {bags}", bags=bags, tuned=bags > 64) for bags in (1, 64, 16384)),
    _workload(", 2^20 even", **_MILLION),
    _workload(", 2^20 in one bag", lengths="one", **_MILLION),
    _workload(" + dense gradient", gradient="dense", tuned=True),
    _workload(" + sparse gradient", gradient="sparse", headline=True),
    _workload(" + sparse gradient, Zipf", gradient="sparse", rows="Zipf"),
    _workload(" + dense, 2^20 even", gradient="dense", **_MILLION),
    _workload(" + dense, 2^20 on one row", gradient="dense", rows="one", **_MILLION),
]
