"""From a trial's file to the support table and the shipped tuning.

The trials here are made up: they are checks of XLA on this machine, under a TPU kernel's name.
"""

import dataclasses
import functools

import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.harness.suite import Case, Suite
from jax_ascend_ops.harness.trial import report as report_file
from jax_ascend_ops.harness.trial.report import Step
from tests import hardware_trials, support_table
from tests.core.programs import Probe
from tests.harness.support import calls_in, report_of, run_step

X = np.ones((32, 128), np.float32)
PROBE = Probe("tensor_equal", np.float32, jao.tensor_equal, [X, X])


@pytest.fixture
def keep(monkeypatch, tmp_path):
    """A function that adds a v5e's trial to an empty `trials/`."""
    monkeypatch.setattr(hardware_trials, "FOLDER", tmp_path)

    def keep(*steps, date="2030-01-01", **fields):
        fields = {"platform": "tpu", "device": "TPU v5 lite", "date": date} | fields
        report = dataclasses.replace(report_of(list(steps)), **fields)
        report_file.write(tmp_path / f"{date}.json", report)

    return keep


@functools.cache
def passed_check():
    suites = [Suite("tensor_equal", [Case("ones", jao.tensor_equal, lambda rng: [X, X])])]
    step = run_step(suites, Step("check", "tensor_equal", "ones", "xla"))
    return dataclasses.replace(step, implementation="pallas_tpu", status="passed")


def failed_check():
    return dataclasses.replace(passed_check(), status="failed", failures={"the step": "wrong"})


def has_run(probe=PROBE, chip="v5e"):
    return hardware_trials.has_run("tensor_equal", probe, chip)


def test_a_passed_check_marks_its_dtype_and_chip_as_run(keep):
    assert not has_run()
    keep(passed_check())
    assert support_table.cell(PROBE, "v5e") == "run"
    assert not has_run(chip="v6e")
    assert not has_run(PROBE._replace(arrays=[X.astype(np.int8)] * 2))


def test_a_declined_check_or_a_failure_of_the_operator_does_not(keep):
    keep(dataclasses.replace(passed_check(), status="declined"))
    assert not has_run()
    keep(passed_check())
    keep(passed_check(), failed_check(), date="2030-01-02")
    assert not has_run()


@pytest.mark.parametrize(
    ("changed", "stays"), [("pallas/search/tpu.py", False), ("pallas/bag/tpu.py", True)]
)
def test_a_cell_lasts_until_its_own_kernel_changes(keep, changed, stays):
    keep(passed_check(), sources=report_file.source_digests() | {changed: "older"})
    assert has_run() == stays


def test_the_shipped_tuning_decides_on_its_chip_unless_a_file_is_loaded(
    keep, monkeypatch, tmp_path
):
    def chosen(device):
        return jao.explain(jao.tensor_equal, X, X, device=device)[0].implementation

    (call,) = calls_in(jao.tensor_equal, X, X)
    entry = tuning.Entry.of(call, NAMED_DEVICES["v5e"], "xla", {})
    keep(Step("tune", status="passed", result={"entries": [vars(entry)]}))
    on_cpu = vars(dataclasses.replace(entry, device="cpu"))
    keep(Step("tune", result={"entries": [on_cpu]}), date="2030-01-02", platform="cpu")
    assert hardware_trials.shipped_entries() == [entry]
    assert chosen("v5e") == "pallas_tpu"

    tuning.write(path := tmp_path / "shipped", hardware_trials.shipped_entries())
    monkeypatch.setattr(tuning, "SHIPPED_FILE", path)
    monkeypatch.setattr(tuning, "_shipped", tuning._shipped.__wrapped__)
    assert (chosen("v5e"), chosen("v6e")) == ("xla", "pallas_tpu")
    with tuning.using([dataclasses.replace(entry, implementation="pallas_tpu")]):
        assert chosen("v5e") == "pallas_tpu"

    keep(dataclasses.replace(failed_check(), implementation="xla"), date="2030-01-03")
    assert hardware_trials.shipped_entries() == []


def test_the_shipped_tuning_is_what_the_kept_trials_show():
    """If this fails, run `python -m tests.hardware_trials`."""
    assert tuning.read(tuning.SHIPPED_FILE) == hardware_trials.shipped_entries()
