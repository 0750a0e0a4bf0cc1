"""Cases and workloads of the Elewise functions other than sin and cos."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops import elewise
from jax_ascend_ops.harness.suite import Case, Suite, Workload, eager_call, rotating
from jax_ascend_ops.testing.comparison import EXACT, Tolerance

_F32, _F16, _I8 = np.float32, np.float16, np.int8


@dataclasses.dataclass(frozen=True)
class _Use:
    """A call of one type, with its peers.

    Attributes:
        dtypes: Of its arrays. Those of a per-channel type, after the first, are rows.
    """

    name: str
    dtypes: Sequence[Any]
    plain: Callable[..., Any]
    torch: Callable[..., Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: Tolerance = EXACT
    differentiable: tuple[int, ...] = ()
    transformed: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        return functools.partial(getattr(elewise, self.name), **self.options)

    def draw(self, rng: np.random.Generator, shapes: Sequence[Any]) -> list[np.ndarray]:
        def one(shape: Any, dtype: Any, is_first: bool) -> np.ndarray:
            if dtype == _I8:
                return rng.integers(-3, 4, shape, _I8)
            x = rng.random(shape, _F32)
            return (8 * x - 4 if is_first else x + 0.125).astype(dtype)

        pairs = enumerate(zip(shapes, self.dtypes, strict=False))
        return [one(shape, dtype, i == 0) for i, (shape, dtype) in pairs]


def _int8(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *arrays: function(*arrays).astype(jnp.int8)


def _saturated(v: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(v), -128, 127).astype(jnp.int8)


def _torch_saturated(torch: Any, v: Any) -> Any:
    return v.round_().clamp_(-128, 127).to(torch.int8)


def _plain_dynamic_quant(x: jax.Array) -> Any:
    wide = x.astype(jnp.float32)
    peak = jnp.abs(wide).max(-1, keepdims=True)
    return _saturated(wide * jnp.where(peak > 1e-12, 127 / peak, 0)), peak[..., 0] / 127


def _torch_dynamic_quant(torch: Any, x: Any) -> Any:
    peak = x.abs().amax(-1, keepdim=True).float()
    return _torch_saturated(torch, x * torch.where(peak > 1e-12, 127 / peak, 0)), peak[..., 0] / 127


def _arithmetic(name: str, in_jnp: str, in_torch: str, inputs: int = 2, **options: Any) -> _Use:
    return _Use(
        name,
        [_F32] * inputs,
        getattr(jnp, in_jnp),
        lambda torch, *x: getattr(torch, in_torch)(*x),
        differentiable=tuple(range(inputs)),
        **options,
    )


def _truth(name: str, dtypes: Sequence[Any], in_torch: str | None = None, **options: Any) -> _Use:
    def torch_call(torch: Any, *x: Any) -> Any:
        return getattr(torch, in_torch or name)(*x).view(torch.int8)

    return _Use(name, dtypes, _int8(getattr(jnp, name)), torch_call, **options)


_USES = [
    _Use("cast", [_F32], lambda x: x.astype(_F16), lambda torch, x: x.half(), differentiable=(0,)),
    _Use(
        "muls",
        [_F32],
        lambda x: x * 0.3,
        lambda torch, x: x * 0.3,
        {"var_attr": 0.3},
        differentiable=(0,),
    ),
    _arithmetic("neg", "negative", "neg", 1),
    _arithmetic("tanh", "tanh", "tanh", 1, tolerance=Tolerance(ulps=8)),
    _arithmetic("add", "add", "add"),
    _arithmetic("sub", "subtract", "sub"),
    _arithmetic("mul", "multiply", "mul", transformed=True),
    # A GPU's or TPU's division may be 2 ULP off, in XLA or in the kernel.
    _arithmetic("realdiv", "divide", "div", tolerance=Tolerance(ulps=4)),
    _truth("less", [_F32] * 2),
    _truth("greater", [_F32] * 2),
    _truth("equal", [_F32] * 2, "eq"),
    _truth("logical_not", [_I8]),
    _truth("logical_and", [_I8] * 2),
    _truth("logical_or", [_I8] * 2),
    _Use(
        "quant",
        [_F16],
        lambda x: _saturated(x * 37.5 + 3),
        lambda torch, x: _torch_saturated(torch, x * 37.5 + 3),
        {"input_scale": 37.5, "input_offset": 3},
    ),
    _Use(
        "quant_per_channel",
        [_F16, _F16, _I8],
        lambda x, scale, offset: _saturated(x / scale + offset),
        lambda torch, x, scale, offset: _torch_saturated(torch, x / scale + offset),
        transformed=True,
    ),
    _Use(
        "dequant_per_channel",
        [_I8, _F16, _I8],
        lambda q, scale, offset: (q.astype(_F16) - offset) * scale,
        lambda torch, q, scale, offset: (q.half() - offset) * scale,
    ),
    _Use(
        "dynamic_quant",
        [_F16],
        _plain_dynamic_quant,
        _torch_dynamic_quant,
        transformed=True,
    ),
]


def _case(use: _Use, label: str, shapes: Sequence[Any]) -> Case:
    return Case(
        f"{np.dtype(use.dtypes[0])}{list(shapes[0])}{label}",
        use.function,
        functools.partial(use.draw, shapes=shapes),
        tolerance=use.tolerance,
        differentiable=use.differentiable,
        gradient_tolerance=Tolerance(ulps=8, absolute=1e-4),  # sums over broadcast axes
        transformed=use.transformed,
    )


def _workload(use: _Use, log_size: int) -> Workload:
    side = 2 ** (log_size // 2)
    others = (side,) if len(use.dtypes) == 3 else (side, side)
    shapes = [(side, side), others, others][: len(use.dtypes)]
    types = list(map(jax.ShapeDtypeStruct, shapes, use.dtypes))
    arrays = jax.tree.leaves((types, jax.eval_shape(use.plain, *types)))

    def make(rng: np.random.Generator, scale: int) -> Any:
        scaled = [(scale * shape[0], shape[1]) if len(shape) == 2 else shape for shape in shapes]
        return rotating(
            lambda: use.draw(rng, scaled), scale * sum(x.size * x.dtype.itemsize for x in types)
        )

    return Workload(
        f"{use.name}, 2^{log_size} {np.dtype(use.dtypes[0])}",
        make,
        use.function,
        use.plain,
        use.torch,
        sum(x.size * x.dtype.itemsize for x in arrays),
        tolerance=use.tolerance,
        headline=use.name == "dynamic_quant" and log_size == 24,
        tuned=use.name == "dynamic_quant" and log_size >= 24,
    )


def _suite(use: _Use) -> Suite:
    other = (70,) if len(use.dtypes) == 3 else (2, 1, 70)
    cases = [_case(use, ", broadcast" * (len(use.dtypes) > 1), [(2, 6, 70), other, other])]
    if use.name == "dynamic_quant":
        both = dataclasses.replace(
            use, dtypes=[jnp.bfloat16], options={"asymmetric": True}, transformed=False
        )
        cases.append(_case(both, ", asymmetric", [(33, 1100)]))
    sizes = (20, 24, 26) if use.name == "dynamic_quant" else (20, 24)
    small = use.draw(np.random.default_rng(0), [(4, 64), (64,), (64,)])
    eager = {f"eager {use.name}, 256 elements": eager_call(use.function, *small)}
    return Suite(use.name, cases, [_workload(use, log_size) for log_size in sizes], eager)


SUITES = list(map(_suite, _USES))
