"""The command line itself, and `info`."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from jax_ascend_ops.harness import cli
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
        (["tune", "--match", "no such case"], "there is nothing to tune"),
    ],
)
def test_a_wrong_command_line_exits_with_status_2(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    assert message in capsys.readouterr().err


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
