"""Argument checks, and the rules of `infer_shapes`.

Every check runs before anything is written or donated. Those that take a `Shape` also accept
unknown extents, and serve both the public functions and the rules.
"""

import functools
import math
from typing import Any, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import inputs, shapes
from jax_ascend_ops.core.shapes import ANY_RANK
from jax_ascend_ops.core.types import Array, Extent, Shape
from jax_ascend_ops.indexer.formats import FP8_DTYPES, ElementFormat
from jax_ascend_ops.indexer.quantiser import (
    MX_FP4,
    MX_FP8,
    MX_GROUP,
    ROW_SCALED,
    STATIC,
    Mode,
    Quantiser,
)

_MAX_HEAD_DIM = 8192
MAX_SLOTS = 2**31 - 2
MAX_TOP_K = 2**24
MAX_COMPRESS_RATIO = 2**31 - 1
_MAX_SEQUENCE_KEYS = 2**31 - 1
_MODE_NAMES = ("mxfp8", "fp8", "hifloat8", "mxfp4", "hifloat4")
_FORMATS_OF_MODE: dict[Mode, tuple[ElementFormat, ...]] = {  # The first of each is the default.
    MX_FP8: ("e4m3", "e5m2"),
    ROW_SCALED: ("e4m3", "e5m2", "hifloat8"),
    STATIC: ("hifloat8",),
    MX_FP4: ("e2m1", "e1m2"),
}
_KEY_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16)))
_E8M0_DTYPES = np.dtype(np.uint8), np.dtype(jnp.float8_e8m0fnu)
_UNTYPED = np.dtype("V1")  # What NumPy loads from a file in place of an FP8, FP4 or E8M0 dtype.
_FORMAT_OF_DTYPE = {
    **{dtype: name for name, dtype in FP8_DTYPES.items()},
    np.dtype(jnp.float4_e2m1fn): "e2m1",
}

# jit compares static arguments fastest when they are the same object as last time.
_cached_quantiser = functools.lru_cache(Quantiser)


def check_quantiser(
    quant_mode: object,
    element_format: object,
    round_scale: object,
    x_scale: object,
    ceil_scale: object,
    cache_dtype: np.dtype | None = None,
) -> Quantiser:
    """Checks the attributes that define a cache's format. Those that the mode ignores are reset."""
    mode = _check_mode(quant_mode)
    allowed = _FORMATS_OF_MODE[mode]
    if not isinstance(element_format, str | None):
        raise TypeError(
            f"element_format must be None or one of {', '.join(allowed)} in quant_mode {mode}; "
            f"got {element_format!r}"
        )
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
    return _cached_quantiser(
        mode,
        element_format,
        round_scale=rounds,
        x_scale=_check_x_scale(x_scale) if mode == STATIC else 1.0,
        ceil_scale=inputs.as_flag("ceil_scale", ceil_scale) and mode == MX_FP4,
    )


def _check_mode(quant_mode: object) -> Mode:
    if isinstance(quant_mode, str):
        name = quant_mode.strip().lower()
        mode = _MODE_NAMES.index(name) if name in _MODE_NAMES else -1
    else:
        mode = inputs.as_integer("quant_mode", quant_mode)
    if mode == 4:
        raise ValueError(
            "quant_mode 4 (hifloat4) is not supported: it depends on an Ascend chip's approximate "
            "reciprocal, so its bits cannot be reproduced"
        )
    if mode not in _FORMATS_OF_MODE:
        raise ValueError(
            f"quant_mode must be 0 to 3 or one of {', '.join(_MODE_NAMES[:4])}; got {quant_mode!r}"
        )
    return cast(Mode, mode)


def _format_of_cache(mode: Mode, element_format: object, dtype: np.dtype) -> object:
    """The format that a typed cache implies, or `element_format` for one that only holds bytes."""
    if dtype == _UNTYPED:
        if element_format is None and mode in (MX_FP8, ROW_SCALED):
            raise ValueError(
                "cache has lost its FP8 dtype, as happens in an .npz file, so it needs "
                "element_format: 'e4m3' or 'e5m2'. IndexerCache.save keeps the format"
            )
        if mode != MX_FP4:
            return element_format
        dtype = np.dtype(jnp.float4_e2m1fn)  # Packed bytes would have stayed uint8.
    if dtype == np.uint8 or (mode == STATIC and dtype in FP8_DTYPES.values()):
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
    try:
        is_real = not isinstance(x_scale, np.complexfloating)
        scalar = float(x_scale) if is_real and np.shape(x_scale) == () else None
    except OverflowError:
        scalar = math.inf
    except (TypeError, ValueError):  # A tracer raises a TypeError too.
        scalar = None
    if scalar is None:
        raise TypeError(f"x_scale must be a number that is known at trace time; got {x_scale!r}")
    limits = np.finfo(np.float32)
    if not float(limits.tiny) <= abs(scalar) <= float(limits.max):
        raise ValueError(f"x_scale must be a finite, normal, non-zero float32; got {scalar}")
    return float(np.float32(scalar))


