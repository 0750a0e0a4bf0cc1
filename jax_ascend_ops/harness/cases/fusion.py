"""Cases and workloads of `fuse` and `matmul`. Their reference is the function without fusion."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.fusion.api import fuse
from jax_ascend_ops.fusion.matmul import matmul
from jax_ascend_ops.harness.suite import Case, Suite, Workload, eager_call, normal, rotating
from jax_ascend_ops.testing.comparison import Tolerance

_Shapes = Sequence[tuple[int, ...]]


def _shared_input(a: Any, b: Any) -> Any:
    return (a @ b + a) * a


def _scaled_sum(a: Any, b: Any, c: Any) -> Any:
    return (a @ b + c) * c


def _mlp(x: Any, w1: Any, bias: Any, w2: Any) -> Any:
    return jax.nn.gelu(x @ w1 + bias[None], approximate=False) @ w2 + x


def _swiglu(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def _batched(x: Any, w: Any, row: Any, column: Any) -> Any:
    y = jnp.einsum("bmk,bnk->bmn", x, w) * column + row
    return jax.nn.relu(y), (y > 0).astype(jnp.int8)


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arrays: jax.Array, implementation: Any) -> Any:
        if implementation == "reference":
            return function(*arrays)
        return fuse(function, implementation=implementation)(*arrays)

    return run


def _plain_matmul(
    x1: Any, x2: Any, *bias: Any, relu: bool = False, transpose_x1: bool = False
) -> Any:
    x1 = x1.mT if transpose_x1 else x1
    if not bias:
        return x1 @ x2
    sums = jnp.matmul(x1, x2, preferred_element_type=jnp.float32)
    y = (sums + jnp.broadcast_to(bias[0], sums.shape).astype(jnp.float32)).astype(bias[0].dtype)
    return jax.nn.relu(y) if relu else y


def _matmul(*arrays: jax.Array, implementation: Any, **flags: bool) -> Any:
    if implementation == "reference":
        return _plain_matmul(*arrays, **flags)
    return matmul(*arrays, implementation=implementation, **flags)


def _eighths(rng: np.random.Generator, shapes: _Shapes, dtype: Any) -> list[np.ndarray]:
    """Products of these are summed exactly, whatever the order and the device's precision."""
    return [(rng.integers(-2, 3, shape) / 8).astype(dtype) for shape in shapes]


def _case(
    name: str,
    function: Callable[..., Any],
    shapes: _Shapes,
    dtype: Any,
    *,
    transformed: bool = False,
) -> Case:
    # XLA may skip the roundings between 16-bit steps, and a kernel does not.
    tolerance = Tolerance(ulps=4, absolute=4 * float(jnp.finfo(dtype).eps))
    return Case(
        f"{name}, {np.dtype(dtype)}",
        function,
        functools.partial(_eighths, shapes=shapes, dtype=dtype),
        tolerance=tolerance,
        differentiable=tuple(range(len(shapes))),
        gradient_tolerance=Tolerance(ulps=8, absolute=16 * tolerance.absolute),
        transformed=transformed,
    )


def _normal(shapes: _Shapes, dtype: Any, by_row: Sequence[int]) -> Callable[..., Any]:
    """The first array has unit variance, and products keep about that. Those `by_row` scale."""

    def make(rng: np.random.Generator, scale: int) -> list[Any]:
        def draw(position: int, rows: int, *others: int) -> jax.Array:
            x = normal(rng, (rows * (scale if position in by_row else 1), *others), dtype)
            return x * rows**-0.5 if position else x

        size = np.dtype(dtype).itemsize * sum(map(math.prod, shapes))
        return rotating(lambda: [draw(i, *shape) for i, shape in enumerate(shapes)], scale * size)

    return make


