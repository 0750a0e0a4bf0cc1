"""Tuning files: measured winners, which steer the automatic choice once they are loaded."""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.files import UnreadableFile, check_header, replacing
from jax_ascend_ops.core.implementations import COMPILED_KERNELS, XLA
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Call

FORMAT = "jax_ascend_ops.tuning"
FORMAT_VERSION = 1
_IMPLEMENTATIONS = tuple(each.name for each in (XLA, *COMPILED_KERNELS.values()))
_SIZE_ATTRIBUTES = ("block_size", "table_rows", "top_k")
_HINT_ATTRIBUTES = ("table_is_computed",)  # which describe the program around a call
_REACH = 8  # an entry serves extents up to this factor from its own


@dataclasses.dataclass(frozen=True)
class Entry:
    """What won for one call on one kind of device.

    Attributes:
        call: What a call must share with it: see `kind_of`.
        extents: Those of all operands in order, then the attributes that are sizes.
        knobs: One of the implementation's sweep, or none.
        seconds: What each candidate took. Only for the reader.
    """

    device: str
    call: str
    extents: list[int]
    implementation: str
    knobs: dict[str, Any]
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, call: Call, device: Device, implementation: str, knobs: Any) -> "Entry":
        return cls(device.kind, kind_of(call), extents_of(call), implementation, dict(knobs))

    def is_for(self, call: Call) -> bool:
        return (self.call, self.extents) == (kind_of(call), extents_of(call))


_loaded: Sequence[Entry] = ()


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    """Lets `implementation=None` follow a file of `python -m jax_ascend_ops tune`.

    A call follows the nearest entry with its device, operator, dtypes and mode, if no extent is
    more than 8 times off; `explain` shows when it does. Other calls are chosen as usual. This
    clears JAX's caches, so that functions which have already run are compiled again.

    Args:
        path: The file, which replaces any loaded before. None goes back to the built-in choice.

    Raises:
        ValueError: If the file cannot be read. What was loaded before then stays.
    """
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"path must name a file, or be None; got {type(path).__name__}")
    _use(() if path is None else read(pathlib.Path(path)))


def _use(entries: Sequence[Entry]) -> None:
    global _loaded
    _loaded = entries
    jax.clear_caches()  # the choice is made at lowering, which JAX remembers


@contextlib.contextmanager
def following(entries: Sequence[Entry]) -> Iterator[None]:
    before = _loaded
    _use(entries)
    try:
        yield
    finally:
        _use(before)


def kind_of(call: Call) -> str:
    """The operator, its operands' dtypes and ranks, and its attributes but for sizes and indices.

    Tuning files hold this text, so changing it needs a new version of their format.
    """
    parts = [
        f"{'uint8' if n < call.operator.byte_operands and x.dtype.itemsize == 1 else x.dtype} "
        f"{x.ndim}-D"
        for n, x in enumerate(call.operand_types)
        if x is not None
    ]
    parts += [
        f"{name}={value}"
        for name, value in sorted(call.attributes)
        if value is not None
        and type(value) not in (int, float)
        and name not in _SIZE_ATTRIBUTES + _HINT_ATTRIBUTES
    ]
    return f"{call.operator.name}({', '.join(parts)})"


def extents_of(call: Call) -> list[int]:
    sizes = [value for name, value in sorted(call.attributes) if name in _SIZE_ATTRIBUTES]
    return [n for x in call.operand_types if x is not None for n in x.shape] + sizes


def loaded_entry(call: Call, device: Device) -> Entry | None:
    """The nearest within reach; of two as near, the later. None for what was never measured."""
    if not _loaded or device.partitioned or call.vmaps:
        return None
    kind, extents = kind_of(call), extents_of(call)
    if not is_static(*extents) or 0 in extents:
        return None
    nearest, least = None, math.inf
    for entry in _loaded:
        if (entry.device, entry.call, len(entry.extents)) == (device.kind, kind, len(extents)):
            pairs = zip(entry.extents, extents, strict=True)
            factors = [max(pair) / min(pair) for pair in pairs]
            if max(factors, default=1) <= _REACH and math.prod(factors) <= least:
                nearest, least = entry, math.prod(factors)
    return nearest


def write(path: pathlib.Path, entries: Sequence[Entry]) -> None:
    content = {"format": FORMAT, "version": FORMAT_VERSION, "jax": jax.__version__}
    with replacing(path) as file:
        listed = [dataclasses.asdict(entry) for entry in entries]
        file.write(json.dumps({**content, "entries": listed}, indent=2).encode() + b"\n")


def read(path: pathlib.Path) -> list[Entry]:
    foreign = f"{path} is not a tuning file"
    try:
        content = json.loads(path.read_bytes())  # which sees through a BOM, and UTF-16
    except OSError as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"{foreign}: it is not JSON, or is cut short ({error})") from None
    check_header(content, FORMAT, FORMAT_VERSION, path, foreign)
    if not isinstance(content.get("entries"), list):
        raise UnreadableFile(f'{foreign}: it has no list of "entries"')
    return [_entry(each, f"{path}, entry {n}") for n, each in enumerate(content["entries"], 1)]


def _entry(fields: Any, place: str) -> Entry:
    def is_count(x: Any) -> bool:
        return type(x) is int and 0 < x < 2**63

    def is_counts(x: Any) -> bool:
        return isinstance(x, list) and all(map(is_count, x))

    def is_knobs(x: Any) -> bool:
        return isinstance(x, dict) and all(is_count(v) or is_counts(v) for v in x.values())

    rules: dict[str, tuple[Any, str]] = {
        "device": (lambda x: isinstance(x, str), "text"),
        "call": (lambda x: isinstance(x, str), "text"),
        "extents": (is_counts, "a list of positive integers"),
        "implementation": (_IMPLEMENTATIONS.__contains__, f"one of {', '.join(_IMPLEMENTATIONS)}"),
        "knobs": (is_knobs, "an object of positive integers"),
    }
    if not isinstance(fields, dict):
        raise UnreadableFile(f"{place} must be an object; got {fields!r}")
    for name, (holds, wanted) in rules.items():
        if not holds(fields.get(name)):
            raise UnreadableFile(f'{place}: "{name}" must be {wanted}; got {fields.get(name)!r}')
    knobs = {name: v if is_count(v) else tuple(v) for name, v in fields["knobs"].items()}
    known: dict[str, Any] = {name: fields[name] for name in rules} | {"knobs": knobs}
    return Entry(**known, seconds=fields.get("seconds", {}))
