"""Puts the figures of `bench --json` files into performance.md, and draws its chart.

    python docs/figures.py jax-0.10.2.json jax-0.12.2.json

The first file's cases give the rows. It needs matplotlib.
"""

import json
import pathlib
import re
import statistics
import sys
from typing import Any

import matplotlib.pyplot as plt

from jax_ascend_ops import elewise
from jax_ascend_ops.harness.bench import against_fastest_peer

FOLDER = pathlib.Path(__file__).parent
# PyTorch wins or loses the first by where its second thread starts. We win the second by so much
# that it would swamp a mean.
EARLY_EXITS = ("middle differs", "first differs")
OTHER_ELEWISE = "other Elewise types"


def version(report: Any) -> str:
    return report["machine"].rpartition(", ")[2]


def ratio(value: float | None) -> str:
    return "" if value is None else f"**{value:.2f}**" if value < 0.995 else f"{value:.2f}"


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def ratios_by_operator(report: Any) -> dict[str, list[float]]:
    """Each case's speed against its fastest baseline. Elewise types left to XLA share a row."""
    ratios: dict[str, list[float]] = {}
    for row in report["results"]:
        if row["has_peers"] and not row["case"].endswith(EARLY_EXITS):
            is_other = row["operator"] in elewise.__all__ and row["implementation"] == "xla"
            name = OTHER_ELEWISE if is_other else row["operator"]
            ratios.setdefault(name, []).append(against_fastest_peer(row))
    return dict(sorted(ratios.items(), key=lambda item: item[0] == OTHER_ELEWISE))


def summary(reports: list[Any]) -> str:
    heading = [f"{version(each)}: {what}" for each in reports for what in ("mean", "worst")]
    by_report = list(map(ratios_by_operator, reports))
    rows = [
        [operator, str(len(ratios))]
        + [
            ratio(measure(each[operator]))
            for each in by_report
            for measure in (statistics.geometric_mean, min)
        ]
        for operator, ratios in by_report[0].items()
    ]
    return table(["Operator", "Cases", *heading], rows)


def cases(first: Any, *others: Any) -> str:
    by_case = [{row["case"]: row for row in report["results"]} for report in others]
    rows = []
    for result in first["results"]:
        name, seconds = result["case"], result["seconds"]
        ours, costs = seconds["ours"], (result["temporary_bytes"] / 1e6, result["compile_seconds"])
        row = [name, result["implementation"], f"{ours * 1e3:.3g}"]
        row += [f"{cost:.1f}" for cost in costs]
        for peer in ("jnp", "torch", "torch.compile"):
            row.append(ratio(seconds[peer] / ours if peer in seconds else None))
        rows.append(
            row + [ratio(against_fastest_peer(x[name])) if name in x else "" for x in by_case]
        )
    heading = ["Case", "Runs", "ms", "Temporary MB", "Compile s", "jnp", "PyTorch", "torch.compile"]
    return table(heading + [f"Fastest baseline, {version(each)}" for each in others], rows)


def draw(reports: list[Any]) -> None:
    _, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    operators = list(ratios_by_operator(reports[0]))
    for number, report in enumerate(reports):
        points = [
            (value, row + 0.25 * (number - (len(reports) - 1) / 2))
            for row, operator in enumerate(operators)
            for value in ratios_by_operator(report)[operator]
        ]
        axes.scatter(*zip(*points, strict=True), s=22, alpha=0.65, label=version(report))
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log",
        xlabel="the fastest baseline's time over ours: right of the line we are faster",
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
    for start, new in (("Operator", summary(reports)), ("Case", cases(*reports))):
        page = re.sub(rf"\| {start} \|.*\n(\|.*\n)*", new + "\n", page, count=1)
    (FOLDER / "performance.md").write_text(page)
    draw(reports)
