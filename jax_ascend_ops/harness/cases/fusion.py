"""Check cases of `fuse` and `matmul`. Their reference is the same function in plain jnp."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core.types import PyTree, Shape
from jax_ascend_ops.fusion.api import fuse, matmul
from jax_ascend_ops.fusion.plan import Plan
from jax_ascend_ops.harness.cases._fusion_workloads import fused, mlp, scaled_sum, swiglu, workloads
from jax_ascend_ops.harness.suite import (
    Case,
    RequestedImplementation,
    Suite,
    eager_call,
)
from jax_ascend_ops.testing.comparison import Tolerance

_BF16, _E4M3 = jnp.bfloat16, jnp.float8_e4m3fn


def _shared_input(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a @ b + a) * a


def _rectified(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.nn.relu(a @ b)


def _gated(
    x: jax.Array, gate: jax.Array, up: jax.Array, gate_bias: jax.Array, up_bias: jax.Array
) -> jax.Array:
    return (x @ up + up_bias[None]) * jax.nn.silu(x @ gate + gate_bias[None])


def _gated_by_another_input(x: jax.Array, z: jax.Array, w: jax.Array) -> jax.Array:
    """The matmuls do not share their x1, so they stay two regions."""
    return jax.nn.silu(z @ w) * (x @ w)


def _packed(x: jax.Array, w: jax.Array) -> jax.Array:
    gate, up = jnp.split(x @ w, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _sums(q: jax.Array, w: jax.Array) -> jax.Array:
    dtype = jnp.int32 if q.dtype == jnp.int8 else jnp.float32
    return jnp.dot(q, w.T, preferred_element_type=dtype)


def _scaled_layer(
    q: jax.Array, w: jax.Array, q_scale: jax.Array, w_scale: jax.Array, bias: jax.Array
) -> jax.Array:
    scale = q_scale[:, None] * w_scale[None]
    return jax.nn.relu(_sums(q, w).astype(jnp.float32) * scale + bias[None])


def _gated_8_bit_layer(q: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.relu(_sums(q, gate)) * _sums(q, up)).astype(_BF16)


def _quantised(
    layer: Callable[..., jax.Array],
    q: jax.Array,
    w: jax.Array,
    *others: jax.Array,
    implementation: RequestedImplementation,
) -> tuple[jax.Array, jax.Array]:
    """An 8-bit layer, and the bare sums of up to 128 of its rows.

    `fuse` leaves the layer to XLA if the named kernel lacks the dtype. `matmul` then raises, so
    that the kernel is not reported to have passed.
    """
    if implementation == "reference":
        sums = _sums(q[:128], w)
    else:
        sums = matmul(q[:128], w, transpose_x2=True, implementation=implementation)
    return fused(layer)(q, w, *others, implementation=implementation), sums


def _batched(
    x: jax.Array, w: jax.Array, row: jax.Array, column: jax.Array
) -> tuple[jax.Array, jax.Array]:
    y = jnp.einsum("bmk,bnk->bmn", x, w) * column + row
    return jax.nn.relu(y), (y > 0).astype(jnp.int8)


def _matmul(
    x1: jax.Array,
    x2: jax.Array,
    bias: jax.Array | None = None,
    *,
    implementation: RequestedImplementation,
    transpose_x1: bool = False,
    relu: bool = False,
) -> jax.Array:
    if implementation != "reference":
        return matmul(
            x1, x2, bias, transpose_x1=transpose_x1, relu=relu, implementation=implementation
        )
    x1 = x1.mT if transpose_x1 else x1
    if bias is None:
        y = x1 @ x2
    else:
        y = jnp.matmul(x1, x2, preferred_element_type=jnp.float32)
        y = (y + jnp.broadcast_to(bias, y.shape).astype(jnp.float32)).astype(bias.dtype)
    return jax.nn.relu(y) if relu else y


def _draw_eighths(
    rng: np.random.Generator, shapes: Sequence[Shape], dtype: DTypeLike
) -> list[np.ndarray]:
    """Small multiples of 1/8, whose products sum exactly in any order and at any precision."""
    return [(rng.integers(-2, 3, shape) / 8).astype(dtype) for shape in shapes]


def _case(
    name: str,
    function: Callable[..., PyTree],
    shapes: Sequence[Shape],
    dtype: DTypeLike,
    *,
    transformed: bool = False,
) -> Case:
    # XLA may skip the rounding between two 16-bit ops, while a kernel always rounds.
    tolerance = Tolerance(ulps=4, absolute=4 * float(jnp.finfo(dtype).eps))
    return Case(
        f"{name}, {np.dtype(dtype)}",
        function,
        functools.partial(_draw_eighths, shapes=shapes, dtype=dtype),
        tolerance=tolerance,
        differentiable=tuple(range(len(shapes))),
        gradient_tolerance=Tolerance(ulps=8, absolute=16 * tolerance.absolute),
        transformed=transformed,
    )


def _quantised_case(dtype: DTypeLike, largest_code: int) -> Case:
    """Its sums are exact, even in the narrow accumulators of FP8 tensor cores."""
    m, n, k = 72, 128, 256

    def draw(rng: np.random.Generator) -> list[np.ndarray]:
        codes = [rng.integers(-largest_code, largest_code + 1, (rows, k)) for rows in (m, n)]
        floats = _draw_eighths(rng, [(m,), (n,), (n,)], np.float32)
        return [*(x.astype(dtype) for x in codes), *floats]

    return Case(
        f"scales, bias, relu, {np.dtype(dtype)}",
        functools.partial(_quantised, _scaled_layer),
        draw,
        tolerance=Tolerance(ulps=1),
        differentiable=(2, 3, 4),
        gradient_tolerance=Tolerance(ulps=8, absolute=2**-12 * largest_code**2),
    )


def _plan_deep_network() -> Plan:
    # The function is defined anew for each call, so that JAX cannot reuse an earlier trace.
    def network(x: jax.Array, layers: Sequence[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for weight, bias in layers:
            x = jax.nn.gelu(x @ weight + bias) + x
        return x

    matrix, row = (jax.ShapeDtypeStruct(shape, _BF16) for shape in ((512, 512), (512,)))
    return fuse(network).plan(matrix, [(matrix, row)] * 100, device="v5e")


_SMALL = np.ones((2, 8, 8), np.float32)
_FUSE_WORKLOADS, _MATMUL_WORKLOADS = workloads()
SUITES = [
    Suite(
        "fuse",
        [
            _case("(a @ b + a) * a", fused(_shared_input), [(64, 64)] * 2, _BF16, transformed=True),
            _case(
                "(a @ b + c) * c, odd",
                fused(scaled_sum),
                [(9, 70), (70, 130), (9, 130)],
                np.float32,
            ),
            _case("GELU MLP", fused(mlp), [(72, 64), (64, 128), (128,), (128, 64)], _BF16),
            _case("SwiGLU", fused(swiglu), [(2, 32, 64), (64, 64), (64, 64), (64, 64)], np.float16),
            _case(
                "batched einsum",
                fused(_batched),
                [(2, 64, 64), (2, 128, 64), (1, 1, 128), (2, 64, 1)],
                _BF16,
            ),
            _case("gated", fused(_gated), [(72, 64), (64, 128), (64, 128), (128,), (128,)], _BF16),
            _case(
                "gated by another input",
                fused(_gated_by_another_input),
                [(2, 32, 64), (2, 32, 64), (64, 64)],
                np.float16,
            ),
            _case("packed gate and up", fused(_packed), [(2, 32, 64), (64, 256)], _BF16),
            _quantised_case(np.int8, 127),
            _quantised_case(_E4M3, 2),
            # Every block of a Hopper GPU gets several tiles. The gradient's sums would be too long.
            dataclasses.replace(
                _case("many tiles", fused(_rectified), [(34_000, 64), (64, 64)], _BF16),
                differentiable=(),
            ),
            Case(
                "gated, many tiles, float8_e4m3fn",
                functools.partial(_quantised, _gated_8_bit_layer),
                lambda rng: _draw_eighths(rng, [(17_000, 256), *[(128, 256)] * 2], _E4M3),
            ),
        ],
        _FUSE_WORKLOADS,
        {
            "trace and plan 100 matmuls with GELU": lambda: _plan_deep_network,
            "eager fuse, 8^3": eager_call(fuse(_shared_input), *_SMALL),
        },
    ),
    Suite(
        "matmul",
        [
            _case(
                "bias, relu, transpose_x1",
                functools.partial(_matmul, relu=True, transpose_x1=True),
                [(64, 32), (64, 128), (128,)],
                _BF16,
                transformed=True,
            ),
            _case("256^3", _matmul, [(256, 256)] * 2, _BF16),
            _case("broadcast batch", _matmul, [(2, 1, 8, 16), (1, 3, 16, 8)], np.float32),
        ],
        _MATMUL_WORKLOADS,
        {"eager matmul, 8^3": eager_call(matmul, *_SMALL)},
    ),
]
