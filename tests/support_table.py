"""Makes docs/support.md, a column at a time: `python -m tests.support_table COLUMN`.

Each cell is the outcome of a check, and a check that fails stops the run. The rows come from the
probes in each `tests/<family>/programs.py`. A chip's cell says "run" if a file in `trials/` shows
that; see `tests.hardware_trials`. `.ci/support` makes all the columns.
"""

import functools
import importlib.util
import pathlib
import sys
import tempfile

import jax
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.core.device import NAMED_DEVICES, declare_tpu_kind
from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from tests import hardware_trials
from tests.compile.targets import GPUS, TPUS, Target
from tests.core.operators import OPERATORS
from tests.support import ROOT, spec

PAGE = ROOT / "docs/support.md"
# The chip that each interpreter emulates.
INTERPRETED_DEVICES = {"interpret_gpu": "h100", "interpret_tpu": "v5e"}
ON_THE_CPU = ("xla", "pallas_cpu")
COLUMNS = (*ON_THE_CPU, "interpret_gpu", *GPUS, "interpret_tpu", *TPUS)
NO_KERNEL, NOT_CHECKED = "-", "?"


@functools.cache
def probes():
    """Every family's probes, by the name of their row and of their dtype."""
    return {
        (probe.row, np.dtype(probe.dtype).name): probe
        for operator in OPERATORS
        for probe in operator.probes()
    }


@functools.cache
def operator_of(row):
    return next(each.name for each in OPERATORS if any(x.row == row for x in each.probes()))


def kernel_for(device):
    return COMPILED_KERNELS[NAMED_DEVICES[device].platform].name


def has_kernel(probe, column):
    device = "cpu" if column in ON_THE_CPU else INTERPRETED_DEVICES.get(column, column)
    kernel = kernel_for(device)
    function = functools.partial(probe.function, implementation=kernel)
    try:
        # A gradient that lacks the named kernel does not raise. It gets the automatic choice.
        return jao.explain(function, *probe.arrays, device=device)[-1].implementation == kernel
    except jao.UnsupportedError:
        return False


@functools.cache
def compiler(name):
    return Target(name, pathlib.Path(tempfile.mkdtemp()))


def cell(probe, column):
    """Runs the strongest check that this machine allows, and returns the word for it."""
    if column != "xla" and not has_kernel(probe, column):
        return NO_KERNEL
    function, arrays = probe.function, probe.arrays
    if column in (*ON_THE_CPU, *INTERPRETED_DEVICES):
        jao.testing.assert_agree(function, *arrays, implementations=column)
        return "interpreted" if column in INTERPRETED_DEVICES else "run"
    kernel = kernel_for(column)
    if hardware_trials.has_run(operator_of(probe.row), probe, column):
        return "run"
    named = functools.partial(function, implementation=kernel)
    types = jax.tree.map(lambda x: spec(x.shape, x.dtype), arrays)
    if column in TPUS and importlib.util.find_spec("libtpu") is None:
        with declare_tpu_kind(NAMED_DEVICES[column]):
            lowered = jax.jit(named).trace(*types).lower(lowering_platforms=("tpu",))
        assert "tpu_custom_call" in lowered.as_text()
        return "lowered"
    assert compiler(column).custom_call in compiler(column).compile(named, *types).text
    return "compiled"


def read():
    """The page's cells, by operator and dtype and then by column."""
    lines = PAGE.read_text().splitlines()
    rows = [line.split("|")[1:-1] for line in lines if line.startswith("| `")]
    return {
        (name.strip(" `"), dtype): dict(zip(COLUMNS, map(str.strip, cells), strict=True))
        for name, dtypes, *cells in rows
        for dtype in dtypes.strip().split(", ")
    }


def write(cells):
    """Replaces the page's table, and keeps its prose. Dtypes with the same outcomes share a row."""
    rows = {}
    for (name, dtype), outcomes in cells.items():
        row = (name, *(outcomes.get(column, NOT_CHECKED) for column in COLUMNS))
        rows.setdefault(row, []).append(dtype)
    order = list(dict.fromkeys(name for name, _ in cells))
    lines = [f"| Operator | Dtypes | {' | '.join(COLUMNS)} |", "|---" * (2 + len(COLUMNS)) + "|"]
    for (name, *outcomes), dtypes in sorted(rows.items(), key=lambda row: order.index(row[0][0])):
        lines.append(f"| `{name}` | {', '.join(dtypes)} | {' | '.join(outcomes)} |")
    prose, _, _ = PAGE.read_text().partition("| Operator |")
    PAGE.write_text(prose + "\n".join([*lines, ""]))


if __name__ == "__main__":
    import fcntl

    column = sys.argv[1]
    outcomes = {key: cell(probe, column) for key, probe in probes().items()}
    with PAGE.open() as lock:  # several columns are made at once, each by its own process
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = read()
        write({key: before.get(key, {}) | {column: outcomes[key]} for key in outcomes})
