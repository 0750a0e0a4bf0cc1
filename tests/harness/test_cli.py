"""The command line itself, and `info`."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.harness import cli, saved
from jax_ascend_ops.harness.suite import Case, Suite
from tests.harness.support import SMALL_SINE
from tests.support import ROOT


@pytest.mark.parametrize("command", [[], ["check"], ["bench"], ["tune"], ["trial"], ["info"]])
def test_help_needs_no_suites(monkeypatch, capsys, command):
    monkeypatch.delattr(cli, "all_suites")
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command, "--help"])
    assert "python -m jax_ascend_ops" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["check", "tan"], "invalid choice: 'tan'"),
        (["check", "--seed", "-1"], "must be 0 or more"),
        (["check", "--seed", "1", "--against", "x.npz"], "--seed cannot be used with --against"),
        (["bench", "--json", "no/such/folder/out.json"], "cannot write a file at"),
        (["bench", "--match", "no such case"], "no benchmark case has 'no such case'"),
        (["bench", "--match", "eager", "--scale", "2"], "'eager' in its name and can be scaled"),
        (["bench", "tan"], "invalid choice: 'tan'"),
        (["tune", "tan"], "invalid choice: 'tan'"),
        pytest.param(["trial", "tan"], "invalid choice: 'tan'", marks=pytest.mark.thorough),
        (["check", "--save", "."], "cannot write a file at .: Is a directory"),
        (["check", "--save", "x" * 254], "cannot write a file at"),  # No temporary name fits.
        (["tune", "--output", "x" * 300], "cannot write a file at"),
        (["trial", "--output", f"{__file__}/folder"], "cannot write in the folder"),
        (["tune", "--match", "no such case"], "there is nothing to tune"),
    ],
)
def test_a_wrong_command_line_gets_one_line_before_any_work(
    monkeypatch, tmp_path, capsys, command, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert not printed.out
    assert not list(tmp_path.iterdir())


def test_trial_checks_its_files_first(tmp_path, capsys):
    (tmp_path / "bench.json").mkdir()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["trial", "--output", str(tmp_path)])
    assert "bench.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [[], ["check"], ["check", "--save", "x.npz"], ["check", "--against", "y.npz"], ["tune"]],
)
def test_running_nothing_is_a_failure(use_suites, monkeypatch, tmp_path, capsys, command):
    def declines(x, *, implementation):
        raise jao.UnsupportedError("not today")

    monkeypatch.chdir(tmp_path)
    x = np.float32([1])
    recording = saved.Recording("there", None, [saved.SavedCase("sin", "small", [x], [x], [])])
    saved.write(tmp_path / "y.npz", recording)
    without_calls = dataclasses.replace(
        SMALL_SINE, ours=lambda x, implementation: x, headline=False
    )
    use_suites(Suite("sin", [Case("small", declines, lambda rng: [x])], [without_calls]))
    assert cli.main(command) == 1
    assert re.search(
        "^FAILED: (no case ran|no call was|there is no)", capsys.readouterr().out, re.M
    )


def test_info_lists_versions_and_devices(capsys):
    assert cli.main(["info"]) == 0
    rows = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert (rows["jax"], rows["numpy"]) == (jax.__version__, np.__version__)
    assert rows["devices"] == f"{jax.device_count()} x {jax.devices()[0].device_kind}"


@pytest.mark.thorough
def test_info_works_when_jax_cannot_start():
    command = [sys.executable, "-m", "jax_ascend_ops", "info"]
    broken = os.environ | {"JAX_PLATFORMS": "abacus"}
    printed = subprocess.check_output(command, cwd=ROOT, env=broken, text=True)
    assert re.search("devices: JAX cannot start.*abacus", printed)
