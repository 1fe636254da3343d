"""An instance with a mock Open Library, and a synchronous wrapper around the SDK's MCP client."""

import json
import secrets
from contextlib import ExitStack
from unittest import mock

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from gatelatch.project import Project
from gatelatch_auth.bootstrap import get_engine
from gatelatch_auth.domain.api_keys.service import create_api_key
from gatelatch_auth.domain.resources.service import get_resource
from gatelatch_auth.domain.workspaces.service import add_member, create_workspace, find_member, find_workspace
from inventory.factories import MEMBER_NAME
from inventory.open_library import MockOpenLibrary
from support.instance import Instance

ALL_SCOPES = ("inventory:read", "stats:read", "catalogue:read", "inventory:write", "inventory:delete")


def create_service_key(project, slug, scopes, mode):
    """Create a service account's key, which avoids the cost of hashing a user's password."""
    with project.open_auth_transaction() as operator:
        workspace = find_workspace(slug) or create_workspace(slug, operator, slug)
        member = find_member(workspace, MEMBER_NAME) or add_member(workspace, MEMBER_NAME, "admin", operator)
        resource = get_resource("inventory")
        return create_api_key(member, resource, operator, name="test", scopes=scopes, mode=mode)[1]


class InventoryClient:
    """The SDK's client with an agent key, callable from synchronous code on any thread."""

    def __init__(self, instance, project, portal, exit_stack, workspace=None, scopes=ALL_SCOPES, mode="live"):
        self.instance, self.project, self.portal, self.exit_stack = instance, project, portal, exit_stack
        self.workspace = workspace or f"w{secrets.token_hex(4)}"
        headers = {"X-Api-Key": create_service_key(project, self.workspace, scopes, mode)}
        http_client = httpx2.AsyncClient(headers=headers, verify=False, trust_env=False, timeout=30)
        http_client = exit_stack.enter_context(portal.wrap_async_context_manager(http_client))
        mcp_client = Client(streamable_http_client(instance.mcp_url, http_client=http_client))
        self.mcp_client = exit_stack.enter_context(portal.wrap_async_context_manager(mcp_client))

    def create_client(self, **options):
        """Return a client with a new key, in a new workspace unless `options` names one."""
        return InventoryClient(self.instance, self.project, self.portal, self.exit_stack, **options)

    def call_client_method(self, method_name, *args):
        return self.portal.call(getattr(self.mcp_client, method_name), *args)

    def call_tool_unchecked(self, tool, /, **arguments):
        if not tool.startswith(("find", "get", "lookup")):
            arguments.setdefault("idempotency_key", secrets.token_hex(8))
        return self.call_client_method("call_tool", tool, arguments)

    def call_tool(self, tool, /, **arguments):
        result = self.call_tool_unchecked(tool, **arguments)
        assert not result.is_error, result.structured_content
        return result.structured_content

    def call_failing_tool(self, tool, /, **arguments):
        result = self.call_tool_unchecked(tool, **arguments)
        assert result.is_error, result.structured_content
        return result.structured_content

    def upsert_records(self, **arguments):
        """Call `bulk_upsert_inventory`, and return the item IDs by key."""
        result = self.call_tool("bulk_upsert_inventory", **arguments)
        return {row["item_key"]: row["item_id"] for row in result["items"]}

    def get_upsert_error(self, **arguments):
        return self.call_failing_tool("bulk_upsert_inventory", **arguments)

    def find_rows(self, query="", **filters):
        return self.call_tool("find_inventory", query=query, **filters)["items"]

    def find_keys(self, query="", **filters):
        return [row["item_key"] for row in self.find_rows(query, **filters)]

    def get_quantities(self):
        return {(row["item_key"], row["location_key"]): row["quantity"] for row in self.find_rows(limit=500)}

    def iterate_pages(self, tool, **arguments):
        page = {"next_cursor": None, "truncated": True}
        while page["truncated"]:
            yield (page := self.call_tool(tool, **arguments, cursor=page["next_cursor"]))

    def run_command(self, *args):
        return self._run_inventory_command(self.instance.run_command, args)

    def run_failing_command(self, *args):
        return self._run_inventory_command(self.instance.run_failing_command, args)

    def export_json(self, *args):
        return json.loads(self.run_command("export", *args))

    def _run_inventory_command(self, runner, args):
        # Reopening both databases would dominate each command's run time.
        with mock.patch("gatelatch.main.Project", lambda _: self.project):
            return runner("inventory", *args, "--workspace", self.workspace)


@pytest.fixture(scope="package")
def open_library_server():
    with MockOpenLibrary() as server:
        yield server


@pytest.fixture(scope="package")
def instance(tmp_path_factory, open_library_server):
    options = {
        "catalogue_url": open_library_server.url,
        "catalogue_contact": "owner@example.com",
        "catalogue_timeout_seconds": 3,
    }
    resource = {"python": "gatelatch_resource.inventory:server", "all_workspaces": True, "options": options}
    with Instance(tmp_path_factory.mktemp("inventory"), resources={"inventory": resource}) as instance:
        yield instance


@pytest.fixture(scope="package")
def project(instance):
    project = Project(instance.config)
    yield project
    project.resource_database.engine.dispose()
    get_engine(project.auth_app).dispose()


@pytest.fixture
def inventory_client(instance, project):
    """A client of a new workspace."""
    with start_blocking_portal() as portal, ExitStack() as exit_stack:
        yield InventoryClient(instance, project, portal, exit_stack)
