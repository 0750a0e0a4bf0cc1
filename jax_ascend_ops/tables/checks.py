"""The argument checks of `EmbeddingTables`, and its rule for `infer_shapes`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np

from jax_ascend_ops.bag import checks as bag_checks
from jax_ascend_ops.bag.bags import MAX_POSITIONS
from jax_ascend_ops.bag.quantized import QuantizedTable, packed_rows
from jax_ascend_ops.core import inputs, shapes
from jax_ascend_ops.core.shapes import UNKNOWN
from jax_ascend_ops.core.types import Array, Extent, Shape
from jax_ascend_ops.tables.layout import MAX_STACK_ROWS, Layout, Table
from jax_ascend_ops.tables.selection import Batch, Pooling

MAX_FEATURES = 2**20


class CheckedTables(NamedTuple):
    """The arguments of `from_arrays`. A quantised table's array is its uint8 [V, bytes]."""

    arrays: list[Array]
    layout: Layout


def check_tables(tables: object, feature_table_map: object) -> CheckedTables:
    arrays, formats = [], []
    for number, table in enumerate(_as_sequence("tables", tables)):
        name, bits = f"tables[{number}]", None
        if isinstance(table, QuantizedTable):
            array, shape, bits = packed_rows(table), table.shape, table.bits
        else:
            array = inputs.as_float_array(name, table)
            shape = shapes.check_rank(name, array.shape, 2)
        if not inputs.is_static(*shape):
            raise ValueError(f"{name} must have a static shape, unlike a batch; got {shape}")
        if not (0 < shape[0] <= MAX_STACK_ROWS and shape[1] > 0):
            raise ValueError(
                f"{name} must have from 1 to {MAX_STACK_ROWS} rows, and at least one column; "
                f"got {shape}"
            )
        arrays.append(array)
        formats.append(Table(shape[0], shape[1], inputs.device_dtype(array).name, bits))
    layout = Layout(tuple(formats), _check_feature_table_map(feature_table_map, len(formats)))
    return CheckedTables(arrays, layout)


def check_table_number(table: object, layout: Layout) -> int:
    number, count = inputs.as_integer("table", table), len(layout.tables)
    if not 0 <= number < count:
        raise ValueError(f"table must be in [0, {count}); got {number}")
    return number


def check_stacks(stacks: Sequence[Array], layout: Layout) -> None:
    """`jax.tree.map`, or a checkpoint of other tables, can put any arrays in the pytree."""
    for array, (table, members, _) in zip(stacks, layout.stacks, strict=True):
        shape, dtype = np.shape(array), getattr(array, "dtype", None)
        if len(shape) != 2 or shape[0] < table.rows or shape[1] != table.stored_width:
            raise ValueError(
                f"the array that holds table {members[0]} and those like it must be {table}; got "
                f"the shape {shape}. It was replaced, split by shard_map, or restored from a "
                "checkpoint of other tables"
            )
        if dtype is None or inputs.device_dtype(array).name != table.dtype:
            raise TypeError(
                f"the array that holds table {members[0]} and those like it must be "
                f"{table.dtype}; got {dtype}. To convert tables, use to_arrays and from_arrays"
            )


def check_trainable(layout: Layout) -> None:
    for number, table in enumerate(layout.tables):
        if table.bits is not None:
            raise TypeError(
                f"table {number} is a QuantizedTable, which is only for serving; train on its "
                "dequantize()"
            )


def check_batch(
    layout: Layout,
    indices: object,
    offsets: object,
    per_sample_weights: object,
    *,
    mode: object,
    skip_negative: object,
) -> tuple[Batch, Pooling]:
    """Checks the arguments of `lookup`."""
    indices = inputs.as_integer_array("indices", indices)
    offsets = inputs.as_integer_array("offsets", offsets)
    pooling = Pooling(_check_mode(mode), inputs.as_flag("skip_negative", skip_negative))
    (size,) = shapes.check_rank("indices", indices.shape, 1)
    _samples(offsets.shape, layout.num_features)
    for name, count in (("indices", size), ("offsets", offsets.shape[0])):
        if inputs.is_static(count) and count >= MAX_POSITIONS:
            raise ValueError(f"there must be fewer than 2^30 {name}; got {count}")
    weights = None
    if per_sample_weights is not None:
        weights = inputs.as_float_array("per_sample_weights", per_sample_weights)
        bag_checks.check_weights_shape(weights.shape, indices.shape, pooling.mode)
    in_bags = bag_checks.check_offset_values(offsets, size, include_last_offset=True)
    if in_bags:
        _check_index_values(indices, np.asarray(offsets), layout, pooling.skip_negative)
    if not in_bags or pooling.skip_negative:  # A bad 64-bit index must not wrap into a table.
        indices = inputs.clip_before_narrowing(indices)
    return Batch._make((indices, offsets, weights)), pooling


