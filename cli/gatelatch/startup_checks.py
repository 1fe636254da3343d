"""Checks that no other process uses a server's port or moves its database."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from gatelatch_shared.errors import UserError
from gatelatch_shared.settings import ServerName, Settings


def require_free_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(
            f"Cannot listen on {address}: {cause}. Free the port, or set another in the config."
        ) from None


@contextmanager
def lock_server_data(settings: Settings, server: ServerName, *, exclusive: bool) -> Iterator[None]:
    """Running servers hold a shared lock. `database move` needs the exclusive one."""
    settings.data_directory.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(settings.data_directory / f"{server}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                "Stop the servers first, or their writes during the move would be lost."
                if exclusive
                else "The database is being moved. Start again when that has finished."
            ) from None
        yield
    finally:
        os.close(descriptor)
