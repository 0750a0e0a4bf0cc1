"""The steps of a trial. This code runs in the workers, since it needs the device."""

import datetime
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence

import jax

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.dispatch import operator_p
from jax_ascend_ops.core.errors import UnsupportedError, reason_of
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS, ImplementationName
from jax_ascend_ops.harness import baselines, bench, check, info, timing, tune
from jax_ascend_ops.harness.suite import Case, Suite, Workload
from jax_ascend_ops.harness.trial.report import WHOLE_STEP, Report, Step, source_digests
from jax_ascend_ops.harness.trial.worker import Job, WorkerMonitor
from jax_ascend_ops.testing.outcome import compiled_implementations

_ROUNDS = 5
# What one worker may need for a large workload with its baselines, on the host and on a GPU.
_HOST_BYTES_PER_WORKER, _GPU_BYTES_PER_WORKER = 6 * 10**9, 5 * 10**9


def jobs(list_suites: Callable[[], Sequence[Suite]]) -> dict[str, Job]:
    """The work of each step by its name, including that of the step which lists the others."""
    pairs = list(_steps(list_suites()))
    plan = functools.partial(_plan, [step for step, _ in pairs])
    return {Step("plan").name: plan} | {step.name: job for step, job in pairs}


def _steps(suites: Sequence[Suite]) -> Iterator[tuple[Step, Job]]:
    """Yields the steps with the most valuable first, since time may run out."""
    workloads = [(suite.operator, each) for suite in suites for each in suite.workloads]
    first = [(operator, each) for operator, each in workloads if each.targets]
    others = [(operator, each) for operator, each in workloads if each.tuned and not each.targets]

    def timed(pairs: Sequence[tuple[str, Workload]]) -> Iterator[tuple[Step, Job]]:
        for operator, workload in pairs:
            targets = {str(name): value for name, value in workload.targets.items()}
            step = Step("bench", operator, workload.name, targets=targets)
            yield step, functools.partial(_bench, operator, workload)

    def tuned(pairs: Sequence[tuple[str, Workload]]) -> Iterator[tuple[Step, Job]]:
        for operator, workload in pairs:
            yield Step("tune", operator, workload.name), functools.partial(_tune, workload)

    yield Step("copy"), _copy
    yield from timed(first)
    # Every operator's first case comes before any operator's second.
    for cases in itertools.zip_longest(*(suite.cases for suite in suites)):
        for suite, case in zip(suites, cases, strict=True):
            for name in compiled_implementations() if case else ():
                step = Step("check", suite.operator, case.name, name)
                yield step, functools.partial(_check, case, name)
    yield from tuned(first)
    yield from timed(others)
    yield from tuned(others)


def _plan(steps: list[Step], monitor: WorkerMonitor) -> None:
    device, now = local_device(), datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    machine, sources = info.describe_machine(), source_digests()
    report = Report(now, machine, device.platform, device.kind, info.facts(), sources, steps)
    monitor.record(report=report, workers=_worker_count())


def _worker_count() -> int:
    """As many as there are cores and memory for. Only one process can open a TPU."""
    if local_device().platform == "tpu":
        return 1
    limits = [info.cores()]
    if hasattr(os, "sysconf"):
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits.append(host_bytes // _HOST_BYTES_PER_WORKER)
    if device_bytes := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        limits.append(device_bytes // _GPU_BYTES_PER_WORKER)
    return max(min(limits), 1)


def _copy(monitor: WorkerMonitor) -> None:
    measure = functools.partial(timing.elapsed_seconds, rounds=_ROUNDS)
    bandwidth = monitor.attempt(bench.TIMING, lambda: timing.copy_bandwidth(measure), timed=True)
    monitor.record(bytes_per_second=bandwidth)


def _check(case: Case, name: ImplementationName, monitor: WorkerMonitor) -> None:
    arrays = case.arrays()
    try:
        traced = check.case_program(case, name).trace(*arrays)
        equations = equations_of(traced.jaxpr.jaxpr)
        calls = [each.params["call"] for each in equations if each.primitive is operator_p]
        calls = [call for call in calls if call.request.name == name]
        monitor.record(
            operators=sorted({call.operator.name for call in calls}),
            # A call with an empty array proves nothing about its dtypes.
            calls=sorted({tuning.call_key(x) for x in calls if 0 not in tuning.extents_of(x)}),
        )
        if IMPLEMENTATIONS[name].is_kernel and not calls:
            monitor.record(declined="no call in this case reaches the kernel")
            return
        program = traced.lower().compile()
    except UnsupportedError as reason:
        monitor.record(declined=reason_of(reason))
        return
    actual = monitor.execute(lambda: jax.device_get(program(*arrays)))
    comparison = check.compare_outputs(case, actual, check.reference_output(case, 0))
    if comparison.mismatch:
        monitor.fail(WHOLE_STEP, f"wrong result: {comparison.mismatch}")
    else:
        monitor.record(max_error=comparison.error)


def _bench(operator: str, workload: Workload, monitor: WorkerMonitor) -> None:
    torch = monitor.attempt("import torch", baselines.torch_for_this_device)
    settings = bench.Settings(_ROUNDS, torch_compile=False, checked=True)
    monitor.record(
        times=bench.measure(operator, workload, torch, settings, monitor),
        operations=workload.operations,
        torch=None if torch is None else str(torch.__version__),
    )


def _tune(workload: Workload, monitor: WorkerMonitor) -> None:
    entries = []
    for entry in tune.tune_workload(workload, (), _ROUNDS, monitor):
        entries.append(json.loads(json.dumps(vars(entry))))  # The file has lists for tuples.
        monitor.record(entries=entries)
    if not entries and not monitor.failures:
        monitor.record(declined="no call has more than one way to run on this device")
