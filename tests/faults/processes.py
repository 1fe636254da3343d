"""The server processes that the tests start and inject faults into. All listen on loopback."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import override

import httpx2
import psutil

from support.concurrency import wait_until
from support.instance import HTTP
from support.network import find_free_port

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def list_child_pids(pid):
    return sorted(child.pid for child in psutil.Process(pid).children())


def limit_file_size(pids, max_bytes, user=None):
    """Simulate a full disk for `pids` only: a write beyond offset `max_bytes` of any file fails."""
    for pid in pids:
        subprocess.run(["prlimit", f"--pid={pid}", f"--fsize={max_bytes}:"], user=user, capture_output=True)


def get_readiness_status(origin):
    """Return the status code of `/readyz`, or None if the request fails."""
    with suppress(httpx2.TransportError):
        return HTTP.get(f"{origin}/readyz").status_code


class ServerProcess:
    def __init__(self, name, command, directory, port, env=None):
        self.command, self.directory, self.port, self.env = command, directory, port, env or {}
        self.log_path, self.url, self.process = directory / f"{name}.log", f"http://127.0.0.1:{port}", None

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.directory,
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        """Send SIGKILL to the process and its workers, which simulates a power failure."""
        if self.is_running():
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            wait_until(lambda: not self.is_listening())

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def is_ready(self):
        return self.is_listening()

    def wait_until_ready(self):
        wait_until(lambda: not self.is_running() or self.is_ready(), 120)
        assert self.is_running(), self.log_path.read_text()

    def list_worker_pids(self):
        return list_child_pids(self.process.pid)

    def list_pids(self):
        return [self.process.pid, *self.list_worker_pids()]

    def read_rss_mb(self):
        return sum(psutil.Process(pid).memory_info().rss for pid in self.list_pids()) / 1e6


class Node(ServerProcess):
    """`gatelatch serve auth` or `gatelatch serve resource`."""

    @override
    def is_ready(self):
        return get_readiness_status(self.url) == 200


def create_valkey(directory, command=("valkey-server", "--save", "")):
    port = find_free_port()
    return ServerProcess("valkey", [*command, "--bind", "127.0.0.1", "--port", str(port)], directory, port)


def create_caddy(directory, env):
    """Use the unmodified deploy/Caddyfile, bound to loopback and without changing the system trust store."""
    options = "admin off\ndefault_bind 127.0.0.1\nskip_install_trust\nauto_https disable_redirects"
    xdg_env = dict.fromkeys(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(directory / "caddy"))
    command = ["caddy", "run", "--config", DEPLOY_DIRECTORY / "Caddyfile"]
    port = int(env["MCP_SITE"].rpartition(":")[2])
    return ServerProcess("caddy", command, directory, port, env | xdg_env | {"CADDY_OPTIONS": options})
