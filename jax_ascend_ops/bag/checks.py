"""Checks of the bag functions' arguments, ahead of any implementation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.bags import MAX_POSITIONS
from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.pallas import compat

MODES = ("sum", "mean", "max")
_INT32_MAX = np.iinfo(np.int32).max


class Options(NamedTuple):
    """A bag's checked attributes.

    Attributes:
        padding_idx: A row number or None.
        table_axes: The `shard_map` axes over which the table's rows are split.
        table_is_computed: Whether XLA may be able to avoid storing the table, as for `w[i]`.
    """

    mode: str
    include_last_offset: bool
    padding_idx: int | None
    scale_grad_by_freq: bool
    table_axes: tuple[str, ...] = ()
    table_is_computed: bool = False


def check_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max'; got {mode!r}")
    return mode


def check_table_and_indices(weight: Any, indices: Any) -> tuple[Array, Array]:
    weight, given = inputs.as_array("weight", weight), inputs.as_array("indices", indices)
    if weight.dtype.kind in "iu" and given.dtype in inputs.FLOAT_DTYPES:
        raise TypeError(
            f"weight is {weight.dtype} and indices is {given.dtype}: they look swapped. The order "
            "here is (weight, indices), unlike PyTorch's"
        )
    weight, count = inputs.as_float_array("weight", weight), math.prod(given.shape)
    indices = inputs.as_integer_array("indices", given if count != 0 else indices)
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape [rows, width]; got {weight.shape}")
    for what, size in (("rows in weight", weight.shape[0]), ("indices", count)):
        if inputs.is_static(size) and size >= MAX_POSITIONS:
            raise ValueError(f"there must be fewer than 2^30 {what}; got {size}")
    return weight, indices


def check_index_values(indices: Array, rows: Any, used: int | None = None) -> None:
    """Raises if the first `used` indices (default: all) are known and one is outside the table."""
    values = inputs.concrete_values(indices)
    if values is None or values.size == 0:
        return
    limit = rows if inputs.is_static(rows) else _INT32_MAX
    flat = values.reshape(-1)[:used]
    if not inputs.all_in_range(flat, limit):
        first = int(np.argmax((flat < 0) | (flat >= limit)))
        where = ", ".join(map(str, np.unravel_index(first, values.shape)))
        raise ValueError(
            f"indices[{where}] is {flat[first]}, outside the table: it must be in [0, {rows})"
        )


def check_bag(
    weight: Any,
    indices: Any,
    offsets: Any,
    per_sample_weights: Any,
    *,
    mode: Any,
    include_last_offset: Any,
    padding_idx: Any,
    scale_grad_by_freq: Any,
) -> tuple[tuple[Array, Array, Array | None, Array | None], Options]:
    """The four arrays and the options. With 2-D indices, only the dtype of offsets counts."""
    weight, indices = check_table_and_indices(weight, indices)
    if indices.ndim not in (1, 2):
        raise ValueError(f"indices must have shape [N] or [bags, length]; got {indices.shape}")
    options = Options(
        check_mode(mode),
        inputs.as_flag("include_last_offset", include_last_offset) and indices.ndim == 1,
        _check_padding(padding_idx, weight.shape[0]),
        inputs.as_flag("scale_grad_by_freq", scale_grad_by_freq),
        table_is_computed=inputs.is_traced(weight) and compat.is_computed(weight),
    )
    if offsets is not None:
        offsets = inputs.as_integer_array("offsets", offsets)
        if offsets.ndim != 1:
            raise ValueError(f"offsets must have shape [M]; got {offsets.shape}")
    scales = None
    if per_sample_weights is not None:
        scales = _check_scales(per_sample_weights, weight, indices, mode)
    used = None
    if indices.ndim == 1:
        if offsets is None:
            raise ValueError("1-D indices need offsets; or pass indices of shape [bags, length]")
        used = _check_offsets(offsets, indices.shape[0], options.include_last_offset)
    check_index_values(indices, weight.shape[0], used)
    if used == 0:  # none was checked
        indices = inputs.clip_before_narrowing(indices)
    return (weight, indices, offsets, scales), options


def _check_padding(padding_idx: Any, rows: Any) -> int | None:
    if padding_idx is None:
        return None
    padding_idx = inputs.as_integer("padding_idx", padding_idx)
    if not inputs.is_static(rows):
        if padding_idx < 0:
            raise ValueError(
                f"padding_idx must not be negative when weight has {rows} rows, a symbolic number"
            )
        return padding_idx
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must be None or in [{-rows}, {rows}); got {padding_idx}")
    return padding_idx % rows


def _check_scales(per_sample_weights: Any, weight: Array, indices: Array, mode: str) -> Array:
    if mode != "sum":
        raise ValueError(f"per_sample_weights needs mode='sum'; got mode={mode!r}")
    scales = inputs.as_float_array("per_sample_weights", per_sample_weights)
    if inputs.device_dtype(scales) != inputs.device_dtype(weight):
        raise TypeError(
            f"per_sample_weights must have the dtype of weight, {weight.dtype}; got {scales.dtype}"
        )
    if scales.shape != indices.shape:
        raise ValueError(
            f"per_sample_weights must have the shape of indices, {indices.shape}; "
            f"got {scales.shape}"
        )
    return scales


def _check_offsets(offsets: Array, positions: Any, include_last_offset: bool) -> int | None:
    """Returns how many leading indices are known to lie in a bag; None for all."""
    if inputs.is_empty(offsets.shape[0]):
        if include_last_offset:
            raise ValueError("offsets must have at least one entry with include_last_offset")
        return 0
    if include_last_offset and not inputs.is_static(offsets.shape[0]):
        try:
            bool(offsets.shape[0] > 1)
        except jax.errors.InconclusiveDimensionOperation:
            raise ValueError(
                "with include_last_offset, a symbolic length of offsets must be declared as the "
                f"number of bags plus one, such as 'b + 1'; got '{offsets.shape[0]}'"
            ) from None
    values = inputs.concrete_values(offsets)
    if values is None:
        return 0 if include_last_offset else None
    if values.item(0) != 0:
        raise ValueError(f"offsets[0] must be 0; got {values[0]}")
    falls = values[1:] < values[:-1]
    if np.count_nonzero(falls):
        at = int(np.argmax(falls)) + 1
        raise ValueError(
            f"offsets must not decrease; offsets[{at}] is {values[at]}, after {values[at - 1]}"
        )
    if (last := values.item(-1)) > (positions if inputs.is_static(positions) else _INT32_MAX):
        raise ValueError(
            f"offsets must not exceed the number of indices, {positions}; the last is {last}"
        )
    return last if include_last_offset else None


def check_cotangent(
    cotangent: Any, weight: Array, indices: Array, offsets: Array | None, options: Options
) -> Array:
    cotangent = inputs.as_float_array("cotangent", cotangent)
    bags = indices.shape[0]
    if indices.ndim == 1 and offsets is not None:
        bags = offsets.shape[0] - int(options.include_last_offset)
    if cotangent.shape != (bags, weight.shape[1]):
        raise ValueError(
            f"cotangent must have the shape of y, {(bags, weight.shape[1])}; got {cotangent.shape}"
        )
    return cotangent


def check_max_norm(max_norm: Any) -> Array:
    max_norm = inputs.as_array("max_norm", max_norm)
    if max_norm.ndim != 0 or jnp.iscomplexobj(max_norm):
        raise ValueError(f"max_norm must be a real scalar; got {max_norm.dtype}{max_norm.shape}")
    value = inputs.concrete_values(max_norm)
    if value is not None and not value >= 0:
        raise ValueError(f"max_norm must be 0 or more; got {value}")
    return max_norm
