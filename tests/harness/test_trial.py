"""`trial`, and the supervisor that keeps it going after a job has crashed or hung."""

import functools
import json
import os
import time

import pytest

from jax_ascend_ops.core import tuning
from jax_ascend_ops.harness import cli
from jax_ascend_ops.harness.supervisor import supervise
from jax_ascend_ops.harness.trial import trial

JOBS = {
    "passes": lambda seconds: None,
    "is wrong": lambda seconds: "a mismatch",
    "raises": lambda seconds: 1 / 0,
    "crashes": lambda seconds: os._exit(9),
    "hangs": lambda seconds: time.sleep(600),
}


def list_jobs(*names):
    return [(name, JOBS[name]) for name in names]


def run(*names, seconds=200, job_timeout=60):
    return supervise(functools.partial(list_jobs, *names), seconds, job_timeout)


@pytest.mark.thorough
def test_later_jobs_run_after_a_failure_and_a_crash():
    summary = run("is wrong", "raises", "crashes", "passes")
    assert (summary.passed, summary.not_reached) == (["passes"], [])
    assert summary.failed == {
        "is wrong": "a mismatch",
        "raises": "ZeroDivisionError: division by zero",
        "crashes": "the process exited with status 9",
    }


@pytest.mark.thorough
def test_later_jobs_run_after_a_hang():
    summary = run("hangs", "passes", job_timeout=1)
    assert summary == (["passes"], {"hangs": "timed out after 1 s"}, [])


def test_having_no_time_to_start_is_a_failure():
    assert list(run("hangs", seconds=0.01).failed) == ["start-up"]


def test_a_trial_that_ran_nothing_fails(tmp_path):
    assert not trial(tmp_path, None, seconds=0)


@pytest.mark.slow
def test_trial_checks_tunes_and_times_an_operator(tmp_path, capsys):
    assert cli.main(["trial", "matmul", "--output", str(tmp_path / "new")]) == 0
    assert "check: 1 passed, 0 failed\ntune: 1 passed" in capsys.readouterr().out
    tuning.read(tmp_path / "new/tuning.json")
    (result,) = json.loads((tmp_path / "new/bench.json").read_text())["results"]
    assert result["seconds"].keys() >= {"ours", "jnp"}
