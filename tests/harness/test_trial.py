"""What a first run on an accelerator relies on, as far as a CPU can show it."""

import functools
import json
import os
import time
from types import SimpleNamespace

import pytest

from jax_ascend_ops.core import tuning
from jax_ascend_ops.harness import cli, device_timing
from jax_ascend_ops.harness.supervisor import supervise

JOBS = {
    "passes": lambda seconds: "",
    "is wrong": lambda seconds: "a mismatch",
    "raises": lambda seconds: 1 / 0,
    "crashes": lambda seconds: os._exit(9),
    "hangs": lambda seconds: time.sleep(600),
}


def jobs(*names):
    return [(name, JOBS[name]) for name in names]


@pytest.mark.thorough
def test_the_run_goes_on_after_a_failure_and_a_crash():
    report = supervise(functools.partial(jobs, "is wrong", "raises", "crashes", "passes"), 200, 60)
    assert (report.finished, report.not_reached) == (["passes"], [])
    assert report.failed == {
        "is wrong": "a mismatch",
        "raises": "ZeroDivisionError: division by zero",
        "crashes": "the process ended with status 9",
    }


@pytest.mark.thorough
def test_the_run_goes_on_after_a_hang():
    report = supervise(functools.partial(jobs, "hangs", "passes"), 200, patience=1)
    assert report == (["passes"], {"hangs": "no answer in 1 s"}, [])


def test_no_time_to_start_is_a_failure():
    assert list(supervise(functools.partial(jobs, "hangs"), 0.01, 60).failed) == ["starting"]


@pytest.mark.slow
def test_trial(tmp_path, capsys):
    assert cli.main(["trial", "matmul", "--output", str(tmp_path / "new")]) == 0
    assert "check: 1 passed, 0 failed\ntune: 1 passed" in capsys.readouterr().out
    tuning.read(tmp_path / "new/tuning.json")
    (result,) = json.loads((tmp_path / "new/bench.json").read_text())["results"]
    assert result["seconds"].keys() >= {"ours", "jnp"}


def test_a_gpus_time_is_the_union_of_its_streams_within_a_turn():
    def plane(name, **lines):
        def event(label, start, stop):
            return SimpleNamespace(name=label, start_ns=start, duration_ns=stop - start)

        lines = [SimpleNamespace(name=n, events=[event(*e) for e in es]) for n, es in lines.items()]
        return SimpleNamespace(name=name, lines=lines)

    host = plane("/host:CPU", Stream=[("jax_ascend_ops turn 3", 10, 100), ("launch", 0, 100)])
    gpu = plane(
        "/device:GPU:0",
        Stream1=[("earlier", 0, 12), ("kernel", 20, 40), ("later", 200, 300)],
        Stream2=[("copy", 30, 50), ("inside", 31, 33)],
        Modules=[("summary", 0, 100)],
    )
    windows, work = device_timing.read_trace(SimpleNamespace(planes=[host, gpu]))
    assert windows == {3: (10, 100)}
    assert device_timing.busy_time(work, windows[3]) == 2 + 30


def test_without_a_gpu_in_the_trace_there_is_no_figure():
    assert device_timing.median_seconds({"idle": lambda: None}, rounds=1) is None
