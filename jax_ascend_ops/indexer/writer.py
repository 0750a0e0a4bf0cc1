"""The implementations of the cache write.

Operands: the cache as uint8 and its scales, both [slots, columns] or upstream's [blocks, size, 1,
columns]; at least one key [T, d]; int32 slots [T], outside the cache for a token that is skipped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.cpu_runtime import fits_one_kernel, run_on_cpu
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, take
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.indexer.quantiser import MX_GROUP, Quantiser
from jax_ascend_ops.pallas import cache_tiling
from jax_ascend_ops.pallas.gpu import cache as gpu_cache
from jax_ascend_ops.pallas.tpu import cache as tpu_cache

_ONE_KERNEL_ELEMENTS = 2**15
_MOST_FOLDED_GROUPS = 8


def _quantise(x: jax.Array, quantiser: Quantiser, pack_apart: bool) -> tuple[jax.Array, jax.Array]:
    """Cache bytes and scales of each token."""
    quantiser = dataclasses.replace(quantiser, source=x.dtype)
    tokens, width = x.shape
    groups = x.astype(jnp.float32).reshape(tokens, width // MX_GROUP, MX_GROUP)
    if quantiser.group is None and width <= _MOST_FOLDED_GROUPS * MX_GROUP:
        # Elementwise first: a reduction along the vector lanes costs a CPU three times as much.
        strips = (x[:, k : k + MX_GROUP].astype(jnp.float32) for k in range(0, width, MX_GROUP))
        peaks = functools.reduce(jnp.maximum, map(quantiser.measure, strips)).max(1, keepdims=True)
    else:
        # In groups even for one scale a row: XLA's CPU fuses a reduction only up to 32 elements.
        peaks = quantiser.measure(groups).max(2)
        if quantiser.group is None:
            peaks = lax.optimization_barrier(peaks).max(1, keepdims=True)
    scales, factors = quantiser.scale(peaks)
    codes = quantiser.codes(groups, factors[:, :, None]).astype(jnp.uint8).reshape(x.shape)
    if pack_apart:
        # Fused with the packing, the encoder does not vectorise in jax 0.10, whose CPU also fuses
        # across an optimization_barrier. A branch that is always taken keeps them apart.
        codes = lax.cond(peaks[0, 0] >= 0, _pack_nibbles, lambda codes: codes[:, ::2], codes)
    elif quantiser.per_byte == 2:
        codes = _pack_nibbles(codes)
    stored = scales.astype(jnp.uint8) if quantiser.group else floats.from_bits(scales, jnp.float32)
    return codes, stored


def _pack_nibbles(codes: jax.Array) -> jax.Array:
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def _scatter(stored: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    """Indexed in the array's own shape: a reshape around the scatter would copy it."""
    places: tuple[Any, ...] = (slots,)
    if stored.ndim == 4:
        places = (slots // stored.shape[1], slots % stored.shape[1], 0)
    whole = stored.at[(*places, slice(rows.shape[1]))]
    return whole.set(rows, mode="drop", wrap_negative_indices=False)


def _store_in_turn(stored: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    """`_scatter` as a loop, which can be part of one kernel."""
    count, leading = math.prod(stored.shape[:-1]), (1,) * (stored.ndim - 1)

    def store(token: jax.Array, stored: jax.Array) -> jax.Array:
        slot, row, zero = take(slots, token), take(rows, token).reshape(*leading, -1), int32(0)
        corner = [slot, zero]
        if stored.ndim == 4:
            size = int32(stored.shape[1])
            corner = [lax.div(slot, size), lax.rem(slot, size), zero, zero]
        old = lax.dynamic_slice(stored, corner, row.shape, allow_negative_indices=False)
        row = jnp.where((slot >= 0) & (slot < count), row, old)
        return lax.dynamic_update_slice(stored, row, corner, allow_negative_indices=False)

    return lax.fori_loop(int32(0), int32(slots.size), store, stored)


class _Form(NamedTuple):
    pack_apart: bool = False
    one_kernel: bool = False

    def __repr__(self) -> str:
        return "one kernel" if self.one_kernel else "nibbles packed in a pass of their own"


def _write(form: _Form | None, *operands: jax.Array, quantiser: Quantiser) -> Any:
    pack_apart, one_kernel = form or _Form()
    store = _store_in_turn if one_kernel else _scatter

    def write(cache: jax.Array, scales: jax.Array, x: jax.Array, slots: jax.Array) -> Any:
        codes, new_scales = _quantise(x, quantiser, pack_apart)
        if quantiser.writes_scales:
            scales = store(scales, slots, new_scales)
        return store(cache, slots, codes), scales

    return run_on_cpu(write, *operands, one_kernel=one_kernel)


def _plan_xla(
    device: Device, cache: Any, scales: Any, x: Any, slots: Any, *, quantiser: Quantiser
) -> _Form | None:
    small = is_static(*cache.shape) and fits_one_kernel(device, x.size, _ONE_KERNEL_ELEMENTS)
    form = _Form(device.platform == "cpu" and quantiser.per_byte == 2, small)
    return form if any(form) else None


def _plan_kernel(
    make_tiling: Callable[..., Any],
    device: Device,
    cache: Any,
    scales: Any,
    x: Any,
    slots: Any,
    *,
    quantiser: Quantiser,
    **knobs: Any,
) -> Any:
    return make_tiling(cache.shape, x.shape, x.dtype, quantiser.per_byte, **knobs)


def _run_kernel(
    write_rows: Callable[..., Any],
    tiling: Any,
    cache: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    *,
    quantiser: Quantiser,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    count = math.prod(cache.shape[:-1])
    # Neither compiler can pair neighbouring elements, so they arrive in separate arrays.
    planes = [x[:, k :: quantiser.per_byte] for k in range(quantiser.per_byte)]
    written = write_rows(
        dataclasses.replace(quantiser, source=x.dtype),
        tiling,
        cache.reshape(count, -1),
        scales.reshape(count, -1) if quantiser.writes_scales else None,
        planes,
        slots,
        interpret=interpret,
    )
    new_scales = written[1].reshape(scales.shape) if quantiser.writes_scales else scales
    return written[0].reshape(cache.shape), new_scales


WRITE = Operator(
    name="indexer_quant_cache",
    result_types=lambda cache, scales, *_, **__: (cache, scales),
    reference=functools.partial(_write, None),
    xla=Backend(_plan_xla, _write),
    kernels={
        platform: Backend(
            functools.partial(_plan_kernel, make_tiling),
            functools.partial(_run_kernel, write_rows),
            sweep,
        )
        for platform, make_tiling, write_rows, sweep in (
            ("cuda", cache_tiling.gpu_cache, gpu_cache.write_rows, cache_tiling.GPU_SWEEP),
            ("tpu", cache_tiling.tpu_cache, tpu_cache.write_rows, cache_tiling.TPU_SWEEP),
        )
    },
)
