"""Scopes, step-up, tool listings and confirmation."""

import pytest

from support.mcp_http import LEGACY, McpClient
from support.oauth import OAuthClient

CHATGPT_REDIRECT_URIS = ["https://chatgpt.com/connector_platform_oauth_redirect"]


def connect_with_read_scope(instance, user, **client_metadata):
    url = instance.get_mcp_url("sample")
    tokens = OAuthClient(instance, resource=url, **client_metadata).obtain_tokens(user, "sample:read")
    return McpClient(url, tokens["access_token"])


def test_missing_grantable_scope_returns_403_with_granted_and_required_scopes(sample_instance, owner):
    response = connect_with_read_scope(sample_instance, owner).send_tool_call("increment_counter", path="x")
    assert response.status_code == 403
    for parameter in ('error="insufficient_scope"', 'scope="sample:read sample:write"', "resource_metadata="):
        assert parameter in response.headers["WWW-Authenticate"]


def test_chatgpt_receives_challenge_in_result_and_security_schemes_in_listing(sample_instance, owner):
    client = connect_with_read_scope(sample_instance, owner, redirect_uris=CHATGPT_REDIRECT_URIS)
    schemes = client.list_tools()["increment_counter"]["securitySchemes"]
    assert schemes == [{"type": "oauth2", "scopes": ["sample:write"]}]
    result = client.get_result("tools/call", {"name": "increment_counter", "arguments": {"path": "x"}})
    (challenge,) = result["_meta"]["mcp/www_authenticate"]
    assert result["isError"] and 'error="insufficient_scope", error_description=' in challenge


def test_missing_ungrantable_scope_returns_tool_error(sample_instance, owner, client_factory):
    member = sample_instance.create_user("member", owner.workspace)
    member_client = connect_with_read_scope(sample_instance, member)
    assert member_client.call_failing_tool("delete_part", name="x", confirm=True)["code"] == "authorization"
    assert client_factory("read").call_failing_tool("increment_counter", path="x")["code"] == "authorization"


def test_listing_shows_tools_of_granted_and_grantable_scopes(sample_instance, owner, client_factory):
    assert client_factory("write").list_tools().keys() == {"increment_counter"}
    member = sample_instance.create_user("member", owner.workspace)
    tools = connect_with_read_scope(sample_instance, member).list_tools()
    assert {"echo_text", "increment_counter"} < tools.keys() and "delete_part" not in tools
    assert not any("outputSchema" in tool for tool in tools.values())


def test_authorization_uses_body_not_routing_header(client_factory):
    params = {"name": "delete_part", "arguments": {"name": "x", "confirm": True}}
    spoofed_headers = {"Mcp-Name": "echo_text"}
    legacy_response = client_factory("read", version=LEGACY).post("tools/call", params, spoofed_headers)
    assert legacy_response.json()["result"]["structuredContent"]["code"] == "authorization"
    modern_response = client_factory().post("tools/call", params, spoofed_headers)
    assert (modern_response.status_code, modern_response.json()["error"]["code"]) == (400, -32020)


@pytest.mark.parametrize("confirm", [{}, {"confirm": False}, {"confirm": "true"}, {"confirm": 1}])
def test_unannotated_tool_has_delete_risk_and_requires_confirm_true(mcp_client, confirm):
    assert mcp_client.list_tools()["delete_part"]["inputSchema"]["properties"]["confirm"]["type"] == "boolean"
    assert mcp_client.call_failing_tool("delete_part", name="x", **confirm)["code"] == "confirmation_required"
    assert mcp_client.call_tool("delete_part", name="x", confirm=True) == {"result": "deleted x"}


def test_resources_prompts_and_completions_require_read_scope(client_factory):
    client = client_factory("write")
    reference = {"type": "ref/prompt", "name": "repair_part"}
    for method, params in (
        ("resources/read", {"uri": "sample://manual/1"}),
        ("prompts/get", {"name": "repair_part", "arguments": {"name": "saw"}}),
        ("completion/complete", {"ref": reference, "argument": {"name": "name", "value": ""}}),
    ):
        assert client.post(method, params).json()["error"]["data"]["code"] == "authorization"
    assert client.get_result("prompts/list")["prompts"] == []


def test_resource_without_sandbox_rejects_test_mode(sample_instance, owner, mcp_client):
    test_key = sample_instance.create_key(owner, "sample:read", options=["--test"])["key"]
    assert McpClient(mcp_client.url, test_key, headers={"Gatelatch-Mode": "live"}).get_status() == 403
    assert mcp_client.post("tools/list", headers={"Gatelatch-Mode": "test"}).status_code == 403
    assert mcp_client.post("tools/list", headers={"Gatelatch-Mode": "tset"}).status_code == 400
