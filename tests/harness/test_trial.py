"""`trial`: its steps, on a CPU and on a pretended GPU, and its folder."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.harness import bench, cli, device_timing, host, suite, timing
from jax_ascend_ops.harness.suite import Case, Suite
from jax_ascend_ops.harness.trial import report as report_file
from jax_ascend_ops.harness.trial import steps
from jax_ascend_ops.harness.trial.command import trial
from jax_ascend_ops.harness.trial.folder import Folder
from jax_ascend_ops.harness.trial.report import Step
from jax_ascend_ops.harness.trial.summary import summary
from jax_ascend_ops.testing import outcome
from jax_ascend_ops.testing.comparison import Tolerance
from tests.harness.support import RELEASED_TUNING, SMALL_SINE, report_of, run_step
from tests.support import cpu_kernels


def sine_case(name, function=jao.elewise.sin):
    return Case(name, function, lambda rng: [np.float32([0, 1, 2, 3])], Tolerance(ulps=5))


def wrong_in_xla(x, *, implementation):
    return jao.elewise.sin(x, implementation=implementation) + (implementation == "xla")


def small_suites():
    cases = [sine_case("right"), sine_case("wrong", wrong_in_xla)]
    return [Suite("sin", cases, [SMALL_SINE]), Suite("cos", [sine_case("other")])]


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The harness takes the CPU for an H100. Lowering does not, so the GPU's kernels decline."""
    for module in (bench, suite, outcome):
        monkeypatch.setattr(module, "local_device", lambda: NAMED_DEVICES["h100"])


def test_workloads_with_targets_come_first_and_every_operator_is_checked_early(pretend_gpu):
    targeted = dataclasses.replace(SMALL_SINE, name="large", targets={"copy": 0.8})
    sin, cos = small_suites()
    names = steps.jobs(lambda: [dataclasses.replace(sin, workloads=[SMALL_SINE, targeted]), cos])
    checks = [
        f"check / {case} / {implementation}"
        for case in ("sin / right", "cos / other", "sin / wrong")
        for implementation in ("xla", "pallas_gpu")
    ]
    later = "tune / sin / large", "bench / sin / small", "tune / sin / small"
    assert list(names) == ["plan", "copy", "bench / sin / large", *checks, *later]


def test_a_kernel_that_did_not_run_is_declined(pretend_gpu):
    ignores = sine_case("ignores", lambda x, implementation: jao.elewise.sin(x))
    suites = [Suite("sin", [sine_case("right"), ignores])]
    for case, reason in (("right", "needs platform cuda"), ("ignores", "no call in this case")):
        step = run_step(suites, Step("check", "sin", case, "pallas_gpu"))
        assert reason in step.result["declined"]
        assert "max_error" not in step.result


def test_expected_values_come_from_the_host_whatever_the_default_device():
    first, *_, other = jax.local_devices(backend="cpu")
    devices = []
    with jax.default_device(other):
        host.run(lambda x: devices.extend((-x).devices()), [jax.device_put(1.0, other)])
    assert devices == [first]


@pytest.mark.parametrize(("before", "after"), [("cuda", "cuda,cpu"), ("cpu", "cpu"), ("", "")])
def test_the_cpu_is_added_to_the_users_platforms(before, after):
    original = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", before)
    try:
        host.enable()
        assert jax.config.values["jax_platforms"] == after
    finally:
        jax.config.update("jax_platforms", original)


def test_an_accelerator_is_timed_with_calls_queued(pretend_gpu, monkeypatch):
    clock = [0.0]

    def function(times=1):
        clock[0] += 1e-4 * times + 2e-4  # Each call, and one round trip.

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    assert timing.elapsed_seconds({"f": function}, 1)["f"] == pytest.approx(1.1e-4)


