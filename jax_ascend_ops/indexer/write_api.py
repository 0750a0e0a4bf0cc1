"""`indexer_quant_cache`, and the jitted write that `IndexerCache` shares with it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.indexing import saturate_to_int32
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.indexer import checks, shape_rule
from jax_ascend_ops.indexer.quantiser import Quantiser
from jax_ascend_ops.indexer.writer import WRITE, as_bytes, from_bytes


@with_shape_rule(shape_rule.write)
def indexer_quant_cache(
    cache: Any,
    cache_scale: Any,
    x: Any,
    slot_mapping: Any,
    *,
    quant_mode: int | str = 1,
    round_scale: bool = True,
    x_scale: float = 1.0,
    element_format: str | None = None,
    donate: bool = False,
    implementation: ImplementationName | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Quantises each key and stores it in its slot of a paged cache (CANN's IndexerQuantCache).

    Slot n is row `n % size` of block `n // size`. Every bit that no token covers is kept.

    Args:
        cache: [blocks, size, 1, W] with W at least d; FP8, FP4, or uint8 holding their bytes. On a
            CPU, FP4 is updated in place only as uint8.
        cache_scale: [blocks, size, 1, columns]: float32 in modes 1 and 2; in modes 0 and 3 at
            least d / 32 columns of E8M0, as float8_e8m0fnu or uint8.
        x: [..., d] in float16, bfloat16 or float32; d is a multiple of 32, up to 8192.
        slot_mapping: Integers of shape `x.shape[:-1]`. A negative slot skips its token.
        quant_mode: 0 or "mxfp8", a scale for 32 elements; 1 or "fp8", a scale for each row;
            2 or "hifloat8", the fixed factor `x_scale`; 3 or "mxfp4".
        round_scale: In mode 1, round each scale up to a power of two.
        x_scale: In mode 2, what x is multiplied by.
        element_format: What a uint8 cache holds: "e4m3", "e5m2", "hifloat8", "e2m1" or "e1m2". By
            default "e4m3" in mode 0, "hifloat8" in mode 2 and "e2m1" in mode 3; mode 1 needs it.
        donate: Update in place, which deletes the two arrays given. Under your own `jit`, donate
            them there instead.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        The new `(cache, cache_scale)`. They have no gradient.

    Raises:
        TypeError, ValueError: For a wrong argument, or a concrete slot that is past the end or
            given twice. Under a trace the first is skipped and the second has unspecified contents.
    """
    cache, scales = inputs.as_array("cache", cache), inputs.as_array("cache_scale", cache_scale)
    quantiser = checks.check_quantiser(
        quant_mode, element_format, round_scale, x_scale, cache.dtype
    )
    x = checks.check_keys(x)
    checks.check_arrays(cache, scales, quantiser, x.shape[-1])
    return write(cache, scales, x, slot_mapping, quantiser, donate, implementation)


def write(
    cache: Any, scales: Any, x: Any, slots: Any, quantiser: Quantiser, donate: Any, name: Any
) -> tuple[jax.Array, jax.Array]:
    """Checks the remaining arguments, and writes."""
    slots = checks.check_slot_mapping(slots, x, math.prod(cache.shape[:-1]))
    function = _write_in_place if inputs.as_flag("donate", donate) else _write_a_copy
    return function(cache, scales, x, slots, quantiser=quantiser, request=Request.of(name))


@jax.custom_jvp
def _without_gradient(x: jax.Array) -> jax.Array:
    return x


@_without_gradient.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "indexer_quant_cache has no gradient, as it rounds to codes; pass jax.lax.stop_gradient(x)"
    )


def _write(*operands: jax.Array, quantiser: Quantiser, request: Request) -> Any:
    def write(cache: Any, scales: Any, x: Any, slots: Any) -> Any:
        if inputs.is_empty(*slots.shape, *cache.shape):
            return cache, scales
        keys, slots = (
            _without_gradient(x).reshape(slots.size, x.shape[-1]),
            saturate_to_int32(slots).ravel(),
        )
        # FP8 keeps its dtype, as converting it to bytes would copy the cache on a CPU.
        stored = as_bytes(cache) if cache.dtype == jnp.float4_e2m1fn else cache
        operands = stored, _without_gradient(scales), keys, slots
        written, scales = compute(WRITE, request, *operands, quantiser=quantiser)
        return from_bytes(written, cache), scales

    specs = tuple(PartitionSpec(*meshes.spec_of(stored)) for stored in operands[:2])
    return meshes.with_auto_axes(write, specs, *operands)


_write_a_copy = jax.jit(_write, static_argnames=("quantiser", "request"))
_write_in_place = jax.jit(_write, static_argnames=("quantiser", "request"), donate_argnums=(0, 1))
