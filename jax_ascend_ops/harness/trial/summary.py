"""What a trial prints: a line for each step, and a summary at the end."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from jax_ascend_ops.harness.bench import HOST_REFERENCE
from jax_ascend_ops.harness.trial.report import Report, Step, headline


def step_line(step: Step) -> str:
    details = [f"{part}: {headline(text)}" for part, text in step.failures.items()]
    if "declined" in step.result:
        details.append(step.result["declined"])
    if seconds := step.result.get("times", {}).get("seconds"):
        details.append(", ".join(f"{name} {t * 1e3:.3f} ms" for name, t in seconds.items()))
    status = "FAILED" if step.failures else step.status
    return f"{status:<9} {step.name}{': ' * bool(details)}{'; '.join(details)}"


def summary(report: Report, steps: Sequence[Step]) -> Iterator[str]:
    """Yields the lines that sum up `steps`. The most important come last."""
    yield from (step_line(step) for step in steps if step.failures)
    untried = sorted((x for x in steps if x.status == "not tried"), key=lambda x: x.stage)
    for stage, group in itertools.groupby(untried, lambda step: step.stage):
        if stage == "check":
            counts = collections.Counter(step.operator for step in group)
            names = [f"{count} of {operator}" for operator, count in counts.items()]
        else:
            names = [step.case or stage for step in group]
        yield f"not tried, {stage}: {'; '.join(names)}"
    if report.platform != "cpu":
        yield from _targets(report, steps)
    for stage in ("check", "bench", "tune"):
        counts = collections.Counter(step.status for step in steps if step.stage == stage)
        statuses = "passed", "failed", "declined", "not tried"
        yield f"{stage}: {', '.join(f'{counts[each]} {each}' for each in statuses)}"


def _targets(report: Report, steps: Sequence[Step]) -> Iterator[str]:
    """How the kernel and XLA did in each workload with targets."""
    bandwidth = report.copy_bytes_per_second
    if not (steps := [step for step in steps if step.targets and "times" in step.result]):
        return
    yield "By elapsed time and [busy time], beside the target for an H100:"
    if bandwidth:
        yield f"A copy moves {bandwidth / 1e9:.0f} GB/s"
    kernel = COMPILED_KERNELS.get(report.platform)
    for step in steps:
        times = step.result["times"]
        yield f"{step.case} (the automatic choice is {times['implementation']})"
        for name in ([kernel.name] if kernel else []) + ["xla"]:
            key = "ours" if name == times["implementation"] else name
            if key not in times["seconds"]:
                reason = times.get("skipped", {}).get(name)
                yield f"  {name:<11}{f'declined: {reason}' if reason else 'FAILED'}"
                continue
            figures = [f"{times['seconds'][key] * 1e6:.0f} us"]
            if "busy_seconds" in times:
                figures[0] += f" [{times['busy_seconds'][key] * 1e6:.0f}]"
            figures += [_figure(step, key, yardstick, bandwidth) for yardstick in step.targets]
            figures += ["WRONG RESULT"] * (name in step.failures)
            figures += ["unchecked"] * (HOST_REFERENCE in step.failures)
            yield f"  {name:<11}{'; '.join(figures)}"


def _figure(step: Step, key: str, yardstick: str, bandwidth: float | None) -> str:
    times, values = step.result["times"], []
    # Each figure is some amount divided by our time.
    amounts = {
        "copy": bandwidth and times["bytes_moved"] and times["bytes_moved"] / bandwidth,
        "bare matmul": times.get("bare_matmul_seconds"),
        "TFLOP/s": (step.result["operations"] or 0) / 1e12,
    }
    for seconds in (times["seconds"], times.get("busy_seconds", {})):
        if key in seconds and (amount := amounts.get(yardstick) or seconds.get(yardstick)):
            values.append(amount / seconds[key])
    if not values:
        return f"{yardstick} was not timed"
    target = step.targets[yardstick]
    unit = yardstick if yardstick == "TFLOP/s" else f"x {yardstick}"
    busy = "".join(f" [{round(value, 2):g}]" for value in values[1:])
    verdict = "meets" if values[0] >= target else "below"
    return f"{round(values[0], 2):g}{busy} {unit}, {verdict} {target:g}"
