"""Tuning files: the fastest implementations as measured, which the automatic choice can follow."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.files import UnreadableFile, atomic_write, check_header
from jax_ascend_ops.core.implementations import COMPILED_KERNELS, XLA
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Call, Knobs

FORMAT = "jax_ascend_ops.tuning"
FORMAT_VERSION = 1
# The entries that come with the package. They are made from the results of `trial` on hardware.
SHIPPED_FILE = pathlib.Path(__file__).with_name("shipped_tuning.json")
_IMPLEMENTATIONS = tuple(each.name for each in (XLA, *COMPILED_KERNELS.values()))
_MAX_SIZE_RATIO = 8  # An entry serves calls whose extents are within this factor of its own.


@dataclasses.dataclass(frozen=True)
class Entry:
    """The fastest implementation of one call on one kind of device.

    Attributes:
        call: The `call_key` that a call must have.
        extents: The measured call's `extents_of`.
        knobs: A member of the implementation's sweep, or empty.
        seconds: The elapsed time of each candidate. It is only for people who read the file.
        busy_seconds: On a GPU, the part of that time in which a kernel or a copy ran.
    """

    device: str
    call: str
    extents: list[int]
    implementation: str
    knobs: dict[str, Any]
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    busy_seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, call: Call, device: Device, implementation: str, knobs: Knobs) -> "Entry":
        return cls(device.kind, call_key(call), extents_of(call), implementation, dict(knobs))

    def is_for(self, call: Call) -> bool:
        return (self.call, self.extents) == (call_key(call), extents_of(call))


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
def using(entries: Sequence[Entry]) -> Iterator[None]:
    """Temporarily replaces the loaded entries."""
    before = _loaded
    _use(entries)
    try:
        yield
    finally:
        _use(before)


def call_key(call: Call) -> str:
    """The operator's name, its arrays' dtypes and ranks, and its attributes other than numbers.

    Tuning files hold this text, so changing it needs a new version of their format.
    """
    rules = call.operator.tuning_key
    parts = [
        f"{'uint8' if n < rules.byte_operands and x.dtype.itemsize == 1 else x.dtype} {x.ndim}-D"
        for n, x in enumerate(call.array_types)
    ]
    attributes = {
        rules.stored_names.get(name, name): value
        for name, value in call.attributes
        if value is not None
        and type(value) not in (int, float)
        and name not in rules.sizes + rules.ignored
    }
    parts += [f"{name}={attributes[name]}" for name in sorted(attributes)]
    return f"{call.operator.name}({', '.join(parts)})"


def extents_of(call: Call) -> list[int]:
    """The extents of all arrays in order, then the attributes that are sizes."""
    attributes = dict(call.attributes)
    sizes = [attributes[name] for name in call.operator.tuning_key.sizes]
    return [n for x in call.array_types for n in x.shape] + sizes


def loaded_entry(call: Call, device: Device) -> Entry | None:
    """The entry of the user's file that the call follows, if any."""
    return _nearest(_loaded, call, device)


def shipped_entry(call: Call, device: Device) -> Entry | None:
    """The entry that comes with the package which the call follows, if any."""
    return _nearest(_shipped(device.kind), call, device)


@functools.cache
def _shipped(kind: str) -> list[Entry]:
    return [entry for entry in read(SHIPPED_FILE) if entry.device == kind]


def _nearest(entries: Sequence[Entry], call: Call, device: Device) -> Entry | None:
    """The entry whose extents are closest to the call's, or None if none is close enough.

    Of two that are equally close, the later one wins.
    """
    if not entries or device.partitioned or call.vmaps:
        return None
    kind, extents = call_key(call), extents_of(call)
    if not is_static(*extents) or 0 in extents:
        return None
    nearest, least = None, math.inf
    for entry in entries:
        if (entry.device, entry.call, len(entry.extents)) == (device.kind, kind, len(extents)):
            pairs = zip(entry.extents, extents, strict=True)
            factors = [max(pair) / min(pair) for pair in pairs]
            if max(factors, default=1) <= _MAX_SIZE_RATIO and math.prod(factors) <= least:
                nearest, least = entry, math.prod(factors)
    return nearest


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """Keeps the last entry for each device, call and extents."""
    return list({(each.device, each.call, *each.extents): each for each in entries}.values())


def write(path: pathlib.Path, entries: Sequence[Entry]) -> None:
    content = {"format": FORMAT, "version": FORMAT_VERSION, "jax": jax.__version__}
    with atomic_write(path) as file:
        listed = [dataclasses.asdict(entry) for entry in entries]
        file.write(json.dumps({**content, "entries": listed}, indent=2).encode() + b"\n")


def read(path: pathlib.Path) -> list[Entry]:
    not_ours = f"{path} is not a tuning file"
    try:
        content = json.loads(path.read_bytes())  # Given bytes, it handles a BOM and UTF-16.
    except OSError as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"{not_ours}: it is not JSON, or is cut short ({error})") from None
    check_header(content, FORMAT, FORMAT_VERSION, path, not_ours)
    if not isinstance(content.get("entries"), list):
        raise UnreadableFile(f'{not_ours}: it has no list of "entries"')
    return [parse_entry(each, f"{path}, entry {n}") for n, each in enumerate(content["entries"], 1)]


def parse_entry(fields: object, place: str) -> Entry:
    """The entry that JSON holds as `fields`. An error's message starts with `place`."""

    def is_count(x: object) -> bool:
        return type(x) is int and 0 < x < 2**63

    def is_counts(x: object) -> bool:
        return isinstance(x, list) and all(map(is_count, x))

    def is_knobs(x: object) -> bool:
        return isinstance(x, dict) and all(is_count(v) or is_counts(v) for v in x.values())

    rules: dict[str, tuple[Callable[[object], bool], str]] = {
        "device": (lambda x: isinstance(x, str), "text"),
        "call": (lambda x: isinstance(x, str), "text"),
        "extents": (is_counts, "a list of positive integers"),
        "implementation": (
            lambda x: x in _IMPLEMENTATIONS,
            f"one of {', '.join(_IMPLEMENTATIONS)}",
        ),
        "knobs": (is_knobs, "an object of positive integers"),
    }
    if not isinstance(fields, dict):
        raise UnreadableFile(f"{place} must be an object; got {fields!r}")
    for name, (holds, wanted) in rules.items():
        if not holds(fields.get(name)):
            raise UnreadableFile(f'{place}: "{name}" must be {wanted}; got {fields.get(name)!r}')
    knobs = {name: v if is_count(v) else tuple(v) for name, v in fields["knobs"].items()}
    known: dict[str, Any] = {name: fields[name] for name in rules} | {"knobs": knobs}
    return Entry(**known, **{name: fields.get(name, {}) for name in ("seconds", "busy_seconds")})
