"""The argument checks of the bag functions, and their rules for `infer_shapes`."""

import math
import numbers
from typing import NamedTuple, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.bags import MAX_POSITIONS
from jax_ascend_ops.bag.options import Mode, Options
from jax_ascend_ops.bag.packing import Packing
from jax_ascend_ops.bag.quantized import QuantizedTable, packed_rows
from jax_ascend_ops.core import inputs, shapes
from jax_ascend_ops.core.shapes import ANY_RANK, UNKNOWN
from jax_ascend_ops.core.types import Array, Extent, Shape
from jax_ascend_ops.pallas import compat

_MODES = get_args(Mode)
_INT32_MAX = np.iinfo(np.int32).max
_ONLY_FOR_SERVING = "which is only for serving; pass weight.dequantize()"


class BagArrays(NamedTuple):
    """The checked arrays of a bag function, in the order of its arguments."""

    table: Array
    indices: Array
    offsets: Array | None
    weights: Array | None


def check_bag(
    weight: object,
    indices: object,
    offsets: object,
    per_sample_weights: object,
    *,
    mode: object,
    include_last_offset: object,
    padding_idx: object,
    scale_grad_by_freq: object,
    skip_negative: object,
) -> tuple[BagArrays, Options]:
    """Checks the arguments of `embedding_bag`. With 2-D indices, the offsets' values are unused."""
    table, indices = _check_table_and_indices(weight, indices)
    packing = Packing(weight.bits) if isinstance(weight, QuantizedTable) else None
    offsets = None if offsets is None else inputs.as_integer_array("offsets", offsets)
    skip_negative = inputs.as_flag("skip_negative", skip_negative)
    padding_idx = _check_padding_idx(padding_idx, table.shape[0])
    options = Options(
        _check_mode(mode),
        inputs.as_flag("include_last_offset", include_last_offset) and indices.ndim == 1,
        -1 if skip_negative and padding_idx is None else padding_idx,
        inputs.as_flag("scale_grad_by_freq", scale_grad_by_freq),
        skip_negative,
        table_is_computed=inputs.is_traced(table) and compat.is_computed(table),
        packing=packing,
    )
    if packing is not None and mode == "max":
        raise ValueError("mode must be 'sum' or 'mean' for a QuantizedTable; got 'max'")
    offsets_shape = None if offsets is None else offsets.shape
    _check_bag_shapes(indices.shape, offsets_shape, options.include_last_offset)
    weights = None
    if per_sample_weights is not None:
        weights = inputs.as_float_array("per_sample_weights", per_sample_weights)
        check_weights_shape(weights.shape, indices.shape, options.mode)
    in_bags = None
    if indices.ndim == 1 and offsets is not None:
        in_bags = check_offset_values(offsets, indices.shape[0], options.include_last_offset)
    _check_index_values(indices, table.shape[0], skip_negative, in_bags)
    if in_bags == 0 or skip_negative:  # A 64-bit index outside the table must not wrap into it.
        indices = inputs.clip_before_narrowing(indices)
    return BagArrays(table, indices, offsets, weights), options


def check_cotangent(cotangent: object, arrays: BagArrays, options: Options) -> Array:
    if options.packing is not None:
        raise TypeError(f"weight is a QuantizedTable, {_ONLY_FOR_SERVING}")
    cotangent = inputs.as_float_array("cotangent", cotangent)
    offsets_shape = None if arrays.offsets is None else arrays.offsets.shape
    bags = _shape_of_bags(arrays.indices.shape, offsets_shape, options.include_last_offset)
    _check_same_shape("cotangent", cotangent.shape, "y", (*bags, arrays.table.shape[1]))
    return cotangent


