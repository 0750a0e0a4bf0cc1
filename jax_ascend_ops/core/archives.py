"""Named arrays of any dtype and a JSON header, in one .npz file that holds no pickle.

The entry "header" is UTF-8 JSON: the "format" and its "version", the format's own "fields", and
the "dtypes" of the other entries. NumPy's format has no names for bfloat16, FP8 and the like, so
such an array is stored as unsigned integers with the same bits.
"""

import json
import os
import pathlib
import zipfile
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.files import UnreadableFile, atomic_write, check_header

_HEADER = "header"


class Format(NamedTuple):
    """One kind of archive.

    Attributes:
        name: As stored in the header, such as "jax_ascend_ops.IndexerCache".
        version: The version that is written, which is also the newest that is read.
        writer: The function that users call to write one, for error messages.
    """

    name: str
    version: int
    writer: str


class Contents(NamedTuple):
    """What an archive holds. `fields` is anything that JSON can store."""

    fields: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]


def as_path(path: object) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or an os.PathLike; got {type(path).__name__}")
    return pathlib.Path(path)


def write(path: pathlib.Path, kind: Format, contents: Contents) -> None:
    """Replaces `path` with a complete archive, or raises `OSError` and leaves it as it was."""
    if _HEADER in contents.arrays:
        raise ValueError(f"an array cannot be named {_HEADER!r}")
    header = {
        "format": kind.name,
        "version": kind.version,
        "fields": dict(contents.fields),
        "dtypes": {name: x.dtype.name for name, x in contents.arrays.items()},
    }
    entries = {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8), **contents.arrays}
    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, x in entries.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    stored = x if _is_numpy_dtype(x.dtype) else x.view(f"u{x.itemsize}")
                    np.lib.format.write_array(entry, stored, allow_pickle=False)
    except OSError as error:  # Its own message may name the unfinished file.
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(path: pathlib.Path, kind: Format) -> Contents:
    """Reads a whole archive and verifies its checksums, or raises `UnreadableFile`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    with file:
        try:
            return _read_contents(file, path, kind)
        except (UnreadableFile, MemoryError):
            raise
        except Exception as error:  # Damage makes zipfile and NumPy raise a dozen kinds of error.
            raise UnreadableFile(f"{path} is truncated or damaged: {error!r}") from error


def _read_contents(file: IO[bytes], path: pathlib.Path, kind: Format) -> Contents:
    not_ours = f"{path} was not written by {kind.writer}"
    if not b"PK".startswith(file.read(2)):  # A zip archive, even a truncated one, begins so.
        raise UnreadableFile(f"{not_ours}: it is not an .npz file")
    with zipfile.ZipFile(file) as archive:
        if f"{_HEADER}.npy" not in archive.namelist():
            raise UnreadableFile(f'{not_ours}: it has no entry "{_HEADER}"')
        text = _read_entry(archive, _HEADER).tobytes()
        header = json.loads(text) if text.startswith(b"{") else None
        check_header(header, kind.name, kind.version, path, not_ours)
        assert header is not None
        arrays = {
            name: _with_dtype(_read_entry(archive, name), jnp.dtype(dtype))
            for name, dtype in header["dtypes"].items()
        }
    return Contents(dict(header["fields"]), arrays)


def _read_entry(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as entry:
        array = np.lib.format.read_array(entry, allow_pickle=False)
        if entry.read(1):  # zipfile verifies a checksum only on reaching the entry's end.
            raise ValueError(f"the entry {name} is longer than its array")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _with_dtype(stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if stored.dtype != (dtype if _is_numpy_dtype(dtype) else np.dtype(f"u{dtype.itemsize}")):
        raise ValueError(f"an entry is {stored.dtype}, and the header says {dtype}")
    return stored.view(dtype)


def _is_numpy_dtype(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"
