"""The `check` command: compares each implementation on this machine with the reference."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax

from jax_ascend_ops.core.implementations import INTERPRETERS, ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.harness import host
from jax_ascend_ops.harness.suite import Case, RequestedImplementation, Suite
from jax_ascend_ops.testing.comparison import Comparison, compare
from jax_ascend_ops.testing.outcome import Outcome, Status, attempt, compiled_implementations


class CaseOutput(NamedTuple):
    """A case's pytree of results, and its gradients. These are empty if none were computed."""

    results: object
    gradients: Sequence[Array]


def local_implementations() -> list[ImplementationName]:
    """XLA, the kernels for this machine's device, and the interpreters."""
    return [*compiled_implementations(), *(each.name for each in INTERPRETERS)]


def case_program(case: Case, implementation: RequestedImplementation) -> jax.stages.Wrapped:
    """The case under jit. Interpreters are slow, so they skip the gradients."""
    with_gradients = case.differentiable and not Request.of(implementation).interpreted

    def run(*arrays: jax.Array) -> CaseOutput:
        gradients = case.gradient(*arrays, implementation=implementation) if with_gradients else ()
        return CaseOutput(case.function(*arrays, implementation=implementation), gradients)

    return jax.jit(run)


def run_case(
    case: Case, implementation: RequestedImplementation, arrays: Sequence[Array]
) -> CaseOutput:
    return jax.block_until_ready(case_program(case, implementation)(*arrays))


def compare_outputs(case: Case, actual: CaseOutput, expected: CaseOutput) -> Comparison:
    """Compares the results, and then any gradients. The error is always that of the results."""
    comparison = compare(actual.results, expected.results, case.tolerance)
    if comparison.mismatch or not actual.gradients:
        return comparison
    mismatch = compare(actual.gradients, expected.gradients, case.gradient_tolerance).mismatch
    return Comparison(comparison.error, mismatch and f"gradient {mismatch}")


@functools.lru_cache(maxsize=2)
def reference_output(case: Case, seed: int) -> CaseOutput:
    """The expected output, computed on the host."""
    return host.run(case_program(case, "reference"), case.arrays(seed))


def check_case(
    case: Case,
    implementation: RequestedImplementation,
    seed: int = 0,
    on_output: Callable[[CaseOutput], None] = lambda output: None,
) -> Outcome:
    """Compares one implementation with the reference. If it runs, `on_output` gets its output."""
    if Request.of(implementation).interpreted and case.is_too_large_to_interpret:
        return Outcome("declined", "this case is too large to interpret in reasonable time")

    def judge(output: CaseOutput) -> Comparison:
        on_output(output)
        return compare_outputs(case, output, reference_output(case, seed))

    return attempt(lambda: run_case(case, implementation, case.arrays(seed)), judge)


class OutcomeTable:
    """Prints each outcome as it arrives, grouped by operator, and counts them."""

    def __init__(self) -> None:
        self.counts: collections.Counter[Status] = collections.Counter()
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
        """Prints the totals. Returns True if something passed and nothing failed."""
        counts = self.counts
        print(
            f"{counts['passed']} passed, {counts['FAILED']} failed, "
            f"{counts['declined']} declined as unsupported"
        )
        if not counts["passed"] and not counts["FAILED"]:
            print("FAILED: no case ran, so nothing was checked")
        return counts["passed"] > 0 and not counts["FAILED"]


def check(
    suites: Iterable[Suite], implementations: Sequence[ImplementationName], seed: int
) -> bool:
    """Prints a row for each case and implementation. Returns True if some ran and none failed."""
    table = OutcomeTable()
    for suite in suites:
        for case in suite.cases:
            for name in implementations:
                table.add(suite.operator, case.name, name, check_case(case, name, seed))
    return table.finish()
