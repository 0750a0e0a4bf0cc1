"""Checks of the cache functions' arguments, all made before anything is written or donated."""

import functools
import math
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.indexer.quantiser import MX_FP4, MX_FP8, MX_GROUP, ROW_SCALED, STATIC, Quantiser

MAX_HEAD_DIM = 8192
_MAX_SLOTS = 2**31 - 2
_MODE_NAMES = ("mxfp8", "fp8", "hifloat8", "mxfp4", "hifloat4")
_FORMATS_OF_MODE = {  # the default first
    MX_FP8: ("e4m3", "e5m2"),
    ROW_SCALED: ("e4m3", "e5m2", "hifloat8"),
    STATIC: ("hifloat8",),
    MX_FP4: ("e2m1", "e1m2"),
}
FP8_DTYPES = {"e4m3": np.dtype(jnp.float8_e4m3fn), "e5m2": np.dtype(jnp.float8_e5m2)}
_E8M0_DTYPES = np.dtype(np.uint8), np.dtype(jnp.float8_e8m0fnu)
_FORMAT_OF_DTYPE = {
    **{dtype: name for name, dtype in FP8_DTYPES.items()},
    np.dtype(jnp.float4_e2m1fn): "e2m1",
}

_quantiser = functools.lru_cache(Quantiser)  # so that jit finds the very same one again


def check_quantiser(
    quant_mode: Any, element_format: Any, round_scale: Any, x_scale: Any, cache_dtype: Any = None
) -> Quantiser:
    """The attributes as a record. Those that the mode does not use are ignored."""
    mode = _check_mode(quant_mode)
    allowed = _FORMATS_OF_MODE[mode]
    if cache_dtype is not None:
        element_format = _format_of_cache(mode, element_format, cache_dtype)
    if element_format is None:
        element_format = allowed[0]
    if element_format not in allowed:
        raise ValueError(
            f"element_format must be one of {', '.join(allowed)} in quant_mode {mode}; "
            f"got {element_format!r}"
        )
    rounds = mode != ROW_SCALED or inputs.as_flag("round_scale", round_scale)
    return _quantiser(
        mode, element_format, rounds, _check_x_scale(x_scale) if mode == STATIC else 1.0
    )


def _check_mode(quant_mode: Any) -> int:
    if isinstance(quant_mode, str):
        name = quant_mode.strip().lower()
        mode = _MODE_NAMES.index(name) if name in _MODE_NAMES else -1
    else:
        mode = inputs.as_integer("quant_mode", quant_mode)
    if mode == 4:
        raise ValueError(
            "quant_mode 4 (hifloat4) is not supported: it rests on an Ascend chip's reciprocal, "
            "so its bits cannot be reproduced"
        )
    if mode not in _FORMATS_OF_MODE:
        raise ValueError(
            f"quant_mode must be 0 to 3 or one of {', '.join(_MODE_NAMES[:4])}; got {quant_mode!r}"
        )
    return mode


def _format_of_cache(mode: int, element_format: Any, dtype: np.dtype) -> Any:
    if dtype == np.uint8 or (mode == STATIC and dtype in FP8_DTYPES.values()):  # mere bytes
        if mode == ROW_SCALED and element_format is None:
            raise ValueError(
                "a uint8 cache in quant_mode 1 needs element_format: 'e4m3', 'e5m2' or 'hifloat8'"
            )
        return element_format
    implied = _FORMAT_OF_DTYPE.get(dtype)
    if implied not in _FORMATS_OF_MODE[mode]:
        typed = [str(d) for d, name in _FORMAT_OF_DTYPE.items() if name in _FORMATS_OF_MODE[mode]]
        wanted = " or ".join(["uint8", *typed])
        raise TypeError(f"cache must be {wanted} in quant_mode {mode}; got {dtype}")
    if element_format not in (None, implied):
        raise ValueError(f"element_format is {element_format!r}, but the cache is {dtype}")
    return implied


def _check_x_scale(x_scale: Any) -> float:
    if not isinstance(x_scale, numbers.Real) and (inputs.is_traced(x_scale) or np.shape(x_scale)):
        raise TypeError(f"x_scale must be a number that is known at trace time; got {x_scale!r}")
    limits = np.finfo(np.float32)
    if not float(limits.tiny) <= abs(float(x_scale)) <= float(limits.max):
        raise ValueError(f"x_scale must be a finite, normal, non-zero float32; got {x_scale}")
    return float(np.float32(x_scale))