def check_renorm(
    weight: object, indices: object, max_norm: object, norm_type: object, skip_negative: object
) -> tuple[Array, Array, Array, float]:
    """Checks the arguments of `embedding_renorm`, and returns the first four."""
    if isinstance(weight, QuantizedTable):
        raise TypeError(f"weight is a QuantizedTable, {_ONLY_FOR_SERVING}")
    table, indices = _check_table_and_indices(weight, indices)
    max_norm = inputs.as_array("max_norm", max_norm)
    if max_norm.ndim != 0 or jnp.iscomplexobj(max_norm):
        raise ValueError(f"max_norm must be a real scalar; got {max_norm.dtype}{max_norm.shape}")
    value = inputs.concrete_values(max_norm)
    if value is not None and not value >= 0:
        raise ValueError(f"max_norm must be 0 or more; got {value}")
    if isinstance(max_norm, np.ndarray) and max_norm.dtype.kind in "iu":
        max_norm = max_norm.astype(np.float64)  # JAX would wrap a 64-bit integer to 32 bits.
    if not isinstance(norm_type, numbers.Real) or not float(norm_type) > 0:
        raise ValueError(f"norm_type must be a positive number or inf; got {norm_type!r}")
    _check_index_values(indices, table.shape[0], inputs.as_flag("skip_negative", skip_negative))
    return table, inputs.clip_before_narrowing(indices), max_norm, float(norm_type)


def bag_shapes(
    weight: object,
    indices: object,
    offsets: object,
    mode: object,
    include_last_offset: object,
    **_: object,
) -> dict[str, Shape]:
    """The rule of `embedding_bag`. As in CANN, a shape with one unknown extent is all unknown."""
    weight = weight.shape if isinstance(weight, QuantizedTable) else weight
    table = _check_table_shape(shapes.as_shape("weight", weight))
    indices = shapes.as_shape("indices", indices)
    offsets = None if offsets is None else shapes.as_shape("offsets", offsets)
    mode = _check_mode(mode)
    has_last = inputs.as_flag("include_last_offset", include_last_offset) and len(indices) == 1
    _check_bag_shapes(indices, offsets, has_last)
    bags = _shape_of_bags(indices, offsets, has_last)
    y = (*bags, table[1] if shapes.is_known(*table) else UNKNOWN)
    return {
        "y": y,
        "offset2bag": (shapes.product(*indices),),
        "bag_size": (bags[0] + 1,) if has_last and shapes.is_known(*bags) else bags,
        "max_indices": y if mode == "max" else (0,),
    }


def sparse_gradient_shapes(
    weight: object, indices: object, cotangent: object = ANY_RANK, **others: object
) -> dict[str, Shape]:
    """The rule of `embedding_bag_sparse_grad`."""
    forward = bag_shapes(weight, indices, **others)
    shapes.check_rank("cotangent", shapes.as_shape("cotangent", cotangent), len(forward["y"]))
    return {"rows": forward["offset2bag"], "values": (*forward["offset2bag"], forward["y"][-1])}


def renorm_shapes(weight: object, **_: object) -> dict[str, Shape]:
    """The rule of `embedding_renorm`."""
    return {"y": _check_table_shape(shapes.as_shape("weight", weight))}


def _check_table_shape(table: Shape) -> Shape:
    return shapes.with_rank("weight", table, 2)


def _check_bag_shapes(indices: Shape, offsets: Shape | None, include_last_offset: bool) -> None:
    shapes.check_rank("indices", indices, at_least=1)
    if offsets is not None:
        if len(indices) > 2:
            raise ValueError(
                f"offsets must be None for indices of 3 or more axes; got indices {indices}"
            )
        shapes.check_rank("offsets", offsets, 1)
        if include_last_offset and inputs.is_empty(*offsets):
            raise ValueError("offsets must have at least one entry with include_last_offset")
    elif len(indices) == 1 and indices != ANY_RANK:
        raise ValueError("1-D indices need offsets; or pass indices of shape [bags, length]")


def check_weights_shape(weights: Shape, indices: Shape, mode: Mode) -> None:
    if mode != "sum":
        raise ValueError(f"per_sample_weights needs mode='sum'; got mode={mode!r}")
    _check_same_shape("per_sample_weights", weights, "indices", indices)


