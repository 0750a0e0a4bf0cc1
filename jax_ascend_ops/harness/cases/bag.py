"""Cases of the bag functions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.harness.cases._bag_workloads import WORKLOADS
from jax_ascend_ops.harness.suite import Case, Suite, eager_call
from jax_ascend_ops.testing.comparison import EXACT, Tolerance

# Sums of a few dozen terms near 1, in any order, and then one rounding.
_SUM = Tolerance(ulps=1, absolute=2e-5)
_RAGGED = (0, 3, 1, 0, 19, 8, 2, 0)


def _draw(
    rng: np.random.Generator,
    *,
    table: tuple[int, int],
    dtype: Any,
    lengths: Sequence[int] | None,
    grid: tuple[int, int] | None,
    weighted: bool,
    tail: int | None,
) -> list[np.ndarray]:
    """The table, the indices, then offsets unless they are a 2-D `grid`, then any weights."""
    shape = grid or (sum(lengths or ()) + (tail or 0),)
    arrays = [rng.standard_normal(table).astype(dtype), rng.integers(0, table[0], shape, np.int32)]
    if lengths is not None:
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        arrays.append(bounds[:-1] if tail is None else bounds)
    if weighted:
        arrays.append(rng.standard_normal(shape).astype(dtype))
    return arrays


def _bag_case(
    name: str,
    mode: str,
    table: tuple[int, int],
    dtype: Any = np.float32,
    *,
    lengths: Sequence[int] | None = _RAGGED,
    grid: tuple[int, int] | None = None,
    weighted: bool = False,
    tail: int | None = None,
    transformed: bool = False,
    sparse: bool = False,
    **options: Any,
) -> Case:
    """`tail` turns on include_last_offset, with that many indices after the final offset."""

    def function(weight: Any, indices: Any, *lists: Any, implementation: Any) -> Any:
        offsets = None if grid else lists[0]
        keywords = {
            "mode": mode,
            "per_sample_weights": lists[-1] if weighted else None,
            "include_last_offset": tail is not None,
            "implementation": implementation,
            **options,
        }
        if not sparse:
            return jao.embedding_bag_with_aux(weight, indices, offsets, **keywords)
        shape = (grid[0] if grid else len(lengths or ()), table[1])
        cotangent = np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)
        return jao.embedding_bag_sparse_grad(cotangent, weight, indices, offsets, **keywords)

    make = functools.partial(
        _draw,
        table=table,
        dtype=dtype,
        lengths=None if grid else lengths,
        grid=grid,
        weighted=weighted,
        tail=tail,
    )
    return Case(
        f"{mode}, {np.dtype(dtype)}, {name}",
        function,
        make,
        tolerance=EXACT if mode == "max" and not sparse else _SUM,
        differentiable=() if sparse else (0, 2 if grid else 3) if weighted else (0,),
        gradient_tolerance=_SUM,
        transformed=transformed,
    )


_BAG_CASES = [
    _bag_case("weights, padding", "sum", (11, 128), weighted=True, padding_idx=1, transformed=True),
    _bag_case("tail, padding", "max", (13, 128), tail=3, padding_idx=0, transformed=True),
    _bag_case("2-D, odd", "mean", (7, 5), grid=(3, 11), padding_idx=-1, transformed=True),
    _bag_case("one element", "sum", (1, 1), lengths=(1,), transformed=True),
    _bag_case("no indices", "max", (4, 3), lengths=(0, 0), transformed=True),
    _bag_case("wide rows", "mean", (9, 1536), tail=0, padding_idx=2, scale_grad_by_freq=True),
    _bag_case("wide rows", "max", (21, 384), jnp.bfloat16, tail=0),
    _bag_case("2-D, weights", "sum", (16, 128), jnp.bfloat16, grid=(5, 9), weighted=True),
    _bag_case("width 64", "mean", (200, 64), np.float16, padding_idx=3),
    _bag_case("width 16", "sum", (30, 16), weighted=True),
    _bag_case("width 32", "max", (30, 32), jnp.bfloat16, lengths=(9, 0, 40, 25)),
    _bag_case("no bags", "mean", (4, 128), lengths=(), tail=2),
    _bag_case("2-D, no indices", "mean", (4, 128), grid=(3, 0)),
    _bag_case("no columns", "max", (4, 0)),
]

_SPARSE_CASES = [
    _bag_case("weights", "sum", (11, 7), weighted=True, tail=2, sparse=True, transformed=True),
    _bag_case("by frequency", "mean", (9, 64), jnp.bfloat16, sparse=True, scale_grad_by_freq=True),
    _bag_case("2-D, padding", "max", (2000, 3), grid=(2, 5), padding_idx=1, sparse=True),
    _bag_case("no indices", "sum", (4, 3), lengths=(0,), sparse=True),
    _bag_case("hot rows", "mean", (2, 128), lengths=(300, 1, 299), sparse=True),
]


def _renorm_case(count: int, dtype: Any, norm_type: float, *, transformed: bool = False) -> Case:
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
