"""Compares results within a tolerance, and describes how they differ."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.testing.scale import local_scale


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """How far a floating-point result may be from the expected one.

    An element passes if `|actual - expected|` is at most
    `ulps * ulp(expected) + absolute + of_largest * max(|expected|) + of_scale * scale`. With all
    terms zero, which is the default, the values must be equal and zeros must have the same sign.

    Attributes:
        ulps: Units in the last place of the expected element, in the result's dtype.
        absolute: A fixed distance.
        of_largest: A fraction of the largest finite magnitude in the expected array. One mask or
            outlier widens it for every element, so prefer `of_scale`.
        of_scale: A fraction of the magnitude of the expected values around the element, leaving
            out masks, outliers and larger rows. It allows for sums whose terms cancel, and for
            subnormal numbers that are flushed to zero, other than float16's.

    Raises:
        ValueError: If a term is negative or NaN.
    """

    ulps: float = 0
    absolute: float = 0
    of_largest: float = 0
    of_scale: float = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more; got {value}")


EXACT = Tolerance()


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How two results compare.

    Attributes:
        error: The largest absolute difference between finite values.
        mismatch: A description of what is out of tolerance, or None if nothing is.
    """

    error: float
    mismatch: str | None


def compare(
    actual: object, expected: object, tolerance: Tolerance | Callable[[np.dtype], Tolerance]
) -> Comparison:
    """Compares two pytrees of arrays. NaN matches NaN.

    Args:
        tolerance: One for all arrays, or a function that gives the one for a dtype.
    """
    actual_leaves, expected_leaves = map(jax.tree.leaves_with_path, (actual, expected))
    if len(actual_leaves) != len(expected_leaves):
        return Comparison(np.inf, f"{len(actual_leaves)} results, expected {len(expected_leaves)}")
    error, mismatches = 0.0, []
    for (path, x), (expected_path, y) in zip(actual_leaves, expected_leaves, strict=True):
        if _dict_keys(path) != _dict_keys(expected_path):
            return Comparison(np.inf, f"got {_name(path)}, expected {_name(expected_path)}")
        x, y = on_host(x), on_host(y)
        leaf = _compare_arrays(x, y, tolerance(y.dtype) if callable(tolerance) else tolerance)
        error = max(error, leaf.error)
        if leaf.mismatch:
            mismatches.append(f"{_name(path)}: {leaf.mismatch}")
    return Comparison(error, "; ".join(mismatches) or None)


def on_host(leaf: object) -> np.ndarray:
    """A leaf as a NumPy array. A random key becomes its bits."""
    return np.asarray(jax.random.key_data(leaf) if is_random_key(leaf) else leaf)


def is_random_key(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"result{jax.tree_util.keystr(path)}"


def _dict_keys(path: jax.tree_util.KeyPath) -> list[Hashable]:
    """The part of a path that must match. Lists, tuples and named tuples are interchangeable."""
    return [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]


def unit_in_last_place(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The distance between neighbouring numbers of `dtype` at each of the float64 `values`."""
    info = jnp.finfo(dtype)
    exponents = np.frexp(np.maximum(np.abs(values), float(info.tiny)))[1]
    return np.ldexp(1.0, exponents - 1 - info.nmant)


def _compare_arrays(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Comparison:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        actual_type, expected_type = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return Comparison(np.inf, f"got {actual_type}, expected {expected_type}")
    if actual.dtype.kind == "c":
        actual, expected = (np.stack([x.real, x.imag], -1) for x in (actual, expected))

    # Arrays may be large, so only the elements whose bits differ are converted to float64.
    shape, itemsize = actual.shape, actual.dtype.itemsize
    bits = np.dtype(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")
    positions = np.flatnonzero(actual.view(bits) != expected.view(bits))
    if not positions.size:
        return Comparison(0.0, None)
    with np.errstate(invalid="ignore"):
        whole = expected
        actual, expected = actual.reshape(-1)[positions], expected.reshape(-1)[positions]
        a, b = actual.astype(np.float64), expected.astype(np.float64)
        is_finite = np.isfinite(a) & np.isfinite(b)
        distance = np.where(is_finite, np.abs(a - b), 0)
        is_wrong = actual != expected
        if jnp.issubdtype(actual.dtype, jnp.floating):
            is_close = is_finite & (distance <= _allowed_distance(whole, positions, tolerance))
            if tolerance == EXACT:
                is_close &= np.signbit(a) == np.signbit(b)
            is_wrong = ~(is_close | (~is_finite & (a == b)) | (np.isnan(a) & np.isnan(b)))
    error = float(distance.max())
    if not is_wrong.any():
        return Comparison(error, None)

    def describe(k: np.intp) -> str:
        index = np.unravel_index(positions[k], shape)
        return f"{list(map(int, index))} (got {actual[k]!s}, expected {expected[k]!s})"

    first = describe(is_wrong.argmax())
    mismatch = f"{is_wrong.sum()} of {math.prod(shape)} elements differ, first at {first}"
    if (is_wrong & is_finite).any():
        errors = np.where(is_wrong & is_finite, distance, -1)
        mismatch += f", largest difference {errors.max():.3g} at {describe(errors.argmax())}"
    if not_finite := (is_wrong & ~is_finite).sum():
        mismatch += f", {not_finite} of them with NaN or infinity"
    return Comparison(error, mismatch)


def _allowed_distance(
    expected: np.ndarray, positions: np.ndarray, tolerance: Tolerance
) -> np.ndarray:
    """How far the elements at these flat positions may be off, in float64."""
    dtype, values = expected.dtype, expected.reshape(-1)[positions].astype(np.float64)
    allowed = tolerance.absolute + tolerance.ulps * unit_in_last_place(values, dtype)
    if tolerance.of_largest:
        allowed += tolerance.of_largest * _largest_finite_magnitude(expected)
    if tolerance.of_scale:
        scale = local_scale(expected, tolerance.of_scale).reshape(-1)[positions]
        # XLA flushes subnormal numbers to zero. It computes narrower dtypes in float32.
        smallest_normal = np.finfo(scale.dtype).tiny
        allowed += np.maximum(tolerance.of_scale * scale.astype(np.float64), smallest_normal)
    return allowed


def _largest_finite_magnitude(x: np.ndarray) -> float:
    magnitudes = np.abs(x.astype(np.float32) if x.dtype.itemsize < 4 else x)
    return float(magnitudes.max(where=np.isfinite(magnitudes), initial=0))
