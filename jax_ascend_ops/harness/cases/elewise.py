"""Cases and workloads of the Elewise functions."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops import elewise
from jax_ascend_ops.harness.suite import Case, Suite, Tolerance, Workload

_SPECIAL = (0.0, -0.0, 1e-30, np.pi, -np.pi / 2, 52516.434, 2e5, 7.729179e28, np.inf, np.nan)
_SIZE = 2**20


def _draw(rng: np.random.Generator, *, shape: Any, dtype: Any, wild: bool) -> list[np.ndarray]:
    """Within a few turns of zero; or, if `wild`, of every magnitude and with special values."""
    x = np.asarray(rng.uniform(-10, 10, shape))
    if wild:
        x *= 10 ** rng.uniform(-20, 37, shape)
        x.reshape(-1)[: len(_SPECIAL)] = _SPECIAL
    with np.errstate(over="ignore"):
        return [x.astype(dtype)]


def _tolerance(dtype: Any) -> Tolerance:
    """Our 4 ULP from the true value and the reference's own 1; 16-bit results are rounded."""
    return Tolerance(ulps=5 if dtype == np.float32 else 1)


def _case(
    name: str, shape: tuple[int, ...], dtype: Any, *, wild: bool = False, transformed: bool = False
) -> Case:
    return Case(
        f"{np.dtype(dtype)}{list(shape)}{', every magnitude' if wild else ''}",
        getattr(elewise, name),
        functools.partial(_draw, shape=shape, dtype=dtype, wild=wild),
        tolerance=_tolerance(dtype),
        differentiable=(0,),
        gradient_tolerance=Tolerance(ulps=2 * _tolerance(dtype).ulps),
        transformed=transformed,
    )


def _suite(name: str) -> Suite:
    cases = [
        _case(name, (3, 171), np.float32, transformed=True),
        _case(name, (), np.float32, transformed=name == "sin"),
        _case(name, (0, 5), np.float32, transformed=name == "sin"),
        _case(name, (2501,), np.float32, wild=True),
        _case(name, (9, 256), jnp.bfloat16, wild=True),
        _case(name, (12, 64), np.float16),
    ]
    workload = Workload(
        f"{name}, 2^20 float32",
        lambda rng: [
            [jnp.array(rng.uniform(-np.pi, np.pi, _SIZE).astype(np.float32))] for _ in range(4)
        ],
        getattr(elewise, name),
        getattr(jnp, name),
        lambda torch, x: getattr(torch, name)(x),
        8 * _SIZE,
        tolerance=_tolerance(np.float32),
        headline=True,
    )
    return Suite(name, cases, [workload])


SUITES = [_suite("sin"), _suite("cos")]
