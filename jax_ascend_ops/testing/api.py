"""The public functions of `jao.testing`."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core.archives import as_path
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.testing import recording
from jax_ascend_ops.testing.comparison import EXACT, Comparison, Tolerance
from jax_ascend_ops.testing.comparison import compare as compare_results
from jax_ascend_ops.testing.outcome import Outcome, attempt, compiled_implementations
from jax_ascend_ops.testing.paths import check_writable

# These allow for float32 sums in any order, and for a 16-bit result that rounds the other way.
_DEFAULT_TOLERANCES = {
    np.dtype(np.float64): Tolerance(ulps=8, of_scale=1e-13),
    np.dtype(np.float32): Tolerance(ulps=8, of_scale=1e-5),
    np.dtype(np.float16): Tolerance(ulps=2, of_scale=2**-11),
    np.dtype(jnp.bfloat16): Tolerance(ulps=2, of_scale=2**-8),
}

_NameOrFunction: TypeAlias = ImplementationName | Callable[..., object] | None
_Implementations: TypeAlias = (
    ImplementationName
    | Iterable[ImplementationName | None]
    | Mapping[str, Callable[..., object]]
    | None
)
_Tolerances: TypeAlias = Tolerance | float | Mapping[Any, Tolerance | float] | None
_Runner: TypeAlias = Callable[[], object]


def default_tolerance(dtype: DTypeLike) -> Tolerance:
    """The tolerance that `compare` applies to results of a dtype, unless it is given another.

    Args:
        dtype: The dtype of a result.

    Returns:
        8 ULP for float64 and float32, and 2 ULP for float16 and bfloat16, plus a small fraction of
        the expected values around each element (`Tolerance.of_scale`). Every other dtype, such as
        integers, bool, FP8 and FP4, must match exactly.
    """
    return _DEFAULT_TOLERANCES.get(np.dtype(dtype), EXACT)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `compare` or `replay`. It prints as a table, and is true if `ok` is.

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
    tolerance: _Tolerances = None,
    **kwargs: object,
) -> Report:
    """Runs `fn(*args, implementation=name, **kwargs)` for several names, and compares the results.

    A plain function, which has no `implementation` argument, is compared with the function
    `against`: `compare(my_softmax, x, against=jax.nn.softmax)`.

    Each run gets its own copies of the arrays, so `fn` may donate them. NaN matches NaN. Shapes and
    dtypes must match exactly, except that a 64-bit NumPy result of `against` is first narrowed as
    JAX would narrow it.

    Args:
        fn: An operator, a function of yours that passes `implementation` on to operators, or a
            plain function. It may return any pytree of arrays. To compare gradients, have it
            return them.
        *args: Positional arguments for `fn`.
        implementations: One name or several; by default "xla" and the kernel for this machine's
            device. Or a dict of your own functions, each called as `f(*args, **kwargs)`.
        against: The source of the expected results: the name of an implementation, or a function
            called as `f(*args, **kwargs)`. An exception from it is raised, whereas one from any
            of `implementations` is recorded in the report.
        tolerance: One `Tolerance` for all floating-point results, or a dict of them by dtype.
            A number stands for `Tolerance(of_scale=number)`. Dtypes that it does not cover get
            `default_tolerance`.
        **kwargs: Keyword arguments for `fn`.

    Returns:
        A `Report` with the outcome of each implementation.

    Raises:
        TypeError: If `fn` is not callable, if it is a plain function and `against` is not a
            function, or if `tolerance` has the wrong type.
        ValueError: If an implementation's name is unknown, if `kwargs` would override that name,
            or if there is nothing to compare.
    """
    _check_function(fn)
    tolerance_of = _tolerance_by_dtype(tolerance)
    if implementations is None:
        is_plain = callable(against) and not _takes_implementation(fn, args, kwargs)
        implementations = {_name_of(fn): fn} if is_plain else compiled_implementations()
    runners = _runners(fn, implementations, args, kwargs)
    reference = _runner(fn, against, args, kwargs)
    try:
        expected = reference()
    except TypeError as error:
        if not callable(against) and not _takes_implementation(fn, args, kwargs):
            error.add_note(
                f"If {_name_of(fn)} takes no argument `implementation`, against must be the "
                f"function to compare it with; got against={against!r}."
            )
        raise
    if not jax.tree.leaves(expected):
        raise ValueError(f"there is nothing to compare, as the expected result is {expected!r}")

    def judge(actual: object) -> Comparison:
        narrowed = _narrowed(expected, actual) if callable(against) else expected
        return compare_results(actual, narrowed, tolerance_of)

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


def record(
    path: str | os.PathLike[str], fn: Callable[..., object], /, *args: object, **kwargs: object
) -> None:
    """Runs `fn(*args, **kwargs)`, and saves the arguments and results for `replay`.

    The file is a versioned .npz without pickles, in which every array keeps its exact bits.

    Args:
        path: The file to create or replace.
        fn: Any function that returns a pytree of arrays. It is not saved.
        *args: Pytrees of JAX and NumPy arrays, random keys, numbers, strings and dtypes. Bind
            anything else to `fn` with `functools.partial`.
        **kwargs: Likewise.

    Raises:
        TypeError: If an argument or a result cannot be saved.
        ValueError: If `fn` returns no arrays.
        OSError: If `path` cannot be written. That, and the arguments, are checked before `fn` runs.
    """
    file = as_path(path)
    _check_function(fn)
    check_writable(file)
    recording.write(file, args, kwargs, functools.partial(_call_on_copies, fn, args, kwargs))


def replay(
    path: str | os.PathLike[str],
    fn: Callable[..., object],
    /,
    *,
    implementations: _Implementations = None,
    tolerance: _Tolerances = None,
    like: object = None,
) -> Report:
    """Runs `fn` on the arguments that `record` saved, and compares its results with the saved ones.

    Args:
        path: A file that `record` wrote, on this machine or another.
        fn: The function that was recorded, or one that should agree with it.
        implementations: As for `compare`. Names replace any recorded `implementation`. By default
            `fn` is called once, just as it was recorded.
        tolerance: As for `compare`.
        like: Needed if the arguments hold pytrees other than dicts, lists, tuples and named tuples,
            such as an `IndexerCache`, since the file holds only their leaves. It is an example of
            each, in order; arguments like the recorded ones will do. Its leaves are not used.

    Returns:
        A `Report`, which is true if the results agree.

    Raises:
        ValueError: If the file is missing, damaged, of another kind or from a later release, if
            `like` does not match it, or if it needs JAX's 64-bit mode and that is off.
    """
    file = as_path(path)
    _check_function(fn)
    tolerance_of = _tolerance_by_dtype(tolerance)
    args, kwargs, results = recording.read(file, like)
    if implementations is None:
        implementations = {_name_of(fn): fn}
    elif not isinstance(implementations, Mapping):
        kwargs.pop("implementation", None)

    def judge(actual: object) -> Comparison:
        names = recording.leaf_names(actual)
        if sorted(names) != sorted(results):
            return Comparison(np.inf, f"got {names}, expected {list(results)}")
        expected = jax.tree.unflatten(jax.tree.structure(actual), [results[x] for x in names])
        return compare_results(actual, expected, tolerance_of)

    runners = _runners(fn, implementations, args, kwargs)
    return Report({name: attempt(run, judge) for name, run in runners.items()})


def _check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {type(fn).__name__}")


def _name_of(fn: Callable[..., object]) -> str:
    return getattr(fn, "__name__", "fn")


def _takes_implementation(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> bool:
    """Whether `fn` accepts `implementation=`. With `**kwargs`, only a call can tell."""
    code = getattr(fn, "__code__", None)
    if code and "implementation" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return True
    try:
        _call_on_copies(fn, args, kwargs | {"implementation": "xla"})
    except Exception as error:
        return not isinstance(error, TypeError)
    return True


def _runners(
    fn: Callable[..., object],
    implementations: _Implementations,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> dict[str | None, _Runner]:
    if isinstance(implementations, str):
        implementations = [cast(ImplementationName, implementations)]
    by_name: dict[str | None, _NameOrFunction]
    if isinstance(implementations, Mapping):
        by_name = dict(implementations.items())
    elif isinstance(implementations, Iterable):
        by_name = {name: name for name in implementations}
    else:
        raise TypeError(
            "implementations must be one name or several, or a dict of functions; "
            f"got {implementations!r}"
        )
    if not by_name:
        raise ValueError("implementations is empty, so there is nothing to compare")
    return {name: _runner(fn, each, args, kwargs) for name, each in by_name.items()}


def _runner(
    fn: Callable[..., object],
    implementation: _NameOrFunction,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> _Runner:
    if not callable(implementation):
        Request.of(implementation)  # An unknown name is the caller's mistake, not a failure.
        if "implementation" in kwargs:
            raise ValueError(
                f"implementation={kwargs['implementation']!r} would run in place of "
                f"{implementation!r}; name the ones to compare with `implementations` and `against`"
            )
        implementation = functools.partial(fn, implementation=implementation)
    return functools.partial(_call_on_copies, implementation, args, kwargs)


def _tolerance_by_dtype(given: object) -> Callable[[np.dtype], Tolerance]:
    if given is None:
        return default_tolerance
    if not isinstance(given, Mapping):
        for_all = _as_tolerance(given)
        return lambda dtype: for_all
    by_dtype = {jnp.dtype(dtype): _as_tolerance(each) for dtype, each in given.items()}
    return lambda dtype: by_dtype.get(dtype, default_tolerance(dtype))


def _as_tolerance(given: Any) -> Tolerance:
    if isinstance(given, Tolerance):
        return given
    is_scalar = isinstance(given, numbers.Real) or getattr(given, "shape", None) == ()
    if not is_scalar or np.asarray(given).dtype.kind in "bcSU":
        raise TypeError(
            f"tolerance must be a Tolerance, a number, or a dict of them by dtype; got {given!r}"
        )
    if not 0 <= float(given) < math.inf:
        raise ValueError(f"tolerance must be finite, and 0 or more; got {given}")
    return Tolerance(of_scale=float(given))


def _narrowed(expected: object, actual: object) -> object:
    """Narrows the 64-bit NumPy leaves of `expected` where JAX has narrowed those of `actual`."""

    def narrow(wide: object, result: object) -> object:
        if type(wide) in (int, float) and isinstance(result, jax.Array):
            wide = np.asarray(wide)
        if not (isinstance(wide, np.ndarray | np.generic) and isinstance(result, jax.Array)):
            return wide
        if (
            wide.dtype.kind not in "iufc"
            or jax.dtypes.canonicalize_dtype(wide.dtype) != result.dtype
        ):
            return wide
        with np.errstate(over="ignore"):
            narrowed = wide.astype(result.dtype)
        return narrowed if wide.dtype.kind in "fc" or np.array_equal(narrowed, wide) else wide

    (leaves, structure), results = jax.tree.flatten(expected), jax.tree.leaves(actual)
    if len(leaves) != len(results):
        return expected
    return jax.tree.unflatten(structure, map(narrow, leaves, results))


def _call_on_copies(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    args, kwargs = jax.tree.map(
        lambda x: x.copy() if isinstance(x, jax.Array | np.ndarray) else x, (args, kwargs)
    )
    return jax.block_until_ready(function(*args, **kwargs))
