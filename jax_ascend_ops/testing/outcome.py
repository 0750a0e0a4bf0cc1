"""Runs one implementation, and records whether it passed, failed or declined."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError, reason_of
from jax_ascend_ops.core.implementations import ImplementationName, compiled_for
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.testing.comparison import Comparison


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`status` is "passed", "declined" or "FAILED"; `detail` gives the error or the reason."""

    status: str
    detail: str
    error: float | None = None  # the largest difference between finite values

    def __str__(self) -> str:
        return f"{self.status:<9} {self.detail}"


def compiled_implementations() -> list[ImplementationName]:
    """XLA, and the kernels for this machine's hardware."""
    return [each.name for each in compiled_for(local_device())]


@contextlib.contextmanager
def races_raise() -> Iterator[None]:
    """Before jax 0.12.1 the interpreters only print a race."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
        jax.effects_barrier()
    if "RACE DETECTED" in printed.getvalue():
        raise RuntimeError(printed.getvalue())


def attempt(run: Callable[[], Any], judge: Callable[[Any], Comparison]) -> Outcome:
    """The outcome of `judge(run())`, whatever `run` raises."""
    try:
        with races_raise():
            results = run()
    except UnsupportedError as reason:
        return Outcome("declined", reason_of(reason))
    except Exception as error:  # one broken kernel must not hide the others
        compat.reset_interpreter()
        return Outcome("FAILED", f"{type(error).__name__}: {error}")
    comparison = judge(results)
    if comparison.mismatch:
        return Outcome("FAILED", comparison.mismatch, comparison.error)
    return Outcome("passed", f"error {comparison.error:.2g}", comparison.error)
