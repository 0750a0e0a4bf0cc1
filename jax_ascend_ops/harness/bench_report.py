"""The benchmark's report: the JSON that `bench --json` writes, and the table that it prints.

Users and docs/figures.py read the JSON, so fields may be added but not renamed or removed.
"""

import statistics
from collections.abc import Sequence
from typing import NotRequired, TypedDict

from jax_ascend_ops.harness import baselines

FORMAT = "jax_ascend_ops.bench"
FORMAT_VERSION = 1


class Result(TypedDict):
    """The measurements of one workload.

    Attributes:
        case: The workload's name.
        operators: The operators that it calls.
        compile_seconds: The time to trace, lower and compile ours.
        implementation: What the automatic choice ran; several are joined with "+".
        temporary_bytes: The memory that ours needs besides its operands and results.
        has_peers: Whether it has a real baseline. If not, "jnp" in `seconds` is our reference.
        seconds: Median elapsed times of "ours", each baseline, and each implementation that was
            not chosen. With `--scale`, of "ours" and "scaled" instead.
        busy_seconds: On a GPU, the part of each of `seconds` in which a kernel or a copy ran.
        bare_matmul_seconds: The vendor's product of the first two arrays, through JAX or PyTorch.
        skipped: Why an implementation, a PyTorch baseline or the profiler gave no time, by name.
        empty_call_seconds: JAX's dispatch overhead for these operands. Only measured on a CPU.
        flops: For work that is bound by matrix products, our floating-point operations per second.
        matmul_flops: The same for a large float32 matmul, which was timed in turns with it.
    """

    operator: str
    case: str
    compile_seconds: float
    implementation: str
    bytes_moved: int | None
    temporary_bytes: int
    has_peers: bool
    seconds: dict[str, float]
    operators: NotRequired[list[str]]
    busy_seconds: NotRequired[dict[str, float]]
    bare_matmul_seconds: NotRequired[float]
    skipped: NotRequired[dict[str, str]]
    empty_call_seconds: NotRequired[float | None]
    flops: NotRequired[float]
    matmul_flops: NotRequired[float]
    scale: NotRequired[int]
    scaled_temporary_bytes: NotRequired[int]


class Report(TypedDict):
    """A whole run.

    Attributes:
        torch: PyTorch's version, or None if it was not timed.
        failures: The error of each workload that raised, by name.
        host_seconds: The times of `Suite.host_work`, by name.
    """

    format: str
    version: int
    date: str
    machine: str
    torch: str | None
    copy_bytes_per_second: float
    results: list[Result]
    failures: dict[str, str]
    host_seconds: dict[str, float]


def empty_report(date: str, machine: str, torch: str | None, bandwidth: float) -> Report:
    return Report(
        format=FORMAT,
        version=FORMAT_VERSION,
        date=date,
        machine=machine,
        torch=torch,
        copy_bytes_per_second=bandwidth,
        results=[],
        failures={},
        host_seconds={},
    )


def is_complete(result: Result) -> bool:
    """Whether it has the times that readers of the file count on."""
    return result["seconds"].keys() >= {"ours", "scaled" if "scale" in result else "jnp"}


def speedup_over_fastest_baseline(result: Result, name: str = "ours") -> float:
    """The fastest baseline's time divided by that of `name`."""
    seconds = result["seconds"]
    return min(seconds[each] for each in baselines.NAMES if each in seconds) / seconds[name]


def row_start(case: str, implementation: str, seconds: float) -> str:
    """The three columns that every row has."""
    return f"{case:<42} {implementation:<14}{seconds * 1e3:>9.3f}"


HEADING_START = f"{'case':<42} {'implementation':<14}{'ms':>9}"
BASELINES_HEADING = (
    "The last five columns are a baseline's time divided by ours, so above 1x ours is faster.\n"
    f"{HEADING_START}{'GB/s':>8}{'of copy':>8}{'temp MB':>8}{'compile s':>10}"
    f"{'jnp':>9}{'torch':>9}{'torch.compile':>14}{'FBGEMM':>9}{'fastest':>9}"
)
_BASELINE_COLUMN_WIDTHS = (9, 9, 14, 9)
SCALING_HEADING = f"{HEADING_START}{'scaled ms':>11}{'growth':>9}{'temp MB':>9}{'scaled MB':>11}"


def baselines_rows(result: Result, copy_bytes_per_second: float) -> str:
    """A row for the automatic choice, and one for each implementation that was not chosen."""
    seconds, rows = result["seconds"], []
    for name in [name for name in seconds if name not in baselines.NAMES]:
        case, implementation, costs = "", name, ""
        if name == "ours":
            case, implementation = result["case"], result["implementation"]
            costs = f"{result['temporary_bytes'] / 1e6:>8.1f}{result['compile_seconds']:>10.2f}"
        bandwidth = f"{'-':>8}{'-':>8}"
        if result["bytes_moved"]:
            rate = result["bytes_moved"] / seconds[name]
            bandwidth = f"{rate / 1e9:>8.1f}{rate / copy_bytes_per_second:>8.0%}"
        cells = [row_start(case, implementation, seconds[name]), bandwidth, costs.rjust(18)]
        for baseline, width in zip(baselines.NAMES, _BASELINE_COLUMN_WIDTHS, strict=True):
            speedup = f"{seconds[baseline] / seconds[name]:.2f}x" if baseline in seconds else "-"
            cells.append(speedup.rjust(width))
        rows.append("".join(cells) + f"{speedup_over_fastest_baseline(result, name):>8.2f}x")
    if busy := result.get("busy_seconds"):
        listed = ", ".join(f"{name} {busy[name] * 1e3:.3f}" for name in seconds)
        rows.append(f"{'':<43}ms for which the GPU was busy: {listed}")
    if "flops" in result:
        ours, matmul = result["flops"] / 1e9, result["matmul_flops"] / 1e9
        rows.append(f"{'':<43}{ours:.0f} GFLOP/s, where a float32 matmul reaches {matmul:.0f}")
    return "\n".join(rows)


def scaling_row(result: Result) -> str:
    usual, scaled = result["seconds"]["ours"], result["seconds"]["scaled"]
    return (
        f"{row_start(result['case'], result['implementation'], usual)}"
        f"{scaled * 1e3:>11.3f}{scaled / usual:>8.1f}x"
        f"{result['temporary_bytes'] / 1e6:>9.1f}{result['scaled_temporary_bytes'] / 1e6:>11.1f}"
    )


def print_summary(operator: str, results: Sequence[Result]) -> None:
    """Prints the mean and the worst speedup, if at least three results have baselines."""
    speedups = [speedup_over_fastest_baseline(each) for each in results if each["has_peers"]]
    if len(speedups) >= 3:
        print(
            f"{operator} against the fastest baseline, over {len(speedups)} cases: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x"
        )
