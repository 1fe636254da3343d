import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import httpx2
import pytest

from gatelatch.project import Project
from saas.sso_browser import SSO_SECRET, SsoBrowser
from support.concurrency import wait_until
from support.instance import Instance
from support.network import find_free_port

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "saas"


@pytest.fixture(scope="package")
def saas_instance(tmp_path_factory):
    """An instance with the example's settings, and the example app, started as in docs/saas.md."""
    directory, port = tmp_path_factory.mktemp("saas"), find_free_port()
    shutil.copytree(EXAMPLE_DIRECTORY, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("data"))
    settings = tomllib.loads((EXAMPLE_DIRECTORY / "gatelatch.toml").read_text().replace(":8402", f":{port}"))
    del settings["auth"], settings["resource"]
    settings["signin"]["handover"]["url"] += "?from=gatelatch"
    instance = Instance(directory, env={"GATELATCH_SIGNIN__HANDOVER__SECRET": SSO_SECRET}, **settings)
    instance.credential = instance.run_command("management", "create", "--name", "Taskboard").strip()
    instance.app_url = f"http://localhost:{port}"
    env = {
        "CONNECTOR_ISSUER": instance.auth_url,
        "CONNECTOR_MCP_URL": instance.get_mcp_url("taskboard"),
        "CONNECTOR_CREDENTIAL": instance.credential,
    }

    with mock.patch.dict(os.environ, instance.env):
        project = Project(instance.config)
        assert project.auth_app  # Opens the database once, while the secret is in the environment.
    instance.open_auth_transaction = project.open_auth_transaction

    def is_app_listening():
        assert app_process.poll() is None, (directory / "app.log").read_text()
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with instance, (directory / "app.log").open("w") as log:
        command = [sys.executable, "-m", "flask", "run", "--port", str(port)]
        app_process = subprocess.Popen(
            command, cwd=directory, env=os.environ | instance.env | env, stdout=log, stderr=log
        )
        try:
            wait_until(is_app_listening, 60)
            yield instance
        finally:
            app_process.terminate()
            app_process.wait()


@pytest.fixture(scope="package")
def management_client(saas_instance):
    headers = {"Authorization": f"Bearer {saas_instance.credential}"}
    with httpx2.Client(
        base_url=f"{saas_instance.auth_url}/manage/v1", headers=headers, trust_env=False, timeout=30
    ) as client:
        yield client


@pytest.fixture
def open_sso_browser(saas_instance):
    """A factory of SsoBrowsers, which are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(SsoBrowser(saas_instance, *args, **kwargs))
