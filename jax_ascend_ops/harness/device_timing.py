"""Timing on a GPU's own clock, through the profiler, which sees PyTorch's kernels as well."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jax_ascend_ops.harness import timing

_CALLS_PER_TURN = 5
_MARGIN_SECONDS = 0.001  # far more than the two clocks differ by
_LABEL = "jax_ascend_ops turn"

Span = tuple[float, float]


def median_seconds(contenders: Mapping[str, timing.Contender], rounds: int) -> Any:
    """For each contender, how long a call keeps the GPU busy. None if the trace lacks one."""
    turns = list(timing.shuffled_turns(contenders, rounds))
    for contender in contenders.values():
        contender()
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            for number, name in enumerate(turns):
                with jax.profiler.TraceAnnotation(f"{_LABEL} {number}"):
                    time.sleep(_MARGIN_SECONDS)
                    for _ in range(_CALLS_PER_TURN):
                        contenders[name]()
                    time.sleep(_MARGIN_SECONDS)
        path = next(pathlib.Path(folder).rglob("*.xplane.pb"))
        windows, work = read_trace(jax.profiler.ProfileData.from_file(str(path)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for number, window in windows.items():
        samples[turns[number]].append(busy_time(work, window) / _CALLS_PER_TURN / 1e9)
    if not all(times and min(times) > 0 for times in samples.values()):
        return None
    return {name: statistics.median(times) for name, times in samples.items()}


def read_trace(profile: Any) -> tuple[dict[int, Span], list[Span]]:
    """The span of each turn, and those of all kernels and copies, in nanoseconds."""
    windows, work = {}, []
    for plane in profile.planes:
        for line in plane.lines:
            is_stream = _is_gpu_stream(plane.name, line.name)
            for event in line.events:
                span = event.start_ns, event.start_ns + event.duration_ns
                if event.name.startswith(_LABEL):
                    windows[int(event.name.removeprefix(_LABEL))] = span
                elif is_stream:
                    work.append(span)
    return windows, work


def _is_gpu_stream(plane: str, line: str) -> bool:
    return plane.startswith("/device:GPU") and line.startswith("Stream")


def busy_time(work: Iterable[Span], window: Span) -> float:
    """How much of `window` is covered by any of `work`."""
    busy, (reached, end) = 0.0, window
    for start, stop in sorted(work):
        busy += max(min(stop, end) - max(start, reached), 0)
        reached = max(reached, stop)
    return busy
