"""Estimates how large the terms were from which each element of a result was computed.

Rounding errors are in proportion to those terms. So an element that is small because its terms
cancelled needs the tolerance of its neighbours, whereas a logit beside a mask or a small
probability must not get it. Only the expected values are at hand to tell these apart.
docs/testing.md states the rule, and the cases that it cannot tell apart.
"""

import numpy as np

# A pattern among the magnitudes counts only if cancellation would make it this rarely.
_CHANCE = 1e-6
# Outliers lie beyond a gap of this ratio: the first if they are all alike, as masks are, and up to
# the second if they vary, since some of their own kind may then have cancelled.
_NARROWEST_GAP, _WIDEST_GAP = 8, 1024
_MASK_SPREAD = 1.125  # Repeated outliers within this ratio of each other are masks.
# Values under this fraction of the largest may be what float32 leaves of an exact zero, as in an
# identity matrix. Masked logits look the same, except that a mask is above the ordinary size.
_NOISE, _ORDINARY_SIZE = 1e-5, 100
_LEAST_MASK = 1000  # Zeros beside nothing but negative values of this size are an additive mask.
# The margin shrinks, within its bounds, so as to allow at most this error relative to an element or
# a median.
_MAX_ERROR_OF_ELEMENT, _MAX_MARGIN = 0.4, 100
_RARE = 1 / 64  # A sign that fewer of a line's values have does not set its scale.
_MAX_ERROR_OF_TOTAL = 2**-6  # Probabilities that were rounded to bfloat16 sum to 1 within this.
_LEAST_PROBABILITY = 1e-30  # Fast exponentials stop a little short of underflowing.


def local_scale(expected: np.ndarray, fraction: float) -> np.ndarray:
    """The magnitude of which each element may be off by `fraction`.

    It is at least the element's own magnitude, and at most the largest finite one in the array.

    Args:
        expected: Floating-point values of any shape. Infinities and NaNs count as zeros.
        fraction: The tolerance, above 0. A tight one gets wider margins.

    Returns:
        An array of the same shape, in float32 or a wider dtype.
    """
    values = expected.astype(np.float32) if expected.dtype.itemsize < 4 else expected
    values = np.atleast_1d(np.where(np.isfinite(values), values, 0).squeeze())
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        if _are_probabilities(values):  # Nothing cancels in these, so each is its own measure.
            own = _element_margin(fraction) * np.maximum(values, _LEAST_PROBABILITY)
            return np.minimum(own, values.max()).reshape(expected.shape)
        if np.all((values == 0) | (values <= -_LEAST_MASK)):
            return np.abs(values).reshape(expected.shape)
        scale, remaining = np.zeros_like(values), np.ones(values.shape, bool)
        # Each round takes the values below the lowest gap, and leaves their outliers to the next.
        while values.any():
            noise, ceiling = _bounds_of_lowest_group(values)
            is_outlier = np.abs(values) > ceiling
            group = np.where(is_outlier, 0, values)
            signal = np.where(np.abs(group) > noise, group, 0)
            typical = _element_margin(fraction) * _typical_nearby(signal)
            np.minimum(np.abs(group).max(), typical, out=scale, where=remaining)
            values, remaining = np.where(is_outlier, values, 0), is_outlier
    return scale.reshape(expected.shape)


def _are_probabilities(values: np.ndarray) -> bool:
    """Whether none is negative, and along some axis each line sums to 1 or is masked out."""
    if values.min() < 0:
        return False
    totals = (values.sum(axis) for axis in range(values.ndim))
    return any(x.any() and np.all((abs(x - 1) <= _MAX_ERROR_OF_TOTAL) | (x == 0)) for x in totals)


def _bounds_of_lowest_group(values: np.ndarray) -> tuple[float, float]:
    """The largest magnitude that may be rounding noise, or 0, and the largest but for outliers."""
    ordered = np.sort(np.abs(values[values != 0]))
    noise, largest, is_signed = 0.0, float(ordered[-1]), _has_both_signs(values)
    for gap in np.flatnonzero(ordered[1:] / _NARROWEST_GAP >= ordered[:-1]):
        below, above, count_below = float(ordered[gap]), float(ordered[gap + 1]), int(gap) + 1
        if above / below < min(_NARROWEST_GAP * (largest / above), _WIDEST_GAP):
            continue
        is_mask = largest / above <= _MASK_SPREAD and len(ordered) - count_below > 1
        if is_signed and above <= _ORDINARY_SIZE and below <= _NOISE * min(largest, _ORDINARY_SIZE):
            noise = below
        elif is_mask or (below / above) ** count_below <= _CHANCE:
            return noise, below
    return noise, largest


def _typical_nearby(values: np.ndarray) -> np.ndarray:
    """The greatest of each element's magnitude and the medians of the lines through it."""
    typical = np.abs(values)
    for axis in range(values.ndim):
        # Each sign has its own median, or the many tiny negative values of a GELU would decide it.
        ordered, length = np.sort(values, axis), values.shape[axis]
        negative, positive = (x.sum(axis, keepdims=True) for x in (values < 0, values > 0))
        for count, middle in (
            (negative, (negative - 1) // 2),
            (positive, length - 1 - (positive - 1) // 2),
        ):
            median = np.take_along_axis(ordered, middle.clip(0, length - 1), axis)
            is_common = count > _RARE * (negative + positive)
            np.maximum(typical, np.where(is_common, np.abs(median), 0), out=typical)
    return typical


def _element_margin(fraction: float) -> float:
    """This allows for heavy tails, and for the large relative error of exp(a rounded number)."""
    return min(max(_MAX_ERROR_OF_ELEMENT / fraction, 1), _MAX_MARGIN)


def _has_both_signs(values: np.ndarray) -> bool:
    return bool(values.min() < 0 < values.max())
