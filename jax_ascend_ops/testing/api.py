"""The public functions of `jao.testing`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from jax_ascend_ops.testing.comparison import compare as compare_results
from jax_ascend_ops.testing.outcome import Outcome, attempt, compiled_implementations

# These allow for float32 sums in any order, and for a 16-bit result that rounds the other way.
_DEFAULT_TOLERANCES = {
    np.dtype(np.float64): Tolerance(ulps=8, of_largest=1e-13),
    np.dtype(np.float32): Tolerance(ulps=8, of_largest=1e-5),
    np.dtype(np.float16): Tolerance(ulps=2, of_largest=2**-11),
    np.dtype(jnp.bfloat16): Tolerance(ulps=2, of_largest=2**-8),
}

_NameOrFunction: TypeAlias = ImplementationName | Callable[..., object] | None
_Implementations: TypeAlias = (
    ImplementationName
    | Iterable[ImplementationName | None]
    | Mapping[str, Callable[..., object]]
    | None
)


def default_tolerance(dtype: DTypeLike) -> Tolerance:
    """The tolerance that `compare` applies to results of a dtype, unless it is given another.

    Args:
        dtype: The dtype of a result.

    Returns:
        8 ULP for float64 and float32, and 2 ULP for float16 and bfloat16, plus a small fraction of
        the largest expected magnitude. Every other dtype, such as integers, bool, FP8 and FP4,
        must match exactly.
    """
    return _DEFAULT_TOLERANCES.get(np.dtype(dtype), EXACT)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `compare`. It prints as a table, and is true if `ok` is.

    Attributes:
        outcomes: For each implementation, a record with three fields. `status` is "passed",
            "declined" (it does not support the call) or "FAILED". `detail` gives the error, the
            reason for declining, or the mismatch. `error` is the largest absolute difference
            between finite values, or None if the implementation returned no results.
    """

    outcomes: dict[str | None, Outcome]

    @property
    def ok(self) -> bool:
        """Whether at least one implementation passed, and none failed."""
        statuses = {outcome.status for outcome in self.outcomes.values()}
        return statuses - {"declined"} == {"passed"}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(f"{name!s:<14} {outcome}" for name, outcome in self.outcomes.items())


def compare(
    fn: Callable[..., object],
    /,
    *args: object,
    implementations: _Implementations = None,
    against: _NameOrFunction = "reference",
    tolerance: Tolerance | Mapping[Any, Tolerance] | None = None,
    **kwargs: object,
) -> Report:
    """Runs `fn(*args, implementation=name, **kwargs)` for several names, and compares the results.

    Each run gets its own copies of the arrays, so `fn` may donate them. Shapes and dtypes must
    match exactly, and NaN matches NaN.

    Args:
        fn: An operator, or any function of yours that passes `implementation` on to operators. It
            may return any pytree of arrays. To compare gradients, have it return them.
        *args: Positional arguments for `fn`.
        implementations: One name or several; by default "xla" and the kernel for this machine's
            device. Or a dict of your own functions, each called as `f(*args, **kwargs)`.
        against: The source of the expected results: the name of an implementation, or a function
            called as `f(*args, **kwargs)`. An exception from it is raised, whereas one from any
            of `implementations` is recorded in the report.
        tolerance: One `Tolerance` for all floating-point results, or a dict of them by dtype.
            Dtypes that it does not cover get `default_tolerance`.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A `Report` with the outcome of each implementation.

    Raises:
        TypeError: If `fn` is not callable, or `tolerance` has the wrong type.
        ValueError: If an implementation's name is unknown, or there is nothing to compare.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {type(fn).__name__}")
    tolerance_of = _tolerance_by_dtype(tolerance)

    def runner(implementation: _NameOrFunction) -> Callable[[], object]:
        if not callable(implementation):
            Request.of(implementation)  # An unknown name is the caller's mistake, not a failure.
            implementation = functools.partial(fn, implementation=implementation)
        return functools.partial(_call_on_copies, implementation, args, kwargs)

    runners = {name: runner(each) for name, each in _by_name(implementations).items()}
    expected = runner(against)()
    if not jax.tree.leaves(expected):
        raise ValueError(f"there is nothing to compare, as the expected result is {expected!r}")
    judge = functools.partial(compare_results, expected=expected, tolerance=tolerance_of)
    return Report({name: attempt(run, judge) for name, run in runners.items()})


def assert_agree(
    fn: Callable[..., object],
    /,
    *args: object,
    implementations: _Implementations = None,
    **options: Any,
) -> None:
    """Like `compare`, but raises instead of returning a report. It is meant for test suites.

    Args:
        fn: As for `compare`.
        *args: Positional arguments for `fn`.
        implementations: As for `compare`. Each one that you name must support the call. With the
            default, a kernel that declines the call is skipped.
        **options: `against` and `tolerance` as for `compare`, and keyword arguments for `fn`.

    Raises:
        AssertionError: If an implementation raises or gives other results, or if one that you
            named declines the call. The message holds the report.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line as the failure.
    report = compare(fn, *args, implementations=implementations, **options)
    all_passed = all(outcome.status == "passed" for outcome in report.outcomes.values())
    if not (report.ok if implementations is None else all_passed):
        raise AssertionError(f"not every implementation gave the expected results:\n{report}")


def _by_name(implementations: _Implementations) -> dict[str | None, _NameOrFunction]:
    if implementations is None:
        implementations = compiled_implementations()
    elif isinstance(implementations, str):
        implementations = [cast(ImplementationName, implementations)]
    by_name: dict[str | None, _NameOrFunction]
    if isinstance(implementations, Mapping):
        by_name = dict(implementations.items())
    else:
        by_name = {name: name for name in implementations}
    if not by_name:
        raise ValueError("implementations is empty, so there is nothing to compare")
    return by_name


def _tolerance_by_dtype(given: object) -> Callable[[np.dtype], Tolerance]:
    if isinstance(given, Tolerance):
        return lambda dtype: given
    listed = {} if given is None else given
    if not isinstance(listed, Mapping) or not all(type(x) is Tolerance for x in listed.values()):
        raise TypeError(f"tolerance must be a Tolerance, or a dict of them by dtype; got {given!r}")
    by_dtype = {jnp.dtype(dtype): each for dtype, each in listed.items()}
    return lambda dtype: by_dtype.get(dtype, default_tolerance(dtype))


def _call_on_copies(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    args, kwargs = jax.tree.map(
        lambda x: x.copy() if isinstance(x, jax.Array | np.ndarray) else x, (args, kwargs)
    )
    return jax.block_until_ready(function(*args, **kwargs))
