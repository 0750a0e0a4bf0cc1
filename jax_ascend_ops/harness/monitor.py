"""Divides a measurement into parts, so that one which fails does not lose the others."""

from collections.abc import Callable
from typing import TypeVar

from jax_ascend_ops.testing.outcome import describe_error

T = TypeVar("T")


class Monitor:
    """Runs the parts in this process. `trial` has a subclass that also survives crashes and hangs.

    Attributes:
        failures: What went wrong, by the name of the part.
    """

    def __init__(self) -> None:
        self.failures: dict[str, str] = {}

    def attempt(self, part: str, work: Callable[[], T], *, timed: bool = False) -> T | None:
        """Returns `work()`, or None if it failed.

        Args:
            timed: Whether the work measures time, and so needs the machine to itself.
        """
        try:
            return work()
        except Exception as error:
            self.fail(part, describe_error(error))
            return None

    def execute(self, compiled: Callable[[], T]) -> T:
        """Returns `compiled()`, which has nothing left to compile and so must finish soon."""
        return compiled()

    def fail(self, part: str, description: str) -> None:
        self.failures[part] = description
