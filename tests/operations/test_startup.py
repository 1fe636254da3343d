"""Starting and stopping: conditions that prevent startup, and the supervisor."""

import psutil
import pytest
import sqlalchemy as sa

from gatelatch.project import Project
from gatelatch_shared.database import create_engine
from support.concurrency import wait_until
from support.instance import Instance


@pytest.mark.parametrize("server", ["auth", "resource"])
def test_database_from_a_newer_release_is_rejected(server, tmp_path):
    instance = Instance(tmp_path)
    instance.run_command("rotate", "secret", server)
    with create_engine(Project(instance.config).settings.get_database_url(server)).begin() as connection:
        connection.execute(sa.text(f"INSERT INTO {server}_version VALUES ('from_the_future')"))
    assert "written by a newer release" in instance.run_failing_command("rotate", "secret", server)


def test_missing_secret_file_is_not_regenerated(tmp_path):
    instance = Instance(tmp_path)
    owner = instance.create_user()
    (tmp_path / "data/auth.secret").unlink()
    assert "auth.secret is missing" in instance.run_failing_command("audit", "--workspace", owner.workspace)
    assert not (tmp_path / "data/auth.secret").exists()


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("auth", "url", "http://auth.example.com"),
        ("resource", "url", "http://mcp.example.com/mcp"),
        ("auth", "database_url", "mysql://me:hunter2@localhost/x"),
        ("auth", "database_url", "postgresql://me:hunter2/@localhost/x"),
        ("auth", "database_url", "postgresql://me:a@hunter2@localhost/x"),
        ("operations", "valkey_url", "me:hunter2@localhost"),
        ("operations", "metrics_token", "hunter2"),
        ("operations", "log_levle", "info"),
    ],
)
def test_invalid_setting_is_named_and_prevents_startup(section, name, value, tmp_path):
    error_message = Instance(tmp_path, database="sqlite", **{section: {name: value}}).run_failing_command(
        "serve"
    )
    assert f"{section}.{name}" in error_message and "hunter2" not in error_message
    assert not (tmp_path / "data").exists()


def test_servers_stop_when_the_supervisor_is_killed(tmp_path):
    with Instance(tmp_path, database="sqlite") as instance:
        supervisor = instance.processes["both"]
        servers = psutil.Process(supervisor.pid).children(recursive=True)
        supervisor.kill()
        assert len(servers) == 6
        wait_until(lambda: not any(map(is_process_running, servers)), 30)


def is_process_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
