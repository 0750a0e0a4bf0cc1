"""Runs a trial. Only the workers use the device: if this process opened a TPU, they could not."""

import collections
import functools
import multiprocessing
import pathlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import jax

from jax_ascend_ops.harness.bench import PROFILER
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.suite import Suite
from jax_ascend_ops.harness.trial.folder import FAILURES, REPORT, Folder
from jax_ascend_ops.harness.trial.report import WHOLE_STEP, Report, Step
from jax_ascend_ops.harness.trial.steps import jobs
from jax_ascend_ops.harness.trial.summary import step_line, summary
from jax_ascend_ops.harness.trial.supervisor import CannotStart, Supervisor
from jax_ascend_ops.harness.trial.worker import Timeouts

# On a slow machine the first benchmarks give way to the checks after this share of the time.
_SHARE_BEFORE_CHECKS = 0.4
# After this many hangs an operator's other steps wait until last, since each hang costs time.
_MAX_HANGS = 3
_MAX_UNFINISHED = 2
_SECONDS_BETWEEN_SAVES = 1


def list_operators() -> list[str]:
    """The operators' names, found without opening the device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_list_operators_on_cpu).result()


def _list_operators_on_cpu() -> list[str]:
    jax.config.update("jax_platforms", "cpu")
    return [suite.operator for suite in all_suites()]


def trial(
    path: pathlib.Path,
    operator: str | None,
    seconds: float,
    list_suites: Callable[[], Sequence[Suite]] = all_suites,
    timeouts: Timeouts = Timeouts(),  # noqa: B008
) -> bool:
    """Runs the steps that the trial in the folder `path` still lacks, for at most `seconds`.

    Returns:
        True if every check has run, some passed, and nothing failed.
    """
    start, folder, report, stopped = time.time(), Folder(path), None, None
    plan, steps = Step("plan"), list[Step]()
    list_jobs = functools.partial(jobs, list_suites)
    try:
        with Supervisor(list_jobs, start + seconds, timeouts) as supervisor:
            supervisor.run([plan])
            if plan.status == "passed":
                report = folder.resume(plan.result["report"])
                steps = [
                    x for x in report.steps if operator is None or x.operator in ("", operator)
                ]
                supervisor.size = plan.result["workers"]
                print(f"{report.machine}, with {supervisor.size} processes", flush=True)
                _run(supervisor, folder, report, steps, start + seconds * _SHARE_BEFORE_CHECKS)
    except CannotStart as error:
        stopped = f"no process could open the device: {error}"
    except KeyboardInterrupt:
        stopped = "it was interrupted"
    finally:
        if report is not None:
            folder.save(report)
    if report is None:
        stopped = stopped or plan.failures.get(WHOLE_STEP) or "the time ran out during start-up"
    if stopped:
        folder.add_failure(stopped)
        print(f"FAILED: {stopped}")
    if report is None:
        return False
    print("== summary", *summary(report, steps), sep="\n")
    has_failures = bool(stopped) or any(step.failures for step in steps)
    if has_failures:
        print(f"the failures are in {path / FAILURES} in full")
    if any(step.status == "not tried" for step in steps):
        print("run the same command again to go on")
    print(f"the file to attach to a report is {path / REPORT}")
    checks = {step.status for step in steps if step.stage == "check"}
    return not has_failures and "passed" in checks and "not tried" not in checks


def _run(
    supervisor: Supervisor, folder: Folder, report: Report, steps: list[Step], checks_from: float
) -> None:
    for step in steps:
        if step.status == "not tried" and step.unfinished >= _MAX_UNFINISHED:
            step.status = "failed"
            step.failures[WHOLE_STEP] = f"the trial was killed {step.unfinished} times in this step"
    if any(PROFILER in step.failures for step in report.steps):
        supervisor.skipped.add(PROFILER)
    hangs = collections.Counter[str]()
    unreported = [step for step in steps if step.status == "not tried"]
    saved_at, saved_state = 0.0, None

    def rank(step: Step) -> tuple[int, ...]:
        gives_way = step.stage not in ("check", "copy") and time.time() > checks_from
        return hangs[step.operator] >= _MAX_HANGS, gives_way

    def on_progress() -> None:
        nonlocal saved_at, saved_state
        for step in [each for each in unreported if each.status != "not tried"]:
            unreported.remove(step)
            hangs[step.operator] += sum(x.startswith("timed out") for x in step.failures.values())
            print(step_line(step), flush=True)
        # Checks finish many times a second, and take little to repeat.
        state = [(x.status, x.unfinished, len(x.failures), len(x.result)) for x in steps]
        if state != saved_state and time.time() > saved_at + _SECONDS_BETWEEN_SAVES:
            folder.save(report)
            saved_at, saved_state = time.time(), state

    supervisor.run(steps, rank, on_progress)
    on_progress()
