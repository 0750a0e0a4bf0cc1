"""The `tune` command: finds the fastest correct implementation and tiling of each call."""

import dataclasses
import functools
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import Device, local_device
from jax_ascend_ops.core.dispatch import operator_p
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.implementations import ImplementationName, compiled_for
from jax_ascend_ops.core.operator import Call, Knobs, Request
from jax_ascend_ops.core.types import Array, ArrayType
from jax_ascend_ops.harness import bench, timing
from jax_ascend_ops.harness.monitor import Monitor
from jax_ascend_ops.harness.suite import InputSets, Repeatable, Workload
from jax_ascend_ops.testing.outcome import describe_error

# A candidate must beat the default by this factor. A smaller difference is likely to be noise.
_MIN_SPEEDUP = 1.03


def candidates(call: Call, device: Device) -> dict[str, tuning.Entry]:
    """Each distinct way to run `call` on `device`, by a label for printing.

    The automatic choice comes first, then the other implementation, then the sweeps of both.
    """
    with tuning.using(()):
        default = choose(call, device).implementation.name
    operator = call.operator
    backends = {
        each.name: operator.backend(each) for each in compiled_for(device) if operator.has(each)
    }
    names = sorted(backends, key=lambda name: name != default)
    settings: list[tuple[ImplementationName, Knobs]] = [(name, {}) for name in names]
    settings += [(name, knobs) for name in names for knobs in backends[name].sweep]
    found, seen = {}, []
    for name, knobs in settings:
        request = Request(name, tuple(knobs.items()))
        try:
            tiling = choose(dataclasses.replace(call, request=request), device).tiling
        except UnsupportedError:
            continue
        if (name, tiling) not in seen:
            seen.append((name, tiling))
            label = " ".join([name, *(f"{knob}={value}" for knob, value in knobs.items())])
            found[label] = tuning.Entry.of(call, device, name, knobs)
    return found


def best_candidate(seconds: Mapping[str, float], default: str) -> str:
    """The fastest candidate if it clearly beats `default` or that failed, and else `default`."""
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest if seconds[fastest] * _MIN_SPEEDUP < seconds.get(default, math.inf) else default


def calls_in(workload: Workload, arrays: Sequence[Array | ArrayType]) -> Iterator[Call]:
    """The workload's operator calls in program order, without internal steps."""
    for equation in equations_of(workload.program(None).trace(*arrays).jaxpr.jaxpr):
        if equation.primitive is operator_p and not equation.params["call"].operator.is_internal:
            yield equation.params["call"]


def tune_workload(
    workload: Workload, already_tuned: Sequence[tuning.Entry], rounds: int, monitor: Monitor
) -> Iterator[tuning.Entry]:
    """Yields an entry for each call in `workload` that has a choice and is not `already_tuned`.

    Candidates are ranked by elapsed time, which counts the gaps between their launches.
    """
    device, inputs, expected = local_device(), workload.inputs(), None
    calls, tuned = list(calls_in(workload, inputs[0])), list(already_tuned)
    # Calls that are not tuned yet run on XLA, so that a faulty kernel of one call does not fail
    # the candidates of another. Later entries override these.
    on_xla = [tuning.Entry.of(call, device, "xla", {}) for call in calls]
    for call in calls:
        options = candidates(call, device)
        if len(options) < 2 or any(entry.is_for(call) for entry in tuned):
            continue
        if expected is None:
            expected = workload.expected(inputs[0])
        correct = {}
        for label, entry in options.items():
            arguments = workload, inputs, [*on_xla, *tuned, entry], expected, monitor
            prepare = functools.partial(_compile_and_check, *arguments)
            if function := monitor.attempt(f"{call.operator.name} with {label}", prepare):
                correct[label] = function
        time_all = functools.partial(timing.elapsed_seconds, correct, rounds)
        if correct and (seconds := monitor.attempt(bench.TIMING, time_all, timed=True)):
            best = best_candidate(seconds, default=next(iter(options)))
            busy = bench.profile(correct, rounds, monitor) or {}
            tuned.append(dataclasses.replace(options[best], seconds=seconds, busy_seconds=busy))
            print(f"{workload.name}: {call.operator.name}")
            for label, median in seconds.items():
                print(f"  {label:<40}{median * 1e3:>9.3f} ms{'  chosen' if label == best else ''}")
            yield tuned[-1]


def _compile_and_check(
    workload: Workload,
    inputs: InputSets,
    entries: Sequence[tuning.Entry],
    expected: object,
    monitor: Monitor,
) -> Repeatable:
    """Compiles the workload as for a user who has loaded `entries`. Raises if it is wrong."""
    with tuning.using(entries):
        program = workload.program(None).lower(*inputs[0]).compile()
    function = timing.cycling_call(program, inputs, workload.donated)
    if mismatch := workload.mismatch(monitor.execute(function), expected):
        raise ValueError(f"wrong result: {mismatch}")
    bench.rehearse(function, monitor)
    return function


def save(path: pathlib.Path, entries: Sequence[tuning.Entry]) -> None:
    """Adds `entries` to the file, replacing any for the same device, call and extents."""
    existing = tuning.read(path) if path.is_file() else []
    tuning.write(path, tuning.merged([*existing, *entries]))


def tune(workloads: Iterable[Workload], path: pathlib.Path, rounds: int) -> bool:
    """Tunes and saves each workload. Returns True if some call was tuned and nothing failed."""
    save(path, [])  # If `path` is some other kind of file, this raises before any work is done.
    entries: list[tuning.Entry] = []
    passed = True
    for workload in workloads:
        monitor = Monitor()
        try:
            entries += tune_workload(workload, entries, rounds, monitor)
        except Exception as error:
            print(f"{workload.name} FAILED {describe_error(error)}", flush=True)
            passed = False
        for candidate, failure in monitor.failures.items():
            print(f"{workload.name}: {candidate} FAILED {failure[:500]}", flush=True)
            passed = False
        save(path, entries)
    if not entries:
        cause = ", as none has more than one way to run on this device" if passed else ""
        print(f"FAILED: no call was tuned{cause}")
        return False
    print(f"tuned {len(entries)} calls; to use the results, call jao.load_tuning({str(path)!r})")
    return passed
