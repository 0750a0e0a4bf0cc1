"""Runs one implementation, and records whether it passed, failed or declined."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias, TypeVar

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError, reason_of
from jax_ascend_ops.core.implementations import ImplementationName, compiled_for
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.testing.comparison import Comparison

Status: TypeAlias = Literal["passed", "declined", "FAILED"]
_Results = TypeVar("_Results")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What happened when one implementation ran.

    Attributes:
        status: "passed"; "declined" if it does not support the call; or "FAILED" if it raised or
            its results are out of tolerance.
        detail: The size of the error, the reason for declining, or what went wrong.
        error: The largest absolute difference between finite values. None if there are no results.
    """

    status: Status
    detail: str
    error: float | None = None

    def __str__(self) -> str:
        return f"{self.status:<9} {self.detail}"


def compiled_implementations() -> list[ImplementationName]:
    """The names of XLA and of the kernels for this machine's device."""
    return [each.name for each in compiled_for(local_device())]


@contextlib.contextmanager
def races_raise() -> Iterator[None]:
    """Turns a data race that a Pallas interpreter detects into an exception.

    Before jax 0.12.1 the interpreters only print a message, so that is the only sign of a race.
    """
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
        jax.effects_barrier()
    if "RACE DETECTED" in printed.getvalue():
        raise RuntimeError(printed.getvalue())


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def attempt(run: Callable[[], _Results], judge: Callable[[_Results], Comparison]) -> Outcome:
    """The outcome of `judge(run())`. An exception from `run` becomes an outcome too."""
    try:
        with races_raise():
            results = run()
    except UnsupportedError as reason:
        return Outcome("declined", reason_of(reason))
    except Exception as error:  # One broken kernel must not stop the others from being checked.
        compat.reset_interpreter()
        return Outcome("FAILED", describe_error(error))
    comparison = judge(results)
    if comparison.mismatch:
        return Outcome("FAILED", comparison.mismatch, comparison.error)
    return Outcome("passed", f"max error {comparison.error:.2g}", comparison.error)
