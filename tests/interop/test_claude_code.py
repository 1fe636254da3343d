"""The real Claude Code binary, without an Anthropic account."""

import pytest

from interop.client_helpers import AUTHORIZATION_URL_PATTERN, READ_CALL, WRITE_CALL
from interop.fake_messages_api import serve_messages_api
from interop.pty_process import NODE_MODULES_DIRECTORY
from support.instance import WRITE
from support.network import find_free_port


class ClaudeCode:
    def __init__(self, process_factory, mcp_url):
        # npm runs with --ignore-scripts, and the package's install script would only link this binary.
        self.executable = next(NODE_MODULES_DIRECTORY.glob("@anthropic-ai/claude-code-*/claude"))
        self.process_factory, self.mcp_url = process_factory, mcp_url

    def run_command(self, *arguments, **environment):
        with self.process_factory(self.executable, *arguments, **environment) as process:
            return process.wait_for_exit()

    def add_server(self, *options):
        self.run_command("mcp", "add", "--transport", "http", "inventory", self.mcp_url, *options)

    def authorize_server(self, approver):
        with self.process_factory(self.executable, "mcp", "login", "inventory", "--no-browser") as process:
            callback_url = approver.approve_request(process.wait_for_output(AUTHORIZATION_URL_PATTERN))
            process.write_input(callback_url + "\r")
            process.wait_for_exit()

    def call_tool(self, call):
        """Return the tool's result as the model received it."""
        tool_name = f"mcp__inventory__{call['name']}"
        with serve_messages_api(tool_name, call["arguments"]) as api_url:
            environment = {
                "ANTHROPIC_API_KEY": "unused",
                "ANTHROPIC_BASE_URL": api_url,
                "HTTPS_PROXY": api_url,  # Keeps requests for any other host on this machine.
                "NO_PROXY": "localhost,127.0.0.1",
            }
            return self.run_command("-p", "Go.", "--allowedTools", tool_name, **environment)


@pytest.fixture
def claude_code(gatelatch, process_factory):
    return ClaudeCode(process_factory, gatelatch.mcp_url)


def test_claude_code_signs_in_and_steps_up(claude_code, approver):
    claude_code.add_server("--callback-port", find_free_port())
    assert "Needs authentication" in claude_code.run_command("mcp", "list")
    claude_code.authorize_server(approver)
    assert "Connected" in claude_code.run_command("mcp", "list")
    assert WRITE in claude_code.call_tool(WRITE_CALL)
    claude_code.authorize_server(approver)
    assert approver.has_stepped_up
    claude_code.call_tool(WRITE_CALL)
    assert "Tenon saw" in claude_code.call_tool(READ_CALL)


def test_claude_code_authenticates_with_api_key(claude_code, authorization_header):
    claude_code.add_server("--header", f"Authorization: {authorization_header}")
    assert "Connected" in claude_code.run_command("mcp", "list")
    claude_code.call_tool(WRITE_CALL)
    assert "Tenon saw" in claude_code.call_tool(READ_CALL)
