"""`gatelatch serve` in an empty directory, and on a port that is in use."""

import re
import signal
import socket

import httpx2
import pytest

from support.concurrency import wait_until
from support.instance import HTTP, Instance
from support.network import find_free_port
from support.oauth import BrowserClient


def test_first_run_initializes_the_instance_and_prints_a_single_use_setup_link(tmp_path):
    instance = Instance(tmp_path)
    instance.config.unlink()
    instance.env = {"GATELATCH_AUTH__URL": instance.auth_url, "GATELATCH_RESOURCE__URL": instance.mcp_url}
    with instance, BrowserClient(instance) as browser_client:
        setup_url = wait_until(lambda: re.search(r"http\S+/setup/\w+", instance.log.read_text()))[0]
        assert f"claude mcp add --transport http inventory {instance.mcp_url}" in instance.log.read_text()
        assert browser_client.get(setup_url + "0").status_code == 404
        page, form = browser_client.get(setup_url), {"email": "owner@example.com", "workspace": "Café Crème"}
        assert "8 to 1024" in browser_client.submit_form(page, **form, password="short").text
        assert browser_client.submit_form(page, **form, password="long enough").status_code == 303
        assert browser_client.get(setup_url).status_code == 404
        assert instance.get_audit_records("cafe-creme")[0]["action"] == "sign_in"
        assert (tmp_path / "data").stat().st_mode & 0o077 == 0

        process = instance.processes["both"]
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
        for url in (instance.auth_url, instance.origin):
            with pytest.raises(httpx2.ConnectError):
                HTTP.get(f"{url}/healthz")
        assert "Traceback" not in instance.log.read_text()


def test_port_in_use_is_reported_in_one_line(tmp_path):
    port = find_free_port()
    instance = Instance(tmp_path, resource={"listen": f"127.0.0.1:{port}"})
    with socket.create_server(("127.0.0.1", port)):
        assert f"{port}: Address already in use" in instance.run_failing_command("serve")
