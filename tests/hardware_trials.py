"""What the trials on hardware show: each `trials/*.json` is a trial.json that a maintainer kept.

`python -m tests.hardware_trials` makes the package's shipped tuning from them, and
`tests.support_table` takes its "run" cells from them.
"""

import functools
import pathlib
import re

import jax

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from jax_ascend_ops.harness.trial import report as report_file
from tests.harness.support import calls_in
from tests.support import ROOT

FOLDER = ROOT / "trials"


def reports():
    """The trials, from the oldest to the newest."""
    return sorted(map(report_file.read, FOLDER.glob("*.json")), key=lambda report: report.date)


def shipped_entries():
    """The newest entry for each chip and call, unless a later trial found a fault in its choice."""
    entries = []
    for report in reports():
        # Every processor's `device_kind` is "cpu", so one's entries would apply to all of them.
        if report.platform != "cpu":
            kept = [x for x in entries if x.device != report.device or report.trusts(x)]
            entries = tuning.merged([*kept, *report.tuning_entries()])
    return entries


def has_run(operator, probe, chip):
    """Whether the probe's kernel, as it stands, passed a check with the same dtypes on the chip.

    Of the trials that checked this operator and this version of the kernel, the newest decides.
    """
    device = NAMED_DEVICES[chip]
    of_chip = [each for each in reports() if re.search(rf"{device.kind}\b", each.device)]
    if not of_chip:
        return False
    kernel = COMPILED_KERNELS[device.platform].name
    calls = calls_in(functools.partial(probe.function, implementation=kernel), *probe.arrays)
    call = [each for each in calls if not each.operator.is_internal][-1]
    digests, sources = report_file.source_digests(), kernel_sources(call, device)
    for report in reversed(of_chip):
        is_current = all(report.sources.get(name) == digests[name] for name in sources)
        checks = [step for step in report.of_stage("check") if step.operator == operator]
        if is_current and any(step.status != "not tried" for step in checks):
            passed = report.passed_calls(operator, kernel)
            return any(covers(key, tuning.call_key(call)) for key in passed)
    return False


def covers(checked, probed):
    """Whether two call keys agree in operator, table format and dtypes.

    The checked call may have more operands, such as weights. Lists of indices do not count.
    """

    def parts(key):
        dtypes = [dtype for dtype in re.findall(r"(\w+) \d+-D", key) if dtype != "int32"]
        first = re.match(r"\w+\(\w+", key)[0]
        return [first, re.findall(r"packing=[\w-]+", key), *dtypes]

    return parts(checked)[: len(parts(probed))] == parts(probed)


def kernel_sources(call, device):
    """The package's files that take part in tracing the call's kernel, other than the core's."""
    jaxpr = jax.make_jaxpr(choose(call, device).function)(*call.array_types).jaxpr
    tracebacks = filter(None, (each.source_info.traceback for each in equations_of(jaxpr)))
    paths = {pathlib.Path(frame.file_name) for each in tracebacks for frame in each.frames}
    package = report_file.PACKAGE
    names = {path.relative_to(package).as_posix() for path in paths if package in path.parents}
    # A tiling is made before tracing starts, so no traceback shows its file.
    tilings = {re.sub(r"\w+\.py$", "tiling.py", name) for name in names}
    tilings |= {name.replace(".py", "_tiling.py") for name in names}
    names |= {name for name in tilings if (package / name).exists()}
    return {name for name in names if not name.startswith("core/")}


if __name__ == "__main__":
    tuning.write(tuning.SHIPPED_FILE, shipped_entries())
