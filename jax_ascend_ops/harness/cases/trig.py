"""Check cases and benchmark workloads of sin and cos."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops import elewise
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
from jax_ascend_ops.testing.comparison import Tolerance

_Name: TypeAlias = Literal["sin", "cos"]

# 52516.434 and 7.729179e28 lie very close to multiples of π/2, and 2e5 is where the slow range
# reduction begins.
_SPECIAL = (0.0, -0.0, 1e-30, np.pi, -np.pi / 2, 52516.434, 2e5, 7.729179e28, np.inf, np.nan)


def _draw(
    rng: np.random.Generator, *, shape: Shape, dtype: DTypeLike, every_magnitude: bool
) -> list[np.ndarray]:
    """Angles within a few turns of zero, or of `every_magnitude` and with the special values."""
    x = np.asarray(rng.uniform(-10, 10, shape))
    if every_magnitude:
        x *= 10 ** rng.uniform(-20, 37, shape)
        x.reshape(-1)[: len(_SPECIAL)] = _SPECIAL
    with np.errstate(over="ignore"):
        return [x.astype(dtype)]


def _tolerance(dtype: DTypeLike) -> Tolerance:
    """In float32 we may be 4 ULP from the true value and the reference 1. Rounding hides that
    difference in 16 bits, except next to a tie.
    """
    return Tolerance(ulps=5 if dtype == np.float32 else 1)


def _case(
    name: _Name,
    shape: Shape,
    dtype: DTypeLike,
    *,
    every_magnitude: bool = False,
    transformed: bool = False,
) -> Case:
    return Case(
        f"{np.dtype(dtype)}{list(shape)}{', every magnitude' if every_magnitude else ''}",
        getattr(elewise, name),
        functools.partial(_draw, shape=shape, dtype=dtype, every_magnitude=every_magnitude),
        tolerance=_tolerance(dtype),
        differentiable=(0,),
        gradient_tolerance=Tolerance(ulps=2 * _tolerance(dtype).ulps),
        transformed=transformed,
    )


def _suite(name: _Name) -> Suite:
    cases = [
        _case(name, (3, 171), np.float32, transformed=True),
        _case(name, (), np.float32, transformed=name == "sin"),
        _case(name, (0, 5), np.float32, transformed=name == "sin"),
        _case(name, (2501,), np.float32, every_magnitude=True),
        _case(name, (9, 256), jnp.bfloat16, every_magnitude=True),
        _case(name, (12, 64), np.float16),
    ]
    if name == "sin":
        # Large enough for the CPU kernel's "lookup" strategy, on a processor that uses it.
        cases.append(_case(name, (512, 1024), np.float16, every_magnitude=True))
    workloads = [_workload(name, log_size) for log_size in (12, 16, 20, 24)]
    workloads += [_workload(name, 20, dtype) for dtype in (np.float16, jnp.bfloat16)]
    workloads.append(_workload(name, 20, max_angle=1e4))
    if name == "sin":
        workloads += [_rotary_workload(*each) for each in ((1, 8), (4096, 1), (4096, 8))]
    eager = eager_call(getattr(elewise, name), np.ones(256, np.float32))
    return Suite(name, cases, workloads, {f"eager {name}, 256 elements": eager})


def _workload(
    name: _Name, log_size: int, dtype: DTypeLike = np.float32, max_angle: float = np.pi
) -> Workload:
    """2^log_size angles, uniform in [-max_angle, max_angle]."""
    array_bytes = np.dtype(dtype).itemsize << log_size

    def make(rng: np.random.Generator, scale: int) -> InputSets:
        def draw() -> list[np.ndarray]:
            return [((2 * rng.random(scale << log_size, np.float32) - 1) * max_angle).astype(dtype)]

        return rotating(draw, scale * array_bytes)

    return Workload(
        f"{name}, 2^{log_size} {np.dtype(dtype)}" + f", up to {max_angle:g}" * (max_angle != np.pi),
        make,
        getattr(elewise, name),
        getattr(jnp, name),
        lambda torch, x: getattr(torch, name)(x),
        2 * array_bytes,
        tolerance=_tolerance(dtype),
        headline=(log_size, dtype, max_angle) == (20, np.float32, np.pi),
        tuned=(name, log_size) == ("sin", 24),
    )


def _rotary(
    xp: ModuleType,
    sin: Callable[[jax.Array], jax.Array],
    cos: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    positions: jax.Array,
    frequencies: jax.Array,
) -> jax.Array:
    """Rotary position embedding of x [tokens, heads, width].

    `xp` is `jax.numpy`, or `torch` with tensors in place of the arrays.
    """
    angles = positions[:, None, None] * frequencies
    c, s, half = cos(angles), sin(angles), len(frequencies)
    first, second = x[..., :half], x[..., half:]
    return xp.concatenate([first * c - second * s, first * s + second * c], axis=-1)


def _rotary_workload(tokens: int, heads: int, width: int = 128) -> Workload:
    def make(rng: np.random.Generator, scale: int) -> InputSets:
        frequencies = jnp.array(1e4 ** -np.linspace(0, 1, width // 2, endpoint=False), jnp.float32)
        shape = (scale * tokens, heads, width)
        positions = jnp.arange(4096 - shape[0], 4096, dtype=jnp.float32)
        return rotating(lambda: [normal(rng, shape), positions, frequencies], 4 * math.prod(shape))

    def ours(
        x: jax.Array,
        positions: jax.Array,
        frequencies: jax.Array,
        *,
        implementation: RequestedImplementation,
    ) -> jax.Array:
        sin, cos = (
            functools.partial(f, implementation=implementation) for f in (elewise.sin, elewise.cos)
        )
        return _rotary(jnp, sin, cos, x, positions, frequencies)

    return Workload(
        f"rotary embedding, {tokens} x {heads} x {width}",
        make,
        ours,
        functools.partial(_rotary, jnp, jnp.sin, jnp.cos),
        lambda torch, *tensors: _rotary(torch, torch.sin, torch.cos, *tensors),
        8 * tokens * heads * width,
        tolerance=Tolerance(absolute=1e-5),
    )


SUITES = [_suite("sin"), _suite("cos")]
