"""The official MCP conformance suite: server scenarios for both revisions, and authorization scenarios."""

import json
import os
import re

import pytest
import yaml

from interop.caddy import run_caddy
from interop.pty_process import INTEROP_DIRECTORY, find_executable
from support.instance import Instance
from support.network import find_free_port
from support.oauth import OAuthClient

FIXTURE_RESOURCE = {"python": "conformance_fixture:server", "all_workspaces": True}
EXPECTED_FAILURES = yaml.safe_load((INTEROP_DIRECTORY / "expected_failures.yml").read_text())


@pytest.fixture(scope="module")
def fixture_url(tmp_path_factory):
    """The suite cannot send a credential, so it connects through a proxy that only adds an API key."""
    directory, port = tmp_path_factory.mktemp("conformance"), find_free_port()
    python_path = os.pathsep.join(filter(None, [str(INTEROP_DIRECTORY), os.environ.get("PYTHONPATH")]))
    with Instance(
        directory,
        env={"PYTHONPATH": python_path},
        resources={"suite": FIXTURE_RESOURCE},
        limits={"burst": 10_000},
    ) as instance:
        key = instance.create_key(instance.create_user(), "suite:read")["key"]
        header_directive = f'header_up Authorization "Bearer {key}"'
        with run_caddy(directory, f"http://:{port}", instance, header_directive):
            yield f"http://localhost:{port}/suite/mcp"


def load_check_results(directory):
    """Return the saved checks as (scenario, status, message) tuples."""
    return [
        (
            re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name),
            check["status"],
            check.get("errorMessage"),
        )
        for path in directory.rglob("checks.json")
        for check in json.loads(path.read_text())
    ]


@pytest.mark.parametrize("revision", EXPECTED_FAILURES)
def test_server_scenarios_fail_only_as_expected(fixture_url, process_factory, tmp_path, revision):
    options = ("--url", fixture_url, "--requirements", revision, "--output-dir", tmp_path / "results")
    with process_factory(find_executable("conformance"), "server", *options) as process:
        process.wait_for_output(r"(Total: \d+ passed)", timeout_seconds=110)
    checks = load_check_results(tmp_path / "results")
    failures = {scenario: message for scenario, status, message in checks if status in ("FAILURE", "WARNING")}
    expected_failures = {scenario for group in EXPECTED_FAILURES[revision] for scenario in group["scenarios"]}
    assert {name: failures[name] for name in failures.keys() - expected_failures} == {}
    assert expected_failures - failures.keys() == set(), (
        "These scenarios pass: remove them from expected_failures.yml."
    )


def test_authorization_scenarios_pass(gatelatch, approver, process_factory, tmp_path):
    port = find_free_port()
    client = OAuthClient(gatelatch, redirect_uris=[f"http://127.0.0.1:{port}/callback"])
    options = ("--client-id", client.client_id, "--port", port, "--resource", gatelatch.mcp_url)
    with process_factory(
        find_executable("conformance"), "authorization", "--url", gatelatch.auth_url, *options
    ) as process:
        approver.authorize_process(process)
        output = process.wait_for_exit()
    assert "Total: 3 passed, 0 failed" in output
