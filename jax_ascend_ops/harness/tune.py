"""The tuner: tries each implementation and tiling of a call, and keeps the fastest right one."""

import dataclasses
import math
import pathlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import Device, local_device
from jax_ascend_ops.core.dispatch import operator_p
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.implementations import ImplementationName, compiled_for
from jax_ascend_ops.core.operator import Call, Knobs, Request
from jax_ascend_ops.harness import bench, timing
from jax_ascend_ops.harness.suite import Workload
from jax_ascend_ops.testing.comparison import compare

# A candidate must beat the built-in choice by this factor, or noise would pick the winners.
_MARGIN = 1.03


class Outcome(NamedTuple):
    """The winners of some calls, and for each candidate that was wrong or raised, how."""

    entries: list[tuning.Entry]
    failures: dict[str, str]


def candidates(call: Call, device: Device) -> dict[str, tuning.Entry]:
    """By name, each distinct way to run `call`: the built-in choice, the other, then the sweeps."""
    with tuning.using(()):
        usual = choose(call, device).implementation.name
    operator = call.operator
    backends = {
        each.name: operator.backend(each) for each in compiled_for(device) if operator.has(each)
    }
    order = sorted(backends, key=lambda name: name != usual)
    settings: list[tuple[ImplementationName, Knobs]] = [(name, {}) for name in order]
    settings += [(name, knobs) for name in order for knobs in backends[name].sweep]
    found, seen = {}, set()
    for name, knobs in settings:
        request = Request(name, tuple(knobs.items()))
        try:
            tiling = choose(dataclasses.replace(call, request=request), device).tiling
        except UnsupportedError:
            continue
        if (name, repr(tiling)) not in seen:
            seen.add((name, repr(tiling)))
            label = " ".join([name, *(f"{knob}={value}" for knob, value in knobs.items())])
            found[label] = tuning.Entry.of(call, device, name, knobs)
    return found


def winner(seconds: Mapping[str, float], usual: str) -> str:
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest if seconds[fastest] * _MARGIN < seconds.get(usual, math.inf) else usual


def calls_in(workload: Workload, arrays: Sequence[Any]) -> Iterator[Call]:
    for equation in equations_of(workload.program(None).trace(*arrays).jaxpr.jaxpr):
        if equation.primitive is operator_p and not equation.params["call"].operator.is_internal:
            yield equation.params["call"]


def tune_workload(
    workload: Workload, known: Sequence[tuning.Entry], rounds: int, seconds: float = math.inf
) -> Outcome:
    """Tunes each call in `workload` that is not `known`. After `seconds` no sweep goes on."""
    deadline, device, inputs = time.monotonic() + seconds, local_device(), workload.inputs()
    outcome, expected = Outcome([], {}), None
    calls = list(calls_in(workload, inputs[0]))
    # Calls that are not yet tuned run on XLA, so that a faulty kernel fails no other's candidates.
    by_xla = [tuning.Entry.of(call, device, "xla", {}) for call in calls]
    for call in calls:
        settled, options = [*known, *outcome.entries], candidates(call, device)
        if len(options) < 2 or any(entry.is_for(call) for entry in settled):
            continue
        if expected is None:
            reference = timing.in_turn(workload.program("reference"), inputs, workload.donated)
            expected = jax.tree.map(np.array, reference())
        contenders = {}
        for label, entry in options.items():
            if entry.knobs and time.monotonic() > deadline:
                break
            try:
                contenders[label] = _checked(workload, inputs, [*by_xla, *settled, entry], expected)
            except Exception as error:  # one broken candidate must not cost the others
                failure = f"{type(error).__name__}: {error}"
                outcome.failures[f"{call.operator.name} by {label}"] = failure
                print(
                    f"{workload.name}: {call.operator.name} by {label} FAILED {failure[:500]}",
                    flush=True,
                )
        if contenders:
            medians = bench.median_seconds(contenders, rounds)
            best = winner(medians, usual=next(iter(options)))
            outcome.entries.append(dataclasses.replace(options[best], seconds=medians))
            print(f"{workload.name}: {call.operator.name}")
            for label, median in medians.items():
                print(f"  {label:<40}{median * 1e3:>9.3f} ms{'  wins' * (label == best)}")
    return outcome


def _checked(
    workload: Workload, inputs: Any, entries: Sequence[tuning.Entry], expected: Any
) -> timing.Contender:
    """Compiled as for a user who loads `entries`. Raises if its result is wrong."""
    with tuning.using(entries):
        program = workload.program(None).lower(*inputs[0]).compile()
    contender = timing.in_turn(program, inputs, workload.donated)
    if mismatch := compare(contender(), expected, workload.tolerance).mismatch:
        raise ValueError(f"wrong result: {mismatch}")
    return contender


def save(path: pathlib.Path, entries: Sequence[tuning.Entry]) -> None:
    """Adds `entries` to the file. They replace only those for the same device and call."""
    before = tuning.read(path) if path.is_file() else []
    merged = {(each.device, each.call, *each.extents): each for each in (*before, *entries)}
    tuning.write(path, list(merged.values()))


def tune(workloads: Iterable[Workload], path: pathlib.Path, rounds: int) -> bool:
    """Saves after every workload. Returns whether nothing failed."""
    save(path, [])  # so that a file of another kind is refused at once
    entries: list[tuning.Entry] = []
    passed = True
    for workload in workloads:
        try:
            outcome = tune_workload(workload, entries, rounds)
        except Exception as error:
            print(f"{workload.name} FAILED {type(error).__name__}: {error}", flush=True)
            passed = False
            continue
        entries += outcome.entries
        passed &= not outcome.failures
        save(path, entries)
    print(f"saved {len(entries)} winners; to use them, call jao.load_tuning({str(path)!r})")
    return passed
