"""`bench`, on a tiny workload: what it reports, and not how fast anything is."""

import dataclasses
import json

import pytest

from jax_ascend_ops.harness import baselines, bench_report, cli, timing
from jax_ascend_ops.harness.suite import Suite
from tests.harness.support import SMALL_SINE
from tests.support import ROOT

# Written by the first release, with `bench sin --match "sin, 2^12" --rounds 1 --no-torch-compile`.
RELEASED_REPORT = json.loads((ROOT / "tests/data/bench_v1.json").read_text())


@pytest.fixture
def run_bench(use_suites, monkeypatch, tmp_path):
    """A function that runs the command on some workloads, and returns its status and its JSON."""
    monkeypatch.setattr(timing, "copy_bandwidth", lambda measure: 1e10)

    def run(workloads, *options, with_torch=False):
        if not with_torch:
            monkeypatch.setattr(baselines, "torch_for_this_device", lambda: None)
        use_suites(Suite("sin", [], workloads, {"nothing": lambda: lambda: None}))
        path = tmp_path / "bench.json"
        status = cli.main(["bench", "--quick", "--rounds", "1", "--json", str(path), *options])
        return status, json.loads(path.read_text())

    return run


def field_types(record):
    return {name: type(value) for name, value in record.items()}


def test_the_report_has_every_field_of_the_released_one(run_bench, capsys):
    status, report = run_bench([SMALL_SINE])
    assert status == 0
    assert (report["format"], report["version"]) == ("jax_ascend_ops.bench", 1)
    without_torch = RELEASED_REPORT | {"torch": None}
    assert field_types(report).items() >= field_types(without_torch).items()
    (result,), (released_result,) = report["results"], RELEASED_REPORT["results"]
    assert field_types(result).items() >= field_types(released_result).items()
    assert result["seconds"].keys() >= released_result["seconds"].keys() - {"torch"}
    assert "torch" not in result["seconds"]
    assert report["host_seconds"].keys() == {"nothing"}
    assert "small" in capsys.readouterr().out


def test_arithmetic_is_reported_beside_a_matmul(run_bench, monkeypatch, capsys):
    def seconds(functions, rounds):
        return {name: 0.5 if name == "matmul" else 2.0 for name in functions}

    monkeypatch.setattr(timing, "elapsed_seconds", seconds)
    _, report = run_bench([dataclasses.replace(SMALL_SINE, operations=6 * 10**9)])
    (result,) = report["results"]
    assert (result["flops"], result["matmul_flops"]) == (3e9, 4 * 1536**3)
    assert "matmul" not in result["seconds"]
    assert "3 GFLOP/s, where a float32 matmul reaches 14" in capsys.readouterr().out


def test_a_released_report_can_be_summarised():
    (result,) = RELEASED_REPORT["results"]
    seconds = result["seconds"]
    speedup = min(seconds["jnp"], seconds["torch"]) / seconds["ours"]
    assert bench_report.speedup_over_fastest_baseline(result) == speedup
    assert bench_report.baselines_rows(result, 1e10).endswith(f"{speedup:.2f}x")


@pytest.mark.needs_package("torch")
@pytest.mark.thorough
def test_pytorch_is_a_baseline_where_it_can_use_the_device(run_bench):
    _, report = run_bench([SMALL_SINE], with_torch=True)
    is_usable = baselines.torch_for_this_device() is not None
    assert (report["torch"] is not None) == is_usable
    assert ("torch" in report["results"][0]["seconds"]) == is_usable


def test_scale_compares_a_case_with_a_larger_one(run_bench):
    _, report = run_bench([SMALL_SINE], "--scale", "3")
    (result,) = report["results"]
    assert (result["scale"], result["seconds"].keys()) == (3, {"ours", "scaled"})
    assert isinstance(result["scaled_temporary_bytes"], int)


def test_a_workload_that_raises_does_not_stop_the_others(run_bench):
    broken = dataclasses.replace(SMALL_SINE, name="broken", make=lambda rng, scale: 1 / 0)
    status, report = run_bench([broken, SMALL_SINE])
    assert status == 1
    assert report["failures"] == {"broken": "ZeroDivisionError: division by zero"}
    assert [result["case"] for result in report["results"]] == ["small"]


@pytest.mark.thorough
def test_bandwidth_counts_the_bytes_read_and_written():
    def two_seconds(functions):
        for function in functions.values():
            function()
            function()  # The second call writes into the buffer that the first returned.
        return dict.fromkeys(functions, 2.0)

    assert timing.copy_bandwidth(two_seconds) == 2**28
