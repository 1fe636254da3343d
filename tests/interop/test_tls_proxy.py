"""`serve --public-url` behind Caddy's TLS: Chromium, the official Python client and the doctor."""

import re

import pytest

from gatelatch_shared.urls import get_origin
from interop.caddy import run_caddy
from interop.client_helpers import READ_CALL, WRITE_CALL
from support.browser import build_consent_action, connect_mcp_client, launch_chromium
from support.concurrency import wait_until
from support.instance import Instance
from support.network import find_free_port


@pytest.fixture(scope="module")
def tls_instance(tmp_path_factory):
    directory, url = tmp_path_factory.mktemp("tls"), f"https://localhost:{find_free_port()}"
    instance = Instance(directory)
    try:
        instance.start("--public-url", url)
        instance.auth_url, instance.mcp_url = url, f"{url}/mcp"
        with (
            run_caddy(directory, url, instance) as ca_certificate_path,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setenv("SSL_CERT_FILE", str(ca_certificate_path))
            yield instance
    finally:
        instance.stop()


@pytest.fixture
def owner(tls_instance):
    return tls_instance.create_user()


@pytest.mark.anyio
async def test_user_signs_in_and_steps_up_on_single_https_origin(tls_instance, owner):
    async with launch_chromium() as browser:
        # Chromium cannot trust an extra CA for a single launch. The MCP client does verify the certificate.
        page = await browser.new_page(ignore_https_errors=True)
        responses = []
        page.on("response", lambda response: responses.append(response))
        async with connect_mcp_client(tls_instance.mcp_url, page, build_consent_action(owner)) as client:
            for call in (READ_CALL, WRITE_CALL, READ_CALL):
                result = await client.call_tool(call["name"], call["arguments"])
            assert result.structured_content["count"] == 1
            assert len(client.browser_tasks) == 2
        cookies = await page.context.cookies(tls_instance.auth_url)
    assert cookies
    assert all(cookie["secure"] and cookie["httpOnly"] for cookie in cookies)
    origins = {get_origin(response.url) for response in responses}
    # The filter excludes the client's callback pages, which are on 127.0.0.1.
    assert {origin for origin in origins if "localhost" in origin} == {tls_instance.auth_url}
    assert [response.url for response in responses if response.status >= 400] == []


def test_serve_prints_public_url_and_forwarding_target(tls_instance):
    output = wait_until(lambda: "is ready" in (text := tls_instance.log.read_text()) and text)
    forwarding_target = tls_instance.origin.replace("localhost", "127.0.0.1")
    printed_origins = set(re.findall(r"https?://[^/\s]+", output))
    assert printed_origins == {tls_instance.auth_url, forwarding_target}
    assert f"forward {tls_instance.auth_url} to {forwarding_target}" in output


def test_doctor_reports_only_private_address(tls_instance, owner):
    key = tls_instance.create_key(owner)["key"]
    output = tls_instance.run_command("doctor", tls_instance.mcp_url, "--register", "--key", key, "--json")
    reports = output["clients"]
    problems = {(report["client"], problem["level"]) for report in reports for problem in report["problems"]}
    assert problems == {("claude.ai", "unreachable"), ("ChatGPT", "unreachable")}, reports
    assert all("authorization request" in report["passed"] for report in reports)
