"""Differential testing: holds implementations against each other on your own arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.testing.comparison import Tolerance
from jax_ascend_ops.testing.comparison import compare as compare_results
from jax_ascend_ops.testing.outcome import Outcome, attempt, compiled_implementations

# Room for float32 sums in any order, and in 16 bits for a rounding that falls the other way.
_DEFAULTS = {
    np.dtype(np.float64): Tolerance(ulps=8, of_largest=1e-13),
    np.dtype(np.float32): Tolerance(ulps=8, of_largest=1e-5),
    np.dtype(np.float16): Tolerance(ulps=2, of_largest=2**-11),
    np.dtype(jnp.bfloat16): Tolerance(ulps=2, of_largest=2**-8),
}

_Implementations = Iterable[str | None] | Mapping[str, Callable[..., Any]] | None


def default_tolerance(dtype: Any) -> Tolerance:
    """What `compare` allows a result of this dtype. Integers, bool, FP8 and FP4 are exact."""
    return _DEFAULTS.get(np.dtype(dtype), Tolerance())


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `compare` found. It prints as a table.

    Attributes:
        outcomes: For each implementation, a record with `status` ("passed", "declined" or
            "FAILED"), `detail`, and `error`, the largest difference between finite values.
    """

    outcomes: dict[str | None, Outcome]

    @property
    def ok(self) -> bool:
        """Whether at least one implementation ran, and all that ran agreed."""
        statuses = {outcome.status for outcome in self.outcomes.values()}
        return statuses - {"declined"} == {"passed"}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(f"{name!s:<14} {outcome}" for name, outcome in self.outcomes.items())


def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    implementations: _Implementations = None,
    against: str | Callable[..., Any] | None = "reference",
    tolerance: Tolerance | Mapping[Any, Tolerance] | None = None,
    **kwargs: Any,
) -> Report:
    """Runs `fn(*args, implementation=name, **kwargs)` for several names, and compares the results.

    Each run gets copies of the JAX arrays, so `fn` may donate them. NaN matches NaN.

    Args:
        fn: An operator, or any function of yours that passes `implementation` on. To compare
            gradients, return them.
        implementations: Names; by default "xla" and the kernel for this machine's device. Or
            functions by name, each called as `f(*args, **kwargs)`.
        against: What gives the expected results: a name, or such a function. Its errors are
            raised, where those of the others are reported.
        tolerance: One for all floats, or some by dtype; the rest get `default_tolerance`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {type(fn).__name__}")
    allowed = _tolerances(tolerance)

    def runner(implementation: Any) -> Callable[[], Any]:
        if not callable(implementation):
            Request.of(implementation)
            implementation = functools.partial(fn, implementation=implementation)
        return functools.partial(_call_on_copies, implementation, args, kwargs)

    runners = {name: runner(each) for name, each in _by_name(implementations).items()}
    expected = runner(against)()
    if not jax.tree.leaves(expected):
        raise ValueError(f"there is nothing to compare, as the expected result is {expected!r}")
    judge = functools.partial(compare_results, expected=expected, tolerance=allowed)
    return Report({name: attempt(run, judge) for name, run in runners.items()})


def assert_agree(
    fn: Callable[..., Any], /, *args: Any, implementations: _Implementations = None, **options: Any
) -> None:
    """`compare`, raising `AssertionError` on a mismatch, or if one that you named declines."""
    __tracebackhide__ = True
    report = compare(fn, *args, implementations=implementations, **options)
    all_ran = all(outcome.status == "passed" for outcome in report.outcomes.values())
    if not (report.ok if implementations is None else all_ran):
        raise AssertionError(f"not every implementation gave the expected results:\n{report}")


def _by_name(implementations: Any) -> dict[str | None, Any]:
    if implementations is None:
        implementations = compiled_implementations()
    elif isinstance(implementations, str):
        implementations = [implementations]
    if not isinstance(implementations, Mapping):
        implementations = {name: name for name in implementations}
    if not implementations:
        raise ValueError("implementations is empty, so there is nothing to compare")
    return dict(implementations)


def _tolerances(given: Any) -> Callable[[np.dtype], Tolerance]:
    if isinstance(given, Tolerance):
        return lambda dtype: given
    by_dtype = {} if given is None else given
    if not isinstance(by_dtype, Mapping) or {*map(type, by_dtype.values())} - {Tolerance}:
        raise TypeError(f"tolerance must be a Tolerance, or a dict of them by dtype; got {given!r}")
    by_dtype = {jnp.dtype(dtype): each for dtype, each in by_dtype.items()}
    return lambda dtype: by_dtype.get(dtype, default_tolerance(dtype))


def _call_on_copies(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = jax.tree.map(
        lambda x: x.copy() if isinstance(x, jax.Array | np.ndarray) else x, (args, kwargs)
    )
    return jax.block_until_ready(function(*args, **kwargs))
