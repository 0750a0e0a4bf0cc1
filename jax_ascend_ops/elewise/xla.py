"""The XLA paths of sin, cos and `dynamic_quant`. The other functions just apply their formula."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import casts, floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.reductions import any_by_rows, max_of_rows
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.elewise import trig
from jax_ascend_ops.elewise.quantisers import DynamicQuantiser
from jax_ascend_ops.pallas.map.arithmetic import Shortcut
from jax_ascend_ops.pallas.tiling import Tiling

_DIRECT_SEARCH_ELEMENTS = 2**16  # Up to this size, checking the norm first saves nothing.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class XlaSineTiling(Tiling):
    """How XLA computes sin or cos.

    Attributes:
        strategy: "native" calls the platform's own function, and "polynomial" the one in `trig`.
        huge_angle_search: For the polynomial, how x is searched for angles that need the slow
            range reduction, which is skipped if there are none. "flattened" is the faster, but it
            needs static shapes and would move a sharded array between devices. With None there is
            no branch, and every element gets both reductions.
        tiny_angles: "copied" if the native sine's result is replaced by the bits of x wherever
            sin x rounds to x. On a CPU, XLA would flush subnormals otherwise.
    """

    strategy: Literal["native", "polynomial"]
    huge_angle_search: Literal["flattened", "in_place"] | None = None
    tiny_angles: Literal["copied"] | None = None


def sine(quarter_turns: trig.QuarterTurns) -> Backend:
    """The XLA path of sin(x + quarter_turns · π/2)."""
    native = _native_cos if quarter_turns else _native_sin
    general = functools.partial(trig.sine, quarter_turns=quarter_turns)
    shortcut = trig.shortcut(quarter_turns)

    def make_tiling(device: Device, x: ArrayType, **_: object) -> XlaSineTiling:
        if x.dtype == jnp.float64 or device.platform not in ("cpu", "tpu"):
            # A GPU's own function is accurate, and XLA fuses it. The polynomial is for float32.
            return XlaSineTiling(strategy="native")
        if device.platform == "tpu":
            return XlaSineTiling(strategy="polynomial")
        # From jax 0.12.1 the CPU's own function vectorises. An export may run on an older jax.
        if jax.__version_info__ >= (0, 12, 1) and not device.exported:
            return XlaSineTiling(strategy="native", tiny_angles=None if quarter_turns else "copied")
        can_flatten = is_static(*x.shape) and not device.partitioned
        return XlaSineTiling(
            strategy="polynomial", huge_angle_search="flattened" if can_flatten else "in_place"
        )

    def run(tiling: XlaSineTiling, x: jax.Array, *, dtype: np.dtype) -> jax.Array:
        if tiling.strategy == "native":
            if tiling.tiny_angles is None:
                return native(x).astype(dtype)
            x_bits, y_bits = floats.to_bits(x), floats.to_bits(native(x).astype(dtype))
            return floats.from_bits(jnp.where(trig.is_tiny(x), x_bits, y_bits), dtype)
        if tiling.huge_angle_search is None:
            return general(x)
        has_huge = _has_huge_angle(shortcut, x, flatten=tiling.huge_angle_search == "flattened")
        return lax.cond(has_huge, general, shortcut.function, x)

    return Backend(make_tiling, run)


def _native_sin(x: jax.Array) -> jax.Array:
    # The sine of a subnormal is that subnormal, but some platforms' own function flushes it to 0.
    is_subnormal = jnp.abs(x) < jnp.finfo(x.dtype).tiny
    return jnp.where(is_subnormal, x, jnp.sin(casts.widen(x)).astype(x.dtype))


def _native_cos(x: jax.Array) -> jax.Array:
    return jnp.cos(casts.widen(x))


def _has_huge_angle(shortcut: Shortcut, x: jax.Array, *, flatten: bool) -> jax.Array:
    """Whether any element needs the slow range reduction. It is written for XLA's CPU backend."""

    def search() -> jax.Array:
        if not flatten:
            return shortcut.needs_general(x).any()
        flat = x.reshape(-1)
        return any_by_rows(lambda start, stop: shortcut.needs_general(flat[start:stop]), x.size)

    if x.dtype != jnp.float32 or (is_static(x.size) and x.size <= _DIRECT_SEARCH_ELEMENTS):
        return search()
    # A small norm rules out huge elements. It costs half as much as the search, and most arrays
    # have one.
    has_small_norm = jnp.tensordot(x, x, x.ndim) < (trig.HUGE / 2) ** 2
    return lax.cond(has_small_norm, lambda: jnp.bool_(False), search)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class XlaDynamicQuantTiling(Tiling):
    """How XLA finds the maxima of each row.

    Attributes:
        strategy: "float_max" reduces the values as float32. "integer_max" reduces their sort keys,
            because on a CPU XLA would first write a float32 copy of 16-bit rows to memory.
        quotients: "corrected" on a GPU, whose own division is approximate.
    """

    strategy: Literal["float_max", "integer_max"]
    quotients: Literal["corrected"] | None = None


def _dynamic_quant_tiling(device: Device, x: ArrayType, **_: object) -> XlaDynamicQuantTiling:
    use_keys = device.platform == "cpu" and x.dtype.itemsize == 2 and is_static(x.shape[-1])
    return XlaDynamicQuantTiling(
        strategy="integer_max" if use_keys else "float_max",
        quotients="corrected" if device.platform == "cuda" else None,
    )


def _dynamic_quant(
    tiling: XlaDynamicQuantTiling, x: jax.Array, *, asymmetric: bool
) -> tuple[jax.Array, ...]:
    quantiser = DynamicQuantiser(asymmetric, on_gpu=tiling.quotients == "corrected")
    if tiling.strategy == "integer_max":
        parameters = quantiser.parameters(x.dtype, *map(max_of_rows, quantiser.sort_keys(x)))
    else:
        parameters = quantiser.parameters_from_floats(*_float_maxima(x, asymmetric))
    codes = quantiser.codes(x, *(each[..., None] for each in parameters.coefficients))
    return codes, *parameters.stored


def _float_maxima(x: jax.Array, asymmetric: bool) -> list[jax.Array]:
    """Each row's max |x|, or its max x and max -x. They are NaN if the row holds one."""
    x = x.astype(jnp.float32)
    maxima = (x.max(-1), (-x).max(-1)) if asymmetric else (jnp.abs(x).max(-1),)
    # On a CPU, XLA's maximum may drop a NaN. A sum of squares keeps it, and makes no new one.
    has_nan = jnp.isnan((x * x).sum(-1))
    return [jnp.where(has_nan, np.nan, each) for each in maxima]


DYNAMIC_QUANT = Backend(_dynamic_quant_tiling, _dynamic_quant)
