"""Tools of every toolset are listed under names that every client accepts."""

import re

from openapi.conftest import UNPORTABLE_TOOL_NAMES


def test_dotted_or_long_tool_name_is_published_as_valid_callable_name(client_factory):
    client = client_factory("unportable", "read")
    tools = client.list_tools()
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,60}", name) for name in tools)
    assert [client.call_tool(name) for name in tools] == [{"result": name} for name in UNPORTABLE_TOOL_NAMES]
    assert tools["files_read"]["description"] == "Overridden"


def test_colliding_published_names_are_rejected(instance):
    stderr = instance.run_failing_command(
        "resource", "add", "colliding", "--workspace", "acme", "--python", "python_servers:colliding_server"
    )
    assert "files.read and files_read would both be files_read" in stderr
