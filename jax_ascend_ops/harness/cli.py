"""Parses the command line, and runs the command."""

import argparse
import dataclasses
import json
import pathlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from jax_ascend_ops.core.files import UnreadableFile
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.core.tuning import load_tuning
from jax_ascend_ops.harness import host, saved
from jax_ascend_ops.harness.bench import Settings, bench
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check, local_implementations
from jax_ascend_ops.harness.info import info
from jax_ascend_ops.harness.overview import overview
from jax_ascend_ops.harness.suite import Suite, Workload
from jax_ascend_ops.harness.trial.command import list_operators, trial
from jax_ascend_ops.harness.trial.folder import OUTPUT_FILES
from jax_ascend_ops.harness.tune import tune
from jax_ascend_ops.testing.outcome import compiled_implementations
from jax_ascend_ops.testing.paths import check_writable


class _Parser(argparse.ArgumentParser):
    """Reports an error in one line, which argparse would bury under the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns 0 if it passed and 1 if anything failed or nothing ran.

    A wrong command line, or a file that cannot be used, exits with status 2.
    """
    parser = _parser()
    options = parser.parse_args(arguments)
    host.enable()
    try:
        return 0 if options.run(options) else 1
    except (argparse.ArgumentError, UnreadableFile) as error:
        parser.error(str(error))


def _suites(operator: str | None, *, timed: bool = False) -> list[Suite]:
    """The suite of `operator`, or all for None. With `timed`, only those that have workloads.

    Listing suites needs a device, and `info` and --help must work without one. So the operator is
    checked here, and not by the parser.
    """
    suites = {suite.operator: suite for suite in all_suites() if suite.workloads or not timed}
    if operator is None:
        return list(suites.values())
    _check_operator(operator, suites)
    return [suites[operator]]


def _check_operator(operator: str, known: Collection[str]) -> None:
    if operator not in known:
        message = f"invalid choice: {operator!r} (choose an operator from {', '.join(known)})"
        raise argparse.ArgumentError(None, message)


def _check(options: argparse.Namespace) -> bool:
    suites, named = _suites(options.operator), options.implementation
    if options.against:
        if options.seed is not None:
            raise argparse.ArgumentError(
                None, "--seed cannot be used with --against, which takes its inputs from the file"
            )
        recording = saved.read(options.against)
        cases = [case for case in recording.cases if options.operator in (None, case.operator)]
        if not cases:
            of_operator = f" of {options.operator}" if options.operator else ""
            raise UnreadableFile(f"{options.against} has no cases{of_operator}")
        recording = dataclasses.replace(recording, cases=cases)
        return saved.replay(recording, suites, named or compiled_implementations())
    if not options.save:
        return check(suites, named or local_implementations(), options.seed or 0)
    if named and len(named) > 1:
        raise argparse.ArgumentError(None, "--save can record only one --implementation")
    recording, passed = saved.record(suites, named and named[0], options.seed or 0)
    if not recording.cases:
        print(f"no case produced results, so {options.save} was not written")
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
    # Host work has no size, so --scale leaves it out.
    if not any(suite.workloads or (suite.host_work and options.scale == 1) for suite in suites):
        conditions = [f"has {options.match!r} in its name"] if options.match else []
        conditions += ["is part of --quick"] if options.quick else []
        conditions += ["can be scaled"] if options.scale != 1 else []
        raise argparse.ArgumentError(None, f"no benchmark case {' and '.join(conditions)}")
    if options.tuning:
        load_tuning(options.tuning)
    torch_compile = not (options.quick or options.no_torch_compile)
    report = bench(suites, Settings(options.rounds, torch_compile, options.scale))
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
        raise argparse.ArgumentError(
            None, "there is nothing to tune; select benchmark cases by name with --match"
        )
    return tune(workloads, options.output, options.rounds)


def _trial(options: argparse.Namespace) -> bool:
    start = time.monotonic()
    if options.operator is not None:
        _check_operator(options.operator, list_operators())
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        for name in OUTPUT_FILES:
            check_writable(options.output / name)
    except OSError as error:
        message = f"cannot write in the folder {options.output}: {error}"
        raise argparse.ArgumentError(None, message) from None
    return trial(options.output, options.operator, options.seconds - (time.monotonic() - start))


