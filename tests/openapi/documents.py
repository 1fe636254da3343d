"""Builds small OpenAPI documents, and loads them as a command does."""

import asyncio
import json

import tomlkit

from gatelatch_resource.core.resource_context import ResourceContext
from gatelatch_resource.toolsets import openapi
from gatelatch_shared.settings import Settings

STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def build_object_schema(*required, **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def build_ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def build_parameter(name, location="query", schema=STRING, **fields):
    return {"name": name, "in": location, "schema": schema} | fields


def build_operation(name, *parameters, body=None, media_type="application/json", response=None, **fields):
    operation = {"operationId": name, "parameters": list(parameters)} | fields
    if body is not None:
        operation["requestBody"] = {"content": {media_type: {"schema": body}}}
    if response is not None:
        operation["responses"] = {"200": {"content": {"application/json": {"schema": response}}}}
    return operation


def build_document(routes, **components):
    """`routes` maps "METHOD /path" to an operation."""
    paths = {}
    for route, operation in routes.items():
        method, path = route.split(" ", 1)
        paths.setdefault(path, {})[method.lower()] = operation
    return {"openapi": "3.1.0", "info": {"title": "Notes"}, "paths": paths, "components": components}


def build_resource_context(directory, **config):
    config = {"openapi": "api.yaml", "allow_writes": True} | config
    config |= {} if config.get("all_workspaces") else {"workspace": "acme"}
    settings = Settings.parse_toml(
        tomlkit.dumps({"resources": {"api": config}}), directory / "gatelatch.toml"
    )
    return ResourceContext("api", settings, database=None)


class LoadedTools:
    """The tools of a toolset and the reasons for its withheld operations, by name."""

    def __init__(self, toolset):
        self.toolset = toolset
        self.tools = {tool.name: tool for tool in toolset.tools}
        self.withheld = {tool.name: tool.reason for tool in toolset.withheld}

    def get_argument_schemas(self, tool_name):
        return self.tools[tool_name].definition["inputSchema"]["properties"]

    def get_body_schema(self, tool_name):
        return self.get_argument_schemas(tool_name)["body"]


def load_tools(directory, document=None, **config):
    """Write `document` (a dict, str or bytes) to api.yaml unless it is None, and refresh the toolset."""
    if document is not None:
        content = json.dumps(document) if isinstance(document, dict) else document
        (directory / "api.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return LoadedTools(asyncio.run(openapi.refresh_toolset(build_resource_context(directory, **config))))
