import secrets

import pytest

from support.instance import Instance
from support.mcp_http import McpClient
from support.mcp_upstream import HttpUpstream
from support.network import find_free_port


@pytest.fixture(scope="package")
def instance(tmp_path_factory):
    env = {"UPSTREAM_TOKEN": "the-upstream-token", "PRIVATE": "not for subprocesses"}
    with Instance(tmp_path_factory.mktemp("proxy"), env=env) as instance:
        instance.owner = instance.create_user()
        yield instance


class ProxiedResource:
    """Adds a resource to the running `instance`."""

    def __init__(self, instance, *options):
        self.instance, self.name = instance, f"r{secrets.token_hex(3)}"
        self.url = instance.get_mcp_url(self.name)
        workspace_options = () if "--all-workspaces" in options else ("--workspace", instance.owner.workspace)
        instance.run_command("resource", "add", self.name, *workspace_options, *options)
        instance.wait_for_changes(self.name)
        assert McpClient(self.url).get_status() == 401

    def create_key(self, *risks, user=None):
        scopes = [f"{self.name}:{risk}" for risk in risks or ("read", "write", "delete")]
        options = ("--resource", self.name)
        return self.instance.create_key(user or self.instance.owner, *scopes, options=options)["key"]

    def create_client(self, *risks, user=None, **client_options):
        return McpClient(self.url, self.create_key(*risks, user=user), **client_options)


@pytest.fixture
def add_resource(instance):
    resources = []

    def add_resource(*options):
        resources.append(ProxiedResource(instance, *options))
        return resources[-1]

    yield add_resource
    for resource in resources:
        instance.invoke_command("resource", "remove", resource.name)


@pytest.fixture(scope="package", params=["modern", "legacy"])
def upstream(request):
    upstream = HttpUpstream(find_free_port(), legacy=request.param == "legacy").start()
    yield upstream
    upstream.stop()


@pytest.fixture(scope="package")
def http_resource(instance, upstream):
    resource = ProxiedResource(
        instance,
        *("--mcp-url", upstream.url, "--allow-writes", "--all-workspaces"),
        *("--header", "Authorization: Bearer ${UPSTREAM_TOKEN}"),
        *("--set", "identity_headers.X-User=name", "--set", "identity_headers.X-Org=workspace"),
        *("--set", "identity_headers.X-Org-Id=workspace_id"),
    )
    yield resource
    instance.run_command("resource", "remove", resource.name)
