import socket
import time
from ipaddress import ip_address
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from werkzeug import Response

from gatelatch.doctor import metadata_checks, probe

SERVER_METADATA_PATH = "/.well-known/oauth-authorization-server"


def mock_localhost_address(monkeypatch, address):
    """Make the doctor's address checks resolve `localhost` to `address`. Requests still go to loopback."""

    def resolve_addresses(url):
        return [ip_address(address if urlsplit(url).hostname == "localhost" else "127.0.0.1")]

    monkeypatch.setattr(probe, "resolve_addresses", resolve_addresses)
    monkeypatch.setattr(metadata_checks, "resolve_addresses", resolve_addresses)


def test_conforming_server_passes_all_checks(target_server):
    reports = target_server.get_client_reports("--register", "--key", target_server.key)
    assert {name for name, report in reports.items() if report["result"] != "ok"} == {"claude.ai", "ChatGPT"}
    assert {"authorization request", "tool names", "PKCE"} <= set(reports["Claude Code"]["passed"])
    assert reports["Codex"]["identifies_by"] == "metadata document"
    assert reports["Cursor"]["identifies_by"] == "registration"


def test_private_address_exits_1_only_if_hosted_client_is_selected(target_server):
    default_result, hosted_result = (
        target_server.run_doctor(),
        target_server.run_doctor("--client", "ChatGPT"),
    )
    assert (default_result.exit_code, hosted_result.exit_code) == (0, 1)
    assert "--public-url" in default_result.stdout
    assert "Codex" not in hosted_result.stdout


def test_text_report_lists_each_problem_once_with_its_fix(target_server):
    target_server.metadata.pop("code_challenge_methods_supported")
    result = target_server.run_doctor("--client", "codex", "--client", "vs-code")
    assert result.exit_code == 1
    assert [line.split()[-1] for line in result.stdout.splitlines()[:3]] == ["Problems", "1", "1"]
    assert result.stdout.count("Fix: Support it, and publish") == 1


def test_no_registration_or_authorization_request_without_register_flag(target_server):
    target_server.run_doctor()
    assert {path for method, path in target_server.requests if method == "POST"} == {"/mcp", "/token"}
    assert ("GET", "/authorization") not in target_server.requests


def test_unprotected_server_gets_warning_and_session_is_deleted(target_server):
    target_server.routes = {"/mcp": target_server.handle_mcp_request}
    target_server.response_headers["Mcp-Session-Id"] = "1"
    [problem] = target_server.get_client_reports()["Codex"]["problems"]
    assert (problem["level"], problem["problem"]) == ("warn", "The server requires no sign-in.")
    assert ("DELETE", "/mcp") in target_server.requests


@pytest.mark.parametrize(
    "metadata_path",
    [
        f"{SERVER_METADATA_PATH}/realms/one",
        "/.well-known/openid-configuration/realms/one",
        "/realms/one/.well-known/openid-configuration",
    ],
)
def test_issuer_with_path_is_discovered_at_each_well_known_url(target_server, metadata_path):
    issuer = f"{target_server.origin}/realms/one"
    target_server.resource_metadata["authorization_servers"] = [issuer]
    target_server.metadata["issuer"] = issuer
    target_server.routes[metadata_path] = target_server.routes.pop(SERVER_METADATA_PATH)
    assert target_server.get_client_reports()["Codex"]["result"] == "ok"


def test_refused_connection_exits_1(target_server):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        result = target_server.run_doctor(url=f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/mcp")
    assert result.exit_code == 1
    assert "Connection refused" in " ".join(result.stdout.split())  # The report wraps lines.


def test_slow_response_body_times_out(target_server, monkeypatch):
    monkeypatch.setattr(probe, "REQUEST_TIMEOUT_SECONDS", 0.5)
    slow_body = (time.sleep(0.1) or b" " for _ in range(100))
    target_server.override_response(SERVER_METADATA_PATH, Response(slow_body))
    problems = target_server.get_client_reports()["Codex"]["problems"]
    assert "no response within 0.5 seconds" in problems[0]["problem"]


@pytest.mark.parametrize("location", ["http://[", "//[x]/", "http://127.0.0.1:port/"])
def test_redirect_to_malformed_url_is_reported(target_server, location):
    class UnvalidatedResponse(Response):
        def get_wsgi_headers(self, environ):
            return self.headers

    target_server.override_response("/mcp", UnvalidatedResponse(status=307, headers={"Location": location}))
    assert target_server.get_client_reports()["Codex"]["result"] == "fail"


def test_oversized_response_body_is_truncated(target_server):
    remaining_chunks = iter(range(10_000))
    target_server.override_response(SERVER_METADATA_PATH, Response(b"[" * 65536 for _ in remaining_chunks))
    problem = target_server.get_client_reports()["Codex"]["problems"][0]
    assert problem["check"] == "server metadata"
    assert problem["problem"].endswith("returned HTTP 200."), "The read ended by timeout, not by size limit."
    assert next(remaining_chunks, None) is not None, "The entire body was read."


def test_public_server_cannot_direct_requests_to_private_address(target_server, monkeypatch):
    mock_localhost_address(monkeypatch, "93.184.215.14")
    target_server.challenge = "Bearer"
    reports = target_server.get_client_reports(url=target_server.url.replace("127.0.0.1", "localhost"))
    assert "may not name a private address" in reports["Codex"]["problems"][-1]["problem"]
    assert ("GET", SERVER_METADATA_PATH) not in target_server.requests


def test_ipv6_only_host_fails_only_claude_ai(target_server, monkeypatch):
    mock_localhost_address(monkeypatch, "2606:2800:21f:cb07::1")
    target_server.routes = {"/mcp": target_server.handle_mcp_request}
    reports = target_server.get_client_reports(url=target_server.url.replace("127.0.0.1", "localhost"))
    assert [name for name, report in reports.items() if report["result"] == "fail"] == ["claude.ai"]


def test_non_loopback_http_endpoint_fails(target_server):
    # Without --register, the doctor sends no request to this endpoint.
    target_server.metadata["authorization_endpoint"] = "http://auth.invalid/authorize"
    problems = target_server.get_client_reports()["Codex"]["problems"]
    assert problems[0]["problem"] == "http://auth.invalid/authorize is plain HTTP."


def test_control_characters_from_server_are_not_printed(target_server):
    target_server.metadata["issuer"] = "\x1b]0;injected\x07"
    output = target_server.run_doctor().stdout
    assert "]0;injected" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("url_template", "options", "expected_message"),
    [
        ("localhost:{port}/mcp", [], "starts with http"),
        ("http://localhost:port/mcp", [], "Port could not be cast"),
        ("http://localhost:{port}/mcp", ["--client", "lynx"], "choose from claude.ai"),
    ],
)
def test_invalid_arguments_print_one_line_error(
    target_server, http_server, url_template, options, expected_message
):
    result = target_server.run_doctor(*options, url=url_template.format(port=http_server.port))
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert expected_message in result.stderr


# None of these strings contains a host name, so every request stays on loopback.
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "x", "http://[", "\ud800", "\n"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.just("k"), children),
    max_leaves=3,
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), value=JSON_VALUES)
def test_malformed_metadata_raises_no_exception(target_server, data, value):
    document = data.draw(st.sampled_from([target_server.resource_metadata, target_server.metadata]))
    field_name = data.draw(st.sampled_from(sorted(document)))
    original_value, document[field_name] = document[field_name], value
    try:
        assert target_server.run_doctor("--register", "--client", "cursor").stdout.startswith("Client")
    finally:
        document[field_name] = original_value
