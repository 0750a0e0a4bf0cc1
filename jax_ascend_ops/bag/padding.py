"""`pad_bags`: gives ragged batches one of a few shapes, so that `jit` seldom compiles."""

import itertools
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from jax_ascend_ops.bag import checks
from jax_ascend_ops.bag.bags import MAX_POSITIONS
from jax_ascend_ops.core import inputs, shapes
from jax_ascend_ops.core.types import Array, ArrayLike

_SMALLEST_SIZE = 16
_Convert = Callable[[str, object], Array]


class _Ragged(NamedTuple):
    """The values of all bags in one array, and each bag's length."""

    values: np.ndarray
    lengths: np.ndarray


def pad_bags(
    indices: ArrayLike | Sequence[Any],
    offsets: ArrayLike | None = None,
    *,
    per_sample_weights: ArrayLike | Sequence[Any] | None = None,
) -> tuple[np.ndarray, ...]:
    """Flattens a ragged batch, and pads it to a power of two or to 1.5 times one.

    Batches whose lengths lie within a factor of two then have at most three shapes. It runs on the
    host, so call it outside `jit`. Give the results to `EmbeddingTables`, or to `embedding_bag`
    with `include_last_offset=True`; both ignore the padding.

    Args:
        indices: Without `offsets`, a column of bags, or a list with such a column for each feature.
            A column is a list of lists or of arrays, or a PyArrow list array, in which a null is an
            empty bag. With `offsets`, the indices of all bags, [N].
        offsets: [bags + 1], as in Arrow and TorchRec. As in a slice of an Arrow array, the first
            need not be 0.
        per_sample_weights: A factor for each index, in the same form as `indices`.

    Returns:
        `(indices, offsets)` as int32 NumPy arrays, and then the weights if there are any.

    Raises:
        TypeError, ValueError: For traced or wrongly nested input, an index that is not an int32,
            bad offsets, features with different numbers of bags, or weights that do not match.
    """
    values, lengths = _flatten("indices", indices, offsets, inputs.as_integer_array)
    limits = np.iinfo(np.int32)
    for extreme in (values.min(initial=0), values.max(initial=0)):
        if not limits.min <= extreme <= limits.max:
            raise ValueError(f"indices must fit in int32; got {extreme}")
    padding = (0, _padded_size(len(values)) - len(values))
    results = [np.pad(values.astype(np.int32), padding), np.pad(lengths, (1, 0)).cumsum(dtype="i4")]
    if per_sample_weights is not None:
        if offsets is not None and np.shape(per_sample_weights) != np.shape(indices):
            raise ValueError(
                f"per_sample_weights must have the shape of indices, {np.shape(indices)}; got "
                f"{np.shape(per_sample_weights)}"
            )
        weights = _flatten("per_sample_weights", per_sample_weights, offsets, _as_weights)
        if not np.array_equal(weights.lengths, lengths):
            raise ValueError("per_sample_weights must have as many bags as indices, each as long")
        results.append(np.pad(weights.values, padding))
    return tuple(results)


def _padded_size(count: int) -> int:
    if count >= MAX_POSITIONS:
        raise ValueError(f"there must be fewer than 2^30 indices; got {count}")
    power = max(1 << (count - 1).bit_length(), _SMALLEST_SIZE)
    three_quarters = max(power // 4 * 3, _SMALLEST_SIZE)
    return three_quarters if count <= three_quarters else min(power, MAX_POSITIONS - 1)


def _as_weights(name: str, value: object) -> Array:
    """A list may mix 1 with 0.5. Its dtype must not depend on which it happens to hold."""
    array = inputs.as_array(name, value)
    return inputs.as_float_array(name, array.astype(float) if array.dtype.kind in "iu" else array)


def _flatten(name: str, bags: Any, offsets: object, convert: _Convert) -> _Ragged:
    if offsets is not None:
        return _between_offsets(_on_host(name, bags, convert), offsets)
    if not _has_columns(name, bags):
        return _column(name, bags, convert)
    columns = [_column(f"{name}[{f}]", column, convert) for f, column in enumerate(bags)]
    for feature, column in enumerate(columns):
        if len(column.lengths) != len(columns[0].lengths):
            raise ValueError(
                f"every feature must have the same number of bags; {name}[0] has "
                f"{len(columns[0].lengths)}, and {name}[{feature}] has {len(column.lengths)}"
            )
    values = _concatenate(name, [column.values for column in columns], convert)
    return _Ragged(values, np.concatenate([column.lengths for column in columns]))


def _between_offsets(values: np.ndarray, offsets: object) -> _Ragged:
    bounds = _on_host("offsets", offsets, inputs.as_integer_array)
    if len(bounds) == 0 or bounds[0] < 0:
        raise ValueError(f"offsets must start at 0 or more; got {bounds[:1].tolist()}")
    checks.check_offset_order(bounds, len(values))
    return _Ragged(values[bounds[0] : bounds[-1]], np.diff(bounds).astype(np.int64))


def _is_arrow(value: object) -> bool:
    return hasattr(value, "value_lengths") or hasattr(value, "combine_chunks")


def _has_items(value: object) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return isinstance(value, Sized) and not is_scalar


def _has_columns(name: str, bags: Any) -> bool:
    """Whether there are three levels: features, bags and values."""
    if _is_arrow(bags):
        return False
    _check_nesting(name, bags)
    first = next((item for item in bags if len(item)), None)
    return first is not None and (_is_arrow(first) or _has_items(next(iter(first))))


def _check_nesting(name: str, bags: Any) -> None:
    if not _has_items(bags) or not all(map(_has_items, bags)):
        raise TypeError(f"{name} must be a list of bags, each a list; or pass offsets with it")


def _column(name: str, bags: Any, convert: _Convert) -> _Ragged:
    if _is_arrow(bags):
        bags = bags.combine_chunks() if hasattr(bags, "combine_chunks") else bags
        if not hasattr(bags, "value_lengths"):
            raise TypeError(
                f"{name} must be an Arrow array of lists, or a list of those, such as a table's "
                f"`columns`; got {type(bags).__name__}"
            )
        if (values := bags.flatten()).null_count:
            raise ValueError(f"{name} has a null inside a bag")
        lengths = np.asarray(bags.value_lengths().fill_null(0), np.int64)
        return _Ragged(_concatenate(name, [values], convert), lengths)
    _check_nesting(name, bags)
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    if all(type(bag) is list for bag in bags):  # One conversion is far faster than one for each.
        bags = [list(itertools.chain.from_iterable(bags))]
    return _Ragged(_concatenate(name, bags, convert), lengths)


def _concatenate(name: str, parts: Sequence[Any], convert: _Convert) -> np.ndarray:
    """Empty parts are left out, since their dtypes say nothing."""
    arrays = [_on_host(name, part, convert) for part in parts if len(part)]
    return np.concatenate(arrays or [_on_host(name, [], convert)])


def _on_host(name: str, value: object, convert: _Convert) -> np.ndarray:
    array = convert(name, value)
    if (values := inputs.concrete_values(array)) is None:
        raise TypeError(f"{name} is traced, but pad_bags needs its values; call it outside jit")
    shapes.check_rank(name, values.shape, 1)
    return values