def _check_same_shape(name: str, shape: Shape, other_name: str, other: Shape) -> None:
    if shape != other:
        raise ValueError(f"{name} must have the shape of {other_name}, {other}; got {shape}")


def _shape_of_bags(indices: Shape, offsets: Shape | None, include_last_offset: bool) -> Shape:
    """The axes of y before its last."""
    if len(indices) > 1:
        return indices[:-1] if shapes.is_known(*indices) else (UNKNOWN,) * (len(indices) - 1)
    if offsets is None or not shapes.is_known(*offsets):
        return (UNKNOWN,)
    return (offsets[0] - int(include_last_offset),)


def _check_mode(mode: object) -> Mode:
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max'; got {mode!r}")
    return cast(Mode, mode)


def _check_table_and_indices(weight: object, indices: object) -> tuple[Array, Array]:
    given = inputs.as_array("indices", indices)
    if isinstance(weight, QuantizedTable):
        table = packed_rows(weight)
    else:
        table = inputs.as_array("weight", weight)
        if table.dtype.kind in "iu" and given.dtype in inputs.FLOAT_DTYPES:
            raise TypeError(
                f"weight is {table.dtype} and indices is {given.dtype}: they look swapped. The "
                "order here is (weight, indices), unlike PyTorch's"
            )
        table = inputs.as_float_array("weight", table)
    count = math.prod(given.shape)
    # An empty list has become a float array, so it is converted again, as integers.
    indices = inputs.as_integer_array("indices", given if count != 0 else indices)
    rows, _ = _check_table_shape(table.shape)
    for what, size in (("rows in weight", rows), ("indices", count)):
        if inputs.is_static(size) and size >= MAX_POSITIONS:
            raise ValueError(f"there must be fewer than 2^30 {what}; got {size}")
    return table, indices


def _check_padding_idx(padding_idx: object, rows: Extent) -> int | None:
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


def _check_index_values(
    indices: Array, rows: Extent, skip_negative: bool, count: int | None = None
) -> None:
    """Checks that the first `count` indices (by default all) are in the table, unless traced."""
    values = inputs.concrete_values(indices)
    if values is None or values.size == 0:
        return
    limit = rows if inputs.is_static(rows) else _INT32_MAX
    flat = values.reshape(-1)[:count]
    if skip_negative:
        is_valid = flat.size == 0 or int(flat.max()) < limit
    else:
        is_valid = inputs.all_in_range(flat, limit)
    if not is_valid:
        is_bad = flat >= limit
        first = int(np.argmax(is_bad if skip_negative else is_bad | (flat < 0)))
        where = ", ".join(map(str, np.unravel_index(first, values.shape)))
        advice = ""
        if flat[first] < 0:
            advice = ". If negative indices are padding, pass skip_negative=True"
        raise ValueError(
            f"indices[{where}] is {flat[first]}, outside the table: it must be in [0, {rows})"
            f"{advice}"
        )


def check_offset_values(offsets: Array, positions: Extent, include_last_offset: bool) -> int | None:
    """Returns how many leading indices are known to be in a bag, or None if all of them are."""
    if inputs.is_empty(offsets.shape[0]):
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
    last = check_offset_order(values, positions)
    return last if include_last_offset else None


def check_offset_order(values: np.ndarray, positions: Extent) -> int:
    """Checks that offsets do not decrease or pass the indices' end. Returns the last."""
    decreases = values[1:] < values[:-1]
    if np.count_nonzero(decreases):
        at = int(np.argmax(decreases)) + 1
        raise ValueError(
            f"offsets must not decrease; offsets[{at}] is {values[at]}, after {values[at - 1]}"
        )
    if (last := values.item(-1)) > (positions if inputs.is_static(positions) else _INT32_MAX):
        raise ValueError(
            f"offsets must not exceed the number of indices, {positions}; the last is {last}"
        )
    return last