def check_head_dim(name: str, head_dim: Any) -> None:
    if not inputs.is_static(head_dim) or head_dim % MX_GROUP or not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"{name} must be a multiple of 32, from 32 to 8192; got {head_dim}")


def check_slot_count(count: Any) -> None:
    if inputs.is_static(count) and count > _MAX_SLOTS:
        raise ValueError(f"a cache must have fewer than 2^31 - 1 slots; got {count}")


def row_elements(cache: Array, quantiser: Quantiser) -> Any:
    """How many elements a row of upstream's cache holds."""
    return cache.shape[-1] * (quantiser.per_byte if cache.dtype == np.uint8 else 1)


def check_arrays(cache: Array, scales: Array, quantiser: Quantiser, head_dim: int | None) -> int:
    """Checks upstream's two arrays. Returns `head_dim`, which is the rows' width if not given."""
    for name, array in (("cache", cache), ("cache_scale", scales)):
        if array.ndim != 4 or array.shape[2] != 1:
            raise ValueError(f"{name} must have shape [blocks, size, 1, width]; got {array.shape}")
    if cache.shape[:2] != scales.shape[:2]:
        raise ValueError(
            f"cache and cache_scale must have the same blocks; got {cache.shape} and {scales.shape}"
        )
    check_slot_count(math.prod(cache.shape[:2]))
    wanted = _E8M0_DTYPES if quantiser.group else (np.dtype(np.float32),)
    if scales.dtype not in wanted and inputs.device_dtype(scales) not in wanted:
        raise TypeError(
            f"cache_scale must be {' or '.join(map(str, wanted))} in quant_mode {quantiser.mode}; "
            f"got {scales.dtype}"
        )
    width = row_elements(cache, quantiser)
    if head_dim is None:
        check_head_dim("the cache's width", head_dim := width)
    if width < head_dim or width % quantiser.per_byte:
        even = ", an even number of" if quantiser.per_byte == 2 else ""
        raise ValueError(f"cache rows must hold at least {head_dim}{even} elements; got {width}")
    if scales.shape[3] < (columns := quantiser.scale_columns(head_dim)):
        raise ValueError(f"cache_scale must have at least {columns} columns; got {scales.shape[3]}")
    return head_dim


def check_keys(x: Any) -> Array:
    x = inputs.as_array("x", x)
    if inputs.device_dtype(x) not in inputs.FLOAT_DTYPES[:3]:
        raise TypeError(f"x must be float16, bfloat16 or float32; got {x.dtype}")
    if x.ndim < 2:
        raise ValueError(f"x must have shape [..., tokens, d]; got {x.shape}")
    check_head_dim("the last extent of x", x.shape[-1])
    return x


def check_slots(name: str, slots: Any, count: Any, *, distinct: bool) -> Array:
    """Raises if the slots are concrete and one is past the end or, if `distinct`, given twice."""
    slots = inputs.as_integer_array(name, slots)
    values = inputs.concrete_values(slots)
    if values is None or values.size == 0:
        return slots
    ordered = values.flatten()
    ordered.sort()
    if (last := ordered.item(-1)) >= (count if inputs.is_static(count) else _MAX_SLOTS):
        raise ValueError(f"{name} holds slot {last}, past the end of a cache of {count} slots")
    if distinct and np.count_nonzero(repeats := ordered[1:] == ordered[:-1]):
        twice = ordered[1:][repeats & (ordered[1:] >= 0)]
        if twice.size:
            raise ValueError(f"{name} holds slot {twice[0]} more than once")
    return inputs.clip_before_narrowing(slots)


def check_slot_mapping(slot_mapping: Any, x: Array, count: Any) -> Array:
    slots = inputs.as_integer_array("slot_mapping", slot_mapping)
    if slots.shape != x.shape[:-1]:
        raise ValueError(f"slot_mapping must have shape {x.shape[:-1]}, as x; got {slots.shape}")
    return check_slots("slot_mapping", slots, count, distinct=True)


def check_top_k(top_k: Any) -> int:
    if (top_k := inputs.as_integer("top_k", top_k)) < 1:
        raise ValueError(f"top_k must be at least 1; got {top_k}")
    return top_k
