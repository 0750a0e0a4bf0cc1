"""The implementations of the cache write.

Operands: the cache as uint8 and its scales, both [slots, columns] or upstream's [blocks, size, 1,
columns]; keys [T, d]; int32 slots [T], negative or past the end for a token that is skipped.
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
from jax_ascend_ops.core.inputs import is_empty
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.indexer.quantiser import MX_GROUP, Quantiser
from jax_ascend_ops.pallas import cache_tiling
from jax_ascend_ops.pallas.gpu import cache as gpu_cache
from jax_ascend_ops.pallas.tpu import cache as tpu_cache


def _quantise(x: jax.Array, quantiser: Quantiser, settle: Callable[[Any], Any]) -> Any:
    """Cache bytes and scales of each token. `settle` marks what is worth keeping in memory."""
    quantiser = dataclasses.replace(quantiser, source=x.dtype)
    tokens, width = x.shape

    def widened() -> jax.Array:
        return settle(x).astype(jnp.float32).reshape(tokens, width // MX_GROUP, MX_GROUP)

    # In two steps, since XLA's CPU fuses a reduction with its producer only up to 32 elements.
    peaks = settle(quantiser.measure(widened()).max(2))
    if quantiser.group is None:
        peaks = peaks.max(1, keepdims=True)
    scales, factors = settle(quantiser.scale(peaks))
    codes = quantiser.codes(widened(), factors[:, :, None]).astype(jnp.uint8).reshape(x.shape)
    if quantiser.per_byte == 2:
        pairs = floats.from_bits(settle(codes).reshape(tokens, width // 2, 2), jnp.uint16)
        codes = (pairs | (pairs >> 4)).astype(jnp.uint8)
    return codes, scales.astype(jnp.uint8) if quantiser.group else floats.from_bits(
        scales, jnp.float32
    )


def _scatter(stored: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    """Indexed in the array's own shape: a reshape around the scatter would copy it."""
    places: tuple[Any, ...] = (slots,)
    if stored.ndim == 4:
        places = (slots // stored.shape[1], slots % stored.shape[1], 0)
    whole = stored.at[(*places, slice(rows.shape[1]))]
    return whole.set(rows, mode="drop", wrap_negative_indices=False)


def _write(
    settle: Callable[[Any], Any],
    cache: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    *,
    quantiser: Quantiser,
) -> tuple[jax.Array, jax.Array]:
    if is_empty(x.shape[0], *cache.shape):
        return cache, scales
    codes, new_scales = _quantise(x, quantiser, settle)
    if quantiser.writes_scales:
        scales = _scatter(scales, slots, new_scales)
    return _scatter(cache, slots, settle(codes)), scales


def _plan_xla(device: Device, *operands: Any, **attributes: Any) -> str:
    return "in passes" if device.platform == "cpu" else "fused"


def _xla(form: str, *operands: Any, quantiser: Quantiser) -> Any:
    # Fused into the scatter, the quantiser would run on one CPU thread and not be vectorised.
    settle = lax.optimization_barrier if form == "in passes" else _as_it_is
    return _write(settle, *operands, quantiser=quantiser)


def _as_it_is(x: Any) -> Any:
    return x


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
    reference=functools.partial(_write, _as_it_is),
    xla=Backend(_plan_xla, _xla),
    kernels={
        platform: Backend(
            functools.partial(_plan_kernel, make_tiling), functools.partial(_run_kernel, write_rows)
        )
        for platform, make_tiling, write_rows in (
            ("cuda", cache_tiling.gpu_cache, gpu_cache.write_rows),
            ("tpu", cache_tiling.tpu_cache, tpu_cache.write_rows),
        )
    },
)
