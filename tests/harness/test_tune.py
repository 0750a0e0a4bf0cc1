"""`tune`: which candidates it tries, which one it picks, and what it saves."""

import dataclasses
import functools

import jax
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.harness import cli, timing, tune
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.testing.comparison import Tolerance
from tests.harness.support import RELEASED_TUNING, SMALL_SINE, calls_of_all_cases
from tests.support import cpu_kernels, needs_gpu_kernels, tiled

BAG = functools.partial(jao.embedding_bag, mode="sum")


def test_a_candidate_must_clearly_beat_the_default():
    assert tune.best_candidate({"default": 1, "other": 0.99}, "default") == "default"
    assert tune.best_candidate({"default": 1, "other": 0.9, "best": 0.8}, "default") == "best"
    assert tune.best_candidate({"other": 5}, "default") == "other"


def tunable(calls):
    return [call for call in calls if not call.operator.is_internal]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [pytest.param("h100", marks=needs_gpu_kernels), "v5e"])
def test_every_gpu_and_tpu_kernel_has_a_sweep_and_competes_with_xla(name):
    device, swept = NAMED_DEVICES[name], set()
    for call in tunable(calls_of_all_cases()):
        kernel = call.operator.kernels.get(device.platform)
        assert kernel is None or kernel.sweep
        entries = tune.candidates(call, device).values()
        assert tuning.Entry.of(call, device, "xla", {}) in entries
        # The tuner compares tilings, to skip knobs that change nothing.
        assert choose(call, device).tiling == choose(call, device).tiling
        if any(entry.knobs and entry.implementation != "xla" for entry in entries):
            swept.add(call.operator.name)
    # The other operators' cases are so small that every set of knobs gives the same tiling.
    assert swept >= {"embedding_bag", "indexer_scores"}


@cpu_kernels
@pytest.mark.thorough
def test_every_cpu_kernel_accepts_its_sweep_and_a_file_can_store_it(tmp_path):
    swept, cpu, path = set(), NAMED_DEVICES["cpu"], tmp_path / "tuning.json"
    for call in tunable(calls_of_all_cases()):
        if (kernel := call.operator.kernels.get("cpu")) is None or call.operator.name in swept:
            continue
        defaults = [entry for entry in tune.candidates(call, cpu).values() if not entry.knobs]
        assert {entry.implementation for entry in defaults} == {"xla", "pallas_cpu"}
        for knobs in kernel.sweep:
            choose(dataclasses.replace(call, request=tiled("pallas_cpu", **knobs)), cpu)
            entry = tuning.Entry.of(call, cpu, "pallas_cpu", knobs)
            tuning.write(path, [entry])
            assert tuning.read(path) == [entry]
            swept.add(call.operator.name)
    operators = {call.operator for call in tunable(calls_of_all_cases())}
    assert swept == {operator.name for operator in operators if "cpu" in operator.kernels}


@cpu_kernels
@pytest.mark.thorough
def test_the_fastest_correct_candidate_is_saved(
    real_cache_clearing, use_suites, monkeypatch, tmp_path, capsys
):
    def make(rng, scale):
        return [[rng.standard_normal((50, 8), "f"), rng.integers(0, 50, (512, 20), "i")]]

    def tiling(arrays, implementation):
        return jao.explain(functools.partial(BAG, implementation=implementation), *arrays)[0].tiling

    def wrong_in_groups_of_16(*arrays, implementation):
        is_wrong = tiling(arrays, implementation) == tiling(arrays, tiled("xla", group=16))
        return BAG(*arrays, implementation=implementation) + is_wrong

    def fake_seconds(functions, rounds):
        fastest = {"xla group=16": 0.1, "pallas_cpu prefetch_rows=16": 0.5}
        return {label: fastest.get(label, 1.0) for label in functions}

    tolerance = Tolerance(absolute=1e-4)
    workload = Workload("bag", make, wrong_in_groups_of_16, None, None, None, tolerance, tuned=True)
    use_suites(Suite("bag", [], [workload]))
    monkeypatch.setattr(timing, "elapsed_seconds", fake_seconds)
    path = tmp_path / "tuning.json"
    path.write_bytes(RELEASED_TUNING.read_bytes())

    assert cli.main(["tune", "--output", str(path)]) == 1
    assert "xla group=16 FAILED ValueError: wrong result" in capsys.readouterr().out
    *kept, new = tuning.read(path)
    assert kept == tuning.read(RELEASED_TUNING)
    assert (new.implementation, new.knobs) == ("pallas_cpu", {"prefetch_rows": 16})
    assert {"pallas_cpu", "xla", "xla group=4"} < new.seconds.keys()

    program, arrays = jax.jit(BAG), workload.inputs()[0]
    before = program.lower(*arrays).as_text()
    jao.load_tuning(path)
    assert program.lower(*arrays).as_text() != before


def test_a_file_of_another_kind_is_refused_before_any_work(use_suites, tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("{}")
    use_suites(Suite("sin", [], [dataclasses.replace(SMALL_SINE, make=None)]))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["tune", "--output", str(path)])
    printed = capsys.readouterr()
    assert "is not a tuning file" in printed.err
    assert (printed.out, path.read_text()) == ("", "{}")
