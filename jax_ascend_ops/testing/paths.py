"""Checks an output path before the work whose results go there."""

import errno
import os
import pathlib
import tempfile


def check_writable(path: pathlib.Path) -> None:
    """Raises `OSError` unless `atomic_write` can write `path`. Leaves no file behind."""
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        # Unlike a device such as /dev/stdout, a regular file is written through a temporary one.
        # Only making one shows that it can be made: permissions do not bind the superuser.
        if path.is_file() or not path.exists():
            target = pathlib.Path(os.path.realpath(path))
            tempfile.NamedTemporaryFile(prefix=f".{target.name}.", dir=target.parent).close()
    except OSError as error:  # Its own message may name the temporary file.
        raise OSError(error.errno, error.strerror, str(path)) from None
