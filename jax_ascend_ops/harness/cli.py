"""The command line."""

import argparse
import dataclasses
import json
import os
import pathlib
from collections.abc import Callable, Sequence

from jax_ascend_ops.core.files import UnreadableFile
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.core.tuning import load_tuning
from jax_ascend_ops.harness import saved
from jax_ascend_ops.harness.bench import Settings, bench
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check, local_implementations
from jax_ascend_ops.harness.info import info
from jax_ascend_ops.harness.overview import overview
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.harness.trial import trial
from jax_ascend_ops.harness.tune import tune
from jax_ascend_ops.testing.outcome import compiled_implementations


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. The exit status is 1 after a mismatch, and 2 for a wrong command line."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return 0 if options.run(options) else 1
    except (argparse.ArgumentError, UnreadableFile) as error:
        parser.error(str(error))


def _suites(operator: str | None, *, timed: bool = False) -> list[Suite]:
    """Looked up only after parsing, so that `info` and --help work without a device."""
    suites = {suite.operator: suite for suite in all_suites() if suite.workloads or not timed}
    if operator is not None and operator not in suites:
        message = f"invalid choice: {operator!r} (choose an operator from {', '.join(suites)})"
        raise argparse.ArgumentError(None, message)
    return list(suites.values()) if operator is None else [suites[operator]]


def _check(options: argparse.Namespace) -> bool:
    suites, named = _suites(options.operator), options.implementation
    if options.against:
        if options.seed is not None:
            raise argparse.ArgumentError(
                None, "--against takes its inputs from the file: no --seed"
            )
        recording = saved.read(options.against)
        cases = [case for case in recording.cases if options.operator in (None, case.operator)]
        if not cases:
            raise UnreadableFile(
                f"{options.against} has no case of {options.operator or 'any kind'}"
            )
        recording = dataclasses.replace(recording, cases=cases)
        return saved.replay(recording, suites, named or compiled_implementations())
    if not options.save:
        return check(suites, named or local_implementations(), options.seed or 0)
    if named and len(named) > 1:
        raise argparse.ArgumentError(None, "--save records one --implementation")
    recording, passed = saved.record(suites, named and named[0], options.seed or 0)
    if not recording.cases:
        print(f"nothing ran, so {options.save} was not written")
        return False
    saved.write(options.save, recording)
    print(f"saved {len(recording.cases)} cases to {options.save}")
    return passed


def _bench(options: argparse.Namespace) -> bool:
    def is_wanted(workload: Workload) -> bool:
        return options.match in workload.name and (workload.tuned or not options.quick)

    suites = [
        dataclasses.replace(
            suite,
            workloads=list(filter(is_wanted, suite.workloads)),
            host_work={name: f for name, f in suite.host_work.items() if options.match in name},
        )
        for suite in _suites(options.operator, timed=True)
    ]
    if not any(suite.workloads or suite.host_work for suite in suites):
        raise argparse.ArgumentError(None, f"no case to time has {options.match!r} in its name")
    if options.tuning:
        load_tuning(options.tuning)
    report = bench(
        suites,
        Settings(options.rounds, not (options.quick or options.no_torch_compile), options.scale),
    )
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return not report["failures"]


def _tune(options: argparse.Namespace) -> bool:
    workloads = [
        workload
        for suite in _suites(options.operator, timed=True)
        for workload in suite.workloads
        if (workload.tuned if options.match is None else options.match in workload.name)
    ]
    if not workloads:
        raise argparse.ArgumentError(None, "no case to tune: name some of bench's with --match")
    return tune(workloads, options.output, options.rounds)


def _trial(options: argparse.Namespace) -> bool:
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        _writable(options.output / "tuning.json")
    except (OSError, argparse.ArgumentTypeError):
        raise argparse.ArgumentError(None, f"cannot write in the folder {options.output}") from None
    return trial(options.output, options.operator, options.seconds)


def _info(options: argparse.Namespace) -> bool:
    info()
    return True


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ascend_ops",
        description="With no command: runs, checks and times each operator at a realistic size.",
    )
    parser.set_defaults(run=lambda options: overview(all_suites()))
    commands = parser.add_subparsers(dest="command")
    one_operator = "such as embedding_bag or sin; by default all"

    checker = commands.add_parser("check", help="compare every implementation with the reference")
    checker.set_defaults(run=_check)
    checker.add_argument("operator", nargs="?", help=one_operator)
    checker.add_argument(
        "--implementation",
        action="append",
        choices=IMPLEMENTATIONS,
        help="check only this one; may be repeated",
    )
    checker.add_argument("--seed", type=_at_least(0), help="draw other inputs")
    files = checker.add_mutually_exclusive_group()
    files.add_argument(
        "--save", type=_writable, metavar="FILE", help="record inputs and this machine's results"
    )
    files.add_argument(
        "--against", type=pathlib.Path, metavar="FILE", help="compare with what --save recorded"
    )

    timer = commands.add_parser("bench", help="time us beside plain jnp and PyTorch")
    timer.set_defaults(run=_bench)
    timer.add_argument("operator", nargs="?", help=one_operator)
    timer.add_argument("--json", type=_writable, metavar="FILE", help="save the figures")
    timer.add_argument("--rounds", type=_at_least(1), default=9, help="turns for each contender")
    timer.add_argument(
        "--match", default="", metavar="TEXT", help="only cases with this in the name"
    )
    timer.add_argument("--quick", action="store_true", help="the main cases, without torch.compile")
    timer.add_argument("--no-torch-compile", action="store_true", help="it takes the most time")
    timer.add_argument(
        "--scale", type=_at_least(1), default=1, help="time each case beside one so much larger"
    )
    timer.add_argument("--tuning", metavar="FILE", help="follow what tune saved")

    tuner = commands.add_parser("tune", help="find the fastest implementations and tilings here")
    tuner.set_defaults(run=_tune)
    tuner.add_argument("operator", nargs="?", help=one_operator)
    tuner.add_argument(
        "--output", type=_writable, default="tuning.json", metavar="FILE", help="made or added to"
    )
    tuner.add_argument("--rounds", type=_at_least(1), default=9, help="turns for each candidate")
    tuner.add_argument("--match", metavar="TEXT", help="bench's cases with this in the name")

    everything = commands.add_parser("trial", help="check, tune and bench in under 8 minutes")
    everything.set_defaults(run=_trial)
    everything.add_argument("operator", nargs="?", help=one_operator)
    everything.add_argument("--output", type=pathlib.Path, default="trial", metavar="FOLDER")
    everything.add_argument("--seconds", type=_at_least(1), default=460, help="when to stop")

    commands.add_parser("info", help="print what a bug report needs").set_defaults(run=_info)
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more; got {text}")
        return int(text)

    return integer


def _writable(text: str) -> pathlib.Path:
    """Checked up front, so that minutes of measurements are not lost at the end."""
    path = pathlib.Path(text)
    needed = [path] * path.exists() + [path.resolve().parent] * (
        path.is_file() or not path.exists()
    )
    if path.is_dir() or not path.parent.is_dir() or not all(os.access(x, os.W_OK) for x in needed):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path
