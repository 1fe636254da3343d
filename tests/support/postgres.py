"""A PostgreSQL server of the tests' own, from the programs on PATH."""

import atexit
import functools
import os
import secrets
import shutil
import subprocess
import tempfile

import psycopg

from support.network import find_free_port


class Postgres:
    def __init__(self):
        self.directory, self.port = tempfile.mkdtemp(prefix="gatelatch-pg-"), find_free_port()
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        if self.user:
            shutil.chown(self.directory, self.user)
        self._run_program(
            "initdb",
            "--no-sync",
            "--auth=trust",
            "--username=gatelatch",
            "--encoding=UTF8",
            "--locale=C.UTF-8",
        )
        self.start()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.directory} -c fsync=off -c max_connections=400"
        self._run_program("pg_ctl", "start", "--wait", "-o", options, "-l", f"{self.directory}/log")

    def stop(self):
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def remove_cluster(self):
        self.stop()
        shutil.rmtree(self.directory)

    def create_database(self):
        name, base = f"test_{secrets.token_hex(6)}", f"postgresql://gatelatch@127.0.0.1:{self.port}"
        with psycopg.connect(f"{base}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{base}/{name}"

    def _run_program(self, *args):
        subprocess.run(
            [*args, "-D", self.directory], user=self.user, cwd=self.directory, check=True, capture_output=True
        )


@functools.cache
def get_shared_server():
    server = Postgres()
    atexit.register(server.remove_cluster)
    return server


def create_database():
    return get_shared_server().create_database()
