"""The implementations of the cache write.

Operands: the cache, in uint8 or an FP8 dtype, and its scales, both [slots, columns] or upstream's
[blocks, size, 1, columns]; at least one key [T, d]; int32 slots [T], outside the cache for a token
that is skipped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend, Operator, TuningKey
from jax_ascend_ops.indexer.quantiser import MX_GROUP, Quantiser
from jax_ascend_ops.pallas.cache_write import cpu as cpu_cache
from jax_ascend_ops.pallas.cache_write import gpu as gpu_cache
from jax_ascend_ops.pallas.cache_write import tiling as cache_tiling
from jax_ascend_ops.pallas.cache_write import tpu as tpu_cache

_MOST_FOLDED_GROUPS = 8


def as_bytes(stored: jax.Array) -> jax.Array:
    """An FP8, FP4 or E8M0 array as uint8, two FP4 to a byte. float32 stays as it is."""
    if stored.dtype == jnp.float4_e2m1fn:
        stored = stored.reshape(*stored.shape[:-1], stored.shape[-1] // 2, 2)
    return stored if stored.dtype == jnp.float32 else lax.bitcast_convert_type(stored, jnp.uint8)


def from_bytes(stored: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `as_bytes(like)`."""
    return lax.bitcast_convert_type(stored, like.dtype).reshape(like.shape)


def _quantise(x: jax.Array, quantiser: Quantiser, pack_apart: bool) -> tuple[jax.Array, jax.Array]:
    """Cache bytes and scales of each token."""
    quantiser = dataclasses.replace(quantiser, source=x.dtype)
    tokens, width = x.shape
    groups = x.astype(jnp.float32).reshape(tokens, width // MX_GROUP, MX_GROUP)
    if quantiser.group is None and width <= _MOST_FOLDED_GROUPS * MX_GROUP:
        # Elementwise first: a reduction along the vector lanes costs a CPU three times as much.
        strips = (x[:, k : k + MX_GROUP].astype(jnp.float32) for k in range(0, width, MX_GROUP))
        peaks = functools.reduce(jnp.maximum, map(quantiser.magnitude_bits, strips)).max(
            1, keepdims=True
        )
    else:
        # In groups even for one scale a row: XLA's CPU fuses a reduction only up to 32 elements.
        peaks = quantiser.magnitude_bits(groups).max(2)
        if quantiser.group is None:
            peaks = lax.optimization_barrier(peaks).max(1, keepdims=True)
    scales, factors = quantiser.scale_and_factor(peaks)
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


@dataclasses.dataclass(frozen=True)
class _SeparatePacking:
    """The XLA path's tiling for 4-bit codes on a CPU. All other cases have None."""

    def __repr__(self) -> str:
        return "nibbles packed in a pass of their own"


def _write(
    tiling: _SeparatePacking | None,
    cache: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    *,
    quantiser: Quantiser,
) -> tuple[jax.Array, jax.Array]:
    codes, new_scales = _quantise(x, quantiser, pack_apart=tiling is not None)
    if quantiser.writes_scales:
        scales = _scatter(scales, slots, new_scales)
    return _scatter(cache, slots, codes), scales


def _plan_xla(device: Device, *operands: Any, quantiser: Quantiser) -> _SeparatePacking | None:
    return _SeparatePacking() if device.platform == "cpu" and quantiser.per_byte == 2 else None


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


def _on_bytes(write: Callable[..., Any]) -> Callable[..., Any]:
    """For a `write` that takes FP8 and E8M0 arrays as uint8. XLA's CPU copies them to convert."""

    def typed_write(tiling: Any, cache: Any, scales: Any, *tokens: Any, **named: Any) -> Any:
        written = write(tiling, as_bytes(cache), as_bytes(scales), *tokens, **named)
        return tuple(map(from_bytes, written, (cache, scales)))

    return typed_write


def _plan_cpu(
    device: Device,
    cache: Any,
    scales: Any,
    x: Any,
    slots: Any,
    *,
    quantiser: Quantiser,
    **knobs: Any,
) -> cache_tiling.CpuWriteTiling:
    return cache_tiling.cpu_write(math.prod(cache.shape[:-1]), x.shape, **knobs)


def _run_cpu(
    tiling: cache_tiling.CpuWriteTiling,
    cache: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    *,
    quantiser: Quantiser,
) -> tuple[jax.Array, jax.Array]:
    cache, new_scales = cpu_cache.write_rows(
        dataclasses.replace(quantiser, source=x.dtype),
        tiling,
        cache,
        scales if quantiser.writes_scales else None,
        x,
        slots,
        per_byte=quantiser.per_byte,
    )
    return cache, new_scales if quantiser.writes_scales else scales


def _accelerator_kernel(make_tiling: Any, write_rows: Any, sweep: Any) -> Backend:
    run = _on_bytes(functools.partial(_run_kernel, write_rows))
    return Backend(functools.partial(_plan_kernel, make_tiling), run, sweep)


WRITE = Operator(
    name="indexer_quant_cache",
    result_types=lambda cache, scales, *_, **__: (cache, scales),
    reference=functools.partial(_on_bytes(_write), None),
    xla=Backend(_plan_xla, _on_bytes(_write)),
    kernels={
        "cpu": Backend(_plan_cpu, _run_cpu, cache_tiling.CPU_SWEEP),
        "cuda": _accelerator_kernel(
            cache_tiling.gpu_cache, gpu_cache.write_rows, cache_tiling.GPU_SWEEP
        ),
        "tpu": _accelerator_kernel(
            cache_tiling.tpu_cache, tpu_cache.write_rows, cache_tiling.TPU_SWEEP
        ),
    },
    tuning_key=TuningKey(byte_operands=2),
)
