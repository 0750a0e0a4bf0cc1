"""The benchmark: ours beside its peers, and beside itself at a larger size."""

import dataclasses
import datetime
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.explain import explain
from jax_ascend_ops.harness import baselines, device_timing, timing
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.testing.outcome import compiled_implementations

FORMAT = "jax_ascend_ops.bench"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `bench` times.

    Attributes:
        rounds: Turns for each contender.
        torch_compile: Whether that peer is timed; it takes seconds to compile each case.
        scale: If not 1, each case is timed beside itself at this many times its size.
    """

    rounds: int
    torch_compile: bool = True
    scale: int = 1


def automatic_choice(workload: Workload, arrays: Sequence[jax.Array]) -> str:
    calls = explain(functools.partial(workload.ours, implementation=None), *arrays)
    return "+".join(dict.fromkeys(call.implementation for call in calls))


def bench(
    suites: Iterable[Suite], settings: Settings, report: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Prints a row for each workload as it finishes, and returns the report that --json saves.

    Given the `report` of an earlier call, it goes on with that one.
    """
    torch = baselines.torch_for_this_device()
    report = report or _start_report(torch, settings)
    for suite in suites:
        rows = []
        for workload in suite.workloads:
            try:
                rows.append({"operator": suite.operator, **_measure(workload, torch, settings)})
            except Exception as error:  # one broken kernel must not cost the other figures
                failure = report["failures"][workload.name] = f"{type(error).__name__}: {error}"
                print(f"{workload.name:<42} FAILED {failure[:500]}", flush=True)
            else:
                print(_row(rows[-1], report["copy_bytes_per_second"]), flush=True)
        report["results"] += rows
        if settings.scale == 1:
            _print_summary(suite.operator, rows)
            for name, prepare in suite.host_work.items():
                report["host_seconds"] |= timing.median_seconds({name: prepare()}, settings.rounds)
                print(f"{name:<42} {'python':<11}{report['host_seconds'][name] * 1e3:>9.3f}")
    return report


def _start_report(torch: Any, settings: Settings) -> dict[str, Any]:
    copy_rate = timing.copy_bandwidth(functools.partial(median_seconds, rounds=settings.rounds))
    peer = "no PyTorch" if torch is None else f"PyTorch {torch.__version__}"
    print(f"{describe_machine()}, {peer}; a copy moves {copy_rate / 1e9:.1f} GB/s")
    print(_PEER_HEADING if settings.scale == 1 else _GROWTH_HEADING)
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "machine": describe_machine(),
        "torch": None if torch is None else str(torch.__version__),
        "copy_bytes_per_second": copy_rate,
        "results": [],
        "failures": {},
        "host_seconds": {},
    }


def median_seconds(contenders: Mapping[str, timing.Contender], rounds: int) -> dict[str, float]:
    """On a GPU by its own clock, and elsewhere by the host's."""
    if local_device().platform == "cuda":
        if seconds := device_timing.median_seconds(contenders, rounds):
            return dict(seconds)
        print("the profiler did not see every contender on the GPU; using the host's clock")
    return timing.median_seconds(contenders, rounds)


def _compiled(workload: Workload, implementation: Any, inputs: Any) -> tuple[timing.Contender, int]:
    """A contender, and its temporary bytes."""
    program = workload.program(implementation).lower(*inputs[0]).compile()
    memory = program.memory_analysis()
    temporary_bytes = 0 if memory is None else memory.temp_size_in_bytes
    return timing.in_turn(program, inputs, workload.donated), temporary_bytes


