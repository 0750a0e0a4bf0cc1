"""Times work on a GPU's own clock, through JAX's profiler, which also sees PyTorch's kernels."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import jax

from jax_ascend_ops.harness import timing
from jax_ascend_ops.harness.suite import Timed

_CALLS_PER_TURN = 5
# Idle time around each turn. It is far more than the host's and the GPU's clocks differ by.
_MARGIN_SECONDS = 0.001
# Each turn is marked in the trace with this label and its number.
_TURN_LABEL = "jax_ascend_ops turn"

# A start and an end, in nanoseconds.
Span: TypeAlias = tuple[float, float]


def busy_seconds(functions: Mapping[str, Timed], rounds: int) -> dict[str, float] | None:
    """The median time for which a call of each function keeps the GPU busy.

    Returns None if the trace shows no GPU work for some turn.
    """
    turns = list(timing.shuffled_turns(functions, rounds))
    for function in functions.values():
        function()  # Warms up outside the trace.
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            for number, name in enumerate(turns):
                with jax.profiler.TraceAnnotation(f"{_TURN_LABEL} {number}"):
                    time.sleep(_MARGIN_SECONDS)
                    for _ in range(_CALLS_PER_TURN):
                        functions[name]()
                    time.sleep(_MARGIN_SECONDS)
        path = next(pathlib.Path(folder).rglob("*.xplane.pb"))
        turn_spans, gpu_spans = read_trace(jax.profiler.ProfileData.from_file(str(path)))
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for number, span in turn_spans.items():
        samples[turns[number]].append(busy_time(gpu_spans, span) / _CALLS_PER_TURN / 1e9)
    if not all(times and min(times) > 0 for times in samples.values()):
        return None
    return {name: statistics.median(times) for name, times in samples.items()}


def read_trace(profile: jax.profiler.ProfileData) -> tuple[dict[int, Span], list[Span]]:
    """The span of each turn by its number, and the spans of all kernels and copies on the GPU."""
    turn_spans, gpu_spans = {}, []
    for plane in profile.planes:
        for line in plane.lines:
            is_gpu_stream = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            for event in line.events:
                span = event.start_ns, event.start_ns + event.duration_ns
                if event.name.startswith(_TURN_LABEL):
                    turn_spans[int(event.name.removeprefix(_TURN_LABEL))] = span
                elif is_gpu_stream:
                    gpu_spans.append(span)
    return turn_spans, gpu_spans


def busy_time(spans: Iterable[Span], window: Span) -> float:
    """The length of the part of `window` that at least one of `spans` covers."""
    counted_until, window_end = window
    busy = 0.0
    for start, end in sorted(spans):
        busy += max(min(end, window_end) - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return busy
