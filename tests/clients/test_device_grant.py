"""The device grant, and `gatelatch login`."""

import asyncio
import json
import os
import re
import sys
import time

import pytest
import sqlalchemy as sa

from gatelatch_auth.core.database import execute_statement
from gatelatch_auth.domain.connections.models import DeviceCode
from support.browser import launch_chromium, sign_in
from support.concurrency import run_concurrently
from support.instance import READ, WRITE
from support.mcp_http import McpClient
from support.oauth import BrowserClient, OAuthClient

DEVICE_GRANT_TYPE = "urn:ietf:params:oauth:grant-type:device_code"


@pytest.fixture
def device_flow(gatelatch):
    oauth_client = OAuthClient(gatelatch, grant_types=["authorization_code", DEVICE_GRANT_TYPE])
    codes = oauth_client.post_form("device", scope=READ, resource=gatelatch.mcp_url).json()

    def poll_token_endpoint(polling_client=oauth_client):
        return polling_client.post_form(
            "token", grant_type=DEVICE_GRANT_TYPE, device_code=codes["device_code"]
        )

    return codes, poll_token_endpoint


@pytest.mark.anyio
async def test_cli_login_token_refresh_and_logout(gatelatch, user, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    url, pipe = gatelatch.mcp_url, asyncio.subprocess.PIPE
    command_line = (sys.executable, "-m", "gatelatch", "login", url, "--scope", READ, "--scope", WRITE)
    login_process = await asyncio.create_subprocess_exec(
        *command_line, stdout=pipe, stderr=pipe, env=os.environ
    )
    try:
        prompt = (await login_process.stderr.readline()).decode()
        verification_uri, code = re.fullmatch(r"Open (\S+) and enter the code (\S+)\n", prompt).groups()
        async with launch_chromium() as browser:
            page = await browser.new_page()
            await page.goto(verification_uri)
            await sign_in(page, user)
            await page.get_by_label("Code", exact=True).fill(code.lower().replace("-", " "))
            await page.get_by_role("button", name="Continue").click()
            await page.get_by_text(code).wait_for()
            await page.get_by_role("button", name="Allow").click()
            await page.get_by_role("heading", name="Device connected").wait_for()
        assert f"Signed in with {READ} {WRITE}." in (await login_process.communicate())[0].decode()
    finally:
        if login_process.returncode is None:
            login_process.kill()
            await login_process.communicate()
    (login_path,) = tmp_path.rglob("logins/*")
    assert login_path.stat().st_mode & 0o077 == 0
    first_token = gatelatch.run_command("token", url + "/").strip()
    login_path.write_text(json.dumps(json.loads(login_path.read_text()) | {"issued_at": 0}))
    mcp = McpClient(url, second_token := gatelatch.run_command("token", url).strip())
    assert first_token != second_token and mcp.call_tool("find_inventory", query="saw")["items"] == []
    gatelatch.run_command("logout", url)
    gatelatch.wait_for_changes()
    assert mcp.get_status() == 401
    assert "not signed in" in gatelatch.run_failing_command("token", url)


def test_polling_returns_pending_then_slow_down_then_tokens_once(gatelatch, browser_client, device_flow):
    codes, poll_token_endpoint = device_flow
    assert [poll_token_endpoint().json()["error"] for _ in range(2)] == ["authorization_pending", "slow_down"]
    page = browser_client.get(codes["verification_uri_complete"])
    assert browser_client.submit_form(page, decision="allow", scope=[READ, WRITE]).status_code == 200
    assert browser_client.submit_form(page, decision="deny").status_code == 400
    other_client = OAuthClient(gatelatch, grant_types=["authorization_code", DEVICE_GRANT_TYPE])
    assert poll_token_endpoint(other_client).json()["error"] == "invalid_grant"
    bodies = run_concurrently(4, lambda: poll_token_endpoint().json())
    assert sorted(body.get("scope") or body["error"] for body in bodies) == [
        *["invalid_grant"] * 3,
        f"{READ} {WRITE}",
    ]


def test_denial_returns_access_denied_to_device(browser_client, device_flow):
    codes, poll_token_endpoint = device_flow
    page = browser_client.get(codes["verification_uri_complete"])
    assert "denied" in browser_client.submit_form(page, decision="deny").text
    assert poll_token_endpoint().json()["error"] == "access_denied"


def test_expired_code_is_rejected_by_token_endpoint_and_page(gatelatch, browser_client, device_flow):
    codes, poll_token_endpoint = device_flow
    with gatelatch.open_auth_transaction():
        is_own_code = DeviceCode.user_code == codes["user_code"]
        execute_statement(sa.update(DeviceCode).where(is_own_code).values(expires_at=time.time()))
    assert poll_token_endpoint().json()["error"] == "expired_token"
    assert browser_client.get(codes["verification_uri_complete"]).status_code == 400


def test_user_code_guessing_is_rate_limited(gatelatch, owner, device_flow):
    with BrowserClient(gatelatch, owner) as guessing_client:
        assert {guessing_client.get("/device?user_code=AAAA-AAAA").status_code for _ in range(10)} == {400}
        assert guessing_client.get(device_flow[0]["verification_uri_complete"]).status_code == 429


def test_device_authorization_requires_grant_type_and_known_resource(gatelatch):
    assert OAuthClient(gatelatch).post_form("device").json()["error"] == "unauthorized_client"
    oauth_client = OAuthClient(gatelatch, grant_types=["authorization_code", DEVICE_GRANT_TYPE])
    assert (
        oauth_client.post_form("device", resource="https://other.example/mcp").json()["error"]
        == "invalid_target"
    )


def test_unauthenticated_device_with_builtin_client_id_is_shown_as_unverified(gatelatch, browser_client):
    codes = OAuthClient(gatelatch, "https://vscode.dev/oauth/client-metadata.json").post_form("device").json()
    page = browser_client.get(codes["verification_uri_complete"]).text
    assert "Visual Studio Code" in page and "Unverified" in page
