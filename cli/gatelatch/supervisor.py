"""Runs both servers as child processes, so that neither ever holds the other's keys."""

import fcntl
import gc
import http.client
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager


class Supervisor:
    """Children are forked, to share imported modules. The parent must not have loaded a server's keys."""

    def __init__(self) -> None:
        self._pids: list[int] = []
        self._pipe_writers: list[int] = []

    def start_child(self, run_server: Callable[[], None]) -> None:
        gc.freeze()  # Otherwise a collection would copy every shared page.
        pipe_reader, pipe_writer = os.pipe()
        self._pipe_writers.append(pipe_writer)
        if pid := os.fork():
            self._pids.append(pid)
            os.close(pipe_reader)
            return
        self._pids.clear()
        os.setsid()
        for descriptor in self._pipe_writers:
            os.close(descriptor)
        _terminate_on_eof(pipe_reader)
        run_server()
        sys.exit(0)

    def wait_until_ready(self, urls: Sequence[str]) -> None:
        while not all(map(_is_ready, urls)):
            self._exit_with_child(os.WNOHANG)
            time.sleep(0.05)

    def wait_for_exit(self) -> None:
        while True:
            self._exit_with_child(0)

    def _exit_with_child(self, wait_options: int) -> None:
        pid, status = os.waitpid(-1, wait_options)
        if pid in self._pids:
            self._pids.remove(pid)
            sys.exit(1 if status else 0)

    def send_signal(self, signal_number: int) -> None:
        for pid in self._pids:
            os.kill(pid, signal_number)

    def stop_children(self) -> None:
        """Stop them one at a time, in the order in which they were started."""
        for pid in self._pids:
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)


@contextmanager
def supervise_children() -> Iterator[Supervisor]:
    supervisor = Supervisor()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda signal_number, _: supervisor.send_signal(signal_number))
    try:
        yield supervisor
    finally:
        supervisor.stop_children()


def _terminate_on_eof(pipe_reader: int) -> None:
    """Raise SIGTERM when the parent exits, even by SIGKILL. A thread would make gunicorn's forks unsafe."""

    def terminate_if_closed(*_: object) -> None:
        if select.select([pipe_reader], [], [], 0)[0]:
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGIO, terminate_if_closed)
    fcntl.fcntl(pipe_reader, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe_reader, fcntl.F_SETFL, os.O_ASYNC)
    terminate_if_closed()


def _is_ready(url: str) -> bool:
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=2)) as connection:
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except OSError:
            return False
