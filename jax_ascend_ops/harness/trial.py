"""Check, tune and bench in one bounded run, for a first meeting with an accelerator."""

import dataclasses
import functools
import json
import pathlib
import time
from collections.abc import Sequence
from typing import Any

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.files import atomic_write
from jax_ascend_ops.harness import bench, tune
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.harness.supervisor import Job, supervise
from jax_ascend_ops.testing.outcome import compiled_implementations

_ROUNDS = 3
_PATIENCE_SECONDS = 75  # at the least
_SWEEP_SECONDS = 30  # at the most, so that a job with its timing stays well within that


def _suites(operator: str | None) -> list[Suite]:
    """Those with workloads to tune come first: time may run out."""
    suites = [suite for suite in all_suites() if operator in (None, suite.operator)]
    if not suites:
        known = ", ".join(suite.operator for suite in all_suites())
        raise SystemExit(f"there is no operator {operator!r}; choose from {known}")
    return sorted(suites, key=lambda suite: not any(each.tuned for each in suite.workloads))


def _workloads(operator: str | None) -> list[tuple[Suite, Workload]]:
    pairs = [(suite, each) for suite in _suites(operator) for each in suite.workloads if each.tuned]
    return sorted(pairs, key=lambda pair: not pair[1].headline)


def _checks(folder: pathlib.Path, operator: str | None) -> Sequence[tuple[str, Job]]:
    def job(suite: Suite, seconds: float) -> str:
        return "" if check([suite], compiled_implementations(), seed=0) else "see its rows above"

    return [(suite.operator, functools.partial(job, suite)) for suite in _suites(operator)]


def _tunings(folder: pathlib.Path, operator: str | None) -> Sequence[tuple[str, Job]]:
    known: list[tuning.Entry] = []

    def job(workload: Workload, seconds: float) -> str:
        outcome = tune.tune_workload(workload, known, _ROUNDS, min(seconds / 2, _SWEEP_SECONDS))
        known.extend(outcome.entries)
        tune.save(folder / "tuning.json", outcome.entries)
        return _listed(outcome.failures)

    return [(each.name, functools.partial(job, each)) for _, each in _workloads(operator)]


def _benchmarks(folder: pathlib.Path, operator: str | None) -> Sequence[tuple[str, Job]]:
    tuning.load_tuning(folder / "tuning.json")
    path = folder / "bench.json"

    def job(suite: Suite, workload: Workload, seconds: float) -> str:
        alone = dataclasses.replace(suite, workloads=[workload], host_work={})
        before = json.loads(path.read_text()) if path.exists() else None
        report = bench.bench([alone], bench.Settings(_ROUNDS, torch_compile=False), before)
        _write(path, report)
        return str(report["failures"].get(workload.name, ""))[:200]

    return [(pair[1].name, functools.partial(job, *pair)) for pair in _workloads(operator)]


def _listed(failures: dict[str, str]) -> str:
    return "; ".join(f"{name}: {failure[:200]}" for name, failure in failures.items())


def _write(path: pathlib.Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def trial(folder: pathlib.Path, operator: str | None, seconds: float) -> bool:
    """Leaves tuning.json and bench.json in `folder`. True if all was checked and nothing failed.

    This process touches no device, which its workers could then not have.
    """
    tune.save(folder / "tuning.json", [])
    (folder / "bench.json").unlink(missing_ok=True)
    deadline, lines, passed = time.monotonic() + seconds, [], True
    patience = max(_PATIENCE_SECONDS, seconds / 6)
    stages = (("check", _checks, 1 / 3), ("tune", _tunings, 0.6), ("bench", _benchmarks, 1))
    for stage, lister, share_of_the_rest in stages:
        print(f"== {stage}", flush=True)
        allowed = (deadline - time.monotonic()) * share_of_the_rest
        report = supervise(functools.partial(lister, folder, operator), allowed, patience)
        lines.append(f"{stage}: {len(report.finished)} passed, {len(report.failed)} failed")
        lines += [f"  FAILED {name}: {failure}" for name, failure in report.failed.items()]
        lines += [f"  no time for {name}" for name in report.not_reached]
        passed &= not report.failed and not (stage == "check" and report.not_reached)
    print("== summary", *lines, f"tuning.json and bench.json are in {folder}", sep="\n")
    return passed
