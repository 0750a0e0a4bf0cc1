"""trial.json: all that a trial has found so far, and what it has yet to try.

Users attach this file to reports, and later runs resume from it. So fields may be added, but not
renamed or removed.
"""

import dataclasses
import hashlib
import json
import os
import pathlib
import typing
from typing import Any, Literal

import jax_ascend_ops
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.files import UnreadableFile, atomic_write, check_header
from jax_ascend_ops.harness import bench_report, info

FORMAT = "jax_ascend_ops.trial"
FORMAT_VERSION = 1
PACKAGE = pathlib.Path(jax_ascend_ops.__file__).parent
# A failure that belongs to no part of a step is recorded under this name.
WHOLE_STEP = "the step"


@dataclasses.dataclass
class Step:
    """One piece of a trial's work, and its outcome.

    Attributes:
        case: The name of a check case or of a workload.
        implementation: The one that a check runs. Other stages run all that there are.
        targets: A workload's `targets`.
        result: What the stage found; `steps.py` has the fields of each.
        failures: The full text of what went wrong, by the part of the step that it happened in.
        seconds: How long it took, including any wait for the machine.
        unfinished: How many runs of the trial were killed during this step, or are in it now.
    """

    stage: Literal["plan", "copy", "check", "bench", "tune"]
    operator: str = ""
    case: str = ""
    implementation: str = ""
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    status: Literal["not tried", "passed", "declined", "failed"] = "not tried"
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    unfinished: int = 0

    @property
    def name(self) -> str:
        parts = self.stage, self.operator, self.case, self.implementation
        return " / ".join(filter(None, parts))


@dataclasses.dataclass
class Report:
    """A trial on one machine with one version of the code.

    Attributes:
        date: When it began, in UTC.
        platform: JAX's lowering platform.
        device: JAX's `device_kind`.
        environment: What `info` prints.
        sources: The `source_digests` of the code that ran.
    """

    date: str
    machine: str
    platform: str
    device: str
    environment: dict[str, Any]
    sources: dict[str, str]
    steps: list[Step]

    def difference_from(self, other: "Report") -> str | None:
        """Why the results of the two must not be mixed, or None."""
        if self.machine != other.machine:
            return f"it ran on {self.machine}"
        if self.sources != other.sources:
            return "it ran another version of the code"
        for name in (*info.SETTINGS, "XLA_FLAGS", "LIBTPU_INIT_ARGS"):
            if self.environment.get(name) != other.environment.get(name):
                return f"it ran with another {name}"
        return None

    def of_stage(self, stage: str) -> list[Step]:
        return [step for step in self.steps if step.stage == stage]

    @property
    def copy_bytes_per_second(self) -> float | None:
        return next((step.result.get("bytes_per_second") for step in self.of_stage("copy")), None)

    def faulty_operators(self, implementation: str) -> set[str]:
        """The operators in each check or benchmark in which the implementation failed."""
        steps = [step for step in self.of_stage("check") if step.implementation == implementation]
        steps = [step for step in steps if step.failures]
        steps += [step for step in self.of_stage("bench") if implementation in step.failures]
        found = [step.result.get("times", step.result).get("operators", ()) for step in steps]
        return {step.operator for step in steps}.union(*found)

    def passed_calls(self, operator: str, implementation: str) -> set[str]:
        """The `call_key` of each call in the operator's checks that it got right.

        Calls of an operator in which it failed elsewhere do not count.
        """
        faulty = self.faulty_operators(implementation)
        return {
            key
            for step in self.of_stage("check")
            if (step.operator, step.implementation) == (operator, implementation)
            if step.status == "passed" and operator not in faulty
            for key in step.result["calls"]
            if key.partition("(")[0] not in faulty
        }

    def trusts(self, entry: tuning.Entry) -> bool:
        """Whether the entry's implementation never failed for its operator."""
        return entry.call.partition("(")[0] not in self.faulty_operators(entry.implementation)

    def tuning_entries(self) -> list[tuning.Entry]:
        """The fastest way to run each call, unless that failed for other inputs of its operator."""
        # If two workloads share a call, the earlier one decides.
        entries = [
            tuning.parse_entry(fields, step.name)
            for step in reversed(self.of_stage("tune"))
            for fields in step.result.get("entries", ())
        ]
        return list(filter(self.trusts, tuning.merged(entries)))

    def bench_report(self) -> bench_report.Report | None:
        """What `bench --json` would write, or None until the copy has been timed."""
        if (bandwidth := self.copy_bytes_per_second) is None:
            return None
        steps = self.of_stage("bench")
        torch = next(filter(None, (step.result.get("torch") for step in steps)), None)
        report = bench_report.empty_report(self.date[:10], self.machine, torch, bandwidth)
        for step in steps:
            if "times" in step.result and bench_report.is_complete(step.result["times"]):
                report["results"].append(step.result["times"])
            if step.failures:
                listed = (f"{part}: {headline(text)}" for part, text in step.failures.items())
                report["failures"][step.case] = "; ".join(listed)
        return report


def headline(failure: str) -> str:
    """The first line of a failure, which says what happened."""
    return failure.partition("\n")[0][:300]


def source_digests() -> dict[str, str]:
    """A hash of each of the package's files, by its path within the package."""
    paths = [
        pathlib.Path(folder, name)
        for folder, _, names in os.walk(PACKAGE, followlinks=True)
        for name in names
        if name.endswith(".py") or name == tuning.SHIPPED_FILE.name
    ]
    return {
        path.relative_to(PACKAGE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        for path in sorted(paths)
    }


def write(path: pathlib.Path, report: Report) -> None:
    content = {"format": FORMAT, "version": FORMAT_VERSION, **vars(report)}
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=1, default=vars).encode() + b"\n")


def read(path: pathlib.Path) -> Report:
    """Reads the whole file, or raises `UnreadableFile`."""
    not_ours = f"{path} was not written by `trial`"
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"{not_ours}: it is not JSON, or is cut short ({error})") from None
    check_header(content, FORMAT, FORMAT_VERSION, path, not_ours)
    try:
        fields = _fields(Report, content)
        fields["steps"] = [Step(**_fields(Step, each)) for each in fields["steps"]]
        return Report(**fields)
    except (KeyError, TypeError) as error:
        raise UnreadableFile(f"{path} is damaged: {error!r}") from None


def _fields(record: type, content: dict[str, Any]) -> dict[str, Any]:
    """Takes the record's fields from `content`, and leaves any that a later release has added."""
    fields = {}
    for field in dataclasses.fields(record):
        value = fields[field.name] = content[field.name]
        kind: Any = typing.get_origin(field.type) or field.type
        if not (
            value in typing.get_args(field.type) if kind is Literal else isinstance(value, kind)
        ):
            raise TypeError(f'"{field.name}" is {value!r}')
    return fields
