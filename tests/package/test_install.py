"""Gatelatch works when installed with pip into a new virtual environment, outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.concurrency import wait_until
from support.instance import HTTP, PASSWORD, READ
from support.mcp_http import McpClient
from support.network import find_free_port

REPOSITORY_ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(900)


def build_wheel(output_directory):
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", output_directory, REPOSITORY_ROOT]
    subprocess.run(command, check=True)
    return next(output_directory.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_serves_page_and_tool_call(source, tmp_path):
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{REPOSITORY_ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip_options = ["--quiet", "--constraint", REPOSITORY_ROOT / "constraints.txt"]
    subprocess.run([tmp_path / "env/bin/pip", "install", *pip_options, requirement], check=True)
    executable = tmp_path / "env/bin/gatelatch"

    def run_command(arguments, stdin=""):
        return subprocess.check_output([executable, *arguments.split()], cwd=tmp_path, input=stdin, text=True)

    auth_url, mcp_url = f"http://localhost:{find_free_port()}", f"http://localhost:{find_free_port()}/mcp"
    run_command(f"init --auth-url {auth_url} --mcp-url {mcp_url}")
    run_command("user add owner@example.com --workspace home --role owner --password-stdin", PASSWORD)
    key_output = run_command(f"key create --service ci --workspace home --name ci --scope {READ} --json")
    mcp_client = McpClient(mcp_url, json.loads(key_output)["key"])
    log_path = tmp_path / "log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen([executable, "serve"], cwd=tmp_path, stdout=log_file) as server,
    ):
        try:
            wait_until(lambda: mcp_url in log_path.read_text(), 60)
            assert mcp_client.call_tool("find_inventory", query="saw")["count"] == 0
            page = HTTP.get(f"{auth_url}/sign-in").text
            stylesheet_path = page.partition('rel="stylesheet" href="')[2].partition('"')[0]
            assert HTTP.get(auth_url + stylesheet_path).headers["Content-Type"].startswith("text/css")
        finally:
            server.terminate()