def test_a_gpu_benchmark_is_checked_and_set_beside_its_targets(pretend_gpu, monkeypatch):
    def wrong(a, b, *, implementation):
        return jao.matmul(a, b, implementation=implementation) + (implementation != "reference")

    def elapsed(functions, rounds):
        return {name: {"jnp": 4e-3, "bare jnp": 1e-3}.get(name, 2e-3) for name in functions}

    targets = {"copy": 0.8, "jnp": 1.3, "torch": 1.5, "bare matmul": 0.9, "TFLOP/s": 410}
    workload = suite.Workload(
        "product",
        lambda rng, scale: [[jax.device_put(np.ones((4, 4), np.float32))] * 2],
        wrong,
        jax.numpy.matmul,
        None,
        bytes_moved=10**6,
        operations=10**12,
        targets=targets,
    )
    monkeypatch.setattr(bench, "automatic_choice", lambda *_: "xla")
    monkeypatch.setattr(bench.baselines, "torch_for_this_device", lambda: None)
    monkeypatch.setattr(timing, "float32_matmul", lambda: lambda: None)
    monkeypatch.setattr(timing, "elapsed_seconds", elapsed)
    monkeypatch.setattr(device_timing, "busy_seconds", lambda f, rounds: dict.fromkeys(f, 1e-3))
    step = Step("bench", "matmul", "product", targets=targets)
    run_step([Suite("matmul", [], [workload])], step)
    copy = Step("copy", status="passed", result={"bytes_per_second": 1e9})
    report = report_of([copy, step, Step("check", "sin", "a"), Step("tune", "sin", "b")])
    text = "\n".join(summary(report, report.steps))
    for expected in (
        "FAILED    bench / matmul / product: xla: wrong result",
        "not tried, check: 1 of sin\nnot tried, tune: b",
        "pallas_gpu declined: it needs platform cuda",
        "2000 us [1000]; 0.5 [1] x copy, below 0.8; 2 [1] x jnp, meets 1.3; torch was not timed; "
        "0.5 [1] x bare matmul, below 0.9; 500 [1000] TFLOP/s, meets 410; WRONG RESULT",
    ):
        assert expected in text
    assert report.faulty_operators("xla") == {"matmul"}


@pytest.mark.parametrize(
    "change",
    [{"machine": "Tesla T4"}, {"sources": {"a.py": "0"}}, {"environment": {"XLA_FLAGS": "-x"}}],
)
def test_results_of_another_chip_code_or_setting_are_set_aside(tmp_path, change):
    entry = dataclasses.replace(tuning.read(RELEASED_TUNING)[0], device="NVIDIA H100 PCIe")
    earlier = report_of([Step("tune", status="passed", result={"entries": [vars(entry)]})])
    (tmp_path / "tuning.json").write_bytes(RELEASED_TUNING.read_bytes())
    Folder(tmp_path).save(earlier)
    assert entry in tuning.read(tmp_path / "tuning.json")
    planned = report_of([Step("tune")])
    assert Folder(tmp_path).resume(planned) == earlier

    folder, planned = Folder(tmp_path), dataclasses.replace(planned, **change)
    folder.save(folder.resume(planned))
    assert report_file.read(tmp_path / "trial.json") == planned
    assert report_file.read(tmp_path / "trial.1.json") == earlier
    assert tuning.read(tmp_path / "tuning.json") == tuning.read(RELEASED_TUNING)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "was not written by `trial`"),
        ({"version": 2}, "upgrade jax_ascend_ops"),
        ({"steps": [{"stage": "check"}]}, "is damaged"),
        ({"sources": []}, '"sources" is []'),
    ],
)
def test_a_file_that_cannot_be_resumed_is_refused_and_kept(tmp_path, capsys, change, message):
    report_file.write(path := tmp_path / "trial.json", report_of([]))
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["trial", "--output", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert path.read_text() == text


def test_files_that_no_trial_made_are_kept(tmp_path):
    for name in ("bench.json", "failures.txt", "failures.1.txt"):
        (tmp_path / name).write_text(f"my {name}")
    Folder(tmp_path).resume(None)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "bench.1.json": "my bench.json",
        "failures.1.txt": "my failures.1.txt",
        "failures.2.txt": "my failures.txt",
    }


def test_a_trial_that_ran_nothing_fails(tmp_path):
    assert not trial(tmp_path, None, seconds=0)
    assert "the time ran out" in (tmp_path / "failures.txt").read_text()


@cpu_kernels
@pytest.mark.slow
def test_a_trial_checks_times_tunes_and_resumes(tmp_path, capsys):
    assert not trial(tmp_path, "sin", 300, small_suites)
    assert "check: 3 passed, 1 failed, 0 declined, 0 not tried" in capsys.readouterr().out
    assert "4 of 4 elements differ" in (tmp_path / "failures.txt").read_text()
    (result,) = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert result["seconds"].keys() >= {"ours", "jnp"}
    first = report_file.read(tmp_path / "trial.json")
    ((entry,),) = [step.result["entries"] for step in first.of_stage("tune")]
    # XLA failed a check, so the file may name only the kernel.
    is_kept = entry["implementation"] != "xla"
    assert len(tuning.read(tmp_path / "tuning.json")) == is_kept

    killer, untried = [step for step in first.steps if step.operator == "cos"]
    killer.unfinished = 2
    report_file.write(tmp_path / "trial.json", first)
    assert not trial(tmp_path, None, 300, small_suites)
    second = report_file.read(tmp_path / "trial.json")
    changed = {new.name: new for new in second.steps if new not in first.steps}
    assert changed.keys() == {killer.name, untried.name}
    assert "killed 2 times" in str(changed[killer.name].failures)
    assert changed[untried.name].status == "passed"
