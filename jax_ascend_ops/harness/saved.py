"""`check --save` and `check --against`: one machine's results, replayed on another.

The file is an .npz without pickles. Its entry "manifest" is UTF-8 JSON, which lists each case with
the dtype and shape of its arrays. Entry "<case number>/<part>/<position>" holds an array's
little-endian bytes, as NumPy cannot name bfloat16 or FP8.
"""

import dataclasses
import json
import pathlib
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.files import UnreadableFile, atomic_write, check_header
from jax_ascend_ops.harness import check
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import Case, RequestedImplementation, Suite
from jax_ascend_ops.testing.comparison import Tolerance

FORMAT = "jax_ascend_ops.check"
FORMAT_VERSION = 1
_PARTS = ("inputs", "results", "gradients")


@dataclasses.dataclass(frozen=True)
class SavedCase:
    """`operator` and `name` say what was called, so a released case must keep both."""

    operator: str
    name: str
    inputs: list[np.ndarray]
    results: list[np.ndarray]
    gradients: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Recording:
    machine: str
    implementation: RequestedImplementation
    cases: list[SavedCase]


def record(
    suites: Iterable[Suite], implementation: RequestedImplementation, seed: int
) -> tuple[Recording, bool]:
    """Checks one implementation and keeps its results, wrong ones too. True if none failed."""
    table, cases = check.Table(), []
    for suite in suites:
        for case in suite.cases:
            kept: list[Any] = []
            outcome = check.check_case(case, implementation, seed, keep=kept.extend)
            table.add(suite.operator, case.name, implementation, outcome)
            if kept:
                parts = (jax.device_get(jax.tree.leaves(x)) for x in (case.arrays(seed), *kept))
                cases.append(SavedCase(suite.operator, case.name, *parts))
    return Recording(describe_machine(), implementation, cases), table.finish()


def replay(
    recording: Recording,
    suites: Iterable[Suite],
    implementations: Sequence[RequestedImplementation],
) -> bool:
    """Runs the saved inputs here. True if some case was compared and none failed."""
    print(f"saved on {recording.machine}; replayed on {describe_machine()}")
    known = {(suite.operator, case.name): case for suite in suites for case in suite.cases}
    table = check.Table()
    for saved in recording.cases:
        for implementation in implementations:
            outcome = _replay_case(saved, known.get((saved.operator, saved.name)), implementation)
            table.add(saved.operator, saved.name, implementation, outcome)
    return table.finish() and table.counts["passed"] > 0


def _replay_case(
    saved: SavedCase, case: Case | None, implementation: RequestedImplementation
) -> check.Outcome:
    if case is None:
        return check.Outcome("FAILED", "this release has no such case; upgrade jax_ascend_ops")
    # Each side may be a tolerance away from the reference.
    case = dataclasses.replace(
        case,
        tolerance=_doubled(case.tolerance),
        gradient_tolerance=_doubled(case.gradient_tolerance),
        differentiable=case.differentiable if saved.gradients else (),
    )
    return check.attempt(
        lambda: check.run_case(case, implementation, saved.inputs),
        lambda got: check.judge_case(case, got, (saved.results, saved.gradients)),
    )


def _doubled(tolerance: Tolerance) -> Tolerance:
    return Tolerance(*(2 * term for term in dataclasses.astuple(tolerance)))


def write(path: pathlib.Path, recording: Recording) -> None:
    entries: dict[str, Any] = {}
    listed = []
    for number, case in enumerate(recording.cases):
        types: dict[str, Any] = {}
        for part in _PARTS:
            arrays = getattr(case, part)
            types[part] = [{"dtype": x.dtype.name, "shape": x.shape} for x in arrays]
            for position, x in enumerate(arrays):
                entries[f"{number}/{part}/{position}"] = np.frombuffer(x.tobytes(), np.uint8)
        listed.append({"operator": case.operator, "name": case.name, **types})
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "machine": recording.machine,
        "implementation": recording.implementation,
        "cases": listed,
    }
    entries["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with atomic_write(path) as file:
        np.savez_compressed(file, allow_pickle=False, **entries)


def read(path: pathlib.Path) -> Recording:
    """Reads all of the file, or raises `UnreadableFile`."""
    foreign = f"{path} is not a file of `check --save`"
    try:
        with path.open("rb") as file:
            start = file.read(2)
            if start != b"PK"[: len(start)]:
                raise UnreadableFile(f"{foreign}: it is no .npz")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as entries:
                if "manifest" not in entries:
                    raise UnreadableFile(f"{foreign}: it has no manifest")
                manifest = json.loads(entries["manifest"].tobytes())
                check_header(manifest, FORMAT, FORMAT_VERSION, path, foreign)
                cases = [_read_case(entries, *each) for each in enumerate(manifest["cases"])]
                return Recording(manifest["machine"], manifest["implementation"], cases)
    except UnreadableFile:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise UnreadableFile(f"{path} is truncated or damaged: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreadableFile(f"{foreign}, or is damaged: {error!r}") from None


def _read_case(entries: Any, number: int, listed: Any) -> SavedCase:
    parts = (
        [
            entries[f"{number}/{part}/{position}"].view(jnp.dtype(x["dtype"])).reshape(x["shape"])
            for position, x in enumerate(listed[part])
        ]
        for part in _PARTS
    )
    return SavedCase(str(listed["operator"]), str(listed["name"]), *parts)
