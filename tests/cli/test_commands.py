"""The operator's commands, with and without a running server."""

import stat

import pytest
import sqlalchemy as sa

from support.concurrency import wait_until
from support.instance import READ, WRITE, Instance
from support.mcp_http import McpClient
from support.oauth import BrowserClient, OAuthClient

NOTES_SERVER_SOURCE = """
from mcp.server import MCPServer
server = MCPServer("notes")

@server.tool(annotations={"readOnlyHint": True})
def read_note() -> str:
    return "milk"

@server.tool()
def sort_notes() -> str:
    return "sorted"
"""


@pytest.fixture
def new_instance(tmp_path):
    """The result of `gatelatch init`, with no server running."""
    instance = Instance(tmp_path)
    instance.config.unlink()
    instance.run_command("init", "--auth-url", instance.auth_url, "--mcp-url", instance.mcp_url)
    return instance


def test_key_is_created_offline_and_stored_hashed(new_instance):
    user = new_instance.create_user()
    key = new_instance.create_key(user)
    (listed_key,) = new_instance.run_command("key", "list", "--workspace", user.workspace, "--json")["items"]
    assert key["key"].startswith("glk_live_")
    assert listed_key["id"] == key["id"]
    assert "key" not in listed_key
    data_paths = (new_instance.directory / "data").iterdir()
    stored_bytes = b"".join(path.read_bytes() for path in data_paths if path.is_file())
    assert b"$argon2id$" in stored_bytes
    assert key["key"].encode() not in stored_bytes
    assert user.password.encode() not in stored_bytes


@pytest.mark.parametrize(
    ("role", "options", "expected_error"),
    [
        ("viewer", ["--scope", WRITE], "needs the member role"),
        ("owner", ["--scope", WRITE, "--purpose", "integration"], "only reads"),
        ("owner", ["--scope", "inventory:*"], "inventory:read"),
        ("owner", ["--scope", READ, "--expires", "soon"], "such as 90d"),
        ("owner", [], "--scope"),
    ],
)
def test_invalid_key_options_are_rejected_with_the_cause(gatelatch, role, options, expected_error):
    user = gatelatch.create_user(role)
    member_options = ["--user", user.email, "--workspace", user.workspace]
    error = gatelatch.run_failing_command("key", "create", *member_options, "--name", "k", *options)
    assert expected_error in error


def test_key_create_creates_its_service_account(gatelatch, owner):
    options = ["--service", "ci", "--workspace", owner.workspace, "--name", "nightly", "--scope", WRITE]
    key = gatelatch.run_command("key", "create", *options, "--json")
    assert key["owner"] == "ci"
    assert "bulk_upsert_inventory" in McpClient(gatelatch.mcp_url, key["key"]).list_tools()


def test_init_does_not_overwrite_the_config(new_instance):
    original_config = new_instance.config.read_text()
    assert "exists already" in new_instance.run_failing_command("init")
    assert new_instance.config.read_text() == original_config


def test_missing_or_wrong_secret_is_reported_and_not_regenerated(new_instance):
    secret_path = new_instance.directory / "data/auth.secret"
    secret_path.unlink()
    assert "auth.secret is missing" in new_instance.run_failing_command("resource", "list")
    assert not secret_path.exists()
    secret_path.write_bytes((new_instance.directory / "data/resource.secret").read_bytes())
    assert "is not the secret" in new_instance.run_failing_command("resource", "list")


@pytest.mark.parametrize(
    ("config_bytes", "expected_error"),
    [
        (b"[limits]\nbrust = 5", "limits.brust"),
        (b"[limits]\nburst = -1", "limits.burst"),
        (b"[limit]\nburst = 5", "limit is not a setting"),
        (b'[auth]\nurl = "http://auth.example"', "must use https"),
        (b"[auth\n", "line 1"),
        ("[auth]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_config_is_rejected_with_the_cause(tmp_path, config_bytes, expected_error):
    instance = Instance(tmp_path)
    instance.config.write_bytes(config_bytes)
    assert expected_error in instance.run_failing_command("serve")


def test_config_with_bom_and_crlf_is_accepted(new_instance):
    expected_resources = new_instance.run_command("resource", "list", "--json")
    new_instance.config.write_text("# Café\n" + new_instance.config.read_text(), "utf-8-sig", newline="\r\n")
    assert new_instance.run_command("resource", "list", "--json") == expected_resources


def test_config_edit_preserves_the_file_mode_symlink_and_comments(new_instance):
    target_path = new_instance.config.rename(new_instance.directory / "target.toml")
    target_path.chmod(0o640)
    new_instance.config.symlink_to(target_path)
    new_instance.run_command("resource", "remove", "inventory")
    assert new_instance.config.is_symlink()
    assert stat.S_IMODE(target_path.stat().st_mode) == 0o640
    assert target_path.read_text().startswith("# Gatelatch's settings.")
    assert "inventory" not in target_path.read_text()


def test_resource_add_that_fails_leaves_the_config_unchanged(new_instance):
    original_config, workspace = new_instance.config.read_text(), new_instance.create_user().workspace
    assert "absent" in new_instance.run_failing_command(
        "resource", "add", "x", "--workspace", workspace, "--python", "absent:server"
    )
    assert new_instance.config.read_text() == original_config


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code"),
    [(["resource", "update", "inventory"], 0), (["key", "list", "--workspace", "absent"], 1)],
)
def test_command_closes_its_database_connections(new_instance, arguments, expected_exit_code):
    pools = set()

    def record_pool(connection):
        pools.add(connection.engine.pool)

    sa.event.listen(sa.Engine, "engine_connect", record_pool)
    try:
        assert new_instance.invoke_command(*arguments).returncode == expected_exit_code
    finally:
        sa.event.remove(sa.Engine, "engine_connect", record_pool)
    assert {pool.checkedin() for pool in pools} == {0}


def test_running_server_applies_resource_add_update_and_remove(tmp_path):
    (tmp_path / "my_notes.py").write_text(NOTES_SERVER_SOURCE)
    with Instance(tmp_path) as instance:
        user, other_user, url = instance.create_user(), instance.create_user(), instance.get_mcp_url("notes")
        add_arguments = (
            "resource",
            "add",
            "notes",
            "--workspace",
            user.workspace,
            "--python",
            "my_notes:server",
        )
        assert "notes:delete" in instance.run_command(*add_arguments)
        mcp_client = McpClient(url, instance.create_key(user, "notes:read")["key"])
        assert mcp_client.call_tool("read_note") == {"result": "milk"}
        tools = instance.run_command("tools", "notes", "--json")["tools"]
        assert [tool["name"] for tool in tools] == ["read_note", "sort_notes"]

        member_options = ["--user", other_user.email, "--workspace", other_user.workspace]
        assert "does not serve" in instance.run_failing_command(
            "key", "create", *member_options, "--resource", "notes", "--name", "k", "--scope", "notes:read"
        )
        with BrowserClient(instance, other_user) as browser_client:
            response = browser_client.get(OAuthClient(instance, resource=url).build_authorize_url())
        assert response.status_code == 403

        output = instance.run_command("resource", "update", "notes", "--set", "tools.sort_notes.risk=read")
        assert "sort_notes" in output
        wait_until(lambda: "sort_notes" in mcp_client.list_tools())
        instance.run_command("resource", "remove", "notes")
        wait_until(lambda: mcp_client.get_status() == 404)
        instance.run_command(*add_arguments)
        wait_until(lambda: mcp_client.get_status() == 401)