def _info(options: argparse.Namespace) -> bool:
    info()
    return True


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m jax_ascend_ops",
        description="Checks, times and tunes the operators on this machine. With no command, runs "
        "each main operator at a realistic size, checks its result and times it.",
        epilog="The exit status is 0 on success, 1 if anything failed or nothing ran, and 2 for a "
        "wrong command line or an unusable file.",
    )
    parser.set_defaults(run=lambda options: overview(all_suites()))
    commands = parser.add_subparsers(dest="command")

    def command(
        name: str, run: Callable[[argparse.Namespace], bool], summary: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    _check_arguments(command("check", _check, "compare every implementation with the reference"))
    _bench_arguments(command("bench", _bench, "time the operators against plain jnp and PyTorch"))
    _tune_arguments(command("tune", _tune, "find the fastest implementations and tilings"))
    _trial_arguments(command("trial", _trial, "check, time and tune within a time limit"))
    command("info", _info, "print the versions, settings and devices for a bug report")
    return parser


def _operator_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operator", nargs="?", help="only this operator, such as embedding_bag (default: all)"
    )


def _rounds_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounds", type=_at_least(1), default=9, help="rounds of timing (default: %(default)s)"
    )


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    _operator_argument(parser)
    parser.add_argument(
        "--implementation",
        action="append",
        choices=IMPLEMENTATIONS,
        metavar="NAME",
        help="check only this implementation; may be repeated. One of %(choices)s",
    )
    parser.add_argument("--seed", type=_at_least(0), help="seed of the random inputs (default: 0)")
    files = parser.add_mutually_exclusive_group()
    files.add_argument(
        "--save",
        type=_writable,
        metavar="FILE",
        help="record the inputs and results of the automatic choice, or of one --implementation",
    )
    files.add_argument(
        "--against",
        type=pathlib.Path,
        metavar="FILE",
        help="compare with the results that --save recorded, instead of with the reference",
    )


def _bench_arguments(parser: argparse.ArgumentParser) -> None:
    _operator_argument(parser)
    parser.add_argument("--json", type=_writable, metavar="FILE", help="also save the results")
    _rounds_argument(parser)
    parser.add_argument(
        "--match", default="", metavar="TEXT", help="only the cases whose name contains TEXT"
    )
    parser.add_argument(
        "--quick", action="store_true", help="only the main cases, and without torch.compile"
    )
    parser.add_argument(
        "--no-torch-compile",
        action="store_true",
        help="skip the torch.compile baseline, which takes most of the time",
    )
    parser.add_argument(
        "--scale",
        type=_at_least(1),
        default=1,
        metavar="N",
        help="compare each case with one N times as large, instead of with the baselines",
    )
    parser.add_argument("--tuning", metavar="FILE", help="first load this file, written by tune")


def _tune_arguments(parser: argparse.ArgumentParser) -> None:
    _operator_argument(parser)
    parser.add_argument(
        "--output",
        type=_writable,
        default="tuning.json",
        metavar="FILE",
        help="the tuning file to create or add to (default: %(default)s)",
    )
    _rounds_argument(parser)
    parser.add_argument(
        "--match",
        metavar="TEXT",
        help="tune the benchmark cases whose name contains TEXT (default: the main cases)",
    )


def _trial_arguments(parser: argparse.ArgumentParser) -> None:
    _operator_argument(parser)
    parser.add_argument(
        "--output",
        type=pathlib.Path,
        default="trial",
        metavar="FOLDER",
        help="where to write the results, and to resume from (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds", type=_at_least(1), default=460, help="the time limit (default: %(default)s)"
    )


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more; got {text}")
        return int(text)

    return integer


def _writable(text: str) -> pathlib.Path:
    """Checks an output path before the work starts, so that minutes of results are not lost."""
    path = pathlib.Path(text)
    try:
        check_writable(path)
    except OSError as error:
        message = f"cannot write a file at {text}: {error.strerror}"
        raise argparse.ArgumentTypeError(message) from None
    return path
