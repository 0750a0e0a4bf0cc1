"""Tuning files and the tuner, with no accelerator: by `explain`, and on the CPU's own knobs."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.core.dispatch import operator_p
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.harness import bench, cli, tune
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import ROOT, cpu_kernels, needs_gpu_kernels, on_cpu_only, spec, tiled

RELEASED = ROOT / "tests/data/tuning_v1.json"
BAG = functools.partial(jao.embedding_bag, mode="sum")


@pytest.fixture(autouse=True)
def only_the_bag_is_forgotten(monkeypatch, request):
    """Clearing all of JAX's caches would slow down every later test."""
    monkeypatch.setattr(tuning, "_loaded", ())
    if not request.node.get_closest_marker("thorough"):
        monkeypatch.setattr(jax, "clear_caches", lambda: None)


def bag_operands(bags=4096, width=128, dtype=jnp.float32):
    return spec((500_000, width), dtype), spec((32 * bags,), jnp.int32), spec((bags,), jnp.int32)


def choice(function, *operands, device):
    (call,) = jao.explain(function, *operands, device=device)
    return f"{call.implementation}: {call.tiling} {call.declined}"


def test_a_released_file_steers_near_calls_on_its_devices():
    usual = choice(BAG, *bag_operands(), device="v6e")
    jao.load_tuning(RELEASED)
    assert "rows_in_flight=16," in choice(BAG, *bag_operands(), device="v5e")
    assert "rows_in_flight=16," in choice(BAG, *bag_operands(2048), device="v5e")
    assert choice(BAG, *bag_operands(100), device="v5e").startswith("xla")  # the nearer entry
    assert "group=4" in choice(BAG, *bag_operands(), device="cpu")
    square = spec((4096, 4096), jnp.bfloat16)
    assert "tile=(512, 512, 2048)" in choice(jao.matmul, square, square, device="v5e")

    assert choice(BAG, *bag_operands(), device="v6e") == usual
    for function, operands in (
        (BAG, bag_operands(2**16)),
        (BAG, bag_operands(dtype=jnp.bfloat16)),
        (jao.embedding_bag, bag_operands()),
        (functools.partial(BAG, implementation="pallas_tpu"), bag_operands()),
    ):
        assert "rows_in_flight=64," in choice(function, *operands, device="v5e")
    assert re.match("xla.*as tuned.*of 100", choice(BAG, *bag_operands(width=100), device="v5e"))
    jao.load_tuning(None)
    assert "rows_in_flight=64," in choice(BAG, *bag_operands(), device="v5e")


def edited(tmp_path, **fields):
    content = json.loads(RELEASED.read_text())
    (content if {"version", "entries"} & fields.keys() else content["entries"][0]).update(fields)
    (tmp_path / "edited.json").write_text(json.dumps(content))
    return tmp_path / "edited.json"


def test_knobs_outside_the_sweep_reach_no_kernel(tmp_path):
    jao.load_tuning(edited(tmp_path, knobs={"rows_in_flight": 3}))
    assert re.search("in_flight=64,.*release has no", choice(BAG, *bag_operands(), device="v5e"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "version 2, and this release reads up to 1"),
        ({"entries": {}}, 'no list of "entries"'),
        ({"entries": [7]}, "entry 1 must be an object"),
        ({"implementation": ["xla"]}, 'entry 1: "implementation" must be one of'),
        ({"extents": [0]}, '"extents" must be a list of positive'),
        ({"knobs": {"tile": True}}, '"knobs" must be'),
    ],
)
def test_a_bad_file_changes_nothing(tmp_path, fields, message):
    jao.load_tuning(str(RELEASED))
    with pytest.raises(ValueError, match=message):
        jao.load_tuning(edited(tmp_path, **fields))
    assert "group=4" in choice(BAG, *bag_operands(), device="cpu")


