"""The search tools apply the same scopes, validation and audit to an operation as its own tool does."""

import pytest

from support.concurrency import wait_until
from support.mcp_http import McpClient
from support.oauth import OAuthClient

CREATE_NOTE_CALL = {
    "name": "create_note",
    "arguments": {"body": {"title": "Milk"}, "idempotency_key": "milk"},
}


@pytest.fixture(scope="module")
def search_client(client_factory):
    return client_factory("search")


def search_operation_names(client, query):
    return [item["name"] for item in client.call_tool("search_operations", query=query)["items"]]


def test_operation_is_searched_described_and_called(search_client, api):
    assert {
        name: tool["annotations"]["readOnlyHint"] for name, tool in search_client.list_tools().items()
    } == {
        "search_operations": True,
        "describe_operation": True,
        "call_read_operation": True,
        "call_write_operation": False,
        "call_delete_operation": False,
    }
    assert (
        search_operation_names(search_client, "new notes")[0],
        search_operation_names(search_client, "remove a note")[0],
    ) == ("create_note", "delete_note")
    description = search_client.call_tool("describe_operation", name="delete_note")
    assert description["inputSchema"]["properties"].keys() >= {"id", "confirm"}
    call = {"name": "delete_note", "arguments": {"id": "7"}}
    assert (
        search_client.call_failing_tool(description["call_with"], **call)["code"] == "confirmation_required"
    )
    search_client.call_tool(description["call_with"], **call, confirm=True)
    assert [(request.method, request.target) for request in api.requests] == [("DELETE", "/v1/notes/7")]


def test_search_tools_reject_wrong_risk_withheld_operation_and_forbidden_field(search_client, api):
    assert (
        "call_write_operation"
        in search_client.call_failing_tool("call_read_operation", **CREATE_NOTE_CALL)["message"]
    )
    assert search_operation_names(search_client, "tokens") == []
    for tool in ("describe_operation", "call_read_operation"):
        for name in ("list_tokens", "call_write_operation"):
            assert search_client.call_failing_tool(tool, name=name)["code"] == "not_found"
    forbidden_arguments = {"body": {"title": "a", "is_public": True}}
    error = search_client.call_failing_tool(
        "call_write_operation", name="create_note", arguments=forbidden_arguments
    )
    assert error["code"] == "invalid_input"
    assert not api.requests


def test_search_matches_non_latin_text(search_client):
    assert search_operation_names(search_client, "ロゴ") == ["set_logo"]


def test_search_returns_only_operations_within_api_key_scopes(client_factory):
    read_client = client_factory("search", "read")
    assert search_operation_names(read_client, "") == ["list_notes", "get_note", "get_file"]
    assert "call_write_operation" not in read_client.list_tools()


def test_call_tool_triggers_step_up_and_audits_routed_operation(instance, api):
    url, user = instance.get_mcp_url("search"), instance.create_user("member", "acme")
    oauth_client = OAuthClient(instance, resource=url)
    read_client = McpClient(url, oauth_client.obtain_tokens(user, "search:read")["access_token"])
    assert "create_note" in search_operation_names(
        read_client, "note"
    ) and "delete_note" not in search_operation_names(read_client, "note")
    challenge = read_client.send_tool_call("call_write_operation", **CREATE_NOTE_CALL)
    assert challenge.status_code == 403 and not api.requests
    assert 'scope="search:read search:write"' in challenge.headers["WWW-Authenticate"]
    write_client = McpClient(
        url, oauth_client.obtain_tokens(user, "search:read", "search:write")["access_token"]
    )
    first_result = write_client.call_tool("call_write_operation", **CREATE_NOTE_CALL)
    assert write_client.call_tool("call_write_operation", **CREATE_NOTE_CALL) == first_result
    assert len(api.requests) == 1

    def get_audit_outcomes():
        records = [record for record in instance.get_audit_records("acme") if record["actor"] == user.email]
        return sorted(record["outcome"] for record in records if record["tool"] == "create_note")

    wait_until(lambda: get_audit_outcomes() == ["ok", "ok", "refused"])
