"""The output folder: trial.json, and the files that are made from it."""

import itertools
import json
import pathlib

from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.files import atomic_write
from jax_ascend_ops.harness.trial import report as report_file
from jax_ascend_ops.harness.trial.report import Report

OUTPUT_FILES = REPORT, TUNING, BENCH, FAILURES = (
    "trial.json",
    "tuning.json",
    "bench.json",
    "failures.txt",
)


class Folder:
    """Reads what the folder holds at once, so that a file of another kind is refused early."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._earlier = report_file.read(path / REPORT) if (path / REPORT).exists() else None
        self._other_entries = tuning.read(path / TUNING) if (path / TUNING).exists() else []

    def resume(self, planned: Report) -> Report:
        """Returns the earlier trial if it can go on, or else renames it and returns `planned`."""
        if (earlier := self._earlier) is None:
            # No trial that can go on has made these, so `save` must not replace them.
            for name in (BENCH, FAILURES):
                if (self.path / name).exists():
                    print(f"the earlier {name} is now {self._set_aside(name)}")
            return planned
        if earlier.device == planned.device:
            its_entries = earlier.tuning_entries()
            self._other_entries = [x for x in self._other_entries if x not in its_entries]
        if (difference := earlier.difference_from(planned)) is None:
            print(f"resuming the trial in {self.path}")
            return earlier
        kept = self._set_aside(REPORT)
        print(f"starting afresh: the earlier trial is now {kept}, because {difference}")
        return planned

    def save(self, report: Report) -> None:
        report_file.write(self.path / REPORT, report)
        entries = tuning.merged([*self._other_entries, *report.tuning_entries()])
        tuning.write(self.path / TUNING, entries)
        times = report.bench_report()
        self._replace(BENCH, json.dumps(times, indent=2) + "\n" if times else "")
        texts = [
            f"==== {step.name}: {part}\n{text}\n\n"
            for step in report.steps
            for part, text in step.failures.items()
        ]
        self._replace(FAILURES, "".join(texts))

    def add_failure(self, text: str) -> None:
        """Records a failure of the trial as a whole."""
        with (self.path / FAILURES).open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"==== the trial\n{text}\n")

    def _set_aside(self, name: str) -> pathlib.Path:
        """Gives a file the first number that is free, as in trial.1.json."""
        old = self.path / name
        paths = (old.with_stem(f"{old.stem}.{n}") for n in itertools.count(1))
        return old.rename(next(path for path in paths if not path.exists()))

    def _replace(self, name: str, text: str) -> None:
        """Writes the file, or removes it if there is nothing to write."""
        if not text:
            (self.path / name).unlink(missing_ok=True)
            return
        with atomic_write(self.path / name) as file:
            file.write(text.encode(errors="replace"))
