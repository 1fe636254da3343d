"""The unmodified npm releases of the TypeScript SDK's client, mcp-remote and the Inspector."""

import json

import pytest

from interop.client_helpers import AUTHORIZATION_URL_PATTERN, READ_CALL, WRITE_CALL
from interop.pty_process import INTEROP_DIRECTORY, find_executable
from support.instance import WRITE
from support.network import find_free_port
from support.oauth import OAuthClient


def get_item_keys(result):
    assert not result["isError"], result
    return [item["item_key"] for item in result["structuredContent"]["items"]]


def build_typescript_command(mcp_url):
    calls = json.dumps([READ_CALL, WRITE_CALL, READ_CALL])
    return find_executable("node"), INTEROP_DIRECTORY / "typescript_client.js", mcp_url, calls


def read_typescript_result(process):
    return json.loads(process.wait_for_output(r"Result (.*)\n"))


def authorize_typescript_client(process, approver):
    process.write_input(approver.approve_request(process.wait_for_output(AUTHORIZATION_URL_PATTERN)) + "\n")


def test_typescript_client_signs_in_and_steps_up(gatelatch, approver, process_factory):
    with process_factory(*build_typescript_command(gatelatch.mcp_url)) as process:
        authorize_typescript_client(process, approver)
        assert get_item_keys(read_typescript_result(process)) == []
        authorize_typescript_client(process, approver)
        assert not read_typescript_result(process)["isError"]
        assert get_item_keys(read_typescript_result(process)) == ["saw"]
    assert approver.has_stepped_up


def test_typescript_client_authenticates_with_api_key(gatelatch, authorization_header, process_factory):
    with process_factory(*build_typescript_command(gatelatch.mcp_url), authorization_header) as process:
        before_write, _, after_write = (read_typescript_result(process) for _ in range(3))
    assert (get_item_keys(before_write), get_item_keys(after_write)) == ([], ["saw"])


class StdioClient:
    """Simulates a desktop application that exchanges JSON-RPC messages with mcp-remote over stdio."""

    def __init__(self, process):
        self.process = process
        params = {
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "clientInfo": {"name": "host", "version": "1"},
        }
        self.send_message("initialize", params, id=0)

    def send_message(self, method, params, **fields):
        message = {"jsonrpc": "2.0", "method": method, "params": params, **fields}
        self.process.write_input(json.dumps(message) + "\n")

    def read_result(self):
        response = json.loads(self.process.wait_for_output(r'(?m)^(\{.*"jsonrpc".*\})\n'))
        assert "result" in response, self.process.output
        return response["result"]

    def complete_handshake(self):
        assert "tools" in self.read_result()["capabilities"]
        self.send_message("notifications/initialized", {})

    def call_tool(self, call, request_id):
        self.send_message("tools/call", call, id=request_id)
        return self.read_result()


def build_mcp_remote_command(mcp_url, *options):
    return find_executable("mcp-remote"), mcp_url, find_free_port(), *options


@pytest.mark.parametrize("protocol_mode", ["legacy", "auto"])
def test_mcp_remote_signs_in_and_steps_up(gatelatch, approver, process_factory, protocol_mode):
    with process_factory(
        *build_mcp_remote_command(gatelatch.mcp_url, "--protocol", protocol_mode)
    ) as process:
        client = StdioClient(process)
        approver.authorize_process(process)
        client.complete_handshake()
        assert get_item_keys(client.call_tool(READ_CALL, 1)) == []
        client.send_message("tools/call", WRITE_CALL, id=2)
        approver.authorize_process(process)
        assert not client.read_result()["isError"]
        assert get_item_keys(client.call_tool(READ_CALL, 3)) == ["saw"]
    assert approver.has_stepped_up


def test_mcp_remote_authenticates_with_api_key(gatelatch, authorization_header, process_factory):
    command = build_mcp_remote_command(gatelatch.mcp_url, "--header", "Authorization:${AUTH}")
    with process_factory(*command, AUTH=authorization_header) as process:
        client = StdioClient(process)
        client.complete_handshake()
        assert not client.call_tool(WRITE_CALL, 1)["isError"]
        assert get_item_keys(client.call_tool(READ_CALL, 2)) == ["saw"]


def build_inspector_command(mcp_url, *options):
    callback_url = f"http://127.0.0.1:{find_free_port()}/oauth/callback"
    arguments = ("--cli", mcp_url, "--format", "json", "--callback-url", callback_url)
    return find_executable("mcp-inspector"), *arguments, *options


def build_call_options(call):
    arguments_json = json.dumps(call["arguments"])
    return "--method", "tools/call", "--tool-name", call["name"], "--tool-args-json", arguments_json


def read_inspector_result(process):
    return json.loads(process.wait_for_exit().splitlines()[-1])["result"]


def test_inspector_registers_and_receives_scopes_selected_at_consent(gatelatch, approver, process_factory):
    with process_factory(
        *build_inspector_command(gatelatch.mcp_url), *build_call_options(WRITE_CALL)
    ) as process:
        approver.authorize_process(process, WRITE)
        assert not read_inspector_result(process)["isError"]


@pytest.mark.parametrize("protocol_mode", ["legacy", "modern"])
def test_inspector_steps_up(gatelatch, approver, process_factory, protocol_mode):
    # The Inspector's CLI handles a 403 only if it is passed an OAuth option, such as --client-id.
    client = OAuthClient(gatelatch, redirect_uris=["http://127.0.0.1/oauth/callback"])
    options = ("--protocol-era", protocol_mode, "--client-id", client.client_id)
    command = build_inspector_command(gatelatch.mcp_url, *options)
    with process_factory(*command, *build_call_options(READ_CALL)) as process:
        approver.authorize_process(process)
        assert get_item_keys(read_inspector_result(process)) == []
    with process_factory(*command, *build_call_options(WRITE_CALL)) as process:
        process.wait_for_output(r"(Proceed with step-up)")
        process.write_input("y\n")
        approver.authorize_process(process)
        assert not read_inspector_result(process)["isError"]
    assert approver.has_stepped_up


def test_inspector_authenticates_with_api_key_and_schemas_pass_strict_validation(
    gatelatch, authorization_header, process_factory
):
    command = build_inspector_command(gatelatch.mcp_url, "--header", f"Authorization: {authorization_header}")
    with process_factory(*command, *build_call_options(WRITE_CALL)) as process:
        assert not read_inspector_result(process)["isError"]
    with process_factory(*command, "--method", "tools/list", "--strict") as process:
        assert WRITE_CALL["name"] in process.wait_for_exit()
