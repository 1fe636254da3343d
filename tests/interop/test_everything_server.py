"""The MCP project's own "everything" server from npm, unmodified, behind `--mcp-command`."""

import json
import shlex

import pytest
from mcp_types import ElicitResult

from interop.pty_process import find_executable
from support.browser import build_consent_action, connect_mcp_client, launch_chromium
from support.concurrency import wait_until
from support.instance import Instance

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def instance_and_owner(tmp_path_factory):
    instance = Instance(tmp_path_factory.mktemp("everything"), env={"PRIVATE": "not inherited"})
    owner = instance.create_user()
    command = shlex.join([str(find_executable("node")), str(find_executable("mcp-server-everything"))])
    options = ("--workspace", owner.workspace, "--mcp-command", command, "--allow-writes")
    instance.run_command("resource", "add", "everything", *options)
    with instance:
        yield instance, owner


def get_result_text(result):
    assert not result.is_error, result
    return "\n".join(block.text for block in result.content if block.type == "text")


async def test_user_signs_in_reads_steps_up_and_responds_to_elicitation(instance_and_owner):
    instance, owner = instance_and_owner
    progress_values = []

    async def record_progress(progress, total, message):
        progress_values.append(progress)

    async def accept_elicitation(context, params):
        return ElicitResult(action="accept", content={"name": "Ada"})

    async with launch_chromium() as browser:
        page, url = await browser.new_page(), instance.get_mcp_url("everything")
        async with connect_mcp_client(
            url, page, build_consent_action(owner), elicitation_callback=accept_elicitation
        ) as client:
            assert "is 5" in get_result_text(await client.call_tool("get-sum", {"a": 2, "b": 3}))
            assert "image" in {block.type for block in (await client.call_tool("get-tiny-image")).content}
            delimited_json = get_result_text(await client.call_tool("get-env"))
            environment = json.loads(delimited_json.partition("\n")[2].rpartition("\n")[0])
            assert "PATH" in environment and "PRIVATE" not in environment
            arguments = {"duration": 0.6, "steps": 3}
            await client.call_tool(
                "trigger-long-running-operation", arguments, progress_callback=record_progress
            )
            assert progress_values == [1, 2, 3]

            resource = (await client.list_resources()).resources[0]
            assert (await client.read_resource(resource.uri)).contents[0].text
            prompt = await client.get_prompt("args-prompt", {"city": "Oslo"})
            assert "Oslo" in prompt.messages[0].content.text
            assert len(client.browser_tasks) == 1

            assert "Ada" in get_result_text(await client.call_tool("trigger-elicitation-request"))
            assert len(client.browser_tasks) == 2

    def get_audit_outcomes():
        records = instance.get_audit_records(owner.workspace)
        return {record["outcome"] for record in records if record["tool"] == "trigger-elicitation-request"}

    wait_until(lambda: get_audit_outcomes() == {"refused", "ok"})
