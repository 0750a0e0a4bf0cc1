"""The implementations of sin and cos."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.core.reductions import any_by_rows
from jax_ascend_ops.elewise import _trig
from jax_ascend_ops.pallas import tiling as tilings
from jax_ascend_ops.pallas.arithmetic import Pointwise
from jax_ascend_ops.pallas.gpu import map as gpu_map
from jax_ascend_ops.pallas.tpu import map as tpu_map


def _widened(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return function(x.astype(floats.accumulator_dtype(x.dtype))).astype(x.dtype)


def _sin_reference(x: jax.Array) -> jax.Array:
    # The sine of a subnormal is itself, which not every platform's own function keeps.
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, x, _widened(jnp.sin, x))


def _plan_xla(device: Device, x: Any, **knobs: Any) -> str:
    if x.dtype == jnp.float64 or device.platform not in ("cpu", "tpu"):
        return "native"  # a GPU's own function is accurate, and fuses
    return "polynomial" if device.platform == "cpu" else "branch-free polynomial"


def _any_unusual(function: Pointwise, x: jax.Array) -> jax.Array:
    """Whether any element needs the long reduction, on a CPU."""
    if not is_static(*x.shape):
        return function.is_unusual(x).any()

    def search() -> jax.Array:
        flat = x.reshape(-1)
        return any_by_rows(lambda start, stop: function.is_unusual(flat[start:stop]), x.size)

    if x.dtype != jnp.float32 or x.size < 2**16:
        return search()
    # The sum of squares costs half as much as the search, and clears most arrays by itself.
    cleared = jnp.tensordot(x, x, x.ndim) < (_trig.HUGE / 2) ** 2
    return lax.cond(cleared, lambda: jnp.bool_(False), search)


def _sine_operator(
    name: str, quarter_turns: int, reference: Callable[[jax.Array], jax.Array]
) -> Operator:
    function = _trig.sine(quarter_turns)

    def xla(form: str, x: jax.Array) -> jax.Array:
        if form == "native":
            return reference(x)
        if form == "polynomial":
            return lax.cond(_any_unusual(function, x), function.general, function.usual, x)
        return function.general(x)

    return Operator(
        name=name,
        result_types=lambda x: x,
        reference=reference,
        xla=Backend(_plan_xla, xla),
        kernels={
            "cuda": Backend(
                lambda device, x, **knobs: tilings.gpu_map(x.size, x.dtype, **knobs),
                functools.partial(gpu_map.map_tiles, function),
            ),
            "tpu": Backend(
                lambda device, x, **knobs: tilings.tpu_stream(x.shape, x.dtype, **knobs),
                functools.partial(tpu_map.map_tiles, function),
            ),
        },
        prefer_xla="XLA fuses it with its neighbours, and the kernel has not been measured faster",
        fold_batch=lambda compute, operands, batched: compute(*operands),
    )


SIN = _sine_operator("sin", 0, _sin_reference)
COS = _sine_operator("cos", 1, functools.partial(_widened, jnp.cos))