def check_cotangent(cotangent: object, batch: Batch, layout: Layout) -> Array:
    cotangent = inputs.as_float_array("cotangent", cotangent)
    y_shape = batch.samples(layout), layout.width
    if cotangent.shape != y_shape:
        raise ValueError(f"cotangent must have the shape of y, {y_shape}; got {cotangent.shape}")
    return cotangent


def lookup_shapes(
    tables: object,
    offsets: object,
    indices: object = shapes.ANY_RANK,
    feature_table_map: object = None,
    mode: object = "sum",
    per_sample_weights: object = None,
    skip_negative: object = False,
) -> dict[str, Shape]:
    """The rule of `from_arrays(tables, feature_table_map).lookup(...)`."""
    widths = [
        shapes.with_rank(f"tables[{t}]", shapes.as_shape(f"tables[{t}]", shape), 2)[1]
        for t, shape in enumerate(_as_sequence("tables", tables))
    ]
    read = [widths[t] for t in _check_feature_table_map(feature_table_map, len(widths))]
    shapes.check_rank("indices", shapes.as_shape("indices", indices), 1)
    _check_mode(mode)
    samples = _samples(shapes.as_shape("offsets", offsets), len(read))
    return {"y": (samples, sum(read) if shapes.is_known(*read) else UNKNOWN)}


def _as_sequence(name: str, value: object) -> list[object]:
    if not isinstance(value, Iterable) or isinstance(value, Mapping | str | set):
        raise TypeError(f"{name} must be a list or tuple; got {type(value).__name__}")
    items = list(value)
    if not 0 < len(items) <= MAX_FEATURES:
        raise ValueError(f"{name} must have from 1 to 2^20 items; got {len(items)}")
    return items


def _check_feature_table_map(feature_table_map: object, num_tables: int) -> tuple[int, ...]:
    if feature_table_map is None:
        return tuple(range(num_tables))
    numbers = []
    for feature, table in enumerate(_as_sequence("feature_table_map", feature_table_map)):
        numbers.append(inputs.as_integer(f"feature_table_map[{feature}]", table))
        if not 0 <= numbers[-1] < num_tables:
            raise ValueError(
                f"feature_table_map[{feature}] must name a table in [0, {num_tables}); "
                f"got {numbers[-1]}"
            )
    return tuple(numbers)


def _check_mode(mode: object) -> Literal["sum", "mean"]:
    if not isinstance(mode, str) or mode not in ("sum", "mean"):
        raise ValueError(f"mode must be 'sum' or 'mean'; got {mode!r}")
    return cast(Literal["sum", "mean"], mode)


def _samples(offsets: Shape, features: int) -> Extent:
    """B, from the shape of the offsets."""
    (count,) = shapes.with_rank("offsets", offsets, 1)
    if not shapes.is_known(count):
        return UNKNOWN
    if inputs.is_empty(count) or (count - 1) % features != 0:
        raise ValueError(
            f"offsets must have {features} * B + 1 entries: B bags for each of the {features} "
            f"features, and the end of the last; got {count}"
        )
    return (count - 1) // features


def _check_index_values(
    indices: Array, offsets: np.ndarray, layout: Layout, skip_negative: bool
) -> None:
    """Checks each index against its own feature's table, unless the indices are traced."""
    if (values := inputs.concrete_values(indices)) is None:
        return
    samples = (len(offsets) - 1) // layout.num_features
    bounds = offsets[::samples].astype(np.int64)
    values, nonempty = values[: bounds[-1]], np.flatnonzero(np.diff(bounds))
    is_too_large = np.maximum.reduceat(values, bounds[nonempty]) >= layout.feature_rows[nonempty]
    if not is_too_large.any() and (skip_negative or values.min() >= 0):
        return
    is_bad = values >= np.repeat(layout.feature_rows, np.diff(bounds))
    first = int(np.argmax(is_bad if skip_negative else is_bad | (values < 0)))
    feature, sample = divmod(int(np.searchsorted(offsets, first, "right")) - 1, samples)
    advice = ". If negative indices are padding, pass skip_negative=True" * int(values[first] < 0)
    raise ValueError(
        f"indices[{first}] is {values[first]}, outside table {layout.feature_table_map[feature]}, "
        f"which feature {feature} reads for sample {sample}: it must be in "
        f"[0, {layout.feature_rows[feature]}){advice}"
    )
