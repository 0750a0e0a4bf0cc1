"""The command line, and whether its checks can fail."""

import dataclasses
import functools
import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.harness import cli
from jax_ascend_ops.harness.check import check_case
from jax_ascend_ops.harness.suite import Case, Suite, Workload
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.testing.comparison import EXACT, Tolerance, compare
from tests.support import ROOT, needs_gpu_kernels


def mismatch(actual, expected, tolerance=EXACT):
    return compare(np.float32(actual), np.float32(expected), tolerance).mismatch


def test_a_mismatch_says_how_many_where_and_by_how_much():
    assert mismatch([[1, 2.5], [7, np.nan]], [[1, 2], [3, 4]]) == (
        "result: 3 of 4 elements differ, first at [0, 1] (got 2.5, expected 2.0), "
        "most by 4 at [1, 0] (got 7.0, expected 3.0), 1 of them with NaN or infinity"
    )
    assert "got float32[1], expected float32[2]" in mismatch([1], [1, 1])


def test_tolerances():
    assert mismatch([np.nan, np.inf], [np.nan, np.inf]) is None
    assert mismatch([-0.0], [0.0])
    assert mismatch([np.inf], [-np.inf], Tolerance(absolute=1))
    assert mismatch([1 + 2**-22], [1], Tolerance(ulps=2)) is None
    assert mismatch([1 + 2**-22], [1], Tolerance(ulps=1))


def faulty(x, *, implementation):
    y = jao.elewise.sin(x, implementation=implementation)
    return y if implementation == "reference" else y.at[2].add(1)


SMALL = Workload(
    "small",
    lambda rng, scale: [[jnp.arange(4.0 * scale)]],
    jao.elewise.sin,
    jnp.sin,
    lambda torch, x: torch.sin(x),
    32,
    Tolerance(ulps=5),
    headline=True,
    tuned=True,
)


@pytest.mark.parametrize("command", [[], ["check", "sin", "--implementation", "xla"]])
@pytest.mark.parametrize(("function", "status"), [(jao.elewise.sin, 0), (faulty, 1)])
def test_exit_status(monkeypatch, capsys, command, function, status):
    case = Case("small", function, lambda rng: [np.float32([0, 1, 2, 3])], Tolerance(ulps=5))
    suite = Suite("sin", [case], [dataclasses.replace(SMALL, ours=function)])
    monkeypatch.setattr(cli, "all_suites", lambda: [suite])
    assert cli.main(command) == status
    assert ("1 of 4 elements differ, first at [2]" in capsys.readouterr().out) == bool(status)


def test_bench_saves_its_figures(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(cli, "all_suites", lambda: [Suite("sin", [], [SMALL])])
    assert (
        cli.main(["bench", "sin", "--quick", "--rounds", "1", "--json", str(tmp_path / "out.json")])
        == 0
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["format"], report["version"]) == ("jax_ascend_ops.bench", 1)
    (result,) = report["results"]
    assert result["seconds"].keys() >= {"ours", "jnp"}
    assert ("torch" in result["seconds"]) == (report["torch"] is not None)
    assert "small" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["check", "tan"], "invalid choice: 'tan'"),
        (["check", "--seed", "-1"], "must be 0 or more"),
        (["bench", "--json", "no/such/folder/out.json"], "cannot write a file at"),
    ],
)
def test_wrong_command_line(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    assert message in capsys.readouterr().err


def gpu_kernel(fault, x):
    def body(block, x_ref, y_ref):
        y_ref[0 if fault == "race" else block] = x_ref[block + (fault == "bounds")]

    return launch(body, jax.typeof(x), blocks=2, name="faulty", interpret=True)(x)


def tpu_kernel(fault, x):
    def body(x_ref, y_ref, semaphore):
        start = pl.program_id(0) + (fault == "bounds")
        copy = pltpu.make_async_copy(x_ref.at[pl.ds(start, 2)], y_ref, semaphore)
        copy.start()
        if fault == "race":
            y_ref[...] = y_ref[...]
        copy.wait()

    return pl.pallas_call(
        body,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(1,),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.SemaphoreType.DMA],
        interpret=compat.tpu_interpreter(True),
    )(x)


@pytest.mark.parametrize("kernel", [pytest.param(gpu_kernel, marks=needs_gpu_kernels), tpu_kernel])
@pytest.mark.parametrize("fault", ["race", "bounds"])
def test_the_interpreters_catch_a_faulty_kernel(kernel, fault):
    def function(x, *, implementation, fault):
        return x if implementation == "reference" else kernel(fault, x)

    def outcome(fault):
        run = functools.partial(function, fault=fault)
        return check_case(Case("k", run, lambda rng: [np.ones((2, 128), np.float32)]), "interpret")

    failed = outcome(fault)
    assert failed.status == "FAILED"
    assert fault in failed.detail.lower()
    assert outcome(None).status == "passed"


def test_info(capsys):
    assert cli.main(["info"]) == 0
    rows = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert (rows["jax"], rows["numpy"]) == (jax.__version__, np.__version__)
    assert rows["devices"] == f"{jax.device_count()} x {jax.devices()[0].device_kind}"


@pytest.mark.thorough
def test_info_when_jax_cannot_start():
    command = [sys.executable, "-m", "jax_ascend_ops", "info"]
    broken = os.environ | {"JAX_PLATFORMS": "abacus"}
    printed = subprocess.check_output(command, cwd=ROOT, env=broken, text=True)
    assert re.search("devices: JAX cannot start.*abacus", printed)


def test_dict_keys_must_agree():
    found = compare({"b": 1, "c": 2}, {"a": 1, "b": 2}, EXACT).mismatch
    assert found == "got result['b'], expected result['a']"
