"""Check cases and benchmark workloads of the Elewise functions other than sin and cos."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops import elewise
from jax_ascend_ops.core.types import PyTree, Shape
from jax_ascend_ops.harness.suite import Case, InputSets, Suite, Workload, eager_call, rotating
from jax_ascend_ops.testing.comparison import EXACT, Tolerance

if TYPE_CHECKING:
    from torch import Tensor

_F32, _F16, _I8 = np.float32, np.float16, np.int8


@dataclasses.dataclass(frozen=True)
class _Example:
    """A call of one Elewise function, with the baselines that it is timed against.

    Attributes:
        name: The function's.
        dtypes: Those of its arrays. Three mean x, and a scale and an offset for each channel.
        plain: The same work in jnp.
        torch: `(torch, *tensors)`, the same work in PyTorch.
        options: Its other arguments.
    """

    name: str
    dtypes: Sequence[DTypeLike]
    plain: Callable[..., PyTree]
    torch: Callable[..., object]
    options: dict[str, object] = dataclasses.field(default_factory=dict)
    tolerance: Tolerance = EXACT
    differentiable: tuple[int, ...] = ()
    transformed: bool = False

    @property
    def function(self) -> Callable[..., PyTree]:
        return functools.partial(getattr(elewise, self.name), **self.options)

    @property
    def is_per_channel(self) -> bool:
        return len(self.dtypes) == 3

    def draw(self, rng: np.random.Generator, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Floats after the first array stay away from 0, because they may be divisors."""

        def one(shape: Shape, dtype: DTypeLike, is_first: bool) -> np.ndarray:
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


def _torch_saturated(torch: ModuleType, v: "Tensor") -> "Tensor":
    return v.round_().clamp_(-128, 127).to(torch.int8)


def _plain_dynamic_quant(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = x.astype(jnp.float32)
    largest = jnp.abs(wide).max(-1, keepdims=True)
    return _saturated(wide * jnp.where(largest > 1e-12, 127 / largest, 0)), largest[..., 0] / 127


def _torch_dynamic_quant(torch: ModuleType, x: "Tensor") -> tuple["Tensor", "Tensor"]:
    largest = x.abs().amax(-1, keepdim=True).float()
    return _torch_saturated(torch, x * torch.where(largest > 1e-12, 127 / largest, 0)), largest[
        ..., 0
    ] / 127


def _arithmetic(
    name: str,
    in_jnp: str,
    in_torch: str,
    inputs: int = 2,
    *,
    tolerance: Tolerance = EXACT,
    transformed: bool = False,
) -> _Example:
    return _Example(
        name,
        [_F32] * inputs,
        getattr(jnp, in_jnp),
        lambda torch, *x: getattr(torch, in_torch)(*x),
        differentiable=tuple(range(inputs)),
        tolerance=tolerance,
        transformed=transformed,
    )


def _predicate(name: str, dtypes: Sequence[DTypeLike], in_torch: str | None = None) -> _Example:
    def torch_call(torch: ModuleType, *x: "Tensor") -> "Tensor":
        return getattr(torch, in_torch or name)(*x).view(torch.int8)

    return _Example(name, dtypes, _int8(getattr(jnp, name)), torch_call)


_EXAMPLES = [
    _Example(
        "cast", [_F32], lambda x: x.astype(_F16), lambda torch, x: x.half(), differentiable=(0,)
    ),
    _Example(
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
    # A TPU's division may be 2 ULP off. Elsewhere `check` reports an error of 0.
    _arithmetic("realdiv", "divide", "div", tolerance=Tolerance(ulps=4)),
    _predicate("less", [_F32] * 2),
    _predicate("greater", [_F32] * 2),
    _predicate("equal", [_F32] * 2, "eq"),
    _predicate("logical_not", [_I8]),
    _predicate("logical_and", [_I8] * 2),
    _predicate("logical_or", [_I8] * 2),
    _Example(
        "quant",
        [_F16],
        lambda x: _saturated(x * 37.5 + 3),
        lambda torch, x: _torch_saturated(torch, x * 37.5 + 3),
        {"input_scale": 37.5, "input_offset": 3},
    ),
    _Example(
        "quant_per_channel",
        [_F16, _F16, _I8],
        lambda x, scale, offset: _saturated(x / scale + offset),
        lambda torch, x, scale, offset: _torch_saturated(torch, x / scale + offset),
        transformed=True,
    ),
    _Example(
        "dequant_per_channel",
        [_I8, _F16, _I8],
        lambda q, scale, offset: (q.astype(_F16) - offset) * scale,
        lambda torch, q, scale, offset: (q.half() - offset) * scale,
    ),
    _Example(
        "dynamic_quant",
        [_F16],
        _plain_dynamic_quant,
        _torch_dynamic_quant,
        transformed=True,
    ),
]


def _case(example: _Example, label: str, shapes: Sequence[Shape]) -> Case:
    return Case(
        f"{np.dtype(example.dtypes[0])}{list(shapes[0])}{label}",
        example.function,
        functools.partial(example.draw, shapes=shapes),
        tolerance=example.tolerance,
        differentiable=example.differentiable,
        gradient_tolerance=Tolerance(ulps=8, absolute=1e-4),  # It sums over broadcast axes.
        transformed=example.transformed,
    )


def _workload(example: _Example, log_size: int) -> Workload:
    # The arrays are square, and `scale` multiplies their rows.
    side = 2 ** (log_size // 2)
    others = (side,) if example.is_per_channel else (side, side)
    shapes = [(side, side), others, others][: len(example.dtypes)]
    types = list(map(jax.ShapeDtypeStruct, shapes, example.dtypes))
    arrays = jax.tree.leaves((types, jax.eval_shape(example.plain, *types)))

    def make(rng: np.random.Generator, scale: int) -> InputSets:
        scaled = [(scale * shape[0], shape[1]) if len(shape) == 2 else shape for shape in shapes]
        return rotating(
            lambda: example.draw(rng, scaled), scale * sum(x.size * x.dtype.itemsize for x in types)
        )

    return Workload(
        f"{example.name}, 2^{log_size} {np.dtype(example.dtypes[0])}",
        make,
        example.function,
        example.plain,
        example.torch,
        sum(x.size * x.dtype.itemsize for x in arrays),
        tolerance=example.tolerance,
        headline=example.name == "dynamic_quant" and log_size == 24,
        tuned=example.name == "dynamic_quant" and log_size >= 24,
    )


def _suite(example: _Example) -> Suite:
    other = (70,) if example.is_per_channel else (2, 1, 70)
    cases = [_case(example, ", broadcast" * (len(example.dtypes) > 1), [(2, 6, 70), other, other])]
    if example.name == "dynamic_quant":
        asymmetric = dataclasses.replace(
            example, dtypes=[jnp.bfloat16], options={"asymmetric": True}, transformed=False
        )
        cases.append(_case(asymmetric, ", asymmetric", [(33, 1100)]))
        # On a CPU, only float32 gets the XLA path's "float_max" strategy.
        cases.append(
            _case(dataclasses.replace(asymmetric, dtypes=[_F32]), ", asymmetric", [(5, 40)])
        )
    log_sizes = (20, 24, 26) if example.name == "dynamic_quant" else (20, 24)
    small = example.draw(np.random.default_rng(0), [(4, 64), (64,), (64,)])
    eager = {f"eager {example.name}, 256 elements": eager_call(example.function, *small)}
    return Suite(
        example.name, cases, [_workload(example, log_size) for log_size in log_sizes], eager
    )


SUITES = list(map(_suite, _EXAMPLES))
