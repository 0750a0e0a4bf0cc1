"""The `trial` command: check, tune and bench within a time limit, for a new accelerator."""

import dataclasses
import functools
import json
import multiprocessing
import pathlib
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import jax

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.files import atomic_write
from jax_ascend_ops.harness import bench, tune
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.harness.supervisor import Job, supervise
from jax_ascend_ops.testing.outcome import compiled_implementations

_TUNING_FILE, _BENCH_FILE = OUTPUT_FILES = "tuning.json", "bench.json"
_ROUNDS = 3
_MIN_JOB_TIMEOUT_SECONDS = 75
_MAX_SWEEP_SECONDS = 30  # This leaves a tuning job ample time to measure before its timeout.
_MAX_FAILURE_LENGTH = 200


def list_operators() -> list[str]:
    """The operators' names, found without opening the device, which the workers need."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_list_operators_on_cpu).result()


def _list_operators_on_cpu() -> list[str]:
    jax.config.update("jax_platforms", "cpu")
    return [suite.operator for suite in all_suites()]


def _suites(operator: str | None) -> list[Suite]:
    """The suites to run. Time may run out, so those with workloads to tune come first."""
    suites = [suite for suite in all_suites() if operator in (None, suite.operator)]
    return sorted(suites, key=lambda suite: not any(each.tuned for each in suite.workloads))


def _workloads(operator: str | None) -> list[tuple[Suite, Workload]]:
    """The workloads to tune and time, with the headline ones first."""
    pairs = [(suite, each) for suite in _suites(operator) for each in suite.workloads if each.tuned]
    return sorted(pairs, key=lambda pair: not pair[1].headline)


def _check_jobs(folder: pathlib.Path, operator: str | None) -> Sequence[tuple[str, Job]]:
    def job(suite: Suite, seconds: float) -> str | None:
        return None if check([suite], compiled_implementations(), seed=0) else "see its rows above"

    return [(suite.operator, functools.partial(job, suite)) for suite in _suites(operator)]


def _tune_jobs(folder: pathlib.Path, operator: str | None) -> Sequence[tuple[str, Job]]:
    already_tuned: list[tuning.Entry] = []

    def job(workload: Workload, seconds: float) -> str | None:
        sweep_seconds = min(seconds / 2, _MAX_SWEEP_SECONDS)
        entries, failures = tune.tune_workload(workload, already_tuned, _ROUNDS, sweep_seconds)
        already_tuned.extend(entries)
        tune.save(folder / _TUNING_FILE, entries)
        listed = [f"{name}: {failure[:_MAX_FAILURE_LENGTH]}" for name, failure in failures.items()]
        return "; ".join(listed) or None

    return [(each.name, functools.partial(job, each)) for _, each in _workloads(operator)]


def _bench_jobs(folder: pathlib.Path, operator: str | None) -> Sequence[tuple[str, Job]]:
    tuning.load_tuning(folder / _TUNING_FILE)
    path = folder / _BENCH_FILE

    def job(suite: Suite, workload: Workload, seconds: float) -> str | None:
        # The report is kept in its file, so that it outlives a worker that crashes.
        report = json.loads(path.read_text()) if path.exists() else None
        alone = dataclasses.replace(suite, workloads=[workload], host_work={})
        report = bench.bench([alone], bench.Settings(_ROUNDS, torch_compile=False), report)
        with atomic_write(path) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
        failure = report["failures"].get(workload.name)
        return None if failure is None else failure[:_MAX_FAILURE_LENGTH]

    return [
        (workload.name, functools.partial(job, suite, workload))
        for suite, workload in _workloads(operator)
    ]


# Each stage's name, its jobs, its fraction of the time that is left when it starts, and whether the
# trial fails unless all of those jobs have run.
_STAGES = (
    ("check", _check_jobs, 1 / 3, True),
    ("tune", _tune_jobs, 0.6, False),
    ("bench", _bench_jobs, 1, False),
)


def trial(folder: pathlib.Path, operator: str | None, seconds: float) -> bool:
    """Runs the three stages, and writes tuning.json and bench.json into `folder`.

    Only the workers use the device, or list the suites, which needs it. If this process opened the
    device, they could not.

    Returns:
        True if every operator was checked and nothing failed.
    """
    tune.save(folder / _TUNING_FILE, [])
    (folder / _BENCH_FILE).unlink(missing_ok=True)
    deadline, lines, passed = time.monotonic() + seconds, [], True
    job_timeout = max(_MIN_JOB_TIMEOUT_SECONDS, seconds / 6)
    for stage, list_jobs, fraction, must_finish in _STAGES:
        print(f"== {stage}", flush=True)
        allowed = (deadline - time.monotonic()) * fraction
        summary = supervise(functools.partial(list_jobs, folder, operator), allowed, job_timeout)
        lines.append(f"{stage}: {len(summary.passed)} passed, {len(summary.failed)} failed")
        lines += [f"  FAILED {name}: {failure}" for name, failure in summary.failed.items()]
        lines += [f"  not run, for lack of time: {name}" for name in summary.not_reached]
        has_finished = bool(summary.passed) and not summary.not_reached
        passed &= not summary.failed and (has_finished or not must_finish)
    print("== summary", *lines, f"tuning.json and bench.json are in {folder}", sep="\n")
    return passed
