"""The differential check: every implementation on this machine against the reference."""

import collections
import contextlib
import dataclasses
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jax_ascend_ops.core.choice import KERNEL_PLATFORMS
from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.harness.compare import compare
from jax_ascend_ops.harness.suite import Case, Suite
from jax_ascend_ops.pallas import compat


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`status` is "passed", "declined" or "FAILED"; `detail` gives the error or the reason."""

    status: str
    detail: str


def local_kernels() -> list[str]:
    """The kernel implementation for this machine's hardware, if there is one."""
    platform = local_device().platform
    return [name for name in ("pallas_gpu", "pallas_tpu") if KERNEL_PLATFORMS[name] == platform]


def local_implementations() -> list[str]:
    return ["xla", *local_kernels(), "interpret_gpu", "interpret_tpu"]


@contextlib.contextmanager
def races_raise() -> Iterator[None]:
    """Before jax 0.12.1 the interpreters only print a race."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
        jax.effects_barrier()
    if "RACE DETECTED" in printed.getvalue():
        raise RuntimeError(printed.getvalue())


def _results(case: Case, implementation: str, seed: int, *, with_gradients: bool) -> Any:
    def run(*arrays: jax.Array) -> Any:
        gradients = case.gradient(*arrays, implementation=implementation) if with_gradients else ()
        return case.function(*arrays, implementation=implementation), gradients

    return jax.block_until_ready(jax.jit(run)(*case.arrays(seed)))


_reference_results = functools.lru_cache(maxsize=2)(_results)


def check_case(case: Case, implementation: str, seed: int = 0) -> Outcome:
    """Runs `case` under jit, with its gradients unless that would mean interpreting it twice."""
    with_gradients = bool(case.differentiable) and not implementation.startswith("interpret")
    try:
        with races_raise():
            values, gradients = _results(case, implementation, seed, with_gradients=with_gradients)
    except UnsupportedError as reason:
        return Outcome("declined", str(reason).rpartition("): ")[2])
    except Exception as error:  # one broken kernel must not hide the others
        compat.reset_interpreter()
        return Outcome("FAILED", f"{type(error).__name__}: {error}")

    wanted = _reference_results(case, "reference", seed, with_gradients=bool(case.differentiable))
    comparison = compare(values, wanted[0], case.tolerance)
    if comparison.mismatch:
        return Outcome("FAILED", comparison.mismatch)
    if with_gradients and (
        wrong := compare(gradients, wanted[1], case.gradient_tolerance).mismatch
    ):
        return Outcome("FAILED", f"gradient {wrong}")
    return Outcome("passed", f"error {comparison.error:.2g}")


def check(suites: Iterable[Suite], implementations: Sequence[str], seed: int) -> bool:
    """Prints a row for each case and implementation. Returns whether none failed."""
    counts: collections.Counter[str] = collections.Counter()
    for suite in suites:
        print(suite.operator)
        for case in suite.cases:
            for implementation in implementations:
                outcome = check_case(case, implementation, seed)
                counts[outcome.status] += 1
                row = f"  {case.name:<38} {implementation:<14} {outcome.status:<9} {outcome.detail}"
                print(row, flush=True)
    print(f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['declined']} declined")
    return not counts["FAILED"]
