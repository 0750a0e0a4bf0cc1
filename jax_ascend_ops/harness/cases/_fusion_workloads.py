"""Benchmark workloads of `fuse` and `matmul`, and the layers that the check cases share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.types import Array, PyTree, Shape
from jax_ascend_ops.harness.suite import (
    InputSets,
    RequestedImplementation,
    Workload,
    normal,
    rotating,
)
from jax_ascend_ops.testing.comparison import Tolerance

if TYPE_CHECKING:
    from torch import Tensor

_BF16 = jnp.bfloat16
# A GPU or TPU multiplies float32 in reduced precision, so every dtype is allowed bfloat16's error.
_TOLERANCE = Tolerance(ulps=2, absolute=2**-4)


def scaled_sum(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    return (a @ b + c) * c


def mlp(x: jax.Array, w1: jax.Array, bias: jax.Array, w2: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w1 + bias[None], approximate=False) @ w2 + x


def swiglu(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def fused(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function` with an `implementation` argument. The reference does not go through `fuse`."""

    def run(*arrays: jax.Array, implementation: RequestedImplementation) -> PyTree:
        if implementation == "reference":
            return function(*arrays)
        return jao.fuse(function, implementation=implementation)(*arrays)

    return run


def _lacks_narrow_products(torch: ModuleType, x: "Tensor") -> bool:
    """With AVX2 alone, PyTorch multiplies bfloat16 and int8 a hundred times slower than float32."""
    return bool(x.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2")


def _in_fastest_dtype(layer: Callable[..., "Tensor"]) -> Callable[..., "Tensor"]:
    def run(torch: ModuleType, x: "Tensor", *others: "Tensor") -> "Tensor":
        if not _lacks_narrow_products(torch, x):
            return layer(torch, x, *others)
        return layer(torch, *(each.float() for each in (x, *others))).to(x.dtype)

    return run


def _torch_scaled_sum(torch: ModuleType, a: "Tensor", b: "Tensor", c: "Tensor") -> "Tensor":
    return torch.addmm(c, a, b) * c


@_in_fastest_dtype
def _torch_mlp(
    torch: ModuleType, x: "Tensor", w1: "Tensor", bias: "Tensor", w2: "Tensor"
) -> "Tensor":
    return torch.addmm(x, torch.nn.functional.gelu(torch.addmm(bias, x, w1)), w2)


@_in_fastest_dtype
def _torch_swiglu(
    torch: ModuleType, x: "Tensor", gate: "Tensor", up: "Tensor", down: "Tensor"
) -> "Tensor":
    return (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down


def _draw_normal(
    rng: np.random.Generator,
    scale: int,
    *,
    shapes: Sequence[Shape],
    dtype: DTypeLike,
    scaled_arrays: Sequence[int],
) -> InputSets:
    """The first array has unit variance. The others are scaled so that products keep about that.

    Args:
        scaled_arrays: The positions of the arrays that get `scale` times their rows.
    """

    def draw(position: int, rows: int, *other_extents: int) -> jax.Array:
        scaled_rows = rows * scale if position in scaled_arrays else rows
        x = normal(rng, (scaled_rows, *other_extents), dtype)
        return x if position == 0 else x * rows**-0.5

    size = np.dtype(dtype).itemsize * sum(map(math.prod, shapes))
    return rotating(lambda: [draw(i, *shape) for i, shape in enumerate(shapes)], scale * size)


def _workload(
    name: str,
    plain: Callable[..., jax.Array],
    in_torch: Callable[..., object],
    shapes: Sequence[Shape],
    dtype: DTypeLike,
    *,
    products: int,
    ours: Callable[..., jax.Array] | None = None,
    scaled_arrays: Sequence[int] = (0,),
    headline: bool = False,
    tuned: bool = False,
) -> Workload:
    """By default `ours` is `fuse(plain)`. It has `products` matmuls as large as its first."""
    return Workload(
        name,
        functools.partial(_draw_normal, shapes=shapes, dtype=dtype, scaled_arrays=scaled_arrays),
        ours or fused(plain),
        plain,
        in_torch,
        bytes_moved=None,
        tolerance=_TOLERANCE,
        headline=headline,
        tuned=tuned,
        operations=2 * products * shapes[0][0] * math.prod(shapes[1]),
    )


def _w8a8(
    quantise: Callable[[jax.Array], Sequence[jax.Array]],
    x: jax.Array,
    w: jax.Array,
    w_scale: jax.Array,
    bias: jax.Array,
) -> jax.Array:
    q, x_scale = quantise(x)
    sums = jnp.dot(q, w, preferred_element_type=jnp.int32)
    return jax.nn.relu(sums.astype(jnp.float32) * x_scale[:, None] * w_scale[None] + bias[None])


def _plain_quantise(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = jnp.abs(x).max(1) / 127
    return jnp.round(x / scale[:, None]).astype(jnp.int8), scale


def _torch_w8a8(
    torch: ModuleType, x: "Tensor", w: "Tensor", w_scale: "Tensor", bias: "Tensor"
) -> "Tensor":
    scale = x.abs().amax(1, keepdim=True) / 127
    q = (x / scale).round()
    sums = q @ w.float() if _lacks_narrow_products(torch, x) else torch._int_mm(q.to(torch.int8), w)
    return (sums.float() * scale * w_scale + bias).relu()


def _quantised_layer(rows: int, width: int, *, against_float32: bool) -> Workload:
    """A W8A8 layer with its quantiser. The baselines run it too, or else the float32 layer."""

    def make(rng: np.random.Generator, scale: int) -> InputSets:
        def draw() -> list[Array]:
            w = rng.integers(-127, 128, (width, width), np.int8)
            w_scale = rng.uniform(0.5, 1, width).astype(np.float32) / 64 / width**0.5
            x, bias = normal(rng, (scale * rows, width)), normal(rng, (width,))
            arrays: list[Array] = [x, w, w_scale, bias]
            return [*arrays, w * w_scale] if against_float32 else arrays

        return rotating(draw, width * (width + 4 * scale * rows))

    def ours(*arrays: jax.Array, implementation: RequestedImplementation) -> PyTree:
        layer = fused(functools.partial(_w8a8, jao.elewise.dynamic_quant))
        return layer(*arrays[:4], implementation=implementation)

    plain: Callable[..., jax.Array] = functools.partial(_w8a8, _plain_quantise)
    name, in_torch = f"W8A8, {rows} x {width} x {width}", _torch_w8a8
    return Workload(
        f"{name}, against {'float32' if against_float32 else 'int8'}",
        make,
        ours,
        _float_layer if against_float32 else plain,
        _torch_float_layer if against_float32 else in_torch,
        bytes_moved=None,
        tolerance=_TOLERANCE,
        operations=2 * rows * width * width,
    )


def _float_layer(x: jax.Array, *others: jax.Array) -> jax.Array:
    *_, bias, w = others
    return jax.nn.relu(x @ w + bias[None])


def _torch_float_layer(torch: ModuleType, x: "Tensor", *others: "Tensor") -> "Tensor":
    *_, bias, w = others
    return torch.addmm(bias, x, w).relu_()


def _layers(rows: int, width: int, dtype: DTypeLike, suffix: str) -> list[Workload]:
    x, up, down = (rows, width), (width, 4 * width), (4 * width, width)
    size = f"{rows} x {width} x {4 * width}{suffix}"
    return [
        _workload(f"GELU MLP, {size}", mlp, _torch_mlp, [x, up, up[1:], down], dtype, products=2),
        _workload(f"SwiGLU, {size}", swiglu, _torch_swiglu, [x, up, up, down], dtype, products=3),
    ]


def workloads() -> tuple[list[Workload], list[Workload]]:
    """Those of `fuse` and those of `matmul`. An accelerator gets bfloat16, and larger sizes."""
    on_cpu = local_device().platform == "cpu"
    dtype = jnp.float32 if on_cpu else _BF16
    n, k = (2048, 128) if on_cpu else (8192, 512)
    rows, width = (512, 512) if on_cpu else (8192, 4096)
    size = 1024 if on_cpu else 4096
    of_fuse = [
        _workload(
            f"(a @ b + c) * c, {n} x {n} x {k}",
            scaled_sum,
            _torch_scaled_sum,
            [(n, k), (k, n), (n, n)],
            dtype,
            products=1,
            scaled_arrays=(0, 2),
            headline=True,
            tuned=True,
        ),
        *_layers(rows, width, dtype, ""),
        *(_layers(rows, width, _BF16, ", bfloat16") if on_cpu else []),
        _quantised_layer(rows, 2048 if on_cpu else width, against_float32=False),
        *([_quantised_layer(rows, 2048, against_float32=True)] if on_cpu else []),
    ]

    def ours(a: jax.Array, b: jax.Array, *, implementation: RequestedImplementation) -> jax.Array:
        return jao.matmul(a, b, implementation=implementation)

    of_matmul = _workload(
        f"matmul, {size}^3",
        jnp.matmul,
        lambda torch, a, b: a @ b,
        [(size, size)] * 2,
        dtype,
        products=1,
        ours=ours,
        tuned=True,
    )
    of_fuse[0] = dataclasses.replace(of_fuse[0], targets={"jnp": 1.3, "bare matmul": 0.9})
    return of_fuse, [dataclasses.replace(of_matmul, targets={"bare matmul": 0.9})]