def test_files_that_are_missing_cut_short_or_saved_by_an_editor(tmp_path):
    path, text = tmp_path / "tuning.json", RELEASED.read_text()
    with pytest.raises(ValueError, match=r"cannot read .*No such file"):
        jao.load_tuning(path)
    path.write_text(text[:200])
    with pytest.raises(ValueError, match="cut short"):
        jao.load_tuning(path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert tuning.read(path) == tuning.read(RELEASED)


def test_a_winner_must_clearly_beat_the_usual_choice():
    assert tune.winner({"usual": 1, "other": 0.99}, "usual") == "usual"
    assert tune.winner({"usual": 1, "other": 0.9, "best": 0.8}, "usual") == "best"
    assert tune.winner({"other": 5}, "usual") == "other"


@pytest.mark.parametrize("device", [pytest.param("h100", marks=needs_gpu_kernels), "v5e"])
def test_every_kernel_has_candidates_with_xla_among_them(device):
    with_sweeps = set()
    for case in (case for suite in all_suites() for case in suite.cases):
        workload = Workload("", None, case.function, None, None, None)
        for call in tune.calls_in(workload, case.make(np.random.default_rng(0))):
            kernel = call.operator.kernels.get(NAMED_DEVICES[device].platform)
            assert kernel is None or kernel.sweep
            found = tune.candidates(call, NAMED_DEVICES[device])
            assert "xla" in found
            with_sweeps |= {call.operator.name for name in found if re.match("pallas.*=", name)}
    assert with_sweeps >= {"embedding_bag", "indexer_scores"}  # the others' cases are too small


@cpu_kernels
@pytest.mark.thorough
def test_every_cpu_kernel_has_a_sweep_that_it_takes_and_a_file_can_hold(tmp_path):
    swept, cpu, path = set(), NAMED_DEVICES["cpu"], tmp_path / "tuning.json"
    for case in (suite.cases[0] for suite in all_suites()):
        function = case.gradient if case.differentiable else case.function
        for call in tune.calls_in(Workload("", None, function, None, None, None), case.arrays()):
            if (kernel := call.operator.kernels.get("cpu")) is None:
                continue
            assert {"xla", "pallas_cpu"} <= tune.candidates(call, cpu).keys()
            for knobs in kernel.sweep:
                named = dataclasses.replace(call, request=tiled("pallas_cpu", **knobs))
                assert choose(named, cpu).tiling.threads
                entry = tuning.Entry.of(call, cpu, "pallas_cpu", knobs)
                tuning.write(path, [entry])
                assert tuning.read(path) == [entry]
                swept.add(call.operator.name)
    assert len(swept) == 9


def test_a_tuning_serves_a_computed_table_too():
    jao.load_tuning(RELEASED)
    assert "group=4" in choice(lambda table, *x: BAG(-table, *x), *bag_operands(), device="cpu")


def test_a_tuning_of_a_uint8_cache_serves_a_typed_one():
    def call_for(dtype, scale_dtype):
        write = functools.partial(jao.indexer_quant_cache, quant_mode=0)
        cache = spec((2, 4, 1, 32), dtype), spec((2, 4, 1, 1), scale_dtype)
        operands = *cache, spec((3, 32)), spec((3,), jnp.int32)
        return next(tune.calls_in(Workload("", None, write, None, None, None), operands))

    typed, as_bytes = call_for(jnp.float8_e4m3fn, jnp.float8_e8m0fnu), call_for("u1", "u1")
    assert tuning.call_key(typed) == tuning.call_key(as_bytes)
    assert tuning.call_key(typed).startswith(
        "indexer_quant_cache(uint8 4-D, uint8 4-D, float32 2-D"
    )


def small_bag(function=BAG):
    def make(rng, scale):
        return [[rng.standard_normal((50, 8), "f"), rng.integers(0, 50, (512, 20), "i")]]

    return Workload("bag", make, function, None, None, None, Tolerance(absolute=1e-4), tuned=True)


@on_cpu_only
@pytest.mark.thorough
def test_tune_saves_the_fastest_right_candidate(monkeypatch, tmp_path, capsys):
    def wrong_in_groups_of_16(*arrays, implementation):
        y = BAG(*arrays, implementation=implementation)
        return y + (implementation is None and "group=16" in choice(BAG, *arrays, device="cpu"))

    workload, path = small_bag(wrong_in_groups_of_16), tmp_path / "tuning.json"
    path.write_bytes(RELEASED.read_bytes())
    monkeypatch.setattr(cli, "all_suites", lambda: [Suite("bag", [], [workload])])
    monkeypatch.setattr(bench, "median_seconds", lambda each, _: {n: 1 / len(n) for n in each})
    assert cli.main(["tune", "--output", str(path)]) == 1
    assert "xla group=16 FAILED ValueError: wrong result" in capsys.readouterr().out
    *kept, new = tuning.read(path)
    assert kept == tuning.read(RELEASED)
    assert (new.implementation, new.knobs) == ("pallas_cpu", {"prefetch_rows": 16})
    assert {"pallas_cpu", "xla", "xla group=4"} < new.seconds.keys()

    program, arrays = jax.jit(BAG), workload.inputs()[0]
    before = program.lower(*arrays).as_text()
    jao.load_tuning(path)
    assert program.lower(*arrays).as_text() != before


def test_tune_leaves_a_foreign_file_alone(monkeypatch, tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("{}")
    broken = dataclasses.replace(small_bag(), make=None)
    monkeypatch.setattr(cli, "all_suites", lambda: [Suite("bag", [], [broken])])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["tune", "--output", str(path)])
    assert "is not a tuning file" in capsys.readouterr().err
    assert path.read_text() == "{}"


def test_the_size_of_a_gradient_counts_among_the_extents():
    def call_for(rows):
        sparse = Workload("", None, jao.embedding_bag_sparse_grad, None, None, None)
        operands = spec((4, 8)), spec((rows, 8)), spec((4, 2), jnp.int32)
        return next(tune.calls_in(sparse, operands))

    cpu = NAMED_DEVICES["cpu"]
    with tuning.using([tuning.Entry.of(call_for(100), cpu, "xla", {})]):
        assert tuning.loaded_entry(call_for(800), cpu)
        assert not tuning.loaded_entry(call_for(801), cpu)


def calls_of(case):
    def program(*arrays):
        gradients = case.gradient(*arrays, implementation=None) if case.differentiable else ()
        return case.function(*arrays, implementation=None), gradients

    equations = equations_of(jax.make_jaxpr(program)(*case.arrays()).jaxpr)
    return [each.params["call"] for each in equations if each.primitive is operator_p]


@pytest.mark.thorough
def test_every_released_key_and_knob_still_selects_a_call():
    """The sample has the key of each call in the first release's cases, and each of its sweeps."""
    cases = [case for suite in all_suites() for case in suite.cases]
    calls = {tuning.call_key(call): call for case in cases for call in calls_of(case)}
    for entry in tuning.read(ROOT / "tests/data/tuning_keys_v1.json"):
        call = calls[entry.call]
        assert len(tuning.extents_of(call)) == len(entry.extents)
        backend = call.operator.backend(IMPLEMENTATIONS[entry.implementation])
        assert not entry.knobs or entry.knobs in backend.sweep
