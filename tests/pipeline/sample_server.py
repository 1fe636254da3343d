"""An ordinary `MCPServer` that uses each SDK feature that must keep working."""

import asyncio
import contextvars
import gc
from contextlib import asynccontextmanager
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from mcp_types import CallToolResult
from pydantic import BaseModel, Field

READ_ANNOTATIONS, WRITE_ANNOTATIONS = {"readOnlyHint": True}, {"destructiveHint": False}


class Part(BaseModel):
    name: str
    count: int = 1


def elicit_part() -> Elicit[Part]:
    return Elicit("Which part?", Part)


@asynccontextmanager
async def run_lifespan(_):
    yield {"started": True}


def find_reachable_objects(*roots):
    """Follow references from `roots`, except through process-wide state: code, frames and the event loop."""
    objects_by_id, pending = {}, list(roots)
    while pending:
        value = pending.pop()
        is_process_wide = isinstance(value, type | ModuleType | FrameType | asyncio.AbstractEventLoop)
        if id(value) not in objects_by_id and not is_process_wide:
            objects_by_id[id(value)] = value
            pending += (
                (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
            )
    return list(objects_by_id.values())


def build_server(**options):
    server = MCPServer(
        "sample", instructions="Sample instructions.", lifespan=run_lifespan, subscriptions=False, **options
    )

    @server.tool(annotations=READ_ANNOTATIONS)
    async def echo_text(text: str, times: int = 1) -> str:
        return text * times

    @server.tool(annotations=READ_ANNOTATIONS)
    async def echo_value(value: Any) -> dict:
        return {"value": value}

    @server.tool(annotations=READ_ANNOTATIONS)
    async def return_error(kind: str) -> CallToolResult:
        messages = {"control characters": "a\x1b\r\nb\udc80", "long message": "a" * 700_000}
        if kind in messages:
            raise ToolError(messages[kind])
        content = [{"type": "text", "text": "No\udc80 stock."}] if kind == "custom format" else []
        return CallToolResult(
            content=content, structured_content={"code": 7, "message": "No."}, is_error=True
        )

    @server.tool(annotations=READ_ANNOTATIONS)
    async def echo_region(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    @server.tool(annotations=READ_ANNOTATIONS)
    def list_parts(template: Part | None = None) -> list[Part]:
        return [template or Part(name="bolt")]

    @server.tool(annotations=READ_ANNOTATIONS)
    def describe_context(context: Context) -> dict[str, Any]:
        return {
            "token": get_access_token().model_dump(),
            "state": context.request_context.lifespan_context,
            "headers": dict(context.headers),
        }

    @server.tool(annotations=READ_ANNOTATIONS)
    async def inspect_references(context: Context) -> dict[str, Any]:
        """Return the long strings and the classes that the context and the context variables refer to."""
        objects = find_reachable_objects(context, *contextvars.copy_context().values())
        return {
            "strings": [
                ascii(value) for value in objects if isinstance(value, str | bytes) and len(value) > 20
            ],
            "classes": sorted({base.__name__ for value in objects for base in type(value).__mro__}),
        }

    @server.tool(annotations=READ_ANNOTATIONS)
    async def report_progress(context: Context) -> str:
        await context.notify_tools_changed()
        for step in (1, 2):
            await context.report_progress(step, 2)
        return "finished"

    @server.tool(annotations=READ_ANNOTATIONS)
    async def order_part(part: Annotated[Part, Resolve(elicit_part)]) -> str:
        return f"ordered {part.name}"

    @server.tool(annotations=READ_ANNOTATIONS)
    async def wait_for_cancellation(path: str) -> None:
        Path(path).touch()
        try:
            await asyncio.sleep(60)
        finally:
            Path(f"{path}.cancelled").touch()

    @server.tool(annotations=WRITE_ANNOTATIONS)
    async def increment_counter(path: str, idempotency_key: str | None = None, behavior: str = "") -> int:
        with open(path, "a") as file:
            file.write("x")
        await asyncio.sleep(0.05)
        while behavior == "block" and not Path(f"{path}.released").exists():
            await asyncio.sleep(0.05)
        if behavior == "fail":
            raise ToolError("The counter is locked.")
        if behavior == "crash":
            raise RuntimeError("a secret")
        return len(Path(path).read_text())

    @server.tool()
    async def delete_part(name: str) -> str:
        return f"deleted {name}"

    @server.resource("sample://manual/{page}")
    def read_manual(page: str) -> str:
        return "x" * 3_000_000 if page == "all" else f"page {page}"

    @server.prompt()
    def repair_part(name: str) -> str:
        return f"Repair the {name}."

    return server


async def block_deletion(context, call_next):
    if (context.params or {}).get("name") == "delete_part":
        raise MCPError(code=-32602, message="Blocked by middleware.")
    result = await call_next(context)
    if context.method == "tools/list":
        result["tools"] = [tool for tool in result["tools"] if tool["name"] != "delete_part"]
    return result


server = build_server()
server_with_middleware = build_server(middleware=[block_deletion])