def check_positive(name: str, value: object, at_most: int | None = None) -> int:
    """`value` as a Python int, whose arithmetic cannot overflow as a NumPy integer's can."""
    if (number := inputs.as_integer(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1; got {number}")
    if at_most is not None and number > at_most:
        raise ValueError(f"{name} must be at most {at_most}; got {number}")
    return number


def check_head_dim(name: str, head_dim: Extent) -> None:
    if not inputs.is_static(head_dim) or head_dim % MX_GROUP or not 0 < head_dim <= _MAX_HEAD_DIM:
        raise ValueError(f"{name} must be a multiple of 32, from 32 to 8192; got {head_dim}")


def check_slot_count(num_blocks: Extent, block_size: Extent) -> None:
    if inputs.is_static(num_blocks, block_size) and num_blocks * block_size > MAX_SLOTS:
        raise ValueError(
            "a cache must have fewer than 2^31 - 1 slots; "
            f"got num_blocks {num_blocks} and block_size {block_size}"
        )


def check_blocks(num_blocks: Extent, block_size: object) -> tuple[Extent, int]:
    """Checks the sizes of a new cache. The number of blocks may be symbolic."""
    if inputs.is_static(num_blocks):
        num_blocks = check_positive("num_blocks", num_blocks)
    return num_blocks, check_positive("block_size", block_size, MAX_SLOTS)


def slots_shape_of_packed(shape: Shape) -> Shape:
    """[..., blocks, size] of a cache's bytes, which may have an axis of 1 ahead of their last."""
    has_head_axis = len(shape) > 3 and shape[-2] == 1
    return shape[: -2 if has_head_axis else -1]


def check_not_stacked(codes: Array) -> None:
    """Checks the codes of a cache whose slots are about to be used."""
    if codes.ndim != 2:
        raise ValueError(
            f"cache must be a single cache; got a stack of shape {codes.shape[:-2]}. Use jax.vmap "
            "or jax.lax.scan over it, or take one with jax.tree.map(lambda x: x[i], cache)"
        )


def as_stored_array(name: str, value: object) -> Array:
    """`inputs.as_array`, and also a PyTorch FP8 tensor, such as safetensors loads."""
    try:
        return inputs.as_array(name, value)
    except TypeError:
        if "float8" not in str(getattr(value, "dtype", "")) or not hasattr(value, "__dlpack__"):
            raise
    try:  # The copy keeps a donation, or a later write to the tensor, from reaching the other.
        return np.array(jax.dlpack.from_dlpack(value))
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be read as FP8, so view it as uint8: {error}") from None


def restore_dtypes(cache: Array, scales: Array, quantiser: Quantiser) -> tuple[Array, Array]:
    """Gives CANN's two arrays the dtypes that they lost in an .npz file, if they did."""
    if cache.dtype == _UNTYPED and quantiser.mode == MX_FP4:
        if (largest := cache.view(np.uint8).max(initial=0)) > 15:
            raise ValueError(
                f"a cache without a dtype must hold one FP4 code in each byte; got {largest}. "
                "View it as uint8 if each byte holds two"
            )
        cache = cache.view(jnp.float4_e2m1fn)
    elif cache.dtype == _UNTYPED:
        cache = cache.view(FP8_DTYPES.get(quantiser.element_format, np.uint8))
    if scales.dtype == _UNTYPED and quantiser.group:
        scales = scales.view(jnp.float8_e8m0fnu)
    return cache, scales


def _check_cann_shape(name: str, shape: Shape) -> Shape:
    if len(shape) != 4 or shape[2] != 1:
        raise ValueError(f"{name} must have shape [blocks, size, 1, width]; got {shape}")
    return shape


def _check_cache_shapes(cache: Shape, scales: Shape) -> None:
    cache, scales = _check_cann_shape("cache", cache), _check_cann_shape("cache_scale", scales)
    if cache[:2] != scales[:2]:
        shapes.common_extent("the block counts of cache and cache_scale", cache[0], scales[0])
        shapes.common_extent("the block sizes of cache and cache_scale", cache[1], scales[1])


def check_cann_arrays(
    cache: Array, scales: Array, quantiser: Quantiser, head_dim: int | None, stack_axes: int = 0
) -> int:
    """Checks CANN's two arrays. Returns `head_dim`, which defaults to the width of a row."""
    _check_cache_shapes(cache.shape[stack_axes:], scales.shape[stack_axes:])
    check_slot_count(*cache.shape[-4:-2])
    wanted = _E8M0_DTYPES if quantiser.group else (np.dtype(np.float32),)
    if scales.dtype not in wanted and inputs.device_dtype(scales) not in wanted:
        raise TypeError(
            f"cache_scale must be {' or '.join(map(str, wanted))} in quant_mode {quantiser.mode}; "
            f"got {scales.dtype}"
        )
    width = cache.shape[-1] * (quantiser.codes_per_byte if cache.dtype == np.uint8 else 1)
    if head_dim is None:
        check_head_dim("the cache's width", head_dim := width)
    if width < head_dim:
        raise ValueError(f"cache rows must hold at least {head_dim} elements; got {width}")
    if width % quantiser.codes_per_byte:
        raise ValueError(f"cache rows must hold an even number of 4-bit elements; got {width}")
    if (columns := scales.shape[-1]) < (needed := quantiser.scale_columns(head_dim)):
        raise ValueError(f"cache_scale must have at least {needed} columns; got {columns}")
    return head_dim


def check_stacked_cann_arrays(
    cache: Array, scales: Array, quantiser: Quantiser, head_dim: int | None = None
) -> int:
    """`check_cann_arrays` for the arrays of an `IndexerCache`, which may have leading axes."""
    if cache.shape[:-4] != scales.shape[:-4]:
        raise ValueError(
            "cache and cache_scale must have the same axes ahead of [blocks, size, 1, width]; "
            f"got {cache.shape} and {scales.shape}"
        )
    head_dim = check_cann_arrays(cache, scales, quantiser, head_dim, len(cache.shape[:-4]))
    if inputs.is_empty(*cache.shape[-4:]):
        raise ValueError(f"cache must have at least one slot; got shape {cache.shape}")
    return head_dim


def check_keys(x: object, width: int | None = None) -> Array:
    """Checks keys [..., width]. Without a `width`, any valid `head_dim` will do."""
    keys = inputs.as_array("x", x)
    if inputs.device_dtype(keys) not in _KEY_DTYPES:
        raise TypeError(f"x must be float16, bfloat16 or float32; got {keys.dtype}")
    shapes.check_rank("x", keys.shape, at_least=2)
    if width is None:
        check_head_dim("the last extent of x", keys.shape[-1])
    elif keys.shape[-1] != width:
        raise ValueError(f"x must have shape [..., {width}]; got {keys.shape}")
    return keys


def check_slots(name: str, value: object, slot_count: Extent, *, distinct: bool) -> Array:
    """Raises if the slots are concrete and one is past the end or, if `distinct`, given twice."""
    slots = inputs.as_integer_array(name, value)
    values = inputs.concrete_values(slots)
    if values is None or values.size == 0:
        return slots
    ordered = values.flatten()
    ordered.sort()
    if (last := ordered.item(-1)) >= (slot_count if inputs.is_static(slot_count) else MAX_SLOTS):
        raise ValueError(f"{name} holds slot {last}, past the end of a cache of {slot_count} slots")
    if distinct and np.count_nonzero(repeats := ordered[1:] == ordered[:-1]):
        twice = ordered[1:][repeats & (ordered[1:] >= 0)]
        if twice.size:
            raise ValueError(f"{name} holds slot {twice[0]} more than once")
    return inputs.clip_before_narrowing(slots)


def _check_slot_mapping_shape(slots: Shape, x: Shape) -> None:
    if slots != x[:-1]:
        raise ValueError(f"slot_mapping must have shape {x[:-1]}, to match x; got {slots}")


def check_slot_mapping(slot_mapping: object, x: Array, slot_count: Extent) -> Array:
    slots = inputs.as_integer_array("slot_mapping", slot_mapping)
    _check_slot_mapping_shape(slots.shape, x.shape)
    return check_slots("slot_mapping", slots, slot_count, distinct=True)


def as_any_float_array(name: str, value: object) -> Array:
    """`value` as an array of any float dtype, including those of 8 bits or fewer."""
    array = inputs.as_array(name, value)
    if array.dtype.kind != "f" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype; got {array.dtype}")
    return array


def _score_extents(q: Shape, weights: Shape, block_table: Shape, lengths: Shape) -> Shape:
    """Returns (B, Sq, blocks), each from whichever shape knows it."""
    q, weights = shapes.with_rank("q", q, 4), shapes.with_rank("weights", weights, 3)
    table = shapes.with_rank("block_table", block_table, 2)
    lengths = shapes.with_rank("lengths", lengths, 1)
    batches = q[0], weights[0], table[0], lengths[0]
    batch = shapes.common_extent("the batch sizes of q, weights, block_table and lengths", *batches)
    queries = shapes.common_extent("the numbers of queries in q and weights", q[1], weights[1])
    return batch, queries, table[1]


def check_score_shapes(
    head_dim: Extent, q: Shape, weights: Shape, block_table: Shape, lengths: Shape
) -> Shape:
    """Returns (B, Sq, blocks)."""
    extents = _score_extents(q, weights, block_table, lengths)
    shapes.common_extent("the numbers of heads in q and weights", q[2], weights[2])
    shapes.common_extent("the last extent of q and the cache's head_dim", q[3], head_dim)
    return extents


def check_residual(residual: object, batch: Extent, compress_ratio: int) -> Array | None:
    if residual is None:
        return None
    array = inputs.as_integer_array("residual", residual)
    if array.ndim and array.shape != (batch,):
        raise ValueError(f"residual must be a scalar or have shape ({batch},); got {array.shape}")
    check_range("residual", inputs.concrete_values(array), compress_ratio)
    return array


def check_span(block_table: Array, block_size: int) -> Extent:
    """Returns the number of keys that a row of the table spans."""
    if (
        inputs.is_static(blocks := block_table.shape[1])
        and blocks * block_size > _MAX_SEQUENCE_KEYS
    ):
        raise ValueError(
            f"block_table must span fewer than 2^31 keys; got {blocks} blocks of {block_size}"
        )
    return blocks * block_size


def check_sequences(
    block_table: Array, lengths: Array, num_blocks: Extent, block_size: int
) -> None:
    """Checks concrete lengths, and those entries of a concrete table that the lengths reach."""
    span = check_span(block_table, block_size)
    known_lengths, table = inputs.concrete_values(lengths), inputs.concrete_values(block_table)
    check_range("lengths", known_lengths, span + 1)
    if known_lengths is not None and table is not None and _any_out_of_range(table, num_blocks):
        in_use = np.arange(table.shape[1]) * block_size < known_lengths[:, None]
        check_range("block_table's entries in use", table[in_use], num_blocks)


def _any_out_of_range(values: np.ndarray, stop: Extent) -> bool:
    return inputs.is_static(stop) and not inputs.all_in_range(values, stop)


def check_range(name: str, values: np.ndarray | None, stop: Extent) -> None:
    """Raises unless the values are in [0, stop), or either they or `stop` are not known."""
    if values is not None and _any_out_of_range(values, stop):
        outside = values[(values < 0) | (values >= stop)]
        raise ValueError(f"{name} must be in [0, {stop}); got {outside[0]}")


def write_shape_rule(cache: object, cache_scale: object, **_: object) -> dict[str, Shape]:
    given = {"cache": cache, "cache_scale": cache_scale}
    return {name: shapes.check_rank(name, shapes.as_shape(name, x), 4) for name, x in given.items()}


@runtime_checkable
class _PagedCache(Protocol):
    """What the rules need of an `IndexerCache`, whose module imports this one."""

    block_size: int


def _score_extents_of_arguments(
    q: object,
    weights: object = ANY_RANK,
    block_table: object = ANY_RANK,
    lengths: object = ANY_RANK,
    query_lengths: object = None,
    **_: object,
) -> Shape:
    given = {"q": q, "weights": weights, "block_table": block_table, "lengths": lengths}
    batch, *others = _score_extents(*(shapes.as_shape(name, x) for name, x in given.items()))
    if query_lengths is not None:
        shape = shapes.as_shape("query_lengths", query_lengths)
        (rows,) = shapes.with_rank("query_lengths", shape, 1)
        batch = shapes.common_extent("the batch size and the size of query_lengths", batch, rows)
    return batch, *others


def scores_shape_rule(
    q: object, cache: object, block_table: object, **others: object
) -> dict[str, Shape]:
    if isinstance(cache, _PagedCache):
        block_size = cache.block_size
    else:
        block_size = shapes.with_rank("cache", shapes.as_shape("cache", cache), 4)[1]
    batch, queries, blocks = _score_extents_of_arguments(q, block_table=block_table, **others)
    return {"y": (batch, queries, shapes.product(blocks, block_size))}


def top_k_shape_rule(q: object, top_k: object, **others: object) -> dict[str, Shape]:
    batch, queries, _ = _score_extents_of_arguments(q, **others)
    return {"y": (batch, queries, check_positive("top_k", top_k))}