def _measure(workload: Workload, torch: Any, settings: Settings) -> dict[str, Any]:
    inputs = workload.inputs()
    jax.clear_caches()  # so that nothing is traced or compiled already
    start = time.perf_counter()
    ours, temporary_bytes = _compiled(workload, None, inputs)
    result: dict[str, Any] = {
        "case": workload.name,
        "compile_seconds": time.perf_counter() - start,
        "implementation": automatic_choice(workload, inputs[0]),
        "bytes_moved": workload.bytes_moved,
        "temporary_bytes": temporary_bytes,
        "has_peers": workload.plain is not None,
    }
    contenders: dict[str, Callable[[], Any]] = {"ours": ours}
    if settings.scale != 1:
        larger = workload.inputs(settings.scale)
        contenders["scaled"], result["scaled_temporary_bytes"] = _compiled(workload, None, larger)
        return result | {
            "scale": settings.scale,
            "seconds": median_seconds(contenders, settings.rounds),
        }

    # The candidate that was passed over is timed too, to test that choice.
    for other in [name for name in compiled_implementations() if name != result["implementation"]]:
        try:
            contenders[other], _ = _compiled(workload, other, inputs)
        except UnsupportedError:
            continue
    contenders["jnp"] = baselines.plain_contender(workload, inputs)
    if torch is not None and workload.torch is not None:
        contenders |= baselines.torch_contenders(
            torch, workload, inputs, compiled=settings.torch_compile
        )
    if local_device().platform == "cpu":
        contenders["empty call"] = timing.empty_call(inputs)
    seconds = median_seconds(contenders, settings.rounds)
    return result | {"empty_call_seconds": seconds.pop("empty call", None), "seconds": seconds}


def against_fastest_peer(result: Mapping[str, Any], name: str = "ours") -> float:
    seconds = result["seconds"]
    return float(min(seconds[peer] for peer in baselines.NAMES if peer in seconds) / seconds[name])


_PEER_HEADING = (
    f"{'case':<42} {'runs':<11}{'ms':>9}{'GB/s':>8}{'of copy':>8}{'temp MB':>8}{'compile s':>10}"
    f"{'vs jnp':>9}{'torch':>9}{'compiled':>9}{'fastest':>9}"
)
_GROWTH_HEADING = (
    f"{'case':<42} {'runs':<11}{'ms':>9}{'scaled':>10}{'growth':>9}{'temp MB':>9}{'scaled':>9}"
)


def _row(result: Mapping[str, Any], copy_rate: float) -> str:
    seconds = result["seconds"]
    if "scaled" in seconds:
        return (
            f"{result['case']:<42} {result['implementation']:<11}{seconds['ours'] * 1e3:>9.3f}"
            f"{seconds['scaled'] * 1e3:>10.3f}{seconds['scaled'] / seconds['ours']:>8.1f}x"
            f"{result['temporary_bytes'] / 1e6:>9.1f}{result['scaled_temporary_bytes'] / 1e6:>9.1f}"
        )
    lines = []
    for name in [name for name in seconds if name not in baselines.NAMES]:
        rate = (result["bytes_moved"] or 0) / seconds[name]
        title, runs, costs = "", name, ""
        if name == "ours":
            title, runs = result["case"], result["implementation"]
            costs = f"{result['temporary_bytes'] / 1e6:>8.1f}{result['compile_seconds']:>10.2f}"
        cells = [
            f"{title:<42} {runs:<11}{seconds[name] * 1e3:>9.3f}",
            f"{rate / 1e9:>8.1f}{rate / copy_rate:>8.0%}" if rate else f"{'-':>8}{'-':>8}",
            f"{costs:>18}",
        ]
        for peer in baselines.NAMES:
            cells.append(
                f"{seconds[peer] / seconds[name]:>8.2f}x" if peer in seconds else f"{'-':>9}"
            )
        lines.append("".join(cells) + f"{against_fastest_peer(result, name):>8.2f}x")
    return "\n".join(lines)


def _print_summary(operator: str, results: Sequence[Mapping[str, Any]]) -> None:
    ratios = [against_fastest_peer(result) for result in results if result["has_peers"]]
    if len(ratios) > 2:
        print(
            f"{operator} against the fastest peer, over {len(ratios)} cases: geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
        )
