"""`check --save` and `check --against`: records one machine's results, to compare another's with.

The file is an .npz without pickles. Its entry "manifest" is UTF-8 JSON, which lists each case with
the dtypes and shapes of its arrays. The entry "<case number>/<part>/<position>" holds an array's
little-endian bytes, because NumPy's format has no names for bfloat16 or FP8.
"""

import dataclasses
import json
import pathlib
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.files import UnreadableFile, atomic_write, check_header
from jax_ascend_ops.harness import check
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import Case, RequestedImplementation, Suite
from jax_ascend_ops.testing.comparison import Tolerance
from jax_ascend_ops.testing.outcome import Outcome, attempt

FORMAT = "jax_ascend_ops.check"
FORMAT_VERSION = 1
_PARTS = ("inputs", "results", "gradients")


@dataclasses.dataclass(frozen=True)
class SavedCase:
    """The flat arrays of one case.

    `operator` and `name` identify the function that was called, so a released case keeps both.
    """

    operator: str
    name: str
    inputs: list[np.ndarray]
    results: list[np.ndarray]
    gradients: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Recording:
    """The contents of a file: where and with which implementation it was made, and its cases."""

    machine: str
    implementation: str | None
    cases: list[SavedCase]


def record(
    suites: Iterable[Suite], implementation: RequestedImplementation, seed: int
) -> tuple[Recording, bool]:
    """Checks one implementation and records its outputs, including wrong ones.

    Returns:
        The recording, and True if some case passed and none failed.
    """
    table, cases = check.OutcomeTable(), []
    for suite in suites:
        for case in suite.cases:
            outputs: list[check.CaseOutput] = []
            outcome = check.check_case(case, implementation, seed, on_output=outputs.append)
            table.add(suite.operator, case.name, implementation, outcome)
            for results, gradients in outputs:  # There is none if it declined or raised.
                parts = case.arrays(seed), results, gradients
                arrays = (jax.device_get(jax.tree.leaves(part)) for part in parts)
                cases.append(SavedCase(suite.operator, case.name, *arrays))
    return Recording(describe_machine(), implementation, cases), table.finish()


def replay(
    recording: Recording,
    suites: Iterable[Suite],
    implementations: Sequence[RequestedImplementation],
) -> bool:
    """Runs the saved inputs on this machine. Returns True if some case passed and none failed."""
    print(f"saved on {recording.machine}; replayed on {describe_machine()}")
    known = {(suite.operator, case.name): case for suite in suites for case in suite.cases}
    table = check.OutcomeTable()
    for saved in recording.cases:
        for implementation in implementations:
            outcome = _replay_case(saved, known.get((saved.operator, saved.name)), implementation)
            table.add(saved.operator, saved.name, implementation, outcome)
    return table.finish()


def _replay_case(
    saved: SavedCase, case: Case | None, implementation: RequestedImplementation
) -> Outcome:
    if case is None:
        return Outcome("FAILED", "this release has no such case; upgrade jax_ascend_ops")
    # The two machines may each be a whole tolerance from the reference, in opposite directions.
    case = dataclasses.replace(
        case,
        tolerance=_doubled(case.tolerance),
        gradient_tolerance=_doubled(case.gradient_tolerance),
        differentiable=case.differentiable if saved.gradients else (),
    )
    expected = check.CaseOutput(saved.results, saved.gradients)
    return attempt(
        lambda: check.run_case(case, implementation, saved.inputs),
        lambda output: check.compare_outputs(case, output, expected),
    )


def _doubled(tolerance: Tolerance) -> Tolerance:
    return Tolerance(*(2 * term for term in dataclasses.astuple(tolerance)))


def write(path: pathlib.Path, recording: Recording) -> None:
    entries: dict[str, np.ndarray] = {}
    listed = []
    for number, case in enumerate(recording.cases):
        types = {}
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
    """Reads the whole file, or raises `UnreadableFile`."""
    not_ours = f"{path} was not written by `check --save`"
    try:
        with path.open("rb") as file:
            start = file.read(2)
            if not b"PK".startswith(start):  # A zip archive, even a truncated one, begins so.
                raise UnreadableFile(f"{not_ours}: it is not an .npz file")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as entries:
                if "manifest" not in entries:
                    raise UnreadableFile(f"{not_ours}: it has no manifest")
                manifest = json.loads(entries["manifest"].tobytes())
                check_header(manifest, FORMAT, FORMAT_VERSION, path, not_ours)
                cases = [_read_case(entries, *each) for each in enumerate(manifest["cases"])]
                return Recording(manifest["machine"], manifest["implementation"], cases)
    except UnreadableFile:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise UnreadableFile(f"{path} is truncated or damaged: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreadableFile(f"{not_ours}, or it is damaged: {error!r}") from None


def _read_case(
    entries: Mapping[str, np.ndarray], number: int, listed: Mapping[str, Any]
) -> SavedCase:
    """Reads the case that the manifest describes with `listed`."""
    parts = (
        [
            entries[f"{number}/{part}/{position}"].view(jnp.dtype(x["dtype"])).reshape(x["shape"])
            for position, x in enumerate(listed[part])
        ]
        for part in _PARTS
    )
    return SavedCase(str(listed["operator"]), str(listed["name"]), *parts)
