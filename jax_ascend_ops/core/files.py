"""What our file formats share: a header with a version, and writes that lose nothing."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import IO, Any


class UnreadableFile(ValueError):
    """The message names the file and the cause."""


def check_header(header: Any, name: str, newest: int, path: pathlib.Path, foreign: str) -> None:
    """Raises unless `header` is of the format `name`. `foreign` says that it is not."""
    if not isinstance(header, dict) or header.get("format") != name:
        raise UnreadableFile(f'{foreign}: its "format" is not "{name}"')
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise UnreadableFile(f'{foreign}: its "version" is {version!r}')
    if version > newest:
        raise UnreadableFile(
            f"{path} has format version {version}, and this release reads up to {newest}; "
            "upgrade jax_ascend_ops"
        )


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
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
