"""What our file formats share: a header with a version, and atomic writes."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import IO


class UnreadableFile(ValueError):
    """A stored file cannot be used. The message names the file and the cause."""


def check_header(header: object, name: str, newest: int, path: pathlib.Path, not_ours: str) -> None:
    """Raises unless `header` names the format `name` and a version of at most `newest`.

    `not_ours` opens the message for a file of another kind, as in "x.json is not a tuning file".
    """
    if not isinstance(header, dict) or header.get("format") != name:
        raise UnreadableFile(f'{not_ours}: its "format" is not "{name}"')
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise UnreadableFile(f'{not_ours}: its "version" is {version!r}')
    if version > newest:
        raise UnreadableFile(
            f"{path} has format version {version}, and this release reads up to {newest}; "
            "upgrade jax_ascend_ops"
        )


@contextlib.contextmanager
def atomic_write(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file that replaces `path` only once it is complete."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
