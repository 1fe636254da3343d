"""A differential test of the three paths to a Python tool.

A plain server's tools are called directly, middleware requires the SDK's dispatcher, and an extension also
requires the SDK's own `tools/call` handler.
"""

from pathlib import Path
from runpy import run_path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gatelatch_resource.toolsets.python_server import ServerAdapter
from pipeline.helpers import create_instance
from support.mcp_http import LEGACY, MODERN, McpClient

TOOLS_MODULE = run_path(Path(__file__).with_name("return_type_tools.py"))
CALL_PATHS = ("direct", "middleware", "extension")
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5)
mappings = st.dictionaries(st.sampled_from(["name", "partName", "count", "result"]), scalars)
values = scalars | mappings | st.lists(scalars | mappings | st.lists(scalars), max_size=3)


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    resources = {name: {"python": f"return_type_tools:{name}"} for name in CALL_PATHS}
    with create_instance(tmp_path_factory.mktemp("call_paths"), resources, worker_count=1) as instance:
        user = instance.create_user()
        yield [
            McpClient(instance.get_mcp_url(name), instance.create_key(user, f"{name}:read")["key"])
            for name in CALL_PATHS
        ]


def call_on_every_path(clients, version, tool, **arguments):
    """Assert that the response bodies are equal, and return one."""
    direct_body, *other_bodies = (
        McpClient(client.url, version=version, headers=client.headers)
        .send_tool_call(tool, **arguments)
        .json()
        for client in clients
    )
    assert other_bodies == [direct_body] * 2, tool
    return direct_body


def test_each_server_uses_its_own_call_path(clients):
    stacks = [set(client.call_tool("get_stack")["items"]) for client in clients]
    assert [stack & {"serve_one", "forward_request", "intercept_tool_call"} for stack in stacks] == [
        set(),
        {"serve_one", "forward_request"},
        {"serve_one", "intercept_tool_call"},
    ]


@given(values, st.sampled_from([MODERN, LEGACY]))
@example([], MODERN)
@example([1], LEGACY)
@example({"partName": "nut", "count": 2}, MODERN)
@example([{"name": "nut"}, {"count": None}], MODERN)
def test_results_are_equal_on_every_call_path(clients, value, version):
    for tool in TOOLS_MODULE["RETURN_TYPES"]:
        assert "result" in call_on_every_path(clients, version, tool, wrapped=[value])


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("ToolFailure", {"code": "conflict", "message": "Stale.", "fields": {"name": "Changed."}}),
        ("ToolError", {"code": "upstream", "message": "Locked."}),
        ("RuntimeError", {"code": "upstream", "message": "The tool raise_exception failed unexpectedly."}),
        ("MCPError", {"code": -32602, "message": "Rejected."}),
    ],
)
@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_errors_are_equal_on_every_call_path(clients, version, name, expected_error):
    body = call_on_every_path(clients, version, "raise_exception", name=name)
    assert (body["error"] if name == "MCPError" else body["result"]["structuredContent"]) == expected_error


def test_validator_error_is_invalid_input_on_every_call_path(clients):
    body = call_on_every_path(clients, MODERN, "validate_name", name="not a number")
    assert body["result"]["structuredContent"]["code"] == "invalid_input"


def test_crash_in_nested_resource_read_has_unknown_outcome_on_every_call_path(clients):
    body = call_on_every_path(clients, MODERN, "read_nested_resource")
    assert body["result"]["_meta"]["gatelatch/outcomeUnknown"] is True


def test_result_that_violates_return_type_is_an_error(clients):
    assert clients[0].call_failing_tool("string", wrapped=[7])["code"] == "upstream"


def test_removed_tool_is_not_executed(clients):
    for client in clients:
        assert client.call_tool("remove_self") == {"result": "last result"}
        assert "last result" not in client.send_tool_call("remove_self").text


def test_adapter_does_not_modify_server_without_extensions():
    server = TOOLS_MODULE["middleware"]
    assert not server.extensions  # A cached property, so it is read before the attributes are copied.
    original_attributes, original_middleware = dict(vars(server)), list(server.middleware)
    adapter = ServerAdapter(server, b"k" * 32)
    assert adapter.middleware != original_middleware
    assert (vars(server), server.middleware) == (original_attributes, original_middleware)
