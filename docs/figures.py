"""Writes the results of `bench --json` into the tables of performance.md, and draws its chart.

    python docs/figures.py jax-0.10.2.json jax-0.12.2.json

The tables have a row for each case of the first file. This needs matplotlib.
"""

import json
import pathlib
import re
import statistics
import sys

import matplotlib.pyplot as plt

from jax_ascend_ops import elewise
from jax_ascend_ops.harness import baselines
from jax_ascend_ops.harness.bench_report import Report, Result, speedup_over_fastest_baseline

FOLDER = pathlib.Path(__file__).parent
OTHER_ELEWISE = "other Elewise types"


def jax_version(report: Report) -> str:
    return report["machine"].rpartition(", ")[2]


def format_speedup(value: float | None) -> str:
    """Two decimals, in bold if ours is slower."""
    return "" if value is None else f"**{value:.2f}**" if value < 0.995 else f"{value:.2f}"


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def exits_early(result: Result) -> bool:
    """Whether it is a `tensor_equal` of arrays that differ, which need not read all their bytes.

    The summary leaves these out. With a difference in the middle, PyTorch's time depends on where
    its second thread starts. With one at the start, our speedup would dominate the mean.
    """
    return result["operator"] == "tensor_equal" and result["bytes_moved"] is None


def speedups_by_operator(report: Report) -> dict[str, list[float]]:
    """Each case's speedup over its fastest baseline. Elewise types that run on XLA share a row."""
    speedups: dict[str, list[float]] = {}
    for result in report["results"]:
        if result["has_peers"] and not exits_early(result):
            is_other = result["operator"] in elewise.__all__ and result["implementation"] == "xla"
            name = OTHER_ELEWISE if is_other else result["operator"]
            speedups.setdefault(name, []).append(speedup_over_fastest_baseline(result))
    return dict(sorted(speedups.items(), key=lambda item: item[0] == OTHER_ELEWISE))


def summary_table(reports: list[Report]) -> str:
    heading = [f"{jax_version(each)}: {what}" for each in reports for what in ("mean", "worst")]
    by_report = list(map(speedups_by_operator, reports))
    rows = [
        [operator, str(len(speedups))]
        + [
            format_speedup(statistic(each[operator]))
            for each in by_report
            for statistic in (statistics.geometric_mean, min)
        ]
        for operator, speedups in by_report[0].items()
    ]
    return table(["Operator", "Cases", *heading], rows)


def cases_table(first: Report, *others: Report) -> str:
    other_speedups = [
        {x["case"]: speedup_over_fastest_baseline(x) for x in report["results"] if x["has_peers"]}
        for report in others
    ]
    rows = []
    for result in first["results"]:
        name, seconds = result["case"], result["seconds"]
        ours, costs = seconds["ours"], (result["temporary_bytes"] / 1e6, result["compile_seconds"])
        row = [name, result["implementation"], f"{ours * 1e3:.3g}"]
        row += [f"{cost:.1f}" for cost in costs]
        # Without a baseline, "jnp" is our own reference, which is not written for speed.
        compared = seconds if result["has_peers"] else {}
        for baseline in baselines.NAMES:
            row.append(format_speedup(compared[baseline] / ours if baseline in compared else None))
        rows.append(row + [format_speedup(each.get(name)) for each in other_speedups])
    heading = [
        "Case",
        "Implementation",
        "ms",
        "Temporary MB",
        "Compile s",
        "jnp",
        "PyTorch",
        "torch.compile",
        "FBGEMM",
    ]
    return table(heading + [f"Fastest baseline, {jax_version(each)}" for each in others], rows)


def arithmetic_table(reports: list[Report]) -> str:
    """GFLOP/s of the cases that are bound by matrix products, and of the matmul timed with each."""
    rows: dict[str, list[str]] = {}
    for result in (x for report in reports for x in report["results"] if "flops" in x):
        rates = [f"{rate / 1e9:.0f}" for rate in (result["flops"], result["matmul_flops"])]
        rows.setdefault(result["case"], [result["case"]]).extend(rates)
    heading = [f"{jax_version(each)}: {what}" for each in reports for what in ("ours", "matmul")]
    return table(["GFLOP/s", *heading], list(rows.values()))


def draw(reports: list[Report]) -> None:
    _, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    operators = list(speedups_by_operator(reports[0]))
    for number, report in enumerate(reports):
        points = [
            (value, row + 0.25 * (number - (len(reports) - 1) / 2))
            for row, operator in enumerate(operators)
            for value in speedups_by_operator(report)[operator]
        ]
        axes.scatter(*zip(*points, strict=True), s=22, alpha=0.65, label=jax_version(report))
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log",
        xlabel="speedup over the fastest baseline (right of the line, ours is faster)",
    )
    axes.set_title("Each dot is one case, on 2 CPU cores")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set_yticks(range(len(operators)), operators)
    axes.invert_yaxis()
    axes.legend()
    plt.savefig(FOLDER / "performance.png", dpi=100)


if __name__ == "__main__":
    reports = [json.loads(pathlib.Path(path).read_text()) for path in sys.argv[1:]]
    page = (FOLDER / "performance.md").read_text()
    tables = summary_table(reports), arithmetic_table(reports), cases_table(*reports)
    for start, new in zip(("Operator", "GFLOP/s", "Case"), tables, strict=True):
        page = re.sub(rf"\| {start} \|.*\n(\|.*\n)*", new + "\n", page, count=1)
    (FOLDER / "performance.md").write_text(page)
    draw(reports)