def _workload(
    name: str,
    function: Callable[..., Any],
    in_torch: Callable[..., Any],
    shapes: _Shapes,
    dtype: Any,
    **options: Any,
) -> Workload:
    ours = options.pop("ours", _fused(function))
    # A GPU or TPU multiplies float32 in less than full precision, so this is bfloat16's error.
    tolerance = Tolerance(ulps=2, absolute=2**-4)
    make = _normal(shapes, dtype, options.pop("by_row", [0]))
    return Workload(name, make, ours, function, in_torch, None, tolerance, **options)


def _torch_mlp(torch: Any, x: Any, w1: Any, bias: Any, w2: Any) -> Any:
    return torch.addmm(x, torch.nn.functional.gelu(torch.addmm(bias, x, w1)), w2)


def _torch_swiglu(torch: Any, x: Any, gate: Any, up: Any, down: Any) -> Any:
    return (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down


def _torch_scaled_sum(torch: Any, a: Any, b: Any, c: Any) -> Any:
    return torch.addmm(c, a, b) * c


def _workloads() -> tuple[list[Workload], list[Workload]]:
    """Of `fuse` and of `matmul`. An accelerator gets bfloat16, at sizes that occupy it."""
    on_cpu = local_device().platform == "cpu"
    dtype, side, depth = (jnp.float32, 2048, 128) if on_cpu else (jnp.bfloat16, 8192, 512)
    rows, width = (512, 512) if on_cpu else (8192, 4096)
    cube = 1024 if on_cpu else 4096
    up, down = (width, 4 * width), (4 * width, width)
    fused = [
        _workload(
            f"(a @ b + c) * c, {side} x {side} x {depth}",
            _scaled_sum,
            _torch_scaled_sum,
            [(side, depth), (depth, side), (side, side)],
            dtype,
            by_row=[0, 2],
            headline=True,
            tuned=True,
        ),
        _workload(
            f"GELU MLP, {rows} x {width} x {4 * width}",
            _mlp,
            _torch_mlp,
            [(rows, width), up, up[1:], down],
            dtype,
        ),
        _workload(
            f"SwiGLU, {rows} x {width} x {4 * width}",
            _swiglu,
            _torch_swiglu,
            [(rows, width), up, up, down],
            dtype,
        ),
    ]
    shapes = [(cube, cube)] * 2
    bare = _workload(
        f"matmul, {cube}^3",
        jnp.matmul,
        lambda torch, a, b: a @ b,
        shapes,
        dtype,
        ours=_matmul,
        tuned=True,
    )
    return fused, [bare]


def _plan_deep_network() -> Any:
    def network(x: Any, layers: Any) -> Any:  # a new function each time, so that no trace is reused
        for weight, bias in layers:
            x = jax.nn.gelu(x @ weight + bias) + x
        return x

    matrix, row = (jax.ShapeDtypeStruct(shape, _BF16) for shape in ((512, 512), (512,)))
    return fuse(network).plan(matrix, [(matrix, row)] * 100, device="v5e")


_BF16 = jnp.bfloat16
_SMALL = np.ones((2, 8, 8), np.float32)
_FUSE_WORKLOADS, _MATMUL_WORKLOADS = _workloads()
SUITES = [
    Suite(
        "fuse",
        [
            _case(
                "(a @ b + a) * a", _fused(_shared_input), [(64, 64)] * 2, _BF16, transformed=True
            ),
            _case(
                "(a @ b + c) * c, odd",
                _fused(_scaled_sum),
                [(9, 70), (70, 130), (9, 130)],
                np.float32,
            ),
            _case("GELU MLP", _fused(_mlp), [(72, 64), (64, 128), (128,), (128, 64)], _BF16),
            _case(
                "SwiGLU", _fused(_swiglu), [(2, 32, 64), (64, 64), (64, 64), (64, 64)], np.float16
            ),
            _case(
                "batched einsum",
                _fused(_batched),
                [(2, 64, 64), (2, 128, 64), (1, 1, 128), (2, 64, 1)],
                _BF16,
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
