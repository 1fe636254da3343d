"""Runs third-party programs in a pseudo-terminal, with an empty home directory and telemetry disabled."""

import os
import pty
import re
import select
import shutil
import subprocess
import time
import tty
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import override

INTEROP_DIRECTORY = Path(__file__).parent
NODE_MODULES_DIRECTORY = INTEROP_DIRECTORY / "node_modules"
ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\][^\x07\x1b]*(\x07|\x1b\\)|\x1b\[[0-9;?<>=]*[A-Za-z]")
CURSOR_FORWARD_PATTERN = re.compile(r"\x1b\[\d*[CG]")
HEADLESS_ENVIRONMENT = {
    "BROWSER": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DO_NOT_TRACK": "1",
    "MCP_AUTO_OPEN_ENABLED": "false",
    "MCP_INSPECTOR_SECRET_STORE": "file",
    "NO_COLOR": "1",
}


def find_executable(name):
    path = shutil.which(name) or shutil.which(name, path=NODE_MODULES_DIRECTORY / ".bin")
    assert path, f"{name} is not installed: run these tests with `make interop`."
    return Path(path)


class PtyProcess(AbstractContextManager):
    def __init__(self, *command, home, **environment):
        self._master_fd, slave_fd = pty.openpty()
        tty.setraw(slave_fd)
        search_path = os.pathsep.join([str(find_executable("node").parent), os.defpath])
        self._process = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=slave_fd,
            stdout=slave_fd,
            stderr=slave_fd,
            cwd=home,
            env={"HOME": str(home), "PATH": search_path, **HEADLESS_ENVIRONMENT, **environment},
            start_new_session=True,
        )
        os.close(slave_fd)
        self._raw_output, self._search_offset = b"", 0

    @override
    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master_fd)

    @property
    def output(self):
        text = self._raw_output.decode(errors="replace")
        return ANSI_ESCAPE_PATTERN.sub("", CURSOR_FORWARD_PATTERN.sub(" ", text))

    def _read_chunk(self, deadline):
        """Return False once the process has closed the terminal."""
        readable_fds, _, _ = select.select([self._master_fd], [], [], max(0, deadline - time.monotonic()))
        assert readable_fds, f"Timed out waiting for the process. Output:\n{self.output}"
        with suppress(OSError):
            self._raw_output += (chunk := os.read(self._master_fd, 65536))
            return bool(chunk)
        return False

    def wait_for_output(self, pattern, timeout_seconds=60):
        """Return group 1 of the next match of `pattern` in the output."""
        deadline = time.monotonic() + timeout_seconds
        while not (match := re.compile(pattern).search(self.output, self._search_offset)):
            assert self._read_chunk(deadline), (
                f"The process exited without printing {pattern}:\n{self.output}"
            )
        self._search_offset = match.end()
        return match[1]

    def write_input(self, text):
        os.write(self._master_fd, text.encode())

    def wait_for_exit(self, timeout_seconds=100):
        """Assert that the exit status is 0, and return the entire output."""
        deadline = time.monotonic() + timeout_seconds
        while self._read_chunk(deadline):
            pass
        assert self._process.wait() == 0, self.output
        return self.output
