"""Comparing results, and saying how they differ."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """How far a float may be from the expected one: the sum of three terms. Default: exact.

    Attributes:
        ulps: Units in the last place of the expected value.
        absolute: A fixed distance.
        of_largest: A share of the expected array's largest finite magnitude, for sums that cancel.
    """

    ulps: float = 0
    absolute: float = 0
    of_largest: float = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more; got {value}")


EXACT = Tolerance()


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference between finite values; `mismatch` is None for a match."""

    error: float
    mismatch: str | None


def compare(
    actual: Any, expected: Any, tolerance: Tolerance | Callable[[np.dtype], Tolerance]
) -> Comparison:
    """Compares two pytrees of arrays, with one tolerance or that of each one's dtype.

    NaN matches NaN, and exact floats must agree in sign.
    """
    got, wanted = map(jax.tree.leaves_with_path, (actual, expected))
    if len(got) != len(wanted):
        return Comparison(np.inf, f"{len(got)} results, expected {len(wanted)}")
    error, mismatches = 0.0, []
    for (path, x), (wanted_path, y) in zip(got, wanted, strict=True):
        if _dict_keys(path) != _dict_keys(wanted_path):
            names = map(jax.tree_util.keystr, (path, wanted_path))
            return Comparison(np.inf, "got result{}, expected result{}".format(*names))
        x, y = np.asarray(x), np.asarray(y)
        leaf = _compare_arrays(x, y, tolerance(y.dtype) if callable(tolerance) else tolerance)
        error = max(error, leaf.error)
        if leaf.mismatch:
            mismatches.append(f"result{jax.tree_util.keystr(path)}: {leaf.mismatch}")
    return Comparison(error, "; ".join(mismatches) or None)


def _dict_keys(path: Any) -> list[Any]:
    """Lists, tuples and named tuples may stand for each other."""
    return [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]


def unit_in_last_place(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The spacing of `dtype` at each of the float64 `values`."""
    info = jnp.finfo(dtype)
    exponents = np.frexp(np.maximum(np.abs(values), float(info.tiny)))[1]
    return np.ldexp(1.0, exponents - 1 - info.nmant)


def _compare_arrays(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Comparison:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        got, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return Comparison(np.inf, f"got {got}, expected {wanted}")
    if actual.dtype.kind == "c":
        parts = (np.stack([x.real, x.imag], -1) for x in (actual, expected))
        return _compare_arrays(next(parts), next(parts), tolerance)
    # Only elements whose bits differ are looked at, as arrays may be large.
    shape, width = actual.shape, actual.dtype.itemsize
    bits = np.dtype(f"u{width}" if width <= 8 else f"V{width}")
    places = np.flatnonzero(actual.view(bits) != expected.view(bits))
    if not places.size:
        return Comparison(0.0, None)
    with np.errstate(invalid="ignore"):
        floor = tolerance.absolute
        if tolerance.of_largest:
            sizes = np.abs(expected.astype(np.float32) if width < 4 else expected)
            floor += tolerance.of_largest * float(sizes.max(where=np.isfinite(sizes), initial=0))
        actual, expected = actual.reshape(-1)[places], expected.reshape(-1)[places]
        a, b = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(a) & np.isfinite(b)
        distance = np.where(finite, np.abs(a - b), 0)
        wrong = actual != expected
        if jnp.issubdtype(actual.dtype, jnp.floating):
            allowed = floor + tolerance.ulps * unit_in_last_place(b, actual.dtype)
            close = finite & (distance <= allowed)
            if tolerance == EXACT:
                close &= np.signbit(a) == np.signbit(b)
            wrong = ~(close | (~finite & (a == b)) | (np.isnan(a) & np.isnan(b)))
    error = float(distance.max())
    if not wrong.any():
        return Comparison(error, None)

    def describe(k: Any) -> str:
        at = np.unravel_index(places[k], shape)
        return f"{list(map(int, at))} (got {actual[k]!s}, expected {expected[k]!s})"

    first = describe(wrong.argmax())
    mismatch = f"{wrong.sum()} of {math.prod(shape)} elements differ, first at {first}"
    if (wrong & finite).any():
        excess = np.where(wrong & finite, distance, -1)
        mismatch += f", most by {excess.max():.3g} at {describe(excess.argmax())}"
    if special := (wrong & ~finite).sum():
        mismatch += f", {special} of them with NaN or infinity"
    return Comparison(error, mismatch)
