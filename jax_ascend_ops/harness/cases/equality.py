"""Check cases and benchmark workloads of `tensor_equal`."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.harness.suite import (
    Case,
    InputSets,
    RequestedImplementation,
    Suite,
    Workload,
    eager_call,
    normal,
    rotating,
)


def _draw(rng: np.random.Generator, *, shape: Shape, dtype: DTypeLike) -> list[np.ndarray]:
    """x and three copies: one equal, one whose last element differs, and one where any one does."""
    x = rng.integers(0, 2 if dtype == np.bool_ else 100, shape).astype(dtype)
    copies = [x.copy() for _ in range(3 if x.size else 1)]
    for copy, position in zip(copies[1:], (-1, int(rng.integers(max(x.size, 1)))), strict=False):
        flat = copy.reshape(-1)
        flat[position] = not flat[position]
    return [x, *copies]


def _against_each(
    x: jax.Array, *copies: jax.Array, implementation: RequestedImplementation
) -> list[jax.Array]:
    return [jao.tensor_equal(x, copy, implementation=implementation) for copy in copies]


def _case(shape: Shape, dtype: DTypeLike, *, transformed: bool = False) -> Case:
    make = functools.partial(_draw, shape=shape, dtype=dtype)
    return Case(f"{np.dtype(dtype)}{list(shape)}", _against_each, make, transformed=transformed)


_CASES = [
    _case((7, 331), np.float32, transformed=True),
    _case((), np.int32, transformed=True),
    _case((0, 3), np.float32, transformed=True),
    _case((3, 16, 384), jnp.bfloat16),
    _case((20_001,), np.float16),
    _case((5, 128), np.int8),
    _case((129,), np.bool_),
]


def _workload(
    log_size: int,
    dtype: DTypeLike = np.float32,
    differing: Literal["first", "middle"] | None = None,
) -> Workload:
    """Two arrays of 2^log_size elements, which are equal except for the `differing` element."""

    def make(rng: np.random.Generator, scale: int) -> InputSets:
        def pair() -> list[np.ndarray]:
            x = np.array(normal(rng, (scale << log_size,)) * 16).astype(dtype)
            y = x.copy()
            y[len(y) // 2 if differing == "middle" else 0] += differing is not None
            return [x, y]

        return rotating(pair, scale * pair_bytes)

    pair_bytes = 2 * np.dtype(dtype).itemsize << log_size
    outcome = f"{differing} differs" if differing else "equal"
    is_headline = (log_size, dtype) == (24, np.float32) and differing != "middle"
    return Workload(
        f"tensor_equal, 2^{log_size} {np.dtype(dtype)}, {outcome}",
        make,
        jao.tensor_equal,
        jnp.array_equal,
        lambda torch, x, y: torch.equal(x, y),
        None if differing else pair_bytes,
        headline=is_headline,
        tuned=log_size > 24 or (is_headline and not differing),
    )


_WORKLOADS = [
    _workload(24),
    _workload(24, differing="first"),
    _workload(24, differing="middle"),
    *(_workload(24, dtype) for dtype in (np.float16, jnp.bfloat16, np.int8)),
    *(_workload(log_size) for log_size in (12, 16, 20, 26)),
]
_EAGER = eager_call(jao.tensor_equal, *np.ones((2, 256), np.float32))

SUITES = [Suite("tensor_equal", _CASES, _WORKLOADS, {"eager tensor_equal, 256 elements": _EAGER})]
