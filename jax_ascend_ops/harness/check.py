"""The differential check: every implementation on this machine against the reference."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jax_ascend_ops.core.implementations import INTERPRETERS, ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.harness.suite import Case, RequestedImplementation, Suite
from jax_ascend_ops.testing.comparison import Comparison, compare
from jax_ascend_ops.testing.outcome import Outcome, attempt, compiled_implementations


def local_implementations() -> list[ImplementationName]:
    return [*compiled_implementations(), *(each.name for each in INTERPRETERS)]


def run_case(
    case: Case, implementation: RequestedImplementation, arrays: Sequence[Any]
) -> tuple[Any, Any]:
    """The results under jit, and the gradients unless they would mean interpreting it twice."""
    with_gradients = case.differentiable and not Request.of(implementation).interpreted

    def run(*arrays: jax.Array) -> tuple[Any, Any]:
        gradients = case.gradient(*arrays, implementation=implementation) if with_gradients else ()
        return case.function(*arrays, implementation=implementation), gradients

    return jax.block_until_ready(jax.jit(run)(*arrays))


def judge_case(case: Case, got: tuple[Any, Any], wanted: tuple[Any, Any]) -> Comparison:
    comparison = compare(got[0], wanted[0], case.tolerance)
    if comparison.mismatch or not got[1]:
        return comparison
    wrong = compare(got[1], wanted[1], case.gradient_tolerance).mismatch
    return Comparison(comparison.error, wrong and f"gradient {wrong}")


@functools.lru_cache(maxsize=2)
def _reference_results(case: Case, seed: int) -> tuple[Any, Any]:
    return run_case(case, "reference", case.arrays(seed))


def check_case(
    case: Case,
    implementation: RequestedImplementation,
    seed: int = 0,
    keep: Callable[[tuple[Any, Any]], None] = lambda got: None,
) -> Outcome:
    """Holds `case` against the reference. `keep` is given what `run_case` returned."""

    def judge(got: tuple[Any, Any]) -> Comparison:
        keep(got)
        return judge_case(case, got, _reference_results(case, seed))

    return attempt(lambda: run_case(case, implementation, case.arrays(seed)), judge)


class Table:
    """Prints outcomes as they come, and counts them."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._operator: str | None = None

    def add(
        self, operator: str, case: str, implementation: RequestedImplementation, outcome: Outcome
    ) -> None:
        if operator != self._operator:
            print(operator)
        self._operator = operator
        self.counts[outcome.status] += 1
        print(f"  {case:<38} {implementation or 'automatic':<14} {outcome}", flush=True)

    def finish(self) -> bool:
        """Prints the totals. Returns whether none failed."""
        passed, failed, declined = (self.counts[each] for each in ("passed", "FAILED", "declined"))
        print(f"{passed} passed, {failed} failed, {declined} declined")
        return not failed


def check(
    suites: Iterable[Suite], implementations: Sequence[ImplementationName], seed: int
) -> bool:
    """Prints a row for each case and implementation. Returns whether none failed."""
    table = Table()
    for suite in suites:
        for case in suite.cases:
            for name in implementations:
                table.add(suite.operator, case.name, name, check_case(case, name, seed))
    return table.finish()
