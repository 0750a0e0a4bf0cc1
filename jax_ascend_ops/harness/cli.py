"""The command line."""

import argparse
import json
import os
import pathlib
from collections.abc import Callable, Sequence

from jax_ascend_ops.core.operator import IMPLEMENTATIONS
from jax_ascend_ops.harness.bench import bench
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check, local_implementations
from jax_ascend_ops.harness.overview import overview


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. The exit status is 1 after a mismatch, and 2 for a wrong command line."""
    options = _parser().parse_args(arguments)
    operator = getattr(options, "operator", None)
    suites = [suite for suite in all_suites() if operator in (None, suite.operator)]
    if options.command == "check":
        implementations = options.implementation or local_implementations()
        return 0 if check(suites, implementations, options.seed) else 1
    if options.command == "bench":
        report = bench(suites, options.rounds)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
        return 0
    return 0 if overview(suites) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ascend_ops",
        description="With no command: runs, checks and times each operator at a realistic size.",
    )
    commands = parser.add_subparsers(dest="command")

    checker = commands.add_parser("check", help="compare every implementation with the reference")
    checker.add_argument("operator", nargs="?", choices=[suite.operator for suite in all_suites()])
    checker.add_argument(
        "--implementation",
        action="append",
        choices=[name for name in IMPLEMENTATIONS if name != "reference"],
        help="check only this one; may be repeated",
    )
    checker.add_argument("--seed", type=_at_least(0), default=0, help="draw other inputs")

    timer = commands.add_parser("bench", help="time us beside plain jnp and PyTorch")
    timed = [suite.operator for suite in all_suites() if suite.workloads]
    timer.add_argument("operator", nargs="?", choices=timed)
    timer.add_argument("--json", type=_writable, metavar="FILE", help="save the figures")
    timer.add_argument("--rounds", type=_at_least(1), default=9, help="turns for each contender")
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
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path
