"""Atomic file replacement."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def write_atomically(path: Path, mode: int = 0o600, *, inherit_owner: bool = False) -> Iterator[IO[str]]:
    """Yield a temporary UTF-8 file that durably replaces `path` if the block succeeds.

    A symbolic link at `path` is replaced, and newlines are written untranslated. With `inherit_owner`, a file
    that root writes belongs to the owner of its directory, so that the server can read it after `sudo`.
    """
    try:
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fchmod(descriptor, mode)
            if inherit_owner and os.geteuid() == 0:
                directory_status = path.parent.stat()
                os.fchown(descriptor, directory_status.st_uid, directory_status.st_gid)
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        os.unlink(temporary_path)
        raise
    os.fsync(directory_descriptor := os.open(path.parent, os.O_RDONLY))
    os.close(directory_descriptor)
