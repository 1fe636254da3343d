"""Port allocation."""

import contextlib
import os
import secrets
import socket

_XDIST_WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_allocated_ports = set()


def find_free_port():
    """Return a port below the ephemeral range, which outgoing connections cannot take before it is bound."""
    while True:
        port = 12000 + 2 * secrets.randbelow(10000) + _XDIST_WORKER_INDEX % 2
        if port in _allocated_ports:  # Its server may be stopped, or not yet started.
            continue
        _allocated_ports.add(port)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
