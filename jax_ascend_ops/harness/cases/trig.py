"""Cases and workloads of sin and cos."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops import elewise
from jax_ascend_ops.harness.suite import Case, Suite, Workload, eager_call, normal, rotating
from jax_ascend_ops.testing.comparison import Tolerance

_SPECIAL = (0.0, -0.0, 1e-30, np.pi, -np.pi / 2, 52516.434, 2e5, 7.729179e28, np.inf, np.nan)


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
    workloads = [_workload(name, log_size) for log_size in (12, 16, 20, 24)]
    workloads += [_workload(name, 20, dtype) for dtype in (np.float16, jnp.bfloat16)]
    workloads.append(_workload(name, 20, reach=1e4))
    if name == "sin":
        workloads += [_rotary_workload(*each) for each in ((1, 8), (4096, 1), (4096, 8))]
    eager = eager_call(getattr(elewise, name), np.ones(256, np.float32))
    return Suite(name, cases, workloads, {f"eager {name}, 256 elements": eager})


def _workload(name: str, log_size: int, dtype: Any = np.float32, reach: float = np.pi) -> Workload:
    size = np.dtype(dtype).itemsize << log_size

    def make(rng: np.random.Generator, scale: int) -> Any:
        def draw() -> list[np.ndarray]:
            return [((2 * rng.random(scale << log_size, np.float32) - 1) * reach).astype(dtype)]

        return rotating(draw, scale * size)

    return Workload(
        f"{name}, 2^{log_size} {np.dtype(dtype)}" + f", up to {reach:g}" * (reach != np.pi),
        make,
        getattr(elewise, name),
        getattr(jnp, name),
        lambda torch, x: getattr(torch, name)(x),
        2 * size,
        tolerance=_tolerance(dtype),
        headline=(log_size, dtype, reach) == (20, np.float32, np.pi),
        tuned=(name, log_size) == ("sin", 24),
    )


def _rotary(xp: Any, sin: Any, cos: Any, x: Any, positions: Any, frequencies: Any) -> Any:
    """Turns the two halves of each head of x [tokens, heads, width] by their token's angles."""
    angles = positions[:, None, None] * frequencies
    c, s, half = cos(angles), sin(angles), len(frequencies)
    first, second = x[..., :half], x[..., half:]
    return xp.concatenate([first * c - second * s, first * s + second * c], axis=-1)


def _rotary_workload(tokens: int, heads: int, width: int = 128) -> Workload:
    def make(rng: np.random.Generator, scale: int) -> Any:
        frequencies = jnp.array(1e4 ** -np.linspace(0, 1, width // 2, endpoint=False), jnp.float32)
        shape = (scale * tokens, heads, width)
        positions = jnp.arange(4096 - shape[0], 4096, dtype=jnp.float32)
        return rotating(lambda: [normal(rng, shape), positions, frequencies], 4 * math.prod(shape))

    def ours(*arrays: Any, implementation: Any) -> Any:
        sin, cos = (
            functools.partial(f, implementation=implementation) for f in (elewise.sin, elewise.cos)
        )
        return _rotary(jnp, sin, cos, *arrays)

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
