"""Generate docs/inventory-reference.md from the inventory's tool definitions."""

import asyncio
import json
from pathlib import Path

from gatelatch_resource.inventory import server
from gatelatch_resource.inventory.settings import InventorySettings
from gatelatch_resource.toolkit import SCOPES_KEY, declarations

PAGE_PATH = Path(__file__).parents[1] / "docs" / "inventory-reference.md"
INTRODUCTION = """\
# Inventory reference

`python scripts/inventory_reference.py` generates this page from the code. [The inventory](inventory.md)
explains the concepts."""


def format_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)


def format_type(schema):
    if "anyOf" in schema:
        return format_type(schema["anyOf"][0])  # The other alternative is always null.
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if schema["type"] == "array":
        prefix = f"up to {schema['maxItems']} × " if "maxItems" in schema else "list of "
        return prefix + format_type(schema["items"])
    return f"{schema['minimum']} to {schema['maximum']}" if "maximum" in schema else schema["type"]


def format_fields(schema, heading):
    rows = []
    for name, field in schema["properties"].items():
        default = "" if field.get("default") in (None, [], {}) else f"`{json.dumps(field['default'])}`"
        default = "required" if name in schema.get("required", ()) else default
        rows.append([f"`{name}`", format_type(field), default, field.get("description", "")])
    return (
        format_table([heading, "Type", "Default", "Description"], rows) if rows else "It takes no arguments."
    )


def format_scopes(definition):
    return " and ".join(f"`{scope}`" for scope in definition.meta[SCOPES_KEY])


def describe_effect(tool):
    annotations = tool.annotations
    if annotations.read_only_hint:
        return "Read-only; sends requests to Open Library." if annotations.open_world_hint else "Read-only."
    if "inventory:delete" in tool.meta[SCOPES_KEY]:
        return "Deletes data permanently, and requires `confirm: true`."
    if annotations.destructive_hint:
        return "Overwrites stored values, so it is annotated as destructive."
    return "Writes data, and is annotated as non-destructive."


async def generate_sections():
    yield INTRODUCTION
    yield "## Scopes"
    declared_scopes = declarations[server].scopes
    yield format_table(
        ["Scope", "Risk", "Allows a client to"],
        [[f"`{scope.name}`", scope.risk, scope.description] for scope in declared_scopes],
    )
    yield "## Tools"
    scope_names, record_schemas = [scope.name for scope in declared_scopes], {}
    for tool in sorted(
        await server.list_tools(), key=lambda tool: scope_names.index(tool.meta[SCOPES_KEY][0])
    ):
        record_schemas |= tool.input_schema.get("$defs", {})
        yield f"### `{tool.name}`"
        yield f"Requires {format_scopes(tool)}. {describe_effect(tool)}"
        yield " ".join(tool.description.split())
        yield format_fields(tool.input_schema, "Argument")
    yield "## Records"
    for name in sorted(record_schemas):
        yield f"### {name}"
        yield format_fields(record_schemas[name], "Field")
    yield "## Resources"
    resources = [(str(resource.uri), resource) for resource in await server.list_resources()]
    resources += [(template.uri_template, template) for template in await server.list_resource_templates()]
    yield format_table(
        ["URI", "Scope", "Contents"],
        [[f"`{uri}`", format_scopes(resource), resource.description] for uri, resource in resources],
    )
    yield "## Prompts"
    rows = [
        [
            f"`{prompt.name}`",
            ", ".join(f"`{argument.name}`" for argument in prompt.arguments),
            prompt.description,
        ]
        for prompt in await server.list_prompts()
    ]
    yield format_table(["Prompt", "Arguments", "Purpose"], rows)
    yield "## Settings"
    yield "These go under `[resources.inventory.options]`."
    yield format_fields(InventorySettings.model_json_schema(), "Setting")


async def render_page():
    return "\n\n".join([section async for section in generate_sections()]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(asyncio.run(render_page()), "utf-8")
