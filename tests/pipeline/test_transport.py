"""A differential test of the MCP endpoint against the SDK's own transport, with the same server."""

import json
from pathlib import Path
from runpy import run_path

import pytest
from starlette.testclient import TestClient

from support.instance import HTTP
from support.mcp_http import LEGACY, MODERN, build_request

ECHO_PARAMS = {"name": "echo_text", "arguments": {"text": "hello"}}
REQUESTS = [
    ("tools/call", ECHO_PARAMS),
    ("tools/call", {"name": "missing"}),
    ("tools/call", {"name": "echo_text", "arguments": []}),
    ("tools/call", {"name": "echo_region", "arguments": {"region": "north"}}),
    ("tools/call", {}),
    ("tools/list", {}),
    ("resources/list", {}),
    ("resources/templates/list", {}),
    ("resources/read", {"uri": "sample://manual/2"}),
    ("resources/read", {"uri": "sample://missing"}),
    ("prompts/list", {}),
    ("prompts/get", {"name": "repair_part", "arguments": {"name": "saw"}}),
    ("prompts/get", {"name": "repair_part"}),
    ("server/discover", {}),
    ("ping", {}),
    ("no/such", {}),
]


@pytest.fixture(scope="module")
def sdk_client():
    server = run_path(Path(__file__).with_name("sample_server.py"))["server"]
    app = server.streamable_http_app(stateless_http=True, json_response=True)
    with TestClient(app, base_url="http://localhost:1") as client:
        yield client


def summarize_response(response):
    """Return what a client acts on: the status, the ID, and the error code or the result's keys."""
    body = response.json() if response.content else {}
    result = body.get("result", {})
    result_keys = set(result) - {"structuredContent"}
    return (
        response.status_code,
        body.get("id"),
        body.get("error", {}).get("code"),
        result_keys,
        result.get("isError"),
    )


def assert_same_response(sdk_client, mcp_client, body, headers):
    headers = {"Content-Type": "application/json"} | headers
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = HTTP.post(mcp_client.url, content=content, headers=headers | mcp_client.headers)
    assert summarize_response(response) == summarize_response(
        sdk_client.post("/mcp", content=content, headers=headers)
    ), (body, headers)


@pytest.mark.parametrize("version", [MODERN, LEGACY, "2025-06-18", "2025-03-26"])
def test_method_responses_match_sdk(sdk_client, mcp_client, version):
    for method, params in REQUESTS:
        assert_same_response(sdk_client, mcp_client, *build_request(method, params, version))


def test_invalid_envelope_responses_match_sdk(sdk_client, mcp_client):
    body, headers = build_request("tools/call", ECHO_PARAMS)
    meta = body["params"]["_meta"]
    for name in ("Mcp-Method", "Mcp-Name", "MCP-Protocol-Version"):
        assert_same_response(sdk_client, mcp_client, body, headers | {name: "other"})
    for name in ("Mcp-Method", "Mcp-Name"):
        assert_same_response(
            sdk_client, mcp_client, body, {key: value for key, value in headers.items() if key != name}
        )
    future_params = ECHO_PARAMS | {"_meta": meta | {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}}
    assert_same_response(
        sdk_client,
        mcp_client,
        body | {"params": future_params},
        headers | {"MCP-Protocol-Version": "2099-01-01"},
    )
    notification = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    for modified_body in (
        b"{",
        [body],
        body | {"params": ECHO_PARAMS},
        body | {"id": None},
        body | {"method": 5},
        notification,
    ):
        assert_same_response(sdk_client, mcp_client, modified_body, headers)


def test_trailing_slash_is_served_without_redirect(mcp_client):
    mcp_client.url += "/"
    assert mcp_client.get_status() == 200


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_get_and_delete_return_405(mcp_client, method):
    assert HTTP.request(method, mcp_client.url, headers=mcp_client.headers).status_code == 405


def test_body_size_and_nesting_depth_are_limited(mcp_client):
    headers = mcp_client.headers | {"Content-Type": "application/json"}
    assert mcp_client.send_tool_call("echo_text", text="x" * 1_000_000, times=0).status_code == 200
    assert mcp_client.send_tool_call("echo_text", text="x" * 1_100_000).status_code == 413
    assert HTTP.post(mcp_client.url, content=iter([b" " * 600_000] * 2), headers=headers).status_code == 413
    nested_response = HTTP.post(mcp_client.url, content=b"[" * 100_000 + b"]" * 100_000, headers=headers)
    assert (nested_response.status_code, nested_response.json()["error"]["code"]) == (400, -32700)
    assert mcp_client.send_tool_call("echo_value", value=json.loads("[" * 190 + "]" * 190)).status_code == 200
