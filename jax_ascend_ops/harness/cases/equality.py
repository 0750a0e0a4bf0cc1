"""Cases and workloads of `tensor_equal`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.harness.suite import Case, Suite, Workload


def _draw(rng: np.random.Generator, *, shape: tuple[int, ...], dtype: Any) -> list[np.ndarray]:
    """x, then copies of it: untouched, and with the last or some other element changed."""
    x = rng.integers(0, 2 if dtype == np.bool_ else 100, shape).astype(dtype)
    copies = [x.copy() for _ in range(3 if x.size else 1)]
    for copy, at in zip(copies[1:], (-1, int(rng.integers(max(x.size, 1)))), strict=False):
        flat = copy.reshape(-1)
        flat[at] = not flat[at]
    return [x, *copies]


def _against_each(x: Any, *copies: Any, implementation: Any) -> list[Any]:
    return [jao.tensor_equal(x, copy, implementation=implementation) for copy in copies]


def _case(shape: tuple[int, ...], dtype: Any, *, transformed: bool = False) -> Case:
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

_SIZE = 2**24


def _draw_workload(rng: np.random.Generator, *, equal: bool) -> list[Any]:
    x = rng.standard_normal(_SIZE, np.float32)
    y = x.copy()
    y[0] += not equal
    return [[jnp.array(x), jnp.array(y)]]  # far larger than any cache


_WORKLOADS = [
    Workload(
        f"tensor_equal, {'equal' if equal else 'first element differs'}",
        functools.partial(_draw_workload, equal=equal),
        jao.tensor_equal,
        jnp.array_equal,
        lambda torch, x, y: torch.equal(x, y),
        8 * _SIZE if equal else None,
        headline=True,
    )
    for equal in (True, False)
]

SUITES = [Suite("tensor_equal", _CASES, _WORKLOADS)]
